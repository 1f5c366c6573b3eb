"""Dynamic factors: many series driven by a few autoregressive ones (Stock and Watson 1989)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from dynax.core.checks import check_count
from dynax.core.errors import InputError
from dynax.core.parameters import covariance, free, stable
from dynax.core.system import Prior
from dynax.models.ready.arguments import as_parameter, as_variance, check_stable, known_value
from dynax.models.ready.clues import Clues, typical_square, typical_value
from dynax.models.ready.part import Block, Part, left_out, per_entry
from dynax.models.ready.sums import Sum
from dynax.numerics.algebra import as_matrix
from dynax.numerics.lyapunov import stationary_covariance

_PERSISTENCE = 0.5
"""The autoregressive coefficient from which each factor starts."""

_LEAST_SHARE = 0.05


class DynamicFactors(Part):
    """A vector autoregression, seen through loadings and each series' own noise."""

    loadings: Any
    ar: Any
    variance: Any
    noise_variance: Any
    mean: Any

    def block(self, sensors: int) -> Block:
        """The factors, then their lags."""
        count = self.loadings.shape[1]
        lags = jnp.reshape(self.ar, (count, -1))
        size = lags.shape[1]
        F = jnp.vstack([lags, np.eye(size - count, size)])
        Q = jnp.pad(per_entry(self.variance, count), (0, size - count)).astype(F.dtype)
        H = jnp.pad(self.loadings, ((0, 0), (0, size - count)))
        prior = Prior(np.zeros(size), stationary_covariance(F, as_matrix(Q)), ())
        R, d = (per_entry(x, sensors) for x in (self.noise_variance, self.mean))
        return Block(prior, F, Q, H, R, d=d)

    def sensors(self) -> int:
        """One for each row of the loadings."""
        return self.loadings.shape[0]

    def named_states(self) -> dict[str, Sequence[int]]:
        """The factors."""
        return {"values": range(self.loadings.shape[1])}

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """From the principal components of the standardised series."""
        count = self.loadings.shape[1]
        mean = np.array([typical_value(column) for column in clues.y.T])
        sd = np.sqrt([typical_square(column) for column in (clues.y - mean).T])
        scores = np.nan_to_num((clues.y - mean) / sd)
        if "loadings" in self.to_guess:
            axes = np.linalg.eigh(scores.T @ scores)[1][:, -count:]
            loadings = axes @ np.linalg.pinv(axes[:count]) * np.outer(sd, 1 / sd[:count])
        else:
            loadings = np.asarray(self.loadings)
        weights = loadings / sd[:, None]
        sizes = np.sqrt([typical_square(column) for column in weights.T])
        factors = scores @ np.linalg.pinv(weights / sizes).T / sizes
        unexplained = np.mean((scores - factors @ weights.T) ** 2, axis=0)
        # Each variance keeps a share of the whole, so that none starts on the boundary.
        shocks = factors.T @ factors / len(factors) * (1 - _PERSISTENCE**2)
        return {
            "loadings": np.vstack([np.eye(count), loadings[count:]]),
            "variance": shocks + np.diag(_LEAST_SHARE / sizes**2),
            "noise_variance": sd**2 * (unexplained + _LEAST_SHARE),
            "mean": mean,
        }


def _default_loadings(series: int, factors: int) -> Any:
    """Loadings to learn, but for the first rows, which are held at the identity."""
    return free(np.eye(series, factors), fixed=np.indices((series, factors))[0] < factors)


def _default_ar(factors: int, order: int) -> Any:
    lags = np.eye(factors, factors * order) * _PERSISTENCE
    if factors == 1:
        return stable(lags[0])
    # The map onto stable matrices depends on the factors' units. Without it, unstable lags
    # have no likelihood, and the search steps back from them.
    return free(lags)


def dynamic_factors(
    series: int,
    factors: int = 1,
    order: int = 1,
    *,
    loadings: Any = None,
    ar: Any = None,
    variance: Any = None,
    noise_variance: Any = None,
    mean: Any = None,
    name: str = "factors",
) -> Sum:
    """Several series that share a few stationary factors.

        y[t] = mean + loadings f[t] + N(0, noise_variance)
        f[t] = ar (f[t-1], ..., f[t-order]) + N(0, variance)

    By default the first rows of `loadings` are held at the identity, which identifies
    the model: factor i is the common part of series i, in its units.
    """
    series, factors = check_count(series, "series"), check_count(factors, "factors")
    size = factors * check_count(order, "order")
    if factors > series:
        raise InputError(f"{series} series cannot reveal {factors} factors.")
    ar_shapes = [(factors, size)] + [(size,)] * (factors == 1) + [()] * (size == 1)
    ar = as_parameter(_default_ar(factors, order) if ar is None else ar, "ar", ar_shapes)
    if (known := known_value(ar)) is not None:
        check_stable(known.reshape(factors, size), "ar")
    to_guess = left_out(
        loadings=loadings, variance=variance, noise_variance=noise_variance, mean=mean
    )
    loadings = _default_loadings(series, factors) if loadings is None else loadings
    variance = covariance(np.eye(factors)) if variance is None else variance
    part = DynamicFactors(
        as_parameter(loadings, "loadings", [(series, factors)]),
        ar,
        as_variance(variance, "variance", 1.0, factors),
        as_variance(noise_variance, "noise_variance", np.ones(series), series),
        as_parameter(free(np.zeros(series)) if mean is None else mean, "mean", [(series,), ()]),
        to_guess=to_guess,
    )
    return Sum.of({name: part})
