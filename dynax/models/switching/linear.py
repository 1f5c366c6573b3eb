"""The switching linear-Gaussian model."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Int, PyTree

from dynax.core.distributions import MultivariateNormal
from dynax.core.errors import InputError, naming
from dynax.core.modules import assembled
from dynax.core.parameters.base import unwrap
from dynax.core.system import Affine, Prior
from dynax.core.time_variation import PerStep, is_per_step
from dynax.models.discrete.chain import check_chain
from dynax.models.equations import EMISSION, Equation
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.quantities import as_quantity, step_shape
from dynax.models.starts import Start
from dynax.models.switching.base import (
    SwitchingModel,
    agreed_count,
    as_chain,
    check_proper,
    of_regime,
    reads_inputs,
)
from dynax.models.switching.sharing import Marked, Sizes, switches
from dynax.numerics.algebra import indices

Regime = Int[Array, ""] | int

_NAMES = ("F", "m0", "H", "Q", "P0", "b", "B", "R", "d", "D")
"""In an order that settles the numbers of states and sensors before they are needed."""


class _RegimeOf(eqx.Module):
    """One regime's part of a function of `u`."""

    function: Callable[[PyTree], Any]
    regime: Regime
    name: str = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def __call__(self, u: PyTree) -> Array:
        values = jnp.asarray(self.function(u))
        if values.shape[:1] != (self.count,):
            raise InputError(
                f"{self.name} is per_regime and returned shape {values.shape}, but the model has "
                f"{self.count} regimes."
            )
        return of_regime(values, self.regime)


def _entry(values: Any, regime: Regime, axis: int) -> Any:
    if isinstance(regime, int | np.integer):
        return values[(slice(None),) * axis + (regime,)]
    return of_regime(jnp.moveaxis(values, axis, 0), regime)


class SwitchingLinearGaussian(SwitchingModel):
    """A linear-Gaussian model with K regimes, between which a Markov chain switches.

        s[0] ~ initial_probs                x[0] ~ N(m0[s[0]], P0[s[0]])
        s[t] ~ transition_matrix[s[t-1]]    x[t] = F[s] x[t-1] + b[s] + B[s] u[t] + N(0, Q[s])
                                            y[t] = H[s] x[t]   + d[s] + D[s] u[t] + N(0, R[s])

    Each quantity is given as for `LinearGaussian`, if all regimes share it, or with a
    leading axis of K. `per_regime` and `shared` settle a shape that could be either.
    `initial_probs` may be `stationary()`; so may `P0`, for each regime's own stationary law.
    """

    initial_probs: Any
    transition_matrix: Any
    F: Any
    Q: Any
    H: Any
    R: Any
    m0: Any
    P0: Any
    b: Any
    d: Any
    B: Any
    D: Any
    switching: tuple[str, ...] = eqx.field(static=True)
    """The names of the quantities that lead with the regimes."""
    num_regimes: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        initial_probs: Any,
        transition_matrix: Any,
        F: Any,
        Q: Any,
        H: Any,
        R: Any,
        P0: Any,
        m0: Any = None,
        b: Any = None,
        d: Any = None,
        B: Any = None,
        D: Any = None,
    ) -> None:
        self.initial_probs, self.transition_matrix, counts = as_chain(
            initial_probs, transition_matrix
        )
        regimes, states, sensors, switching = agreed_count(counts), None, None, []
        for name, given in zip(_NAMES, (F, m0, H, Q, P0, b, B, R, d, D), strict=True):
            value = given.value if isinstance(given, Marked) else given
            value = value if name == "P0" and isinstance(value, Start) else as_quantity(value, name)
            setattr(self, name, value)
            shape, sizes = step_shape(value), Sizes(regimes, states, states)
            sizes = sizes._replace(rows=sensors) if name in EMISSION else sizes
            if given.switches if isinstance(given, Marked) else switches(name, value, sizes):
                if shape == () or value is None or isinstance(value, Start):
                    raise InputError(f"{name} is per_regime, so it needs a value for each regime.")
                switching.append(name)
                if shape:
                    counts[name], shape = shape[0], shape[1:]
            tells_states = name in ("F", "H") or (shape and name in ("m0", "Q", "P0"))
            if states is None and shape is not None and tells_states:
                states = shape[-1] if shape else 1
            if name == "H" and shape is not None:
                sensors = shape[0] if len(shape) == 2 else 1
        self.switching, self.num_regimes = tuple(switching), agreed_count(counts)

    def __check_init__(self) -> None:
        self.check_values()

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse what is wrong with the chain, or with any regime as a `LinearGaussian`."""
        model = unwrap(self)
        check_chain(model.initial_probs, model.transition_matrix, inputs, first_step)
        hint = (
            f" (Taken to switch: {', '.join(self.switching) or 'nothing'}. Mark any other "
            "quantity that does with dx.per_regime.)"
        )
        for regime in range(self.num_regimes):
            with naming(f"In regime {regime}", hint):
                checked = LinearGaussian(**model._quantities(regime))
                if inputs is not None:
                    checked.check_values(inputs, first_step)
            check_proper(checked)

    def _quantities(self, regime: Regime) -> dict[str, Any]:
        quantities = {name: getattr(self, name) for name in _NAMES}
        for name in self.switching:
            quantity = quantities[name]
            if is_per_step(quantity):
                quantities[name] = PerStep(_entry(quantity.values, regime, 1))
            elif callable(quantity):
                quantities[name] = _RegimeOf(quantity, regime, name, self.num_regimes)
            else:
                quantities[name] = _entry(quantity, regime, 0)
        return quantities

    def regime(self, regime: Regime) -> LinearGaussian:
        """The model that holds while the chain stays in one regime, with plain values."""
        if isinstance(regime, int | np.integer) and not 0 <= regime < self.num_regimes:
            raise InputError(f"There is no regime {regime}: the model has {self.num_regimes}.")
        # Past the constructor, whose checks this model has already made.
        return assembled(LinearGaussian, paramax.unwrap(self)._quantities(regime))

    def _stacked(self, of: Callable[[LinearGaussian], PyTree]) -> Any:
        return jax.vmap(lambda regime: of(self.regime(regime)))(indices(self.num_regimes))

    def gaussians(self, of: Callable[[Any], MultivariateNormal]) -> MultivariateNormal:
        """`of(regime's model)`, with parameters that lead with K."""
        return self._stacked(of)

    def one_step(self, equation: Equation, u: PyTree | None, dtype: Any) -> Affine:
        """The arrays of the transition or the emission for the input `u`, leading with K."""
        return self._stacked(lambda regime: regime.one_step(equation, u, dtype))

    def priors(self, dtype: Any) -> Prior:
        """The distribution of the first state, in arrays that lead with K."""
        return self._stacked(lambda regime: regime.prior(dtype))

    def slack(self, dtype: Any) -> float:
        """How far from valid a covariance may be, once held in this model and in `dtype`."""
        return self.regime(0).slack(dtype)

    def reads_inputs(self) -> bool:
        """Whether anything in the model depends on `u`."""
        return callable(self.transition_matrix) or reads_inputs(self.regime(0))
