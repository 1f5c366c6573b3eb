"""What a fit minimises: minus the log-likelihood and the log-prior, of a vector.

The filter is costly to compile, so the loss and its gradient are compiled once, and
searches run on the host and ask for them a batch of points at a time. Each row of a
search is one problem: a series, or one of several starts on it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.parameters.base import ArrayParameter
from dynax.inference.randomised import for_series
from dynax.learning.chunks import Chunks, Rows, on_device, take
from dynax.learning.layout import Layout, log_prior, with_vector
from dynax.learning.minibatches import Minibatches, Sample

_ROUNDING_ERRORS = 8
"""The error of a loss, in units of the last place of the sum of its terms' sizes."""


class Points(NamedTuple):
    """Vectors with their losses and gradients. The loss is inf where either is not finite."""

    x: Float[np.ndarray, "k p"]
    loss: Float[np.ndarray, " k"]
    gradient: Float[np.ndarray, "k p"]


class Problem(NamedTuple):
    """What all rows share. `log_likelihood` takes the settings, a model and data."""

    log_likelihood: Callable[[Any, Any, Any], Float[Array, ""]]
    settings: Any
    model: PyTree
    data: PyTree | None
    """None where each row has its own, or where it comes in minibatches."""
    draw: Any = None
    """Which of many independent estimates to make, if the method's draws are to vary."""

    def on_device(self) -> Problem:
        """The problem with its arrays sent once, but for those that each call replaces."""

        def is_wrapper(node: PyTree) -> bool:
            return isinstance(node, ArrayParameter) and node.held is None

        def send(node: PyTree) -> PyTree:
            return node if is_wrapper(node) else on_device(node)

        return jax.tree.map(send, self, is_leaf=is_wrapper)._replace(draw=self.draw)

    def loss(self, own_data: PyTree | None, x: Float[Array, " p"]) -> tuple[Array, Array]:
        """The loss at `x`, with the log-likelihood and the log-prior that make it up."""
        model = with_vector(self.model, x)
        data = self.data if own_data is None else own_data
        settings = self.settings if self.draw is None else for_series(self.settings, self.draw)
        parts = jnp.array([self.log_likelihood(settings, model, data), log_prior(model)], x.dtype)
        return -parts.sum(), parts


def _parts_and_gradient(problem: Problem, own_data: PyTree, x: Float[Array, " p"]) -> Array:
    gradient, parts = jax.grad(problem.loss, argnums=1, has_aux=True)(own_data, x)
    return jnp.concatenate([parts, gradient])


class Objective(NamedTuple):
    """A batch of losses. Use it within the scope of its precision."""

    problem: Problem
    layout: Layout
    dtype: np.dtype
    chunks: Chunks
    observations: Int[np.ndarray, " series"]
    """How many values each series has that are not missing."""
    series: Int[np.ndarray, " rows"]
    """The series of each row."""
    own_data: PyTree | None = None
    """The data on the host, by series, unless the problem holds it."""
    minibatches: Minibatches | None = None
    """The data that all rows share, if it is too large for the problem to hold."""
    own_starts: Float[np.ndarray, "series p"] | None = None
    """Where each series starts, unless all start where the layout does."""
    drawn_starts: Float[np.ndarray, "series starts p"] | None = None
    """Every start of each series, if the model draws them. NaN leaves a number to the search."""

    def on(self, sample: Sample) -> Objective:
        """The estimate of this objective from one of its minibatches."""
        return self._replace(problem=self.problem._replace(data=sample), minibatches=None)

    def redrawn(self, number: int) -> Objective:
        """The objective with draws that are independent of those for any other `number`."""
        return self._replace(problem=self.problem._replace(draw=np.uint32(number)))

    def data_of(self, rows: Rows) -> PyTree | None:
        """The data that `rows` do not share."""
        return take(self.own_data, self.series[rows])

    def parts(self, rows: Rows, x: Float[np.ndarray, "k p"]) -> Float[np.ndarray, "k 2+p"]:
        """The log-likelihood, the log-prior and the loss's gradient, side by side."""
        if self.minibatches is not None:
            estimates = map(lambda sample: self.on(sample).parts(rows, x), self.minibatches.epoch())
            return functools.reduce(np.add, estimates) / self.minibatches.per_epoch
        x = x.astype(self.dtype)
        # The last few searches of a batch take as many steps again as all the rest.
        return (
            self.chunks.narrowed(len(x))
            .map(
                _parts_and_gradient,
                (self.problem,),
                len(x),
                lambda i: (self.data_of(rows[i]), x[i]),
            )
            .astype(np.float64)
        )

    def evaluate(self, rows: Rows, x: Float[np.ndarray, "k p"]) -> Points:
        """The loss of each row at its vector. A row may come more than once."""
        parts = self.parts(rows, x)
        finite = np.isfinite(parts).all(axis=1) & np.isfinite(x).all(axis=1)
        parts[~finite] = 0
        return Points(x, np.where(finite, -parts[:, 0] - parts[:, 1], np.inf), parts[:, 2:])

    def noise(self, rows: Rows, loss: Float[np.ndarray, " k"]) -> Float[np.ndarray, " k"]:
        """The change in a loss that may be only rounding."""
        size = np.abs(loss) + self.observations[self.series[rows]]
        return _ROUNDING_ERRORS * float(np.finfo(self.dtype).eps) * size
