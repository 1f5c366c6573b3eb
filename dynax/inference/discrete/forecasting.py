"""The distribution of observations that are yet to come."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.core.data import Data
from dynax.core.distributions.base import Distribution
from dynax.core.distributions.entries import circular_entries
from dynax.core.distributions.moments import covariance_of, mean_of, pooled_moments
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.results import Moments
from dynax.inference.discrete import histories
from dynax.inference.discrete.mixtures import RegimeForecast, if_arrays
from dynax.inference.discrete.odds import Odds
from dynax.inference.evidence import Evidence
from dynax.inference.looping import over_time, with_next
from dynax.models.conditionals import stated_moments
from dynax.models.discrete.autoregression import Autoregression
from dynax.models.discrete.base import DiscreteModel, Past
from dynax.models.discrete.factorial import FactorialHMM
from dynax.models.discrete.hsmm import HSMM
from dynax.numerics.algebra import as_matrix, indices
from dynax.numerics.semirings import SUM_PRODUCT


def _moments(emitted: Any, dtype: Any) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
    if isinstance(emitted, Distribution):  # Their variances may be infinite.
        return mean_of(emitted).ravel().astype(dtype), covariance_of(emitted).astype(dtype)
    mean, noise = stated_moments(emitted, "emissions", dtype)
    return mean, as_matrix(noise)


def _mixture(
    model: DiscreteModel, probs: Float[Array, " S"], u: PyTree | None, past: Past | None
) -> RegimeForecast:
    if isinstance(model, FactorialHMM):
        return RegimeForecast.of_chains(cast(model, probs.dtype), probs)
    if isinstance(model, HSMM):  # The ages of a regime all emit alike.
        model, probs = model.jumps, model.regime_probs(probs)

    def of_state(state: Array) -> tuple[Array, Array, Any]:
        emitted = model.emitted(state, u, past)
        return *_moments(emitted, probs.dtype), if_arrays(emitted)

    means, covs, components = jax.vmap(of_state)(indices(model.size))
    circular = circular_entries(model.emitted(jnp.int32(0), u, past))
    seen = pooled_moments(probs, means, covs, circular)
    return RegimeForecast.of(seen, model.regime_probs(probs), probs, components)


def observe(model: DiscreteModel, odds: Odds, u: PyTree | None) -> Moments:
    """The moments of the observation at the step of `odds`; NaN if its past has a gap."""
    found = _mixture(model, odds.probs, u, odds.past)
    return Moments(found.mean, found.cov)


def _of_mixtures(model: DiscreteModel, data: Data, odds: Odds, steps: int) -> RegimeForecast:
    if odds.past is not None and steps > 1:
        raise InputError(
            f"The emissions of a {type(model).__name__} depend on earlier observations in a way "
            "that is known only one step ahead. Use steps=1, or a dx.AutoregressiveHMM."
        )
    setting, varying = over_time(model, data)

    def step(probs: Array, row: Any) -> tuple[Array, RegimeForecast]:
        now: Any = setting(row[1][0])
        then: Any = setting(row[1][1])
        moves = cast(then.model.moves(then.u), probs.dtype)
        return moves.push(SUM_PRODUCT, probs), _mixture(now.model, probs, now.u, odds.past)

    return jax.lax.scan(step, odds.probs, (indices(steps), with_next(varying, data.end, steps)))[1]


def forecast(
    model: DiscreteModel,
    data: Data,
    steps: int,
    first: Odds,
    predict_next: Callable[[Data], tuple[Odds, Evidence]],
) -> tuple[RegimeForecast, Evidence]:
    """The `steps` observations after the data, whose own first step has the odds `first`."""
    if first.past is None or not isinstance(model, Autoregression):
        odds, found = predict_next(data)
        return _of_mixtures(model, data, odds, steps), found
    origin = histories.last_complete(model, data, first.past)
    odds, found = predict_next(data._replace(length=jnp.maximum(origin, 1)))
    odds = jax.tree.map(lambda a, b: jnp.where(origin == 0, a, b), first, odds)
    return histories.forecast(model, data, origin, odds, steps), found
