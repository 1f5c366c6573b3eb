"""The autoregressive hidden Markov model, from its parameters as they are."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dynax.core.checks import check_finite
from dynax.core.distributions import MultivariateNormal
from dynax.core.errors import InputError
from dynax.models.discrete.autoregression import Autoregression, Dynamics, Sizes
from dynax.models.discrete.chain import as_initial_probs, count_regimes
from dynax.models.quantities import Shape, as_quantity, at_input, known_entries, step_shape


def check_parameters(variance: Any, axes: tuple[str, ...], **others: Any) -> None:
    """Refuse concrete values that are not finite, and a `variance` that gives no density.

    `axes` names those that the variance leads with.
    """
    for name, quantity in others.items():
        if (values := known_entries(quantity)) is not None:
            check_finite(values, name)
    try:
        MultivariateNormal(0.0, variance).check_values("noise", axes)
    except InputError as error:
        raise InputError(str(error).replace("noise.cov", "variance")) from None


class AutoregressiveHMM(Autoregression):
    """A chain of K regimes, each with its own Gaussian autoregression of order p on m series.

        y[t] = mean[s[t]] + x[t]
        x[t] = intercept[s[t]] + ar[s[t], 0] x[t-1] + ... + N(0, variance[s[t]])

    | Parameter | One series | m series |
    |---|---|---|
    | `ar` | (K, p) | (K, p, m, m) |
    | `intercept`, `mean` | (K,) | (K, m) |
    | `variance` | (K,) | (K, m, m), or (K, m) for diagonals |

    The regimes share a scalar, and an array that leads with 1. Each may be `per_step(...)`,
    `with_covariates(...)` or, but for `ar`, any function of the input `u`. The chain is as in
    `HMM`. A step is conditioned on unless the p before it are wholly observed.
    """

    ar: Any
    variance: Any
    intercept: Any
    mean: Any

    def __init__(
        self,
        *,
        initial_probs: Any,
        transition_matrix: Any,
        ar: Any,
        variance: Any,
        intercept: Any = 0.0,
        mean: Any = 0.0,
    ) -> None:
        self.initial_probs = as_initial_probs(initial_probs)
        self.transition_matrix = as_quantity(transition_matrix, "transition_matrix")
        named = {"ar": ar, "variance": variance, "intercept": intercept, "mean": mean}
        for name, value in named.items():
            if value is None:
                raise InputError(f"{name} is None. To have it learned, use dx.markov_switching.")
            setattr(self, name, as_quantity(value, name))

    def __check_init__(self) -> None:
        for name in Dynamics._fields:
            if (shape := step_shape(getattr(self, name))) is not None:
                self._check_shape(name, shape)
        self.check_values()

    @property
    def sizes(self) -> Sizes:
        """The numbers of regimes, lags and series, the last two of which `ar` tells."""
        ar, mean = step_shape(self.ar), step_shape(self.mean)
        if ar is None or len(ar) not in (2, 4):
            raise InputError(
                f"ar {'is a function' if ar is None else f'has shape {ar}'}, but must have shape "
                "(regimes, lags), or (regimes, lags, m, m) for m series. If the regimes share it, "
                "lead with 1."
            )
        if (regimes := count_regimes(self.initial_probs, self.transition_matrix)) is None:
            raise InputError("The number of regimes is unknown: give initial_probs as a vector.")
        mean_switches = mean is None or mean[:1] not in ((), (1,))
        return Sizes(regimes, ar[1], ar[2] if len(ar) == 4 else 1, mean_switches)

    def _check_shape(self, name: str, shape: Shape) -> None:
        regimes, order, m, _ = self.sizes
        if name == "ar":
            own = [(order,)] * (m == 1) + [(order, m, m)]
        else:
            own = [()] * (m == 1) + [(m, m)] * (name == "variance") + [(m,)]
        if shape and (shape[0] not in (1, regimes) or shape[1:] not in own):
            raise InputError(
                f"{name} has shape {shape}, but must have shape {(regimes, *own[0])}, as there are "
                f"{regimes} regimes and {m} series. If the regimes share it, lead with 1."
            )

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid probabilities, coefficients and variances."""
        super().check_values(inputs, first_step)
        coefficients = {"ar": self.ar, "intercept": self.intercept, "mean": self.mean}
        check_parameters(self.variance, ("regime",), **coefficients)

    def dynamics(self, u: PyTree | None) -> Dynamics:
        """This step's parameters."""
        regimes, order, m, _ = self.sizes

        def full(name: str, *shape: int) -> Array:
            value = jnp.asarray(at_input(getattr(self, name), name, u))
            self._check_shape(name, value.shape)
            if name == "variance" and value.ndim < 3:
                value = value.reshape(len(value) if value.ndim else 1, 1, -1)
                value = value * jnp.eye(m, dtype=value.dtype)[None]
            value = value.reshape(len(value), *shape) if value.ndim else value
            return jnp.broadcast_to(value, (regimes, *shape))

        offsets = full("mean", m), full("intercept", m)
        return Dynamics(*offsets, full("ar", order, m, m), full("variance", m, m))
