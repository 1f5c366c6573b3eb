"""Which methods to recommend for a model."""

from dynax.core.errors import InputError
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.switching.base import SwitchingModel
from dynax.models.switching.linear import SwitchingLinearGaussian

_CHOICES = {
    LinearGaussian: "dx.Kalman(), the default",
    DiscreteModel: "dx.ForwardBackward(), the default",
    SwitchingLinearGaussian: "dx.GPB(2), dx.IMM(), dx.RBPF(particles) or dx.Variational()",
    SwitchingModel: "dx.IMM(dx.EKF()), dx.GPB(2, dx.UKF()) or dx.ParticleFilter(particles)",
    StateSpaceModel: "dx.ParticleFilter(particles), dx.EKF(), dx.UKF() or dx.EnKF(members)",
}
"""The first kind that fits counts."""


def methods_for(model: StateSpaceModel) -> str:
    """The methods that suit an unwrapped model, as a user would write them."""
    kinds = (names for kind, names in _CHOICES.items() if isinstance(model, kind))
    return next(kinds, "a dx.StateSpaceModel")


def mismatch(method: str, needs: str, model: StateSpaceModel) -> InputError:
    """The error for a method that `needs` another kind of model."""
    kind = type(model).__name__
    return InputError(f"{method} needs {needs}, not a {kind}. Use {methods_for(model)}.")
