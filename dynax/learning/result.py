"""The result of a fit."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray
from dynax.core.precision import Precision
from dynax.learning.chunks import Rows, on_device
from dynax.learning.driver import Outcome
from dynax.learning.layout import named_parameters, with_vector
from dynax.learning.objective import Objective
from dynax.learning.record import Status
from dynax.learning.summary import Summary, summarise


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model and how the search for it went. From `fit_each`, fields lead with B."""

    model: Any
    """The model at the best parameters, still wrapped, for any verb or another fit."""
    params: dict[str, Any]
    """The value of each wrapper on its natural scale, by name."""
    log_likelihood: AnyArray
    log_prior: AnyArray
    """0 where no parameter has a prior."""
    status: Any
    """One of "converged", "limit reached", "decreased", "non-finite" or "no data"."""
    iterations: Any
    observations: Any
    """How many values of the data are not missing."""
    maxima: AnyArray
    """The log-likelihood plus log-prior reached from each start, the model's own first."""
    _histories: np.ndarray

    @property
    def converged(self) -> Any:
        """Whether the search ended at a maximum."""
        return self.status == Status.CONVERGED

    @functools.cached_property
    def history(self) -> np.ndarray:
        """The log-likelihood plus log-prior at the start and after each iteration.

        In a batch, a history that ends before the longest repeats its last value.
        """
        last = np.asarray(self.iterations)
        first = np.cumsum(last + 1).reshape(last.shape) - last - 1
        steps = np.minimum(np.arange(last.max() + 1), last[..., None])
        return self._histories[first[..., None] + steps]

    def summary(self) -> Summary:
        """A table of the estimates and of how the search ended."""
        return summarise(self)

    def __repr__(self) -> str:
        if np.ndim(self.status):
            return f"Fit({len(self.status)} series, {self.converged.sum()} converged)"
        ending = f"{self.status}, log_likelihood={self.log_likelihood:.4f}"
        return f"Fit({ending}, params={list(self.params)})"


def _stacked(model: PyTree, count: int) -> PyTree:
    """`model` with a leading axis on every array, so that `jax.vmap` can map over it."""

    def stack(leaf: Any) -> Any:
        numeric = eqx.is_array(leaf) or isinstance(leaf, float)
        return np.broadcast_to(leaf, (count, *np.shape(leaf))) if numeric else leaf

    return jax.tree.map(stack, model)


def as_fit(
    model: PyTree,
    outcome: Outcome,
    precision: Precision,
    objectives: Sequence[Objective],
    order: Rows | None = None,
) -> Fit:
    """The result as the user gets it. Call this outside the scope of the precision.

    `outcome` has the series of `objectives` end to end, however it was found: they are
    evaluated only for standard errors. `order`, which makes a batch, rearranges the series.
    """
    batched = order is not None
    outcome = outcome.in_order(order) if batched else outcome

    def own(values: np.ndarray) -> Any:
        values = values.astype(precision.dtype)
        return values if batched else values[0]

    def plain(values: np.ndarray) -> Any:
        return values if batched else values[0].item()

    def export(tree: PyTree) -> PyTree:
        return tree if precision.on_host else on_device(tree)

    # With its own JAX arrays, a wrapper would round its value to JAX's precision.
    model = jax.tree.map(lambda x: np.asarray(x) if eqx.is_inexact_array(x) else x, model)
    model = with_vector(_stacked(model, len(outcome.x)) if batched else model, own(outcome.x))
    return Fit(
        model=export(model),
        params={name: export(p.value) for name, p in named_parameters(model).items()},
        log_likelihood=export(own(outcome.log_likelihood)),
        log_prior=export(own(outcome.log_prior)),
        status=plain(outcome.status),
        iterations=plain(outcome.iterations),
        observations=plain(outcome.observations),
        maxima=export(own(outcome.maxima)),
        _histories=outcome.histories.astype(precision.dtype),
    )
