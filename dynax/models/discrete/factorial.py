"""The factorial hidden Markov model (Ghahramani and Jordan 1997)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.arrays import is_traced
from dynax.core.categorical import Categorical
from dynax.core.checks import check_finite
from dynax.core.distributions import MultivariateNormal
from dynax.core.errors import InputError, naming
from dynax.core.moves import Moves
from dynax.core.parameters.backend import matmul
from dynax.core.probabilities import nan_unless_probs, stationary_probs
from dynax.core.time_variation import is_per_step
from dynax.core.whitening import Whitener, with_whitener
from dynax.models.discrete.base import DiscreteModel, Past, check_size
from dynax.models.discrete.chain import as_initial_probs, check_chain
from dynax.models.quantities import Size, as_quantity, covariance_shape
from dynax.models.starts import Start
from dynax.numerics.algebra import indices
from dynax.numerics.semirings import Semiring


class Abreast(Moves):
    """Independent chains, each moved along its own axis. The first is the leading digit."""

    matrices: Float[Array, "M K K"]

    def push(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """`x` times the Kronecker product of the matrices."""
        for chain, matrix in enumerate(self.matrices):
            x = ring.dot(x.reshape(len(matrix) ** chain, len(matrix), -1), matrix, 1)
        return x.ravel()

    def pull(self, ring: Semiring, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """The Kronecker product of the matrices times `x`."""
        return Abreast(self.matrices.mT).push(ring, x)


def combined(operation: Any, parts: Float[Array, "M K *rest"]) -> Float[Array, "*rest S"]:
    """For every joint state, the sum or product of each chain's entry."""
    *others, whole = jnp.moveaxis(parts, 1, -1)
    for part in reversed(others):
        whole = operation(part[..., :, None], whole[..., None, :]).reshape(*part.shape[:-1], -1)
    return whole


def _digits(state: Int[Array, ""], chains: int, states: int) -> Int[Array, " M"]:
    return state // (states ** np.arange(chains, dtype=np.int32)[::-1]) % states


def indicators(chains: int, states: int, dtype: Any) -> Float[Array, "S MK"]:
    """For each joint state, 1 at the state of each chain."""
    digits = jax.vmap(lambda state: _digits(state, chains, states))(indices(states**chains))
    return jax.nn.one_hot(digits, states, dtype=dtype).reshape(len(digits), chains * states)


def joint_size(chains: int, states: int) -> int:
    """The number of joint states, unless it is past the limit."""
    check_size(
        states**chains,
        f"{chains} chains of {states} states",
        "Use method=dx.Variational() (in fit, inference=), which takes one chain at a time.",
    )
    return states**chains


def _as_constant(value: Any, name: str) -> Any:
    if value is None or is_per_step(value) or callable(value):
        raise InputError(
            f"{name} must be an array, which may be wrapped: a FactorialHMM does not vary with "
            "time or inputs. Take known effects from y first, or use dx.HMM on the joint states."
        )
    return as_quantity(value, name)


class FactorialHMM(DiscreteModel):
    """M independent chains of K states, whose effects add up.

        x[0, c] ~ initial_probs[c]                    (M, K), or stationary()
        x[t, c] ~ transition_matrix[c, x[t-1, c]]     (M, K, K)
        y[t] ~ N(sum over c of means[c, x[t, c]], cov)

    `means` is (M, K, m), or (M, K) for one sensor. `cov` is a matrix, a diagonal or a multiple
    of the identity. Results are by chain: `probs` is (T, M, K), and a path is (T, M).
    """

    initial_probs: Any
    transition_matrix: Any
    means: Any
    cov: Any

    draws_regimes: ClassVar[bool] = True  # There may be too many joint states to list.

    def __init__(self, *, initial_probs: Any, transition_matrix: Any, means: Any, cov: Any) -> None:
        self.initial_probs = as_initial_probs(initial_probs)
        self.transition_matrix = _as_constant(transition_matrix, "transition_matrix")
        self.means, self.cov = _as_constant(means, "means"), _as_constant(cov, "cov")

    def __check_init__(self) -> None:
        shape = self.means.shape
        if len(shape) not in (2, 3) or not all(shape):
            raise InputError(f"means has shape {shape}, but must be (chains, states, sensors).")
        needed = {"transition_matrix": (*shape[:2], shape[1]), "initial_probs": shape[:2]}
        for name, wanted in needed.items():
            if (own := getattr(getattr(self, name), "shape", wanted)) != wanted:
                raise InputError(
                    f"{name} has shape {own}, but must have shape {wanted}, as means has "
                    f"{shape[0]} chains of {shape[1]} states."
                )
        covariance_shape("cov", self.cov.shape, Size(self.sensors, f"means has shape {shape}"))
        self.check_values()

    @property
    def sensors(self) -> int:
        """m."""
        return (*self.means.shape, 1)[2]

    @property
    def size(self) -> int:
        """The number of joint states, which is refused if exact inference cannot hold them."""
        return joint_size(*self.means.shape[:2])

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse invalid probabilities, means that are not finite, and a singular covariance."""
        if is_traced(self):
            return
        plain: Any = paramax.unwrap(self)
        for chain, matrix in enumerate(np.asarray(plain.transition_matrix)):
            first = plain.initial_probs
            with naming(f"Chain {chain}"):
                check_chain(first if isinstance(first, Start) else first[chain], matrix, None, 0)
        check_finite(np.asarray(plain.means), "means")
        MultivariateNormal(0.0, plain.cov).check_values("FactorialHMM")

    def firsts(self) -> Float[Array, "M K"]:
        """The distribution of each chain's first state; NaN if it is none."""
        if isinstance(self.initial_probs, Start):
            return jax.vmap(stationary_probs)(self.matrices())
        return nan_unless_probs(jnp.asarray(self.initial_probs))

    def matrices(self) -> Float[Array, "M K K"]:
        """The transition matrices; NaN if they are none."""
        return nan_unless_probs(jnp.asarray(self.transition_matrix))

    def effects(self) -> tuple[Float[Array, " m"], Float[Array, "M K m"]]:
        """A level, and the means about it, which keep their digits for data far from zero."""
        means = jnp.asarray(self.means).reshape(*self.means.shape[:2], -1)
        centres = means.mean(axis=1, keepdims=True)
        return centres.sum(axis=(0, 1)), means - centres

    def noise(self) -> Float[Array, "m m"] | Float[Array, " m"]:
        """The covariance, or its diagonal if that is all there is."""
        cov = jnp.asarray(self.cov)
        return cov if cov.ndim else jnp.full(self.sensors, cov)

    def about_level(self, y: Float[Array, " m"]) -> Float[Array, " m"]:
        """One step's `y` less the level, and 0 where it is missing."""
        if len(y) != self.sensors:
            raise InputError(f"y has {len(y)} entries per step, but means has {self.sensors}.")
        return jnp.where(jnp.isnan(y), 0, y - self.effects()[0])

    def first_probs(self, u: PyTree | None) -> Float[Array, " S"]:
        """The distribution of the first joint state."""
        size = self.size
        return combined(jnp.multiply, self.firsts()).reshape(size)

    def moves(self, u: PyTree | None) -> Abreast:
        """Every chain's transition."""
        return Abreast(self.matrices())

    def emitted(self, state: Int[Array, ""], u: PyTree | None, past: Past | None) -> Any:
        """The distribution in one joint state."""
        return self.emission(self.regime(state))

    def log_emissions(
        self, y: Float[Array, " m"], u: PyTree | None, past: Past | None
    ) -> Float[Array, " S"]:
        """The log-density of `y` in each joint state."""

        def densities(noise: Whitener) -> Array:
            means = combined(jnp.add, noise.whiten(self.effects()[1]))
            misses = noise.whiten(centred)[:, None] - means
            return noise.log_peak - jnp.sum(misses * misses, axis=0) / 2

        centred = self.about_level(y)
        return with_whitener(densities, self.noise(), ~jnp.isnan(y))

    def regime_probs(self, probs: Float[Array, " S"]) -> Float[Array, "M K"]:
        """Each chain's marginal."""
        chains, states = self.means.shape[:2]
        return matmul(probs, indicators(chains, states, probs.dtype)).reshape(chains, states)

    def regime(self, state: Int[Array, ""]) -> Int[Array, " M"]:
        """Each chain's state: the digits of the joint one."""
        return _digits(state, *self.means.shape[:2])

    def initial(self) -> Categorical:
        """The distribution of each chain's first state."""
        return Categorical(paramax.unwrap(self).firsts())

    def transition(self, x: Int[Array, " M"], u: PyTree | None = None) -> Categorical:
        """The distribution of each chain's state, given their last."""
        return Categorical(_chosen(paramax.unwrap(self).matrices(), x))

    def emission(self, x: Int[Array, " M"], u: PyTree | None = None) -> MultivariateNormal:
        """The distribution of the observation, given each chain's state."""
        plain = paramax.unwrap(self)
        level, effects = plain.effects()
        return MultivariateNormal(level + _chosen(effects, x).sum(axis=0), plain.noise())


def _chosen(table: Float[Array, "M K n"], x: Int[Array, " M"]) -> Float[Array, "M n"]:
    return jnp.sum(table * jax.nn.one_hot(x, table.shape[1], dtype=table.dtype)[..., None], axis=1)
