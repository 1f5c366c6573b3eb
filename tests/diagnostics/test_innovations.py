"""Innovations, NEES and whiteness, against statsmodels and dense algebra."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter
from statsmodels.tsa.stattools import acf

import dynax as dx
from tests.inference.test_steps import StepsOnly
from tests.oracles import as_model, assert_close, random_problem, scalar_model

ARRAYS, Y = random_problem(0, 2, 2, 40, missing=0.2)
U = np.linspace(-1, 1, 40)
MODEL = as_model(ARRAYS | {"D": np.ones((2, 1))})
same = np.testing.assert_allclose


def statsmodels_filter(arrays, y, diffuse=False):
    peer = KalmanFilter(y.shape[1], len(arrays["m0"]), tolerance=0)
    peer.bind(np.ascontiguousarray(y))
    names = "transition state_cov state_intercept design obs_cov obs_intercept"
    for name, ours in zip(names.split(), "FQbHRd", strict=True):
        peer[name] = arrays[ours]
    peer["selection"] = np.eye(len(arrays["m0"]))
    peer.initialize_diffuse() if diffuse else peer.initialize_known(arrays["m0"], arrays["P0"])
    return peer.filter()


@pytest.mark.parametrize("method", [None, StepsOnly()], ids=["Kalman", "steps only"])
def test_innovations_agree_with_statsmodels(method):
    found = dx.innovations(MODEL, Y, inputs=U, method=method)
    peer = statsmodels_filter(ARRAYS, Y - U[:, None])
    errors, cov = peer.forecasts_error.T, peer.forecasts_error_cov.transpose(2, 0, 1)
    same(found.errors, errors, 1e-9)
    same(found.cov, cov, 1e-9)
    for t, seen in enumerate(~np.isnan(Y)):
        z = np.linalg.solve(np.linalg.cholesky(cov[t][np.ix_(seen, seen)]), errors[t, seen])
        same(found.standardised[t, seen], z, 1e-9)
        same(found.nis.values[t], z @ z if seen.any() else np.nan, 1e-9)
    assert (np.isnan(found.standardised) == np.isnan(Y)).all()
    assert (found.nis.dof == (~np.isnan(Y)).sum(axis=1)).all()
    same(found.nis.band(0.9), scipy.stats.chi2.interval(0.9, found.nis.dof))


def test_units_change_nothing_but_units():
    units = np.array([1e-9, 1e7])
    arrays = ARRAYS | {name: (ARRAYS[name].T * units).T for name in "Hd"}
    arrays |= {"R": ARRAYS["R"] * np.outer(units, units), "D": units[:, None]}
    found, plain = (
        dx.innovations(model, y, inputs=U)
        for model, y in [(as_model(arrays), Y * units), (MODEL, Y)]
    )
    same(found.standardised, plain.standardised, 1e-9)
    same(found.errors, plain.errors * units[None], 1e-9)


def test_diffuse_steps_are_left_out_and_pandas_labels_kept():
    arrays, y = random_problem(1, 2, 1, 12)
    # Whole numbers, so that rounding does not prolong statsmodels' diffuse phase.
    arrays |= {"F": np.array([[1.0, 1], [0, 1]]), "H": np.array([[1.0, 0]])}
    y[1] = np.nan
    series = pd.Series(y[:, 0], pd.date_range("2020", periods=12), name="flow")
    found = dx.innovations(as_model(arrays, diffuse=(0, 1)), series)
    peer = statsmodels_filter(arrays, y, diffuse=True)
    assert np.isinf(found.cov[:3]).all()
    assert found.standardised["flow"].isna().tolist() == [True] * 3 + [False] * 9
    same(found.standardised[3:], peer.standardized_forecasts_error.T[3:], 1e-8)
    for labelled in (found.errors, found.nis.values, found.nis.dof, *found.nis.band()):
        assert labelled.index.equals(series.index)


class Angles(StepsOnly):
    def innovation(self, model, state, y, u=None):
        found = super().innovation(model, state, y, u)
        return dx.Moments((found.mean + np.pi) % (2 * np.pi) - np.pi, found.cov)


def test_a_method_may_wrap_its_innovations():
    found = dx.innovations(scalar_model(m0=3.1, P0=0.01, R=0.03), [-3.1], method=Angles())
    same(found.standardised, [[(2 * np.pi - 6.2) / 0.2]])


@pytest.mark.slow
def test_derivatives_hold_at_singular_noise_and_gaps(x64):
    y = np.array([1.0, np.nan, 3.0, 2.0])

    def loss(R):
        found = dx.innovations(scalar_model(Q=0.0, R=R), y)
        return jax.numpy.nansum(found.nis.values) + found.cov.sum() + found.errors[2, 0]

    assert_close(jax.grad(loss)(1.0), (loss(1 + 1e-6) - loss(1 - 1e-6)) / 2e-6, 1e-7)


def test_whiteness_agrees_with_statsmodels():
    z = np.random.default_rng(0).normal(size=(80, 2)).cumsum(axis=0)
    peer = acorr_ljungbox(z[:, 1], 10)
    same(dx.ljung_box(z, 10).statistic[:, 1], peer["lb_stat"])
    same(dx.ljung_box(z[:, 1], 10).p_value, peer["lb_pvalue"])
    z[::7] = np.nan
    found = dx.autocorrelation(pd.DataFrame(z, columns=["a", "b"]), 10)
    same(found["a"], acf(z[:, 0], nlags=10, missing="conservative")[1:])
    assert found.index.tolist() == list(range(1, 11))
    with pytest.raises(dx.InputError, match="less than the 80 steps"):
        dx.ljung_box(z, 80)


def test_nees_counts_the_directions_that_have_a_finite_variance():
    units, line = np.array([1e-8, 1e8]), np.ones((2, 2))
    cov = np.array([[[2, 1], [1, 2]], line, line, np.diag([np.inf, 4]), line, np.diag([0, 1])])
    errors = np.array([[1, -1], [2, 2], [2, 1], [5, 2], [np.nan, 3], [1, 1]])
    result = dx.Moments(np.ones((6, 1)) * units, cov * np.outer(units, units))
    found = dx.nees(result, (1 + errors) * units)
    same(found.values, [2, 4, np.inf, 1, 9, np.inf])
    assert found.dof.tolist() == [2, 1, 1, 1, 1, 1]
    with pytest.raises(dx.InputError, match=r"\(5, 2\).*\(6, 2\)"):
        dx.nees(result, errors[1:])


def test_nees_takes_declared_angles_the_short_way_round():
    compass = dx.NonlinearGaussian(
        f=lambda x, u: x, Q=0.01, h=lambda x, u: x, R=1.0, m0=3.1, P0=0.04, state_angles=[0]
    )
    y, truth, method = np.full(2, np.nan), np.full(2, 3.3 - 2 * np.pi), dx.EKF()
    same(dx.nees(dx.filter(compass, y, method=method), truth).values, [1, 4 / 5])
    same(dx.nees(dx.forecast(compass, y, 2, method=method), truth).values, [4 / 6, 4 / 7])
