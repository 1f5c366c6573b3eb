"""Loops over time whose costly half does not depend on the data, and may settle.

A Kalman step is a covariance recursion, which sees only which entries are missing,
and a far cheaper mean recursion. A `Recursion` names the two halves `plan` and `apply`.
Once the plan has stopped changing, to rounding, the CPU driver reuses it until the
step itself changes. Accelerators and autodiff run a plain `lax.scan` of the same halves.
"""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from dynax.numerics.algebra import SMALL, epsilon, indices
from dynax.numerics.fusion import is_fusable
from dynax.numerics.windows import blank_rows, row_shapes

Step = Int[Array, ""]

_QUIET_STEPS = 16
"""The least number of steps for which a recursion must stand still to count as settled."""


class Carry(NamedTuple):
    """What a recursion carries: `slow` through `plan` and `fast` through `apply`."""

    slow: Any
    fast: Any


class Recursion(eqx.Module):
    """One pass over time.

    `inputs` is one step's row of the inputs. In a backward pass, `earlier` is the
    forward pass's plan or output at that step; in a forward pass it is None.
    """

    has_plan: ClassVar[bool] = True
    window_bytes: ClassVar[int] = 48 * 2**10
    """The size of a window on one array, leaving room for an operation that touches several."""

    @abc.abstractmethod
    def plan(self, slow: Any, inputs: Any, earlier: Any) -> tuple[Any, Any]:
        """The next `slow`, and the step's plan."""

    @abc.abstractmethod
    def apply(self, plan: Any, fast: Any, inputs: Any, earlier: Any) -> tuple[Any, Any]:
        """The next `fast`, and the step's output."""

    @abc.abstractmethod
    def gauge(self, slow: Any) -> tuple[Array, Array]:
        """Numbers that determine `slow`, and the scale of their rounding errors."""


class Steps(NamedTuple):
    """What differs from step to step; every leaf leads with time."""

    inputs: PyTree
    repeats: Bool[Array, " T"]
    """Whether each step's plan is the same function of `slow` as the step before's."""


class Span(NamedTuple):
    """The steps from `start` up to `stop`, whose rows of `outputs` a pass is to fill in."""

    start: Step
    stop: Step
    outputs: PyTree

    @classmethod
    def or_whole(cls, span: Span | None, output: PyTree, steps: Steps) -> tuple[Span, Steps]:
        """`span` or else all the steps, and steps whose plans are not reused past its end."""
        length = len(steps.repeats)
        if span is None:
            return cls(jnp.int32(0), jnp.int32(length), blank_rows(output, length)), steps
        return span, steps._replace(repeats=steps.repeats & (indices(length) != span.stop))


@jax.jit
def plan_step(recursion: Recursion, slow: Any, inputs: Any, earlier: Any) -> tuple[Any, Any]:
    """`recursion.plan`, traced once however many loops use it."""
    return recursion.plan(slow, inputs, earlier)


@jax.jit
def apply_step(
    recursion: Recursion, plan: Any, fast: Any, inputs: Any, earlier: Any
) -> tuple[Any, Any]:
    """`recursion.apply`, traced once however many loops use it."""
    return recursion.apply(plan, fast, inputs, earlier)


def full_step(
    recursion: Recursion, carry: Carry, inputs: Any, earlier: tuple[Any, Any] = (None, None)
) -> tuple[Carry, tuple[Any, Any]]:
    """Both halves of a step: the next carry, and the step's plan and output."""
    slow, plan = plan_step(recursion, carry.slow, inputs, earlier[0])
    fast, output = apply_step(recursion, plan, carry.fast, inputs, earlier[1])
    return Carry(slow, fast), (plan, output)


def step_shapes(
    recursion: Recursion, carry: Carry, steps: Steps, earlier: tuple[Any, Any] = (None, None)
) -> tuple[PyTree, PyTree, bool]:
    """The shapes of one step's plan and output, and whether the plan can be fused."""
    inputs = row_shapes(steps.inputs)
    planning = recursion, carry.slow, inputs, earlier[0]
    plan = plan_step.eval_shape(*planning)[1]
    output = apply_step.eval_shape(recursion, plan, carry.fast, inputs, earlier[1])[1]
    return plan, output, is_fusable(plan_step, *planning)


class Watch(NamedTuple):
    """Tracks for how long a recursion has stood still."""

    anchor: Array
    moving_steps: Step
    quiet_steps: Step

    @classmethod
    def start(cls, recursion: Recursion, slow: Any) -> Watch:
        """A watch that has seen nothing."""
        return cls(recursion.gauge(slow)[0], jnp.int32(0), jnp.int32(0))

    def after(
        self, recursion: Recursion, slow: Any, same_step: Bool[Array, ""]
    ) -> tuple[Watch, Bool[Array, ""]]:
        """The watch after one more plan, and whether that plan may be reused."""
        values = recursion.gauge(slow)[0]
        tolerance = (16 + 2 * values.shape[1]) * epsilon(values)

        def is_still() -> Bool[Array, ""]:
            return jnp.all(lax.abs(values - self.anchor) <= tolerance * recursion.gauge(slow)[1])

        if values.size > SMALL**2 // 2:
            quiet = lax.cond(same_step, is_still, lambda: same_step)
        else:
            quiet = same_step & is_still()
        quiet_steps = jnp.where(quiet, self.quiet_steps + 1, 0)
        # A slow recursion must be quiet for longer: a variance that falls as 1/t
        # changes by less than rounding per step long before it stops changing.
        settled = quiet_steps >= lax.max(np.int32(_QUIET_STEPS), self.moving_steps // 8)
        moving_steps = jnp.where(settled, 0, self.moving_steps + 1)
        return Watch(jnp.where(quiet, self.anchor, values), moving_steps, quiet_steps), settled


class Position(NamedTuple):
    """A pass about to take step `t`."""

    t: Step
    carry: Carry
    watch: Watch

    @classmethod
    def start(cls, recursion: Recursion, carry: Carry, t: Step) -> Position:
        """A pass that has taken no step."""
        return cls(t, carry, Watch.start(recursion, carry.slow))
