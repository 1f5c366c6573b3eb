"""The half of a Kalman step that does not depend on the observed values.

The state is `mean + z @ root + delta @ flat`, with `z` standard normal and `delta`
flat over the whole real line: the exact diffuse start of Durbin and Koopman (2012,
chapter 5) in square-root form. Together `z` and `delta` are the state's sources.

Sensors are taken one at a time, each by one reflection of the sources. A step can
also report how the old sources depend on the new ones. Smoothing and sampling replay
those links backwards, so they never invert a covariance.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dynax.core.arrays import AnyArray
from dynax.core.system import Prior
from dynax.inference.gaussian.flat import carry_flat, fix_flat_source, flat_product
from dynax.numerics.algebra import (
    SMALL,
    dot,
    dot_without_residue,
    gram,
    indices,
    put,
    sweep,
    total,
)
from dynax.numerics.dispatch import fused
from dynax.numerics.roots import (
    Reflection,
    covariance_root,
    decorrelate,
    merge,
    reflect,
    residue,
    rounding,
    standard_deviations,
    without_vacancy,
)


class Spread(NamedTuple):
    """How a Gaussian's variables load on its proper and its flat sources."""

    root: Float[Array, "k n"]
    flat: Float[Array, "q n"] | None = None

    @property
    def rows(self) -> Float[Array, "k+q n"]:
        """The loadings on all sources."""
        return self.root if self.flat is None else jnp.concatenate([self.root, self.flat])

    def covariance(self) -> Float[Array, "n n"]:
        """The covariance, infinite wherever a flat source reaches."""
        return with_infinities(*self.parts())

    def parts(self) -> tuple[Float[Array, "n n"], Float[Array, "n n"] | None]:
        """The covariance's finite part, and the coefficient of its infinite part."""
        return gram(self.root), None if self.flat is None else flat_product(self.flat.T, self.flat)


def with_infinities(finite: AnyArray, infinite: AnyArray | None) -> AnyArray:
    """The limit of `finite + k * infinite` for large k, in NumPy or in JAX."""
    if infinite is None:
        return finite
    where = finite.__array_namespace__().where
    return where(infinite > 0, math.inf, where(infinite < 0, -math.inf, finite))


class Gain(NamedTuple):
    """All that the mean's half of an update needs; one row per decorrelated sensor."""

    unmix: Float[Array, "m m"] | None
    """The map that decorrelates the sensors, or None where `R` is diagonal."""
    sensors: Float[Array, "m n"]
    gains: Float[Array, "m n"]
    precisions: Float[Array, " m"]
    """Of each innovation: 0 if it is missing or diffuse, inf if it is singular."""
    flat_variances: Float[Array, " m"] | None
    """The coefficient of each innovation's infinite variance."""
    log_normaliser: Float[Array, ""]


class UpdateLink(NamedTuple):
    """`sources before = innovations @ shift + sources after @ turn`."""

    shift: Float[Array, "m before"]
    turn: Float[Array, "after before"]


class PredictLink(NamedTuple):
    """`proper sources before = proper sources after @ kept + fresh normals @ lost`."""

    kept: Float[Array, "n before"]
    lost: Float[Array, "before before"]


def beside_identity(rows: Float[Array, "k n"]) -> Float[Array, "k n+k"]:
    """Add each source as a variable of its own, to see what becomes of it."""
    return jnp.concatenate([rows, jnp.eye(len(rows), dtype=rows.dtype)], axis=1)


def initial_spread(prior: Prior, slack: float) -> Spread:
    """The spread of the first state."""
    root = covariance_root(prior.cov, slack)
    if not prior.diffuse:
        return Spread(root)
    return Spread(root, jnp.asarray(np.eye(len(root))[list(prior.diffuse)], root.dtype))


def _unless_spent[Output](flat: Array, work: Callable[[], Output], spent: Output) -> Output:
    """`work()`, which gives `spent` once the data have fixed every flat source."""
    # A branch would keep a batch of small models out of lanes.
    return work() if len(flat) <= SMALL else lax.cond(jnp.any(flat != 0), work, lambda: spent)


def predict_spread(
    spread: Spread,
    F: Float[Array, "n n"],
    noise_root: Float[Array, "n n"],
    *,
    link: bool = False,
    multiply: Callable[[Array, Array], Array] = dot,
) -> tuple[Spread, PredictLink | None]:
    """The spread of `F x + noise`, whose root is triangular like `noise_root`."""
    n = len(F)
    rows = multiply(spread.root, F.T)
    if (flat := spread.flat) is not None:
        flat = _unless_spent(flat, functools.partial(carry_flat, flat, F), flat)
    if not link:
        return Spread(merge(rows, noise_root)[0], flat), None
    root, rest = merge(beside_identity(rows), jnp.pad(noise_root, ((0, 0), (0, len(rows)))))
    return Spread(root[:, :n], flat), PredictLink(root[:, n:], rest[:, n:])


class _Sensing(NamedTuple):
    """A spread between sensors, with a `vacant` row of zeros for the next sensor's noise."""

    spread: Spread
    vacant: Int[Array, ""]
    spare: Int[Array, ""]
    """The first of the rows that have never been used."""


def _observe(
    state: _Sensing, sensor: tuple[Array, Array]
) -> tuple[_Sensing, tuple[Array, Array, Array | None]]:
    """Condition on one scalar: its gain, its variance and its flat variance."""
    ((root, flat), vacant, spare), (h, noise_sd) = state, sensor
    # Rounding must not pass for variance where there is no other; beside noise it is harmless.
    tolerance = jnp.where(noise_sd == 0, rounding(root), jnp.zeros_like(noise_sd))
    loads = dot_without_residue(root[:, : len(h)], h, tolerance)
    loads = jnp.where(indices(len(root)) == vacant, noise_sd, loads)
    seen = reflect(root, loads, vacant, residue(root))
    gain = seen.source * seen.inverse_sd
    if flat is None:
        root = put(seen.others, seen.vacant, jnp.zeros_like(gain))
        return _Sensing(Spread(root), seen.vacant, spare), (gain, seen.variance, None)

    # A sensor that loads on a flat source fixes that source and tells nothing about
    # its own proper noise, which stays on as a source; a spare row falls vacant instead.
    zero = jnp.zeros_like(noise_sd)
    spent = Reflection(flat[0], flat, jnp.int32(0), zero, zero)
    fixed = _unless_spent(flat, lambda: fix_flat_source(flat, h), spent)
    resolves = fixed.variance > 0
    gain = jnp.where(resolves, fixed.source * fixed.inverse_sd, gain)
    untold = seen.source - seen.variance * seen.inverse_sd * gain
    root = put(seen.others, seen.vacant, jnp.where(resolves, untold, 0))
    state = _Sensing(
        Spread(root, fixed.others), lax.select(resolves, spare, seen.vacant), spare + resolves
    )
    return state, (gain, seen.variance, fixed.variance)


def _observe_each(
    spread: Spread, sensors: Float[Array, "m n"], noise_sds: Float[Array, " m"]
) -> tuple[Spread, tuple[Array, Array, Array | None]]:
    spares = 0 if spread.flat is None else min(len(sensors), len(spread.flat))
    root, vacant = jnp.pad(spread.root, ((0, 1 + spares), (0, 0))), jnp.int32(len(spread.root))
    first = _Sensing(Spread(root, spread.flat), vacant, vacant + 1)
    ((root, flat), vacant, _), found = sweep(_observe, first, (sensors, noise_sds))
    return Spread(without_vacancy(root, vacant), flat), found


_observe_many = fused(_observe_each)


def update_spread(
    spread: Spread,
    H: Float[Array, "m n"],
    R: Float[Array, "m m"] | Float[Array, " m"],
    present: Bool[Array, " m"],
    *,
    link: bool = False,
) -> tuple[Spread, Gain, UpdateLink | None]:
    """The spread once the present entries of `H x + noise` have been seen."""
    n = H.shape[1]
    sensors, unmix = jnp.where(present[:, None], H, 0), None
    if R.ndim == 2:
        unmix, R = decorrelate(R, present)
        sensors = dot_without_residue(unmix, sensors, rounding(H))
    noise_sds = jnp.where(present, standard_deviations(R), 0)
    if link:
        rows, k = beside_identity(spread.rows), len(spread.root)
        spread = Spread(rows[:k], None if spread.flat is None else rows[k:])

    observe = _observe_each if max(H.shape) <= SMALL else _observe_many
    spread, (gains, variances, flat_variances) = observe(spread, sensors, noise_sds)

    precisions = jnp.where(present, 1 / jnp.where(present, variances, 1), 0)
    if flat_variances is not None:
        precisions = jnp.where(flat_variances > 0, 0, precisions)
        variances = jnp.where(flat_variances > 0, flat_variances, variances)
    logs = lax.log(jnp.where(variances == 0, 1, variances)) + math.log(2 * math.pi)
    log_normaliser = -0.5 * total(jnp.where(present, logs, 0))

    gain = Gain(unmix, sensors, gains[:, :n], precisions, flat_variances, log_normaliser)
    after = Spread(spread.root[:, :n], None if spread.flat is None else spread.flat[:, :n])
    return after, gain, UpdateLink(gains[:, n:], spread.rows[:, n:]) if link else None


def update_mean(
    mean: Float[Array, " n"], gain: Gain, y: Float[Array, " m"]
) -> tuple[Float[Array, " n"], Float[Array, " m"], Float[Array, ""]]:
    """The updated mean, the sensors' innovations and the log-density of `y`.

    `y` has its offset removed, and zeros where it is missing.
    """

    def observe(mean: Array, sensor: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        h, k, value = sensor
        innovation = value - dot(h, mean)
        return mean + k * innovation, innovation

    y = y if gain.unmix is None else dot(gain.unmix, y)
    mean, innovations = sweep(observe, mean, (gain.sensors, gain.gains, y))
    misfit = dot(innovations * gain.precisions, innovations)
    return mean, innovations, gain.log_normaliser - 0.5 * misfit
