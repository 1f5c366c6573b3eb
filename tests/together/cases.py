"""The table's models and methods, which of them go together, and what is refused."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import dynax as dx
from tests.together.answers import FIRST, LEVELS, MATRIX, P0, D, F, Q, R, U, Y

KEY, DRAWS = jax.random.key(0), 4000
CHAIN = {"initial_probs": FIRST, "transition_matrix": MATRIX}
LINEAR = {"F": F, "Q": Q, "H": 1.0, "D": D, "m0": 0.0, "P0": P0}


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


def seen_in_regimes(scale):
    loc = dx.with_covariates(LEVELS, 1, coefficients=np.full((2, 1), D), link="identity")
    return dx.Normal(loc, scale)


def semi_markov(scale):
    return dx.HSMM(
        initial_probs=FIRST,
        transition_matrix=1 - np.eye(2),
        emissions=seen_in_regimes(scale),
        dwell=dx.Categorical([[*((1 - p) * p ** np.arange(7)), p**7] for p in np.diag(MATRIX)]),
    )


def factorial(r):
    return dx.FactorialHMM(
        initial_probs=[FIRST] * 2,
        transition_matrix=[MATRIX] * 2,
        means=[LEVELS / -2, LEVELS],
        cov=r,
    )


def output_bias(r):
    """That of a deep model's network whose noise has this variance."""
    xp = jnp if isinstance(r, jax.Array) else np
    return xp.array([0, xp.log(xp.expm1(r**0.5))])


NETWORKS = dx.nn.DeepMarkov(1, 1, input_size=1, hidden_size=2, key=KEY)
NETWORKS = dx.unwrap(NETWORKS.in_units_of([-1.0, 1.0], [-1.0, 1.0]))


def deep(bias):
    """The linear model: its hidden layers have no share, and its units are the standard ones."""

    def parts(model):
        dynamics, sensors = model.dynamics.output, model.sensors.output
        return dynamics.weight, dynamics.bias, sensors.weight, sensors.bias

    dynamics, sensors = (np.pad([[x], [u]], ((0, 2), (0, 1))) for x, u in ((F, 0), (1, D)))
    return eqx.tree_at(parts, NETWORKS, (dynamics, output_bias(Q), sensors, bias))


class Model(NamedTuple):
    """`make` takes the one parameter that sets the variance r of the noise."""

    kind: str
    methods: list[str]
    make: Callable
    parameter: Callable = lambda r: r
    variance: Callable = lambda parameter: parameter
    wrap: Callable = dx.positive

    def at(self, r):
        return self.make(self.parameter(r))

    def learned_from(self, r):
        return self.make(self.wrap(self.parameter(r)))


BY_SCALE = {"parameter": lambda r: r**0.5, "variance": np.square}
CONTINUOUS = ["EKF", "UKF", "IteratedSmoother", "EnKF", "ParticleFilter", "Amortised"]
EXACT_ON_REGIMES = ["ForwardBackward", "parallel ForwardBackward"]
FINITE = [*EXACT_ON_REGIMES, "ParticleFilter"]
MODELS = {
    "LinearGaussian": Model(
        "linear",
        ["Kalman", "parallel Kalman", *CONTINUOUS],
        lambda r: dx.LinearGaussian(R=r, **LINEAR),
    ),
    "NonlinearGaussian": Model(
        "linear",
        CONTINUOUS,
        lambda r: dx.NonlinearGaussian(f=move, Q=Q, h=sense, R=r, m0=0.0, P0=P0),
    ),
    "own": Model("linear", CONTINUOUS, Own),
    "DeepMarkov": Model(
        "linear",
        CONTINUOUS,
        deep,
        output_bias,
        lambda bias: np.logaddexp(0, bias[..., 1]) ** 2,
        functools.partial(dx.free, fixed=[True, False]),
    ),
    "HMM": Model(
        "discrete",
        FINITE,
        lambda scale: dx.HMM(emissions=seen_in_regimes(scale), **CHAIN),
        **BY_SCALE,
    ),
    "HSMM": Model("discrete", FINITE, semi_markov, **BY_SCALE),
    "markov_switching": Model(
        "discrete",
        FINITE,
        lambda r: dx.markov_switching(
            2, mean=LEVELS, variance=r, shared_regressors=1, shared_coefficients=[D], **CHAIN
        ),
    ),
    "FactorialHMM": Model("factorial", [*FINITE, "Variational"], factorial),
    "SwitchingLinearGaussian": Model(
        "switching",
        ["GPB(1)", "GPB(2)", "IMM", "RBPF", "ParticleFilter", "Variational"],
        lambda r: dx.SwitchingLinearGaussian(d=LEVELS, R=r, **LINEAR, **CHAIN),
    ),
}


class Method(NamedTuple):
    method: dx.Method
    tolerance: float
    search: dict = {}  # noqa: RUF012
    """The options of a fit by gradients."""


# Five Monte Carlo errors of a mean of DRAWS unit-variance draws, half of them effective.
EXACT, SAMPLED = 1e-8, 5 / np.sqrt(DRAWS / 2)
NOISY = {"optimizer": optax.adam(0.2), "max_iterations": 60}
TRAINING = {"optimizer": optax.adam(optax.cosine_decay_schedule(0.03, 500)), "max_iterations": 500}
METHODS = {
    "Kalman": Method(dx.Kalman(), EXACT),
    "parallel Kalman": Method(dx.Kalman(parallel=True), EXACT),
    "EKF": Method(dx.EKF(), EXACT),
    "UKF": Method(dx.UKF(), EXACT),
    "IteratedSmoother": Method(dx.IteratedSmoother(dx.EKF()), EXACT),
    "EnKF": Method(dx.EnKF(DRAWS), SAMPLED),
    "ParticleFilter": Method(dx.ParticleFilter(DRAWS), SAMPLED, NOISY),
    "ForwardBackward": Method(dx.ForwardBackward(), EXACT),
    "parallel ForwardBackward": Method(dx.ForwardBackward(parallel=True), EXACT),
    "GPB(1)": Method(dx.GPB(1), 0.06),
    "GPB(2)": Method(dx.GPB(2), 0.01),
    "IMM": Method(dx.IMM(), 0.02),
    "RBPF": Method(dx.RBPF(DRAWS), SAMPLED, NOISY),
    # A bound that is within the tolerance leaves means within about its square root.
    "Variational": Method(dx.Variational(tolerance=1e-12), 1e-5),
    # Its family holds the exact posterior of a linear model.
    "Amortised": Method(
        dx.Amortised(8, training_paths=64, smoothing_paths=DRAWS), SAMPLED, TRAINING
    ),
}
BOUNDS = ["Variational", "Amortised"]


@functools.cache
def trained():
    """One network serves all the continuous models, which are one distribution."""
    many = dx.Sequences([Y, Y[:4]], [U[:5, None], U[:4, None]])
    model, method = MODELS["LinearGaussian"].at(R), METHODS["Amortised"].method
    return dx.fit(model, many, inference=method, key=KEY, **TRAINING).inference


FITS = ["fit", "fit by EM", "fit_each", "fit_each by EM"]
VERBS = ["log_likelihood", "lower_bound", "filter", "smooth", "forecast", "sample_posterior"]
VERBS += ["viterbi", *FITS]


def refusal(model, method, verb, feature):
    """What the error says to use, as a pattern, if the cell is refused."""
    stepwise = verb in ("filter", "forecast") or feature == "resume"
    has_em = method in ("Kalman", "Variational", *EXACT_ON_REGIMES) and feature != "resume"
    rules = {
        "dx.RBPF": verb == "sample_posterior" and method in ("GPB(1)", "GPB(2)", "IMM"),
        "dx.EKF": method == "IteratedSmoother" and stepwise,
        "dx.ParticleFilter": method == "Amortised" and stepwise,
        "Use dx.smooth": method == "Variational" and (verb == "filter" or feature == "resume"),
        "lower_bound": method in BOUNDS and verb == "log_likelihood",
        "mean of dx.smooth": verb == "viterbi" and method not in EXACT_ON_REGIMES,
        "use dx.fit_each in place of": verb in FITS and feature.startswith(("vmap", "grad")),
        "dx.fit on dx.Sequences": method == "Amortised" and verb.startswith("fit_each"),
        "(?i:leave out|in place of) method=": verb.endswith("EM") and not has_em,
    }
    return "|".join(advice for advice, holds in rules.items() if holds)
