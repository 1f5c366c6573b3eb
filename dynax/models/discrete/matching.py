"""Starts for emissions: those with the moments of weighted observations. NumPy's work."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from dynax.core.categorical import Categorical
from dynax.core.distributions import (
    Bernoulli,
    Gamma,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    SplineDensity,
    StudentT,
    VonMises,
)
from dynax.core.distributions.independent import Independent
from dynax.core.distributions.mixture import Mixture
from dynax.core.parameters.backend import ratio
from dynax.core.parameters.base import ArrayParameter
from dynax.core.parameters.bounded import Simplex
from dynax.core.parameters.covariance import Covariance
from dynax.core.parameters.moving import moved_to
from dynax.core.precision import call_compiled
from dynax.models.discrete import clustering
from dynax.models.discrete.clustering import Rows, Weights
from dynax.models.discrete.members import Members, shape_of, with_field

Table = Float[np.ndarray, "M m"]

_FIRST_DF = 6.0

_BINS_A_PIECE, _SPLINE_ROUNDS = 8, 20


class Sample(NamedTuple):
    """Observations, in which NaN is missing, and each member's share of them."""

    y: Rows
    weights: Weights
    members: Members

    def mean_of(self, values: Rows) -> Table:
        """Each member's mean of each column."""
        seen = np.isfinite(values)
        return (self.weights.T @ np.where(seen, values, 0)) / (self.weights.T @ seen)

    def moments(self) -> tuple[Table, Table]:
        """The means and the variances."""
        centre = np.nan_to_num(self.mean_of(self.y)).mean(axis=0)
        offsets = self.mean_of(self.y - centre)
        return centre + offsets, self.mean_of((self.y - centre) ** 2) - offsets**2

    def counts(self, outcomes: Rows, size: int) -> Float[np.ndarray, "M m size"]:
        """The weight of each whole number below `size`."""
        bins = np.where((outcomes >= 0) & (outcomes < size), outcomes, size).astype(int)
        each = [[np.bincount(x, own, size + 1) for x in bins.T] for own in self.weights.T]
        return np.array(each)[..., :size]


def _normal(_: Normal, sample: Sample) -> dict[str, Any]:
    mean, variance = sample.moments()
    return {"loc": mean, "scale": np.sqrt(variance)}


def _student(_: StudentT, sample: Sample) -> dict[str, Any]:
    mean, variance = sample.moments()
    scale = np.sqrt(variance * (1 - 2 / _FIRST_DF))
    return {"df": np.full_like(mean, _FIRST_DF), "loc": mean, "scale": scale}


def _multivariate(normal: MultivariateNormal, sample: Sample) -> dict[str, Any]:
    mean, variance = sample.moments()
    if len(shape_of(normal.cov)) < len(sample.members.shape) + 2:
        return {"loc": mean, "cov": variance}
    covs = []
    for centre, own, weights in zip(mean, variance, sample.weights.T, strict=True):
        # Gaps count as 0, and a little more on the diagonal keeps the matrix definite.
        z = np.nan_to_num((sample.y - centre) / np.sqrt(own))
        correlations = (z.T * weights) @ z / weights.sum() * (1 - 1 / (2 + weights.sum()))
        np.fill_diagonal(correlations, 1)
        covs.append(correlations * np.sqrt(np.outer(own, own)))
    return {"loc": mean, "cov": np.array(covs)[:, None]}


def _mean_count(sample: Sample) -> Table:
    """The mean, as if half an observation more had been 1/2: inside the range of any count."""
    size = sample.weights.sum(axis=0)[:, None]
    return (sample.mean_of(sample.y) * size + 0.25) / (size + 0.5)


def _negative_binomial(_: NegativeBinomial, sample: Sample) -> dict[str, Any]:
    mean, variance = _mean_count(sample), sample.moments()[1]
    return {"mean": mean, "concentration": mean**2 / np.maximum(variance - mean, mean / 2)}


def _gamma(_: Gamma, sample: Sample) -> dict[str, Any]:
    mean, variance = sample.moments()
    return {"concentration": mean**2 / variance, "rate": mean / variance}


def _von_mises(_: VonMises, sample: Sample) -> dict[str, Any]:
    arrow = sample.mean_of(np.exp(1j * sample.y))
    length = np.abs(arrow)
    # The approximation of Banerjee, Dhillon, Ghosh and Sra (2005).
    return {"loc": np.angle(arrow), "concentration": length * (2 - length**2) / (1 - length**2)}


def _categorical(distribution: Categorical, sample: Sample) -> dict[str, Any]:
    size = shape_of(distribution.probs)[-1]
    return {"probs": sample.counts(sample.y, size) + 1 / size}


@functools.cache
def _basis(pieces: int) -> Float[np.ndarray, "bins pieces"]:
    """The density of each piece on a fine grid from the first centre to the last."""
    grid = np.linspace(0, 1, _BINS_A_PIECE * pieces)
    unit = SplineDensity(np.full(pieces, 1 / pieces), 0.0, 1.0)
    return np.exp(np.asarray(call_compiled(SplineDensity.log_basis, unit, grid), float))


def _spline(spline: SplineDensity, sample: Sample) -> dict[str, Any]:
    pieces = shape_of(spline.weights)[-1]
    basis, (lower, upper) = _basis(pieces), map(sample.members.table, (spline.lower, spline.upper))
    if np.ptp(lower, axis=0).any() or np.ptp(upper, axis=0).any():
        return {}
    places = np.clip((sample.y - lower[0]) / (upper[0] - lower[0]), 0, 1)
    counts = sample.counts(np.rint(places * (len(basis) - 1)), len(basis))
    weights = np.ones((*counts.shape[:2], pieces))
    for _ in range(_SPLINE_ROUNDS):
        weights = weights * (ratio(counts, weights @ basis.T) @ basis) + 1 / pieces
    return {"weights": weights}


_ESTIMATES: dict[type, Callable[[Any, Sample], dict[str, Any]]] = {
    Normal: _normal,
    StudentT: _student,
    MultivariateNormal: _multivariate,
    Poisson: lambda _, sample: {"rate": _mean_count(sample)},
    Bernoulli: lambda _, sample: {"probs": _mean_count(sample)},
    NegativeBinomial: _negative_binomial,
    Gamma: _gamma,
    VonMises: _von_mises,
    Categorical: _categorical,
    SplineDensity: _spline,
}


def _with_estimate(distribution: Any, name: str, table: np.ndarray, sample: Sample) -> Any:
    """With one parameter moved, if it is wrapped in a way that can hold the estimate."""
    parameter, members, rank = getattr(distribution, name), sample.members, table.ndim - 2
    if not isinstance(parameter, ArrayParameter):
        return distribution
    own_rank = 1 if isinstance(parameter, Simplex) else 2 * isinstance(parameter, Covariance)
    masked = rank == 2 and parameter.fixed.array.any()
    if rank != own_rank or masked or not members.fits(parameter, table.shape[1], rank):
        return distribution
    sizes = sample.weights.sum(axis=0).reshape(-1, *(1,) * (table.ndim - 1))
    value = members.mean(table * sizes, sizes, parameter.shape, rank)[0]
    if not np.isfinite(value).all():
        return distribution
    moved = moved_to(parameter, value)
    sound = np.isfinite(moved.raw[~moved.fixed.array]).all() or rank == 1
    return with_field(distribution, name, moved) if sound else distribution


def _mixture(mixture: Mixture, sample: Sample, random: np.random.Generator | None) -> Mixture:
    count, z = shape_of(mixture.weights)[-1], features(mixture.components, sample.y, None)
    shares = [clustering.divided(z, own, count, random) for own in sample.weights.T]
    inner = Sample(sample.y, np.hstack(shares), Members((*sample.members.shape, count)))
    mixture = with_field(mixture, "components", matched(mixture.components, inner, random))
    return _with_estimate(mixture, "weights", inner.weights.sum(0).reshape(-1, 1, count), sample)


def matched(distribution: Any, sample: Sample, random: np.random.Generator | None) -> Any:
    """A wrapped stack, moved to the sample's moments. What has no estimate stays as it is."""
    if isinstance(distribution, Mixture):
        return _mixture(distribution, sample, random)
    if isinstance(distribution, Independent):
        pairs = zip(distribution.parts, sample.members.columns(distribution), strict=True)
        parts = (matched(part, sample._replace(y=sample.y[:, own]), random) for part, own in pairs)
        return with_field(distribution, "parts", tuple(parts))
    if estimate := _ESTIMATES.get(type(distribution)):
        for name, table in estimate(distribution, sample).items():
            distribution = _with_estimate(distribution, name, table, sample)
    return distribution


def features(distribution: Any, y: Rows, members: Members | None) -> Rows:
    """Columns in which observations that are alike lie near each other."""
    if isinstance(distribution, Mixture):
        return features(distribution.components, y, None)
    if isinstance(distribution, Independent) and members is not None:
        pairs = zip(distribution.parts, members.columns(distribution), strict=True)
        return np.hstack([features(part, y[:, own], members) for part, own in pairs])
    if isinstance(distribution, VonMises):
        return np.hstack([np.cos(y), np.sin(y)])
    if isinstance(distribution, Categorical | Bernoulli):
        return np.hstack([clustering.frequencies(column) for column in y.T])
    return y
