"""Raising a lower bound on the log-likelihood, one factor of the approximation at a time.

Such sweeps soon commit to a local maximum. So the first few are annealed (Ueda and Nakano
1998): they see the evidence divided by a temperature, which falls to 1.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_count
from dynax.core.errors import InputError
from dynax.numerics.algebra import indices, put
from dynax.numerics.programs import Program
from dynax.numerics.roots import rounding

Sweep = Callable[[Any, Float[Array, ""]], tuple[Any, Float[Array, ""]]]
"""From the factors and a temperature: better factors, and their bound at temperature 1."""


class Summit(NamedTuple):
    """Where an ascent ends. None of it has derivatives."""

    factors: PyTree
    bound: Float[Array, ""]
    history: Float[Array, " sweeps"]
    """The bound after each sweep. The last one fills the places of those not needed."""
    converged: Bool[Array, ""]


class Bounded:
    """For a result that has a `lower_bound` where others have a `log_likelihood`."""

    lower_bound: AnyArray

    @property
    def log_likelihood(self) -> AnyArray:
        """There is none."""
        raise InputError(
            "This method finds only a lower bound on the log-likelihood: .lower_bound."
        )


class Ascent(eqx.Module):
    """A schedule of sweeps. See `Variational`."""

    annealing: int = eqx.field(static=True)
    temperature: float = eqx.field(static=True)
    max_sweeps: int = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)

    def __init__(
        self,
        *,
        annealing: int = 10,
        temperature: float = 100.0,
        max_sweeps: int = 100,
        tolerance: float = 1e-6,
    ) -> None:
        for name, value, least in (("temperature", temperature, 1), ("tolerance", tolerance, 0)):
            if not isinstance(value, numbers.Real) or not least <= float(value) < math.inf:
                raise InputError(f"{name} must be a number of at least {least}, not {value!r}.")
        self.annealing = 0 if annealing == 0 else check_count(annealing, "annealing, unless 0,")
        self.temperature, self.tolerance = float(temperature), float(tolerance)
        self.max_sweeps = check_count(max_sweeps, "max_sweeps")

    def ascend(
        self, sweep: Sweep, factors: PyTree, dtype: Any, annealed: Bool[Array, ""] | bool = True
    ) -> Summit:
        """Sweep from `factors` until the bound stops rising. `sweep` may close over anything."""
        hot = jnp.where(annealed, self.annealing, 0).astype(jnp.int32)
        held = lax.stop_gradient(Program.of(sweep, factors, jnp.ones((), dtype)))
        places = indices(self.annealing + self.max_sweeps)

        def unfinished(state: tuple[Int[Array, ""], Summit]) -> Bool[Array, ""]:
            done, summit = state
            failed = (done > 0) & ~jnp.isfinite(summit.bound)
            return (done < hot + self.max_sweeps) & ~summit.converged & ~failed

        def advance(state: tuple[Int[Array, ""], Summit]) -> tuple[Array, Summit]:
            done, before = state
            heat = jnp.maximum(hot - done, 0).astype(dtype) / max(self.annealing, 1)
            factors, bound = held(before.factors, self.temperature**heat)
            negligible = self.tolerance + rounding(bound) * jnp.abs(bound)
            converged = (done > hot) & (bound - before.bound <= negligible)
            return done + 1, Summit(factors, bound, put(before.history, done, bound), converged)

        blank = jnp.zeros(len(places), dtype)
        first = Summit(lax.stop_gradient(factors), blank[0], blank, jnp.bool_(False))
        done, summit = lax.while_loop(unfinished, advance, (jnp.int32(0), first))
        return summit._replace(history=jnp.where(places < done, summit.history, summit.bound))
