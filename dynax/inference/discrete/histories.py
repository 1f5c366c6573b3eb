"""Forecasts of a switching autoregression, by a recursion for moments.

Given the regimes, the last p values are Gaussian. There is one Gaussian for each history of
the latest few regimes, and those that come to differ only before that are merged into one
with the same mean and covariance. A step is linear given its regime, which depends on nothing
but the regime before, so merging changes no later mean or covariance.
"""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.data import Data
from dynax.core.distributions import Normal
from dynax.core.distributions.moments import pooled_moments
from dynax.inference.discrete.mixtures import RegimeForecast
from dynax.inference.discrete.odds import Odds
from dynax.inference.looping import over_time
from dynax.models.discrete.autoregression import Autoregression, Dynamics
from dynax.models.discrete.lagged import Lagged
from dynax.numerics.algebra import diagonal, indices, outer, take
from dynax.numerics.derivatives import with_derivatives_of
from dynax.numerics.semirings import LOG_SUM, finite_max, log_sum, safe_log
from dynax.numerics.windows import row

_HISTORIES = 64
"""How many are kept apart, unless the filter has more."""

_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Histories(NamedTuple):
    """For each history, the latest regime first: its probability, and the last values of `x`."""

    log_probs: Float[Array, " C"]
    means: Float[Array, "C n"]
    covs: Float[Array, "C n n"]

    @classmethod
    def of(cls, model: Autoregression, odds: Odds) -> Histories:
        """Those of a prediction whose past has no gap."""
        regimes, count = model.sizes.regimes, max(model.size, model.sizes.regimes**2)
        while regimes > 1 and count * regimes <= _HISTORIES:
            count *= regimes
        past: Any = odds.past
        lags = jax.vmap(lambda state: model.lags_in(state, past).ravel())(indices(model.size))
        copies = count // model.size
        logs, lags = (jnp.repeat(x, copies, axis=0) for x in (odds.log_probs, lags))
        return cls(
            logs - math.log(copies), lags, jnp.zeros(lags.shape + lags.shape[-1:], lags.dtype)
        )

    def _per_history(self, per_regime: Array) -> Array:
        return jnp.repeat(per_regime, len(self.means) // len(per_regime), axis=0)

    def extended(self, now: Dynamics) -> Histories:
        """With this step's `x` in front, and without the oldest."""

        def extend(mean: Array, cov: Array, own: Dynamics) -> tuple[Array, Array]:
            m, ar = len(own.intercept), jnp.hstack(own.ar)
            across = _product(ar, cov)
            newest = _product(across, ar.T) + own.variance
            across, newest = across[:, :-m], (newest + newest.T) / 2
            mean = jnp.concatenate([own.intercept + _product(ar, mean), mean[:-m]])
            return mean, jnp.block([[newest, across], [across.T, cov[:-m, :-m]]])

        own = jax.tree.map(self._per_history, now)
        return Histories(self.log_probs, *jax.vmap(extend)(self.means, self.covs, own))

    def given(self, y: Float[Array, " m"], now: Dynamics) -> Histories:
        """Conditioned on the entries of this step's `y` that are not NaN, one at a time."""
        seen = ~jnp.isnan(y)

        def condition(moments: tuple[Array, Array], entry: Any) -> tuple[Any, Array]:
            (mean, cov), (place, is_seen, x) = moments, entry
            across = take(cov, place)
            variance = take(across, place)
            gain, miss = jnp.where(is_seen, across / variance, 0), x - take(mean, place)
            log_density = jnp.where(is_seen, -(miss**2 / variance + jnp.log(variance)) / 2, 0)
            return (mean + gain * miss, cov - outer(gain, across)), log_density

        def of_history(mean: Array, cov: Array, level: Array) -> Any:
            entries = indices(len(y)), seen, jnp.where(seen, y, 0) - level
            return lax.scan(condition, (mean, cov), entries)

        moments, logs = jax.vmap(of_history)(self.means, self.covs, self._per_history(now.mean))
        logs = jnp.where(jnp.isneginf(self.log_probs), -jnp.inf, logs.sum(axis=1))
        logs = self.log_probs + (logs - finite_max(logs, 0))
        return Histories(logs - log_sum(logs), *moments)

    def moved(self, matrix: Float[Array, "K K"]) -> Histories:
        """One step on: the oldest regime is merged away, and a new one drawn."""
        logs, means, covs = (x.reshape(-1, len(matrix), *x.shape[1:]) for x in self)
        probs = jnp.exp(logs - finite_max(logs, 1))
        totals = probs.sum(axis=1, keepdims=True)
        merged = jax.vmap(pooled_moments)(probs / jnp.where(totals > 0, totals, 1), means, covs)
        moments = (jnp.concatenate([x] * len(matrix)) for x in merged)
        return Histories(Lagged(safe_log(matrix)).push(LOG_SUM, self.log_probs), *moments)

    def forecast(self, now: Dynamics) -> RegimeForecast:
        """That of this step's `y`, once extended."""
        regimes, m = now.mean.shape
        means, covs = self.means[:, :m] + self._per_history(now.mean), self.covs[:, :m, :m]
        weights, variances = jnp.exp(self.log_probs), jax.vmap(diagonal)(covs)
        # A history that cannot happen may have no spread.
        components = Normal(means, jnp.sqrt(jnp.where(weights[:, None] > 0, variances, 1)))
        probs = weights.reshape(regimes, -1).sum(axis=1)
        return RegimeForecast.of(pooled_moments(weights, means, covs), probs, weights, components)


def last_complete(model: Autoregression, data: Data, before: Array) -> Int[Array, ""]:
    """The last step, up to the one after the data, whose past has no gap; or else 0.

    `before` is the past of the first step.
    """
    gaps = jnp.concatenate([jnp.isnan(before).any(axis=1)[::-1], jnp.isnan(data.y).any(axis=1)])
    blocked = lax.reduce_window(gaps, False, lax.bitwise_or, (model.sizes.order,), (1,), "VALID")
    steps = indices(len(blocked))
    return jnp.max(jnp.where(blocked | (steps > data.end), 0, steps))


def _parameters(model: Autoregression, data: Data, step: Array) -> tuple[Dynamics, Array]:
    """Those of one step, and the transition matrix into the next."""
    setting, varying = over_time(model, data)
    now: Any = setting(row(varying, step))
    then: Any = setting(row(varying, step + 1))
    return now.model.dynamics(now.u), then.model.matrix(then.u)


def _absorb(model: Autoregression, data: Data, step: Array, histories: Histories) -> Histories:
    now, matrix = _parameters(model, data, step)
    return histories.extended(now).given(take(data.y, step), now).moved(matrix)


def _caught_up(model: Autoregression, data: Data, first: Array, histories: Histories) -> Histories:
    """Through the steps from `first` to the end, which have gaps or come just after one."""
    arrays, rest = eqx.partition(model, eqx.is_array)

    def only_those(arrays: PyTree, data: Data, ends: Array, histories: Histories) -> Histories:
        model = eqx.combine(arrays, rest)
        return lax.fori_loop(ends[0], ends[1], lambda t, x: _absorb(model, data, t, x), histories)

    def all_steps(arrays: PyTree, data: Data, ends: Array, histories: Histories) -> Histories:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def step(x: Histories, t: Array) -> tuple[Histories, None]:
            absorb = functools.partial(_absorb, eqx.combine(arrays, rest), data, t)
            return lax.cond((ends[0] <= t) & (t < ends[1]), absorb, lambda x: x, x), None

        return lax.scan(step, histories, indices(len(data.y)))[0]

    # A loop of unknown length has no reverse derivative.
    ends = jnp.array([first, data.end], jnp.int32)
    return with_derivatives_of(all_steps, only_those)(arrays, data, ends, histories)


def forecast(
    model: Autoregression, data: Data, first: Int[Array, ""], odds: Odds, steps: int
) -> RegimeForecast:
    """The `steps` observations after the data, given the `odds` of their step `first`."""

    def step(histories: Histories, ahead: Array) -> tuple[Histories, RegimeForecast]:
        now, matrix = _parameters(model, data, data.end + ahead)
        histories = histories.extended(now)
        return histories.moved(matrix), histories.forecast(now)

    start = _caught_up(model, data, first, Histories.of(model, odds))
    return lax.scan(step, start, indices(steps))[1]
