"""Drawing the regimes of a semi-Markov model, whose visits may be as long as the series."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from dynax.core.checks import covariance_slack
from dynax.core.data import Data
from dynax.inference.looping import over_time
from dynax.models.discrete.hsmm import HSMM
from dynax.numerics.algebra import first_largest, indices, take
from dynax.numerics.scan import scan_values
from dynax.numerics.semirings import safe_log

_OLDEST_START = 4096
"""How long before the first step a stationary start may have begun, unless `max_dwell` is more."""


def draw_visits(
    model: HSMM, data: Data, key: PRNGKeyArray
) -> tuple[Int[Array, " T"], Bool[Array, " T"]]:
    """An expanded state in each step's regime, and whether it came from valid probabilities."""
    (setting, varying), (steps, dtype) = over_time(model, data), (len(data.y), data.y.dtype)
    at_first: Any = setting(jax.tree.map(lambda x: x[0], varying))
    ages = model.ages
    if model.is_truncated:
        ages = steps + (max(ages, _OLDEST_START) if model.is_stationary else 1)
    hazards, keys = at_first.model.hazards(ages), jax.random.split(key, 3)
    first = at_first.model.first_visit(at_first.u, ages)
    too_old = model.is_truncated & (first[:, -steps:].sum() > covariance_slack(dtype))

    def step(before: tuple[Array, Array], row: Any) -> tuple[Any, tuple[Array, Array]]:
        (regime, age), (is_first, chance, noise, own) = before, row
        now: Any = setting(own)
        scores = take(safe_log(now.model.next_regimes(now.u)), regime) + noise
        log_leave = take(hazards.log_leave.ravel(), regime * ages + age)
        ends = ~is_first & (chance < log_leave)
        regime = jnp.where(ends, first_largest(scores), regime)
        age = jnp.where(ends, 0, jnp.minimum(age + ~is_first, ages - 1))
        return (regime, age), (regime, is_first | ~jnp.isnan(scores + log_leave).any())

    start = jnp.divmod(jax.random.categorical(keys[0], safe_log(first).ravel()), ages)
    chances = -jax.random.exponential(keys[1], (steps,), dtype)
    noise = jax.random.gumbel(keys[2], (steps, model.regimes), dtype)
    rows = indices(steps) == 0, chances, noise, varying
    regimes, valid = scan_values(step, tuple(x.astype(jnp.int32) for x in start), rows)[1]
    return regimes * model.ages, valid & ~too_old & ~jnp.isnan(first).any()
