import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dynax as dx
from dynax.core.data import Data
from dynax.core.moves import Matrix
from dynax.inference.switching.variational.misfits import Terms, Variables
from dynax.inference.switching.variational.passes import Factors
from dynax.inference.switching.whole_series import Equations
from dynax.learning.em.switching import Sums, SwitchingFamily
from dynax.learning.layout import vector_of, with_vector
from tests import switching_oracle as oracle

ARRAYS = oracle.random_arrays(0)
Y = oracle.draw(ARRAYS, 200, 1)[2]


def fit(model, y=Y, **options):
    return dx.fit(model, y, **{"method": dx.EM(), "inference": dx.Variational()} | options)


@pytest.mark.slow
def test_the_m_step_maximises_the_expected_log_density(x64):
    """Shared coefficients under switching noise and the reverse, masks, gaps and inputs."""
    random, steps = np.random.default_rng(0), 40
    model = dx.SwitchingLinearGaussian(
        **ARRAYS
        | {
            "transition_matrix": dx.simplex(ARRAYS["transition_matrix"]),
            "F": dx.free(ARRAYS["F"], fixed=random.random((2, 2, 2)) < 0.3),
            "b": dx.free(ARRAYS["b"]),
            "Q": dx.covariance(ARRAYS["Q"][0]),
            "H": dx.free(ARRAYS["H"][0]),
            "D": dx.free(np.zeros((2, 2, 1))),
            "R": dx.covariance(ARRAYS["R"]),
            "m0": dx.free(ARRAYS["m0"]),
        }
    )
    y = np.where(random.random((steps, 2)) < 0.1, np.nan, Y[:steps])
    data = Data(jnp.asarray(y), jnp.asarray(random.normal(size=(steps, 1))))
    probs, counts = random.dirichlet([1, 1], steps), random.random((steps, 2, 2))
    pairs = Variables(random.normal(size=(steps, 4)), random.normal(size=(steps, 4, 4)) / 3)
    factors = Factors(probs, pairs, probs, probs, Matrix(dx.per_step(counts)))
    factors, family = jax.device_put(factors), SwitchingFamily.of(model, dx.Variational())

    def terms(model):
        return Terms.of(Equations.of(dx.unwrap(model), data), data, 1e-8)

    def height(x):
        own = with_vector(model, x)
        moves = jnp.sum(counts.sum(axis=0) * jnp.log(own.transition_matrix.value))
        return moves + jnp.sum(probs * terms(own).expected(factors.pairs))

    @jax.jit
    def step(x):
        own = with_vector(model, x)
        return vector_of(family.maximise(own, family.sums(terms(own), factors, data))), height(x)

    x, heights = jnp.asarray(vector_of(model)), []
    for _ in range(60):
        x, level = step(x)
        heights.append(level)
    assert (np.diff(heights) > -1e-10).all()
    slopes = [(step(x + shift)[1] - step(x - shift)[1]) / 2e-5 for shift in 1e-5 * np.eye(len(x))]
    assert_allclose(slopes, 0, atol=1e-6)


@pytest.mark.slow
def test_three_regimes_of_four_states_are_recovered_from_ten_sensors():
    random = np.random.default_rng(0)
    turns = 0.1 * random.normal(size=(3, 4, 4))
    turns, eye = turns - turns.mT, np.broadcast_to(np.eye(4), turns.shape)
    truth = oracle.random_arrays(0, 3, 4, 10) | {
        "transition_matrix": 0.01 + 0.97 * np.eye(3),
        "F": 0.95 * np.linalg.solve(eye - turns, eye + turns),
        "Q": 0.1 * eye,
        "b": 0.1 * random.normal(size=(3, 4)),
        "H": np.stack([random.normal(size=(10, 4))] * 3),
        "R": np.stack([0.5 * np.eye(10)] * 3),
        "d": np.zeros((3, 10)),
    }
    regimes, _, y = oracle.draw(truth, 800, 0)
    y[random.random(y.shape) < 0.05] = np.nan
    found = fit(dx.switching(3, 4, 10), y, inference=dx.Variational(annealing=0))
    assert found.converged
    assert found.iterations < 100
    assert found.lower_bound > found.history[0] + 100
    labels = dx.smooth(found.model, y, method=dx.IMM()).probs.argmax(axis=1)
    orders = map(np.array, itertools.permutations(range(3)))
    assert max(np.mean(order[labels] == regimes) for order in orders) >= 0.9


def test_a_stationary_first_regime_counts_towards_the_transitions(x64):
    chain = {
        "initial_probs": dx.stationary(),
        "transition_matrix": dx.simplex(np.full((2, 2), 0.5)),
    }
    model = dx.SwitchingLinearGaussian(**ARRAYS | chain)
    family = SwitchingFamily.of(model, dx.Variational())
    sums = Sums(jnp.array([0.0, 1]), jnp.array([[3.0, 1], [1, 3]]), {})
    step = jax.jit(lambda model: family.maximise(model, sums))
    for _ in range(20):
        model = step(model)
    p, q = model.transition_matrix.value[[0, 1], [1, 0]]
    # The slopes of log(p / (p + q)) + log p + 3 log(1 - p) + log q + 3 log(1 - q).
    slopes = [2 / p - 3 / (1 - p) - 1 / (p + q), 1 / q - 3 / (1 - q) - 1 / (p + q)]
    assert_allclose(slopes, 0, atol=1e-6)


def test_the_start_changes_only_its_units_with_the_data():
    units, u = np.array([1e-6, 1e5]), np.random.default_rng(0).normal(size=len(Y))
    unstarted = dx.switching(2, 3, switches=("F", "B", "R"), diagonal=False)
    plain, scaled = (dx.unwrap(unstarted.started_from(y, u)) for y in (Y, Y * units + 7 * units))
    assert set(plain.switching) == {"F", "B", "R"}
    assert_allclose(scaled.F, plain.F, atol=1e-8)
    assert_allclose(scaled.H / units[:, None], plain.H, atol=1e-8)
    assert_allclose(scaled.R / np.outer(units, units), plain.R, atol=1e-8)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: dx.switching(2, 2, switches=["A"]), "switches must name"),
        (lambda: dx.switching(0, 2), "regimes"),
        (lambda: fit(dx.switching(2, 2, 3)), "sensors=3"),
        (lambda: fit(dx.switching(2, 2), Y[:5]), "too short"),
        (lambda: fit(dx.switching(2, 2, switches=["D"])), "inputs are needed"),
        (lambda: fit(dx.switching(2, 2), inference=dx.IMM()), "needs inference=dx.Variational"),
        (lambda: fit(dx.switching(2, 2), inference=None), "needs inference=dx.Variational"),
        (lambda: dx.smooth(dx.switching(2, 2), Y, method=dx.Variational()), "has no values"),
    ],
)
def test_misuse_is_named(ask, message):
    with pytest.raises(dx.InputError, match=message):
        ask()


def test_em_refuses_what_its_updates_would_miss():
    for changes, message in (
        ({"b": dx.free(ARRAYS["b"]), "Q": 0 * ARRAYS["Q"]}, "Q is singular"),
        ({"F": dx.interval(ARRAYS["F"], -9, 9)}, "needs dx.free"),
        ({"b": dx.free(ARRAYS["b"], prior=dx.Normal(0.0, 1.0))}, "has a prior"),
    ):
        with pytest.raises(dx.InputError, match=message):
            fit(dx.SwitchingLinearGaussian(**ARRAYS | changes))


def test_the_start_takes_no_gap_for_a_regime():
    one = np.ones((2, 1, 1))
    truth = oracle.random_arrays(0, 2, 1, 1) | {"transition_matrix": 0.02 + 0.96 * np.eye(2)}
    truth |= {"F": [[[0.9]], [[-0.7]]] * one, "Q": one, "H": one, "R": 0.01 * one}
    y = oracle.draw(truth | {"b": 0 * one[:, 0], "d": 0 * one[:, 0]}, 900, 0)[2]
    y[200:500] = np.nan
    start = dx.unwrap(dx.switching(2, 1).started_from(y))
    assert_allclose(np.sort(start.F.ravel()), [-0.7, 0.9], atol=0.15)
    y[::2] = np.nan
    assert np.isfinite(dx.unwrap(dx.switching(2, 1).started_from(y)).F).all()
