"""Dealing many series into minibatches, whose estimates average to the whole.

An epoch deals every series into exactly one of K minibatches, and each is weighted by K.
One drawn at random is thus an unbiased estimate of the log-likelihood and its gradient,
and the mean over an epoch is exact. A minibatch comes from one group of similar lengths,
so there is one shape to compile for each group.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dynax.core.packing import Group
from dynax.learning.chunks import Rows, take


class Sample(NamedTuple):
    """Groups of series on the devices, and the factor on their log-likelihood."""

    groups: tuple[Group, ...]
    weight: float = 1.0


class Minibatches(NamedTuple):
    """Groups on the host, of which `place` sends `size` series at a time to the devices."""

    groups: tuple[Group, ...]
    size: int
    place: Callable[[Group], Group]

    def _deal(self, random: np.random.Generator | None) -> list[tuple[Group, Rows]]:
        hands = []
        for group in self.groups:
            rows = group.real_rows if random is None else random.permutation(group.real_rows)
            hands += [(group, hand) for hand in np.array_split(rows, -(-len(rows) // self.size))]
        return hands if random is None else [hands[i] for i in random.permutation(len(hands))]

    @property
    def per_epoch(self) -> int:
        """How many minibatches it takes to see every series."""
        return len(self._deal(None))

    def pieces(self, random: np.random.Generator | None = None) -> Iterator[Group]:
        """Every series once, still on the host: shuffled by `random`, or else in order."""
        for group, rows in self._deal(random):
            yield take(group, rows).with_rows(min(self.size, len(group.series)))

    def epoch(self, random: np.random.Generator | None = None) -> Iterator[Sample]:
        """The `pieces`, weighted and on the devices."""
        weight = float(self.per_epoch)
        return (Sample((self.place(piece),), weight) for piece in self.pieces(random))

    def endless(self, random: np.random.Generator) -> Iterator[Sample]:
        """One shuffled epoch after another."""
        while True:
            yield from self.epoch(random)
