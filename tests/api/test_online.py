"""Online filtering, resuming and fixed-lag smoothing, against dense and naive answers."""

import jax
import numpy as np
import pandas as pd
import pytest

import dynax as dx
from dynax.numerics.packing import Packing
from tests.inference.test_steps import StepsOnly
from tests.oracles import (
    STEPWISE,
    as_model,
    assert_close,
    dense_smoother,
    over_time,
    random_problem,
    scalar_model,
)

ARRAYS, Y = random_problem(0, 2, 2, 200)
Y[120, 0] = Y[121] = Y[199, 1] = np.nan
U = np.sin(np.arange(200.0))
MODEL = as_model(ARRAYS | {"B": np.ones((2, 1)), "D": np.ones((2, 1))})


def test_steps_equal_the_filter_as_the_gain_settles_and_gaps_unsettle_it():
    post, live, settled = dx.filter(MODEL, Y, inputs=U), dx.Online(MODEL), []
    for t, (y, u) in enumerate(zip(Y, U, strict=True)):
        mean = live.step(None if t == 121 else y.tolist(), u)
        assert_close((mean, live.cov, live.std), (post.mean[t], post.cov[t], post.std[t]), 1e-12)
        mean[:] = np.nan
        settled.append(live._mark.flat[1])
    assert settled[119] and not settled[120]
    assert live.steps == 200 and live.state.step == 199
    assert_close(live.log_likelihood, post.log_likelihood, 1e-12)


def test_a_refused_call_changes_nothing():
    live = dx.Online(MODEL)
    for t in range(100):
        live.step(Y[t], U[t])
    before = live.state, live.steps, live.log_likelihood
    for call, words in [
        (lambda: live.step([1.0, np.inf], 0.0), "y at step 100 is infinite"),
        (lambda: live.step([1.0, 2.0, 3.0], 0.0), "needs 2 per step"),
        (lambda: live.step(["1", "2"], 0.0), "holds text"),
        (lambda: live.step(Y[:2], 0.0), "Use extend"),
        (lambda: live.step(Y[0]), "inputs are needed"),
        (lambda: live.step(None, np.nan), "u at step 100"),
        (lambda: jax.jit(live.step)(Y[0], 0.0), "cannot be traced"),
    ]:
        with pytest.raises(dx.InputError, match=words):
            call()
        assert_close((live.state, live.steps, live.log_likelihood), before, 0)


def test_a_stored_state_resumes_and_new_values_compile_nothing(caplog):
    whole = dx.Online(MODEL)
    for t in range(5):
        whole.step(Y[t], U[t])
    resumed = dx.Online(MODEL, state=whole.state)
    assert_close(resumed.step(Y[5], U[5]), whole.step(Y[5], U[5]), 0)
    with jax.log_compiles():
        dx.Online(jax.tree.map(lambda x: x / 2, MODEL), state=whole.state).step(Y[6], U[6])
    assert "Compiling" not in caplog.text
    with pytest.raises(dx.InputError, match="state is a KalmanState with arrays of shapes"):
        dx.Online(scalar_model(), state=whole.state)


VARYING, SHORT = random_problem(1, 2, 1, 7, varying=STEPWISE)
SHORT[1:3] = np.nan
DIFFUSE = as_model(VARYING, STEPWISE, diffuse=(0, 1))


def exact(steps):
    arrays = {name: x[:steps] if name in STEPWISE else x for name, x in VARYING.items()}
    return dense_smoother(over_time(arrays, steps, STEPWISE), SHORT[:steps], diffuse=(0, 1))


@pytest.mark.slow
def test_fixed_lag_smoothing_equals_smoothing_the_data_so_far():
    live = dx.Online(DIFFUSE, lag=3)
    for steps, y in enumerate(SHORT[:, 0], 1):
        live.step(y)
        if steps > 3:
            log_likelihood, means, covs = exact(steps)
            found = live.smoothed()
            assert_close((found.mean, found.cov), (means[-4:], covs[-4:]))
            assert_close(live.log_likelihood, log_likelihood)
        else:
            assert np.isinf(live.smoothed().cov).all() and len(live.window.y) == steps
    with pytest.raises(dx.InputError, match="no per_step entry for step 7"):
        live.step(1.0)

    again = dx.Online(DIFFUSE, state=live.window.state, lag=3)
    with pytest.raises(dx.InputError, match="y at step 5 is infinite"):
        again.extend([0.0, 0.0, np.inf])
    again.extend(live.window.y)
    assert_close(again.smoothed(), live.smoothed(), 0)


def test_any_method_runs_online_and_resumes():
    model = as_model(VARYING, STEPWISE)
    log_likelihood, means, covs = dense_smoother(over_time(VARYING, 7, STEPWISE), SHORT)
    live = dx.Online(model, method=StepsOnly())
    live.step(SHORT[0])
    live.step(SHORT[1])
    live.extend(SHORT[2:])
    assert_close((live.mean, live.cov, live.log_likelihood), (means[-1], covs[-1], log_likelihood))
    with pytest.raises(dx.InputError, match="does not offer fixed-lag smoothing"):
        dx.Online(model, method=StepsOnly(), lag=2)


@pytest.mark.slow
@pytest.mark.parametrize("method", [dx.Kalman(), dx.Kalman(parallel=True), StepsOnly()], ids=repr)
def test_resumed_verbs_equal_an_uninterrupted_run(method):
    live = dx.Online(MODEL)
    live.extend(Y[:100], U[:100])
    later = {"inputs": U[100:], "method": dx.resume(live.state, method)}
    post, whole = dx.filter(MODEL, Y[100:], **later), dx.filter(MODEL, Y, inputs=U)
    assert_close((post.mean, post.cov), (whole.mean[100:], whole.cov[100:]))
    assert_close(live.log_likelihood + post.log_likelihood, whole.log_likelihood)
    if method != dx.Kalman(parallel=True):
        ahead = dx.forecast(MODEL, Y[100:197], 3, **later)
        assert_close(ahead, dx.forecast(MODEL, Y[:197], 3, inputs=U))


@pytest.mark.slow
def test_resumed_likelihoods_have_gradients_and_draws_the_smoothed_moments(x64):
    y, live = np.array([1.0, 2.0, 3.0]), dx.Online(scalar_model(P0=dx.diffuse()))
    live.step(0.0)
    method, same = dx.resume(live.state), scalar_model(P0=2.0)

    def slope(model, method):
        return jax.grad(lambda R: dx.log_likelihood(model(R), y, method=method))(1.0)

    resumed = slope(lambda R: scalar_model(R=R, P0=dx.diffuse()), method)
    assert_close(resumed, slope(lambda R: scalar_model(R=R, P0=2.0), None))
    key, count = jax.random.key(0), 4000
    model, post = scalar_model(P0=dx.diffuse()), dx.smooth(same, y)
    draws = dx.sample_posterior(model, y, key=key, num_samples=count, method=method)
    assert (np.abs(draws.mean(axis=0) - post.mean) < 4 * post.std / count**0.5).all()
    assert (np.abs(draws.var(axis=0) / post.std**2 - 1) < 4 * (2 / count) ** 0.5).all()


def test_resuming_keeps_a_root_that_float32_could_not_square():
    F, H, y = [[1, 1], [0, 1]], [[1, 0]], np.array([1, 2.001, 3.003, 4.002])
    model = dx.LinearGaussian(F=F, Q=0.0, H=H, R=1e-6, P0=1e10)
    first = dx.Online(model)
    first.step(y[:1].astype(np.float32))
    live = dx.Online(model, state=first.state)
    for observation in y[1:]:
        mean = live.step(observation)
    design = np.stack([np.ones(4), np.arange(-3.0, 1)], axis=1)
    assert mean.dtype == np.float32
    np.testing.assert_allclose(mean, np.linalg.lstsq(design, y)[0], 1e-6)
    np.testing.assert_allclose(live.cov, 1e-6 * np.linalg.inv(design.T @ design), 1e-4)


def test_packing_holds_any_int32_in_float32():
    tree = np.array([2**31 - 1, -(2**31), -70001], np.int32), np.bool_(True), np.ones(5000, "f")
    packing = Packing.of(tree, np.dtype(np.float32))
    np.testing.assert_equal(packing.unpack(jax.device_get(jax.jit(packing.pack)(tree))), tree)


@pytest.mark.slow
def test_a_resumed_particle_filter_keeps_its_quantiles():
    model, y = dx.stochastic_volatility(), Y[:12, 0]
    method = dx.ParticleFilter(200, key=jax.random.key(0))
    live, whole = dx.Online(model, method=method), dx.filter(model, y, method=method)
    live.extend(y[:8])
    assert_close(live.interval(), tuple(end[7] for end in whole.interval()))
    rest = dx.filter(model, y[8:], method=dx.resume(live.state, method))
    assert_close(rest.interval(), tuple(end[8:] for end in whole.interval()))


@pytest.mark.parametrize("freq", ["MS", "B", pd.offsets.CDay(holidays=["2024-01-05"])])
@pytest.mark.slow
def test_pandas_pieces_must_fit_together(freq):
    frame = pd.DataFrame(Y[:12], pd.date_range("2024-01-01", periods=12, freq=freq), ["a", "b"])
    live = dx.Online(as_model(ARRAYS))
    live.extend(frame[:3])
    live.extend(frame.iloc[[3]].set_axis(list(frame.index[3:4])))
    for bad, message in (
        (lambda: live.extend(frame[5:8]), "go on from.*skips"),
        (lambda: live.extend(frame[3:6]), "go on from.*duplicate"),
        (lambda: live.extend(frame[4:7][["b", "a"]]), "one order"),
        (lambda: live.step(frame.iloc[4][["b", "a"]]), "one order"),
    ):
        with pytest.raises(dx.InputError, match=message):
            bad()
    live.extend(frame[4:7])
    live.step(frame.iloc[7])
    live.extend(frame[8:11])
    live.extend(frame[11:].reset_index(drop=True))
    assert live.steps == 12
