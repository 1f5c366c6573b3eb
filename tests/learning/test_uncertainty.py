import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynax as dx
from tests.learning.problems import NILE, level, walks

NILE_ERRORS = {"Q": 1280.3722993, "R": 3145.53645055}
"""From differences of the log-likelihood, and confirmed by statsmodels' cov_type="approx"."""

ZIGZAG = np.random.default_rng(0).normal(size=100) + (-1) ** np.arange(100)
"""Its best Q is 0, and then R is a sample variance."""


def regression(prior=None, fixed=None):
    slopes = dx.free(np.zeros(3), prior=prior, fixed=fixed)
    return dx.LinearGaussian(F=0.0, Q=0.0, P0=0.0, H=0.0, R=dx.positive(1.0), D=slopes)


def quadratic(first_year):
    years = first_year + np.arange(100.0)
    y = years / 10 + np.random.default_rng(0).normal(size=100)
    return y, np.stack([years**0, years, years**2], axis=1)


def test_the_nile():
    fit = dx.fit(level(), NILE)
    assert fit.stderr == pytest.approx(NILE_ERRORS, rel=1e-5)
    assert fit.caveats == {"Q": "", "R": ""}
    assert fit.labels == ["Q", "R"]
    assert fit.stderr["Q"].dtype == fit.cov.dtype == fit.aic.dtype == np.float64
    assert fit.aic == pytest.approx(2 * 633.4646 + 4, abs=1e-3)
    assert fit.bic == pytest.approx(2 * 633.4646 + 2 * np.log(100), abs=1e-3)
    lower, upper = fit.interval(0.9)
    factor = np.exp(1.644854 * 1280.37 / 1469.18)
    assert (lower["Q"], upper["Q"]) == pytest.approx((1469.18 / factor, 1469.18 * factor), rel=1e-4)
    assert all(x in fit.summary() for x in ("1280.3", "3145.5", "266.2", "1270.929", "1276.139"))
    with pytest.raises(dx.InputError, match="level"):
        fit.interval(95)


def test_the_nile_with_gaps():
    y = NILE.copy()
    y[20:40] = y[60:80] = np.nan
    fit = dx.fit(level(), y)
    assert fit.params == pytest.approx({"Q": 685.82108, "R": 17899.84165}, rel=1e-4)
    assert fit.bic - fit.aic == pytest.approx(2 * np.log(60) - 4)
    published = dx.log_likelihood(level(1469.1, 15099.0), y)
    assert published == pytest.approx(-381.506001309, abs=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_the_covariance_inverts_the_hessian_of_autodiff(dtype, tolerance):
    def build(phi, q, r, mean):
        return dx.LinearGaussian(F=phi, Q=q, H=1.0, R=r, d=mean, P0=dx.stationary())

    start = {"phi": dx.stable(0.5), "q": dx.positive(1e3), "r": dx.positive(1e4)}
    fit = dx.fit(dx.parametric(build, mean=dx.free(900.0), **start), NILE.astype(dtype))

    def loss(values):
        return -dx.log_likelihood(build(**dict(zip(fit.labels, values, strict=True))), NILE)

    with jax.enable_x64(True):
        at = np.array([fit.params[name] for name in fit.labels], np.float64)
        exact = np.linalg.inv(jax.jit(jax.hessian(loss))(at))
    units = np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))
    np.testing.assert_allclose(fit.cov / units, exact / units, atol=tolerance)
    lower, upper = fit.interval(0.9999)
    assert -1 < lower["phi"] < fit.params["phi"] < upper["phi"] < 1


def test_jax_data_give_jax_errors():
    fit = dx.fit(level(), jnp.asarray(NILE))
    for array in (fit.stderr["Q"], fit.cov, fit.interval()[0]["R"], fit.bic):
        assert isinstance(array, jax.Array)
        assert array.dtype == np.float32
    assert jax.tree.map(float, fit.stderr) == pytest.approx(NILE_ERRORS, rel=1e-3)


def test_the_summary_compiles_nothing(caplog):
    fit = dx.fit(level(), NILE)
    with jax.log_compiles():
        fit.summary()
    assert not caplog.records


@given(st.floats(-30, 30))
def test_units_change_only_the_units_of_the_errors(exponent):
    fit = dx.fit(level(1, 1), NILE * 10**exponent)
    assert fit.stderr["Q"] / 100**exponent == pytest.approx(NILE_ERRORS["Q"], rel=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_variance_at_zero_has_no_error_and_spoils_no_other(dtype):
    fit = dx.fit(level(1, 1), ZIGZAG.astype(dtype))
    assert fit.caveats == {"Q": "boundary", "R": ""}
    assert np.isnan([fit.stderr["Q"], *(end["Q"] for end in fit.interval()), *fit.cov[0]]).all()
    assert fit.stderr["R"] == pytest.approx(ZIGZAG.var(ddof=1) * np.sqrt(2 / 99), rel=1e-4)
    assert "boundary" in fit.summary()


def test_a_probability_at_zero_spoils_no_other():
    def shares(p):
        return dx.LinearGaussian(F=0.0, Q=0.0, P0=0.0, H=np.zeros((3, 1)), R=0.01, d=p)

    y = np.tile([-0.2, 0.3, 0.7], (50, 1))
    fit = dx.fit(dx.parametric(shares, p=dx.simplex([0.2, 0.4, 0.4])), y)
    assert list(fit.caveats["p"]) == ["boundary", "", ""]
    np.testing.assert_allclose(fit.stderr["p"][1:], np.sqrt(0.01 / 100), rtol=1e-5)


def test_a_covariance_has_wisharts_errors_until_it_is_singular():
    def model(R):
        return dx.LinearGaussian(F=np.zeros((2, 2)), Q=0.5, P0=0.5, H=np.eye(2), R=R)

    y = np.random.default_rng(0).normal(size=(100, 2)) @ [[2.0, 1.0], [0.0, 3.0]]
    fit, S = dx.fit(model(dx.covariance(np.eye(2))), y), y.T @ y / 100
    expected = np.sqrt((S**2 + np.outer(S.diagonal(), S.diagonal())) / 100)
    np.testing.assert_allclose(fit.stderr["R"], expected, rtol=1e-5)
    assert fit.labels == ["R[0, 0]", "R[1, 0]", "R[1, 1]"]
    singular = dx.fit(model(dx.covariance(np.eye(2))), y[:, [0, 0]])
    assert singular.caveats["R"].tolist() == [["", "boundary"], ["boundary", ""]]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_curved_ridge_is_not_identified_and_spoils_no_other(dtype):
    def build(a, b, R, unused):
        return dx.LinearGaussian(F=1.0, H=1.0, Q=a**2 + b**2, R=R, P0=dx.diffuse())

    wrapped = {"a": dx.free(10), "b": dx.free(20), "R": dx.positive(1e4), "unused": dx.positive(1)}
    fit = dx.fit(dx.parametric(build, **wrapped), NILE.astype(dtype))
    assert fit.caveats == dict.fromkeys(wrapped, "not identified") | {"R": ""}
    assert fit.stderr["R"] == pytest.approx(NILE_ERRORS["R"], rel=1e-3)


def test_nearly_collinear_regressors_have_errors_and_collinear_ones_have_none():
    y, X = quadratic(1900)
    fit = dx.fit(regression(), y, inputs=X)
    least_squares = np.sqrt(fit.params["R"] * (np.linalg.pinv(X) ** 2).sum(axis=1))
    np.testing.assert_allclose(fit.stderr["D"], least_squares, rtol=1e-5)
    X[:, 2] = 3 * X[:, 1]
    fit = dx.fit(regression(), y, inputs=X)
    assert list(fit.caveats["D"]) == ["", "not identified", "not identified"]


def test_a_prior_gives_the_posteriors_curvature_and_a_fixed_entry_has_none():
    y, X = quadratic(0)
    model = regression(dx.Normal(0.0, 0.1), fixed=[False, False, True])
    fit = dx.fit(model, y, inputs=X)
    X, r, slopes = X[:, :2], fit.params["R"], fit.params["D"][:2]
    rest = y - X @ slopes
    cross = (X.T @ rest / r**2)[None]
    hessian = np.block(
        [[rest @ rest / r**3 - 50 / r**2, cross], [cross.T, X.T @ X / r + 100 * np.eye(2)]]
    )
    assert fit.labels == ["R", "D[0]", "D[1]"]
    np.testing.assert_allclose(fit.cov, np.linalg.inv(hessian), rtol=1e-6)
    assert (fit.stderr["D"][2], fit.interval()[1]["D"][2]) == (0, 0)
    assert fit.aic == pytest.approx(6 - 2 * fit.log_likelihood)


def test_errors_are_arranged_like_a_free_pytree():
    def build(line):
        return dx.LinearGaussian(F=0.0, Q=0.0, P0=0.0, H=0.0, R=4.0, d=line["mean"])

    fit = dx.fit(dx.parametric(build, line=dx.free({"mean": 1.0, "idle": np.ones(2)})), ZIGZAG)
    assert fit.stderr["line"]["mean"] == pytest.approx(0.2)
    assert list(fit.caveats["line"]["idle"]) == ["not identified"] * 2


def test_an_unfinished_fit_has_errors_only_if_it_is_all_but_there():
    far = dx.fit(level(1, 1), NILE, max_iterations=2)
    assert set(far.caveats.values()) == {"not converged"}
    assert np.isnan(far.cov).all()
    near = dx.fit(level(1500, 15000), NILE, max_iterations=1)
    assert not near.converged
    assert near.stderr == pytest.approx(NILE_ERRORS, rel=0.05)


def test_later_changes_to_the_data_do_not_reach_the_errors():
    # JAX shares the memory of an array that is aligned like this.
    spare = np.zeros(208)
    ys = spare[-spare.ctypes.data % 64 // 8 :][:200].reshape(2, 100)
    ys[:] = NILE
    one, each = dx.fit(level(), ys[0]), dx.fit_each(level(), ys)
    together = dx.fit(level(), dx.Sequences(ys))
    ys[:], each.params["Q"][:] = 0, 0
    assert one.stderr == pytest.approx(NILE_ERRORS, rel=1e-5)
    np.testing.assert_allclose(each.stderr["Q"], NILE_ERRORS["Q"], rtol=1e-5)
    assert together.stderr["Q"] * np.sqrt(2) == pytest.approx(NILE_ERRORS["Q"], rel=1e-5)


def test_a_fit_sent_between_processes_keeps_its_precision():
    fit = dx.fit(level(), NILE)
    assert pickle.loads(pickle.dumps(fit)).stderr == fit.stderr


def test_each_series_has_the_errors_of_its_own_fit():
    ys = [NILE[:90], np.full(95, np.nan), ZIGZAG, np.zeros(100), NILE]
    fits = dx.fit_each(level(1, 1), ys)
    assert list(fits.caveats["Q"]) == ["", "not converged", "boundary", "not converged", ""]
    assert fits.cov.shape == (5, 2, 2)
    for i in (2, 4):
        alone = dx.fit(level(1, 1), ys[i])
        np.testing.assert_allclose(fits.cov[i], alone.cov, rtol=1e-4)
        assert fits.bic[i] == pytest.approx(alone.bic)
    assert "1 boundary" in fits.summary()


@pytest.mark.slow
def test_intervals_cover_the_parameters_and_the_future():
    count, ahead = 2000, 5
    steps, noise = np.random.default_rng(0).normal(size=(2, count, 400 + ahead))
    ys = steps.cumsum(axis=1) + noise
    fits = dx.fit_each(level(2, 2), ys[:, :-ahead])
    lower, upper = fits.interval(0.95)
    covered = [(lower[name] < 1) & (upper[name] > 1) for name in "QR"]
    forecasts = jax.vmap(lambda model, y: dx.forecast(model, y, steps=ahead))
    lower, upper = forecasts(fits.model, ys[:, :-ahead]).interval(0.95)
    covered += list(((lower[..., 0] < ys[:, -ahead:]) & (ys[:, -ahead:] < upper[..., 0])).T)
    np.testing.assert_allclose(np.mean(covered, 1), 0.95, atol=3.5 * np.sqrt(0.95 * 0.05 / count))


def test_small_variances_are_either_on_the_boundary_or_measured():
    ys = walks(200) / 30 + np.random.default_rng(1).normal(size=(200, 100))
    fits = dx.fit_each(level(1, 1), ys)
    on_boundary = fits.caveats["Q"] == "boundary"
    assert 20 < on_boundary.sum() < 180
    np.testing.assert_array_equal(on_boundary, fits.params["Q"] < 1e-6)
    np.testing.assert_array_equal(on_boundary, np.isnan(fits.stderr["Q"]))
    assert np.isfinite(fits.stderr["R"]).all()


def test_another_maximum_on_the_way_to_a_bound_is_no_boundary():
    def build(frequency):
        return dx.LinearGaussian(
            F=0.0, Q=0.0, P0=0.0, H=0.0, R=1.0, d=lambda t: jnp.sin(frequency * t).reshape(1)
        )

    t = np.arange(100.0)
    for frequency in (0.5, 0.6, 0.7, 0.8):
        slopes, y = t * np.cos(frequency * t), np.sin(frequency * t)
        fit = dx.fit(dx.parametric(build, frequency=dx.positive(frequency)), y, inputs=t)
        assert fit.stderr["frequency"] == pytest.approx((slopes @ slopes) ** -0.5, rel=1e-5)


def test_a_sum_is_reported_in_its_own_order_with_its_diffuse_states():
    fit = dx.fit(dx.noise() + dx.level(), NILE)
    names, summary = ["noise.variance", "level.variance"], fit.summary()
    assert list(fit.params) == list(fit.stderr) == fit.labels == names
    assert summary.index(names[0]) < summary.index(names[1])
    assert fit.cov.diagonal() ** 0.5 == pytest.approx([NILE_ERRORS[x] for x in "RQ"], rel=1e-4)
    assert fit.diffuse_states == 1
    assert "1 diffuse state." in summary
