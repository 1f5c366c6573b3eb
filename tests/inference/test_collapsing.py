"""GPB and IMM. Most tests share one shape, so that each method compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from filterpy.kalman import IMMEstimator, KalmanFilter
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dynax as dx
from tests import switching_oracle as oracle

STEPS, CHAIN = 6, ("initial_probs", "transition_matrix")
MOMENTS = "probs", "mean", "cov"
KIM = dx.GPB(2, smoother="kim")
PASSES = [
    pytest.param(dx.filter, dx.GPB(1), oracle.filtered, id="gpb1"),
    pytest.param(dx.filter, dx.IMM(), oracle.filtered, id="imm"),
    pytest.param(dx.smooth, dx.GPB(2), oracle.smoothed, id="gpb2-smooth"),
    pytest.param(dx.smooth, KIM, oracle.smoothed, id="kim"),
]
ARRAYS = oracle.random_arrays(0)
COMPLETE = oracle.draw(ARRAYS, STEPS, 0)[2]
Y = np.where([[0, 0], [1, 0], [0, 0], [1, 1], [0, 0], [0, 0]], np.nan, COMPLETE)


def model_of(arrays):
    return dx.SwitchingLinearGaussian(**arrays)


def changed(arrays=ARRAYS, **changes):
    return arrays | {
        name: np.broadcast_to(np.array(value, float), arrays[name].shape)
        for name, value in changes.items()
    }


def alike(arrays):
    return changed(arrays, **{name: x[0] for name, x in arrays.items() if name not in CHAIN})


def assert_same(found, expected, tolerance=1e-9, fields=oracle.Exact._fields):
    for field in fields:
        values = getattr(found, field), getattr(expected, field)
        assert_allclose(*values, tolerance, tolerance, err_msg=field, equal_nan=False)


def merged(weights, means, covs):
    shares = weights / weights.sum(-1, keepdims=True)
    mean = np.einsum("...k,...ki->...i", shares, means)
    seconds = np.einsum("...k,...kij->...ij", shares, covs + means[..., None] * means[..., None, :])
    return weights.sum(-1), mean, seconds - mean[..., None] * mean[..., None, :]


SLOPES = changed(oracle.random_arrays(1), initial_probs=0, transition_matrix=[[1, -1], [0, 0]])


def nudged(step):
    """A model with a regime that cannot come first and is never left, moved along `SLOPES`."""
    arrays = changed(initial_probs=[1, 0], transition_matrix=[[0.7, 0.3], [0, 1]])
    return model_of({name: x + step * SLOPES[name] for name, x in arrays.items()})


EXACT = {
    "identical regimes": (alike(ARRAYS), Y),
    "no continuous state": (changed(alike(ARRAYS), H=0, d=ARRAYS["d"], R=ARRAYS["R"]), Y),
    "one possible path": (changed(initial_probs=[1, 0], transition_matrix=[[0, 1], [1, 0]]), Y),
    "only the unlikely regime is reachable": (
        changed(initial_probs=[1, 0], transition_matrix=np.eye(2), d=[[0], [500]]),
        Y + 500,
    ),
    "an underflowed regime comes back": (
        changed(alike(ARRAYS), transition_matrix=np.eye(2), H=0, d=[[0], [60]]),
        np.repeat([[0.0], [0], [60], [60], [60], [60]], 2, axis=1),
    ),
    "singular predictions": (
        changed(alike(ARRAYS), F=[[0.5, 0.3], [1, 0]], Q=np.diag([1, 0]), H=np.eye(2), R=0),
        np.where([0, 1], np.nan, COMPLETE),
    ),
}


@pytest.mark.parametrize("case", EXACT)
@pytest.mark.parametrize(("verb", "method", "exact"), PASSES)
def test_it_is_exact_where_collapsing_loses_nothing(verb, method, exact, case):
    arrays, y = EXACT[case]
    found, expected = verb(model_of(arrays), y, method=method), exact(arrays, y)
    assert_same(found, expected)
    if case == "one possible path":
        assert_array_equal(found.probs, expected.probs)


def test_gpb2_and_its_smoother_are_close_to_enumeration():
    for seed in range(8):
        arrays = oracle.random_arrays(seed)
        y = oracle.draw(arrays, STEPS, seed)[2]
        found, exact = dx.smooth(model_of(arrays), y, method=dx.GPB(2)), oracle.smoothed(arrays, y)
        assert_allclose(found.log_likelihood, exact.log_likelihood, 0, 0.01)
        assert_allclose(found.probs, exact.probs, 0, 0.005)
        assert_allclose(found.mean, exact.mean, 0, 0.05 * exact.cov.max() ** 0.5)
        assert_allclose(found.cov, exact.cov, 0, 0.05 * exact.cov.max())


def test_gpb2_is_exact_for_two_steps():
    y = np.where(np.arange(STEPS)[:, None] < 2, Y, np.nan)
    assert_same(dx.smooth(model_of(ARRAYS), y, method=dx.GPB(2)), oracle.smoothed(ARRAYS, y))


@given(st.integers(0, 2**16))
def test_imm_equals_filterpys(seed):
    arrays = changed(oracle.random_arrays(seed), b=0, d=0)
    filters = [KalmanFilter(2, 2), KalmanFilter(2, 2)]
    for k, one in enumerate(filters):
        names = "F", "Q", "H", "R", "m0", "P0"
        one.F, one.Q, one.H, one.R, one.x, one.P = (arrays[name][k].copy() for name in names)
    peer = IMMEstimator(filters, *(arrays[name] for name in CHAIN))
    # filterpy moves the chain once before the first observation.
    post = dx.filter(model_of(arrays | {"initial_probs": peer.cbar}), COMPLETE, method=dx.IMM())
    for t, y in enumerate(COMPLETE):
        peer.update(y)
        for ours, theirs in [(post.probs, peer.mu), (post.mean, peer.x), (post.cov, peer.P)]:
            assert_allclose(ours[t], theirs, 0, 1e-11)
        peer.predict()


def test_kims_smoother_is_the_textbook_one():
    F, Q, b, moves = (ARRAYS[name] for name in ("F", "Q", "b", "transition_matrix"))
    states, state = [], KIM.init(model_of(ARRAYS))
    for y in Y:
        states.append(KIM.update(model_of(ARRAYS), state, y)[0])
        state = KIM.predict(model_of(ARRAYS), states[-1])
    post = dx.smooth(model_of(ARRAYS), Y, method=KIM)
    probs, means, covs = merged(np.exp(states[-1].log_weights), states[-1].means, states[-1].covs)
    for t in reversed(range(STEPS - 1)):
        p, m, P = merged(np.exp(states[t].log_weights), states[t].means, states[t].covs)
        m, P = m[:, None], P[:, None]
        ahead = F @ P @ F.mT + Q
        J = P @ F.mT @ np.linalg.inv(ahead)
        pair_means = m + np.matvec(J, means - np.matvec(F, m) - b)
        pairs = p[:, None] * moves * probs / (p @ moves)
        probs, means, covs = merged(pairs, pair_means, P + J @ (covs - ahead) @ J.mT)
        _, mean, cov = merged(probs, means, covs)
        assert_same(post.cut(t), oracle.Exact(None, probs, mean, cov), fields=MOMENTS)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_change_nothing(unit):
    powers = {"b": 1, "d": 1, "m0": 1, "Q": 2, "R": 2, "P0": 2}
    scaled = changed(**{name: ARRAYS[name] * unit**power for name, power in powers.items()})
    found = dx.smooth(model_of(scaled), Y * unit, method=dx.GPB(2))
    back = found.replaced(mean=found.mean / unit, cov=found.cov / unit**2)
    assert_same(back, dx.smooth(model_of(ARRAYS), Y, method=dx.GPB(2)), 1e-9, MOMENTS)


def test_pandas_labels_the_probabilities():
    frame = pd.DataFrame(Y, pd.period_range("2020", periods=STEPS, freq="M"))
    assert dx.filter(model_of(ARRAYS), frame, method=dx.IMM()).probs.index.equals(frame.index)


def test_misuse_is_explained():
    model, walk = model_of(ARRAYS), {"Q": 1.0, "R": 1.0, "m0": 0.0, "P0": 1.0}
    curved = dx.NonlinearGaussian(f=lambda x, _: x, h=lambda x, _: x, **walk)
    nonlinear = dx.Switching(**{name: ARRAYS[name] for name in CHAIN}, regimes=[curved] * 2)
    for call, message in [
        (lambda: dx.GPB(3), "order must be 1 or 2"),
        (lambda: dx.IMM(dx.Kalman()), "within each regime"),
        (lambda: dx.IMM(smoother="rts"), "smoother must be"),
        (lambda: dx.filter(curved, Y, method=dx.IMM()), "IMM needs a dx.SwitchingLinearGaussian"),
        (lambda: dx.filter(nonlinear, Y[:, 0], method=dx.IMM()), r"dx.IMM\(dx.EKF\(\)\)"),
        (lambda: dx.filter(model, Y[:, 0], method=dx.IMM()), "y needs 2 per step"),
        (lambda: dx.filter(model, Y, inputs=COMPLETE, method=dx.IMM()), "inputs were given"),
    ]:
        with pytest.raises(dx.InputError, match=message):
            call()


def test_a_singular_innovation_names_its_step():
    arrays = changed(F=0, Q=0, R=0, H=np.eye(2))
    with pytest.raises(dx.InferenceError, match="fails at step 1"):
        dx.filter(model_of(arrays), COMPLETE, method=dx.IMM())


@pytest.mark.slow
def test_the_bootstrap_filter_runs_on_the_same_model():
    method, model = dx.ParticleFilter(5000), model_of(ARRAYS)
    found = [dx.log_likelihood(model, Y, method=method, key=jax.random.key(k)) for k in range(16)]
    error = np.mean(found) - oracle.smoothed(ARRAYS, Y).log_likelihood
    assert abs(error) < 4 * np.std(found) / 4


@pytest.mark.slow
def test_the_gradient_matches_differences_beside_structural_zeros(x64):
    def value(model):
        return dx.log_likelihood(model, Y, method=dx.GPB(2))

    compiled = jax.jit(jax.value_and_grad(value))
    gradient = compiled(nudged(0))[1]
    slope = sum(np.sum(getattr(gradient, name) * SLOPES[name]) for name in SLOPES)
    assert_allclose(slope, (compiled(nudged(1e-6))[0] - compiled(nudged(-1e-6))[0]) / 2e-6, 1e-6)


@pytest.mark.slow
def test_the_smoothers_derivatives_match_differences(x64):
    def smooth(model):
        return dx.smooth(model, jnp.asarray(Y), method=dx.GPB(2))

    direction = jax.tree.map(np.subtract, nudged(0.125), nudged(0))
    slopes = jax.jit(lambda *given: jax.jvp(smooth, *given)[1])((nudged(0),), (direction,))
    ahead, behind = (dx.smooth(nudged(h), Y, method=dx.GPB(2)) for h in (1e-6, -1e-6))
    assert_same(slopes, jax.tree.map(lambda a, b: (a - b) * 0.125 / 2e-6, ahead, behind), 1e-6)


@pytest.mark.slow
def test_forecasts_with_inputs_have_the_exact_moments():
    """The inputs are constant, so the oracle can take them as offsets."""
    B, inputs = np.arange(4.0).reshape(2, 2, 1), np.ones(5)
    model = model_of(ARRAYS | {"B": B, "F": dx.per_regime(lambda u: u * ARRAYS["F"])})
    ahead = dx.forecast(model, Y[:2], steps=3, inputs=inputs, method=dx.GPB(2))
    arrays, y = changed(b=ARRAYS["b"] + B[..., 0]), np.vstack([Y[:2], np.full((3, 2), np.nan)])
    exact = oracle.Exact(None, *(x[2:] for x in oracle.smoothed(arrays, y)[1:]))
    assert_same(ahead.states, exact, fields=MOMENTS)
    # The density of the next y, on a grid's worth of one sensor, gives its moments.
    grid = np.linspace(-25, 25, 101)
    logs = [oracle.smoothed(arrays, np.vstack([Y[:2], [v, np.nan]])).log_likelihood for v in grid]
    weights = np.exp(logs) / np.exp(logs).sum()
    assert_allclose(ahead.mean[0, 0], weights @ grid, 1e-6)
    assert_allclose(ahead.cov[0, 0, 0], weights @ grid**2 - (weights @ grid) ** 2, 1e-6)


@pytest.mark.slow
def test_sequences_and_online_equal_single_series():
    model, method = model_of(ARRAYS), dx.GPB(2)
    many = dx.smooth(model, dx.Sequences([Y[:5], Y]), method=method)
    short = dx.smooth(model, np.vstack([Y[:5], [np.nan] * 2]), method=method).cut(np.s_[:5])
    assert_same(many[0], short)
    online, whole = dx.Online(model, method=dx.IMM()), dx.filter(model, Y, method=dx.IMM())
    for y in Y:
        online.step(y)
    assert_same(online.state, whole.cut(-1), fields=MOMENTS)


@pytest.mark.slow
def test_smoothing_beats_filtering_under_a_huge_prior_in_float32():
    """On such a target Kim's smoother is worse than the filter."""
    noise = np.array([[1 / 3, 1 / 2], [1 / 2, 1]])
    arrays = changed(
        transition_matrix=[[0.95, 0.05], [0.05, 0.95]],
        **{"F": [[1, 1], [0, 1]], "Q": [1e-3 * noise, noise], "H": [1, 0], "R": 2 * np.eye(2)},
        **{"b": 0, "d": 0, "m0": 0},
    )
    _, x, y = oracle.draw(arrays, 200, 0)
    vague = model_of(changed(arrays, P0=1e8 * np.eye(2)))
    post = dx.smooth(vague, y.astype(np.float32), method=dx.IMM())
    assert post.mean.dtype == np.float32
    assert np.sqrt(np.mean((post.mean - x)[:, 0] ** 2)) < 0.6  # The filter's is 0.75.
    start = oracle.smoothed(changed(arrays, P0=1e4 * np.eye(2)), y[:8])
    assert_allclose(post.std[0], np.sqrt(np.diag(start.cov[0])), 0.5)


def _turning(x, _):
    return jnp.array([x[0] + x[1], 0.9 * jnp.sin(x[1])])


@pytest.mark.slow
def test_identical_nonlinear_regimes_equal_the_ukf_across_the_seam_of_an_angle():
    angles = {"state_angles": [0], "observation_angles": [0]}
    regime = dx.NonlinearGaussian(
        f=_turning, Q=0.01, h=lambda x, _: x[0], R=0.02, m0=[2.9, 0.2], P0=0.02, **angles
    )
    model = dx.Switching(**{name: ARRAYS[name] for name in CHAIN}, regimes=[regime] * 2)
    y = np.array([2.9, 3.1, -3.0, np.nan, -2.7])
    found, expected = (
        dx.smooth(model, y, method=dx.IMM(dx.UKF())),
        dx.smooth(regime, y, method=dx.UKF()),
    )
    assert_same(found, expected, fields=["log_likelihood", "mean", "cov"])


@pytest.mark.slow
def test_a_list_of_linear_regimes_equals_the_stacked_model():
    model = model_of(ARRAYS)
    listed = dx.Switching(
        **{name: ARRAYS[name] for name in CHAIN}, regimes=[model.regime(0), model.regime(1)]
    )
    assert_same(*(dx.filter(each, Y, method=dx.IMM()) for each in (listed, model)))


@pytest.mark.slow
def test_fit_recovers_a_model_within_its_standard_errors():
    def model(moves, F, d):
        return dx.SwitchingLinearGaussian(
            initial_probs=dx.stationary(), transition_matrix=moves, F=F, d=d, Q=1, H=1, R=0.5, P0=1
        )

    truth = {"transition_matrix": [[0.95, 0.05], [0.1, 0.9]], "F": 0.7, "d": [-2.0, 2.0]}
    y = dx.simulate(model(*truth.values()), 1000, key=jax.random.key(0))[1]
    start = model(dx.simplex([[0.8, 0.2], [0.2, 0.8]]), dx.stable(0.3), dx.free([-1.0, 1.0]))
    fit = dx.fit(start, y, inference=dx.GPB(2))
    assert fit.converged
    for name, value in truth.items():
        assert np.all(np.abs(fit.params[name] - np.array(value)) < 3.5 * fit.stderr[name])
        assert np.all(fit.stderr[name] < 0.2)


@pytest.mark.slow
def test_a_saved_model_resumes_from_a_saved_state(tmp_path):
    model, method = model_of(ARRAYS), dx.IMM()
    online = dx.Online(model, method=method)
    for y in Y[:3]:
        online.step(y)
    dx.save(model, tmp_path / "model")
    dx.save(online.state, tmp_path / "state")
    resumed = dx.resume(dx.load(tmp_path / "state"), method)
    rest = dx.filter(dx.load(tmp_path / "model"), Y[3:], method=resumed)
    assert_same(rest, dx.filter(model, Y, method=method).cut(np.s_[3:]), fields=MOMENTS)
