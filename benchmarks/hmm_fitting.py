"""Races of EM iterations that learn every parameter of a hidden Markov model."""

import logging
from functools import partial
from typing import Any

import jax
import numpy as np
from dynamax import hidden_markov_model as dynamax
from hmmlearn import hmm as hmmlearn

import dynax as dx
from benchmarks.race import Race, Runner

_ITERATIONS = 15
"""Too few for an extrapolation or a test of convergence, so that the results can be compared."""

_SYMBOLS = 20

logging.getLogger("hmmlearn").setLevel(logging.ERROR)


def _problem(family: str, K: int, m: int, T: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The start of the emissions, and data from states that overlap and tend to stay."""
    random = np.random.default_rng(0)
    states = random.integers(K, size=T)[np.cumsum(random.random(T) < 0.1) % T]
    if family == "Poisson":
        rates = (2 + np.arange(K)[:, None] / 2) ** 2
        return {"rate": 1.1 * rates}, random.poisson(rates[states])
    if family == "Categorical":
        probs = random.dirichlet(np.ones(_SYMBOLS), K)
        y = np.sum(random.random((T, 1)) > probs.cumsum(axis=1)[states], axis=1, keepdims=True)
        return {"probs": (probs + 1 / _SYMBOLS) / 2}, y
    loc = random.permuted(np.tile(np.arange(K)[:, None] / m**0.5, m), axis=0)
    cov = np.tile(2 * np.eye(m), (K, 1, 1))
    return {"loc": loc + 0.3, "cov": cov}, loc[states] + random.standard_normal((T, m))


def _ours(family: str, start: dict, first: np.ndarray, matrix: np.ndarray, y: Any) -> Runner:
    if family == "Poisson":
        emissions = dx.Poisson(dx.positive(start["rate"]))
    elif family == "Categorical":
        emissions = dx.Categorical(dx.simplex(start["probs"]))
    elif family == "Normal":
        emissions = dx.Normal(dx.free(start["loc"]), dx.positive(start["cov"][:, 0] ** 0.5))
    else:
        emissions = dx.MultivariateNormal(dx.free(start["loc"]), dx.covariance(start["cov"]))
    chain = {"initial_probs": dx.simplex(first), "transition_matrix": dx.simplex(matrix)}
    model = dx.HMM(**chain, emissions=emissions)

    def run() -> Any:
        fit = dx.fit(model, y, method=dx.EM(), max_iterations=_ITERATIONS, progress=False)
        assert fit.iterations == _ITERATIONS
        return fit.params["transition_matrix"]

    return run


def _hmmlearn(family: str, start: dict, first: np.ndarray, matrix: np.ndarray, y: Any) -> Runner:
    options = {
        "n_iter": _ITERATIONS,
        "tol": -np.inf,
        "init_params": "",
        "implementation": "scaling",
    }

    def run() -> Any:
        if family == "Poisson":
            model = hmmlearn.PoissonHMM(len(first), **options)
            model.lambdas_ = start["rate"].copy()
        elif family == "Categorical":
            model = hmmlearn.CategoricalHMM(len(first), n_features=_SYMBOLS, **options)
            model.emissionprob_ = start["probs"].copy()
        else:
            kind, cov = (
                ("diag", start["cov"][:, 0]) if family == "Normal" else ("full", start["cov"])
            )
            model = hmmlearn.GaussianHMM(len(first), kind, covars_prior=0, **options)
            model.means_, model.covars_ = start["loc"].copy(), cov
        model.startprob_, model.transmat_ = first.copy(), matrix.copy()
        return model.fit(y).transmat_

    return run


def _dynamax(family: str, start: dict, first: np.ndarray, matrix: np.ndarray, y: Any) -> Runner:
    """With priors as flat as it allows. `fit_em` compiles at every call, so it goes under `jit`."""
    flat = {"initial_probs_concentration": 1 + 1e-9, "transition_matrix_concentration": 1 + 1e-9}
    size = len(first), y.shape[1]
    if family == "Poisson":
        model = dynamax.PoissonHMM(
            *size, emission_prior_concentration=1 + 1e-9, emission_prior_rate=1e-9, **flat
        )
        given = {"emission_rates": start["rate"]}
    elif family == "Categorical":
        model = dynamax.CategoricalHMM(
            *size, _SYMBOLS, emission_prior_concentration=1 + 1e-9, **flat
        )
        given = {"emission_probs": start["probs"][:, None]}
    else:
        model = dynamax.GaussianHMM(*size, **flat)
        given = {"emission_means": start["loc"], "emission_covariances": start["cov"]}
    params, properties = model.initialize(initial_probs=first, transition_matrix=matrix, **given)

    @jax.jit
    def run(params: Any, y: jax.Array) -> Any:
        found = model.fit_em(params, properties, y, num_iters=_ITERATIONS, verbose=False)[0]
        return found.transitions.transition_matrix

    return partial(run, params, y)


def _contenders(family: str, K: int, m: int, T: int) -> dict[str, Runner]:
    start, y = _problem(family, K, m, T)
    arguments = family, start, np.full(K, 1 / K), 0.8 * np.eye(K) + 0.2 / K, y
    makers = {"dynax": _ours, "hmmlearn": _hmmlearn, "dynamax": _dynamax}
    return {name: make(*arguments) for name, make in makers.items()}


RACES = [
    Race(
        f"HMM EM, {_ITERATIONS} iterations, {family} K={K} m={m} T={T}",
        2,
        partial(_contenders, family, K, m, T),
        tolerance=0.05,  # dynamax always has a prior on covariances.
    )
    for family, K, m, T in [
        ("Normal", 4, 1, 1000),
        ("Normal", 4, 1, 100_000),
        ("Normal", 64, 1, 10_000),
        ("MultivariateNormal", 8, 4, 20_000),
        ("Poisson", 4, 1, 100_000),
        ("Categorical", 8, 1, 50_000),
    ]
]
