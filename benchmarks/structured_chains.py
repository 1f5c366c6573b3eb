"""Semi-Markov and factorial models against gaussian-hsmm, and hmmlearn on their joint states."""

import functools
from typing import Any

import jax
import numpy as np
from gaussian_hsmm import GaussianHSMM
from hmmlearn.hmm import GaussianHMM
from scipy import stats

import dynax as dx
from benchmarks.race import Race, Runner

_AGES = 64


def _hmmlearn(first: Any, matrix: Any, means: Any, variance: float) -> GaussianHMM:
    peer = GaussianHMM(len(first), implementation="scaling")
    peer.startprob_, peer.transmat_ = first, matrix
    peer.means_, peer.covars_ = means, np.full(means.shape, variance)
    return peer


def visits(regimes: int, steps: int) -> tuple[Any, np.ndarray]:
    """Poisson visits to regimes two standard deviations apart, and their data."""
    model = dx.HSMM(
        initial_probs=np.full(regimes, 1 / regimes),
        transition_matrix=(1 - np.eye(regimes)) / (regimes - 1),
        emissions=dx.Normal(2.0 * np.arange(regimes), 1.0),
        dwell=dx.Poisson(np.linspace(4, 14, regimes)),
    )
    return model, dx.simulate(model, steps, key=jax.random.key(0))[1]


def _by_age(model: Any) -> GaussianHMM:
    """The chain on regimes and ages. No visit in the data comes near the last."""
    lengths, draws = stats.poisson(model.dwell.rate[:, None]), np.arange(_AGES)
    leave = np.where(draws < _AGES - 1, lengths.pmf(draws) / lengths.sf(draws - 1), 1).ravel()
    newborn = np.eye(_AGES)[:1]
    matrix = leave[:, None] * np.kron(model.transition_matrix, newborn.repeat(_AGES, axis=0))
    means = model.emissions.loc.repeat(_AGES)[:, None]
    first = np.kron(model.initial_probs, newborn[0])
    return _hmmlearn(first, matrix + np.diag(1 - leave[:-1], 1), means, 1.0)


def _gaussian_hsmm(model: Any) -> GaussianHSMM:
    peer = GaussianHSMM(model.regimes, max_duration=_AGES)
    peer.startprob_, peer.transmat_ = model.initial_probs, model.transition_matrix
    peer.means_, peer.covars_ = model.emissions.loc[:, None], np.ones((model.regimes, 1))
    peer.duration_means_ = 1 + model.dwell.rate
    peer._update_duration_probabilities()
    return peer


def semi_markov_smoother(regimes: int, steps: int) -> dict[str, Runner]:
    """All but the last steps, as gaussian-hsmm ends the last visit with the data."""
    model, y = visits(regimes, steps)
    flat, peer = _by_age(model), _gaussian_hsmm(model)
    return {
        "dynax": lambda: dx.smooth(model, y).probs[:-150],
        "hmmlearn": lambda: flat.predict_proba(y).reshape(steps, regimes, -1).sum(axis=2)[:-150],
        "gaussian-hsmm": lambda: peer.predict_proba(y)[:-150],
    }


def semi_markov_viterbi(regimes: int, steps: int) -> dict[str, Runner]:
    """The best path, likewise."""
    model, y = visits(regimes, steps)
    flat, peer = _by_age(model), _gaussian_hsmm(model)
    return {
        "dynax": lambda: dx.viterbi(model, y)[:-150],
        "hmmlearn": lambda: flat.predict(y)[:-150] // _AGES,
        "gaussian-hsmm": lambda: peer.predict(y)[:-150],
    }


def chains(count: int, states: int, steps: int) -> tuple[Any, np.ndarray, GaussianHMM, np.ndarray]:
    """Sticky chains on four sensors, their data, the flat model and its states' digits."""
    random = np.random.default_rng(count)
    model = dx.FactorialHMM(
        initial_probs=np.full((count, states), 1 / states),
        transition_matrix=0.8 * np.eye(states)
        + 0.2 * random.dirichlet(np.ones(states), (count, states)),
        means=random.normal(size=(count, states, 4)),
        cov=0.5,
    )
    digits = np.indices((states,) * count).reshape(count, -1).T
    flat = _hmmlearn(
        functools.reduce(np.kron, model.initial_probs),
        functools.reduce(np.kron, model.transition_matrix),
        model.means[np.arange(count), digits].sum(axis=1),
        0.5,
    )
    return model, dx.simulate(model, steps, key=jax.random.key(0))[1], flat, digits


def factorial_smoother(count: int, states: int, steps: int) -> dict[str, Runner]:
    """Each chain's marginals."""
    model, y, flat, digits = chains(count, states, steps)
    indicators = np.eye(states)[digits]
    return {
        "dynax": lambda: dx.smooth(model, y).probs,
        "hmmlearn": lambda: np.tensordot(flat.predict_proba(y), indicators, 1),
    }


def factorial_viterbi(count: int, states: int, steps: int) -> dict[str, Runner]:
    """The best joint path."""
    model, y, flat, digits = chains(count, states, steps)
    return {"dynax": lambda: dx.viterbi(model, y), "hmmlearn": lambda: digits[flat.predict(y)]}


RACES = [
    Race(f"Semi-Markov {name}, K={regimes} T={steps:,}", 2, functools.partial(race, regimes, steps))
    for name, race in (("smoother", semi_markov_smoother), ("Viterbi", semi_markov_viterbi))
    for regimes, steps in ((2, 500), (4, 2000))
] + [
    Race(
        f"Factorial {name}, {count} chains of {states}, T={steps:,}",
        2,
        functools.partial(race, count, states, steps),
    )
    for name, race in (("smoother", factorial_smoother), ("Viterbi", factorial_viterbi))
    for count, states, steps in ((3, 2, 10_000), (6, 3, 1000))
]
