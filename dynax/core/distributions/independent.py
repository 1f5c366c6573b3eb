"""Sensors that each have a distribution of their own."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from dynax.core.distributions.base import Distribution, as_floats
from dynax.core.distributions.domains import Axes
from dynax.core.distributions.entries import circular_entries, entry_cdf, entry_sf, whole_entries
from dynax.core.distributions.moments import covariance_of, mean_of, variance_of
from dynax.core.distributions.stacks import check_any, draw_like
from dynax.core.errors import InputError
from dynax.core.masking import masked_log_prob


def _joined(arrays: Any) -> Float[Array, " m"]:
    return jnp.concatenate([array.ravel() for array in as_floats(*arrays)])


class Independent(Distribution):
    """A vector of independent `parts` of any families, as in `Independent(steps, turns)`.

    Each part takes as many entries as it draws, in order.
    """

    parts: tuple[Any, ...]

    def __init__(self, *parts: Any) -> None:
        is_listed = len(parts) == 1 and isinstance(parts[0], list | tuple)
        self.parts = tuple(parts[0]) if is_listed and not hasattr(parts[0], "log_prob") else parts
        if not self.parts or not all(hasattr(part, "log_prob") for part in self.parts):
            raise InputError(
                "Independent takes one distribution or more, as in "
                "dx.Independent(dx.Gamma(2.0, 1.0), dx.VonMises(0.0, 1.0))."
            )

    def split(self, y: Float[Array, "... m"]) -> list[Float[Array, "... own"]]:
        """Each part's entries of `y`."""
        ends = list(itertools.accumulate(draw_like(part).size for part in self.parts))
        if y.shape[-1:] != (ends[-1],):
            raise InputError(f"The parts draw {ends[-1]} entries, but y has shape {y.shape}.")
        return [y[..., start:end] for start, end in itertools.pairwise([0, *ends])]

    @property
    def is_discrete(self) -> Bool[np.ndarray, " m"]:
        """Which entries are whole numbers."""
        return np.concatenate([whole_entries(part).ravel() for part in self.parts])

    @property
    def is_circular(self) -> Bool[np.ndarray, " m"]:
        """Which entries are directions."""
        each = [np.broadcast_to(circular_entries(x), draw_like(x).size) for x in self.parts]
        return np.concatenate(each)

    @property
    def mean(self) -> Float[Array, " m"]:
        """The mean of each entry."""
        return _joined(map(mean_of, self.parts))

    @property
    def variance(self) -> Float[Array, " m"]:
        """The variance of each entry."""
        return _joined(map(variance_of, self.parts))

    @property
    def covariance_matrix(self) -> Float[Array, "m m"]:
        """The covariance in full."""
        return block_diag(*map(covariance_of, self.parts))

    def sample(self, key: PRNGKeyArray) -> Float[Array, " m"]:
        """One draw, as floats."""
        keys = jax.random.split(key, len(self.parts))
        return _joined(part.sample(own) for part, own in zip(self.parts, keys, strict=True))

    def marginal_log_prob(self, y: Float[Array, " m"]) -> Float[Array, ""]:
        """The log-density of the entries of `y` that are not NaN."""
        first, *rest = map(masked_log_prob, self.parts, self.split(y), strict=False)
        return sum(rest, first)

    def log_prob(self, value: Any) -> Float[Array, "..."]:
        """The log-density of each whole vector in `value`."""
        (value,) = as_floats(value)
        logs = jnp.vectorize(self.marginal_log_prob, signature="(m)->()")(value)
        return jnp.where(jnp.isnan(value).any(-1), jnp.nan, logs)

    def _entrywise(self, tail: Callable[[Any, Array], Array], value: Any) -> Float[Array, "... m"]:
        def of_one(y: Float[Array, " m"]) -> Float[Array, " m"]:
            pairs = zip(self.parts, self.split(y), strict=True)
            return _joined(tail(part, own.reshape(draw_like(part).shape)) for part, own in pairs)

        return jnp.vectorize(of_one, signature="(m)->(m)")(*as_floats(value))

    def cdf(self, value: Any) -> Float[Array, "... m"]:
        """The probability that each entry, taken alone, is at most `value`."""
        return self._entrywise(entry_cdf, value)

    def sf(self, value: Any) -> Float[Array, "... m"]:
        """The probability that each entry, taken alone, is above `value`."""
        return self._entrywise(entry_sf, value)

    def check_values(self, name: str = "", axes: Axes = ()) -> None:
        """Raise an `InputError` for a concrete parameter that is invalid."""
        for number, part in enumerate(self.parts):
            check_any(part, self.named(name, f"parts[{number}]"), axes)
