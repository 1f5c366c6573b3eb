"""Finding out why a concrete result is not finite."""

import inspect
import math
import warnings

import jax
import numpy as np
import paramax
from jaxtyping import PyTree

from dynax.core.arrays import AnyArray, is_traced
from dynax.core.checks import check_observations
from dynax.core.data import Data
from dynax.core.errors import InferenceError, InputError, TruncationError
from dynax.core.parameters import unwrap
from dynax.core.precision import Precision
from dynax.core.results import Forecast
from dynax.inference.evidence import IMPOSSIBLE, NOISELESS, REFUSED, TRUNCATED, UNSETTLED, Evidence
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.autoregression import Autoregression
from dynax.models.discrete.base import DiscreteModel
from dynax.models.parametric import Parametric

COLLAPSED = -16
"""Less the step at which a particle filter's weights first collapse, this is its `sound_steps`."""


class CollapseWarning(RuntimeWarning):
    """A particle filter's weight has all gone to about one particle, or to none."""


def _level_of_user() -> int:
    """The caller's `stacklevel` for the nearest line outside this package."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("dynax."):
        frame, level = frame.f_back, level + 1
    return level


def warn_of_collapse(evidence: Evidence, first_step: int = 0, series: str = "") -> None:
    """Warn if concrete evidence comes from a particle filter whose weights collapsed."""
    if (code := int(evidence.sound_steps)) > COLLAPSED:
        return
    if math.isfinite(evidence.log_likelihood):
        found = "fewer than 2 effective particles are left, so the estimates are unreliable"
    else:
        found = "no particle could have produced y, so the log-likelihood is -inf"
    warnings.warn(
        f"The weights collapse at step {first_step + COLLAPSED - code}{series}: {found}. Use more "
        "particles, a proposal=, or an emission with heavier tails.",
        CollapseWarning,
        stacklevel=_level_of_user(),
    )


def check_model(
    model: StateSpaceModel, precision: Precision, inputs: PyTree, first_step: int
) -> None:
    """Ask a parametric model before its matrices: it knows the user's words for things."""
    with precision.scope():
        if isinstance(model, Parametric):
            model.check_values(inputs, first_step)
        paramax.unwrap(model).check_values(inputs, first_step)


def explain_failure(
    model: StateSpaceModel, data: Data, evidence: Evidence, first_step: int = 0
) -> None:
    """Raise an error that names the cause, unless the evidence is finite or is traced.

    Looking only once something has gone wrong keeps the checks off the fast path.
    """
    if is_traced(evidence.log_likelihood):
        return
    if math.isfinite(evidence.log_likelihood):
        return warn_of_collapse(evidence, first_step)
    check_observations(np.asarray(data.y), first_step)
    check_model(model, Precision.of(data.y), data.inputs, first_step)
    if evidence.sound_steps <= COLLAPSED:  # Zero is a fair estimate of a likelihood.
        return warn_of_collapse(evidence, first_step)
    if evidence.sound_steps == IMPOSSIBLE:
        return None
    if evidence.sound_steps == TRUNCATED:
        raise TruncationError(
            "Visits longer than max_dwell could change the result. Raise max_dwell (in a model "
            "from dx.parametric it is 256 unless given), or leave it out to have it chosen. Or "
            "pass geometric_tail=True, for the model whose visits stop ageing at max_dwell."
        )
    if evidence.sound_steps == REFUSED:
        raise InferenceError(
            f"Kalman(parallel=True) cannot handle this model accurately in {data.y.dtype}: its "
            "scan over time disagrees with the filter's own steps. Use Kalman(). The usual "
            "causes are an observation with next to no noise given the state one step before, "
            "and a diffuse state that the data do not determine."
        )
    if evidence.sound_steps == NOISELESS:
        raise InferenceError(
            "A covariance is singular where this method needs noise. dx.Variational() needs it in "
            "R; in Q unless all regimes have the same transition; and in P0 unless they have the "
            "same start. The smoother of dx.RBPF needs it in H Q H' + R. Use dx.GPB(2), or any "
            "other verb with dx.RBPF."
        )
    if evidence.sound_steps == UNSETTLED:
        raise InferenceError(
            "IteratedSmoother has not settled. Raise max_iterations, or pass a better start=; "
            "the posterior may also be too far from Gaussian."
        )
    step = first_step + int(evidence.sound_steps)
    if isinstance(unwrap(model), DiscreteModel):
        impossible = evidence.log_likelihood == -math.inf
        raise InferenceError(
            f"y is impossible at step {step}: no state that the chain can reach emits it."
            if impossible
            else f"The likelihood fails at step {step}: an emission's parameters are invalid or "
            "give an infinite density, or only some of y is missing under a joint emission."
        )
    raise InferenceError(
        f"The likelihood fails at step {step}. Either the "
        "innovation covariance is singular there, so that the model leaves no room for noise "
        "in some observed value; or the filter has diverged, and a function of the state has "
        f"returned NaN or a number has overflowed {data.y.dtype}; or the model rules out that "
        "step's y, or only some of it is missing under a joint emission that is not Gaussian."
    )


def has_nan(array: AnyArray) -> bool:
    """Whether a concrete array, on any devices, holds NaN."""
    return bool((array != array).any())


def check_lags(model: StateSpaceModel, y: AnyArray) -> None:
    """Refuse to forecast from a concrete series that never has all the lags of a step."""
    with Precision.of(y).scope():
        plain = paramax.unwrap(model)
        shape = plain.past_shape if isinstance(plain, DiscreteModel) else None
    if shape is None:
        return
    gaps, lags = np.cumsum([False, *np.isnan(y).any(axis=1)]), shape[0]
    complete = gaps[lags:] == gaps[:-lags]
    # Only an autoregression can be carried through the gaps after such a step.
    is_carried = isinstance(plain, Autoregression)
    if not (complete if is_carried else complete[-1:]).any():
        raise InputError(
            f"The model has {lags} lags, so a forecast needs {lags} wholly observed steps in a row"
            f"{'' if is_carried else ' at the end'}, which y lacks. Add data, or fill the gaps."
        )


def explain_nan(
    model: StateSpaceModel, inputs: PyTree, result: PyTree, first_step: int, what: str
) -> None:
    """Raise the reason why a concrete result, whose leaves lead with time, holds NaN."""
    check_model(model, Precision.of(result), inputs, 0)
    bad = [np.argwhere(np.isnan(leaf))[0, 0] for leaf in jax.tree.leaves(result) if has_nan(leaf)]
    reason = "a value is invalid or has overflowed"
    if isinstance(result, Forecast):
        reason += ", or a distribution has no mean, as with a StudentT whose df is at most 1"
    raise InferenceError(f"{what} is NaN at step {first_step + min(bad)}: {reason}.")
