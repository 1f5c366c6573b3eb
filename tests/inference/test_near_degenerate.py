"""Nearly degenerate models, against an equivalent one that is well conditioned."""

import jax
import numpy as np
import pytest

import dynax as dx
from tests.oracles import assert_close

pytestmark = pytest.mark.slow

Y = np.random.default_rng(0).normal(size=1000)
TOLERANCE = {np.float32: 1e-4, np.float64: 1e-10}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("H", [[1, 1, 0, 1], [0, 1, 0, 0]])
def test_rounding_in_a_quarter_turn_fixes_no_diffuse_state(H, dtype):
    cos, sin = np.cos(np.pi / 2), np.sin(np.pi / 2)
    F = np.array([[1, 0, 0, 0], [0, cos, sin, 0], [0, -sin, cos, 0], [0, 0, 0, -1]])
    y = Y[:40].copy()
    y[1:16:2] = np.nan
    flat = dx.LinearGaussian(F=F, H=H, Q=0.01, R=1.0, P0=dx.diffuse())
    vague = dx.LinearGaussian(F=F.round(), H=H, Q=0.01, R=1.0, P0=1e16)
    want = dx.log_likelihood(vague, y) + (sum(H) + 1) / 2 * np.log(1e16)
    assert_close(dx.log_likelihood(flat, y.astype(dtype)), want, TOLERANCE[dtype])


@pytest.mark.parametrize(("Q", "P0"), [(0.0, 1e8), (1e-4, 1e10)])
def test_a_huge_unobserved_direction_does_not_pass_for_a_steady_state(Q, P0):
    pair = dx.LinearGaussian(F=np.eye(2), H=[1, 1], Q=Q, R=1.0, P0=P0)
    got = dx.smooth(pair, Y.astype(np.float32))
    want = dx.smooth(dx.LinearGaussian(F=1, H=1, Q=2 * Q, R=1.0, P0=2 * P0), Y)
    assert got.log_likelihood == pytest.approx(want.log_likelihood, abs=1e-2)
    assert np.all(abs(got.mean.sum(1) - want.mean[:, 0]) < 1e-2 * want.std[:, 0])


@pytest.mark.parametrize("row", [[1, 2, 0.5], [1, 3, 2]])
def test_nearly_collinear_precise_sensors_in_float32(row):
    gap = 2.0**-13
    H, y = np.array([row, np.add(row, [0, 0, gap])]), (1 + gap * Y[:40].reshape(20, 2)).astype("f4")
    got = dx.smooth(dx.LinearGaussian(F=np.eye(3), H=H, Q=gap**2, R=gap**2, P0=1.0), y)
    apart = np.array([[1, 0], [-1 / gap, 1 / gap]])
    model = dx.LinearGaussian(
        F=np.eye(3), H=apart @ H, Q=gap**2, R=gap**2 * apart @ apart.T, P0=1.0
    )
    want = dx.smooth(model, y @ apart.T)
    assert np.all(abs(got.mean - want.mean) < 1e-2 * want.std)
    assert np.all(abs(got.std - want.std) < 1e-2 * want.std)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-2), (np.float64, 1e-4)])
def test_a_regressor_that_fades_in_gives_least_squares_at_every_step(dtype, tolerance):
    X = np.c_[np.ones(120), np.exp(-(((np.arange(120) - 60) / 8) ** 2))]
    model = dx.LinearGaussian(F=np.eye(2), H=dx.per_step(X), Q=0, R=1, P0=dx.diffuse())
    post, sd = dx.smooth(model, Y[:120].astype(dtype)), np.diag(np.linalg.inv(X.T @ X)) ** 0.5
    assert np.all(abs(post.mean - np.linalg.lstsq(X, Y[:120])[0]) < tolerance * sd)
    assert np.all(abs(post.std - sd) < tolerance * sd)


def test_smoothed_derivatives_under_a_huge_prior_approach_the_diffuse_ones(x64):
    def first_moments(scale, P0):
        noise = {"Q": scale * np.array([1e-6, 1e-8]), "R": 1e-6 * scale**2}
        post = dx.smooth(
            dx.LinearGaussian(F=[[1, 1], [0, 1]], H=[1, 0], **noise, P0=P0), 1e-3 * Y[:30]
        )
        return post.mean[0] * 1e3, post.cov[0] * 1e6

    ends = [first_moments(1 + step, dx.diffuse()) for step in (1e-5, -1e-5)]
    want = jax.tree.map(lambda a, b: (a - b) / 2e-5, *ends)
    assert_close(jax.jit(jax.jacfwd(first_moments))(1.0, 1e10), want, 1e-7)
