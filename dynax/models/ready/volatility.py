"""Stochastic volatility (Taylor 1982): returns whose log-variance is an autoregression."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.core.distributions import Normal
from dynax.core.errors import InputError
from dynax.core.parameters import free, interval, positive
from dynax.models.base import StateSpaceModel
from dynax.models.ready.arguments import as_parameter, known_value


class StochasticVolatility(StateSpaceModel):
    """Make one with `stochastic_volatility`."""

    mu: Any
    rho: Any
    sigma: Any

    def initial(self) -> Normal:
        """The stationary distribution of the log-variance."""
        return Normal(self.mu, self.sigma / jnp.sqrt((1 - self.rho) * (1 + self.rho)))

    def transition(self, x: Float[Array, ""], u: PyTree | None = None) -> Normal:
        """A step back towards `mu`."""
        return Normal(self.mu + self.rho * (x - self.mu), self.sigma)

    def emission(self, x: Float[Array, ""], u: PyTree | None = None) -> Normal:
        """A return of mean zero."""
        return Normal(0.0, jnp.exp(x / 2))

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse a volatility that is not stationary, and a negative standard deviation."""
        if (rho := known_value(self.rho)) is not None and not abs(rho) < 1:
            raise InputError(f"rho must lie between -1 and 1, not {rho}.")
        if (sigma := known_value(self.sigma)) is not None and not sigma >= 0:
            raise InputError(f"sigma is a standard deviation, so it cannot be {sigma}.")


def stochastic_volatility(
    mu: Any = None, rho: Any = None, sigma: Any = None
) -> StochasticVolatility:
    """Returns `y[t] ~ N(0, exp(x[t]))`, where `x[t] = mu + rho (x[t-1] - mu) + N(0, sigma^2)`.

    Parameters left out are learned, from 0, 0.9 and 0.3. That `mu` suits returns in percent.
    """
    model = StochasticVolatility(
        mu=as_parameter(free(0.0) if mu is None else mu, "mu", [()]),
        rho=as_parameter(interval(0.9, -1, 1) if rho is None else rho, "rho", [()]),
        sigma=as_parameter(positive(0.3) if sigma is None else sigma, "sigma", [()]),
    )
    model.check_values()
    return model
