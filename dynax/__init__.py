"""Differentiable state-space inference in JAX."""

from dynax import datasets, plot
from dynax.api.components import components
from dynax.api.fitting import fit, fit_each
from dynax.api.identifying import identify
from dynax.api.log_density import LogDensity, log_density
from dynax.api.mcmc import mcmc
from dynax.api.online import Online
from dynax.api.resuming import resume
from dynax.api.verbs import filter, forecast, log_likelihood, sample_posterior, simulate, smooth
from dynax.core.distributions import MultivariateNormal, Normal, Poisson
from dynax.core.errors import InferenceError, InputError
from dynax.core.frames.spacing import time_steps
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
from dynax.diagnostics.chi_squared import ChiSquared
from dynax.diagnostics.diagnosis import Diagnosis, diagnose
from dynax.diagnostics.innovations import Innovations, innovations
from dynax.diagnostics.nees import nees
from dynax.diagnostics.steady_state import SteadyState, steady_state
from dynax.diagnostics.whiteness import autocorrelation, ljung_box
from dynax.inference.ensemble.enkf import EnKF
from dynax.inference.ensemble.localisation import Localisation
from dynax.inference.failures import CollapseWarning
from dynax.inference.gaussian.kalman import Kalman, KalmanState
from dynax.inference.gaussian.nonlinear.filters import EKF, UKF
from dynax.inference.gaussian.nonlinear.iterated import IteratedSmoother
from dynax.inference.method import Method
from dynax.inference.particle.method import ParticleFilter
from dynax.inference.particle.results import ParticlePosterior
from dynax.learning.em.method import EM
from dynax.learning.mcmc.result import Chains, MixingWarning
from dynax.learning.mcmc.samplers import ParticleGibbs
from dynax.learning.result import Fit
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.nonlinear_gaussian import NonlinearGaussian
from dynax.models.parametric import parametric
from dynax.models.ready.arima import arima
from dynax.models.ready.continuous import discretise, linear_sde
from dynax.models.ready.factors import dynamic_factors
from dynax.models.ready.motion import constant_acceleration, constant_velocity
from dynax.models.ready.regression import regression
from dynax.models.ready.seasonal import seasonal
from dynax.models.ready.structural import cycle, level, noise, trend
from dynax.models.ready.volatility import stochastic_volatility
from dynax.models.starts import diffuse, stationary
from dynax.storage.files import load, save

__all__ = [
    "EKF",
    "EM",
    "UKF",
    "Chains",
    "ChiSquared",
    "CollapseWarning",
    "Diagnosis",
    "EnKF",
    "Fit",
    "Forecast",
    "InferenceError",
    "Innovations",
    "InputError",
    "IteratedSmoother",
    "Kalman",
    "KalmanState",
    "LinearGaussian",
    "Localisation",
    "LogDensity",
    "Method",
    "MixingWarning",
    "Moments",
    "MultivariateNormal",
    "NonlinearGaussian",
    "Normal",
    "Online",
    "ParticleFilter",
    "ParticleGibbs",
    "ParticlePosterior",
    "Poisson",
    "Posterior",
    "Posteriors",
    "Sequences",
    "StateSpaceModel",
    "SteadyState",
    "arima",
    "autocorrelation",
    "components",
    "constant_acceleration",
    "constant_velocity",
    "covariance",
    "cycle",
    "datasets",
    "diagnose",
    "diffuse",
    "discretise",
    "dynamic_factors",
    "filter",
    "fit",
    "fit_each",
    "forecast",
    "free",
    "identify",
    "innovations",
    "interval",
    "invertible",
    "level",
    "linear_sde",
    "ljung_box",
    "load",
    "log_density",
    "log_likelihood",
    "mcmc",
    "nees",
    "noise",
    "parametric",
    "per_step",
    "plot",
    "positive",
    "regression",
    "resume",
    "sample_posterior",
    "save",
    "seasonal",
    "simplex",
    "simulate",
    "smooth",
    "stable",
    "stationary",
    "steady_state",
    "stochastic_volatility",
    "time_steps",
    "trend",
    "unwrap",
]
