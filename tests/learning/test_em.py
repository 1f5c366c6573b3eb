"""Whole fits by EM: where they end, what they report, and what they refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dynax as dx
from tests.learning.problems import NILE, NILE_LOG_LIKELIHOOD, NILE_VARIANCES, level, walks
from tests.oracles import assert_close, scalar_model

EM, PLAIN = dx.EM(), dx.EM(accelerate=False)


@pytest.mark.parametrize("method", [EM, PLAIN])
@pytest.mark.parametrize("start", [(1e3, 1e4), (1, 1), (1e-12, 1e4), (1e12, 1e-6)])
def test_the_nile_from_near_and_from_plateaus(method, start):
    fit = dx.fit(level(*start), NILE, method=method)
    assert fit.converged and fit.log_likelihood == pytest.approx(NILE_LOG_LIKELIHOOD, abs=1e-4)
    assert fit.params == pytest.approx(NILE_VARIANCES, rel=1e-4)
    assert len(fit.history) == fit.iterations + 1 and (np.diff(fit.history) >= 0).all()
    assert fit.history[-1] == pytest.approx(dx.log_likelihood(fit.model, NILE), abs=1e-9)
    assert "converged" in fit.summary()


def test_a_crawl_to_a_boundary_is_not_convergence():
    noise = np.random.default_rng(3).normal(size=len(NILE))
    best = dx.fit(level(1, 1), noise).log_likelihood
    slow = dx.fit(level(1, 1), noise, method=PLAIN, tolerance=1e-3)
    assert np.diff(slow.history)[-1] < 1e-4 and best - slow.log_likelihood > 0.01
    assert slow.status == "limit reached"
    fast = dx.fit(level(1, 1), noise, method=EM)
    assert fast.converged and fast.log_likelihood == pytest.approx(best, abs=1e-7)


def test_statuses():
    short = dx.fit(level(), NILE, method=EM, max_iterations=2, tolerance=1e-12)
    assert (short.status, short.iterations, len(short.history)) == ("limit reached", 2, 3)
    unbounded = dx.fit(level(1, 1), 0 * NILE, method=EM, max_iterations=5000)
    assert unbounded.status == "non-finite" and np.isfinite(unbounded.log_likelihood)
    assert min(unbounded.params.values()) > 0
    with pytest.raises(dx.InputError, match="infinite"):
        dx.fit(level(), np.append(NILE[1:], np.inf), method=EM)


def test_restarts_follow_the_key():
    def maxima(seed):
        options = {"restarts": 2, "key": jax.random.key(seed), "max_iterations": 3}
        fit = dx.fit(level(), NILE, method=EM, **options)
        assert fit.log_likelihood == fit.maxima.max()
        return fit.maxima

    assert (maxima(0) == maxima(0)).all() and (maxima(0) != maxima(1))[1:].all()


def test_each_series_gets_its_own_fit_and_status():
    ys = walks(5)
    ys[1], ys[3, 7], ys[4, ::3] = np.nan, np.inf, np.nan
    fits = dx.fit_each(level(1, 1), ys, method=EM)
    assert list(fits.status) == ["converged", "no data", "converged", "non-finite", "converged"]
    for number in (0, 2, 4):
        assert_close(fits.log_likelihood[number], dx.fit(level(1, 1), ys[number]).log_likelihood)


@pytest.mark.slow
def test_a_batch_in_lanes_and_on_a_mesh_reaches_the_maxima_of_lbfgs():
    ys, mesh = walks(40), jax.make_mesh((jax.device_count(),), ("series",))
    fits = dx.fit_each(level(1, 1), ys, method=EM, mesh=mesh)
    assert fits.converged.all()
    assert_close(
        fits.log_likelihood, np.array([dx.fit(level(1, 1), y).log_likelihood for y in ys]), 1e-8
    )
    many = dx.Sequences([y[: 100 - number] for number, y in enumerate(ys[:9])])
    fit = dx.fit(level(1, 1), many, method=EM, mesh=mesh)
    assert fit.converged
    assert_close(fit.params, dx.fit(level(1, 1), many).params, 1e-5)


@pytest.mark.slow
def test_masked_matrices_with_gaps_reach_the_maximum_of_lbfgs():
    def model(F, Q, H, R, d):
        return dx.LinearGaussian(F=F, Q=Q, H=H, R=R, d=d, P0=4.0)

    F, H = np.array([[0.8, 0.0], [0.3, -0.5]]), np.array([[1, 0], [0, 1], [0.7, -0.4]])
    Q, R = np.array([[1, 0.6], [0.6, 1]]), 0.3 * np.eye(3) + 0.1
    y = np.array(dx.simulate(model(F, Q, H, R, 3.0), steps=600, key=jax.random.key(0))[1])
    y[np.random.default_rng(0).random(y.shape) < 0.2] = np.nan
    start = model(
        dx.free(F / 2, fixed=F == 0),
        dx.covariance(np.eye(2)),
        dx.free(np.eye(3, 2), fixed=np.indices(H.shape)[0] < 2),
        dx.covariance(np.eye(3)),
        dx.free(np.zeros(3)),
    )
    fit, other = dx.fit(start, y, method=EM), dx.fit(start, y)
    assert fit.converged and fit.log_likelihood == pytest.approx(other.log_likelihood, abs=1e-6)
    assert_close(fit.params, other.params, 1e-3)


def test_identical_channels_in_single_precision_stop_with_a_reason():
    y = np.tile(1000 + np.sin(np.arange(200.0)), (2, 1)).T.astype(np.float32)
    model = scalar_model(H=[[1], [1]], Q=dx.positive(1.0), R=dx.covariance(np.eye(2)), m0=1000.0)
    fit = dx.fit(model, jnp.asarray(y), method=EM, max_iterations=300)
    R = np.asarray(fit.params["R"], np.float64)
    assert isinstance(fit.params["R"], jax.Array) and fit.params["R"].dtype == np.float32
    assert fit.status == "non-finite"
    assert np.isfinite(fit.history).all() and (np.diff(fit.history) >= 0).all()
    assert np.linalg.eigvalsh(R)[0] > 0 and np.isfinite(dx.log_likelihood(fit.model, y))


def pair(**changes):
    return dx.LinearGaussian(**{"F": np.eye(2) / 2, "Q": 1, "H": [1, 1], "R": 1, "P0": 1} | changes)


BANDED = np.abs(np.subtract.outer(range(3), range(3))) > 1
FREE_F = dx.free(np.eye(2) / 2)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (pair(R=dx.positive(1.0, prior=dx.Normal(1.0, 1.0))), "R has a prior"),
        (dx.level() + dx.noise(), "functions of its parameters"),
        (pair(F=dx.stable(np.eye(2) / 2)), r"dx.stable\(\) bounds F"),
        (pair(H=dx.positive([1.0, 1.0])), r"dx.positive\(\) bounds H"),
        (pair(R=dx.interval(1.0, 0, 2)), r"R is dx.interval\(\)"),
        (pair(Q=dx.positive(np.eye(2) + 1)), "bounds the covariances in Q"),
        (pair(Q=dx.covariance(np.eye(2), fixed=np.eye(2) > 0)), "fixed entries of Q"),
        (pair(Q=dx.covariance(np.eye(2) + 1, fixed=np.eye(2) == 0)), "fixed entries of Q"),
        (pair(H=np.ones((3, 2)), R=dx.covariance(np.eye(3), fixed=BANDED)), "fixed entries of R"),
        (pair(F=FREE_F, P0=dx.stationary()), "stationary start depends on F"),
        (pair(b=dx.free([0.0, 0.0]), P0=dx.stationary()), "stationary start depends on b"),
        (pair(F=FREE_F, Q=[1, 0]), r"Q is singular in rows \[1\]"),
        (pair(F=FREE_F, Q=np.ones((2, 2))), r"Q is singular in rows \[0, 1\]"),
        (pair(m0=dx.free([0.0, 0.0]), P0=0), "P0 is singular"),
        (pair(d=dx.free(0.0), R=0), "R is singular"),
        (pair(F=FREE_F, Q=dx.per_step(np.ones(100))), "its noise Q varies with time"),
        (pair(R=dx.per_step(dx.positive(np.ones(100)))), "R is part of a quantity that varies"),
        (pair(P0=dx.diffuse([0], rest=dx.covariance(np.eye(2)))), "must cover just the states"),
    ],
)
def test_refusals_say_why_and_point_to_lbfgs(model, reason):
    with pytest.raises(dx.InputError, match=f"{reason}.*L-BFGS"):
        dx.fit(model, NILE, method=EM)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"method": dx.Kalman()}, "inference="),
        ({"method": dx.EM}, r"must be dx.EM\(\)"),
        ({"method": EM, "optimizer": optax.adam(0.1)}, "either method= or optimizer="),
        ({"method": EM, "batch_size": 2}, "no batch_size"),
        ({"method": EM, "inference": dx.Kalman(parallel=True)}, "E-step"),
    ],
)
def test_options_that_do_not_go_with_em(options, complaint):
    with pytest.raises(dx.InputError, match=complaint):
        dx.fit(level(), NILE, **options)
