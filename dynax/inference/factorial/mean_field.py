"""Structured variational inference for a factorial model (Ghahramani and Jordan 1997).

The posterior is approximated by independent chains. Given the others, the best one is an
ordinary HMM's posterior, for the data less what the others are expected to add. So a sweep is
M forward-backward passes on K states, and none of them can lower the bound.

Left to itself, each chain takes the others' guesses for facts, and all soon agree on a wrong
story. So an annealed sweep counts what is still uncertain about the chains as further noise.
That hides just the directions in which they could be confused, whatever the level of the noise.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dynax.core.arrays import AnyArray
from dynax.core.data import Data
from dynax.core.modules import with_fields
from dynax.core.moves import Matrix
from dynax.core.parameters.backend import matmul
from dynax.core.precision import cast
from dynax.core.regimes import Regimes
from dynax.core.results import Forecast
from dynax.core.whitening import Whitener, with_whitener
from dynax.inference.discrete import passes, paths
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.evidence import Evidence
from dynax.inference.variational.ascent import Ascent, Bounded, Summit
from dynax.models.discrete.factorial import FactorialHMM
from dynax.numerics.algebra import as_matrix, diagonal, gram, take
from dynax.numerics.chunking import for_whole_batch
from dynax.numerics.derivatives import without_derivatives
from dynax.numerics.roots import rounding


class ChainPosterior(Regimes, Bounded):
    """Each chain's approximate `probs` (T, M, K), and the `lower_bound` that they attain."""

    timeless_fields: ClassVar[tuple[str, ...]] = ("lower_bound", "history", "converged")

    lower_bound: AnyArray
    history: AnyArray
    """The bound after each sweep. It never falls once the annealing is over."""
    converged: AnyArray


class Factors(NamedTuple):
    """The approximation: each chain's own moves with made-up emissions, and its marginals."""

    log_emissions: Float[Array, "M T K"]
    probs: Float[Array, "M T K"]


class _White(NamedTuple):
    """The data and the effects, where the noise is standard and gaps are 0. Time is last."""

    y: Float[Array, "m T"]
    effects: Float[Array, "M K m T"]
    log_peaks: Float[Array, " T"]

    @classmethod
    def of(cls, model: FactorialHMM, y: Float[Array, "T m"]) -> _White:
        def of_step(y: Array) -> _White:
            def whitened(noise: Whitener) -> _White:
                return cls(noise.whiten(centred), noise.whiten(model.effects()[1]), noise.log_peak)

            centred = model.about_level(y)
            return with_whitener(whitened, model.noise(), ~jnp.isnan(y))

        return jax.vmap(of_step, out_axes=-1)(y)


def _expected(effects: Float[Array, "*M K m T"], probs: Float[Array, "*M T K"]) -> Array:
    """What a chain is expected to add to each step."""
    return jnp.sum(effects * probs.mT[..., None, :], axis=-3)


def _misfits(effects: Float[Array, "*M K m T"], target: Float[Array, "*M m T"]) -> Array:
    """Half the squared distance of each state's effect from a target, as (T, K)."""
    return jnp.sum((effects - target[..., None, :, :]) ** 2, axis=-2).mT / 2


def _terms(white: _White, factors: Factors) -> Float[Array, " T"]:
    """Each step's expected log-density, less that under the made-up emissions."""
    added = _expected(white.effects, factors.probs)
    unsure = factors.probs * (_misfits(white.effects, added) + factors.log_emissions)
    misses = white.y - added.sum(axis=0)
    return white.log_peaks - jnp.sum(misses * misses, axis=0) / 2 - unsure.sum(axis=(0, 2))


def over_chains(function: Any, model: FactorialHMM, data: Data, factors: Factors, *own: Any) -> Any:
    """`function(trellis, *own)` for the HMM that stands in for each chain."""

    def of_chain(row: Any) -> Any:
        first, matrix, logs, *own = row
        return function(Trellis.of_arrays(first, Matrix(matrix), logs, data.length), *own)

    return lax.map(of_chain, (model.firsts(), model.matrices(), factors.log_emissions, *own))


def _blurred(model: FactorialHMM, data: Data, factors: Factors, weight: Array) -> FactorialHMM:
    """The model whose noise includes `weight` times the mean variance of what the chains add."""
    seen, effects = ~jnp.isnan(data.y).all(axis=1), model.effects()[1]
    probs = factors.probs * seen[None, :, None]
    torn = matmul(probs.mT, probs) * weight / (2 * jnp.maximum(seen.sum(), 1))
    gaps = jnp.sqrt(torn)[..., None] * (effects[:, :, None] - effects[:, None])
    unsure = gram(gaps.reshape(-1, model.sensors))
    # Its rounding must not outweigh a small noise in the directions that no chain moves.
    unsure += jnp.diag(diagonal(unsure)) * (model.sensors * rounding(unsure))
    return with_fields(model, cov=as_matrix(model.noise()) + unsure)


def _climb(method: Ascent, model: FactorialHMM, data: Data, white: _White) -> Summit:
    def refit(left: Float[Array, "m T"], chain: Any) -> tuple[Array, tuple[Factors, Array]]:
        first, matrix, effects, probs = chain
        own = left + _expected(effects, probs)
        misfits = _misfits(effects, own)
        logs = misfits.min(axis=1, keepdims=True) - misfits
        probs, found = passes.smoothed(Trellis.of_arrays(first, Matrix(matrix), logs, data.length))
        return own - _expected(effects, probs), (Factors(logs, probs), found.log_likelihood)

    def sweep(factors: Factors, temperature: Array) -> tuple[Factors, Array]:
        seen = lax.cond(
            for_whole_batch(temperature == 1),
            lambda: white,
            lambda: _White.of(_blurred(model, data, factors, temperature - 1), data.y),
        )
        left = seen.y - _expected(seen.effects, factors.probs).sum(axis=0)
        chains = model.firsts(), model.matrices(), seen.effects, factors.probs
        factors, normalisers = lax.scan(refit, left, chains)[1]
        return factors, normalisers.sum() + _terms(white, factors).sum()

    chains, states = model.means.shape[:2]
    even = jnp.full((chains, len(data.y), states), 1 / states, data.y.dtype)
    return method.ascend(sweep, Factors(jnp.zeros_like(even), even), data.y.dtype)


def approximate(method: Ascent, model: FactorialHMM, data: Data) -> tuple[Summit, Evidence]:
    """The best factors found, and their bound, whose gradient holds them fixed."""
    model = cast(model, data.y.dtype)
    white = _White.of(model, data.y)
    summit = _climb(method, model, data, white)
    # The gradient of a chain's normaliser is that of its expected log-prior.
    chains = over_chains(passes.evidence, model, data, summit.factors).log_likelihood.sum()
    found = Evidence.of_terms(_terms(white, summit.factors), jnp.asarray(data.end, jnp.int32))
    return summit, found._replace(log_likelihood=found.log_likelihood + chains)


def evidence(method: Ascent, model: FactorialHMM, data: Data) -> Evidence:
    """The bound."""
    return approximate(method, model, data)[1]


def smooth(method: Ascent, model: FactorialHMM, data: Data) -> tuple[ChainPosterior, Evidence]:
    """Each chain's approximate marginals."""
    summit, found = approximate(method, model, data)
    probs = without_derivatives(summit.factors.probs.swapaxes(0, 1), found.log_likelihood)
    return ChainPosterior(probs, found.log_likelihood, summit.history, summit.converged), found


def sample_posterior(
    method: Ascent, model: FactorialHMM, data: Data, key: PRNGKeyArray, count: int
) -> tuple[Int[Array, "count T M"], Evidence]:
    """Draws from the approximation, in which the chains are independent."""
    (summit, found), model = approximate(method, model, data), cast(model, data.y.dtype)

    def draw(trellis: Trellis, key: PRNGKeyArray) -> Array:
        return paths.sample_paths(trellis, key, count)[0]

    keys = jax.random.split(key, len(model.means))
    return jnp.moveaxis(over_chains(draw, model, data, summit.factors, keys), 0, -1), found


def forecast(
    method: Ascent, model: FactorialHMM, data: Data, steps: int
) -> tuple[Forecast, Evidence]:
    """The moments of what follows, from the approximation at the last step."""
    (summit, found), model = approximate(method, model, data), cast(model, data.y.dtype)
    level, effects = model.effects()

    def step(probs: Float[Array, "M K"], _: None) -> tuple[Array, Forecast]:
        probs = jnp.sum(probs[..., None] * model.matrices(), axis=1)
        added = jnp.sum(probs[..., None] * effects, axis=1, keepdims=True)
        spread = (jnp.sqrt(probs)[..., None] * (effects - added)).reshape(-1, len(level))
        cov = as_matrix(model.noise()) + gram(spread)
        return probs, Forecast(level + added.sum(axis=(0, 1)), cov, Regimes(probs))  # pyright: ignore[reportArgumentType]

    last = without_derivatives(take(summit.factors.probs, data.end - 1, 1), found.log_likelihood)
    return lax.scan(step, last, length=steps)[1], found
