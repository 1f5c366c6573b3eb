"""Reading the parts of a ready-made model back from a result."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.api.tasks import check_is_model
from dynax.core.arrays import as_array
from dynax.core.data import as_inputs
from dynax.core.errors import InputError
from dynax.core.frames.labels import Labels, on_states, with_mean
from dynax.core.precision import Precision, cast
from dynax.core.results import Moments, Posterior
from dynax.core.system import Affine
from dynax.core.time_variation import at_step
from dynax.models.base import StateSpaceModel
from dynax.models.parametric import Parametric, named_inputs
from dynax.models.quantities import evaluate
from dynax.models.ready.sums import Sum
from dynax.numerics.algebra import indices, sandwich


def _mapped(view: Affine, mean: Float[Array, " n"], cov: Float[Array, "n n"]) -> Moments:
    """The moments of `matrix x + offset`, infinite wherever an infinite entry counts."""
    matrix, is_flat = view.matrix, jnp.isinf(cov)
    signs = jnp.where(is_flat, jnp.sign(cov), 0)
    reached = sandwich(jnp.abs(matrix), jnp.abs(signs)) > 0
    opposed = (sandwich(matrix, signs) < 0) & ~jnp.eye(len(matrix), dtype=bool)
    finite = sandwich(matrix, jnp.where(is_flat, 0, cov))
    infinite = jnp.where(opposed, -jnp.inf, jnp.inf)
    return Moments(view.mean(mean), jnp.where(reached, infinite, finite))


def _as_sum(model: StateSpaceModel) -> Sum:
    while isinstance(model, Parametric) and not isinstance(model, Sum):
        model = model.built()
    if not isinstance(model, Sum):
        raise InputError(
            "components needs a ready-made model, such as fit.model from dx.trend() + "
            f"dx.noise(), not a {type(model).__name__}."
        )
    return model


def _views(model: Sum, inputs: PyTree | None, size: int) -> dict[str, tuple[np.ndarray, Affine]]:
    """For each name, the states behind it and the map from them."""
    blocks, views = model.blocks(), {}
    if size != (expected := max(sum(block.size for _, block in blocks.values()), 1)):
        raise InputError(f"result has {size} states, but the model has {expected}.")
    if inputs is not None and not any(callable(q) for _, block in blocks.values() for q in block):
        raise InputError("inputs were given, but no part of the model reads them.")
    for name, (first, block) in blocks.items():
        if block.size or block.d is not None:
            H, d = (evaluate(quantity, name, inputs) for quantity in (block.H, block.d))
            views[name] = first + np.arange(block.size), Affine(H, None, d)
        for label, places in model.parts[name].named_states().items():
            view = Affine(jnp.eye(len(places)), None, None)
            views[f"{name}.{label}"] = first + np.array(places), view
    return views


def _read(
    model: StateSpaceModel,
    mean: Float[Array, "T n"],
    cov: Float[Array, "T n n"],
    inputs: PyTree | None,
) -> dict[str, Moments]:
    def at(step: Array, view: Affine, mean: Array, cov: Array) -> Moments:
        return _mapped(cast(at_step(view, step), mean.dtype), mean, cov)

    over_time, steps = jax.vmap(at, (0, None, 0, 0)), indices(len(mean))
    # JAX would sort a plain dict.
    return OrderedDict(
        (name, over_time(steps, view, mean[:, states], cov[:, states][:, :, states]))
        for name, (states, view) in _views(_as_sum(model), inputs, mean.shape[1]).items()
    )


def components(model: StateSpaceModel, result: Any, inputs: Any = None) -> dict[str, Moments]:
    """What each part of a ready-made model adds to `y`, and its named states.

    Args:
        model: The model that `result` came from, still wrapped.
        result: From `filter`, `smooth` or `forecast`, for one series.
        inputs: As given to that verb.

    Returns:
        Moments with means (T, m) under each part's name, such as "trend", and under names
        such as "trend.slope". Noise is no state, and has no entry. A variance is infinite
        while any state behind it is undetermined. A pandas result's index is kept.
    """
    check_is_model(model)
    states = getattr(result, "states", result)
    if not isinstance(states, Moments) or np.ndim(states.mean) != 2:
        raise InputError(
            "result must be what filter, smooth or forecast returns for one series. Of many, "
            "pass one posterior as result[i], or forecast one series."
        )
    inputs = named_inputs(model, inputs)
    mean = as_array(states.mean, "result.mean")
    steps, size = mean.shape
    cov = as_array(states.cov, "result.cov").reshape(steps, size, size)
    if not isinstance(states, Posterior):
        # The inputs of a forecast cover the data too.
        inputs = jax.tree.map(
            lambda rows: getattr(rows, "iloc", rows)[-steps:],
            inputs,
            is_leaf=lambda node: type(node) in (list, tuple),
        )
    labels = Labels.of(states.mean, inputs)
    inputs = as_inputs(inputs, steps, "one for each step of the result")
    found = Precision.of(mean).run(_read, model, mean, cov, inputs)
    return {name: with_mean(part, on_states(part.mean, labels)) for name, part in found.items()}
