"""Fitting a semi-Markov model whose visits have no bound.

A search passes through parameters under which long visits matter, and must not be refused
there. So it runs on the model with a geometric tail, and the end of it is checked.
"""

import dataclasses
import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool

from dynax.api import tasks
from dynax.api.batching import Batching, as_sequences, as_series
from dynax.api.running import run_once, truncations, with_enough_states
from dynax.api.starting import started
from dynax.core.arrays import is_traced
from dynax.core.data import Data
from dynax.core.modules import with_fields
from dynax.core.precision import Precision, on_host
from dynax.core.sequences import Sequences
from dynax.inference.evidence import TRUNCATED, Evidence
from dynax.learning.record import Status
from dynax.learning.result import Fit
from dynax.models.parametric import named_inputs


def _needs_tail(model: Any, y: Any, options: dict[str, Any]) -> bool:
    if not (getattr(model, "is_truncated", False) and hasattr(model, "geometric_tail")):
        return False
    from dynax.inference.discrete.method import ForwardBackward  # Other fits need not load it.

    is_exact = isinstance(options.get("inference"), ForwardBackward | None)
    return is_exact and not is_traced((model, y))


def _with_tail(fit: Callable[[Any], Fit], model: Any, ages: int) -> tuple[Fit, Any]:
    """The fit, with the options of `model` restored, and the model on which to check it."""
    found = fit(with_fields(model, max_dwell=ages, geometric_tail=True))
    exact = with_fields(found.model, geometric_tail=False)
    return dataclasses.replace(found, model=with_fields(exact, max_dwell=model.max_dwell)), exact


def checking_ages[Fitting: Callable[..., Fit]](fit: Fitting) -> Fitting:
    """`fit`, which starts again with more ages whenever its result would be refused."""

    @functools.wraps(fit)
    def checked(model: Any, y: Any, **options: Any) -> Fit:
        if not _needs_tail(model, y, options):
            return fit(model, y, **options)
        mesh = options.get("mesh")
        data = as_series(y, options.get("inputs"), mesh, model=model)

        def attempt(trial: Any) -> Fit:
            if model.max_dwell is None:
                # Too few ages for the start are seldom enough for the end.
                run_once(tasks.log_likelihood, None, trial, data, mesh)
            found, exact = _with_tail(lambda own: fit(own, y, **options), model, trial.ages)
            run_once(tasks.log_likelihood, None, exact, data, mesh)
            return found

        return with_enough_states(attempt, started(model, data), data)

    return cast(Fitting, checked)


def _of_padded(batching: Batching, model: Any, data: Data) -> Evidence:
    return tasks.evidence(None, batching.model_for(model, len(data.y)), data)


def _are_refused(models: Any, many: Sequences) -> Bool[np.ndarray, " series"]:
    """Whether longer visits could change each series' likelihood under its own model."""
    (arrays, rest), groups = eqx.partition(on_host(models), eqx.is_array), on_host(many.groups)
    batching = Batching(None, None, 0)

    def is_refused(number: int, group: int, row: int) -> Any:
        model = eqx.combine(jax.tree.map(itemgetter(number), arrays), rest)
        data = jax.tree.map(itemgetter(row), groups[group].data)
        return Precision.of(data.y).run(_of_padded, batching, model, data).sound_steps == TRUNCATED

    return np.array([is_refused(i, *place[:2]) for i, place in enumerate(many.places.table)])


def _marked(fits: Fit, refused: Bool[np.ndarray, " series"]) -> Fit:
    """The fits, of which those that are refused have no likelihood and no errors."""
    ends = fits._ends._replace(status=np.where(refused, Status.NON_FINITE, fits.status))
    reached = fits._export(np.where(refused, np.nan, fits.log_likelihood))
    status = np.where(refused, Status.TRUNCATED, fits.status)
    return dataclasses.replace(fits, status=status, _reached=reached, _ends=ends)


def checking_ages_of_each[Fitting: Callable[..., Fit]](fit_each: Fitting) -> Fitting:
    """`checking_ages` for `fit_each`, in which a series that stays refused gets a status."""

    @functools.wraps(fit_each)
    def checked(model: Any, ys: Any, **options: Any) -> Fit:
        if not _needs_tail(model, ys, options):
            return fit_each(model, ys, **options)
        from dynax.models.discrete.hsmm import TRACED_DWELL

        many = as_sequences(ys, named_inputs(model, options.pop("inputs", None)))

        def attempt(trial: Any) -> Fit:
            fits, exact = _with_tail(lambda own: fit_each(own, many, **options), model, trial.ages)
            ended = np.isfinite(fits.log_likelihood) & (fits.status != Status.NO_DATA)
            return _marked(fits, ended & _are_refused(exact, many))

        # Under a stationary start, one series whose visits grow without end would hold up all.
        enough, start = max(max(many.lengths) + 1, TRACED_DWELL), started(model, many)
        for trial in truncations(start, many):
            fits = attempt(trial)
            if Status.TRUNCATED not in fits.status or trial.ages >= enough:
                return fits
        return attempt(start)

    return cast(Fitting, checked)
