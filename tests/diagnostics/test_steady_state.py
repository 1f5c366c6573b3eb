"""The steady state, against scipy's Riccati solver and closed forms."""

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import dynax as dx
from tests.oracles import assert_close, random_problem

LINE = np.array([[1.0, 1.0], [0.0, 1.0]])


def model_of(F, Q, H, R):
    """Always two states, full matrices and, bar one test, one sensor: so one compilation."""
    return dx.LinearGaussian(F=F, Q=np.diag(Q) if np.ndim(Q) == 1 else Q, H=H, R=R, P0=1.0)


@given(seed=st.integers(0, 999), growth=st.sampled_from([0.5, 1.1, 2.0]), rank=st.integers(1, 2))
def test_it_agrees_with_scipy_in_any_units(seed, growth, rank):
    arrays, _ = random_problem(seed, 2, 2, 1, rank_Q=rank)
    F, Q, H, R = growth * arrays["F"], arrays["Q"], arrays["H"], arrays["R"]
    P = scipy.linalg.solve_discrete_are(F.T, H.T, Q, R)
    S = H @ P @ H.T + R
    K = np.linalg.solve(S, H @ P).T
    a, b = 10.0 ** np.random.default_rng(seed).integers(-12, 12, (2, 2))
    aa, bb, ab = np.outer(a, a), np.outer(b, b), np.outer(a, 1 / b)
    found = dx.steady_state(model_of(F * np.outer(a, 1 / a), Q * aa, H / ab.T, R * bb))
    got = found.gain / ab, found.predicted_cov / aa, found.filtered_cov / aa
    assert_close((*got, found.innovation_cov / bb), (K, P, P - K @ S @ K.T, S))


@pytest.mark.parametrize(
    ("F", "Q", "R", "P"),
    [
        ([[0.5, 0.3], [1, 0]], [1, 0], 0, [[1, 0], [0, 0]]),
        ([[0, 1], [0, 0]], [[1, 2], [2, 4]], 0, [[4, 2], [2, 4]]),
        ([[2, 0], [0, 0.5]], [0, 3], 1, [[3, 0], [0, 4]]),
        ([[1, 0], [0, 0.5]], [1e-10, 0], 1, [[(1e-10 + (1e-20 + 4e-10) ** 0.5) / 2, 0], [0, 0]]),
    ],
    ids=["exact AR(2)", "MA(1) not invertible", "unstable with no noise", "slow level"],
)
def test_singular_noise(F, Q, R, P):
    found = dx.steady_state(model_of(F, Q, [[1, 0]], [[R]]))
    np.testing.assert_allclose(found.predicted_cov, P, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize(
    ("F", "Q", "H", "R", "words"),
    [
        (np.eye(2), [1, 1], [[1, 1]], [[1]], "not seen by any sensor"),
        (np.diag([0.5, 2]), [1, 1], [[1, 0]], [[1]], "not seen by any sensor"),
        (LINE, [1, 0], [[1, 0]], [[1]], "gets no noise"),
        (LINE, [0, 0], [[1, 0]], [[1]], "gets no noise"),
        (LINE, [1, 1], [[1, 0], [3, 0]], np.zeros((2, 2)), "singular"),
    ],
)
def test_no_steady_state_is_explained(F, Q, H, R, words):
    with pytest.raises(dx.InferenceError, match=words):
        dx.steady_state(model_of(F, Q, H, R))


def test_varying_matrices_are_refused():
    with pytest.raises(dx.InputError, match="varies with time"):
        dx.steady_state(dx.LinearGaussian(F=1, Q=dx.per_step([1, 2]), H=1, R=1, P0=1))


def test_the_derivative_is_that_of_the_closed_form(x64):
    def variance(q):
        model = dx.LinearGaussian(F=1.0, Q=q, H=1.0, R=1.0, B=1.0, P0=dx.diffuse())
        return dx.steady_state(model).predicted_cov[0, 0]

    exact = jax.value_and_grad(lambda q: (q + (q * q + 4 * q) ** 0.5) / 2)(0.3)
    assert_close(jax.value_and_grad(variance)(0.3), exact)
