"""Taking objects apart into the named fields of a file, and building them again."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dynax.api.ready_switching import UnstartedSwitching, switching
from dynax.core.modules import assembled
from dynax.core.packing import Places
from dynax.core.parameters.free import FreeTree, free
from dynax.core.precision import Precision
from dynax.core.sequences import Sequences
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.kalman import KalmanState
from dynax.inference.gaussian.spread import Spread
from dynax.learning.mcmc.driver import Run
from dynax.learning.mcmc.result import Chains
from dynax.learning.mcmc.samplers import Point
from dynax.models.discrete.blanks import FAMILIES
from dynax.models.ready.hmm import UnstartedHMM, hmm
from dynax.models.ready.hsmm import UnstartedHSMM, hsmm
from dynax.models.ready.structural import Level
from dynax.models.ready.sums import Sum

Fields = dict[str, Any]


class Codec(NamedTuple):
    """How to take an object of `cls` apart into named fields, and `build(**fields)` it again."""

    cls: type
    fields: Callable[[Any], Fields]
    build: Callable[..., Any]


def by_fields(cls: Any) -> Codec:
    """The codec of a module or a named tuple whose fields are saved under their own names."""
    if issubclass(cls, tuple):
        return Codec(cls, lambda value: value._asdict(), cls)
    own = {field.name: field.default for field in dataclasses.fields(cls)}
    defaults = {name: value for name, value in own.items() if value is not dataclasses.MISSING}

    def build(**fields: Any) -> Any:
        for name in fields.keys() - own.keys():
            raise TypeError(f"{cls.__name__} has no field {name!r}")
        return assembled(cls, defaults | fields)  # `__init__` would refuse a stack.

    return Codec(cls, lambda module: {name: getattr(module, name) for name in own}, build)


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


def _mapping_fields(mapping: dict[Any, Any]) -> Fields:
    keys = tuple(sorted(mapping))
    return {"keys": keys, "values": [mapping[key] for key in keys]}


_FAMILIES = {family.__name__: family for family in FAMILIES}


def _hmm_fields(model: UnstartedHMM) -> Fields:
    options = model.blank._asdict()
    families = options.pop("families")
    names = families.__name__ if isinstance(families, type) else tuple(x.__name__ for x in families)
    chain = {"initial_probs": model.initial_probs, "transition_matrix": model.transition_matrix}
    return options | chain | {"emissions": model.estimator or names}


def _emissions(saved: Any) -> Any:
    if callable(saved):
        return saved
    return _FAMILIES[saved] if isinstance(saved, str) else [_FAMILIES[name] for name in saved]


def _hmm(emissions: Any, **options: Any) -> UnstartedHMM:
    return hmm(emissions=_emissions(emissions), **options)


def _hsmm_fields(model: UnstartedHSMM) -> Fields:
    tail = {"max_dwell": model.max_dwell, "geometric_tail": model.geometric_tail}
    return _hmm_fields(model) | tail | {"dwell": model.dwell.__name__}


def _hsmm(states: int, emissions: Any, dwell: str, **options: Any) -> UnstartedHSMM:
    return hsmm(states, _emissions(emissions), dwell=_FAMILIES[dwell], **options)


def _switching_fields(model: UnstartedSwitching) -> Fields:
    sizes = dict(zip(("regimes", "states", "switches"), model.plan, strict=True))
    return sizes | {"sensors": model.sensors, "diagonal": model.diagonal}


def _sequences_fields(many: Sequences) -> Fields:
    numbers = range(len(many))
    series, inputs = [many[i] for i in numbers], [many.data(i).inputs for i in numbers]
    return {"series": series, "inputs": None if inputs[0] is None else inputs}


def _chains_fields(chains: Chains) -> Fields:
    run = chains._run._asdict()
    draws = run.pop("points")._asdict() | {"path": chains._paths}
    return {"model": chains._model, "on_host": chains._precision.on_host} | draws | run


def _chains(model: Any, on_host: bool, path: Any, **fields: Any) -> Chains:
    points = Point(*map(fields.pop, ("position", "log_density", "log_likelihood")), path=None)
    precision = Precision(np.dtype(points.position.dtype), on_host)
    return Chains(model, Run(points, **fields), path, precision)


SUM = Codec(Sum, _sum_fields, _sum)
KALMAN_STATE = Codec(KalmanState, _state_fields, _state)
FREE_TREE = Codec(FreeTree, lambda tree: {"value": tree.unwrap(), "prior": tree.prior}, free)
MAPPING = Codec(dict, _mapping_fields, lambda keys, values: dict(zip(keys, values, strict=True)))
UNSTARTED_HMM = Codec(UnstartedHMM, _hmm_fields, _hmm)
UNSTARTED_HSMM = Codec(UnstartedHSMM, _hsmm_fields, _hsmm)
UNSTARTED_SWITCHING = Codec(UnstartedSwitching, _switching_fields, switching)
SEQUENCES = Codec(Sequences, _sequences_fields, Sequences)
PLACES = Codec(Places, lambda own: {"table": own.table}, lambda table: Places(table.tobytes()))
CHAINS = Codec(Chains, _chains_fields, _chains)
