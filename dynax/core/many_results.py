"""Results for each series of a `Sequences`."""

from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray, is_pandas
from dynax.core.frames.labels import Labels, on_states
from dynax.core.packing import Places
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
    """A result for each series, with all its fields: `posts[i].mean` is `posts.mean[i]`.

    They are arrays that lead with the series if all are of one length, and lists otherwise.
    For pandas series, those that take labels are lists of DataFrames.
    """

    groups: tuple[Any, ...]
    places: Places
    total: AnyArray
    """The `log_likelihood`, or the `lower_bound` on it, of all the series together."""
    labels: tuple[Labels | None, ...] | None = eqx.field(static=True, repr=False, default=None)

    def __len__(self) -> int:
        return len(self.places.table)

    def __getitem__(self, number: int | slice) -> Any:
        if isinstance(number, slice):
            return [self[i] for i in range(len(self))[number]]
        group, row, length = self.places.table[number].tolist()
        post = indexable(self.groups[group]).of_series(row, length)
        labels = self.labels[number] if self.labels else None
        return post.labelled(lambda x: on_states(x, labels))

    def _total_of(self, name: str) -> AnyArray:
        getattr(self.groups[0], name)  # A result has one of the two, and refuses the other.
        return self.total

    @property
    def log_likelihood(self) -> AnyArray:
        """That of all the series together."""
        return self._total_of("log_likelihood")

    @property
    def lower_bound(self) -> AnyArray:
        """That of all the series together, from a variational method."""
        return self._total_of("lower_bound")

    @property
    def log_likelihoods(self) -> AnyArray:
        """Each series' own log-likelihood."""
        return in_order([group.log_likelihood for group in self.groups], self.places)

    @property
    def lower_bounds(self) -> AnyArray:
        """Each series' own lower bound."""
        return in_order([group.lower_bound for group in self.groups], self.places)

    def _gathered(self, read: Callable[[Any], PyTree]) -> PyTree:
        """Each series' share of the arrays that `read` takes from a result."""

        def gather(first: Any, *groups: AnyArray) -> Any:
            each = by_series(groups, self.places)
            return (
                list(map(on_states, each, self.labels or (), strict=False))
                if is_pandas(first)
                else each
            )

        groups = [read(group) for group in self.groups]
        dated = [number for number, own in enumerate(self.labels or ()) if own is not None]
        return jax.tree.map(gather, read(self[dated[0]]) if dated else groups[0], *groups)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__dataclass_fields__:
            raise AttributeError(name)
        field = self.groups[0].__dataclass_fields__.get(name)
        if field is not None and field.metadata.get("static"):
            return getattr(self.groups[0], name)
        if name in self.groups[0].timeless_fields:
            return in_order([getattr(group, name) for group in self.groups], self.places)
        if callable(getattr(type(self.groups[0]), name, None)):
            return lambda *args, **options: self._gathered(methodcaller(name, *args, **options))
        return self._gathered(attrgetter(name))
