"""The Gaussian steps within each regime: exact, or along the line that an EKF or UKF draws."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dynax.core.angles import Angles
from dynax.core.errors import InputError
from dynax.core.system import Affine, Prior
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.kalman import check_sensor_count
from dynax.inference.gaussian.nonlinear import steps
from dynax.inference.gaussian.nonlinear.filters import EKF
from dynax.inference.gaussian.nonlinear.linearising import Linearising
from dynax.inference.gaussian.nonlinear.lines import Line
from dynax.inference.gaussian.nonlinear.steps import Sighting
from dynax.inference.looping import Setting
from dynax.inference.switching.mixtures import each
from dynax.models.conditionals import Conditional, declared_angles
from dynax.models.equations import EMISSION, TRANSITION
from dynax.models.switching.base import SwitchingModel
from dynax.models.switching.general import Switching
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.numerics.roots import checked_covariance
from dynax.numerics.semirings import safe_log


class LinearStep(eqx.Module):
    """One regime's transition or emission, as arrays."""

    affine: Affine
    checked_noise: Array
    """The noise's covariance, or NaN if it is none."""
    slack: float = eqx.field(static=True)

    def line(self, about: Belief) -> Line:
        """The map itself."""
        return Line(self.affine.mean(about.mean), self.affine.matrix, self.affine.noise)

    def sight(self, predicted: Belief, y: Float[Array, " m"]) -> Sighting:
        """`y` as an observation about the predicted mean."""
        return Sighting(*self.affine[:2], y - self.affine.mean(predicted.mean))

    def predict(self, filtered: Belief) -> Belief:
        """The belief about the next state."""
        return belief.predict(filtered, self.affine, self.slack)

    def observe(self, predicted: Belief) -> Belief:
        """The belief about the observation."""
        return belief.observe(predicted, self.affine, self.slack)

    def update(self, predicted: Belief, y: Float[Array, " m"]) -> tuple[Belief, Float[Array, ""]]:
        """The belief once `y` is seen, and the log-density of `y`."""
        (H, R, d), present = self.affine, ~jnp.isnan(y)
        check_sensor_count(y, H)
        y = jnp.where(present, y if d is None else y - d, 0)
        R = jnp.where(jnp.isnan(self.checked_noise), jnp.nan, R)
        return belief.update(predicted, H, R, y, present, None)[:2]


class LinearisedStep(eqx.Module):
    """One regime's transition or emission, as a function that `method` linearises."""

    method: Linearising
    conditional: Conditional

    def line(self, about: Belief) -> Line:
        """The line that stands in for the function near `about`."""
        return self.method.linearise(self.conditional, steps.triangular(about), False)

    def sight(self, predicted: Belief, y: Float[Array, " m"]) -> Sighting:
        """`y` as an observation about the predicted mean."""
        return steps.sight(self.line(predicted), self.conditional, y)

    def predict(self, filtered: Belief) -> Belief:
        """The belief about the next state."""
        return steps.predict(self.method.linearise, filtered, self.conditional)[0]

    def observe(self, predicted: Belief) -> Belief:
        """The belief about the observation."""
        return steps.through(predicted, self.line(predicted), belief.observe)

    def update(self, predicted: Belief, y: Float[Array, " m"]) -> tuple[Belief, Float[Array, ""]]:
        """The belief once `y` is seen, and the log-density of `y`."""
        given = steps.triangular(predicted), self.conditional, y
        found = steps.update(self.method.linearise, self.method.iterations, *given)
        return found.filtered, found.log_density


Step = LinearStep | LinearisedStep


def first_beliefs(model: SwitchingModel, dtype: Any) -> Belief:
    """Each regime's belief about the first state."""
    means, covs, _ = model.priors(dtype)
    return each(lambda mean, cov: belief.start(Prior(mean, cov, ()), steps.SLACK), means, covs)


class RegimeSteps(eqx.Module):
    """The "transition" or "emission" of all regimes in one setting."""

    method: Linearising | None
    setting: Setting
    name: str = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)

    @property
    def angles(self) -> Angles:
        """The positions of the angles in the state."""
        return declared_angles(self.setting.model)[0]

    def log_moves(self) -> Float[Array, "K K"]:
        """The log-probability of each row's regime, given each column's at the step before."""
        model, u = self.setting
        assert isinstance(model, SwitchingModel)
        return safe_log(model.transition_probs(u, self.dtype)).T

    def map(self, function: Callable[..., PyTree], *stacked: PyTree) -> Any:
        """`function(regime's Step, *regime's rows of stacked)`, stacked over the regimes."""
        model, u = self.setting
        assert isinstance(model, SwitchingModel)
        model.check_inputs_are_read(u)
        if isinstance(model, SwitchingLinearGaussian):
            return each(function, self._linear(model), *stacked)
        assert isinstance(model, Switching)
        if self.method is None and not model.is_linear():
            raise InputError(
                "Some regimes are nonlinear, so name the filter to run within each: "
                "dx.IMM(dx.EKF()), dx.IMM(dx.UKF()) or dx.GPB(2, dx.UKF())."
            )

        def linearised(regime: Any, *rows: PyTree) -> PyTree:
            step = LinearisedStep(self.method or EKF(), Conditional(regime, self.name, u))
            return function(step, *rows)

        return model.in_each_regime(linearised, *stacked)

    def _linear(self, model: SwitchingLinearGaussian) -> LinearStep:
        equation, slack = (
            EMISSION if self.name == "emission" else TRANSITION,
            model.slack(self.dtype),
        )
        affine = model.one_step(equation, self.setting.u, self.dtype)
        checked = each(lambda cov: checked_covariance(cov, slack), lax.stop_gradient(affine.noise))
        return LinearStep(affine, checked, slack)
