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
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn
from jaxtyping import PyTree

from dynax.numerics.algebra import LIBRARY_REDUCTION

Output = TypeVar("Output")

_INLINE_OPERATIONS = """
    abs add and broadcast_in_dim concatenate cond convert_element_type copy
    custom_jvp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq ge gt
    integer_pow iota is_finite jit le log lt max min mul ne neg not optimization_barrier
    or pad platform_index rem reshape rev rsqrt scan select_n sign slice split sqrt squeeze
    stack stop_gradient sub transpose while xla_metadata_value
""".split()  # noqa: SIM905


def _is_inline(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    shapes = [getattr(operand.aval, "shape", ()) for operand in equation.invars]
    if name == "dot_general":
        return min(map(len, shapes)) == 1
    if name.startswith("reduce_"):
        return math.prod(shapes[0]) < LIBRARY_REDUCTION
    return name in _INLINE_OPERATIONS


def _qualifies(part: Any) -> bool:
    if hasattr(part, "eqns"):
        return all(
            _is_inline(equation) and _qualifies(tuple(equation.params.values()))
            for equation in part.eqns
        )
    return all(map(_qualifies, part)) if isinstance(part, tuple) else True


def is_fusable(jitted: Any, *args: PyTree) -> bool:
    """Whether a jitted function of these arguments can be part of one kernel."""
    return _qualifies(jitted.trace(*args).jaxpr)


def call_as_kernel(
    function: Callable[..., Output], fixed: tuple[PyTree, ...], *state: PyTree
) -> Output:
    """`function(*fixed, *state)`, as one kernel if it qualifies; `state` is updated in place.

    Only the `on_cpu` side of `dispatch.by_platform` may call this.
    """

    # JAX 0.10 aborts on a marked call with an argument that XLA has optimised out of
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
