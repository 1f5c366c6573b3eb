"""One EM iteration, against textbook formulas on a posterior that is written out in full."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import dynax as dx
from tests.oracles import assert_close, dense_posterior, over_time, random_problem

N, M, T = 3, 2, 14
PLAIN = dx.EM(accelerate=False)
COEFFICIENTS = {"P0": ["m0"], "Q": ["F", "b", "B"], "R": ["H", "d", "D"]}


def problem(seed, **options):
    arrays, y = random_problem(seed, N, M, T, missing=0.25, **options)
    rng = np.random.default_rng(seed)
    inputs = {"B": rng.normal(size=(N, 2)), "D": rng.normal(size=(M, 2))}
    return arrays | inputs, y, rng.normal(size=(T, 2))


def full(arrays):
    """The arrays with no scalar or diagonal shorthand."""
    arrays = arrays | {"b": np.broadcast_to(arrays["b"], N)}
    for name, size in (("P0", N), ("Q", N), ("R", M)):
        arrays[name] = arrays[name] * (np.eye(size) if np.ndim(arrays[name]) < 2 else 1)
    return arrays


def second_moments(arrays, y, u, diffuse):
    """For each equation, E[v v'] at each step, where v is its left side and its regressors."""
    steps = over_time(arrays, len(y))
    steps |= {"b": steps["b"] + u @ arrays["B"].T, "d": steps["d"] + u @ arrays["D"].T}
    _, mean, cov = dense_posterior(steps, y, diffuse)
    path = np.append(mean, 1)
    second = np.outer(path, path) + np.pad(cov.reshape(mean.size, -1), (0, 1))
    *states, one = np.split(np.eye(len(path)), range(N, len(path), N))
    found = {"P0": [(np.vstack([states[0], one]), 0)], "Q": [], "R": []}
    for t, x in enumerate(states):
        known, seen, R = np.append(1, u[t])[:, None] * one, ~np.isnan(y[t]), arrays["R"]
        if t:
            found["Q"].append((np.vstack([x, states[t - 1], known]), 0))
        expected = arrays["H"] @ x + steps["d"][t][:, None] * one
        gain = R[:, seen] @ np.linalg.inv(R[np.ix_(seen, seen)])
        filled = expected + gain @ (y[t, seen, None] * one - expected[seen])
        found["R"].append((np.vstack([filled, x, known]), np.pad(R - gain @ R[seen], (0, N + 3))))
    return {k: [A @ second @ A.T + extra for A, extra in each] for k, each in found.items()}


def textbook_step(arrays, series, directions, diffuse=()):
    """Generalised least squares along `directions`, and then the residuals' covariances."""
    arrays, new = full(arrays), {}
    each = [second_moments(arrays, y, u, diffuse) for y, u in series]
    for noise, names in COEFFICIENTS.items():
        S = np.mean([step for moments in each for step in moments[noise]], axis=0)
        rows, weight = len(arrays[noise]), np.linalg.pinv(arrays[noise])
        blocks = [arrays[name].reshape(rows, -1) for name in names]
        W = np.hstack(blocks)
        free = [directions.get(name, np.zeros((arrays[name].size, 0))) for name in names]
        basis = scipy.linalg.block_diag(*free)
        if basis.size:
            slope = weight @ (S[:rows, rows:] - W @ S[rows:, rows:])
            curvature = basis.T @ np.kron(S[rows:, rows:], weight) @ basis
            move = basis @ np.linalg.solve(curvature, basis.T @ slope.ravel("F"))
            W = W + move.reshape(W.shape, order="F")
        pieces = np.split(W, np.cumsum([block.shape[1] for block in blocks])[:-1], axis=1)
        new |= {k: piece.reshape(arrays[k].shape) for k, piece in zip(names, pieces, strict=True)}
        residual = np.hstack([np.eye(rows), -W])
        new[noise] = residual @ S @ residual.T
    return new


def along(free):
    return np.eye(free.size)[:, free.ravel("F")]


def wholly_free(arrays):
    wrapped = {k: (dx.covariance if k in COEFFICIENTS else dx.free)(v) for k, v in arrays.items()}
    return dx.LinearGaussian(**wrapped), {k: np.eye(v.size) for k, v in arrays.items()}


def one_step(model, y, u=None):
    return dx.fit(model, y, inputs=u, method=PLAIN, max_iterations=1).params


@given(st.integers(0, 10**6))
def test_every_array_with_gaps_and_correlated_sensors(seed):
    arrays, y, u = problem(seed)
    model, directions = wholly_free(arrays)
    assert_close(one_step(model, y, u), textbook_step(arrays, [(y, u)], directions), 1e-8)


@given(st.integers(0, 10**6))
def test_no_iteration_lowers_the_likelihood(seed):
    """A fit reports its best point, so an iteration that did harm would show as no gain."""
    arrays, y, u = problem(seed)
    fit = dx.fit(wholly_free(arrays)[0], y, inputs=u, method=PLAIN, max_iterations=12)
    assert len(fit.history) == 13 and (np.diff(fit.history) > 0).all()


@pytest.mark.slow
def test_sequences_of_any_lengths():
    arrays, y, u = problem(0)
    series = [(y, u), (y[:1] + 1, u[:1]), (y[3:9] - 5, u[:6] + 2)] + [(y[::-1], u)] * 6
    model, directions = wholly_free(arrays)
    got = one_step(model, dx.Sequences(*map(list, zip(*series, strict=True))))
    assert_close(got, textbook_step(arrays, series, directions), 1e-8)


@pytest.mark.slow
def test_masks_under_correlated_noise_and_a_diffuse_state():
    arrays, y, u = problem(1)
    arrays["R"], arrays["b"] = np.diag(arrays["R"]), 0.5
    arrays["Q"][0, 1:] = arrays["Q"][1:, 0] = arrays["P0"][0, 1:] = arrays["P0"][1:, 0] = 0
    fixed = {"F": np.tri(N, k=-1) > 0, "H": np.eye(M, N) > 0, "d": np.array([True, False])}
    fixed["m0"] = np.array([True, True, False])
    block = np.pad(np.zeros((2, 2), bool), (1, 0), constant_values=True)
    wrapped = {name: dx.free(arrays[name], fixed=mask) for name, mask in fixed.items()} | {
        "b": dx.free(0.5),
        "Q": dx.covariance(arrays["Q"], fixed=block),
        "R": dx.positive(arrays["R"]),
        "P0": dx.diffuse([0], rest=dx.covariance(arrays["P0"][1:, 1:])),
    }
    directions = {name: along(~mask) for name, mask in fixed.items()} | {"b": np.ones((N, 1))}
    want = textbook_step(arrays, [(y, u)], directions, diffuse=(0,))
    want["Q"], want["R"] = np.where(block, arrays["Q"], want["Q"]), np.diag(want["R"])
    want["b"], want["P0"] = want["b"][0], want["P0"][1:, 1:]
    got = one_step(dx.LinearGaussian(**arrays | wrapped), y, u)
    assert_close(got, {name: want[name] for name in wrapped}, 1e-8)


def test_singular_fixed_noise_and_a_scalar_variance():
    arrays, y, u = problem(2)
    arrays["Q"][2] = arrays["Q"][:, 2] = 0
    arrays["R"], fixed = 0.7, np.array([[0, 1, 0], [0, 0, 0], [1, 1, 1]], bool)
    wrapped = {"F": dx.free(arrays["F"], fixed=fixed), "R": dx.positive(0.7)}
    want = textbook_step(arrays, [(y, u)], {"F": along(~fixed)})
    got = one_step(dx.LinearGaussian(**arrays | wrapped), y, u)
    assert_close(got, {"F": want["F"], "R": np.trace(want["R"]) / M}, 1e-8)


def test_data_far_from_zero_lose_no_digits():
    """Shifting the states by `far` changes the offsets, and no other update."""
    arrays, y, u = problem(3)
    far = 1e7 * np.array([1.0, 2, -3])
    moved = arrays | {"m0": arrays["m0"] + far, "b": arrays["b"] + far - arrays["F"] @ far}
    near = one_step(wholly_free(arrays)[0], y, u)
    got = one_step(wholly_free(moved)[0], y + (arrays["H"] @ far)[None], u)
    for name in ("F", "Q", "H", "R", "B", "D", "P0"):
        assert_close(got[name], near[name], 1e-6)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_change_only_the_units(unit):
    arrays, y, u = problem(4)
    x_units, y_units = np.array([unit, 1, 1 / unit]), np.array([1, unit])
    factors = {"m0": x_units, "b": x_units, "d": y_units}
    factors |= {"F": np.outer(x_units, 1 / x_units), "H": np.outer(y_units, 1 / x_units)}
    factors |= {"B": x_units[:, None] / unit, "D": y_units[:, None] / unit}
    factors |= dict.fromkeys(("Q", "P0"), np.outer(x_units, x_units))
    factors["R"] = np.outer(y_units, y_units)
    scaled = {name: arrays[name] * factor for name, factor in factors.items()}
    got = one_step(wholly_free(scaled)[0], y * y_units[None], u * unit)
    want = one_step(wholly_free(arrays)[0], y, u)
    assert_close({name: got[name] / factor for name, factor in factors.items()}, want, 1e-8)


def test_an_input_that_repeats_the_offset_or_is_zero():
    arrays, y, u = problem(5)
    u = np.broadcast_to([0.1, 0.0], u.shape)
    model, directions = wholly_free(arrays)
    want = textbook_step(arrays, [(y, u)], {k: directions[k] for k in ("F", "b", "H", "d")})
    got = one_step(model, y, u)
    assert_close(got["b"] + got["B"] @ u[0], want["b"] + want["B"] @ u[0], 1e-8)
    assert_close([got[name] for name in "FQHR"], [want[name] for name in "FQHR"], 1e-8)
    assert (got["B"][:, 1] == arrays["B"][:, 1]).all() and np.abs(got["B"]).max() < 100


@pytest.mark.slow
def test_long_series_through_steady_states_and_under_a_huge_prior():
    """A large state has quicker formulas, which must give way where they would cancel."""
    arrays, y = random_problem(6, 13, 3, 700)
    arrays["F"], y[300:303, :2] = 0.7 * arrays["F"], np.nan
    for spread in (1, 1e14):
        wrapped = {name: dx.free(arrays[name]) for name in "FH"} | {"P0": spread * np.eye(13)}
        model = dx.LinearGaussian(**arrays | wrapped)
        got, post = one_step(model, y), dx.smooth(model, y)
        with jax.enable_x64(True):
            score = jax.tree.map(np.asarray, jax.grad(dx.log_likelihood)(model, jnp.asarray(y)))
        second = post.cov + post.mean[:, :, None] * post.mean[:, None, :]
        for name, noise, moments in (("F", "Q", second[:-1]), ("H", "R", second)):
            change = arrays[noise] @ getattr(score, name).raw @ np.linalg.inv(moments.sum(axis=0))
            assert_close(got[name], arrays[name] + change, 1e-7)
