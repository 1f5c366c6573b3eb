"""The iterated posterior-linearisation smoother (Garcia-Fernandez, Svensson and Sarkka 2017).

A filter must draw its lines knowing only the past. This draws all of them again about the
smoothed posterior, and smooths again, until the posterior stands still. With tangents it is
the Gauss-Newton search for the most probable path (Bell 1994).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.angles import wrap
from dynax.core.arrays import as_own_array
from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.results import Moments
from dynax.core.system import Affine, Prior
from dynax.inference.evidence import UNSETTLED, Evidence
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.derivatives import PARALLEL, SEQUENTIAL, Passes
from dynax.inference.gaussian.nonlinear import steps
from dynax.inference.gaussian.nonlinear.linearised import Linearised
from dynax.inference.gaussian.nonlinear.linearising import Linearising
from dynax.inference.looping import over_time, with_next
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import Conditional, declared_angles
from dynax.numerics.algebra import epsilon, indices
from dynax.numerics.roots import standard_deviations


def _deviations(path: Moments) -> Float[Array, "T n"]:
    return standard_deviations(jnp.diagonal(path.cov, axis1=1, axis2=2))


def _in_real_rows(real: Array, x: Array) -> Array:
    return jnp.where(lax.broadcast_in_dim(real, x.shape, (0,)), x, 0)


class _Search(NamedTuple):
    """A path, the last move proposed in its standard deviations, and the share of moves taken."""

    path: Moments
    move: Float[Array, "2 T n"]
    share: Float[Array, ""]
    rounds: Array

    @property
    def distance(self) -> Float[Array, ""]:
        return jnp.max(jnp.abs(self.move)) / epsilon(self.move) ** (1 / 3)


def _settle(
    change: Callable[[Moments], Moments], path: Moments, most: int
) -> tuple[Moments, Array]:
    """Follow `change` until it vanishes: the path, and how many times too large the last was."""

    def step(last: _Search) -> _Search:
        proposed = change(last.path)
        target = jax.tree.map(jnp.add, last.path, proposed)
        sd = _deviations(target)
        # A mean cannot settle more finely than it is rounded.
        scale = sd + 16 * epsilon(sd) ** (2 / 3) * jnp.abs(target.mean)
        move = jnp.stack([proposed.mean, sd - _deviations(last.path)])
        move = jnp.where(scale[None] == 0, 0, move / jnp.where(scale == 0, 1, scale)[None])
        # A move that undoes most of the one before is the start of a cycle.
        swings = jnp.sum(move * last.move) < -0.5 * jnp.sum(last.move**2)
        share = jnp.where(swings, last.share / 2, jnp.minimum(last.share * 1.25, 1))
        path = jax.tree.map(lambda x, dx: x + share * dx, last.path, proposed)
        return _Search(path, move, share, last.rounds + 1)

    def goes_on(last: _Search) -> Array:
        return (last.rounds == 0) | ((last.distance > 1) & (last.rounds < most))

    nothing = jnp.zeros((2, *path.mean.shape), path.mean.dtype)
    first = _Search(path, nothing, jnp.ones((), nothing.dtype), jnp.int32(0))
    end = lax.while_loop(goes_on, step, first)
    return end.path, end.distance


def _solve_in_units(sd: Array, linear: Callable[[Moments], Moments], target: Moments) -> Moments:
    """Solve a linear equation in paths, measuring its error in standard deviations."""
    sd = jnp.where(sd == 0, 1, sd)
    units = Moments(sd, sd[:, :, None] * sd[:, None, :])

    def scaled(x: Moments) -> Moments:
        return jax.tree.map(jnp.divide, linear(jax.tree.map(jnp.multiply, x, units)), units)

    target = jax.tree.map(jnp.divide, target, units)
    found, _ = bicgstab(scaled, target, tol=epsilon(sd) ** 0.5, maxiter=200)
    return jax.tree.map(jnp.multiply, found, units)


class IteratedSmoother(Method):
    """Smoothing by repeated linearisation, in the manner of `method`: an `EKF` or a `UKF`.

    It starts from a run of that filter, or from the path `start`, of shape (T, n) or (n,).
    With `parallel=True` each later pass is parallel in time. It offers `smooth`,
    `sample_posterior` and `log_likelihood`, and raises if it has not settled within
    `max_iterations`.
    """

    continuous_only = True

    method: Linearising
    start: Any
    parallel: bool = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)

    def __init__(
        self, method: Any, *, parallel: bool = False, start: Any = None, max_iterations: int = 100
    ) -> None:
        if not isinstance(method, Linearising):
            raise InputError(f"IteratedSmoother needs dx.EKF() or dx.UKF(), not {method!r}.")
        if not isinstance(parallel, bool):
            raise InputError(f"parallel must be True or False, not {parallel!r}.")
        self.method, self.parallel = method, parallel
        self.start = None if start is None else as_own_array(start, "start")
        self.max_iterations = check_count(max_iterations, "max_iterations")

    def init(self, *_: Any, **__: Any) -> Any:
        """It has no steps, as it looks at all the data at once."""
        raise InputError(
            "IteratedSmoother looks at all the data at once. To filter, forecast or go step by "
            f"step, use dx.{type(self.method).__name__}() itself."
        )

    predict = update = init  # pyright: ignore[reportAssignmentType]

    @property
    def _passes(self) -> Passes:
        return PARALLEL if self.parallel else SEQUENTIAL

    def _first_path(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence | None]:
        if self.start is None:
            # One pass among many does not repay compiling it in both forms.
            return self.method.forms_to_try()[-1].filter(model, data)
        prior, length = self.method.first_state(model, data), len(data.y)
        shapes = [prior.mean.shape, (length, *prior.mean.shape)]
        if self.start.shape not in shapes:
            raise InputError(f"start has shape {self.start.shape}, but must be one of {shapes}.")
        mean = jnp.broadcast_to(jnp.asarray(self.start, data.y.dtype), shapes[1])
        return Moments(mean, lax.broadcast(prior.cov, (length,))), None

    def _about(self, model: StateSpaceModel, data: Data, path: Moments) -> Linearised:
        setting, varying = over_time(model, data)

        def at_step(here: Moments, onward: Array, y: Array, pair: PyTree) -> Linearised:
            now, then = map(setting, pair)
            about = belief.start(Prior(here.mean, here.cov, ()), steps.SLACK)
            emission = Conditional(now.model, "emission", now.u)
            transition = Conditional(then.model, "transition", then.u)
            seen = steps.sight(self.method.linearise(emission, about, True), emission, y)
            line = self.method.linearise(transition, about, True)
            gap = wrap(line.value - onward, transition.angles)
            return Linearised(here.mean, seen, Affine(line.matrix, line.cov, gap))

        onward = jnp.roll(path.mean, -1, axis=0)
        return jax.vmap(at_step)(path, onward, data.y, with_next(varying, 0, len(data.y)))

    def _run(self, model: StateSpaceModel, data: Data, finish: Callable[..., Any]) -> Any:
        """`finish(linearised, passes, start, data, angles)` about the settled path."""
        start, angles = self.method.first_state(model, data).belief, declared_angles(model)[0]
        given = self._passes, start, data, angles
        real = indices(len(data.y)) < data.end

        def change(path: Moments) -> Moments:
            smoothed = self._about(model, data, path).smooth(*given)[0]
            return jax.tree.map(lambda new, old: _in_real_rows(real, new - old), smoothed, path)

        def solve(change: Callable[[Moments], Moments], path: Moments) -> tuple[Moments, Array]:
            return _settle(change, path, self.max_iterations)

        first, filtered = lax.stop_gradient(self._first_path(model, data))
        sd = _deviations(first)
        path, distance = lax.custom_root(
            change, first, solve, lambda *equation: _solve_in_units(sd, *equation), has_aux=True
        )
        result, found = finish(self._about(model, data, path), *given)
        unsettled = Evidence(jnp.full_like(distance, jnp.nan), jnp.int32(UNSETTLED))
        found = jax.tree.map(lambda *both: jnp.where(distance > 1, *both), unsettled, found)
        if filtered is not None:
            failed = ~lax.is_finite(filtered.log_likelihood)
            found = jax.tree.map(lambda *both: jnp.where(failed, *both), filtered, found)
        return result, found

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log-likelihood of the model as it is last linearised."""

        def finish(linearised: Linearised, passes: Passes, *rest: Any) -> tuple[None, Evidence]:
            return None, passes.evidence(*linearised.arrays(*rest))

        return self._run(model, data, finish)[1]

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given all the observations."""
        smoothed, evidence = self._run(model, data, Linearised.smooth)
        return Moments(wrap(smoothed.mean, declared_angles(model)[0]), smoothed.cov), evidence

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """Draws of the whole state path, from the smoother's Gaussian."""
        return self._run(model, data, functools.partial(Linearised.sample, key=key, count=count))
