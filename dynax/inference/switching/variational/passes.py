"""The sweeps between the two chains, and what the verbs make of their outcome."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.data import Data
from dynax.core.moves import Matrix
from dynax.core.results import Forecast, Moments
from dynax.core.time_variation import PerStep
from dynax.inference.discrete import passes, paths
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.evidence import NOISELESS, Evidence
from dynax.inference.gaussian.derivatives import SEQUENTIAL
from dynax.inference.looping import first_setting, over_time
from dynax.inference.switching.collapsing import IMM
from dynax.inference.switching.results import SwitchingMoments
from dynax.inference.switching.variational.averaging import Averaged, Weights, smoothed_pairs
from dynax.inference.switching.variational.misfits import Terms, Variables, own_states
from dynax.inference.switching.whole_series import Equations, forecast_from, state_of
from dynax.inference.variational.ascent import Ascent, Bounded, Summit
from dynax.models.switching.base import RegimeState
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.numerics.algebra import gram, indices
from dynax.numerics.derivatives import (
    differentiable_once,
    held_still,
    pin,
    with_derivatives_of,
    without_derivatives,
)
from dynax.numerics.semirings import safe_log
from dynax.numerics.windows import row, window


class VariationalPosterior(Bounded, SwitchingMoments):
    """The approximation's `probs`, `mean` and `cov`, and its `lower_bound`."""

    timeless_fields: ClassVar[tuple[str, ...]] = ("lower_bound", "history", "converged")

    lower_bound: AnyArray
    history: AnyArray
    """The bound after each sweep. The last one fills the places of those not needed."""
    converged: AnyArray


class Factors(NamedTuple):
    """The two chains after a sweep."""

    weights: Weights
    """The probabilities from which the chain of states was made."""
    pairs: Variables
    """That chain: each state and the one before it."""
    log_emissions: Weights
    """Those that make the chain of regimes."""
    probs: Weights
    counts: Any
    """The expected moves in that chain."""


class Approximation(NamedTuple):
    """The outcome of the sweeps over one series."""

    terms: Terms
    regimes: Trellis
    """The chain of regimes."""
    summit: Summit
    evidence: Evidence
    """The bound, with the derivatives that it has at a maximum over the factors."""


def _prior_chain(model: SwitchingLinearGaussian, data: Data) -> Trellis:
    (setting, varying), dtype, steps = over_time(model, data), data.y.dtype, len(data.y)

    def moves(own: PyTree) -> Float[Array, "K K"]:
        now: Any = setting(own)
        return now.model.transition_probs(now.u, dtype)

    first: Any = first_setting(model, data).model
    later = jax.vmap(moves, axis_size=steps - 1)(window(varying, 1, steps - 1))
    each: Any = PerStep(jnp.concatenate([jnp.eye(model.num_regimes, dtype=dtype)[None], later]))
    silent = jnp.zeros((steps, model.num_regimes), dtype)
    return Trellis.of_arrays(first.first_probs(dtype), Matrix(each), silent, data.length)


def _climbed(method: Ascent, model: Any, data: Data, terms: Terms, chain: Trellis) -> Summit:
    """The higher of two ascents: from the probabilities that IMM finds, and with annealing."""
    terms, dtype = terms._replace(readings=terms.readings.compressed()), data.y.dtype
    slack, real = model.slack(dtype), chain.real[:, None]

    def sweep(before: Factors, temperature: Array) -> tuple[Factors, Float[Array, ""]]:
        weights = jnp.where(real, before.probs, 1 / model.num_regimes)
        averaged = Averaged.of(terms, weights)
        pairs, of_states = smoothed_pairs(*averaged.arrays(terms, weights, data, slack))
        # The states' own normaliser already counts the weighted mean of the log-densities.
        expected = terms.expected(pairs)
        gains = expected - jnp.sum(weights * expected, axis=1, keepdims=True)
        gains = jnp.where(real, gains, 0)
        probs, counts, of_regimes = passes.expectations(chain._replace(rows=gains / temperature))
        bound = of_states.log_likelihood + jnp.sum(averaged.log_scales) + of_regimes.log_likelihood
        bound += (1 - 1 / temperature) * jnp.sum(probs * gains)
        return Factors(weights, pairs, gains, probs, counts), bound

    steps, size = len(data.y), terms.moves.rows.shape[-1] - 1
    pairs = Variables(jnp.zeros((steps, size), dtype), jnp.zeros((steps, size, size), dtype))

    def ascend(start: tuple[Weights, Array]) -> Summit:
        probs, annealed = start
        return method.ascend(
            sweep, Factors(probs, pairs, probs, probs, chain.moves), dtype, annealed
        )

    guess = IMM().smooth_from(model, data, IMM().first_state(model, data))[0].probs
    if not method.annealing:
        return ascend((guess, jnp.bool_(False)))
    summits = lax.map(ascend, (jnp.stack([guess, guess]), indices(2) > 0))
    return row(summits, (summits.bound[1] > summits.bound[0]).astype(jnp.int32))


def _with_factors_held(
    slack: float, _: Array, factors: Factors, terms: Terms, chain: Trellis, data: Data
) -> Float[Array, ""]:
    """The bound up to a constant. At a maximum, its gradient owes nothing to the factors'."""
    regimes = chain._replace(rows=pin(factors.log_emissions, terms.expected(factors.pairs)))
    averaged = Averaged.of(lax.stop_gradient(terms), factors.weights)
    of_direct = SEQUENTIAL.evidence(*averaged.arrays(terms, factors.weights, data, slack))
    return differentiable_once(passes.evidence(regimes).log_likelihood + of_direct.log_likelihood)


def approximate(method: Ascent, model: SwitchingLinearGaussian, data: Data) -> Approximation:
    """The two chains that bound the log-likelihood best, as far as sweeps can find them."""
    slack = model.slack(data.y.dtype)
    terms, chain = Terms.of(Equations.of(model, data), data, slack), _prior_chain(model, data)
    summit = _climbed(method, *held_still((model, data, terms, chain)))

    faulty = ~jnp.all(jnp.isfinite(terms.moves.constant + terms.readings.constant), axis=1)
    step = jnp.where(terms.noiseless, NOISELESS, jnp.argmax(faulty)).astype(jnp.int32)
    sound = jnp.isfinite(summit.bound)
    of_held = with_derivatives_of(functools.partial(_with_factors_held, slack), lambda x, *_: x)
    bound = of_held(jnp.where(sound, summit.bound, jnp.nan), summit.factors, terms, chain, data)
    regimes = chain._replace(rows=summit.factors.log_emissions)
    return Approximation(terms, regimes, summit, Evidence(bound, jnp.where(sound, chain.end, step)))


def _moments(factors: Factors) -> SwitchingMoments:
    states = own_states(factors.pairs)
    return SwitchingMoments(states.mean, jax.vmap(gram)(states.loads), factors.probs)


def evidence(method: Ascent, model: SwitchingLinearGaussian, data: Data) -> Evidence:
    """The bound."""
    return approximate(method, model, data).evidence


def smooth(
    method: Ascent, model: SwitchingLinearGaussian, data: Data
) -> tuple[VariationalPosterior, Evidence]:
    """Each regime and state under the approximation."""
    _, _, summit, found = approximate(method, model, data)
    own, history = without_derivatives(
        (_moments(summit.factors), summit.history), found.log_likelihood
    )
    fields = own.mean, own.cov, own.probs, found.log_likelihood, history, summit.converged
    return VariationalPosterior(*fields), found


def forecast(
    method: Ascent, model: SwitchingLinearGaussian, data: Data, steps: int
) -> tuple[Forecast, Evidence]:
    """The `steps` observations after the data, from the approximation at their last step."""
    _, _, summit, found = approximate(method, model, data)
    end, count = jnp.asarray(data.end, jnp.int32), model.num_regimes
    last = without_derivatives(row(_moments(summit.factors), end - 1), found.log_likelihood)
    copies = Moments(lax.broadcast(last.mean, (count,)), lax.broadcast(last.cov, (count,)))
    state = state_of(safe_log(last.probs), copies, end - 1, model.slack(data.y.dtype))
    predicted = IMM()._predict(model, state, row(data.inputs, end))
    return forecast_from(model, data, steps, predicted, found)


def sample_posterior(
    method: Ascent, model: SwitchingLinearGaussian, data: Data, key: PRNGKeyArray, count: int
) -> tuple[RegimeState, Evidence]:
    """Draws from the two chains, which are independent of each other."""
    terms, regimes, summit, found = approximate(method, model, data)
    terms, weights, (one, other) = (
        lax.stop_gradient(terms),
        summit.factors.weights,
        jax.random.split(key),
    )
    arrays = Averaged.of(terms, weights).arrays(terms, weights, data, model.slack(data.y.dtype))
    x = without_derivatives(SEQUENTIAL.sample_paths(*arrays, other, count)[0], found.log_likelihood)
    return RegimeState(paths.sample_paths(regimes, one, count)[0], x), found
