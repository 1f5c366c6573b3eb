"""The method object that asks `fit` for EM."""

import equinox as eqx

from dynax.core.errors import InputError
from dynax.inference.method import Method
from dynax.learning.em.family import Family, refusal
from dynax.learning.em.linear_gaussian import LinearGaussianFamily
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.parametric import Parametric

_FAMILIES: dict[type, type[Family]] = {LinearGaussian: LinearGaussianFamily}


class EM(eqx.Module):
    """Fit by expectation-maximisation: `dx.fit(model, y, method=dx.EM())`.

    Every iteration is a closed-form update that cannot lower the likelihood. Where they
    become slow, `accelerate` extrapolates from them, and keeps the result only if it is better.
    """

    accelerate: bool = eqx.field(default=True, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if not isinstance(self.accelerate, bool):
            raise InputError(f"accelerate must be True or False, not {self.accelerate!r}.")


def family_of(model: StateSpaceModel, inference: Method | None) -> Family:
    """The E-step and the M-step for a model, or an error that says why it has none."""
    for kind, family in _FAMILIES.items():
        if isinstance(model, kind):
            return family.of(model, inference)
    if isinstance(model, Parametric):
        raise refusal(
            "its matrices are functions of its parameters, as in dx.parametric and the "
            "ready-made models, and those have no closed-form update"
        )
    kinds = " or ".join(kind.__name__ for kind in _FAMILIES)
    raise refusal(f"it is a {type(model).__name__}, and there are updates only for a {kinds}")
