"""What the extended and unscented filters share: their steps, passes and smoothers."""

import abc
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.angles import wrap
from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.results import Moments
from dynax.core.system import Affine, Prior
from dynax.inference.attempts import either
from dynax.inference.checked import CheckedMethod, setting_at
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.covariance_form import symmetric
from dynax.inference.gaussian.derivatives import SEQUENTIAL
from dynax.inference.gaussian.kalman import KalmanState
from dynax.inference.gaussian.nonlinear import lines, steps
from dynax.inference.gaussian.nonlinear.linearised import Linearised
from dynax.inference.gaussian.nonlinear.lines import Line
from dynax.inference.gaussian.nonlinear.quick import Quick
from dynax.inference.gaussian.nonlinear.rules import Rule
from dynax.inference.looping import Setting, run_steps, sum_steps
from dynax.inference.method import Method
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import Conditional, declared_angles, moments
from dynax.numerics.algebra import SMALL, dot
from dynax.numerics.cholesky import is_surely_covariance

_LONG = 2**17
"""From this T n^3 on, a fit's many gradients may repay compiling them in both forms."""


def _at(name: str, model: StateSpaceModel, state: KalmanState, u: PyTree | None) -> Conditional:
    if state.belief.infinite is not None:
        raise InputError("state has a diffuse start, which only dx.Kalman() can go on from.")
    model, u = setting_at(model, state.step, u, state.mean.dtype)
    return Conditional(model, name, u)


def _prior(model: StateSpaceModel, dtype: Any) -> Prior:
    model = setting_at(model, jnp.int32(0), None, dtype).model
    mean, cov = moments(model.initial(), "initial", dtype)
    return Prior(wrap(mean, declared_angles(model)[0]), cov, ())


class Linearising(CheckedMethod):
    """A Gaussian filter for any model whose distributions have moments."""

    continuous_only = True

    iterations: eqx.AbstractVar[int]

    def __check_init__(self) -> None:
        check_count(self.iterations, "iterations")

    @abc.abstractmethod
    def rule(self, n: int) -> Rule | None:
        """The sigma points for `n` states, or None if lines are tangents."""

    def linearise(self, conditional: Conditional, about: Belief, redrawn: bool) -> Line:
        """The line that stands in for `conditional`, near a belief with a triangular root.

        It is `redrawn` if that belief is a posterior, narrower than the one it will be applied to.
        """
        if (rule := self.rule(len(about.mean))) is None:
            return lines.tangent(conditional, about)
        return lines.regression(rule, conditional, about, redrawn)

    def _init(self, model: StateSpaceModel, like: Array) -> KalmanState:
        return KalmanState(belief.start(_prior(model, like.dtype), steps.SLACK), jnp.int32(0))

    def _predict(self, model: StateSpaceModel, state: KalmanState, u: PyTree | None) -> KalmanState:
        state = KalmanState(state.belief, state.step + 1)
        transition = _at("transition", model, state, u)
        return KalmanState(steps.predict(self.linearise, state.belief, transition)[0], state.step)

    def _update(
        self, model: StateSpaceModel, state: KalmanState, y: Array, u: PyTree | None
    ) -> tuple[KalmanState, Float[Array, ""]]:
        given = steps.triangular(state.belief), _at("emission", model, state, u)
        found = steps.update(self.linearise, self.iterations, *given, y.astype(state.mean.dtype))
        return KalmanState(found.filtered, state.step), found.log_density

    def _observe(self, model: StateSpaceModel, state: KalmanState, u: PyTree | None) -> Moments:
        emission, about = _at("emission", model, state, u), steps.triangular(state.belief)
        seen = steps.through(about, self.linearise(emission, about, False), belief.observe)
        return Moments(wrap(seen.mean, emission.angles), seen.cov)

    def _advance(
        self, predicted: Belief, y: Array, now: Setting, then: Setting
    ) -> tuple[Belief, Array, tuple[Moments, Linearised]]:
        emission = Conditional(now.model, "emission", now.u)
        found = steps.update(self.linearise, self.iterations, predicted, emission, y)
        transition = Conditional(then.model, "transition", then.u)
        after, line = steps.predict(self.linearise, found.filtered, transition)
        onward = Affine(line.matrix, line.cov, -dot(line.matrix, found.correction))
        filtered = Moments(found.filtered.mean, found.filtered.cov)
        return (
            after,
            found.log_density,
            (filtered, Linearised(predicted.mean, found.sighting, onward)),
        )

    def _run(
        self, model: StateSpaceModel, data: Data, start: Belief, part: int
    ) -> tuple[Any, Evidence]:
        def advance(*given: Any) -> tuple[Belief, Array, Any]:
            after, log_density, kept = self._advance(*given)
            return after, log_density, kept[part]

        return run_steps(advance, model, data, start)[1:]

    def _careful(self, verb: str, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        state = self.first_state(model, data)
        if verb == "evidence":
            return None, sum_steps(self._advance, model, data, state.belief)
        if verb == "filter":
            return self._run(model, data, state.belief, part=0)
        return self.smooth_from(model, data, state)

    @property
    def _is_built_in(self) -> bool:
        """A user's subclass may override any step or pass, which the quick ones would go round."""
        return type(self).__module__.startswith("dynax.")

    def _quick(self, model: StateSpaceModel, data: Data, start: Moments) -> Quick | None:
        """The passes in covariances, unless a matrix for all the sensors would cost too much."""
        n, m = len(start.mean), data.y.shape[1]
        if self.iterations > 1 or not self._is_built_in:
            return None
        rule = self.rule(n)
        return None if rule is None and m > SMALL + 4 * n else Quick(rule, model, data, start)

    def _pass(self, verb: str, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        start = self.first_state(model, data)
        quick = self._quick(model, data, Moments(start.mean, start.cov))
        careful = functools.partial(self._careful, verb, model, data)
        is_long = len(data.y) * len(start.mean) ** 3 >= _LONG
        return careful() if quick is None else either(getattr(quick, verb), careful, is_long)

    def forms_to_try(self) -> tuple[Method, ...]:
        """In covariances, and then in square roots."""
        return _both_forms(jax.tree.structure(self)) if self._is_built_in else (self,)

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The sum of the log-densities of the Gaussian predictions."""
        return self._pass("evidence", model, data)[1]

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given the observations up to its step."""
        return self._pass("filter", model, data)

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[Moments, Evidence]:
        """Each state given all the observations."""
        return self._pass("smooth", model, data)

    def smooth_from(
        self, model: StateSpaceModel, data: Data, state: KalmanState
    ) -> tuple[Moments, Evidence]:
        """Each state given all the observations, along the lines that the filter drew."""
        angles = declared_angles(model)[0]
        linearised, evidence = self._run(model, data, state.belief, part=1)
        smoothed, _ = linearised.smooth(SEQUENTIAL, state.belief, data, angles)
        return Moments(wrap(smoothed.mean, angles), smoothed.cov), evidence

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, "count T n"], Evidence]:
        """Draws of the whole state path, from the smoother's Gaussian."""
        start, angles = self.first_state(model, data).belief, declared_angles(model)[0]
        linearised, evidence = self._run(model, data, start, part=1)
        return linearised.sample(SEQUENTIAL, start, data, angles, key, count)[0], evidence


class _OneForm(Linearising):
    """`method` with only its `quick` passes, or only its careful ones."""

    method: Linearising
    iterations: int = eqx.field(static=True)
    quick: bool = eqx.field(static=True)

    @property
    def name_in_errors(self) -> str:
        return self.method.name_in_errors

    def rule(self, n: int) -> Rule | None:
        return self.method.rule(n)

    def _pass(self, verb: str, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        mean, cov, _ = _prior(model, data.y.dtype)
        start = Moments(mean, jnp.where(is_surely_covariance(cov), symmetric(cov), jnp.nan))
        quick = self._quick(model, data, start) if self.quick else None
        return self._careful(verb, model, data) if quick is None else getattr(quick, verb)()


@functools.lru_cache
def _both_forms(structure: Any) -> tuple[Method, ...]:
    """Of a method whose fields are all static. Making modules takes as long as a short filter."""
    method = structure.unflatten([])
    form = functools.partial(_OneForm, method=method, iterations=method.iterations)
    return form(quick=True), form(quick=False)
