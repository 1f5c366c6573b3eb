"""The arrays of a linear-Gaussian model, in the one form that algorithms take."""

from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float

from dynax.core.time_variation import PerStep
from dynax.numerics.algebra import dot


class Affine(NamedTuple):
    """The map from `x` to `N(matrix x + offset, noise)`. Over a series, parts may be `PerStep`."""

    matrix: Any
    noise: Any
    offset: Any

    def mean(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        """`matrix x + offset`."""
        return dot(self.matrix, x) if self.offset is None else dot(self.matrix, x) + self.offset


class Prior(NamedTuple):
    """The first state's mean and covariance, and the states whose start is flat."""

    mean: Any
    cov: Float[Array, "n n"] | Float[Array, " n"]
    diffuse: tuple[int, ...]


class System(eqx.Module):
    """`x[t] = F x[t-1] + b + N(0, Q)` and `y[t] = H x[t] + d + N(0, R)`.

    All arrays share one dtype, and inputs are folded into the offsets. A covariance
    with one axis is a diagonal.
    """

    F: Float[Array, "n n"] | PerStep
    Q: Float[Array, "n n"] | Float[Array, " n"] | PerStep
    b: Float[Array, " n"] | PerStep | None
    H: Float[Array, "m n"] | PerStep
    R: Float[Array, "m m"] | Float[Array, " m"] | PerStep
    d: Float[Array, " m"] | PerStep | None
    m0: Float[Array, " n"]
    P0: Float[Array, "n n"] | Float[Array, " n"]
    diffuse: tuple[int, ...] = eqx.field(static=True)
    """The states whose start is flat."""
    slack: float = eqx.field(static=True)
    """How far from symmetric and semi-definite rounding may have left a covariance."""

    @property
    def prior(self) -> Prior:
        """The distribution of the first state."""
        return Prior(self.m0, self.P0, self.diffuse)
