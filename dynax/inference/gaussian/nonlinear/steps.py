"""The Gaussian steps, taken along a line.

Everything is measured from the line's centre, so a large state costs no digits and angles
need wrapping only where they are subtracted.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dynax.core.angles import wrap
from dynax.core.checks import covariance_slack
from dynax.core.system import Affine
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.nonlinear.lines import Line
from dynax.inference.gaussian.spread import Spread
from dynax.models.conditionals import Conditional, check_sensors
from dynax.numerics.algebra import dot, gram, sandwich
from dynax.numerics.derivatives import pin
from dynax.numerics.roots import checked_covariance, triangular_root

SLACK = covariance_slack(jnp.float32)
"""A model's functions may have built a covariance in float32, whatever the data's type."""

Linearise = Callable[[Conditional, Belief, bool], Line]
"""The line near a belief whose root is triangular, and whether it is redrawn about a posterior."""


class Sighting(NamedTuple):
    """An observation as `residual = matrix (x - c) + N(0, noise)`, about some centre `c`."""

    matrix: Float[Array, "*T m n"]
    noise: Float[Array, "*T m m"] | Float[Array, "*T m"]
    residual: Float[Array, "*T m"]
    """NaN where it is missing."""


def triangular(state: Belief) -> Belief:
    """The same belief, with the triangular root along which sigma points are placed."""
    return state._replace(spread=Spread(triangular_root(lax.stop_gradient(state.spread.root))))


def through(state: Belief, line: Line, step: Callable[[Belief, Affine, float], Belief]) -> Belief:
    """The belief about the line's value, by `belief.predict` or `belief.observe`."""
    matrix = line.matrix
    if line.loads is not None and line.misses is not None:
        # A regression has the image's root at hand, and only the noise remains to be added.
        # Derivatives come from the matrix, since a singular covariance's root has none.
        image = Belief.of(line.value, Spread(jnp.concatenate([line.loads, line.misses])))
        cov = sandwich(matrix, state.finite) + gram(line.misses)
        state = image._replace(finite=pin(image.finite, cov))
        matrix = jnp.eye(len(line.value), dtype=line.value.dtype)
    return step(state, Affine(matrix, line.noise, None), SLACK)._replace(mean=line.value)


def sight(line: Line, emission: Conditional, y: Float[Array, " m"]) -> Sighting:
    """`y` as a linear observation about the line's centre."""
    check_sensors(emission.model, line.value, y)
    missing = jnp.isnan(y)
    residual = wrap(jnp.where(missing, 0, y - line.value), emission.angles)
    # NaN is to mean missing and nothing else, so any other turns to inf.
    residual = jnp.where(jnp.isnan(residual), jnp.inf, residual)
    noise = checked_covariance(lax.stop_gradient(line.noise), SLACK)
    cov = jnp.where(jnp.any(jnp.isnan(noise)), jnp.nan, line.cov)
    return Sighting(line.matrix, cov, jnp.where(missing, jnp.nan, residual))


def _correct(predicted: Belief, seen: Sighting) -> tuple[Belief, Float[Array, ""]]:
    """The belief about the state less its predicted mean, and the log-density."""
    present = ~jnp.isnan(seen.residual)
    centred = predicted._replace(mean=jnp.zeros_like(predicted.mean))
    residual = jnp.where(present, seen.residual, 0)
    return belief.update(centred, seen.matrix, seen.noise, residual, present, None)[:2]


class Update(NamedTuple):
    """An update, and the observation about the predicted mean that gave it."""

    filtered: Belief
    correction: Float[Array, " n"]
    log_density: Float[Array, ""]
    sighting: Sighting


def update(
    linearise: Linearise, iterations: int, predicted: Belief, emission: Conditional, y: Array
) -> Update:
    """Condition on `y`, along a line drawn `iterations` times, each about the last result."""

    def once(about: Belief, offset: Array | None) -> tuple[Belief, Array, Sighting]:
        seen = sight(linearise(emission, about, offset is not None), emission, y)
        if offset is not None:
            seen = seen._replace(residual=seen.residual + dot(seen.matrix, offset))
        return *_correct(predicted, seen), seen

    def again(last: tuple[Belief, Array, Sighting], _: None) -> tuple[tuple, None]:
        about = triangular(last[0])._replace(mean=predicted.mean + last[0].mean)
        return once(about, last[0].mean), None

    found = once(predicted, None)
    if iterations > 1:
        found = lax.scan(again, found, length=iterations - 1)[0]
    moved, log_density, seen = found
    filtered = moved._replace(mean=wrap(predicted.mean + moved.mean, emission.state_angles))
    checked = jax.tree.leaves((filtered.mean, filtered.spread.root))
    sound = jnp.all(lax.is_finite(jnp.concatenate([x.ravel() for x in checked])))
    return Update(filtered, moved.mean, jnp.where(sound, log_density, jnp.nan), seen)


def predict(linearise: Linearise, filtered: Belief, transition: Conditional) -> tuple[Belief, Line]:
    """The belief about the next state, and the line that gave it."""
    line = linearise(transition, triangular(filtered), False)
    predicted = through(filtered, line, belief.predict)
    return predicted._replace(mean=wrap(predicted.mean, transition.angles)), line
