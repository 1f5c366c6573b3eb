"""An HMM through pandas, online use, approximate methods and simulation."""

import jax
import numpy as np
import pandas as pd
import pytest

import dynax as dx

MATRIX = np.array([[0.9, 0.1], [0.3, 0.7]])
MODEL = dx.HMM(initial_probs=[0.5, 0.5], transition_matrix=MATRIX, emissions=dx.Normal([0, 2], 1))
Y = np.array([0.1, 2.2, np.nan, 1.4, -0.3, 0.9])


def test_pandas_in_gives_pandas_out():
    y = pd.Series(Y, pd.period_range("2020", periods=6, freq="Y")).astype("Float64")
    probs, path = dx.smooth(MODEL, y).probs, dx.viterbi(MODEL, y)
    assert probs.index.equals(y.index)
    assert path.index.equals(y.index)
    np.testing.assert_allclose(probs, dx.smooth(MODEL, Y).probs)
    np.testing.assert_array_equal(path, dx.viterbi(MODEL, Y))


def test_online_and_resumed_runs_equal_the_whole():
    whole, online = dx.filter(MODEL, Y), dx.Online(MODEL)
    for y, probs in zip(Y[:3], whole.probs, strict=False):
        online.step(y)
        np.testing.assert_allclose(online.probs, probs)
    rest = dx.smooth(MODEL, Y[3:], method=dx.resume(online.state))
    np.testing.assert_allclose(rest.probs, dx.smooth(MODEL, Y).probs[3:])
    pairs = dx.pair_posteriors(MODEL, Y[3:], method=dx.resume(online.state))
    np.testing.assert_allclose(pairs, dx.pair_posteriors(MODEL, Y)[3:])
    assert online.log_likelihood + rest.log_likelihood == pytest.approx(whole.log_likelihood)


def test_a_stored_state_keeps_odds_that_no_probability_could_hold():
    model = dx.HMM(
        initial_probs=[0.5, 0.5], transition_matrix=np.eye(2), emissions=dx.Normal([0, 50], 1)
    )
    online = dx.Online(model)
    online.extend([0.0, 0.0])
    rest = dx.filter(model, [50.0] * 3, method=dx.resume(online.state))
    np.testing.assert_allclose(rest.probs[:, 1], [0, 0.5, 1], atol=1e-12)


def test_the_particle_filter_runs_on_the_same_model():
    count = 20_000
    post = dx.filter(MODEL, Y, method=dx.ParticleFilter(count), key=jax.random.key(0))
    exact = dx.filter(MODEL, Y)
    np.testing.assert_allclose(post.mean[:, 0], exact.probs[:, 1], atol=5 / np.sqrt(count))
    assert post.log_likelihood == pytest.approx(exact.log_likelihood, abs=10 / np.sqrt(count))


def test_simulated_moves_and_emissions_follow_the_model():
    x, y = dx.simulate(MODEL, 20_000, key=jax.random.key(0))
    for state in (0, 1):
        after, seen = x[1:][x[:-1] == state], y[x == state]
        assert after.mean() == pytest.approx(MATRIX[state, 1], abs=2 / np.sqrt(len(after)))
        assert seen.mean() == pytest.approx(2 * state, abs=4 / np.sqrt(len(seen)))


def test_the_wrong_method_or_model_is_named():
    level = dx.LinearGaussian(F=1.0, H=1.0, Q=1.0, R=1.0, P0=1.0)
    with pytest.raises(dx.InputError, match="finitely many states"):
        dx.viterbi(level, Y)
    with pytest.raises(dx.InputError, match="not a LinearGaussian"):
        dx.filter(level, Y, method=dx.ForwardBackward())


def test_the_emissions_alone_may_tell_the_number_of_states():
    chain = {"initial_probs": dx.stationary(), "transition_matrix": lambda u: u}
    for loc in (dx.per_step(np.zeros((9, 3, 2))), dx.free(np.zeros((3, 2)))):
        assert dx.HMM(**chain, emissions=dx.Normal(loc, np.ones((1, 2)))).size == 3


def test_a_model_without_values_has_no_durations():
    with pytest.raises(dx.InputError, match="no values until it has seen data"):
        dx.expected_durations(dx.hmm(2))


@pytest.mark.parametrize("wrap", [np.array, dx.covariance])
def test_a_matrix_that_could_be_a_diagonal_for_each_state_is_refused(wrap):
    emissions = dx.MultivariateNormal(np.eye(2), wrap([[2.0, 1.0], [1.0, 2.0]]))
    with pytest.raises(dx.InputError, match=r"cov\[None\]"):
        dx.HMM(initial_probs=[0.5, 0.5], transition_matrix=MATRIX, emissions=emissions)
