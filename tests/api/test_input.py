"""Data as users hold them, and errors that name the argument."""

import io
from decimal import Decimal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dynax as dx
from tests.oracles import scalar_model

Y = np.array([1.0, 2.0, 3.0])
PLANE = {"F": np.eye(2), "H": [1, 0]}


@pytest.mark.parametrize(
    "y",
    [
        [1, None, 3],
        (1, np.nan, Decimal(3)),
        [[1], [pd.NA], [3]],
        np.ma.array([1, 99, 3], mask=[0, 1, 0]),
        np.ma.masked_invalid([1, np.inf, 3]),
        list(np.ma.array([[1], [99], [3]], mask=[0, 1, 0])),
        pd.Series([1, pd.NA, 3]),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([1, None, 3], dtype="category"),
        pd.Series([1, None, 3], dtype="Sparse[float]"),
        pd.DataFrame({"a": [1, None, 3]}, dtype="Float64"),
    ],
)
def test_every_spelling_of_a_gap_gives_the_same_result(y):
    assert dx.log_likelihood(scalar_model(), y) == pytest.approx(-3.95368928, abs=1e-8)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, 2, np.inf], "y at step 2 is infinite"),
        (jnp.array([1, -jnp.inf, 3]), "y at step 1 is infinite"),
        ([], r"y has shape \(0,\)"),
        (np.zeros((2, 3, 1)), r"y has shape \(2, 3, 1\)"),
        (np.zeros((3, 2)), r"y has shape \(3, 2\), but H has shape \(1, 1\)"),
        ([[1, 2], [3]], "y is not a rectangular array"),
        (Y + 1j, "y must hold real numbers"),
        (
            pd.read_csv(io.StringIO("a;b\n1,5;2"), sep=";"),
            "Column 'a' of y holds text, such as '1,5'",
        ),
        (
            pd.DataFrame({"day": pd.date_range("2020", periods=2)}),
            "Column 'day' of y must hold real",
        ),
        (pd.Series(pd.date_range("2020", periods=2, tz="UTC")), "y must hold real"),
    ],
)
def test_bad_data_are_named(y, message):
    with pytest.raises(dx.InputError, match=message):
        dx.filter(scalar_model(), y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (PLANE | {"Q": [[1.0]]}, r"Q has shape \(1, 1\).*F has shape \(2, 2\)"),
        (PLANE | {"m0": [0, 0, 0]}, r"m0 has shape \(3,\)"),
        (PLANE | {"P0": np.eye(3)}, r"P0 has shape \(3, 3\)"),
        (PLANE | {"H": np.ones((2, 3))}, r"H has shape \(2, 3\)"),
        (PLANE | {"B": np.ones((3, 1))}, r"B has shape \(3, 1\)"),
        ({"F": np.ones((2, 3))}, r"F has shape \(2, 3\)"),
        ({"H": [1, 1]}, r"H has shape \(2,\)"),
        ({"R": [1, 2, 3]}, r"R has shape \(3,\).*H has shape \(\)"),
        ({"F": np.nan}, "F has a missing or infinite entry"),
        ({"R": -1e-30}, "R has a negative variance"),
        ({"R": dx.per_step([1, 1, -1])}, "R at step 2 has a negative variance"),
        (PLANE | {"Q": [[1, 0.5], [0, 1]]}, "Q is not symmetric"),
        (PLANE | {"P0": [[1e-20, 2], [2, 1e20]]}, "P0 is not positive semi-definite"),
        ({"P0": dx.stationary()}, "P0 is stationary, but F has an eigenvalue of size 1"),
        (PLANE | {"P0": dx.diffuse([0])}, r"P0 does not say how states \[1\] start"),
        ({"P0": dx.per_step([1.0])}, "P0 is for the first step alone"),
        (PLANE | {"Q": [dx.positive(1.0), 0]}, "Q is a list with wrapped parameters"),
    ],
)
def test_bad_models_are_named_when_they_are_made(changes, message):
    with pytest.raises(dx.InputError, match=message):
        scalar_model(**changes)


@pytest.mark.parametrize(
    ("changes", "inputs", "message"),
    [
        ({"H": [[1], [1]]}, None, r"y has shape \(3, 1\), but H has shape \(2, 1\)"),
        ({"Q": dx.per_step([1, 1])}, None, r"Q is per_step with shape \(2,\), but needs 3"),
        ({"B": 1.0}, None, "input matrix B, so inputs are needed"),
        ({"B": 1.0}, [1, 2], r"inputs has shape \(2,\), but needs 3 rows"),
        ({"B": 1.0}, np.ones((3, 2)), r"B has shape \(\).*inputs have shape \(3, 2\)"),
        ({"B": 1.0}, [1, None, 2], "inputs at step 1 has a missing"),
        ({}, Y, "inputs were given, but the model has no"),
        ({"R": lambda u: 2.5 - u}, Y, "R at step 2 has a negative variance"),
        ({"Q": lambda u: jnp.eye(2)}, Y, r"Q has shape \(2, 2\)"),
        ({"Q": dx.free(-1.0)}, None, "Q has a negative variance"),
    ],
)
def test_bad_combinations_are_named_when_they_meet(changes, inputs, message):
    with pytest.raises(dx.InputError, match=message):
        dx.log_likelihood(scalar_model(**changes), Y, inputs=inputs)


@pytest.mark.parametrize("name", ["Q", "R", "P0"])
@pytest.mark.parametrize("bad", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[-1e-9, 0], [0, 1]]])
def test_under_a_trace_a_bad_covariance_gives_nan(name, bad):
    model = dx.LinearGaussian(**dict.fromkeys(("F", "H", "Q", "R", "P0"), np.eye(2)))
    model = eqx.tree_at(lambda model: getattr(model, name), model, np.array(bad, float))
    assert np.isnan(jax.jit(dx.log_likelihood)(model, np.ones((3, 2))))
    with pytest.raises(dx.InputError, match=name):
        dx.log_likelihood(model, np.ones((3, 2)))


def test_under_a_trace_infinite_data_give_nan():
    assert np.isnan(jax.jit(dx.log_likelihood)(scalar_model(), np.array([1, np.inf, 3])))


def test_bad_options_are_named():
    with pytest.raises(dx.InputError, match="steps must be a whole number"):
        dx.forecast(scalar_model(), Y, steps=0)
    with pytest.raises(dx.InputError, match="key must be a JAX random key"):
        dx.simulate(scalar_model(), 3, key=0)
    with pytest.raises(dx.InputError, match="method must be a method object"):
        dx.filter(scalar_model(), Y, method="kalman")
    with pytest.raises(dx.InputError, match="level must lie between 0 and 1"):
        dx.filter(scalar_model(), Y).interval(95)
    with pytest.raises(dx.InputError, match="Q at step 3 has a negative variance"):
        dx.forecast(scalar_model(Q=lambda u: 3.5 - u), Y, steps=1, inputs=[1, 2, 3, 4])
