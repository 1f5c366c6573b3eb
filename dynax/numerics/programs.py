"""Users' functions as data: traced once, with whatever they close over laid open.

Custom derivative and batching rules take no closures, and a user's function may close
over anything. Tracing also lets a function be rewritten into what the fast loops accept.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from dynax.numerics.algebra import LIBRARY_REDUCTION

CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""Operations whose value is that of another program, and the parameter that holds it."""


def evaluate(
    program: Any, arguments: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], list[Any]]
) -> list[Any]:
    """The values of a traced program, with `apply` for each operation and calls inlined."""
    jaxpr = program.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [known[a] if isinstance(a, Var) else jnp.asarray(a.val, a.aval.dtype) for a in atoms]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, read(equation.invars)
        if name in CALLS:
            outputs = evaluate(equation.params[CALLS[name]], operands, apply)
        else:
            outputs = apply(equation, operands)
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The outputs of one operation."""
    outputs = equation.primitive.bind(*operands, **equation.params)
    return outputs if equation.primitive.multiple_results else [outputs]


def operations(part: Any) -> Iterator[JaxprEqn]:
    """Every operation of a traced program, and of the programs inside it that the CPU runs."""
    for equation in getattr(part, "eqns", ()):
        yield equation
        params = equation.params
        if ("cpu",) in (platforms := params.get("branches_platforms") or ()):
            params = {"cpu": params["branches"][platforms.index(("cpu",))]}
        yield from operations(tuple(params.values()))
    for inner in part if isinstance(part, tuple) else ():
        yield from operations(inner)


def _for_a_loop(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    """`bind`, with a small matrix product as elementwise code."""
    if equation.primitive.name in ("sin", "cos"):
        # XLA takes these to be cheap, and would work them out again for every use.
        return lax.optimization_barrier(bind(equation, operands))
    if equation.primitive.name != "dot_general":
        return bind(equation, operands)
    (contracted, batch), output = equation.params["dimension_numbers"], equation.outvars[0].aval
    kept: tuple[int, ...] = getattr(output, "shape", ())
    shape = (*kept, *(operands[0].shape[axis] for axis in contracted[0]))
    if math.prod(shape) >= LIBRARY_REDUCTION:
        return bind(equation, operands)
    factors, start = [], len(batch[0])
    for x, summed, shared in zip(operands, contracted, batch, strict=True):
        own = [axis for axis in range(x.ndim) if axis not in (*summed, *shared)]
        places = (*range(len(shared)), *range(start, start + len(own)))
        x = lax.transpose(x.astype(getattr(output, "dtype", x.dtype)), (*shared, *own, *summed))
        factors.append(lax.broadcast_in_dim(x, shape, (*places, *range(len(kept), len(shape)))))
        start += len(own)
    return [lax.reduce_sum(lax.mul(*factors), range(len(kept), len(shape)))]


def _without_dead_code(jaxpr: Any) -> Any:
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


class Program(eqx.Module):
    """A traced function. The arrays that it closes over are its leaves."""

    constants: list[Array]
    jaxpr: Any = eqx.field(static=True)
    """It takes the constants, and then the leaves of the arguments."""
    outputs: Any = eqx.field(static=True)

    @classmethod
    def of(cls, function: Callable[..., PyTree], *args: PyTree) -> Program:
        """`function`, for arguments shaped like `args`."""
        with jax.default_matmul_precision("highest"):
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr: Any = traced.jaxpr
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        return cls(list(map(jnp.asarray, traced.consts)), jaxpr, jax.tree.structure(shapes))

    def __call__(self, *args: PyTree) -> Any:
        """The function's value."""
        leaves = jax.core.eval_jaxpr(self.jaxpr, [], *self.constants, *jax.tree.leaves(args))
        return self.outputs.unflatten(leaves)

    def varying_outputs(self) -> PyTree:
        """For each output, whether it may depend on the arguments."""
        count = len(self.jaxpr.outvars)
        read = (dce_jaxpr(self.jaxpr, [i == j for j in range(count)])[1] for i in range(count))
        return self.outputs.unflatten([any(used[len(self.constants) :]) for used in read])

    def hoisted(self) -> Program:
        """The program with all that does not depend on its arguments computed now."""
        jaxpr, count = self.jaxpr, len(self.constants)
        varying, given = set(jaxpr.invars[count:]), set(jaxpr.invars[:count])
        once, always = [], []
        for equation in jaxpr.eqns:
            operands = {atom for atom in equation.invars if isinstance(atom, Var)}
            if equation.effects or operands & varying:
                varying.update(equation.outvars)
                always.append(equation)
            elif operands & given:
                given.update(equation.outvars)
                once.append(equation)
            else:  # Literals stay where the compiler can fold them.
                once.append(equation)
                always.append(equation)
        read = [*(atom for equation in always for atom in equation.invars), *jaxpr.outvars]
        shared = list(dict.fromkeys(a for a in read if isinstance(a, Var) and a in given))
        before = jaxpr.replace(invars=jaxpr.invars[:count], outvars=shared, eqns=once)
        after = jaxpr.replace(invars=[*shared, *jaxpr.invars[count:]], eqns=always)
        constants = jax.core.eval_jaxpr(before, [], *self.constants)
        return Program(constants, _without_dead_code(after), self.outputs)


def streamlined(function: Callable[..., PyTree], *args: PyTree) -> Program:
    """`function` as a loop wants it: the same values, without its custom derivative rules."""

    def rewritten(*args: PyTree) -> PyTree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        leaves = evaluate(traced, jax.tree.leaves(args), _for_a_loop)
        return jax.tree.structure(shapes).unflatten(leaves)

    program = Program.of(rewritten, *args)
    live = Program(program.constants, _without_dead_code(program.jaxpr), program.outputs)
    return live.hoisted()
