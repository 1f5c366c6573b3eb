"""The result of a fit."""

import dataclasses
import functools
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_level
from dynax.core.errors import InputError
from dynax.core.precision import Precision
from dynax.inference.resumed import Resumed
from dynax.learning import entries
from dynax.learning.chunks import Rows, on_device, take
from dynax.learning.driver import Outcome
from dynax.learning.layout import outline, with_vectors
from dynax.learning.objective import Objective
from dynax.learning.ownership import own_copy
from dynax.learning.record import Status
from dynax.learning.summary import Errors, Summary, summarise
from dynax.learning.uncertainty import Maxima, Uncertainty
from dynax.models.linear_gaussian import LinearGaussian

_MOST_IN_SUMMARY = 200
"""The summary of more numbers than this leaves out their errors, which would take long."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model and how the search for it went. From `fit_each`, fields lead with B.

    The errors of the estimates are computed when first asked for, from a copy of the data.
    """

    model: Any
    """The model at the best parameters, still wrapped, for any verb or another fit."""
    params: dict[str, Any]
    """The value of each wrapper on its natural scale, by name."""
    log_prior: AnyArray
    """0 where no parameter has a prior."""
    status: Any
    """"converged", "limit reached", "decreased", "non-finite", "collapsed" or "no data"."""
    iterations: Any
    observations: Any
    """How many values of the data are not missing."""
    maxima: AnyArray
    """The log-likelihood plus log-prior reached from each start, the model's own first."""
    inference: Any
    """The method that was passed. An `Amortised` comes back trained, for use as `method=`."""
    _reached: AnyArray
    _histories: np.ndarray
    _ends: Maxima

    @property
    def is_bound(self) -> bool:
        """Whether `lower_bound` stands in for the log-likelihood, in `history` and `maxima` too."""
        method = self.inference.method if isinstance(self.inference, Resumed) else self.inference
        return getattr(method, "is_bound", False)

    def _require_likelihood(self, wanted: str) -> None:
        if self.is_bound:
            raise InputError(
                f"This fit maximised fit.lower_bound, a bound on the log-likelihood, so it has no "
                f"{wanted}. For the log-likelihood, give fit.model to dx.log_likelihood with "
                "another method, such as dx.ParticleFilter(1000)."
            )

    @property
    def log_likelihood(self) -> AnyArray:
        """That at `params`. A fit that maximised a bound has `lower_bound` instead."""
        self._require_likelihood("log-likelihood, AIC or BIC")
        return self._reached

    @property
    def lower_bound(self) -> AnyArray:
        """The bound on the log-likelihood at `params`, or the thing itself if it is known."""
        return self._reached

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

    @property
    def num_params(self) -> int:
        """How many numbers were free to vary."""
        return self._ends.x.shape[1]

    @property
    def aic(self) -> AnyArray:
        """Akaike's criterion, `2 num_params - 2 log_likelihood`. Lower is better."""
        return self._export(2 * self.num_params - 2 * np.asarray(self.log_likelihood))

    @property
    def bic(self) -> AnyArray:
        """Schwarz's criterion, `num_params log(observations) - 2 log_likelihood`."""
        penalty = self.num_params * np.log(np.where(self.observations, self.observations, np.nan))
        return self._export(penalty - 2 * np.asarray(self.log_likelihood))

    @functools.cached_property
    def diffuse_states(self) -> int:
        """How many states start diffuse. Likelihoods compare only where this is the same."""
        with self._ends.precision.scope():
            model = outline(self._ends.model)
        return len(model.start_partition().diffuse) if isinstance(model, LinearGaussian) else 0

    @functools.cached_property
    def _uncertainty(self) -> Uncertainty:
        self._require_likelihood("standard errors")
        return take(self._ends.uncertainty(), self._rows)

    @property
    def _rows(self) -> slice | int:
        return slice(None) if np.ndim(self.status) else 0

    def _export(self, values: np.ndarray) -> AnyArray:
        precision = self._ends.precision
        values = np.asarray(values, precision.dtype)[()]
        with precision.scope():
            return values if precision.on_host else on_device(values)

    def _by_name(self, values: np.ndarray) -> dict[str, Any]:
        return entries.by_name(self._ends.model, values, self._export)

    @functools.cached_property
    def stderr(self) -> dict[str, Any]:
        """The standard error of each of `params`: 0 if it is fixed, NaN if it has a caveat."""
        return self._by_name(self._uncertainty.stderr)

    @functools.cached_property
    def caveats(self) -> dict[str, Any]:
        """For each of `params`: "", "boundary", "not identified" or "not converged"."""
        return entries.by_name(self._ends.model, self._uncertainty.caveats, lambda x: x.copy()[()])

    def interval(self, level: float = 0.95) -> tuple[dict[str, Any], dict[str, Any]]:
        """The lower and upper ends of a confidence interval for each of `params`.

        It is symmetric in the logarithm of a variance and in the logit of a bounded number.
        """
        lower, upper = self._interval(level)
        return self._by_name(lower), self._by_name(upper)

    @property
    def _values(self) -> np.ndarray:
        return entries.values_at(self._ends.model, self._ends.x[self._rows])

    def _interval(self, level: float) -> np.ndarray:
        half_width = NormalDist().inv_cdf(0.5 + check_level(level) / 2) * self._uncertainty.stderr
        return entries.shifted(self._ends.model, self._values, np.stack([-half_width, half_width]))

    @property
    def labels(self) -> list[str]:
        """The name of each row and column of `cov`, such as "Q[1, 0]"."""
        return [entry.label for entry in entries.learned_entries(self._ends.model)]

    @functools.cached_property
    def cov(self) -> AnyArray:
        """The covariance of the estimates in `labels`, on their natural scale."""
        places = [entry.place for entry in entries.learned_entries(self._ends.model)]
        loadings = self._uncertainty.loadings[..., places]
        return self._export(loadings.mT @ loadings)

    def summary(self) -> Summary:
        """A table of the estimates, their errors and how the search ended."""
        if not self.num_params:  # Only a posterior was learned.
            return summarise(self, np.zeros(0), None)
        if self.is_bound or self.num_params > _MOST_IN_SUMMARY:
            return summarise(self, self._values, None)
        found = self._uncertainty
        errors = Errors(found.stderr, self._interval(0.95), found.caveats)
        return summarise(self, self._values, errors)

    def __repr__(self) -> str:
        if np.ndim(self.status):
            return f"Fit({len(self.status)} series, {self.converged.sum()} converged)"
        reached = f"{'lower_bound' if self.is_bound else 'log_likelihood'}={self._reached:.4f}"
        return f"Fit({self.status}, {reached}, params={list(self.params)})"


def as_fit(
    model: PyTree,
    outcome: Outcome,
    precision: Precision,
    objectives: Sequence[Objective],
    order: Rows | None = None,
    *,
    inference: Any = None,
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
    model = with_vectors(model, own(outcome.x))
    order = np.arange(1) if order is None else order
    ends = Maxima(tuple(objectives), precision, outcome.x, outcome.status, order)
    with precision.scope():
        ends = own_copy(ends)
    fit = Fit(
        model=export(model),
        params={name: export(value) for name, value in entries.natural_values(model).items()},
        log_prior=export(own(outcome.log_prior)),
        status=plain(outcome.status),
        iterations=plain(outcome.iterations),
        observations=plain(outcome.observations),
        maxima=export(own(outcome.maxima)),
        inference=inference,
        _reached=export(own(outcome.log_likelihood)),
        _histories=outcome.histories.astype(precision.dtype),
        _ends=ends,
    )
    if jax.process_count() > 1 and fit.num_params <= _MOST_IN_SUMMARY:
        # All processes must take part, and later just one may print the summary.
        fit.summary()
    return fit
