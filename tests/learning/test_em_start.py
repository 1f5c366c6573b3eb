"""The starting point that `identify` reads off the data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynax as dx
from dynax.learning.layout import named_arrays
from tests.oracles import assert_close

POLES = np.array([0.9, -0.7, 0.5])


def system(n, m, T, seed=0, k=0):
    """A model with the first `n` of the poles, a series from it, and its inputs."""
    rng = np.random.default_rng(seed)
    F, H = np.diag(POLES[:n]), rng.uniform(0.5, 2, (m, n)) * rng.choice([-1, 1], (m, n))
    B, D, u = rng.normal(size=(n, k)), rng.normal(size=(m, k)), rng.normal(size=(T, k))
    x = rng.normal(size=(T, n)) + u @ B.T
    for t in range(1, T):
        x[t] += F @ x[t - 1]
    y = 5 + x @ H.T + u @ D.T + 0.5 * rng.normal(size=(T, m))
    controls = {"B": B, "D": D} if k else {}
    return dx.LinearGaussian(F=F, Q=1, H=H, R=0.25, d=5, P0=4, **controls), y, u if k else None


def poles(model):
    return np.sort(np.linalg.eigvals(model.F.value).real)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (2, 1), (3, 2), (2, 5), (3, 40)])
def test_long_series_show_the_poles(n, m):
    # The poles' standard errors are about 0.01 here.
    found = dx.identify(system(n, m, 20_000)[1], states=n)
    assert_close(poles(found), np.sort(POLES[:n]), 0.05)


def test_inputs_act_at_the_right_step():
    true, y, u = system(2, 2, 20_000, k=2)
    found = dx.unwrap(dx.identify(y, states=2, inputs=u))

    def responses(model):
        later = [model.H @ np.linalg.matrix_power(model.F, lag) @ model.B for lag in range(4)]
        return np.array([later[0] + model.D, *later[1:]])

    assert_close(responses(found), responses(true), 0.05)


def test_the_start_is_free_to_follow_a_shift_of_the_states():
    _, y, u = system(2, 3, 200, k=1)
    assert {"b", "d", "m0"} <= named_arrays(dx.identify(y, states=2, inputs=u)).keys()
    assert not {"b", "m0"} & named_arrays(dx.identify(y, states=2)).keys()


def test_series_are_not_joined_end_to_end():
    pieces = np.split(system(2, 3, 30_000)[1], 5000)
    pieces = [pieces[i] for i in np.random.default_rng(0).permutation(5000)[:2000]]
    found = dx.identify(dx.Sequences([*pieces, pieces[0][:1]]), states=2)
    assert_close(poles(found), np.sort(POLES[:2]), 0.05)


@given(st.lists(st.floats(-9, 9), min_size=4, max_size=4))
def test_units_and_origins_change_only_those_of_the_model(powers):
    _, y, u = system(2, 3, 200, k=1)
    y[::7, 0] = np.nan
    units, unit = 10.0 ** np.array(powers[:3]), 10.0 ** powers[3]
    want = dx.unwrap(dx.identify(y, states=2, inputs=u))
    got = dx.unwrap(dx.identify((y + 100) * units, states=2, inputs=u * unit))
    assert_close(
        (got.F, got.H / units[:, None], got.R / np.outer(units, units), got.B * unit),
        (want.F, want.H, want.R, want.B),
        1e-6,
    )
    assert_close(got.d / units - 100, want.d, 1e-6)


@pytest.mark.parametrize(
    "y",
    [
        np.arange(50.0),
        np.sin(np.arange(50.0)),
        np.tile(np.random.default_rng(0).normal(size=(50, 1)), 2).astype(np.float32),
        [1, 3, None, 2, 5, 4, 4, 7, 6, 9],
        pd.Series([1, 3, pd.NA, 2, 5, 4, 4, 7, 6, 9], dtype="Int64"),
    ],
)
def test_degenerate_and_short_series_give_a_valid_model(y):
    model = dx.unwrap(dx.identify(y, states=3))
    assert np.isfinite(model.H).all() and np.linalg.eigvalsh(model.R)[0] > 0
    assert np.abs(np.linalg.eigvals(model.F)).max() <= 1 + 1e-6


@pytest.mark.parametrize(
    ("y", "states", "complaint"),
    [
        ([1.0, 2, 4, 3], 3, "too short to show 3 states"),
        ([[1.0, 7], [2, 7], [4, np.nan]] * 9, 1, r"Columns \[1\] of y are constant"),
        ([1.0, np.inf, 3] * 9, 1, "infinite"),
        ([1.0, 2, 3] * 9, 0, "states must be"),
    ],
)
def test_refusals(y, states, complaint):
    with pytest.raises(dx.InputError, match=complaint):
        dx.identify(y, states=states)


@pytest.mark.slow
def test_em_goes_from_there_past_the_true_model():
    true, y, _ = system(2, 3, 500)
    y[np.random.default_rng(0).random(y.shape) < 0.2] = np.nan
    fit = dx.fit(dx.identify(y, states=2, diagonal=True), y, method=dx.EM())
    assert fit.converged and fit.params["R"].shape == (3,)
    assert fit.log_likelihood > dx.log_likelihood(true, y)
