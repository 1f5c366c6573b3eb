"""The deep Markov model (Krishnan, Shalit and Sontag 2017).

    x[0] ~ N(m0, P0)
    x[t] ~ N(dynamics(x[t-1], u[t]))
    y[t] ~ N(sensors(x[t], u[t]))

Each network gives the means and the standard deviations of independent normals. It is a
linear map plus a hidden layer whose share starts at zero, so learning starts from a stable
linear model. The networks work in standard units, which the first fit takes from its data.
"""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.checks import check_count, check_key
from dynax.core.data import as_rows
from dynax.core.distributions import MultivariateNormal, Normal
from dynax.core.errors import InputError
from dynax.core.parameters import free, positive
from dynax.core.sequences import Sequences
from dynax.learning.amortised.parts import Dense, Units, units_of
from dynax.learning.restarts import generator
from dynax.models.base import StateSpaceModel

_PERSISTENCE = 0.8
"""The share of the state that the first dynamics keep from step to step."""

_SENSOR_NOISE = 0.3
"""The first noise of the sensors, in standard units. With much more, the states go unused."""


class NeuralNormal(eqx.Module):
    """Independent normals whose means and spreads are functions of a vector."""

    hidden: Dense
    output: Dense
    """From the vector and the hidden layer together: the means, and then the spreads."""

    @classmethod
    def linear(
        cls, random: np.random.Generator, slopes: np.ndarray, noise: float, width: int
    ) -> NeuralNormal:
        """The network that starts as `x @ slopes`, plus noise of one standard deviation."""
        inputs, outputs = slopes.shape
        hidden = Dense(Dense.drawn(random, inputs, width).weight, random.standard_normal(width))
        bias = np.repeat([0, np.log(np.expm1(noise))], outputs)
        return cls(hidden, Dense(np.pad(slopes, ((0, width), (0, outputs))), bias))

    def __call__(self, x: Float[Array, " inputs"]) -> tuple[Array, Array]:
        """The means and the standard deviations."""
        mean, spread = jnp.split(self.output(jnp.concatenate([x, jnp.tanh(self.hidden(x))])), 2)
        return mean, jax.nn.softplus(spread)


class DeepMarkov(StateSpaceModel):
    """Neural dynamics and sensors, wrapped for `dx.fit(..., inference=dx.Amortised())`.

    Args:
        state_size: How many hidden states there are.
        observation_size: How many sensors.
        key: Draws the first weights.
        input_size: How many numbers each step's inputs hold.
        hidden_size: The width of each network's hidden layer.
    """

    dynamics: Any
    sensors: Any
    m0: Any
    P0: Any
    y_units: Units | None
    """None, which means standard units, until the first fit or `in_units_of`."""
    input_units: Units | None
    state_size: int = eqx.field(static=True)
    observation_size: int = eqx.field(static=True)
    input_size: int = eqx.field(static=True)

    def __init__(
        self,
        state_size: int,
        observation_size: int,
        *,
        key: PRNGKeyArray,
        input_size: int = 0,
        hidden_size: int = 32,
    ) -> None:
        n = self.state_size = check_count(state_size, "state_size")
        m = self.observation_size = check_count(observation_size, "observation_size")
        self.input_size = 0 if input_size == 0 else check_count(input_size, "input_size")
        random, width = generator(check_key(key)), check_count(hidden_size, "hidden_size")

        def network(slopes: np.ndarray, noise: float) -> Any:
            slopes = np.pad(slopes, ((0, self.input_size), (0, 0)))
            return free(NeuralNormal.linear(random, slopes, noise, width))

        # The states and the sensors start with variances of about 1.
        loadings = random.standard_normal((n, m))
        self.dynamics = network(_PERSISTENCE * np.eye(n), (1 - _PERSISTENCE**2) ** 0.5)
        self.sensors = network(loadings / np.linalg.norm(loadings, axis=0), _SENSOR_NOISE)
        self.m0, self.P0 = free(np.zeros(n)), positive(np.ones(n))
        self.y_units = self.input_units = None

    def in_units_of(self, y: Any, inputs: Any = None) -> Self:
        """The model with the units of one series, or of `Sequences`, which hold their inputs."""
        if isinstance(y, Sequences) and inputs is not None:
            raise InputError("Give the inputs of many series to dx.Sequences.")
        units = units_of(y if isinstance(y, Sequences) else as_rows(y, inputs))
        sensors, inputs = (len(each.scale) for each in units)
        self._check_inputs(inputs)
        if sensors != self.observation_size:
            raise InputError(
                f"y has {sensors} sensors, but observation_size is {self.observation_size}."
            )
        return eqx.tree_at(
            lambda model: (model.y_units, model.input_units),
            self,
            units,
            is_leaf=lambda node: node is None,
        )

    def _check_inputs(self, size: int) -> None:
        if size != self.input_size:
            raise InputError(
                f"inputs has {size} entries per step, but input_size is {self.input_size}."
            )

    def _with_input(self, x: Float[Array, " n"], u: PyTree | None) -> Float[Array, " n+k"]:
        x = jnp.atleast_1d(jnp.asarray(x))
        if x.shape != (self.state_size,):
            raise InputError(f"The state has shape {x.shape}, but state_size is {self.state_size}.")
        flat = jnp.concatenate([x[:0], *(jnp.asarray(leaf).ravel() for leaf in jax.tree.leaves(u))])
        self._check_inputs(len(flat))
        flat = flat if self.input_units is None else self.input_units.standardised(flat)
        return jnp.concatenate([x, flat])

    def initial(self) -> MultivariateNormal:
        """The distribution of the first state."""
        return MultivariateNormal(*paramax.unwrap((self.m0, self.P0)))

    def transition(self, x: Float[Array, " n"], u: PyTree | None = None) -> Normal:
        """The distribution of this step's state, given the last step's state `x`."""
        return Normal(*paramax.unwrap(self.dynamics)(self._with_input(x, u)))

    def emission(self, x: Float[Array, " n"], u: PyTree | None = None) -> Normal:
        """The distribution of this step's observation, given this step's state `x`."""
        mean, spread = paramax.unwrap(self.sensors)(self._with_input(x, u))
        if self.y_units is None:
            return Normal(mean, spread)
        return Normal(self.y_units.centre + self.y_units.scale * mean, self.y_units.scale * spread)
