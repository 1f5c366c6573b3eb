"""Differentiable state-space inference in JAX."""

from dynax import datasets
from dynax.api.fitting import fit, fit_each
from dynax.api.verbs import filter, forecast, log_likelihood, sample_posterior, simulate, smooth
from dynax.core.distributions import MultivariateNormal, Normal
from dynax.core.errors import InferenceError, InputError
from dynax.core.many_results import Posteriors
from dynax.core.parameters import covariance, free, interval, positive, simplex, stable, unwrap
from dynax.core.results import Forecast, Moments, Posterior
from dynax.core.sequences import Sequences
from dynax.core.time_variation import per_step
from dynax.inference.gaussian.kalman import Kalman, KalmanState
from dynax.inference.method import Method
from dynax.learning.result import Fit
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.parametric import parametric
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
    "covariance",
    "datasets",
    "diffuse",
    "filter",
    "fit",
    "fit_each",
    "forecast",
    "free",
    "interval",
    "log_likelihood",
    "parametric",
    "per_step",
    "positive",
    "sample_posterior",
    "simplex",
    "simulate",
    "smooth",
    "stable",
    "stationary",
    "unwrap",
]
