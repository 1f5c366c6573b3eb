"""Constant velocity and acceleration, disturbed by white noise (Bar-Shalom et al. 2001)."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from dynax.core.checks import check_count
from dynax.models.ready.arguments import as_variance
from dynax.models.ready.clues import Clues
from dynax.models.ready.part import Block, Part, flat_prior, left_out, per_entry
from dynax.models.ready.sums import Sum
from dynax.models.ready.time_steps import (
    as_time_step,
    check_time_steps,
    over_time_step,
    typical_time_step,
)
from dynax.numerics.algebra import as_matrix

_DERIVATIVES = ("position", "velocity", "acceleration")


def _taylor_terms(count: int, dt: Float[Array, ""]) -> Float[Array, " count"]:
    return jnp.array([dt**power / math.factorial(power) for power in range(count)])


def _transition(count: int, dimensions: int, dt: Float[Array, ""]) -> Float[Array, "n n"]:
    row, column = np.indices((count, count))
    return jnp.kron(jnp.triu(_taylor_terms(count, dt)[abs(column - row)]), np.eye(dimensions))


def _noise(count: int, diffusion: Float[Array, "k k"], dt: Float[Array, ""]) -> Float[Array, "n n"]:
    """The integral over the step of the outer product of the last column of `_transition`."""
    column, powers = _taylor_terms(count, dt)[::-1], np.arange(count)[::-1]
    return jnp.kron(dt * jnp.outer(column, column) / (np.add.outer(powers, powers) + 1), diffusion)


class Motion(Part):
    """A position and its first derivatives, of which the last is a Brownian motion."""

    diffusion: Any
    dt: Any
    dimensions: int = eqx.field(static=True)
    derivatives: int = eqx.field(static=True)
    """How many there are, counting the position."""

    def block(self, sensors: int) -> Block:
        """All positions, then all velocities, then all accelerations."""
        count, size = self.derivatives, self.derivatives * self.dimensions
        diffusion = as_matrix(per_entry(self.diffusion, self.dimensions))
        F = Partial(functools.partial(_transition, count, self.dimensions))
        Q = Partial(functools.partial(_noise, count), diffusion)
        H = np.eye(self.dimensions, size)
        return Block(flat_prior(size), over_time_step(F, self.dt), over_time_step(Q, self.dt), H)

    def sensors(self) -> int:
        """One for each coordinate of the position."""
        return self.dimensions

    def named_states(self) -> dict[str, Sequence[int]]:
        """The position and each derivative."""
        places = np.arange(self.derivatives * self.dimensions).reshape(self.derivatives, -1)
        return dict(zip(_DERIVATIVES, places.tolist(), strict=False))

    def check_inputs(self, inputs: PyTree, first_step: int) -> None:
        """Refuse time that runs backwards."""
        check_time_steps(self.dt, inputs, first_step)

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """A disturbance far smaller than the change in position over a typical step."""
        scale = typical_time_step(self.dt, clues.inputs) ** (2 * self.derivatives - 1)
        return {"diffusion": clues.variance / 100 / scale}


def _motion(derivatives: int, dimensions: int, dt: Any, diffusion: Any, name: str) -> Sum:
    dimensions = check_count(dimensions, "dimensions")
    to_guess = left_out(diffusion=diffusion)
    diffusion = as_variance(diffusion, "diffusion", 1.0, dimensions)
    part = Motion(diffusion, as_time_step(dt), dimensions, derivatives, to_guess=to_guess)
    return Sum.of({name: part})


def constant_velocity(
    dimensions: int = 1, *, dt: Any = 1.0, diffusion: Any = None, name: str = "motion"
) -> Sum:
    """An observed position whose velocity is a Brownian motion.

    Args:
        dimensions: Of the position.
        dt: The time since the step before: a number, "inputs" if the inputs are those
            times, or their name in a dict of inputs.
        diffusion: The variance that the velocity gains per unit of time: one for all
            axes, one for each, or a covariance.
        name: What `fit.params` and `components` call this part.
    """
    return _motion(2, dimensions, dt, diffusion, name)


def constant_acceleration(
    dimensions: int = 1, *, dt: Any = 1.0, diffusion: Any = None, name: str = "motion"
) -> Sum:
    """An observed position whose acceleration is a Brownian motion. See `constant_velocity`."""
    return _motion(3, dimensions, dt, diffusion, name)
