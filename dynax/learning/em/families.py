"""Which `Family` serves each kind of model."""

from dynax.inference.method import Method
from dynax.inference.variational.method import Variational
from dynax.learning.em.discrete import DiscreteFamily
from dynax.learning.em.factorial import FactorialFamily, VariationalFactorialFamily
from dynax.learning.em.family import Family, refusal
from dynax.learning.em.linear_gaussian import LinearGaussianFamily
from dynax.learning.em.semi_markov import SemiMarkovFamily
from dynax.learning.em.switching import SwitchingFamily
from dynax.learning.layout import outline
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel
from dynax.models.discrete.factorial import FactorialHMM
from dynax.models.discrete.hsmm import HSMM
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.parametric import Parametric
from dynax.models.switching.linear import SwitchingLinearGaussian

_FAMILIES: list[tuple[type, type, type[Family]]] = [
    (LinearGaussian, object, LinearGaussianFamily),
    (SwitchingLinearGaussian, object, SwitchingFamily),
    (FactorialHMM, Variational, VariationalFactorialFamily),
    (FactorialHMM, object, FactorialFamily),
    (HSMM, object, SemiMarkovFamily),
    (DiscreteModel, object, DiscreteFamily),
]
"""A kind of model, a kind of `inference=`, and their family. The first that suits is taken."""


def family_of(model: StateSpaceModel, inference: Method | None) -> Family:
    """The E-step and the M-step for a model, or an error that says why it has none."""
    built = outline(model)
    for kind, method, family in _FAMILIES:
        own = built if family.takes_parametric else model
        if isinstance(own, kind) and isinstance(inference, method):
            return family.of(model, inference)
    if isinstance(model, Parametric):
        raise refusal(
            "its matrices are functions of its parameters, as in dx.parametric and the "
            "ready-made models, and those have no closed-form update"
        )
    kinds = " or ".join(dict.fromkeys(kind.__name__ for kind, _, _ in _FAMILIES))
    raise refusal(f"it is a {type(model).__name__}, and there are updates only for a {kinds}")
