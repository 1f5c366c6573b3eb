"""Fitting a semi-Markov model whose visits have no bound.

A search passes through parameters under which long visits matter, and must not be refused
there. So it runs on the model with a geometric tail, and the end of it is checked.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from dynax.api.ages import with_enough_ages
from dynax.api.batching import as_series
from dynax.api.plans import each_series
from dynax.api.verbs import log_likelihood
from dynax.core.arrays import is_traced
from dynax.inference.discrete.method import ForwardBackward
from dynax.learning.result import Fit
from dynax.models.discrete.base import with_fields
from dynax.models.discrete.hsmm import HSMM
from dynax.models.ready.hsmm import UnstartedHSMM

Fitting = TypeVar("Fitting", bound=Callable[..., Fit])


def checking_ages(fit: Fitting) -> Fitting:
    """`fit`, which starts again with more ages whenever its result would be refused."""

    @functools.wraps(fit)
    def checked(model: Any, y: Any, **options: Any) -> Fit:
        has_tail = isinstance(model, HSMM | UnstartedHSMM) and model.is_truncated
        is_exact = isinstance(options.get("inference"), ForwardBackward | None)
        if not (has_tail and is_exact) or is_traced((model, y)):
            return fit(model, y, **options)
        given = {name: options.get(name) for name in ("inputs", "mesh")}
        data, start = as_series(y, given["inputs"], given["mesh"], model=model), model
        if isinstance(model, UnstartedHSMM):
            start = model.sized(series := each_series(data)).drawn(series, None)

        def attempt(trial: HSMM) -> Fit:
            if model.max_dwell is None:
                # Too few ages for the start are seldom enough for the end.
                log_likelihood(trial, y, **given)
            found = fit(with_fields(model, max_dwell=trial.ages, geometric_tail=True), y, **options)
            exact = with_fields(found.model, geometric_tail=False)
            log_likelihood(exact, y, **given)
            return dataclasses.replace(found, model=with_fields(exact, max_dwell=model.max_dwell))

        return with_enough_ages(attempt, start, data)

    return cast(Fitting, checked)
