"""An observation whose regime is unknown: a mixture, with intervals of its own."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_level
from dynax.core.errors import InputError
from dynax.core.frames.labels import labelled_like
from dynax.core.precision import Precision
from dynax.core.regimes import Regimes
from dynax.core.results import Forecast
from dynax.inference.discrete.quantiles import mixture_quantiles


class RegimeForecast(Forecast):
    """A `Forecast` that is a mixture at each step. Its `states` have the regimes' `probs`."""

    states: Regimes  # pyright: ignore[reportIncompatibleVariableOverride]
    weights: AnyArray
    """Those of the components, (steps, C)."""
    components: Any
    """A distribution whose parameters lead with (steps, C). None if it is no pytree of arrays."""

    @classmethod
    def of(
        cls, moments: tuple[Array, Array], probs: Array, weights: Array, components: Any
    ) -> "RegimeForecast":
        """That of one step."""
        return cls(*moments, Regimes(probs), weights, components)

    def quantile(self, level: float) -> AnyArray:
        """The smallest value that each entry is at most with probability `level`."""
        if self.components is None:
            raise InputError(
                "Intervals need emissions that are a pytree of arrays, such as an eqx.Module, "
                "with a cdf(value). The forecast's .mean and .std need neither."
            )
        precision = Precision.of(self.weights)
        levels = np.full(self.cov.shape[-1], check_level(level), precision.dtype)
        found = precision.run(mixture_quantiles, self.weights, self.components, levels)
        return labelled_like(found, self.mean)

    def interval(self, level: float = 0.95) -> tuple[AnyArray, AnyArray]:
        """The quantiles that leave at most `(1 - level) / 2` of the mixture on each side."""
        tail = (1 - check_level(level)) / 2
        return self.quantile(tail), self.quantile(1 - tail)


def if_arrays(distribution: Any) -> Any:
    """The distribution, or None if compiled code could not return it."""
    return distribution if all(map(eqx.is_array_like, jax.tree.leaves(distribution))) else None
