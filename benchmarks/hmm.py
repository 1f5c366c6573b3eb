"""Hidden Markov models against hmmlearn and dynamax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dynamax import hidden_markov_model as theirs
from hmmlearn.hmm import GaussianHMM

import dynax as dx
from benchmarks.race import Race, Runner


def problem(states: int, steps: int) -> tuple[Any, np.ndarray]:
    """A sticky chain with Normal emissions two standard deviations apart, and its data."""
    random = np.random.default_rng(states)
    matrix = 0.8 * np.eye(states) + 0.2 * random.dirichlet(np.ones(states), states)
    emissions = dx.Normal(2.0 * np.arange(states), random.uniform(0.8, 1.2, states))
    first = np.full(states, 1 / states)
    model = dx.HMM(initial_probs=first, transition_matrix=matrix, emissions=emissions)
    return model, dx.simulate(model, steps, key=jax.random.key(0))[1]


def _hmmlearn(model: Any) -> GaussianHMM:
    peer = GaussianHMM(model.size, implementation="scaling")
    peer.startprob_, peer.transmat_ = model.initial_probs, model.transition_matrix
    peer.means_, peer.covars_ = model.emissions.loc[:, None], model.emissions.scale[:, None] ** 2
    return peer


def _dynamax(function: Any, model: Any, y: Any) -> Any:
    logs = jax.scipy.stats.norm.logpdf(y, model.emissions.loc[None], model.emissions.scale[None])
    return function(model.initial_probs, model.transition_matrix, logs)


def _their_likelihood(model: Any, y: Any) -> Any:
    return _dynamax(theirs.hmm_filter, model, y).marginal_loglik


def _three_ways(ours: Any, in_hmmlearn: Any, in_dynamax: Any, *size: int) -> dict[str, Runner]:
    model, y = problem(*size)
    peer, compiled, given = _hmmlearn(model), jax.jit(in_dynamax), jax.device_put((model, y))
    return {
        "dynax": lambda: ours(model, y),
        "hmmlearn": lambda: in_hmmlearn(peer, y),
        "dynamax": lambda: compiled(*given),
    }


smoother = functools.partial(
    _three_ways,
    lambda model, y: dx.smooth(model, y).probs,
    GaussianHMM.predict_proba,
    lambda model, y: _dynamax(theirs.hmm_smoother, model, y).smoothed_probs,
)
likelihood = functools.partial(_three_ways, dx.log_likelihood, GaussianHMM.score, _their_likelihood)
viterbi = functools.partial(
    _three_ways,
    dx.viterbi,
    GaussianHMM.predict,
    functools.partial(_dynamax, theirs.hmm_posterior_mode),
)


def gradient(states: int, steps: int) -> dict[str, Runner]:
    """The gradient in every parameter."""
    given = jax.device_put(problem(states, steps))
    ours, peer = (jax.jit(jax.grad(f)) for f in (dx.log_likelihood, _their_likelihood))
    return {"dynax": lambda: ours(*given), "dynamax": lambda: peer(*given)}


def batch(states: int, count: int, steps: int) -> dict[str, Runner]:
    """The log-likelihoods of many series under `jax.vmap`."""
    model, y = jax.device_put(problem(states, count * steps))
    ys = jnp.reshape(y, (count, steps, 1))
    ours, peer = (jax.jit(jax.vmap(f, (None, 0))) for f in (dx.log_likelihood, _their_likelihood))
    return {"dynax": lambda: ours(model, ys), "dynamax": lambda: peer(model, ys)}


RACES = [
    *(
        Race(f"HMM {race}, K={states} T={steps:,}", 2, functools.partial(run, states, steps))
        for race, run in [
            ("smoother", smoother),
            ("log-likelihood", likelihood),
            ("Viterbi", viterbi),
            ("gradient", gradient),
        ]
        for states, steps in [(4, 100_000), (13, 10_007), (64, 10_000)]
    ),
    Race("HMM vmap, 1,021 series, K=4 T=200", 2, functools.partial(batch, 4, 1021, 200)),
]
