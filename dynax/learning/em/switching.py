"""Variational EM for the switching linear-Gaussian model (Ghahramani and Hinton 2000).

Each regime's equations are the linear model's regressions, with the steps weighted by that
regime's probability. A quantity that the regimes share ties their regressions together.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, Int

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.parameters.backend import matmul, ratio
from dynax.core.parameters.base import ArrayParameter
from dynax.core.parameters.moving import from_counts, takes_counts
from dynax.inference.gaussian.expectations import Expected
from dynax.inference.method import Method
from dynax.inference.switching.variational.misfits import Misfits, Terms, Variables, own_states
from dynax.inference.switching.variational.passes import Factors, approximate
from dynax.inference.variational.method import Variational
from dynax.learning.em.ascent import ascend
from dynax.learning.em.constraints import EQUATIONS, START
from dynax.learning.em.family import Family
from dynax.learning.em.linear_gaussian import LinearGaussianFamily, labels_of, raw_noise
from dynax.learning.em.regression import HELD, Noise, Regression, best_noise
from dynax.learning.em.statistics import Statistics, cross_products
from dynax.learning.em.switching_constraints import CHAIN, regime_families, wrapped_regime
from dynax.learning.layout import with_raws
from dynax.models.equations import EMISSION, TRANSITION, Equation
from dynax.models.starts import Start
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.numerics.semirings import safe_log


class Sums(NamedTuple):
    """What the M-step reads."""

    first: Float[Array, " K"]
    moves: Float[Array, "K K"]
    equations: dict[str, Statistics]
    """By the name of the noise. The arrays lead with K."""


def _expected(
    misfits: Misfits, given: Variables, x: Variables | None, weights: Array, diagonal: bool
) -> Expected:
    """One regime's posterior of an equation's noise, and of the state `x` if it is a regressor."""
    whitening: Any = misfits.whitening
    slopes, scale = misfits.rows[..., :-1], jnp.sqrt(weights)[:, None, None]
    mean = matmul(given.mean[:, None], slopes.mT) + misfits.rows[:, None, :, -1]
    whitened = jnp.concatenate([mean, matmul(given.loads, slopes.mT)], axis=1)
    r = matmul(whitened, whitening) if whitening.ndim == 3 else whitened * whitening[:, None]

    def stacked(loads: Array) -> Array:
        return (scale * loads).reshape(-1, loads.shape[-1])

    loads = stacked(r[:, 1:])
    like = loads.sum(axis=0) if diagonal else loads
    if whitening.ndim == 3:
        precision = cross_products(stacked(whitening), stacked(whitening), like)
    else:
        precision = jnp.sum(weights[:, None] * whitening**2, axis=0)
        precision = precision if diagonal else jnp.diag(precision)
    found = Expected(r[:, 0], precision - cross_products(loads, loads, like))
    if x is None:
        return found
    own = stacked(x.loads)
    return found._replace(x=x.mean, cov=matmul(own.T, own), cross=-matmul(loads.T, own))


def _tied_changes(
    steps: list[Regression], labels: Int[np.ndarray, "K rows k"], noises: list[Noise]
) -> Float[Array, "K rows k"]:
    """One least squares for all the regimes, whose regressions lie along a block diagonal."""
    own = np.eye(len(steps), dtype=bool)[:, None, :, None]
    table = np.where(own, labels[:, :, None], HELD)
    noise = block_diag(*noises) if noises[0].ndim == 2 else jnp.concatenate(noises)
    whole = Regression(*(block_diag(*parts) for parts in zip(*steps, strict=True)))
    change = whole.change(table.reshape(len(noise), -1), noise)
    return change.reshape(table.shape).sum(axis=2)


@dataclasses.dataclass(frozen=True)
class SwitchingFamily(Family):
    """The steps under `inference`. `linear` has what is learned in any of the regimes."""

    inference: Variational
    linear: LinearGaussianFamily
    chain: tuple[str, ...]
    """Those of the chain's quantities that are learned."""

    exact: ClassVar[bool] = False
    tolerance: ClassVar[float] = 0.1
    """The bound is many nats below the likelihood, and its last tenth takes most iterations."""

    @classmethod
    def of(cls, model: SwitchingLinearGaussian, inference: Method | None) -> Self:
        """Refuse the constraints that the updates cannot keep."""
        if not isinstance(inference, Variational):
            raise InputError(
                "EM has no exact E-step for a switching model, so it needs "
                "inference=dx.Variational(). For L-BFGS, leave out method= and pass "
                "inference=dx.GPB(2)."
            )
        return cls(inference, *regime_families(model))

    def _statistics(
        self, equation: Equation, misfits: Misfits, pairs: Variables, probs: Array, data: Data
    ) -> Statistics:
        steps = {START: slice(1), TRANSITION: slice(1, None), EMISSION: slice(None)}[equation]
        misfits, pairs, probs = jax.tree.map(lambda x: x[steps], (misfits, pairs, probs))
        earlier = jax.tree.map(lambda x: x[..., x.shape[-1] // 2 :], pairs)
        given, x = (own_states(pairs),) * 2 if equation == EMISSION else (pairs, earlier)
        x = x if equation.matrix in self.linear.learned else None
        known = self.linear.known_regressors(equation, len(probs), data)

        def of_regime(misfits: Misfits, weights: Array) -> Statistics:
            found = _expected(misfits, given, x, weights, equation.noise in self.linear.diagonal)
            return Statistics.of(found, known, weights)

        return jax.vmap(of_regime, 1)(misfits, probs)

    def sums(self, terms: Terms, factors: Factors, data: Data) -> Sums:
        """The statistics of one series under these two chains."""
        equations = {}
        for equation in EQUATIONS:
            if set(equation) & set(self.linear.learned):
                misfits = terms.readings if equation == EMISSION else terms.moves
                given = misfits, factors.pairs, factors.probs, data
                equations[equation.noise] = self._statistics(equation, *given)
        moves = jnp.sum(factors.counts.probs.values, axis=0)
        return Sums(factors.probs[0], moves, equations)

    def expect(self, model: SwitchingLinearGaussian, data: Data) -> tuple[Sums, Float[Array, ""]]:
        """The statistics under the approximation, and its bound."""
        terms, _, summit, evidence = approximate(self.inference, model, data)
        return self.sums(terms, summit.factors, data), evidence.log_likelihood

    def pool(self, statistics: Sums) -> Sums:
        """Each regime's sums about its means over all the series."""
        first, moves, equations = statistics
        pooled = {name: jax.vmap(Statistics.pooled, 1)(each) for name, each in equations.items()}
        return Sums(first.sum(axis=0), moves.sum(axis=0), pooled)

    def _labels(
        self, model: SwitchingLinearGaussian, names: list[str], regimes: list[Any], rows: int
    ) -> list[Int[np.ndarray, "K rows _"]]:
        """A number for each learned coefficient, which a shared one has in every regime."""
        labels, count = [], 0
        for name in names:
            own = labels_of([getattr(regime, name) for regime in regimes], rows)
            own = np.stack(own if name in model.switching else own[:1] * len(own))
            labels.append(np.where(own == HELD, HELD, own + count))
            count += own.max() + 1
        return labels

    def _raws(
        self, model: SwitchingLinearGaussian, equation: Equation, stack: Statistics
    ) -> dict[str, Array]:
        """The new stored numbers of each field of one equation."""
        learned = [name for name in equation if name in self.linear.learned]
        if not {*learned, equation.noise} & {*model.switching}:
            return self.linear.raws(wrapped_regime(model, 0), equation, stack.pooled())
        regimes = [wrapped_regime(model, k) for k in range(model.num_regimes)]
        each = [jax.tree.map(lambda x, k=k: x[k], stack) for k in range(model.num_regimes)]
        noises = [self.linear.noise(regime, equation, stack.r[0]) for regime in regimes]
        steps, raws = list(map(Regression.of, each, noises, strict=False)), {}
        changes = jnp.zeros_like(stack.rz)
        if names := [name for name in learned if name != equation.noise]:
            pieces = self._labels(model, names, regimes, len(noises[0]))
            labels = np.concatenate(pieces, axis=2)
            if {*names} <= {*model.switching}:
                changes = jnp.stack(
                    list(map(Regression.change, steps, labels, noises, strict=False))
                )
            else:
                changes = _tied_changes(steps, labels, noises)
            ends = np.cumsum([piece.shape[2] for piece in pieces[:-1]])
            for name, change in zip(names, jnp.split(changes, ends, axis=2), strict=True):
                parameter = getattr(model, name)
                change = change if getattr(regimes[0], name).shape else change[:, 0, 0]
                change = change if name in model.switching else change[0]
                raws[name] = parameter.raw + change.reshape(parameter.shape)
        if equation.noise in learned:
            best = list(map(best_noise, each, noises, steps, changes, strict=False))
            own: list[ArrayParameter] = [getattr(regime, equation.noise) for regime in regimes]
            if equation.noise in model.switching:
                raws[equation.noise] = jnp.stack(list(map(raw_noise, own, best, strict=False)))
            else:
                # `best_noise` moves a regime of less than one step only that share of the way.
                shares = ratio(jnp.maximum(stack.steps, 1), stack.steps.sum())
                change = jnp.tensordot(
                    shares, jnp.stack(best) - noises[0][None], 1, precision="highest"
                )
                raws[equation.noise] = raw_noise(own[0], noises[0] + change)
        return raws

    def _with_chain(self, model: SwitchingLinearGaussian, sums: Sums) -> SwitchingLinearGaussian:
        counts: dict[str, Array] = dict(zip(CHAIN, sums[:2], strict=True))
        tied = isinstance(model.initial_probs, Start)
        if not tied and all(takes_counts(getattr(model, name)) for name in self.chain):
            moved = {name: from_counts(getattr(model, name), counts[name]) for name in self.chain}
            return with_raws(model, {name: parameter.raw for name, parameter in moved.items()})

        def height(model: SwitchingLinearGaussian) -> Array:
            plain, dtype = paramax.unwrap(model), sums.first.dtype
            pairs = [(sums.first, plain.first_probs(dtype))]
            if "transition_matrix" in self.chain:
                pairs.append((sums.moves, plain.transition_probs(None, dtype)))
            return sum(jnp.sum(jnp.where(n > 0, n * safe_log(p), 0)) for n, p in pairs)  # pyright: ignore

        return ascend(height, model, self.chain)

    def maximise(self, model: SwitchingLinearGaussian, statistics: Sums) -> SwitchingLinearGaussian:
        """The model after each equation's regressions, and with the chain's expected moves."""
        raws = {}
        for equation in EQUATIONS:
            if equation.noise in statistics.equations:
                raws |= self._raws(model, equation, statistics.equations[equation.noise])
        model = with_raws(model, raws)
        return self._with_chain(model, statistics) if self.chain else model
