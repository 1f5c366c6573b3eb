"""The Kalman filter's online step, which like its passes does no work twice.

Fixed noise is factored once. Under fixed matrices the gain is reused once it has settled,
until a different set of sensors is present.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from dynax.core.system import Affine
from dynax.core.time_variation import at_step, is_per_step
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.filtering import FilterPass, Series
from dynax.inference.gaussian.flat import flat_product
from dynax.inference.gaussian.kalman import KalmanState, as_linear, check_sensor_count
from dynax.inference.gaussian.spread import (
    Gain,
    Spread,
    predict_spread,
    update_mean,
    update_spread,
)
from dynax.inference.method import Method
from dynax.inference.stepper import Position, Stepper
from dynax.models.base import StateSpaceModel
from dynax.models.equations import EMISSION, TRANSITION
from dynax.models.linear_gaussian import LinearGaussian
from dynax.numerics.algebra import product
from dynax.numerics.recursion import Watch
from dynax.numerics.roots import checked_covariance, covariance_root, triangular_root


class Memo(NamedTuple):
    """The last step's gain, the sensors that it was for, and how long it has stood still."""

    gain: Gain
    present: Bool[Array, " m"]
    watch: Watch


class KalmanStepper(Stepper):
    """`Kalman.predict` and `Kalman.update` in one, with no derivatives."""

    fixed: FilterPass | None
    """`F`, the root of `Q`, `H` and `R`, if none of them varies."""
    slack: float = eqx.field(static=True)

    def __init__(self, method: Method, model: StateSpaceModel, dtype: Any) -> None:
        model = as_linear(model)
        self.method, self.model, self.slack = method, model, model.slack(dtype)
        equations = fixed_equations(model, dtype)
        self.fixed = None if equations is None else _factored(*equations, self.slack)

    def first_memo(self, state: KalmanState) -> Memo | None:
        """The memo that knows nothing."""
        if self.fixed is None:
            return None
        H, R, spread = self.fixed.constants["H"], self.fixed.constants["R"], state.belief.spread
        present = jnp.zeros(len(H), bool)
        gain = jax.eval_shape(update_spread, spread, H, R, present)[1]
        gain = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), gain)
        return Memo(gain, present, Watch.start(self.fixed, spread))

    def advance(self, before: Position, y: Float[Array, " m"], u: PyTree | None) -> Position:
        """The position one step later, once `y` is seen."""
        transition, emission, y, present = self._given(before, y, u)
        matrices, memo = self.fixed or _factored(transition, emission, self.slack), before.memo
        F, Q, H, R = (matrices.constants[name] for name in "FQHR")
        # `product` keeps a step of some tens of states in one kernel.
        predicted = predict_spread(before.state.belief.spread, F, Q, multiply=product)[0]
        (root, flat), gain, _ = update_spread(predicted, H, R, present)
        mean, _, log_density = update_mean(transition.mean(before.mean), gain, y)
        spread = Spread(root if flat is None else triangular_root(root), flat)
        infinite = None if flat is None else flat_product(flat.T, flat)
        after = Belief(mean, spread, product(root.T, root), infinite)
        settled = before.settled
        if memo is not None:
            watch, settled = memo.watch.after(matrices, predicted, jnp.all(present == memo.present))
            memo = Memo(gain, present, watch)
        log_density = jnp.where(jnp.all(jnp.isfinite(after.finite)), log_density, jnp.nan)
        return before.next(log_density, KalmanState(after, before.t + 1), settled, memo)

    def coast(self, before: Position, y: Float[Array, " m"], u: PyTree | None) -> Position:
        """`advance` with the settled gain, which holds only for the same sensors."""
        (transition, _, y, present), memo = self._given(before, y, u), before.memo
        mean, _, log_density = update_mean(transition.mean(before.mean), memo.gain, y)
        state = KalmanState(before.state.belief._replace(mean=mean), before.t + 1)
        log_density = jnp.where(jnp.all(present == memo.present), log_density, jnp.nan)
        return before.next(log_density, state, before.settled, memo)

    def _given(
        self, before: Position, y: Array, u: PyTree | None
    ) -> tuple[Affine, Affine, Float[Array, " m"], Bool[Array, " m"]]:
        """The step's equations, `y` less its offset, and which of its entries are present."""
        transition, emission = _equations(at_step(as_linear(self.model), before.t + 1), u, y.dtype)
        check_sensor_count(y, emission.matrix)
        series = Series.of(y[None], emission.offset)
        return transition, emission, series.y[0], series.present[0]


def _equations(model: LinearGaussian, u: PyTree | None, dtype: Any) -> tuple[Affine, Affine]:
    return model.one_step(TRANSITION, u, dtype), model.one_step(EMISSION, u, dtype)


def fixed_equations(model: LinearGaussian, dtype: Any) -> tuple[Affine, Affine] | None:
    """The transition and the emission less their offsets, or None if they vary even so."""
    if any(is_per_step(q) or callable(q) for q in (model.F, model.Q, model.H, model.R)):
        return None
    bare = eqx.tree_at(
        lambda m: (m.b, m.B, m.d, m.D), model, (None,) * 4, is_leaf=lambda x: x is None
    )
    return _equations(bare, None, dtype)


def _factored(transition: Affine, emission: Affine, slack: float) -> FilterPass:
    Q, R = covariance_root(transition.noise, slack), checked_covariance(emission.noise, slack)
    return FilterPass({"F": transition.matrix, "Q": Q, "H": emission.matrix, "R": R}, "gains")
