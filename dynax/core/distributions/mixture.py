"""A distribution that first draws which of several others to draw from."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from dynax.core.distributions.base import (
    Distribution,
    as_floats,
    log_weighted_sum,
    parameter,
)
from dynax.core.distributions.domains import SIMPLEX, Axes, Domain
from dynax.core.distributions.entries import circular_entries, entry_cdf, entry_sf, whole_entries
from dynax.core.distributions.moments import average, covariance_of, mean_of, pooled_moments
from dynax.core.distributions.stacks import check_any, check_stack, draw_like, member
from dynax.core.errors import InputError
from dynax.core.masking import masked_log_prob
from dynax.numerics.algebra import diagonal, indices
from dynax.numerics.semirings import safe_log


class Mixture(Distribution):
    """One of C `components`, a distribution whose parameters lead with C, chosen by `weights`.

    All entries of a draw come from the same component.
    """

    weights: Any = parameter()
    components: Any  # pyright: ignore[reportGeneralTypeIssues]

    domains: ClassVar[dict[str, Domain]] = {"weights": SIMPLEX}

    def parts(self) -> tuple[Float[Array, " C"], Any]:
        """The weights, NaN unless they are probabilities, and the unwrapped components."""
        (weights,), components = as_floats(self.weights), paramax.unwrap(self.components)
        if weights.ndim != 1:
            raise InputError(f"A mixture's weights have shape {weights.shape}, but must be (C,).")
        check_stack(components, len(weights), "components", "components of weights")
        return jnp.where(SIMPLEX.contains(weights), weights, jnp.nan), components

    def each(self, function: Callable[[Any], Any]) -> Any:
        """`function` of each component, stacked."""
        weights, components = self.parts()
        return jax.vmap(lambda c: function(member(components, c)))(indices(len(weights)))

    @property
    def is_discrete(self) -> Bool[np.ndarray, "..."]:
        """Which entries are whole numbers."""
        return whole_entries(member(self.parts()[1], 0))

    @property
    def is_circular(self) -> Bool[np.ndarray, "..."]:
        """Which entries are directions."""
        marks, like = circular_entries(member(self.parts()[1], 0)), draw_like(self)
        return np.broadcast_to(marks, like.size).reshape(like.shape)

    def _moments(self) -> tuple[Float[Array, " m"], Float[Array, "m m"]]:
        means, covs = self.each(lambda one: (mean_of(one).ravel(), covariance_of(one)))
        return pooled_moments(self.parts()[0], means, covs, self.is_circular.ravel())

    @property
    def mean(self) -> Float[Array, "..."]:
        """The mean of each entry."""
        return self._moments()[0].reshape(draw_like(self).shape)

    @property
    def variance(self) -> Float[Array, "..."]:
        """The variance of each entry."""
        return diagonal(self._moments()[1]).reshape(draw_like(self).shape)

    @property
    def covariance_matrix(self) -> Float[Array, "m m"]:
        """The covariance of the flattened entries, which sharing a component correlates."""
        return self._moments()[1]

    def sample(self, key: PRNGKeyArray) -> Float[Array, "..."]:
        """One draw."""
        (weights, components), (first, second) = self.parts(), jax.random.split(key)
        draw = member(components, jax.random.categorical(first, safe_log(weights))).sample(second)
        return jnp.where(jnp.isnan(weights[0]), jnp.nan, draw.astype(weights.dtype))

    def marginal_log_prob(self, y: Float[Array, " m"]) -> Float[Array, ""]:
        """The log-density of the entries of a flat `y` that are not NaN."""
        logs = self.each(lambda component: masked_log_prob(component, y))
        return jnp.where(jnp.isnan(y).all(), 0, log_weighted_sum(self.parts()[0], logs))

    def log_prob(self, value: Any) -> Float[Array, "..."]:
        """The log-density of each whole draw in `value`."""
        (value,), event = as_floats(value), draw_like(self).shape
        batch = value.shape[: value.ndim - len(event)]
        if batch + event != value.shape:
            raise InputError(f"value has shape {value.shape}, but a draw has shape {event}.")
        rows = value.reshape(-1, draw_like(self).size)
        logs = jnp.where(jnp.isnan(rows).any(1), jnp.nan, jax.vmap(self.marginal_log_prob)(rows))
        return logs.reshape(batch)

    def cdf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry, taken alone, is at most `value`."""
        return average(self.parts()[0], self.each(lambda one: entry_cdf(one, value)))

    def sf(self, value: Any) -> Float[Array, "..."]:
        """The probability that each entry, taken alone, is above `value`."""
        return average(self.parts()[0], self.each(lambda one: entry_sf(one, value)))

    def check_values(self, name: str = "", axes: Axes = ()) -> None:
        """Raise an `InputError` for a concrete parameter that is invalid."""
        super().check_values(name, axes)
        check_any(self.components, self.named(name, "components"), (*axes, "component"))
