"""An observation whose regime is unknown: a mixture, with intervals of its own."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_level
from dynax.core.distributions import Normal
from dynax.core.errors import InputError
from dynax.core.frames.labels import labelled_like
from dynax.core.parameters.backend import matmul
from dynax.core.precision import Precision
from dynax.core.regimes import Regimes
from dynax.core.results import Forecast
from dynax.inference.discrete.quantiles import mixture_quantiles
from dynax.models.discrete.factorial import FactorialHMM, combined
from dynax.numerics.algebra import as_matrix, diagonal


def _quantiles_of_sums(
    weights: Float[Array, "*steps S"], parts: dict[str, Array], levels: Float[Array, " m"]
) -> Float[Array, "*steps m"]:
    """Those of a factorial model, whose components are listed for one step at a time."""

    def of_step(row: tuple[Array, dict[str, Array]]) -> Array:
        means = combined(jnp.add, row[1]["means"]).T
        components = Normal(means, jnp.broadcast_to(row[1]["scale"], means.shape))
        return mixture_quantiles(row[0], components, levels)

    steps = weights.shape[:-1]
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(steps) :]), (weights, parts))
    return jax.lax.map(of_step, rows).reshape(*steps, len(levels))


class RegimeForecast(Forecast):
    """A `Forecast` that is a mixture at each step. Its `states` have the regimes' `probs`."""

    states: Regimes  # pyright: ignore[reportIncompatibleVariableOverride]
    weights: AnyArray
    """Those of the components, (steps, C)."""
    components: Any
    """A distribution whose parameters lead with (steps, C). None if it is no pytree of arrays.
    Those of a `FactorialHMM` are too many to list: a dict has the chains' "means" and the "scale".
    """

    @classmethod
    def of(
        cls, moments: tuple[Array, Array], probs: Array, weights: Array, components: Any
    ) -> RegimeForecast:
        """That of one step."""
        return cls(*moments, Regimes(probs), weights, components)

    @classmethod
    def of_chains(cls, model: FactorialHMM, probs: Float[Array, " S"]) -> RegimeForecast:
        """That of one step of an unwrapped factorial model, from its joint states' `probs`."""
        (level, effects), noise = model.effects(), as_matrix(model.noise())
        added = combined(jnp.add, effects)
        mean = matmul(added, probs)
        apart = added - mean[:, None]
        cov = matmul(apart * probs[None], apart.T)
        parts = {"means": model.means.reshape(effects.shape), "scale": jnp.sqrt(diagonal(noise))}
        moments = level + mean, noise + (cov + cov.T) / 2
        return cls.of(moments, model.regime_probs(probs), probs, parts)

    def quantile(self, level: float) -> AnyArray:
        """The smallest value that each entry is at most with probability `level`."""
        if self.components is None:
            raise InputError(
                "Intervals need emissions that are a pytree of arrays, such as an eqx.Module, "
                "with a cdf(value). The forecast's .mean and .std need neither."
            )
        precision = Precision.of(self.weights)
        levels = np.full(self.cov.shape[-1], check_level(level), precision.dtype)
        search = _quantiles_of_sums if isinstance(self.components, dict) else mixture_quantiles
        found = precision.run(search, self.weights, self.components, levels)
        return labelled_like(found, self.mean)


def if_arrays(distribution: Any) -> Any:
    """The distribution, or None if compiled code could not return it."""
    return distribution if all(map(eqx.is_array_like, jax.tree.leaves(distribution))) else None
