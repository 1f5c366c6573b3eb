"""Results for each series of a `Sequences`."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray
from dynax.core.results import Posterior
from dynax.core.sequences import Places
from dynax.numerics.sharding import indexable


def in_order(groups: Sequence[PyTree], places: Places) -> PyTree:
    """The groups' results as one, with a row for each series. Rows must be of one shape."""
    sizes = [len(jax.tree.leaves(group)[0]) for group in groups]
    order = places.order(sizes)
    if len(groups) == 1 and np.array_equal(order, np.arange(sizes[0])):
        return groups[0]
    groups = indexable(groups)
    return jax.tree.map(lambda *x: x[0].__array_namespace__().concatenate(x)[order], *groups)


def by_series(groups: Sequence[AnyArray], places: Places, time_axis: int = 0) -> Any:
    """Each series' array without padding: stacked if all are of one length, else a list."""
    before = (slice(None),) * time_axis
    if np.ptp(places.lengths) == 0:
        return in_order([x[:, *before, : places.lengths[0]] for x in groups], places)
    groups = indexable(groups)
    return [groups[group][row, *before, :length] for group, row, length in places.table.tolist()]


class Posteriors(eqx.Module):
    """A `Posterior` for each series: `posts[i].mean` is `posts.mean[i]`.

    `mean`, `cov` and `std` are arrays that lead with the series if all are of one length,
    and lists otherwise.
    """

    groups: tuple[Posterior, ...]
    places: Places
    log_likelihood: AnyArray
    """That of all the series together."""

    def __len__(self) -> int:
        return len(self.places.table)

    def __getitem__(self, number: int) -> Posterior:
        group, row, length = self.places.table[number].tolist()
        post = indexable(self.groups[group])
        return Posterior(post.mean[row, :length], post.cov[row, :length], post.log_likelihood[row])

    @property
    def log_likelihoods(self) -> AnyArray:
        """Each series' own log-likelihood."""
        return in_order([group.log_likelihood for group in self.groups], self.places)

    @property
    def mean(self) -> Any:
        """Each series' means."""
        return by_series([group.mean for group in self.groups], self.places)

    @property
    def cov(self) -> Any:
        """Each series' covariances."""
        return by_series([group.cov for group in self.groups], self.places)

    @property
    def std(self) -> Any:
        """Each series' standard deviations."""
        return by_series([group.std for group in self.groups], self.places)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and the upper ends of each series' central intervals."""
        lower, upper = zip(*(group.interval(level) for group in self.groups), strict=True)
        return by_series(lower, self.places), by_series(upper, self.places)
