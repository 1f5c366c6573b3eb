"""Running a loop as one native kernel on the CPU.

XLA's CPU runtime dispatches every operation of a loop body separately, which costs
more than the arithmetic of a small filter step. A call that carries the attribute
`xla_cpu_small_call` is compiled whole instead. The attribute is undocumented and is a
compile error on a body that needs a library, so it is set here only: on the CPU, on
bodies whose every operation is known to qualify, and out of reach of `vmap` and
autodiff, which would change those operations.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn
from jaxtyping import PyTree

from dynax.numerics.algebra import LIBRARY_REDUCTION
from dynax.numerics.programs import operations

ELEMENTWISE = """
    abs acos add add_any and asin asinh atan atan2 atanh cbrt ceil convert_element_type cos cosh div
    eq erf exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p log2 logistic lt max min
    mul ne neg not one_minus_square or pow rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
""".split()  # noqa: SIM905

_STRUCTURAL = """
    bitcast_convert_type broadcast_in_dim clamp concatenate cond copy custom_jvp_call
    custom_vmap_call dynamic_slice dynamic_update_slice iota jit optimization_barrier pad
    platform_index polynomial reshape rev scan slice split squeeze stack tile transpose unstack
    while xla_metadata_value
""".split()  # noqa: SIM905


def _is_inline(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    shapes = [getattr(operand.aval, "shape", ()) for operand in equation.invars]
    if name == "dot_general":
        return min(map(len, shapes)) == 1
    if name.startswith("reduce_"):
        return math.prod(shapes[0]) < LIBRARY_REDUCTION
    return name in ELEMENTWISE or name in _STRUCTURAL


def qualifies(programs: Any) -> bool:
    """Whether a traced program, or a tuple of them, can be part of one kernel."""
    return all(map(_is_inline, operations(programs)))


def is_fusable(jitted: Any, *args: PyTree) -> bool:
    """Whether a jitted function of these arguments can be part of one kernel."""
    return qualifies(jitted.trace(*args).jaxpr)


def call_as_kernel[Output](
    function: Callable[..., Output], fixed: tuple[PyTree, ...], *state: PyTree
) -> Output:
    """`function(*fixed, *state)`, as one kernel if it qualifies; `state` is updated in place.

    Only the `on_cpu` side of `dispatch.by_platform` may call this.
    """

    # XLA may abort on a marked call with an argument that it has optimised out of
    # use. Barriers on both sides keep constants from being folded in, and keep in use
    # the arguments that are returned.
    @jax.jit
    def kernel(fixed: tuple[PyTree, ...], *state: PyTree) -> tuple[Output, PyTree]:
        return function(*fixed, *state), fixed

    if not is_fusable(kernel, fixed, *state):
        return kernel(fixed, *state)[0]
    output = kernel(*lax.optimization_barrier((fixed, *state)))
    marked = jax.tree.map(
        lambda leaf: set_xla_metadata(leaf, xla_cpu_small_call="true", inlineable="false"),
        output,
    )
    return lax.optimization_barrier(marked)[0]
