"""The three arithmetics in which a Markov chain is stepped.

One piece of code, written with a semiring's `times` and `sum`, multiplies probabilities in
`SUM_PRODUCT`, does so without underflow in `LOG_SUM`, and finds best paths in `MAX_SUM`.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.numerics.algebra import LIBRARY_REDUCTION, SMALL, dot

UNROLLED = 128
"""XLA does not vectorise a maximum over rows, so up to this many are taken one by one."""


def safe_log(probs: Float[Array, "..."]) -> Float[Array, "..."]:
    """The logarithm, with a derivative of 0 at 0."""
    return jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1, probs)))


def finite_max(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """A constant to take from logarithms: the largest, or 0 if that is not finite."""
    largest = jnp.max(lax.stop_gradient(x), axis, keepdims=True)
    return jnp.where(lax.is_finite(largest), largest, 0)


def log_sum(x: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
    """`logsumexp`, with a finite derivative where every term is -inf."""
    shift = finite_max(x, axis)
    return safe_log(jnp.sum(jnp.exp(x - shift), axis)) + jnp.squeeze(shift, axis)


def _larger(a: Array, b: Array) -> Array:
    """`maximum`, several times faster for not having to pass on a lone NaN."""
    return lax.select(a > b, a, b)


def largest(x: Float[Array, " k"]) -> Float[Array, ""]:
    """The largest entry. A NaN may be passed over."""
    return functools.reduce(_larger, x) if len(x) <= SMALL else lax.reduce_max(x, (0,))


def _for_many_vectors(x: Float[Array, " i"], matrix: Float[Array, "i j"]) -> Float[Array, " j"]:
    # XLA's matrix product is fastest for a left factor that is stored by rows.
    return dot(lax.optimization_barrier(matrix.T), x) if len(x) > SMALL else dot(x, matrix)


def _for_one_vector(x: Float[Array, " i"], matrix: Float[Array, "i j"]) -> Float[Array, " j"]:
    # XLA does not vectorise a large product with one vector, but does a loop over rows.
    def by_rows(x: Array, matrix: Array) -> Array:
        start = jnp.zeros_like(matrix[0])
        return lax.scan(lambda y, row: (y + row[0] * row[1], None), start, (x, matrix), unroll=4)[0]

    if matrix.size < LIBRARY_REDUCTION:
        return dot(x, matrix)
    return lax.platform_dependent(x, matrix, cpu=by_rows, default=dot)


@dataclasses.dataclass(frozen=True)
class Semiring:
    """How weights are held, multiplied along a path and summed over paths."""

    zero: float
    one: float
    lift: Callable[[Array], Array]
    """From probabilities to weights."""
    times: Callable[[Array, Array], Array]
    sum: Callable[[Array, int], Array]
    product: Callable[[Array, Array], Array] | None = None
    """A faster way to take a vector times a matrix, if there is one."""

    def plus(self, a: Array, b: Array) -> Array:
        """The sum of two arrays of one shape."""
        return a + b if self.product else self.sum(jnp.stack([a, b]), 0)

    def dot(self, x: Float[Array, "..."], matrix: Float[Array, "i j"], axis: int = 0) -> Array:
        """`x` with one axis summed against the rows of `matrix`, whose columns take its place."""
        if self.product is not None and x.ndim == 1:
            return self.product(x, matrix)
        axis %= x.ndim
        spread = matrix.reshape((1,) * axis + matrix.shape + (1,) * (x.ndim - axis - 1))
        x = jnp.expand_dims(x, axis + 1)
        if self is MAX_SUM and len(matrix) <= UNROLLED:
            rows = zip(jnp.unstack(x, axis=axis), jnp.unstack(spread, axis=axis), strict=True)
            return functools.reduce(_larger, (a + b for a, b in rows))
        return self.sum(self.times(x, spread), axis)


SUM_PRODUCT = Semiring(0.0, 1.0, lambda probs: probs, jnp.multiply, jnp.sum, _for_many_vectors)
SUM_PRODUCT_ALONE = dataclasses.replace(SUM_PRODUCT, product=_for_one_vector)
"""The same, for a loop that runs on one vector and not on a batch."""
LOG_SUM = Semiring(-jnp.inf, 0.0, safe_log, jnp.add, log_sum)
MAX_SUM = Semiring(-jnp.inf, 0.0, safe_log, jnp.add, jnp.max)
