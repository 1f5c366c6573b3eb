"""Checking the options of `fit` and `fit_each`."""

import math
import numbers
from typing import Any

from dynax.api.expectations import expect
from dynax.core.checks import check_count, check_key
from dynax.core.errors import InputError
from dynax.inference.method import Method
from dynax.inference.resumed import Resumed
from dynax.learning.driver import Options
from dynax.learning.em.family import Family
from dynax.learning.em.loop import Iteration
from dynax.learning.em.method import EM
from dynax.models.base import StateSpaceModel


def check_options(
    optimizer: Any, max_iterations: Any, tolerance: Any, restarts: Any, key: Any, progress: Any
) -> Options:
    """The options, or an error that names the one at fault."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"optimizer must be an optax optimizer, such as optax.adam(1e-2), not {optimizer!r}."
        )
    tolerance = Family.tolerance if tolerance is None else tolerance
    if not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
        raise InputError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    restarts = 0 if restarts is None else restarts
    if restarts != 0:
        restarts = check_count(restarts, "restarts")
        if key is None:
            raise InputError("restarts are random, so they need key=, such as jax.random.key(0).")
    return Options(
        optimizer=optimizer,
        max_iterations=check_count(max_iterations, "max_iterations"),
        tolerance=float(tolerance),
        restarts=restarts,
        key=None if key is None else check_key(key),
        progress=progress,
    )


def trains_network(inference: Any) -> bool:
    """Whether the method is `Amortised`, which is learned together with the model."""
    return getattr(inference, "trains_network", False)


def _with_noise(options: Options, inference: Method | None) -> Options:
    """The options for a method that `resamples`, whose likelihood jumps whatever its key."""
    options = options._replace(trains_network=trains_network(inference))
    inference = inference.method if isinstance(inference, Resumed) else inference
    if not getattr(inference, "resamples", False):
        return options
    if options.optimizer is None:
        raise InputError(
            f"The {'bound' if getattr(inference, 'is_bound', False) else 'likelihood'} from "
            f"{type(inference).__name__} is noisy, and L-BFGS needs an exact one. Pass an "
            "optimizer, such as optimizer=optax.adam(1e-2)."
        )
    return options._replace(noisy=True)


def with_method(
    options: Options, method: Any, model: StateSpaceModel, inference: Method | None, tolerance: Any
) -> Options:
    """The options of a fit by `method`, which must suit them and the model."""
    if method is None:
        return _with_noise(options, inference)
    if not isinstance(method, EM):
        raise InputError(
            f"method must be dx.EM(), not {method!r}. A filter goes in inference=, and an optax "
            "optimizer in optimizer=."
        )
    if trains_network(inference):
        raise InputError("Amortised learns by gradients, so pass optimizer= in place of method=.")
    if options.optimizer is not None:
        raise InputError("EM takes its own steps, so pass either method= or optimizer=.")
    from dynax.learning.em.families import family_of  # Loads every kind of model.

    family = family_of(model, inference)
    options = options._replace(tolerance=family.tolerance) if tolerance is None else options
    return options._replace(em=Iteration(family, expect, method.accelerate))


def check_batch_size(batch_size: Any, options: Options, many: bool) -> int | None:
    """The size of a minibatch, if there are to be any, with all that they need."""
    if batch_size is None:
        return None
    if options.em is not None:
        raise InputError("Each iteration of EM reads all the series, so it takes no batch_size.")
    if not many:
        raise InputError("batch_size counts series, so y must be dx.Sequences.")
    if options.optimizer is None:
        raise InputError(
            "L-BFGS needs exact gradients, so batch_size needs optimizer=, such as "
            "optax.adam(1e-2)."
        )
    if options.key is None:
        raise InputError("Minibatches are random, so they need key=, such as jax.random.key(0).")
    return check_count(batch_size, "batch_size")
