"""Each regime's log-densities, as sums of squares that are linear in the states."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.data import Data
from dynax.core.system import Affine
from dynax.inference.gaussian.covariance_form import symmetric
from dynax.inference.switching.whole_series import Equations
from dynax.numerics.algebra import dot, indices, total
from dynax.numerics.members import over_members
from dynax.numerics.roots import checked_covariance, decorrelate, triangular_root


class Variables(NamedTuple):
    """Gaussian variables at each step, `mean + standard normals @ loads`."""

    mean: Float[Array, "*T v"]
    loads: Float[Array, "*T sources v"]


class Misfits(NamedTuple):
    """Log-densities `constant - |rows @ (variables, 1)|^2 / 2`, for each step and regime."""

    rows: Float[Array, "*T K r v+1"]
    constant: Float[Array, "*T K"]
    whitening: Float[Array, "*T K r r"] | Float[Array, "*T K r"] | None
    """The map, or its diagonal, from the equation's noise to `rows @ (variables, 1)`."""

    def residuals(self, given: Variables) -> Variables:
        """The whitened noise of each regime, for one step."""
        slopes, offsets = self.rows[..., :-1], self.rows[..., -1]
        return jax.vmap(lambda A, c: Variables(dot(A, given.mean) + c, dot(given.loads, A.T)))(
            slopes, offsets
        )

    def expected(self, given: Variables) -> Float[Array, "T K"]:
        """The mean of each log-density."""
        return _all_expected(None, (self._replace(whitening=None), given))

    def compressed(self) -> Misfits:
        """The same log-densities, in no more rows than columns. They have no derivatives."""
        steps, regimes, rows, columns = self.rows.shape
        if rows <= columns:
            return self
        roots = _all_roots(None, self.rows.reshape(-1, rows, columns))
        return Misfits(roots.reshape(steps, regimes, columns, columns), self.constant, None)


def _expected(_: None, given: tuple[Misfits, Variables]) -> Float[Array, " K"]:
    mean, loads = given[0].residuals(given[1])
    return given[0].constant - total((mean * mean + jnp.sum(loads * loads, axis=1)).T) / 2


def _whitened(slack: Array, given: tuple[Array, Array, Array]) -> Misfits:
    """For the noise `rows @ (variables, 1)`. The constant is inf if its covariance is singular."""
    rows, cov, present = given
    valid = ~jnp.any(jnp.isnan(checked_covariance(lax.stop_gradient(cov), slack)))  # pyright: ignore
    unmix, variances = (None, cov) if cov.ndim == 1 else decorrelate(symmetric(cov), present)
    singular, usable = jnp.any(present & (variances == 0)), present & (variances != 0)
    variances = jnp.where(usable, variances, 1)
    scales = jnp.where(usable, lax.rsqrt(variances), 0)
    constant = -total(jnp.where(usable, jnp.log(2 * math.pi * variances), 0)) / 2
    constant = jnp.where(valid, jnp.where(singular, jnp.inf, constant), jnp.nan)
    if unmix is None:
        return Misfits(scales[:, None] * rows, constant, scales)
    return Misfits(scales[:, None] * dot(unmix, rows), constant, scales[:, None] * unmix)


_all_expected, _all_whitened = over_members(_expected), over_members(_whitened)
_all_roots = over_members(lambda _, rows: triangular_root(rows))


def _misfits(rows: Array, noise: Array, present: Bool[Array, "T r"], slack: float) -> Misfits:
    given = rows, noise, jnp.broadcast_to(present[:, None], rows.shape[:3])
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), given)
    found = _all_whitened(jnp.asarray(slack, rows.dtype), flat)
    return jax.tree.map(lambda x: x.reshape(*rows.shape[:2], *x.shape[1:]), found)


def _agree(equation: Affine) -> Bool[Array, " T"]:
    same = [jnp.all((x == x[:, :1]).reshape(len(x), -1), axis=1) for x in equation]
    return same[0] & same[1] & same[2]


class Terms(NamedTuple):
    """The log-density of a series and its states, given each step's regime."""

    moves: Misfits
    """Of each state and the one before it."""
    readings: Misfits
    """Of each state."""
    direct: Bool[Array, " T"]
    """The transitions that are left out of `moves`, and stand as they are: those in padding,
    and singular ones on which all regimes agree."""
    transitions: Affine

    @classmethod
    def of(cls, equations: Equations, data: Data, slack: float) -> Terms:
        """The terms of a series."""
        (F, Q, b), (H, R, d) = equations
        present, real = ~jnp.isnan(data.y), indices(len(data.y)) < data.end
        identity = jnp.broadcast_to(jnp.eye(F.shape[-1], dtype=F.dtype), F.shape)
        rows = jnp.concatenate([identity, -F, -b[..., None]], axis=-1)
        moves = _misfits(rows, Q, jnp.ones_like(b[:, 0], bool), slack)
        direct = ~real | ((moves.constant[:, 0] == jnp.inf) & _agree(equations.transitions))
        moves = moves._replace(
            rows=jnp.where(direct[:, None, None, None], 0, moves.rows),
            constant=jnp.where(direct[:, None], 0, moves.constant),
        )
        offsets = jnp.where(present, data.y, 0)[:, None] - d
        readings = _misfits(jnp.concatenate([-H, offsets[..., None]], axis=-1), R, present, slack)
        return cls(moves, readings, direct, equations.transitions)

    @property
    def noiseless(self) -> Bool[Array, ""]:
        """Whether some regime has no density, so that no product of chains has a finite bound."""
        return jnp.any(jnp.maximum(self.moves.constant, self.readings.constant) == jnp.inf)

    def expected(self, pairs: Variables) -> Float[Array, "T K"]:
        """The mean log-density at each step in each regime, given each state and the one before."""
        return self.moves.expected(pairs) + self.readings.expected(own_states(pairs))


def own_states(pairs: Variables) -> Variables:
    """Each step's state, from it and the one before."""
    return jax.tree.map(lambda x: x[..., : x.shape[-1] // 2], pairs)
