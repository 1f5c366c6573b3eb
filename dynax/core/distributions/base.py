"""What the distributions share: taking parameters as users hold them, and checking them."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import paramax
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from dynax.core.arrays import as_own_array, is_pandas
from dynax.core.distributions.domains import Axes, Domain, check_within
from dynax.core.errors import InputError
from dynax.core.time_variation import is_per_step
from dynax.numerics.semirings import finite_max, safe_log


def as_parameter(value: Any) -> Any:
    """Lists, whole numbers and pandas as floats. Wrappers and JAX arrays stay as they are."""
    if isinstance(value, list | tuple) and paramax.contains_unwrappables(value):
        raise InputError("Wrap a whole list, as in dx.free([0, 1]), and not its entries.")
    if isinstance(value, list | tuple | str | np.ndarray) or is_pandas(value):
        return as_own_array(value, "A distribution's parameter")
    return float(value) if isinstance(value, int | np.integer | np.bool_) else value


def parameter(**options: Any) -> Any:
    """The field of a distribution that holds numbers."""
    return eqx.field(converter=as_parameter, **options)


def as_floats(*values: Any) -> list[Array]:
    """The unwrapped values, as arrays of one floating-point type."""
    if any(map(is_per_step, values)):
        raise InputError("This distribution is per_step. Take one step's with model.at(step).")
    arrays = [jnp.asarray(paramax.unwrap(value)) for value in values]
    dtype = jnp.result_type(float, *arrays)
    return [array.astype(dtype) for array in arrays]


def with_rank(array: Array, rank: int) -> Array:
    """`array` with leading axes of length 1."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def aligned(**named: Any) -> list[Array]:
    """Floats of one rank. They are not broadcast, so what depends on only one is found once."""
    arrays = as_floats(*named.values())
    try:
        rank = len(np.broadcast_shapes(*(array.shape for array in arrays)))
    except ValueError:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(named, arrays, strict=True))
        raise InputError(f"These shapes do not broadcast together: {shapes}.") from None
    return [with_rank(array, rank) for array in arrays]


def once(term: Array) -> Array:
    """A term of the value alone, which XLA would otherwise work out again for every state."""
    return lax.optimization_barrier(term)


def log_weighted_sum(
    weights: Float[Array, "c ..."], logs: Float[Array, "c ..."]
) -> Float[Array, "..."]:
    """`log(sum(weights * exp(logs)))` down the first axis, with a finite gradient at zeros."""
    top = finite_max(jnp.where(weights == 0, -jnp.inf, logs), 0)
    # Only a term of no weight can pass the top.
    room = np.log(jnp.finfo(logs.dtype).max).item() / 2
    return top[0] + safe_log(jnp.sum(weights * jnp.exp(jnp.minimum(logs - top, room)), axis=0))


class Distribution(eqx.Module):
    """A distribution whose fields are its parameters."""

    domains: ClassVar[dict[str, Domain]] = {}
    """What each parameter may be."""

    def check_values(self, name: str = "", axes: Axes = ()) -> None:
        """Raise an `InputError` for a concrete parameter that is invalid.

        `name` is what the user calls the distribution, and `axes` what its parameters lead with.
        """
        for field, domain in self.domains.items():
            check_within(domain, getattr(self, field), self.named(name, field), axes)

    def named(self, name: str, field: str) -> str:
        """What to call a parameter in an error."""
        return f"{name or type(self).__name__}.{field}"


class Entrywise(Distribution):
    """Independent entries, whose parameters broadcast. Invalid parameters give NaN.

    A family supplies formulas of its parameters, in the order of its `domains`.
    """

    is_discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def _draw(self, key: PRNGKeyArray, *parameters: Array) -> Array: ...

    @abc.abstractmethod
    def _log_prob(self, value: Array, *parameters: Array) -> Array: ...

    @abc.abstractmethod
    def _tail(self, upper: bool, value: Array, *parameters: Array) -> Array: ...

    def _aligned(self, **value: Any) -> list[Array]:
        return aligned(**value, **{field: getattr(self, field) for field in self.domains})

    def _broadcast(self) -> list[Array]:
        return list(jnp.broadcast_arrays(*self._aligned()))

    def _valid(self, *parameters: Array) -> Bool[Array, "..."]:
        valid = jnp.bool_(True)
        for domain, values in zip(self.domains.values(), parameters, strict=True):
            valid &= domain.contains(values)
        return valid

    def _at(self, formula: Any, value: Any) -> Float[Array, "..."]:
        value, *parameters = self._aligned(value=value)
        result = jnp.where(jnp.isnan(value), jnp.nan, formula(value, *parameters))
        return jnp.where(self._valid(*parameters), result, jnp.nan)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "..."]:
        """One draw of each entry, as floats."""
        parameters = self._broadcast()
        valid = self._valid(*parameters)
        # A rejection sampler may never end on an invalid parameter.
        draw = self._draw(key, *(jnp.where(valid, values, 1) for values in parameters))
        return jnp.where(valid, draw.astype(parameters[0].dtype), jnp.nan)

    def log_prob(self, value: Any) -> Float[Array, "..."]:
        """The log-density or log-probability of each entry; -inf outside the support."""
        return self._at(self._log_prob, value)

    def cdf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry is at most `value`."""
        return self._at(lambda *args: self._tail(False, *args), value)

    def sf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry is above `value`, accurate however small."""
        return self._at(lambda *args: self._tail(True, *args), value)
