"""The exact method for models with finitely many states."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.core.regimes import RegimePosterior
from dynax.core.results import Forecast, Moments
from dynax.core.time_variation import at_step, is_per_step
from dynax.inference.advice import mismatch
from dynax.inference.checked import CheckedMethod, setting_at
from dynax.inference.discrete import forecasting, logarithms, passes, paths
from dynax.inference.discrete.odds import Odds, log_emissions
from dynax.inference.discrete.trellis import Trellis, pasts_of
from dynax.inference.discrete.truncation import excess, vouched, vouched_whole
from dynax.inference.evidence import TRUNCATED, Evidence
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.base import DiscreteModel
from dynax.models.discrete.hsmm import HSMM
from dynax.models.discrete.under_way import UnderWay
from dynax.numerics.algebra import take
from dynax.numerics.chunking import where_rows
from dynax.numerics.scan import fused_scan
from dynax.numerics.semirings import LOG_SUM, finite_max, log_sum, safe_log
from dynax.numerics.windows import row


def _discrete(model: StateSpaceModel) -> DiscreteModel:
    if not isinstance(model, DiscreteModel):
        raise mismatch("ForwardBackward", "a model with finitely many states", model)
    return model


def _at(model: StateSpaceModel, step: Array, u: PyTree, like: Array) -> tuple[DiscreteModel, Any]:
    now = setting_at(model, step, u, like.dtype)
    return _discrete(now.model), now.u


def _moved(model: DiscreteModel, u: PyTree | None, state: Odds) -> Odds:
    moves = jax.tree.map(safe_log, cast(model.moves(u), state.log_probs.dtype))
    return Odds(moves.push(LOG_SUM, state.log_probs), state.past, state.step + 1)


def _posterior(model: Any, probs: Array, found: Evidence) -> tuple[RegimePosterior, Evidence]:
    seen = jax.vmap(lambda row: model.regime_probs(row))(probs)
    return RegimePosterior(seen, found.log_likelihood), found


class ForwardBackward(CheckedMethod):
    """Exact inference for an `HMM` and every other model with finitely many states.

    No answer is changed by underflow. With `parallel`, a series of T steps takes log T rounds
    of wide operations, which suits one long series on an accelerator.
    """

    parallel: bool = eqx.field(default=False, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if not isinstance(self.parallel, bool):
            raise InputError(f"parallel must be True or False, not {self.parallel!r}.")

    @property
    def finds_impossible(self) -> bool:
        """True, as nothing is lost to underflow."""
        return True

    def _init(self, model: StateSpaceModel, like: Array) -> Odds:
        model, u = _at(model, jnp.int32(0), None, like)
        model.check_stepwise()
        return Odds.first(model, u, like.dtype)

    def _predict(self, model: StateSpaceModel, state: Odds, u: PyTree | None) -> Odds:
        model, u = _at(model, state.step + 1, u, state.log_probs)
        model.check_stepwise()
        return _moved(model, u, state)

    def _update(
        self, model: StateSpaceModel, state: Odds, y: Array, u: PyTree | None
    ) -> tuple[Odds, Float[Array, ""]]:
        (model, u), past = _at(model, state.step, u, state.log_probs), state.past
        model.check_stepwise()
        y = y.astype(state.log_probs.dtype)
        emissions = log_emissions(model, y, u, past)
        shift = finite_max(emissions, 0)[0]
        joint = state.log_probs + (emissions - shift)
        if past is not None:
            past = jnp.concatenate([model.remembered(y, u)[None], past[:-1]])
        return Odds(joint - log_sum(joint), past, state.step), log_sum(joint) + shift

    def _observe(self, model: StateSpaceModel, state: Odds, u: PyTree | None) -> Moments:
        model, u = _at(model, state.step, u, state.log_probs)
        return forecasting.observe(model, state, u)

    def first_state(self, model: StateSpaceModel, data: Data) -> Odds:
        """The first odds, which may depend on the first input."""
        first = jnp.int32(0)
        return Odds.first(*_at(model, first, row(data.inputs, first), data.y), data.y.dtype)

    def trellis(self, model: StateSpaceModel, data: Data) -> Trellis:
        """The model and the data, as the passes read them."""
        return Trellis.of(_discrete(model), data, self.first_state(model, data))

    def evidence(self, model: StateSpaceModel, data: Data) -> Evidence:
        """The log-likelihood."""
        trellis = self.trellis(model, data)
        return vouched_whole(
            model, trellis, self.parallel, None, passes.evidence(trellis, self.parallel)
        )[1]

    def filter(self, model: StateSpaceModel, data: Data) -> tuple[Any, Evidence]:
        """Each regime's probability given the observations up to its step."""
        trellis = self.trellis(model, data)
        probs, found = passes.filtered(trellis, self.parallel)

        def doubt(generous: Trellis) -> Array:
            others, more = passes.filtered(generous, self.parallel)
            changes = where_rows(trellis.real, jnp.abs(others - probs), 0)
            return jnp.maximum(excess(more, found), jnp.max(jnp.nan_to_num(changes)))

        return vouched(model, trellis, doubt, *_posterior(model, probs, found))

    def smooth_from(self, model: StateSpaceModel, data: Data, state: Odds) -> tuple[Any, Evidence]:
        """Each regime's probability given all the observations."""
        trellis = Trellis.of(_discrete(model), data, state)
        smoothed = _posterior(model, *passes.smoothed(trellis, self.parallel))
        return vouched_whole(model, trellis, self.parallel, *smoothed)

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[Odds, Evidence]:
        """The odds one step past the data, whose inputs reach that far."""
        first, trellis = self.first_state(model, data), self.trellis(model, data)
        found, end = logarithms.forward(trellis, self.parallel, scan=fused_scan), trellis.end
        past = first.past
        if past is not None:
            past = take(pasts_of(_discrete(model), data, past), end)
        last = Odds(take(found.predicted + found.gains, end - 1), past, first.step + end - 1)
        then = _at(at_step(model, end), last.step + 1, row(data.inputs, end), last.log_probs)
        return _moved(*then, last), found.evidence

    def forecast(self, model: StateSpaceModel, data: Data, steps: int) -> tuple[Forecast, Evidence]:
        """The `steps` observations after the data, and the regimes behind them."""
        first, predict = self.first_state(model, data), functools.partial(self.predict_next, model)
        ahead, found = forecasting.forecast(_discrete(model), data, steps, first, predict)
        if not _discrete(model).is_truncated:
            return ahead, found
        # A visit may outgrow the expanded states in the steps ahead, which are so many gaps.
        y = jnp.pad(data.y, ((0, steps), (0, 0)), constant_values=jnp.nan)
        trellis = self.trellis(model, Data(y, data.inputs, jnp.int32(data.end + steps)))
        return vouched_whole(
            model, trellis, self.parallel, ahead, passes.evidence(trellis, self.parallel)
        )

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[Int[Array, "count T"], Evidence]:
        """Draws of the path of regimes given all the observations; -1 if there is none."""
        trellis = self.trellis(model, data)
        drawn, found = paths.sample_paths(trellis, key, count, self.parallel)
        regimes = jax.vmap(jax.vmap(lambda state: _discrete(model).regime(state)))(drawn)
        regimes = jnp.where(jnp.isfinite(found.log_likelihood), regimes, -1)
        return vouched_whole(model, trellis, self.parallel, regimes, found)

    def viterbi(self, model: StateSpaceModel, data: Data) -> tuple[Int[Array, " T"], Evidence]:
        """The most probable path of regimes; -1 throughout if there is none."""
        decoded, start = _discrete(model), self.first_state(model, data)
        # A subclass, as in `resume`, has a start of its own.
        if isinstance(model, HSMM) and (model.is_stationary or type(self) is not ForwardBackward):
            decoded = UnderWay.of(model, start.log_probs)
            start = Odds(decoded.log_first().ravel(), start.past, start.step)
        trellis = Trellis.of(decoded, data, start)
        path, found = paths.best_path(trellis, self.parallel)

        def doubt(generous: Trellis) -> Array:
            change = excess(paths.best_path(generous, self.parallel)[1], found)
            if decoded is model:
                return change
            # The ages that were summed out include those past the last.
            return jnp.where(self.evidence(model, data).sound_steps == TRUNCATED, jnp.inf, change)

        regimes = jax.vmap(lambda state: decoded.regime(state))(path)
        regimes = jnp.where(jnp.isfinite(found.log_likelihood), regimes, -1)
        return vouched(decoded, trellis, doubt, regimes, found)

    def pair_posteriors(
        self, model: StateSpaceModel, data: Data
    ) -> tuple[Float[Array, "T K K"], Evidence]:
        """For each step, the table of the regime before it and its own; zeros for the first."""
        trellis = self.trellis(model, data)
        _, counts, found = passes.expectations(trellis.with_moves_per_step(), self.parallel)
        counts = jax.tree.map(lambda node: node.values, counts, is_leaf=is_per_step)
        pairs = jax.vmap(lambda own: _discrete(model).regime_pairs(own))(counts)
        return vouched_whole(model, trellis, self.parallel, pairs, found)
