"""The types that a file may name. Nothing else is ever made from a file.

The names here, and those of the fields, are the format, and never change. A new type
takes one line. If a class is reshaped, its entry gets the two functions that translate.
A field that a class gains needs a default, which older files then take.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from dynax.core.parameters.free import FreeTree, free
from dynax.core.regimes import RegimePosterior, Regimes
from dynax.core.results import Forecast, Moments, Posterior
from dynax.core.time_variation import PerStep
from dynax.inference.discrete.mixtures import RegimeForecast
from dynax.inference.discrete.odds import Odds
from dynax.inference.ensemble.ensemble import Ensemble
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.kalman import KalmanState
from dynax.inference.gaussian.spread import Spread
from dynax.inference.particle.cloud import Parents, Particles
from dynax.inference.switching.particles.method import RBPF
from dynax.inference.switching.results import SwitchingMoments, SwitchingPosterior
from dynax.inference.switching.state import SwitchingState
from dynax.inference.variational.method import Variational
from dynax.learning.amortised.method import Amortised
from dynax.learning.amortised.network import Layers, PosteriorNetwork
from dynax.learning.amortised.parts import Dense, Units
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
from dynax.models.ready.factors import DynamicFactors
from dynax.models.ready.inputs import Columns
from dynax.models.ready.markov_switching import MarkovSwitching
from dynax.models.ready.motion import Motion
from dynax.models.ready.regression import ParameterRegression, StateRegression
from dynax.models.ready.seasonal import DummySeasonal, TrigonometricSeasonal
from dynax.models.ready.structural import Cycle, Level, Noise, Trend
from dynax.models.ready.sums import Sum
from dynax.models.ready.volatility import StochasticVolatility
from dynax.models.starts import Start
from dynax.models.switching.general import Switching
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.nn.deep_markov import DeepMarkov, NeuralNormal
from dynax.nn.mamba import Mamba
from dynax.nn.s4d import S4D
from dynax.nn.stack import Block, Stack
from dynax.nn.weights import Affine

Fields = dict[str, Any]


class Codec(NamedTuple):
    """How to take an object of `cls` apart into named fields, and `build(**fields)` it again."""

    cls: type
    fields: Callable[[Any], Fields]
    build: Callable[..., Any]


def _dataclass_fields(module: Any) -> Fields:
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}


def _assembled(cls: type, /, **fields: Any) -> Any:
    """A module made as JAX remakes it, without `__init__`, which would refuse a stack."""
    module = object.__new__(cls)
    for field in dataclasses.fields(cls):
        value = fields.pop(field.name, field.default)
        if value is dataclasses.MISSING:
            raise TypeError(f"{cls.__name__} lacks its field {field.name!r}")
        object.__setattr__(module, field.name, value)
    if fields:
        raise TypeError(f"{cls.__name__} has no field {next(iter(fields))!r}")
    return module


def by_fields(cls: type) -> Codec:
    """The codec of a module whose fields are saved under their own names."""
    return Codec(cls, _dataclass_fields, functools.partial(_assembled, cls))


def _sum_fields(model: Sum) -> Fields:
    return {"parts": model.parts, "start": model.params.get("start")}


def _sum(parts: Fields, start: Fields | None) -> Sum:
    # `Sum.of` counts the sensors of the parts, which it cannot do for a stack of them.
    frame = Sum.of({name: Level(0.0) for name in parts}, start)
    return Sum(frame.params | parts, frame.build, frame.settings)


def _state_fields(state: KalmanState) -> Fields:
    mean, (root, diffuse_root), cov, diffuse_cov = state.belief
    roots = {"root": root, "diffuse_root": diffuse_root}
    return {"step": state.step, "mean": mean, "cov": cov, "diffuse_cov": diffuse_cov} | roots


def _state(
    step: Any, mean: Any, cov: Any, diffuse_cov: Any, root: Any, diffuse_root: Any
) -> KalmanState:
    return KalmanState(Belief(mean, Spread(root, diffuse_root), cov, diffuse_cov), step)


def _tree_fields(tree: FreeTree) -> Fields:
    return {"value": tree.unwrap(), "prior": tree.prior}


def _mapping_fields(mapping: dict[Any, Any]) -> Fields:
    keys = tuple(sorted(mapping))
    return {"keys": keys, "values": [mapping[key] for key in keys]}


def _mapping(keys: tuple[Any, ...], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


TYPES: dict[str, Codec] = {
    "mapping": Codec(dict, _mapping_fields, _mapping),
    "Moments": by_fields(Moments),
    "Posterior": by_fields(Posterior),
    "Forecast": by_fields(Forecast),
    "LinearGaussian": by_fields(LinearGaussian),
    "NonlinearGaussian": by_fields(NonlinearGaussian),
    "stochastic_volatility": by_fields(StochasticVolatility),
    "KalmanState": Codec(KalmanState, _state_fields, _state),
    "Ensemble": by_fields(Ensemble),
    "Particles": by_fields(Particles),
    "parents": Codec(Parents, Parents._asdict, Parents),
    "Odds": Codec(Odds, Odds._asdict, Odds),
    "Normal": by_fields(Normal),
    "MultivariateNormal": by_fields(MultivariateNormal),
    "Poisson": by_fields(Poisson),
    "per_step": by_fields(PerStep),
    "start": by_fields(Start),
    "free_tree": Codec(FreeTree, _tree_fields, free),
    "parametric": by_fields(Parametric),
    "sum": Codec(Sum, _sum_fields, _sum),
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
}

NAMES = {codec.cls: name for name, codec in TYPES.items()}
