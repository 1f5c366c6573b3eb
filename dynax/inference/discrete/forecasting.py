"""The distribution of observations that are yet to come."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dynax.core.data import Data
from dynax.core.regimes import Regimes
from dynax.core.results import Forecast, Moments
from dynax.inference.discrete.odds import Odds
from dynax.inference.looping import over_time, with_next
from dynax.models.conditionals import moments
from dynax.models.discrete.base import DiscreteModel
from dynax.numerics.algebra import as_matrix, dot, indices
from dynax.numerics.semirings import SUM_PRODUCT


def observe(model: DiscreteModel, odds: Odds, u: PyTree | None) -> Moments:
    """The moments of the observation at the step of `odds`: those of a mixture."""

    def of_state(state: Array) -> tuple[Array, Array]:
        mean, noise = moments(model.emitted(state, u, odds.past), "emissions", odds.log_probs.dtype)
        return mean, as_matrix(noise)

    (means, covs), probs = jax.vmap(of_state)(indices(model.size)), odds.probs
    mean = dot(probs, means)
    apart = means - mean[None]
    spread = covs + apart[:, :, None] * apart[:, None, :]
    return Moments(mean, jnp.sum(probs[:, None, None] * spread, axis=0))


def forecast(model: DiscreteModel, data: Data, odds: Odds, steps: int) -> Forecast:
    """The `steps` observations after the data, given the `odds` of the first of them."""
    setting, varying = over_time(model, data)

    def step(probs: Array, row: Any) -> tuple[Array, Forecast]:
        now, then = map(setting, row[1])
        seen = observe(now.model, odds._replace(log_probs=jnp.log(probs)), now.u)
        ahead = Forecast(seen.mean, seen.cov, Regimes(now.model.regime_probs(probs)))
        return then.model.moves(then.u).push(SUM_PRODUCT, probs), ahead

    return jax.lax.scan(step, odds.probs, (indices(steps), with_next(varying, data.end, steps)))[1]
