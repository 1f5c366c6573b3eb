"""Differentiable state-space inference in JAX."""

from dynax import datasets, nn, plot
from dynax.api.components import components
from dynax.api.decoding import pair_posteriors, viterbi
from dynax.api.fitting import fit, fit_each
from dynax.api.identifying import identify
from dynax.api.log_density import LogDensity, log_density
from dynax.api.mcmc import mcmc
from dynax.api.online import Online
from dynax.api.ready_switching import switching
from dynax.api.resuming import resume
from dynax.api.spectral import spectral
from dynax.api.stays import expected_durations
from dynax.api.verbs import filter, forecast, log_likelihood, sample_posterior, simulate, smooth
from dynax.core.categorical import Categorical
from dynax.core.distributions import (
    Bernoulli,
    Gamma,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    SplineDensity,
    StudentT,
    VonMises,
)
from dynax.core.distributions.independent import Independent
from dynax.core.distributions.mixture import Mixture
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
from dynax.core.regimes import RegimePosterior, Regimes
from dynax.core.results import Forecast, Moments, Posterior
from dynax.core.sequences import Sequences
from dynax.core.time_variation import per_step
from dynax.diagnostics.chi_squared import ChiSquared
from dynax.diagnostics.diagnosis import Diagnosis, diagnose
from dynax.diagnostics.innovations import Innovations, innovations
from dynax.diagnostics.nees import nees
from dynax.diagnostics.pseudo import pseudo_residuals
from dynax.diagnostics.steady_state import SteadyState, steady_state
from dynax.diagnostics.whiteness import autocorrelation, ljung_box
from dynax.inference.discrete.method import ForwardBackward
from dynax.inference.discrete.mixtures import RegimeForecast
from dynax.inference.ensemble.enkf import EnKF
from dynax.inference.ensemble.localisation import Localisation
from dynax.inference.failures import CollapseWarning
from dynax.inference.gaussian.kalman import Kalman, KalmanState
from dynax.inference.gaussian.nonlinear.filters import EKF, UKF
from dynax.inference.gaussian.nonlinear.iterated import IteratedSmoother
from dynax.inference.method import Method
from dynax.inference.particle.method import ParticleFilter
from dynax.inference.particle.results import ParticlePosterior
from dynax.inference.switching.collapsing import GPB, IMM
from dynax.inference.switching.particles.method import RBPF
from dynax.inference.switching.results import SwitchingPosterior
from dynax.inference.variational.method import Variational
from dynax.learning.amortised.method import Amortised, AmortisedPosterior
from dynax.learning.em.method import EM
from dynax.learning.mcmc.result import Chains, MixingWarning
from dynax.learning.mcmc.samplers import ParticleGibbs
from dynax.learning.result import Fit
from dynax.models.base import StateSpaceModel
from dynax.models.discrete.autoregressive_hmm import AutoregressiveHMM
from dynax.models.discrete.base import DiscreteModel
from dynax.models.discrete.covariates import with_covariates
from dynax.models.discrete.factorial import FactorialHMM
from dynax.models.discrete.hmm import HMM
from dynax.models.discrete.hsmm import HSMM
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.nonlinear_gaussian import NonlinearGaussian
from dynax.models.parametric import parametric
from dynax.models.ready.arima import arima
from dynax.models.ready.continuous import discretise, linear_sde
from dynax.models.ready.factorial import factorial_hmm
from dynax.models.ready.factors import dynamic_factors
from dynax.models.ready.hmm import hmm
from dynax.models.ready.hsmm import hsmm
from dynax.models.ready.markov_switching import markov_switching
from dynax.models.ready.motion import constant_acceleration, constant_velocity
from dynax.models.ready.regression import regression
from dynax.models.ready.seasonal import seasonal
from dynax.models.ready.structural import cycle, level, noise, trend
from dynax.models.ready.volatility import stochastic_volatility
from dynax.models.starts import diffuse, stationary
from dynax.models.switching.base import RegimeState
from dynax.models.switching.general import Switching
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.models.switching.sharing import per_regime, shared
from dynax.storage.files import load, save

__all__ = [
    "EKF",
    "EM",
    "GPB",
    "HMM",
    "HSMM",
    "IMM",
    "RBPF",
    "UKF",
    "Amortised",
    "AmortisedPosterior",
    "AutoregressiveHMM",
    "Bernoulli",
    "Categorical",
    "Chains",
    "ChiSquared",
    "CollapseWarning",
    "Diagnosis",
    "DiscreteModel",
    "EnKF",
    "FactorialHMM",
    "Fit",
    "Forecast",
    "ForwardBackward",
    "Gamma",
    "Independent",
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
    "Mixture",
    "Moments",
    "MultivariateNormal",
    "NegativeBinomial",
    "NonlinearGaussian",
    "Normal",
    "Online",
    "ParticleFilter",
    "ParticleGibbs",
    "ParticlePosterior",
    "Poisson",
    "Posterior",
    "Posteriors",
    "RegimeForecast",
    "RegimePosterior",
    "RegimeState",
    "Regimes",
    "Sequences",
    "SplineDensity",
    "StateSpaceModel",
    "SteadyState",
    "StudentT",
    "Switching",
    "SwitchingLinearGaussian",
    "SwitchingPosterior",
    "Variational",
    "VonMises",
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
    "expected_durations",
    "factorial_hmm",
    "filter",
    "fit",
    "fit_each",
    "forecast",
    "free",
    "hmm",
    "hsmm",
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
    "markov_switching",
    "mcmc",
    "nees",
    "nn",
    "noise",
    "pair_posteriors",
    "parametric",
    "per_regime",
    "per_step",
    "plot",
    "positive",
    "pseudo_residuals",
    "regression",
    "resume",
    "sample_posterior",
    "save",
    "seasonal",
    "shared",
    "simplex",
    "simulate",
    "smooth",
    "spectral",
    "stable",
    "stationary",
    "steady_state",
    "stochastic_volatility",
    "switching",
    "time_steps",
    "trend",
    "unwrap",
    "viterbi",
    "with_covariates",
]
