"""Differentiable state-space inference in JAX."""

from dynax import datasets
from dynax.api.components import components
from dynax.api.fitting import fit, fit_each
from dynax.api.verbs import filter, forecast, log_likelihood, sample_posterior, simulate, smooth
from dynax.core.distributions import MultivariateNormal, Normal
from dynax.core.errors import InferenceError, InputError
from dynax.core.many_results import Posteriors
from dynax.core.parameters import (
    covariance,
    free,
    interval,
    invertible,
    positive,
    simplex,
    stable,
    unwrap,
)
from dynax.core.results import Forecast, Moments, Posterior
from dynax.core.sequences import Sequences
from dynax.core.time_variation import per_step
from dynax.inference.gaussian.kalman import Kalman, KalmanState
from dynax.inference.method import Method
from dynax.learning.result import Fit
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.parametric import parametric
from dynax.models.ready.arima import arima
from dynax.models.ready.continuous import discretise, linear_sde
from dynax.models.ready.factors import dynamic_factors
from dynax.models.ready.motion import constant_acceleration, constant_velocity
from dynax.models.ready.regression import regression
from dynax.models.ready.seasonal import seasonal
from dynax.models.ready.structural import cycle, level, noise, trend
from dynax.models.starts import diffuse, stationary

__all__ = [
    "Fit",
    "Forecast",
    "InferenceError",
    "InputError",
    "Kalman",
    "KalmanState",
    "LinearGaussian",
    "Method",
    "Moments",
    "MultivariateNormal",
    "Normal",
    "Posterior",
    "Posteriors",
    "Sequences",
    "StateSpaceModel",
    "arima",
    "components",
    "constant_acceleration",
    "constant_velocity",
    "covariance",
    "cycle",
    "datasets",
    "diffuse",
    "discretise",
    "dynamic_factors",
    "filter",
    "fit",
    "fit_each",
    "forecast",
    "free",
    "interval",
    "invertible",
    "level",
    "linear_sde",
    "log_likelihood",
    "noise",
    "parametric",
    "per_step",
    "positive",
    "regression",
    "sample_posterior",
    "seasonal",
    "simplex",
    "simulate",
    "smooth",
    "stable",
    "stationary",
    "trend",
    "unwrap",
]
