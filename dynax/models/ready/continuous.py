"""Linear stochastic differential equations, observed at any times."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PyTree

from dynax.core.arrays import AnyArray, as_array, is_traced
from dynax.core.errors import InputError
from dynax.core.parameters import unwrap
from dynax.core.precision import Precision
from dynax.core.system import Prior
from dynax.models.quantities import Size, matrix_shape
from dynax.models.ready.arguments import as_parameter, as_variance, known_value, learned_entries
from dynax.models.ready.clues import Clues
from dynax.models.ready.part import Block, Part, flat_prior, left_out, per_entry
from dynax.models.ready.sums import Sum
from dynax.models.ready.time_steps import (
    as_time_step,
    check_time_steps,
    over_time_step,
    typical_time_step,
)
from dynax.models.starts import embed, select
from dynax.numerics.algebra import as_matrix
from dynax.numerics.discretisation import exact_step


def _in_full(drift: Any, diffusion: Any, offset: Any) -> tuple[Array, Array, Array]:
    dtype, A = jnp.result_type(drift, diffusion, offset), jnp.atleast_2d(drift)
    full = A, as_matrix(per_entry(diffusion, len(A))), per_entry(offset, len(A))
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), full)


def _step(equation: tuple[Array, Array, Array], dt: Any) -> tuple[Array, Array, Array]:
    return exact_step(*equation, jnp.asarray(dt, equation[0].dtype))


def _part_of_step(place: int, equation: tuple[Array, Array, Array], dt: Any) -> Array:
    return _step(equation, dt)[place]


class LinearSDE(Part):
    """`dx = (drift x + offset) dt + dW`, seen through `H`."""

    drift: Any
    diffusion: Any
    offset: Any
    H: Any
    dt: Any
    settling: tuple[int, ...] = eqx.field(static=True)
    """The states that start stationary."""

    def block(self, sensors: int) -> Block:
        """The equation's own states."""
        equation = _in_full(self.drift, self.diffusion, self.offset)
        F, Q, b = (
            over_time_step(Partial(functools.partial(_part_of_step, place), equation), self.dt)
            for place in range(3)
        )
        return Block(self._prior(*equation), F, Q, jnp.atleast_2d(self.H), b=b)

    def _prior(self, A: Array, diffusion: Array, offset: Array) -> Prior:
        n, states = len(A), self.settling
        if not states:
            return flat_prior(n)
        own = A[select(states, 2)], diffusion[select(states, 2)], offset[select(states, 1)]
        _, cov, mean = _step(own, np.inf)
        flat = tuple(state for state in range(n) if state not in states)
        is_driven = jnp.any(A[select(states, 1)][:, np.array(flat, int)] != 0)
        cov = jnp.where(is_driven, jnp.nan, cov)
        return Prior(embed(mean, states, n), embed(cov, states, n), flat)

    def sensors(self) -> int:
        """One for each row of `H`."""
        return self.H.shape[0] if len(self.H.shape) == 2 else 1

    def named_states(self) -> dict[str, Sequence[int]]:
        """The whole state."""
        return {"state": range(max(self.drift.shape, default=1))}

    def check_inputs(self, inputs: PyTree, first_step: int) -> None:
        """Refuse time that runs backwards."""
        check_time_steps(self.dt, inputs, first_step)

    def guesses(self, clues: Clues) -> dict[str, Any]:
        """States that move as much as the data over a typical step."""
        rate = clues.variance / typical_time_step(self.dt, clues.inputs)
        return {"diffusion": np.full(self.diffusion.shape, rate)}


def _as_equation(drift: Any, diffusion: Any, offset: Any) -> tuple[Any, Any, Any]:
    drift = as_parameter(drift, "drift", None)
    n = drift.shape[0] if drift.shape else 1
    if drift.shape not in ((), (n, n)):
        raise InputError(f"drift has shape {drift.shape}, but must be a square matrix.")
    diffusion = as_variance(diffusion, "diffusion", np.ones(drift.shape[:1]), n)
    return drift, diffusion, as_parameter(offset, "offset", [(n,), ()])


def _settles(A: Float[np.ndarray, "n n"], links: Bool[np.ndarray, "n n"]) -> list[bool]:
    """For each state, whether it and all that drive it, at any remove, form a stable system."""
    drivers = np.linalg.matrix_power(links | np.eye(len(A), dtype=bool), len(A))
    blocks = [A[np.ix_(row, row)] for row in drivers]
    rounding = 32 * np.finfo(A.dtype).eps
    return [np.real(np.linalg.eigvals(B)).max() < -rounding * np.abs(B).max() for B in blocks]


def _settling(drift: Any, diffuse: Any) -> tuple[int, ...]:
    """The states that start stationary."""
    n, known = max(drift.shape, default=1), known_value(drift)
    settles = [True] * n
    if known is not None:
        settles = _settles(
            known.reshape(n, n), ((known != 0) | learned_entries(drift)).reshape(n, n)
        )
    if diffuse is None:
        return tuple(state for state in range(n) if settles[state])
    flat = np.atleast_1d(diffuse).tolist()
    if not all(type(state) is int and 0 <= state < n for state in flat):
        raise InputError(f"diffuse must be a list of indices below {n}, not {diffuse!r}.")
    states = tuple(state for state in range(n) if state not in flat)
    for state in states:
        if not settles[state] or (known is not None and known.reshape(n, n)[state, flat].any()):
            raise InputError(f"State {state} wanders or follows a diffuse one. Add it to diffuse.")
    return states


def linear_sde(
    drift: Any,
    diffusion: Any = None,
    *,
    H: Any,
    offset: Any = 0.0,
    dt: Any = 1.0,
    diffuse: Any = None,
    name: str = "sde",
) -> Sum:
    """`dx = (drift x + offset) dt + dW`, seen as `H x`, and stepped without approximation.

    Args:
        drift: A square matrix, or a scalar for one state.
        diffusion: The covariance of `dW` per unit of time.
        H: A row for each observed series.
        offset: A constant push.
        dt: The time since the step before: a number, "inputs" if the inputs are those
            times, or their name in a dict of inputs.
        diffuse: The indices of the states that start flat; the others start stationary.
            By default, those that `drift` lets wander, or none if it is being traced.
        name: What `fit.params` and `components` call this part.
    """
    to_guess = left_out(diffusion=diffusion)
    drift, diffusion, offset = _as_equation(drift, diffusion, offset)
    H, states = as_parameter(H, "H", None), max(drift.shape, default=1)
    rows = Size(H.shape[0] if len(H.shape) == 2 else 1, f"H has shape {H.shape}")
    matrix_shape("H", H.shape, rows, Size(states, f"drift has shape {drift.shape}"))
    dt, settling = as_time_step(dt), _settling(drift, diffuse)
    return Sum.of({name: LinearSDE(drift, diffusion, offset, H, dt, settling, to_guess=to_guess)})


def _steps(drift: Any, diffusion: Any, offset: Any, dt: Array) -> tuple[Array, Array, Array]:
    step = functools.partial(_step, _in_full(drift, diffusion, offset))
    return jnp.vectorize(step, signature="()->(n,n),(n,n),(n)")(dt)


def discretise(
    drift: Any, diffusion: Any, dt: Any, *, offset: Any = 0.0
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The exact `F`, `Q` and `b` of `dx = (drift x + offset) dt + dW` over a time `dt`.

    `dW` has covariance `diffusion` per unit of time. The results lead with the shape of
    `dt`, which may be 0, or inf if the drift is stable.
    """
    if diffusion is None:
        raise InputError("diffusion is needed, but is None.")
    dt = as_array(dt, "dt")
    if (known := known_value(dt)) is not None and not np.all(known >= 0):
        raise InputError("dt has a negative or missing entry.")
    arrays = unwrap((*_as_equation(drift, diffusion, offset), dt))
    steps = Precision.of(arrays).run(_steps, *arrays)
    if not is_traced(steps) and not all(np.isfinite(np.asarray(x)).all() for x in steps):
        raise InputError("dt is too long for this drift: states that do not settle overflow.")
    return steps
