import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import dynax as dx
from tests import switching_oracle as oracle

METHOD = dx.Variational(tolerance=0.0)
ARRAYS = oracle.random_arrays(0)
Y = oracle.draw(ARRAYS, 6, 1)[2]
Y[2, 0] = Y[4] = np.nan
LINEAR = ("F", "Q", "b", "H", "R", "d", "m0", "P0")


def smooth(arrays, y=Y):
    return dx.smooth(dx.SwitchingLinearGaussian(**arrays), y, method=METHOD)


def quadratic(arrays, y, t, k):
    """The log-density of step t in regime k, as `-v' M v / 2` for v = (all the states, 1)."""
    n, seen = arrays["F"].shape[-1], ~np.isnan(y[t])
    picks = np.eye(len(y) * n + 1)
    now, before, one = picks[t * n :][:n], picks[max(t - 1, 0) * n :][:n], picks[-1]
    F, Q, b, H, R, d, m0, P0 = (arrays[name][k] for name in LINEAR)
    move = (now - F @ before - np.outer(b, one), Q) if t else (now - np.outer(m0, one), P0)
    reading = (np.outer(y[t] - d, one) - H @ now)[seen], R[np.ix_(seen, seen)]
    return sum(
        rows.T @ np.linalg.solve(cov, rows)
        + np.linalg.slogdet(2 * np.pi * cov)[1] * np.outer(one, one)
        for rows, cov in (move, reading)
    )


def dense_sweep(arrays, y, probs):
    """The bound, the probabilities and the means after one sweep, without any recursion."""
    steps, regimes = probs.shape
    forms = np.array([[quadratic(arrays, y, t, k) for k in range(regimes)] for t in range(steps)])
    whole = np.tensordot(probs, forms, 2)
    cov = np.linalg.inv(whole[:-1, :-1])
    mean = np.append(-cov @ whole[:-1, -1], 1)
    expected = -np.tensordot(forms, np.pad(cov, (0, 1)) + np.outer(mean, mean), 2) / 2
    paths = np.array(list(itertools.product(range(regimes), repeat=steps)))
    moves = arrays["transition_matrix"][paths[:, :-1], paths[:, 1:]].prod(axis=1)
    logs = np.log(arrays["initial_probs"][paths[:, 0]] * moves)
    logs += expected[np.arange(steps), paths].sum(axis=1)
    bound = logsumexp(logs) + np.linalg.slogdet(2 * np.pi * np.e * cov)[1] / 2
    probs = np.tensordot(np.exp(logs - logsumexp(logs)), np.eye(regimes)[paths], 1)
    return bound, probs, mean[:-1].reshape(steps, -1)


@settings(max_examples=10)
@given(st.integers(0, 10_000))
@pytest.mark.slow
def test_the_bound_is_a_maximum_below_the_truth_and_never_falls_after_annealing(seed):
    arrays = oracle.random_arrays(seed)
    y = np.where(np.isnan(Y), np.nan, oracle.draw(arrays, len(Y), seed)[2])
    post = smooth(arrays, y)
    assert post.converged
    assert post.lower_bound == post.history[-1] < oracle.smoothed(arrays, y).log_likelihood
    assert (np.diff(post.history[METHOD.annealing - 1 :]) > -1e-12).all()
    bound, probs, mean = dense_sweep(arrays, y, post.probs)
    assert post.lower_bound == pytest.approx(bound, rel=1e-10)
    assert_allclose(post.probs, probs, atol=1e-5)
    assert_allclose(post.mean, mean, atol=1e-5)


@pytest.mark.parametrize("rank", [2, 1, 0])
def test_identical_regimes_give_the_kalman_smoother(rank):
    same = ARRAYS | {name: ARRAYS[name][[0, 0]] for name in LINEAR}
    kept = np.outer(*[np.arange(2) < rank] * 2)
    same |= {"Q": same["Q"] * kept, "P0": same["P0"] * kept}
    post, (log_likelihood, mean, cov) = smooth(same), oracle.given_path(same, [0] * len(Y), Y)
    assert post.lower_bound == pytest.approx(log_likelihood, rel=1e-12)
    assert_allclose(post.mean, mean, atol=1e-12)
    assert_allclose(post.cov, cov, atol=1e-12)


def test_no_continuous_state_gives_the_hmm():
    blind = ARRAYS | {name: ARRAYS[name][[0, 0]] for name in ("F", "Q", "b", "m0", "P0")}
    blind["H"] = 0 * blind["H"]
    post, exact = smooth(blind), oracle.smoothed(blind, Y)
    assert post.lower_bound == pytest.approx(exact.log_likelihood, rel=1e-12)
    assert_allclose(post.probs, exact.probs, atol=1e-12)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_change_only_the_units_of_the_answer(unit):
    powers = {"b": 1, "d": 1, "m0": 1, "Q": 2, "R": 2, "P0": 2}
    scaled = ARRAYS | {name: ARRAYS[name] * unit**power for name, power in powers.items()}
    post, plain = smooth(scaled, Y * unit), smooth(ARRAYS)
    assert_allclose(post.mean / unit, plain.mean, atol=1e-5)
    shift = np.isfinite(Y).sum() * np.log(unit)
    assert post.lower_bound + shift == pytest.approx(plain.lower_bound, abs=1e-9)


@pytest.mark.parametrize("name", ["Q", "R", "P0"])
def test_a_regime_without_a_density_is_refused(name):
    with pytest.raises(dx.InferenceError, match="singular where this method needs noise"):
        smooth(ARRAYS | {name: ARRAYS[name] * [[1, 0], [0, 0]]})


def test_the_bound_never_passes_for_a_likelihood():
    model = dx.SwitchingLinearGaussian(**ARRAYS)
    for ask in (
        lambda: smooth(ARRAYS).log_likelihood,
        lambda: dx.log_likelihood(model, Y, method=METHOD),
        lambda: dx.log_density(model, Y, inference=METHOD),
        lambda: dx.mcmc(model, Y, inference=METHOD, key=jax.random.key(0)),
    ):
        with pytest.raises(dx.InputError, match="lower_bound"):
            ask()


def test_misuse_is_named():
    with pytest.raises(dx.InputError, match="cannot filter"):
        dx.filter(dx.SwitchingLinearGaussian(**ARRAYS), Y, method=METHOD)
    with pytest.raises(dx.InputError, match="not a LinearGaussian"):
        dx.smooth(dx.LinearGaussian(F=1, Q=1, H=1, R=1, P0=1), Y[:, 0], method=METHOD)
    for name in ("annealing", "temperature", "max_sweeps", "tolerance"):
        with pytest.raises(dx.InputError, match=name):
            dx.Variational(**{name: -1})


@pytest.mark.slow
def test_the_gradient_is_that_of_the_bound(x64):
    @jax.jit
    @jax.value_and_grad
    def bound(shifts):
        names = ("F", "b", "H", "m0", "Q", "R", "P0")
        moved = {name: ARRAYS[name] * (1 + x) for name, x in zip(names, shifts, strict=True)}
        model = dx.SwitchingLinearGaussian(**ARRAYS | moved)
        return dx.smooth(model, Y, method=dx.Variational(annealing=0, tolerance=0)).lower_bound

    slopes = [(bound(shift)[0] - bound(-shift)[0]) / 2e-5 for shift in 1e-5 * np.eye(7)]
    assert_allclose(bound(np.zeros(7))[1], slopes, atol=1e-5)


@pytest.mark.slow
def test_padding_changes_nothing():
    model, many = dx.SwitchingLinearGaussian(**ARRAYS), dx.Sequences([Y, np.vstack([Y, Y[:1]])])
    posts, alone = dx.smooth(model, many, method=METHOD), smooth(ARRAYS)
    for name in ("probs", "mean", "cov", "lower_bound"):
        assert_allclose(getattr(posts[0], name), getattr(alone, name), atol=1e-6, err_msg=name)
    assert_allclose(posts.lower_bound, posts.lower_bounds.sum())
