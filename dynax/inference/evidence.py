"""Adding up a log-likelihood step by step, and finding where it fails."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal
from jaxtyping import Array, Float, Int, PyTree

from dynax.numerics.algebra import indices, take
from dynax.numerics.summation import RunningSum

REFUSED = -1
"""The `sound_steps` of a parallel-in-time pass that cannot vouch for its answer."""

IMPOSSIBLE = -3
"""The `sound_steps` of a log-likelihood that is exactly -inf, where that is the answer."""

TRUNCATED = -4
"""The `sound_steps` of a pass on expanded states that stop too short to vouch for its answer."""

UNSETTLED = -2
"""The `sound_steps` of an iterated smoother that has not converged."""

NOISELESS = -6
"""The `sound_steps` of a pass over a switching model that lacks a noise which it needs."""


class Evidence(NamedTuple):
    """A log-likelihood, and the number of steps before the first that was not finite."""

    log_likelihood: Float[Array, ""]
    sound_steps: Int[Array, ""] | int

    @classmethod
    def of_terms(cls, terms: Float[Array, " T"], end: Int[Array, ""]) -> Evidence:
        """The sum of the steps' log-densities, or the first that is not finite."""
        sound_steps = jnp.min(jnp.where(lax.is_finite(terms), end, indices(len(terms))))
        return cls(jnp.where(sound_steps < end, take(terms, sound_steps), terms.sum()), sound_steps)

    def tangent(self, score: PyTree, slopes: PyTree) -> Evidence:
        """What a `custom_jvp` rule returns: the `score` times the `slopes` of the same leaves."""
        terms = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a * b), score, slopes))
        still = zero_from_primal(self.sound_steps, symbolic_zeros=True)
        return Evidence(sum(terms, jnp.zeros_like(self.log_likelihood)), still)


class Tally(NamedTuple):
    """A running log-likelihood that holds on to its first term that is not finite.

    Impossible data thus gives -inf, whatever the filter makes of the steps after it.
    """

    running: RunningSum
    failure: Float[Array, ""]
    sound_steps: Int[Array, ""]

    @classmethod
    def start(cls, dtype: Any) -> Tally:
        """The tally of no steps."""
        zero = jnp.zeros((), dtype)
        return cls(RunningSum.zeros_like(zero), zero, jnp.int32(0))

    def add(self, term: Float[Array, ""]) -> Tally:
        """The tally after one more step."""
        failure = lax.select(lax.is_finite(self.failure), term, self.failure)
        return Tally(self.running.add(term), failure, self.sound_steps + lax.is_finite(failure))

    @property
    def evidence(self) -> Evidence:
        """The log-likelihood so far."""
        value = lax.select(lax.is_finite(self.failure), self.running.value, self.failure)
        return Evidence(value, self.sound_steps)
