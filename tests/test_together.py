"""Every model under every method and verb, with every feature, against one independent answer.

All the models are cases of a scalar state and two regimes, small enough to enumerate. The data
always have a gap and an input. Each pairing of a feature with a verb compiles anew, so by
default each model and method meets each such feature under one verb; `--whole-table` runs all.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import dynax as dx

F, Q, P0, D, R = 0.7, 0.5, 1.0, 0.5, 0.8
FIRST, MATRIX, LEVELS = np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0, 1.0])
Y, U = np.array([0.3, 1.4, np.nan, 0.9, -0.2]), np.array([0.2, -0.5, 1.0, 0.4, 0.1, -0.3])
KEY, DRAWS = jax.random.key(0), 4000


def enumerated(kind, y, r):
    """The log-likelihood, and the posterior means of the hidden value and of y, one step past y."""
    steps, gain, levels = len(y) + 1, kind != "discrete", LEVELS * (kind != "linear")
    t, seen = np.arange(steps), np.flatnonzero(~np.isnan(y))
    spread = np.tril(F ** np.abs(t[:, None] - t[None]))
    states = gain * spread @ np.diag([P0] + [Q] * len(y)) @ spread.T
    cov, logs, hidden, ahead = states[np.ix_(seen, seen)] + r * np.eye(len(seen)), [], [], []
    for path in map(np.array, itertools.product([0, 1], repeat=steps)):
        mean = levels[path] + D * U[:steps]
        prior = np.log(FIRST[path[0]] * MATRIX[path[:-1], path[1:]].prod())
        logs.append(prior + multivariate_normal.logpdf(y[seen], mean[seen], cov))
        x = states[:, seen] @ np.linalg.solve(cov, y[seen] - mean[seen])
        hidden.append(x if gain else path)
        ahead.append((mean + x)[-1])
    weights = np.exp(logs - logsumexp(logs))
    return logsumexp(logs), (weights @ hidden)[:-1], weights @ ahead


@functools.cache
def truth(kind, verb, r=R, steps=5):
    if verb == "filter":
        return np.array([enumerated(kind, Y[: t + 1], r)[1][-1] for t in range(steps)])
    return enumerated(kind, Y[:steps], r)[{"log_likelihood": 0, "forecast": 2}.get(verb, 1)]


def move(x, u):
    return F * x


def sense(x, u):
    return x + D * u


class Own(dx.StateSpaceModel):
    r: float

    def initial(self):
        return dx.Normal(0.0, P0**0.5)

    def transition(self, x, u):
        return dx.Normal(F * x, Q**0.5)

    def emission(self, x, u):
        return dx.Normal(x + D * u[0], self.r**0.5)


def seen_in_regimes(r):
    loc = dx.with_covariates(LEVELS, 1, coefficients=np.full((2, 1), D), link="identity")
    return dx.Normal(loc, r**0.5)


CHAIN = {"initial_probs": FIRST, "transition_matrix": MATRIX}
LINEAR = {"F": F, "Q": Q, "H": 1.0, "D": D, "m0": 0.0, "P0": P0}
MODELS = {
    "LinearGaussian": ("linear", lambda r: dx.LinearGaussian(R=r, **LINEAR)),
    "NonlinearGaussian": (
        "linear",
        lambda r: dx.NonlinearGaussian(f=move, Q=Q, h=sense, R=r, m0=0.0, P0=P0),
    ),
    "own": ("linear", Own),
    "HMM": ("discrete", lambda r: dx.HMM(emissions=seen_in_regimes(r), **CHAIN)),
    "HSMM": (
        "discrete",
        lambda r: dx.HSMM(
            initial_probs=FIRST,
            transition_matrix=1 - np.eye(2),
            emissions=seen_in_regimes(r),
            dwell=dx.Categorical([[*((1 - p) * p ** np.arange(7)), p**7] for p in np.diag(MATRIX)]),
        ),
    ),
    "markov_switching": (
        "discrete",
        lambda r: dx.markov_switching(
            2, mean=LEVELS, variance=r, shared_regressors=1, shared_coefficients=[D], **CHAIN
        ),
    ),
    "SwitchingLinearGaussian": (
        "switching",
        lambda r: dx.SwitchingLinearGaussian(d=LEVELS, R=r, **LINEAR, **CHAIN),
    ),
}

# Five Monte Carlo errors of a mean of DRAWS unit-variance draws, half of them effective.
EXACT, SAMPLED = 1e-8, 5 / np.sqrt(DRAWS / 2)
METHODS = {
    "Kalman": (dx.Kalman(), EXACT),
    "parallel Kalman": (dx.Kalman(parallel=True), EXACT),
    "EKF": (dx.EKF(), EXACT),
    "UKF": (dx.UKF(), EXACT),
    "IteratedSmoother": (dx.IteratedSmoother(dx.EKF()), EXACT),
    "EnKF": (dx.EnKF(DRAWS), SAMPLED),
    "ParticleFilter": (dx.ParticleFilter(DRAWS), SAMPLED),
    "ForwardBackward": (dx.ForwardBackward(), EXACT),
    "parallel ForwardBackward": (dx.ForwardBackward(parallel=True), EXACT),
    "GPB(1)": (dx.GPB(1), 0.06),
    "GPB(2)": (dx.GPB(2), 0.01),
    "IMM": (dx.IMM(), 0.02),
    "RBPF": (dx.RBPF(DRAWS), SAMPLED),
}
ANY_MOMENTS = ["EKF", "UKF", "IteratedSmoother", "EnKF", "ParticleFilter"]
FINITE = ["ForwardBackward", "parallel ForwardBackward"]
APPLIES = {
    "LinearGaussian": ["Kalman", "parallel Kalman", *ANY_MOMENTS],
    "NonlinearGaussian": ANY_MOMENTS,
    "own": ANY_MOMENTS,
    "HMM": [*FINITE, "ParticleFilter"],
    "HSMM": FINITE,
    "markov_switching": FINITE,
    "SwitchingLinearGaussian": ["GPB(1)", "GPB(2)", "IMM", "RBPF", "ParticleFilter"],
}
# These run on the numbers of the expanded states, which the answer here does not have.
ON_EXPANDED_STATES = [("HSMM", "ParticleFilter"), ("markov_switching", "ParticleFilter")]
VERBS = ["log_likelihood", "filter", "smooth", "forecast", "sample_posterior"]
LACKS = {
    **dict.fromkeys(itertools.product(["GPB(1)", "GPB(2)", "IMM"], ["sample_posterior"]), "RBPF"),
    **dict.fromkeys(itertools.product(["IteratedSmoother"], ["filter", "forecast"]), "dx.EKF"),
}
"""What a method does not offer, and what the error says to use."""


def hidden(kind, result):
    """The value that `truth` knows: the probability of regime 1, or the state's mean."""
    if kind == "discrete" and hasattr(result, "probs"):
        return result.probs
    return result.mean


def last_column(values, steps):
    values = values.to_numpy() if isinstance(values, pd.DataFrame) else values
    return values.reshape(steps, -1)[:, -1]


def inputs_for(verb, steps=5):
    return U[: steps + (verb == "forecast"), None]


def call(verb, model, y, **options):
    extra = {"forecast": {"steps": 1}, "sample_posterior": {"num_samples": DRAWS}}.get(verb, {})
    return getattr(dx, verb)(model, y, key=KEY, **extra, **options)


def answer(kind, verb, result, steps=5):
    if verb == "log_likelihood":
        return result
    if verb == "forecast":
        return last_column(result.mean, 1)[0]
    if verb == "sample_posterior":
        return last_column(getattr(result, "x", result).mean(0), steps)
    return last_column(hidden(kind, result), steps)


class Cell:
    """Each feature gives what dynax found, and what it should have found."""

    def __init__(self, model, method, verb, folder):
        (self.kind, self.build), self.method = MODELS[model], METHODS[method][0]
        self.verb, self.folder, self.truth = verb, folder, truth(MODELS[model][0], verb)

    def run(self, model, y, inputs=None):
        inputs = inputs_for(self.verb) if inputs is None else inputs
        result = call(self.verb, model, y, inputs=inputs, method=self.method)
        return answer(self.kind, self.verb, result)

    def lists(self):
        return self.run(self.build(R), [None if np.isnan(y) else y for y in Y]), self.truth

    def pandas(self):
        u, index = inputs_for(self.verb), pd.period_range("2020", periods=6, freq="M")
        y = pd.Series(Y, index[:5]).astype("Float64")
        return self.run(self.build(R), y, pd.DataFrame(u, index[: len(u)])), self.truth

    def saved(self):
        dx.save(self.build(R), self.folder / "model")
        return self.run(dx.load(self.folder / "model", like=self.build(2.0)), Y), self.truth

    def float32(self):
        return self.run(self.build(R), Y.astype(np.float32)), self.truth

    def sequences(self, mesh=None):
        many = dx.Sequences([Y, Y[:4]], [inputs_for(self.verb, steps) for steps in (5, 4)])
        result = call(self.verb, self.build(R), many, method=self.method, mesh=mesh)
        shorter = truth(self.kind, self.verb, steps=4)
        if self.verb == "log_likelihood":
            return result / 2, (self.truth + shorter) / 2
        if self.verb == "forecast":
            return result.mean.ravel(), [self.truth, shorter]
        own = getattr(result, "x", result)[1] if self.verb == "sample_posterior" else result[1]
        return answer(self.kind, self.verb, own, 4), shorter

    def mesh(self):
        return self.sequences(jax.make_mesh((len(jax.devices()),), ("series",)))

    def vmap(self):
        with jax.enable_x64(True):
            run = jax.jit(jax.vmap(lambda r: self.run(self.build(r), jnp.asarray(Y))))
            return np.asarray(run(jnp.array([R, 2.0]))), [
                self.truth,
                truth(self.kind, self.verb, 2.0),
            ]

    def grad(self):
        with jax.enable_x64(True):
            slope = jax.jit(jax.grad(lambda r: self.run(self.build(r), jnp.asarray(Y)).sum()))(R)
        above, below = (truth(self.kind, self.verb, R + step) for step in (1e-5, -1e-5))
        return np.asarray(slope), np.sum(above - below) / 2e-5


SHARING_A_COMPILATION = ["lists", "pandas", "saved"]
COMPILING = ["sequences", "float32", "vmap", "mesh", "grad"]


def cells(whole):
    pairs = [(model, method) for model, methods in APPLIES.items() for method in methods]
    for number, (model, method) in enumerate(pairs):
        for (place, verb), feature in itertools.product(
            enumerate(VERBS), SHARING_A_COMPILATION + COMPILING
        ):
            drawn = verb == "sample_posterior" or METHODS[method][1] == SAMPLED
            if feature == "grad" and drawn and verb != "log_likelihood":
                continue  # Draws and resampled moments have no consistent derivative.
            in_turn = feature not in COMPILING or COMPILING[(number + place) % 5] == feature
            if whole or in_turn:
                yield model, method, verb, feature


def pytest_generate_tests(metafunc):
    if "feature" in metafunc.fixturenames:
        table = list(cells(metafunc.config.getoption("whole_table")))
        metafunc.parametrize(("model", "method", "verb", "feature"), table)


@functools.lru_cache(maxsize=1)
def release_code_on_change_of(method):
    """Thousands of live executables exhaust the process's memory maps."""
    jax.clear_caches()


@pytest.mark.slow
def test_cell(model, method, verb, feature, tmp_path):
    release_code_on_change_of(method)
    run = getattr(Cell(model, method, verb, tmp_path), feature)
    if (method, verb) in LACKS:
        with pytest.raises(dx.InputError, match=LACKS[method, verb]):
            run()
        return
    least = SAMPLED if verb == "sample_posterior" else 1e-4 if feature == "float32" else 0
    np.testing.assert_allclose(*run(), rtol=0, atol=max(METHODS[method][1], least))


@pytest.mark.parametrize(
    ("model", "method"),
    [
        pair
        for pair in itertools.product(MODELS, METHODS)
        if pair[1] not in APPLIES[pair[0]] and pair not in ON_EXPANDED_STATES
    ],
)
def test_a_method_that_does_not_apply_names_one_that_does(model, method):
    with pytest.raises(dx.InputError, match=rf"Use .*dx\.{APPLIES[model][0].split('(')[0]}\("):
        call("filter", MODELS[model][1](R), Y, inputs=U[:5, None], method=METHODS[method][0])
