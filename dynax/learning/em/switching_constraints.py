"""Which switching models variational EM can maximise: those whose regimes EM could."""

import dataclasses
from typing import Any

import numpy as np

from dynax.core.parameters.base import ArrayParameter, Mask
from dynax.learning.em.constraints import EQUATIONS, Constraints, has_own_noise
from dynax.learning.em.family import refusal
from dynax.learning.em.linear_gaussian import LinearGaussianFamily
from dynax.learning.layout import named_arrays
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.switching.linear import SwitchingLinearGaussian

CHAIN = ("initial_probs", "transition_matrix")


def _entry(parameter: ArrayParameter, regime: int) -> ArrayParameter:
    held = None if parameter.held is None else parameter.held[regime]
    fixed = Mask.of(np.asarray(parameter.fixed.array[regime]))
    return dataclasses.replace(parameter, raw=parameter.raw[regime], held=held, fixed=fixed)


def wrapped_regime(model: SwitchingLinearGaussian, regime: int) -> LinearGaussian:
    """One regime's model, in which each wrapped field is still wrapped."""
    own = model.regime(regime)
    for field in dataclasses.fields(own):
        if isinstance(parameter := getattr(model, field.name), ArrayParameter):
            value = _entry(parameter, regime) if field.name in model.switching else parameter
            object.__setattr__(own, field.name, value)
    return own


def regime_families(model: SwitchingLinearGaussian) -> tuple[LinearGaussianFamily, tuple[str, ...]]:
    """What any regime learns, and what the chain does. Raises a `refusal` if EM cannot."""
    learned = {name: p for name, p in named_arrays(model).items() if not p.fixed.array.all()}
    for name, parameter in learned.items():
        if getattr(model, name, None) is not parameter:
            raise refusal(f"{name} is part of a quantity that varies with time, or is computed")
    each = [Constraints.of(wrapped_regime(model, regime)) for regime in range(model.num_regimes)]
    for equation in EQUATIONS:
        noises: list[Any] = [found.noises[equation.noise] for found in each]
        singular = any(noise is not None and not has_own_noise(noise).all() for noise in noises)
        if singular and (names := {*equation} & {*learned}):
            raise refusal(f"{min(names)} is learned, but {equation.noise} is singular")
    diagonal = [name for name in each[0].noises if all(found.is_diagonal(name) for found in each)]
    fields = tuple(name for name in learned if name not in CHAIN)
    linear = LinearGaussianFamily(fields, tuple(diagonal), each[0].start.known)
    return linear, tuple(name for name in learned if name in CHAIN)
