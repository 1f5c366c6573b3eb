"""What all parameter wrappers share: fixed entries, priors and the natural value."""

import abc
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, Int
from wadler_lindig import TextDoc

from dynax.core.arrays import AnyArray, as_array, is_traced
from dynax.core.checks import check_finite
from dynax.core.errors import InputError
from dynax.core.parameters.backend import constant, namespace
from dynax.core.precision import Precision


class Kind(enum.IntEnum):
    """What a raw number is, which tells an optimiser how to move it."""

    UNUSED = 0
    LINEAR = 1
    """In the user's units, whatever they are."""
    ANGLE = 2
    LOG = 3
    LOGIT = 4


class Mask(NamedTuple):
    """A boolean array that can be hashed, and so be static under `jit`."""

    shape: tuple[int, ...]
    entries: bytes

    @classmethod
    def of(cls, array: Bool[np.ndarray, "..."]) -> Mask:
        """The mask with the entries of `array`."""
        return cls(array.shape, array.tobytes())

    @property
    def array(self) -> Bool[np.ndarray, "..."]:
        """The entries."""
        return np.frombuffer(self.entries, bool).reshape(self.shape)


class _OpaquePrior(eqx.Module):
    """A prior that is no pytree, kept static so that its model passes through `jit`."""

    prior: Any = eqx.field(static=True)

    def log_prob(self, value: Any) -> Any:
        return self.prior.log_prob(value)


def as_prior(prior: Any) -> Any:
    """`prior` as a pytree of numbers."""
    if prior is None:
        return None
    if not callable(getattr(prior, "log_prob", None)):
        raise InputError(f"prior needs a log_prob method, which a {type(prior).__name__} lacks.")
    if paramax.contains_unwrappables(prior):
        raise InputError("A prior is not learned, so it cannot hold wrapped parameters.")
    if not all(eqx.is_array_like(leaf) for leaf in jax.tree.leaves(prior)):
        return _OpaquePrior(prior)
    return jax.tree.map(lambda leaf: float(leaf) if type(leaf) is int else leaf, prior)


class Parameter(paramax.AbstractUnwrappable):
    """A leaf of a model that `fit` learns."""

    prior: Any

    @property
    def value(self) -> Any:
        """The value on its natural scale."""
        with np.errstate(all="ignore"):
            return paramax.unwrap(self)

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""

    def log_prior(self) -> Float[Array, ""]:
        """The log-density of the prior, which must be there, at the value."""
        return jnp.sum(self.prior.log_prob(self.value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype)

    def __float__(self) -> float:
        return float(self.value)


class ArrayParameter(Parameter):
    """A parameter that is one array, computed from `raw` numbers of the same shape.

    Every formula broadcasts over leading axes, so a stack of parameters has a value too.
    """

    raw: AnyArray
    held: AnyArray | None
    """The values of the fixed entries, if there are any."""
    fixed: Mask = eqx.field(static=True)
    maker: str = eqx.field(static=True)
    """The name of the public function that made the parameter."""

    @abc.abstractmethod
    def constrained(self) -> AnyArray:
        """The value, in all but its fixed entries."""

    @abc.abstractmethod
    def kinds(self) -> Int[np.ndarray, "..."]:
        """The `Kind` of each raw number."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return np.shape(self.raw)

    @property
    def value(self) -> Any:
        """The value on its natural scale."""
        with np.errstate(all="ignore"):
            return type(self).unwrap(self)

    def unwrap(self) -> AnyArray:
        """The value on its natural scale."""
        # Equinox takes longer to bind a method than most of these take to run.
        value = type(self).constrained(self)
        if self.held is not None:
            value = namespace(value, self.held).where(self.fixed.array, constant(self.held), value)
        return value[()] if isinstance(value, np.ndarray) else value

    def log_prior(self) -> Float[Array, ""]:
        """The log-density of the prior at the value; an entrywise one skips fixed entries."""
        density = self.prior.log_prob(self.value)
        if jnp.shape(density) == self.shape:
            density = jnp.where(self.fixed.array, 0, density)
        return jnp.sum(density)

    def signed_by(self, labels: Int[np.ndarray, " *shape"]) -> Int[np.ndarray, "2 *shape"]:
        """The labels of the two variances that each raw number correlates, or -1."""
        return np.full((2, *labels.shape), -1)

    def kinds_where_free(self, kind: Any) -> Int[np.ndarray, "..."]:
        """`kind` for each entry that is not fixed."""
        return np.where(self.fixed.array, Kind.UNUSED, kind)

    def __repr__(self) -> str:
        if not eqx.is_array_like(self.raw) or is_traced(self):
            return f"{self.maker}({self.raw!r} unconstrained)"
        value = np.array2string(np.asarray(self), separator=", ", prefix=f"{self.maker}(")
        fixed = "" if self.held is None else f", {self.fixed.array.sum()} fixed"
        return f"{self.maker}({value}{fixed}{'' if self.prior is None else ', with a prior'})"

    def __pdoc__(self, **options: Any) -> TextDoc:
        # Equinox prints a model's fields through this hook.
        return TextDoc(" ".join(repr(self).split()))


class Request(NamedTuple):
    """The checked arguments of a wrapper. `value` is NumPy's unless it is being traced."""

    maker: str
    value: AnyArray
    fixed: Bool[np.ndarray, "..."]
    prior: Any
    on_device: bool

    @classmethod
    def of(cls, maker: str, value: Any, fixed: Any, prior: Any) -> Request:
        """Check the arguments that every wrapper takes."""
        if isinstance(value, Parameter):
            raise InputError(f"The value of {maker}() is already wrapped. Pass its .value.")
        value = as_array(value, f"The value of {maker}()")
        mask = np.asarray(False if fixed is None else fixed)
        if mask.dtype != bool or mask.shape not in ((), value.shape):
            raise InputError(
                f"fixed has shape {mask.shape} and type {mask.dtype}, but must be booleans in "
                f"the shape of the value of {maker}(), {value.shape}."
            )
        on_device = isinstance(value, jax.Array)
        if not is_traced(value):
            value = np.array(value)
            check_finite(value, f"The value of {maker}()")
        return cls(maker, value, np.broadcast_to(mask, value.shape), as_prior(prior), on_device)

    def require(self, valid: AnyArray, complaint: str) -> Request:
        """Refuse a value that is not `valid` throughout; under a trace, make it NaN."""
        if is_traced(valid):
            return self._replace(value=jnp.where(valid.all(), self.value, jnp.nan))
        if not np.all(valid):
            shown = np.array2string(np.asarray(self.value), separator=", ", threshold=16)
            raise InputError(f"The value of {self.maker}() {complaint}. It is {shown}.")
        return self

    def build[Tree](self, cls: Callable[..., Tree], raw: AnyArray, **fields: Any) -> Tree:
        """The parameter of class `cls`, in the kind of array that the value came in."""
        xp = namespace(raw, self.value)
        parameter = cls(
            prior=self.prior,
            raw=xp.asarray(raw, self.value.dtype),
            held=self.value if self.fixed.any() else None,
            fixed=Mask.of(self.fixed),
            maker=self.maker,
            **fields,
        )
        return jax.device_put(parameter) if self.on_device and xp is np else parameter


def unwrap[Tree](tree: Tree) -> Tree:
    """`tree` with every wrapper replaced by its value on the natural scale."""
    precision = Precision.of(tree)
    # A model built from its parameters may call `jax.numpy` on them.
    with precision.scope(), np.errstate(all="ignore"):
        plain = paramax.unwrap(tree)
    return jax.tree.map(lambda x: precision.export(x) if isinstance(x, jax.Array) else x, plain)
