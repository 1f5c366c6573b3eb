"""The types that a file may name. Nothing else is ever made from a file.

The names here, and those of the fields, are the format, and never change. A new type
takes one line. If a class is reshaped, its entry gets a `Codec` that translates.
A field that a class gains needs a default, which older files then take.
"""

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
from dynax.core.many_results import Posteriors
from dynax.core.regimes import RegimePosterior, Regimes
from dynax.core.results import Forecast, Moments, Posterior
from dynax.core.time_variation import PerStep
from dynax.inference.discrete.mixtures import RegimeForecast
from dynax.inference.discrete.odds import Odds
from dynax.inference.ensemble.ensemble import Ensemble
from dynax.inference.factorial.mean_field import ChainPosterior
from dynax.inference.particle.cloud import Parents, Particles
from dynax.inference.particle.results import ParticleForecast, ParticlePosterior, SampleMoments
from dynax.inference.switching.particles.method import RBPF, RBPFPosterior
from dynax.inference.switching.results import SwitchingMoments, SwitchingPosterior
from dynax.inference.switching.state import SwitchingState
from dynax.inference.switching.variational.passes import VariationalPosterior
from dynax.inference.variational.method import Variational
from dynax.learning.amortised.method import Amortised, AmortisedPosterior
from dynax.learning.amortised.network import Layers, PosteriorNetwork
from dynax.learning.amortised.parts import Dense, Units
from dynax.models.columns import Columns
from dynax.models.discrete.autoregressive_hmm import AutoregressiveHMM
from dynax.models.discrete.covariates import WithCovariates
from dynax.models.discrete.factorial import FactorialHMM
from dynax.models.discrete.hmm import HMM
from dynax.models.discrete.hsmm import HSMM
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.nonlinear_gaussian import NonlinearGaussian
from dynax.models.parametric import Parametric
from dynax.models.ready.arima import Arima
from dynax.models.ready.continuous import LinearSDE
from dynax.models.ready.factorial import UnstartedFactorial
from dynax.models.ready.factors import DynamicFactors
from dynax.models.ready.markov_switching import MarkovSwitching
from dynax.models.ready.motion import Motion
from dynax.models.ready.regression import ParameterRegression, StateRegression
from dynax.models.ready.seasonal import DummySeasonal, TrigonometricSeasonal
from dynax.models.ready.structural import Cycle, Level, Noise, Trend
from dynax.models.ready.volatility import StochasticVolatility
from dynax.models.starts import Start
from dynax.models.switching.base import RegimeState
from dynax.models.switching.general import Switching
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.nn.deep_markov import DeepMarkov, NeuralNormal
from dynax.nn.mamba import Mamba
from dynax.nn.s4d import S4D
from dynax.nn.stack import Block, Stack
from dynax.nn.weights import Affine
from dynax.storage import codecs
from dynax.storage.codecs import Codec, by_fields

TYPES: dict[str, Codec] = {
    "mapping": codecs.MAPPING,
    "Moments": by_fields(Moments),
    "Posterior": by_fields(Posterior),
    "Forecast": by_fields(Forecast),
    "LinearGaussian": by_fields(LinearGaussian),
    "NonlinearGaussian": by_fields(NonlinearGaussian),
    "stochastic_volatility": by_fields(StochasticVolatility),
    "KalmanState": codecs.KALMAN_STATE,
    "Ensemble": by_fields(Ensemble),
    "Particles": by_fields(Particles),
    "parents": by_fields(Parents),
    "Odds": by_fields(Odds),
    "Normal": by_fields(Normal),
    "MultivariateNormal": by_fields(MultivariateNormal),
    "Poisson": by_fields(Poisson),
    "per_step": by_fields(PerStep),
    "start": by_fields(Start),
    "free_tree": codecs.FREE_TREE,
    "parametric": by_fields(Parametric),
    "sum": codecs.SUM,
    "input_columns": by_fields(Columns),
    "level": by_fields(Level),
    "trend": by_fields(Trend),
    "cycle": by_fields(Cycle),
    "noise": by_fields(Noise),
    "dummy_seasonal": by_fields(DummySeasonal),
    "trigonometric_seasonal": by_fields(TrigonometricSeasonal),
    "state_regression": by_fields(StateRegression),
    "parameter_regression": by_fields(ParameterRegression),
    "arima": by_fields(Arima),
    "dynamic_factors": by_fields(DynamicFactors),
    "motion": by_fields(Motion),
    "linear_sde": by_fields(LinearSDE),
    "AutoregressiveHMM": by_fields(AutoregressiveHMM),
    "MarkovSwitching": by_fields(MarkovSwitching),
    "WithCovariates": by_fields(WithCovariates),
    "RegimeForecast": by_fields(RegimeForecast),
    "HSMM": by_fields(HSMM),
    "FactorialHMM": by_fields(FactorialHMM),
    "Bernoulli": by_fields(Bernoulli),
    "Gamma": by_fields(Gamma),
    "StudentT": by_fields(StudentT),
    "VonMises": by_fields(VonMises),
    "NegativeBinomial": by_fields(NegativeBinomial),
    "SplineDensity": by_fields(SplineDensity),
    "Mixture": by_fields(Mixture),
    "Independent": by_fields(Independent),
    "Categorical": by_fields(Categorical),
    "SwitchingLinearGaussian": by_fields(SwitchingLinearGaussian),
    "Switching": by_fields(Switching),
    "SwitchingState": by_fields(SwitchingState),
    "SwitchingPosterior": by_fields(SwitchingPosterior),
    "SwitchingMoments": by_fields(SwitchingMoments),
    "DeepMarkov": by_fields(DeepMarkov),
    "NeuralNormal": by_fields(NeuralNormal),
    "Dense": by_fields(Dense),
    "Units": by_fields(Units),
    "Amortised": by_fields(Amortised),
    "PosteriorNetwork": by_fields(PosteriorNetwork),
    "Layers": by_fields(Layers),
    "HMM": by_fields(HMM),
    "Regimes": by_fields(Regimes),
    "RegimePosterior": by_fields(RegimePosterior),
    "S4D": by_fields(S4D),
    "Mamba": by_fields(Mamba),
    "Stack": by_fields(Stack),
    "Block": by_fields(Block),
    "Affine": by_fields(Affine),
    "RBPF": by_fields(RBPF),
    "Variational": by_fields(Variational),
    "hmm": codecs.UNSTARTED_HMM,
    "hsmm": codecs.UNSTARTED_HSMM,
    "factorial_hmm": by_fields(UnstartedFactorial),
    "switching": codecs.UNSTARTED_SWITCHING,
    "Chains": codecs.CHAINS,
    "Sequences": codecs.SEQUENCES,
    "Posteriors": by_fields(Posteriors),
    "places": codecs.PLACES,
    "RegimeState": by_fields(RegimeState),
    "ParticlePosterior": by_fields(ParticlePosterior),
    "ParticleForecast": by_fields(ParticleForecast),
    "SampleMoments": by_fields(SampleMoments),
    "RBPFPosterior": by_fields(RBPFPosterior),
    "VariationalPosterior": by_fields(VariationalPosterior),
    "ChainPosterior": by_fields(ChainPosterior),
    "AmortisedPosterior": by_fields(AmortisedPosterior),
}

NAMES = {codec.cls: name for name, codec in TYPES.items()}
