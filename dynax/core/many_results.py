"""Results for each series of a `Sequences`."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray, is_traced
from dynax.core.frames.labels import Labels, on_states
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
    and lists otherwise. For pandas series, `mean` and `std` are lists of DataFrames.
    """

    groups: tuple[Posterior, ...]
    places: Places
    log_likelihood: AnyArray
    """That of all the series together."""
    labels: tuple[Labels | None, ...] | None = eqx.field(static=True, repr=False, default=None)

    def _labelled(self, groups: Sequence[AnyArray]) -> Any:
        each = by_series(groups, self.places)
        if self.labels is None or is_traced(groups):
            return each
        return list(map(on_states, each, self.labels))

    def __len__(self) -> int:
        return len(self.places.table)

    def __getitem__(self, number: int) -> Posterior:
        group, row, length = self.places.table[number].tolist()
        post = indexable(self.groups[group])
        mean = on_states(post.mean[row, :length], self.labels[number] if self.labels else None)
        return Posterior(mean, post.cov[row, :length], post.log_likelihood[row])

    @property
    def log_likelihoods(self) -> AnyArray:
        """Each series' own log-likelihood."""
        return in_order([group.log_likelihood for group in self.groups], self.places)

    @property
    def mean(self) -> Any:
        """Each series' means."""
        return self._labelled([group.mean for group in self.groups])

    @property
    def cov(self) -> Any:
        """Each series' covariances."""
        return by_series([group.cov for group in self.groups], self.places)

    @property
    def std(self) -> Any:
        """Each series' standard deviations."""
        return self._labelled([group.std for group in self.groups])

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and the upper ends of each series' central intervals."""
        lower, upper = zip(*(group.interval(level) for group in self.groups), strict=True)
        return self._labelled(lower), self._labelled(upper)
