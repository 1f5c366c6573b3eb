"""What `diagnose` says of right models and of wrong ones."""

import numpy as np
import pytest

import dynax as dx
from dynax.diagnostics.findings import GAUSSIAN_ADVICE, Sample, examine

T = 300
TRUE = {"F": np.diag([0.9, 0.5]), "Q": np.eye(2), "H": np.eye(2), "R": np.eye(2), "b": np.zeros(2)}


def model_with(**changes):
    return dx.LinearGaussian(**TRUE | changes, P0=4.0)


def simulated(seed, missing=0.1, **changes):
    rng, true = np.random.default_rng(seed), TRUE | changes
    x = rng.multivariate_normal(true["b"], true["Q"], T)
    x[0] = 2 * rng.normal(size=2)
    for t in range(1, T):
        x[t] += true["F"] @ x[t - 1]
    y = x + rng.multivariate_normal(np.zeros(2), true["R"], T)
    return np.where(rng.random(y.shape) < missing, np.nan, y)


def assert_rate(alarms, rate):
    """At most `rate`, to three standard errors, and not bought by tests that never fire."""
    error = 3 * np.sqrt(rate * (1 - rate) / len(alarms))
    assert max(rate / 2 - error, 0) < np.mean(alarms) < rate + error


def test_a_right_model_raises_false_alarms_at_the_stated_rate():
    model = model_with()
    assert_rate([not dx.diagnose(model, simulated(seed)).ok for seed in range(400)], 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "m", "gaps"), [(15, 1, 0), (120, 1, 0.3), (40, 5, 0.6)])
def test_the_rate_holds_for_short_and_sparse_series(steps, m, gaps):
    rng = np.random.default_rng(0)
    draws = np.where(rng.random((2000, steps, m)) < gaps, np.nan, rng.normal(size=(2000, steps, m)))
    least = [
        min(f.p_value for f in examine(Sample(z, None, range(m), steps // 5), GAUSSIAN_ADVICE))
        for z in draws
    ]
    assert_rate(np.less(least, 0.05), 0.05)


@pytest.mark.parametrize(
    ("truth", "test", "problem"),
    [
        ({"Q": 2 * np.eye(2), "R": 2 * np.eye(2)}, "too large", "overconfident"),
        ({"Q": np.eye(2) / 2, "R": np.eye(2) / 2}, "too small", "underconfident"),
        ({"F": np.diag([0.9, -0.5])}, "autocorrelation", "missing dynamics"),
        ({"b": np.array([0, 0.8])}, "bias", "missing dynamics"),
        ({"F": np.array([[0.9, 0.7], [0, 0.5]])}, "cross-correlation", "missing dynamics"),
        ({"R": np.array([[1, 0.95], [0.95, 1]])}, "correlation", "missing a correlation"),
    ],
)
def test_each_fault_is_named(truth, test, problem):
    report = dx.diagnose(model_with(), simulated(0, **truth), false_alarm_rate=0.01)
    assert report.p_values[test] < 0.01 and problem in report.problems and problem in str(report)
    if "confident" in problem:
        assert report.verdict == problem


def test_opposite_faults_in_two_sensors_do_not_cancel():
    noise = np.diag([1.6, 0.4])
    report = dx.diagnose(model_with(), simulated(0, Q=noise, R=noise))
    assert report.problems == ("overconfident", "underconfident")
    assert "sensor 0" in str(report) and "sensor 1" in str(report)


def test_a_sparse_sensor_is_tested_over_its_own_readings():
    y = simulated(0, missing=0)
    y[:, 1] = np.where(np.arange(T) % 6, np.nan, 2 * np.sin(np.arange(T) / 20))
    assert dx.diagnose(model_with(), y, lags=3).p_values["autocorrelation"] < 1e-3


def test_sequences_are_pooled_with_no_pair_across_two():
    model, ys = dx.LinearGaussian(F=0, Q=1, H=1, R=1, P0=1), [[1, 2, 3], [4, 5]]
    report = dx.diagnose(model, dx.Sequences(ys), lags=1)
    np.testing.assert_allclose(report.standardised[:, 0], np.arange(1, 6) / 2**0.5)
    np.testing.assert_allclose(report.autocorrelation, [[(2 + 0 + 2) / 10]])


def test_bad_input_is_refused():
    with pytest.raises(dx.InputError, match="nothing to test"):
        dx.diagnose(model_with(), np.full((T, 2), np.nan))
    with pytest.raises(dx.InputError, match="false_alarm_rate"):
        dx.diagnose(model_with(), simulated(0), false_alarm_rate=5)
    with pytest.raises(dx.InferenceError, match="step 1"):
        dx.diagnose(model_with(Q=np.zeros((2, 2)), R=np.zeros((2, 2))), simulated(0, missing=0))
