"""The stationary covariance of a linear recursion, by doubling (Smith 1968)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.numerics.algebra import dot, sandwich


def _sum_of_powers(F: Float[Array, "n n"], Q: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`Q + F Q F' + F F Q F' F' + ...`, or NaN if the powers of `F` do not die out."""
    floats = jnp.finfo(F.dtype)

    def has_died(power: Array) -> Array:
        # Each round squares the power, so waiting for underflow costs few rounds, and
        # needs no tolerance that would depend on the states' units.
        return jnp.all(lax.abs(power) < floats.tiny)

    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, power, total = state
        return rounds + 1, dot(power, power), total + sandwich(power, total)

    # With more rounds, rounding alone would make a unit root look stable.
    most = floats.nmant + 4
    _, power, total = lax.while_loop(
        lambda state: (state[0] < most) & ~has_died(state[1]), double, (jnp.int32(0), F, Q)
    )
    return jnp.where(has_died(power), total, jnp.nan)


def stationary_covariance(F: Float[Array, "n n"], Q: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The solution of `P = F P F' + Q`; NaN unless `F` is stable."""
    P = lax.custom_linear_solve(
        lambda P: P - sandwich(F, P),
        Q,
        solve=lambda _, rhs: _sum_of_powers(F, rhs),
        transpose_solve=lambda _, rhs: _sum_of_powers(F.T, rhs),
    )
    return (P + P.T) / 2
