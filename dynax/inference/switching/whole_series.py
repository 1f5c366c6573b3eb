"""A switching linear model's arrays for a whole series, and the way on from its end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from dynax.core.data import Data
from dynax.core.results import Forecast, Moments
from dynax.core.system import Affine, Prior, System
from dynax.core.time_variation import PerStep
from dynax.inference.evidence import Evidence
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.kalman import check_sensor_count
from dynax.inference.looping import over_time
from dynax.inference.switching.collapsing import IMM
from dynax.inference.switching.mixtures import each
from dynax.inference.switching.state import SwitchingState
from dynax.models.base import StateSpaceModel
from dynax.models.equations import EMISSION, TRANSITION
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.numerics.algebra import as_matrix
from dynax.numerics.windows import window


def _with_offset(equation: Affine) -> Affine:
    zeros = jnp.zeros_like(equation.matrix[..., 0])
    return equation._replace(offset=zeros) if equation.offset is None else equation


class Equations(NamedTuple):
    """Both equations of each step, in arrays that lead with T, and then with K if there is one.

    The first state's distribution stands as step 0's transition, with a matrix of zeros.
    """

    transitions: Affine
    emissions: Affine

    @classmethod
    def of(cls, model: SwitchingLinearGaussian, data: Data) -> Equations:
        """Those of every regime."""
        model.check_inputs_are_read(data.inputs)
        (setting, varying), dtype, steps = over_time(model, data), data.y.dtype, len(data.y)

        def over(equation: Any, first: int) -> Affine:
            def of_step(row: PyTree) -> Affine:
                now: Any = setting(row)
                return _with_offset(now.model.one_step(equation, now.u, dtype))

            return jax.vmap(of_step, axis_size=steps - first)(window(varying, first, steps - first))

        (means, covs, _), moves = model.priors(dtype), over(TRANSITION, 1)
        start = Affine(jnp.zeros((1, *moves.matrix.shape[1:]), dtype), covs[None], means[None])
        if start.noise.ndim != moves.noise.ndim:
            full = jax.vmap(jax.vmap(as_matrix))
            start, moves = (x._replace(noise=full(x.noise)) for x in (start, moves))
        emissions = over(EMISSION, 0)
        check_sensor_count(data.y, emissions.matrix)
        return cls(jax.tree.map(lambda *both: jnp.concatenate(both), start, moves), emissions)

    def along(self, path: Int[Array, " T"]) -> Equations:
        """Those of one regime at each step."""
        return jax.tree.map(lambda x: jax.vmap(lambda own, k: own[k])(x, path), self)

    def system(self, slack: float) -> System:
        """The linear model, if there is one regime at each step."""
        _, P0, m0 = (x[0] for x in self.transitions)
        F, Q, b, H, R, d = map(PerStep, (*self.transitions, *self.emissions))
        return System(F, Q, b, H, R, d, m0, P0, (), slack)


def state_of(
    log_probs: Float[Array, " K"], moments: Moments, step: Array, slack: float
) -> SwitchingState:
    """The state with one Gaussian for each regime."""
    beliefs = each(lambda own: belief.start(Prior(own.mean, own.cov, ()), slack), moments)
    table = jax.tree.map(lambda x: x[:, None], beliefs)
    return SwitchingState.of(log_probs[:, None], table, step, ())


class _Onward(IMM):
    ahead: Any = None

    def predict_next(self, model: StateSpaceModel, data: Data) -> tuple[SwitchingState, Evidence]:
        return self.ahead


def forecast_from(
    model: StateSpaceModel, data: Data, steps: int, predicted: SwitchingState, found: Evidence
) -> tuple[Forecast, Evidence]:
    """The forecast from the step after the data. With nothing to observe, IMM's are exact."""
    return _Onward(ahead=(predicted, found)).forecast(model, data, steps)
