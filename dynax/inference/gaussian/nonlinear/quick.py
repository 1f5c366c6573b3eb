"""The filter and smoother in covariances: a first try, which checks the digits that it loses.

An update subtracts, and what it leaves is accurate only where it is not far smaller than what
was there. If some direction's variance is, if sigma points are too close to resolve, or if
anything is invalid, the log-likelihood is NaN. The square-root steps then give the answer, or
the reason why there is none.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.angles import wrap
from dynax.core.data import Data
from dynax.core.results import Moments
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.covariance_form import symmetric
from dynax.inference.gaussian.nonlinear import lines
from dynax.inference.gaussian.nonlinear.rules import Rule
from dynax.inference.gaussian.spread import Spread
from dynax.inference.looping import Setting, run_steps, sum_steps
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import Conditional, check_sensors, declared_angles
from dynax.numerics.algebra import as_matrix, diagonal, dot, epsilon, gram, indices, sandwich, total
from dynax.numerics.cholesky import cholesky, exceeds, is_surely_covariance
from dynax.numerics.scan import fused_scan

Sure = Bool[Array, ""]


def _least_share(x: Array) -> float:
    """Of a variance, what a subtraction must leave: two thirds of the digits are then right."""
    return epsilon(x) ** (1 / 3)


class _Gaussian(NamedTuple):
    mean: Float[Array, " k"]
    cov: Float[Array, "k k"]
    terms: Float[Array, " k"]
    """The size of the terms whose sum is each variance."""


class _Link(NamedTuple):
    """What the smoother needs of one step."""

    filtered: Moments
    correction: Float[Array, " n"]
    learnt: Float[Array, "m n"]
    """A root of what the update took from the covariance."""
    gain: Float[Array, "n n"]
    """The regression of this state on the next."""
    share: Float[Array, ""]
    """The least share of a next state's variance that the others leave unexplained."""


class Quick(NamedTuple):
    """The passes from the prediction `start`, with sigma points by `rule` or else tangents."""

    rule: Rule | None
    model: StateSpaceModel
    data: Data
    start: Moments

    def _is_resolved(self, found: _Gaussian) -> Sure:
        """Whether a covariance stands clear of the rounding of its terms, and of its mean."""
        share = _least_share(found.cov)
        floor = share * found.terms + jnp.finfo(found.cov.dtype).tiny / epsilon(found.cov)
        if self.rule is not None:
            floor += (share / min(self.rule.reach, 1) ** 2 * found.mean) ** 2
        return exceeds(*lax.stop_gradient((found.cov, floor))) & jnp.all(lax.is_finite(found.mean))

    def _image(self, conditional: Conditional, about: _Gaussian) -> tuple[_Gaussian, Array, Sure]:
        """What `conditional` makes of a state, and the covariance of the two."""
        root = cholesky(about.cov)[0]
        if self.rule is None:
            line = lines.tangent(conditional, Belief(about.mean, Spread(root), about.cov, None))
            cross = dot(line.matrix, about.cov)
            explained, terms = dot(cross, line.matrix.T), dot(line.matrix**2, diagonal(about.cov))
        else:
            line = lines.through_points(self.rule, conditional, about.mean, root)
            cross, explained = dot(line.matrix, root), gram(line.matrix.T)
            terms = diagonal(explained)
        noise = as_matrix(line.cov)
        image = _Gaussian(line.value, symmetric(explained + noise), terms + diagonal(noise))
        return image, cross, is_surely_covariance(lax.stop_gradient(line.noise))

    def _advance(
        self, predicted: _Gaussian, y: Array, now: Setting, then: Setting
    ) -> tuple[_Gaussian, Array, _Link]:
        emission, present = Conditional(now.model, "emission", now.u), ~jnp.isnan(y)
        seen, cross, valid = self._image(emission, predicted)
        check_sensors(now.model, seen.mean, y)
        residual = wrap(y - seen.mean, emission.angles)
        cov = jnp.where(present[:, None] & present[None], seen.cov, jnp.eye(len(y), dtype=y.dtype))
        seen = _Gaussian(jnp.where(present, seen.mean, 0), cov, jnp.where(present, seen.terms, 1))
        beside = jnp.where(present[:, None], jnp.concatenate([cross, residual[:, None]], 1), 0)
        root, whitened = cholesky(cov, beside)
        learnt, innovations = whitened[:, :-1], whitened[:, -1]
        misfits = 2 * lax.log(diagonal(root)) + innovations**2 + math.log(2 * math.pi)
        correction = dot(innovations, learnt)
        mean = wrap(predicted.mean + correction, emission.state_angles)
        filtered = _Gaussian(mean, predicted.cov - gram(learnt), predicted.terms)

        transition = Conditional(then.model, "transition", then.u)
        after, cross, valid_too = self._image(transition, filtered)
        whitening = cholesky(after.cov, jnp.eye(len(mean), dtype=y.dtype))[1]
        gain = dot(dot(whitening, cross).T, whitening)
        share = 1 / jnp.max(total(whitening * whitening) * after.terms)

        sure = valid & valid_too & self._is_resolved(seen) & self._is_resolved(filtered)
        log_density = jnp.where(sure, 0, jnp.nan) - total(jnp.where(present, misfits, 0)) / 2
        link = _Link(Moments(mean, filtered.cov), correction, learnt, gain, share)
        return after._replace(mean=wrap(after.mean, transition.angles)), log_density, link

    @property
    def _first(self) -> _Gaussian:
        return _Gaussian(self.start.mean, self.start.cov, diagonal(self.start.cov))

    def evidence(self) -> tuple[None, Evidence]:
        """The log-likelihood."""
        return None, sum_steps(self._advance, self.model, self.data, self._first)

    def filter(self) -> tuple[Moments, Evidence]:
        """Each state given the observations up to its step."""

        def advance(*given: Any) -> tuple[_Gaussian, Array, Moments]:
            after, log_density, link = self._advance(*given)
            return after, log_density, link.filtered

        return run_steps(advance, self.model, self.data, self._first)[1:]

    def smooth(self) -> tuple[Moments, Evidence]:
        """Each state given all the observations (Rauch, Tung and Striebel 1965)."""
        _, links, found = run_steps(self._advance, self.model, self.data, self._first)
        angles = declared_angles(self.model)[0]

        # The carry is how far the smoothed moments are from the predicted ones.
        def step(later: tuple[Moments, Sure], row: tuple[_Link, Array]) -> tuple[tuple, Moments]:
            (change, sure), (link, is_last) = later, row
            shift = jnp.where(is_last, 0, dot(link.gain, change.mean))
            fall = jnp.where(is_last, 0, symmetric(sandwich(link.gain, change.cov)))
            smoothed = Moments(wrap(link.filtered.mean + shift, angles), link.filtered.cov + fall)
            floor = _least_share(shift) * diagonal(link.filtered.cov)
            is_clear = jnp.all(link.share * diagonal(smoothed.cov) > floor)
            # The last gain is not used, but a NaN in it would reach the gradient.
            sure &= jnp.where(is_last, link.share > 0, is_clear)
            return (Moments(link.correction + shift, fall - gram(link.learnt)), sure), smoothed

        last = jax.tree.map(jnp.zeros_like, self.start), jnp.bool_(True)
        rows = links, indices(len(self.data.y)) + 1 >= self.data.end
        (_, sure), smoothed = fused_scan(step, last, rows, reverse=True)
        return smoothed, found._replace(
            log_likelihood=jnp.where(sure, found.log_likelihood, jnp.nan)
        )
