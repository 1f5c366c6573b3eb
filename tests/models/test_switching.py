import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dynax as dx


def chain(count):
    return {"initial_probs": np.ones(count) / count, "transition_matrix": np.eye(count)}


def scalar(count=2, **changes):
    given = {"F": 0.5, "Q": 1.0, "H": 1.0, "R": 1.0, "P0": 1.0}
    return dx.SwitchingLinearGaussian(**chain(count) | given | changes)


def planar(count=2, **changes):
    return scalar(count, **{"F": np.eye(2), "H": np.eye(2)} | changes)


@pytest.mark.parametrize(
    ("make", "count", "name", "value", "switches"),
    [
        (scalar, 2, "F", [0.1, 0.9], True),
        (scalar, 2, "H", [1, 2], True),
        (scalar, 2, "R", dx.positive([1, 2]), True),
        (scalar, 2, "d", [0, 1], True),
        (scalar, 2, "m0", [[0], [1]], True),
        (scalar, 2, "B", [[0], [1]], True),
        (scalar, 2, "B", [0, 1, 2], False),
        (scalar, 2, "H", [[1], [2]], False),
        (scalar, 2, "Q", dx.per_step(np.ones((5, 2))), True),
        (scalar, 2, "Q", dx.per_step(np.ones(2)), False),
        (planar, 2, "F", np.ones((2, 2, 2)), True),
        (planar, 2, "Q", np.eye(2), False),
        (planar, 2, "Q", dx.covariance([np.eye(2)] * 2), True),
        (planar, 2, "Q", dx.shared([1, 2]), False),
        (planar, 2, "Q", dx.per_regime([1, 2]), True),
        (planar, 2, "Q", dx.per_regime([[1, 2], [3, 4]]), True),
        (planar, 2, "P0", [3, 3], False),
        (planar, 2, "H", [1, 0], False),
        (planar, 2, "m0", [0, 1], False),
        (planar, 2, "b", [1, 1], False),
        (planar, 2, "b", dx.shared([0, 1]), False),
        (planar, 2, "d", dx.per_regime([0, 1]), True),
        (planar, 3, "b", [0, 1], False),
        (scalar, 2, "Q", [[1], [2]], True),
        (planar, 2, "b", [[0, 1], [2, 3]], True),
        (planar, 3, "Q", [1, 2], False),
        (planar, 3, "Q", [1, 2, 3], True),
        (planar, 3, "R", dx.per_regime(np.ones((3, 2))), True),
    ],
)
def test_a_shape_says_whether_a_quantity_switches(make, count, name, value, switches):
    assert make(count, **{name: value}).switching == (name,) * switches


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (planar, {"R": [1, 100]}, r"dx.shared\(R\) or dx.per_regime\(R\)"),
        (planar, {"Q": dx.positive([[1, 1], [1, 9]])}, r"dx.shared\(Q\)"),
        (planar, {"d": [0, 5]}, r"dx.shared\(d\) or dx.per_regime\(d\)"),
        (planar, {"b": dx.free([0.0, 5])}, r"dx.shared\(b\)"),
        (planar, {"count": 3, "R": np.ones((3, 2))}, r"R has shape \(3, 2\).*dx.per_regime"),
        (scalar, {"B": [1, 2]}, r"dx.shared\(B\)"),
        (planar, {"Q": [[1, 2], [3, 4]]}, "not symmetric.*dx.per_regime"),
        (scalar, {"F": [1, 1, 1], "R": [1, 2]}, "transition_matrix has 2, F has 3, R has 2"),
        (planar, {"m0": np.zeros((3, 2))}, "initial_probs has 2.*m0 has 3"),
        (scalar, {"initial_probs": [0.5, 0.25, 0.25]}, "initial_probs.*3 regimes.*transition_m"),
        (scalar, {"transition_matrix": np.ones((2, 2))}, "transition_matrix must sum to 1"),
        (scalar, {"Q": [1, -1]}, "regime 1: Q has a negative variance"),
        (scalar, {"Q": dx.per_regime(1.0)}, "a value for each regime"),
        (scalar, {"F": [0.5, 1], "P0": dx.stationary()}, "regime 1: P0 is stationary"),
        (scalar, {"P0": dx.diffuse()}, "P0 is diffuse"),
        (scalar, {"H": None}, "H is needed"),
        (scalar, {"initial_probs": dx.stationary()}, "many stationary distributions"),
    ],
)
def test_bad_arguments_are_named(make, changes, message):
    with pytest.raises(dx.InputError, match=message):
        make(**changes)


def test_a_regime_is_a_linear_gaussian_model():
    second = planar(Q=dx.per_regime(dx.positive([1.0, 2.0])), b=[[0, 1], [2, 3]]).regime(1)
    assert isinstance(second, dx.LinearGaussian)
    assert_array_equal(second.b, [2, 3])
    assert pytest.approx(2) == second.Q


def test_regimes_must_be_alike():
    one, two = scalar().regime(0), planar().regime(0)
    for regimes, message in [
        ([one] * 3, "regimes has 3"),
        ([one, two], r"same number of states, but have \[1, 2\]"),
        ([one, dx.stochastic_volatility()], "regime 1: A regime must be"),
    ]:
        with pytest.raises(dx.InputError, match=message):
            dx.Switching(**chain(2), regimes=regimes)


def test_simulation_follows_each_steps_own_regime():
    moves = {"initial_probs": [1, 0], "transition_matrix": [[0, 1], [1, 0]]}
    model = scalar(**moves, F=[1, 2], b=[0, 1], H=[1, -1], m0=[3, 0], Q=0, R=0, P0=0)
    (regimes, x), y = dx.simulate(model, 4, key=jax.random.key(0))
    assert_array_equal(regimes, [0, 1, 0, 1])
    assert_array_equal(x[:, 0], [3, 7, 7, 15])
    assert_array_equal(y[:, 0], [3, -7, 7, -15])


def test_simulation_goes_on_from_a_given_regime_and_state():
    moves = {"initial_probs": [1, 0], "transition_matrix": [[0, 1], [1, 0]]}
    model = scalar(**moves, F=[1, 2], b=[0, 1], H=[1, -1], Q=0, R=0, P0=0)
    (regimes, x), y = dx.simulate(model, 4, key=jax.random.key(0), start=dx.RegimeState(1, [5]))
    assert regimes.dtype.kind == "i"
    assert_array_equal(regimes, [1, 0, 1, 0])
    assert_array_equal(x[:, 0], [5, 5, 11, 11])
    assert_array_equal(y[:, 0], [-5, 5, -11, 11])
    plain = dx.simulate(model, 4, key=jax.random.key(0), start=dx.RegimeState(1, 5))
    assert_array_equal(plain[1], y)
    with pytest.raises(dx.InputError, match="the state has shape RegimeState"):
        dx.simulate(model, 4, key=jax.random.key(0), start=[5])
    for regime in (-1, 2):
        with pytest.raises(dx.InferenceError, match="NaN at step 0"):
            dx.simulate(model, 4, key=jax.random.key(0), start=dx.RegimeState(regime, [5]))
