"""Steps in covariances agree with dense conditioning, and give way wherever they would not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynax as dx
from dynax.core.data import Data
from dynax.inference.gaussian import shortcut
from dynax.inference.gaussian.expectations import expectations
from dynax.inference.gaussian.filtering import filter_moments
from dynax.inference.gaussian.kalman import linear_arrays
from dynax.inference.gaussian.score import score
from dynax.inference.gaussian.smoothing import smooth_moments
from dynax.numerics.forward import run_forward
from dynax.numerics.round_trip import run_round_trip
from tests.oracles import (
    STEPWISE,
    as_model,
    assert_close,
    dense_posterior,
    dense_smoother,
    naive_filter,
    over_time,
    random_problem,
)

pytestmark = pytest.mark.slow

N, M, T = 8, 3, 130


@pytest.mark.parametrize(("varying", "diffuse"), [(STEPWISE, ()), ((), (0, 1, 2, 3, 4))])
def test_the_smoother_matches_dense_conditioning(varying, diffuse):
    arrays, y = random_problem(0, N, M, T, varying=varying, missing=0.1, rank_Q=6)
    post = dx.smooth(as_model(arrays, varying, diffuse), y)
    wanted = dense_smoother(over_time(arrays, T, varying), y, diffuse)
    assert_close((post.log_likelihood, post.mean, post.cov), wanted)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("noise", [1, 1e-7])
def test_many_sensors_match_the_textbook_filter(noise):
    arrays, y = random_problem(4, 4, 40, T, missing=0.2, diagonal_R=True)
    arrays["R"][0] *= noise
    y[[0, 50]] = np.nan
    post, (log_likelihood, moments, _) = (
        dx.filter(as_model(arrays), y),
        naive_filter(over_time(arrays, T), y),
    )
    assert_close((post.log_likelihood, post.mean, post.cov), (log_likelihood, *moments))


@pytest.mark.usefixtures("x64")
def test_the_gradient_matches_autodiff_of_the_textbook_filter_under_a_large_prior():
    arrays, y = random_problem(1, N, M, T, missing=0.1, diagonal_R=True)
    arrays["P0"] *= 1e4
    found = jax.grad(lambda arrays: dx.log_likelihood(as_model(arrays), y))(arrays)
    textbook = jax.grad(lambda arrays: naive_filter(over_time(arrays, T, xp=jnp), y)[0])
    assert_close(found, jax.jit(textbook)(arrays), 1e-8)


@pytest.mark.usefixtures("x64")
def test_the_sums_for_EM_cross_a_late_handover_and_leave_out_padding():
    (arrays, y), end = random_problem(2, N, M, T, missing=0.1), 100
    arrays["P0"] *= 1e4
    y[end:] = np.nan
    given = linear_arrays(as_model(arrays), Data(y, length=jnp.int32(end)))
    moves = jax.jit(expectations, static_argnums=0)(("F", "Q"), *given, end)[0]["Q"]

    _, mean, cov = dense_posterior(over_time(arrays, end), y[:end])
    pairs = sum(cov[t : t + 2, :, t : t + 2] for t in range(end - 1)).reshape(2 * N, 2 * N)
    noise, Q = np.hstack([-arrays["F"], np.eye(N)]), arrays["Q"]
    found = moves.x[: end - 1], moves.cov, -Q @ moves.cross, (end - 1) * Q - Q @ moves.N @ Q
    wanted = mean[:-1], pairs[:N, :N], noise @ pairs[:, :N], noise @ pairs @ noise.T
    assert_close(found, wanted, 1e-6)


@functools.partial(jax.jit, static_argnums=(0, 1))
def passes(forward, round_trip, model, y):
    given = linear_arrays(model, Data(y))
    return (
        filter_moments(*given, forward),
        smooth_moments(*given, round_trip),
        score(("F", "Q", "H", "R", "m0", "P0"), *given, round_trip),
    )


def both_ways(arrays, y):
    with jax.enable_x64(True):
        return [
            jax.tree.map(np.asarray, passes(*drivers, as_model(arrays), y))
            for drivers in (
                (shortcut.run_forward, shortcut.run_round_trip),
                (run_forward, run_round_trip),
            )
        ]


def awkward_problem(seed):
    """Each part of a random model is, one time in four, made hard in its own way."""
    rng = np.random.default_rng(seed)
    arrays, y = random_problem(seed, N, M, T, missing=rng.choice([0, 0.1, 0.5]))

    def is_chosen():
        return rng.random() < 1 / 4

    def graded(size, decades):
        root = np.linalg.qr(rng.normal(size=(size, size)))[0] * 10 ** rng.uniform(0, decades, size)
        return root @ root.T

    if is_chosen():
        arrays["P0"] = graded(N, rng.uniform(0, 6))
    if is_chosen():
        arrays["Q"] = graded(N, rng.uniform(0, 6)) * 10 ** rng.uniform(-14, -2)
    if is_chosen():
        arrays["R"] = arrays["R"] * 10 ** rng.uniform(-10, 0)
    if is_chosen():
        arrays["H"][1] = arrays["H"][0] + 10 ** rng.uniform(-6, 0) * arrays["H"][1]
    if is_chosen():
        arrays["F"] = rng.uniform(0.5, 1.2) * np.eye(N) + rng.uniform() * np.eye(N, k=1)
    if is_chosen():
        y[60 : 60 + rng.integers(60)] = np.nan
    if is_chosen():
        units = 10 ** rng.uniform(-6, 6, N)
        arrays |= {name: arrays[name] * np.outer(units, units) for name in ("Q", "P0")}
        arrays |= {name: arrays[name] * units for name in ("m0", "b")}
        arrays |= {"F": arrays["F"] * np.outer(units, 1 / units), "H": arrays["H"] / units}
    return arrays, y


def errors(quick, careful):
    """The largest differences: in standard deviations, or relative to the whole."""
    for (ours, evidence), (theirs, wanted) in zip(quick[:2], careful[:2], strict=True):
        sd = np.sqrt(np.einsum("tii->ti", theirs.cov))
        yield abs(evidence.log_likelihood / wanted.log_likelihood - 1)
        yield np.max(abs(ours.mean - theirs.mean) / (sd + abs(theirs.mean).max(0)))
        yield np.max(abs(ours.cov - theirs.cov) / (sd[:, :, None] * sd[:, None]))
    sd = sd.max(0)
    units = {"F": np.outer(sd, 1 / sd), "H": 1 / sd[None], "Q": np.outer(sd, sd), "R": 1, "m0": sd}
    units["P0"] = units["Q"]
    for name, theirs in careful[2][1].items():
        ours, theirs = quick[2][1][name] * units[name], theirs * units[name]
        yield np.max(abs(ours - theirs)) / (1 + np.max(abs(theirs)))


@settings(max_examples=150)
@given(st.integers(0, 10**6))
def test_awkward_models_lose_few_digits(seed):
    assert max(errors(*both_ways(*awkward_problem(seed)))) < 1e-9


@pytest.mark.parametrize("prior", [1, 1e9])
def test_an_easy_model_takes_the_shortcut_whatever_its_prior(prior):
    arrays, y = random_problem(2, N, M, T, missing=0.1)
    assert 0 < min(list(errors(*both_ways(arrays | {"P0": prior * np.eye(N)}, y)))[1:3]) < 1e-12


def test_a_model_that_fails_late_gets_the_careful_answer():
    arrays, y = random_problem(3, N, M, T)
    y[60:120] = np.nan
    assert max(errors(*both_ways(arrays | {"F": 1.5 * arrays["F"]}, y))) < 1e-13


def stretching(direction, factor):
    return np.eye(N) + (factor - 1) * np.outer(direction, direction) / (direction @ direction)


@pytest.mark.parametrize("step", [48, 56])
def test_a_direction_that_F_squeezes_and_then_stretches_keeps_its_variance(step):
    arrays, y = random_problem(5, N, M, T, varying=STEPWISE)
    direction, window = np.arange(1.0, N + 1), slice(step + 1, step + 9)
    arrays["F"][window] = stretching(direction, 10)
    arrays["F"][step + 1] = stretching(direction, 1e-7)
    arrays["Q"][window], arrays["b"][window], y[window] = 0, 0, np.nan
    wanted = dense_posterior(over_time(arrays, T, STEPWISE), y)[0]
    assert_close(dx.log_likelihood(as_model(arrays, STEPWISE), y), wanted)


@pytest.mark.parametrize("step", range(48, 64, 4))
def test_one_exact_reading_of_an_unstable_direction_is_not_lost_in_rounding(step):
    """Sensors 0 and 1 share their noise, and are both present only once."""
    arrays, y = random_problem(5, N, M, T)
    direction = np.arange(1.0, N + 1) / N
    arrays |= {"F": stretching(direction, 6) / 2, "Q": stretching(direction, 0)}
    arrays["R"] = np.array([[1, 1 - 1e-14, 0], [1 - 1e-14, 1, 0], [0, 0, 1]])
    arrays["H"][1] = arrays["H"][0] + direction
    y[np.arange(T) != step, 1] = np.nan
    y[::2, 2] = np.nan  # So that the plan never settles, and the checks fall on fixed steps.
    assert max(errors(*both_ways(arrays, y))) < 1e-9


@functools.partial(jax.jit, static_argnums=0)
def filter_each(forward, arrays, ys):
    def one(arrays, y):
        return filter_moments(*linear_arrays(as_model(arrays), Data(y)), forward)

    return jax.vmap(one)(arrays, ys)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("fault", ["none", "huge prior", "exact sensor", "late growth", "bad Q"])
def test_one_hard_member_of_a_batch_costs_none_of_them_any_digits(fault):
    problems = [random_problem(seed, 4, 2, T, missing=0.1) for seed in range(70)]
    arrays, y = problems[3]
    arrays |= {
        "huge prior": {"P0": 1e12 * np.eye(4)},
        "exact sensor": {"R": np.diag([0.0, 1])},
        "late growth": {"F": 1.5 * arrays["F"] / max(abs(np.linalg.eigvals(arrays["F"])))},
        "bad Q": {"Q": -arrays["Q"]},
    }.get(fault, {})
    y[60:120] = np.nan
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    (ours, evidence), (theirs, wanted) = (
        filter_each(forward, *batch) for forward in (shortcut.run_forward, run_forward)
    )
    np.testing.assert_allclose(evidence.log_likelihood, wanted.log_likelihood, rtol=1e-12)
    np.testing.assert_allclose(ours.cov, theirs.cov, rtol=1e-9, atol=1e-12)
    assert np.isnan(evidence.log_likelihood).sum() == (fault == "bad Q")
    assert np.any(ours.cov[-1] != theirs.cov[-1]), "The last block took no step in covariances."
    log_likelihood, moments, _ = naive_filter(over_time(problems[-1][0], T), problems[-1][1])
    assert_close(
        (evidence.log_likelihood[-1], ours.mean[-1], ours.cov[-1]), (log_likelihood, *moments)
    )
