# The public names. `__init__.py` reads this file, and imports each on its first use.

import typing

from . import datasets, nn, plot
from .api.components import components
from .api.decoding import pair_posteriors, viterbi
from .api.fitting import fit, fit_each
from .api.identifying import identify
from .api.log_density import LogDensity, log_density
from .api.mcmc import mcmc
from .api.online import Online
from .api.ready_switching import switching
from .api.resuming import resume
from .api.spectral import spectral
from .api.stays import expected_durations
from .api.verbs import filter, forecast, log_likelihood, sample_posterior, simulate, smooth
from .core.categorical import Categorical
from .core.distributions import (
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
from .core.distributions.independent import Independent
from .core.distributions.mixture import Mixture
from .core.errors import InferenceError, InputError
from .core.frames.spacing import time_steps
from .core.many_results import Posteriors
from .core.parameters import (
    covariance,
    free,
    interval,
    invertible,
    positive,
    simplex,
    stable,
    unwrap,
)
from .core.regimes import RegimePosterior, Regimes
from .core.results import Forecast, Moments, Posterior
from .core.sequences import Sequences
from .core.time_variation import per_step
from .diagnostics.chi_squared import ChiSquared
from .diagnostics.diagnosis import Diagnosis, diagnose
from .diagnostics.innovations import Innovations, innovations
from .diagnostics.nees import nees
from .diagnostics.pseudo import pseudo_residuals
from .diagnostics.steady_state import SteadyState, steady_state
from .diagnostics.whiteness import autocorrelation, ljung_box
from .inference.discrete.method import ForwardBackward
from .inference.discrete.mixtures import RegimeForecast
from .inference.ensemble.enkf import EnKF
from .inference.ensemble.localisation import Localisation
from .inference.failures import CollapseWarning
from .inference.gaussian.kalman import Kalman, KalmanState
from .inference.gaussian.nonlinear.filters import EKF, UKF
from .inference.gaussian.nonlinear.iterated import IteratedSmoother
from .inference.method import Method
from .inference.particle.method import ParticleFilter
from .inference.particle.results import ParticlePosterior
from .inference.switching.collapsing import GPB, IMM
from .inference.switching.particles.method import RBPF
from .inference.switching.results import SwitchingPosterior
from .inference.variational.method import Variational
from .learning.amortised.method import Amortised, AmortisedPosterior
from .learning.em.method import EM
from .learning.mcmc.result import Chains, MixingWarning
from .learning.mcmc.samplers import ParticleGibbs
from .learning.result import Fit
from .models.base import StateSpaceModel
from .models.discrete.autoregressive_hmm import AutoregressiveHMM
from .models.discrete.base import DiscreteModel
from .models.discrete.covariates import with_covariates
from .models.discrete.factorial import FactorialHMM
from .models.discrete.hmm import HMM
from .models.discrete.hsmm import HSMM
from .models.linear_gaussian import LinearGaussian
from .models.nonlinear_gaussian import NonlinearGaussian
from .models.parametric import parametric
from .models.ready.arima import arima
from .models.ready.continuous import discretise, linear_sde
from .models.ready.factorial import factorial_hmm
from .models.ready.factors import dynamic_factors
from .models.ready.hmm import hmm
from .models.ready.hsmm import hsmm
from .models.ready.markov_switching import markov_switching
from .models.ready.motion import constant_acceleration, constant_velocity
from .models.ready.regression import regression
from .models.ready.seasonal import seasonal
from .models.ready.structural import cycle, level, noise, trend
from .models.ready.volatility import stochastic_volatility
from .models.starts import diffuse, stationary
from .models.switching.base import RegimeState
from .models.switching.general import Switching
from .models.switching.linear import SwitchingLinearGaussian
from .models.switching.sharing import per_regime, shared
from .storage.files import load, save

_widened: typing.Any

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
