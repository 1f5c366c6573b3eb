import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynax.core.errors import InputError
from dynax.core.parameters import covariance, free, interval, positive, simplex, stable, unwrap

COV = np.array([[4.0, 1.0, -0.5], [1.0, 2.0, 0.3], [-0.5, 0.3, 1.0]])
CORNERS = np.array([[0, 0, 1], [0, 0, 0], [1, 0, 0]], bool)
ROWS = np.array([[0.2, 0.0, 0.8], [0.1, 0.6, 0.3], [0.0, 1.0, 0.0]])
SHEAR = np.array([[0.5, 3.0], [0.0, -0.9]])

CASES = {
    "free": (free, np.array([1.5, -2.0]), None),
    "positive": (positive, np.array([1e-3, 0.0, 7.0]), np.array([False, True, False])),
    "interval": (lambda x, **k: interval(x, -2, 5, **k), np.array([4.9, -2.0]), [False, True]),
    "diagonal": (covariance, np.array([1.0, 2.0]), None),
    "covariance": (covariance, COV, None),
    "singular covariance": (covariance, np.array([[1.0, 2.0], [2.0, 4.0]]), None),
    "fixed covariances": (covariance, COV, CORNERS),
    "fixed variances": (covariance, COV, np.eye(3, dtype=bool)),
    "fixed both": (covariance, COV, CORNERS | np.diag([False, False, True])),
    "zero variance": (covariance, np.diag([1.0, 0.0, 2.0]), np.diag([False, True, False])),
    "covariance stack": (covariance, np.stack([COV, 2 * COV]), None),
    "simplex": (simplex, ROWS, None),
    "fixed probability": (simplex, ROWS[1], np.array([False, True, False])),
    "stable scalar": (stable, np.array(-0.7), None),
    "autoregression": (stable, np.array([1.2, -0.5, 0.1]), None),
    "subset autoregression": (stable, np.array([0.5, 0.0, 0.2]), np.array([False, True, False])),
    "stable matrix": (stable, SHEAR, None),
    "triangular matrix": (stable, SHEAR, SHEAR == 0),
}
each_case = pytest.mark.parametrize(("wrap", "value", "fixed"), CASES.values(), ids=CASES)
seeds = st.integers(0, 2**32 - 1)


def moved(parameter, seed, size=2.0):
    step = size * np.random.default_rng(seed).normal(size=parameter.shape)
    return eqx.tree_at(lambda p: p.raw, parameter, parameter.raw + step)


@each_case
def test_the_value_comes_back_in_float64(wrap, value, fixed):
    parameter = wrap(value, fixed=fixed)
    assert parameter.shape == value.shape
    assert parameter.value.dtype == np.float64
    np.testing.assert_allclose(parameter, value, rtol=1e-13, atol=1e-15)


@each_case
def test_a_stack_of_parameters_has_the_stack_of_values(wrap, value, fixed):
    parts = [moved(wrap(value, fixed=fixed), seed, 0.01) for seed in range(2)]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
    np.testing.assert_allclose(stack.value, [part.value for part in parts], atol=1e-14)


@each_case
def test_tracing_agrees_with_numpy_and_fixed_entries_have_no_gradient(wrap, value, fixed):
    mask = np.broadcast_to(False if fixed is None else fixed, value.shape)

    @jax.jit
    def traced(value, parameter):
        slopes = jax.grad(lambda p: jnp.where(mask, p.value, 0).sum())(parameter)
        return wrap(value, fixed=fixed).value, parameter.value, slopes

    parameter = moved(wrap(value, fixed=fixed), 0, 0.01)
    rebuilt, unwrapped, slopes = traced(value, parameter)
    np.testing.assert_allclose(rebuilt, value, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(unwrapped, parameter.value, rtol=1e-4, atol=1e-5)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(slopes))


@given(seeds)
def test_any_step_keeps_a_covariance_valid_and_its_fixed_entries(seed):
    rng = np.random.default_rng(seed)
    root, pattern = rng.normal(size=(4, 4)), np.tril(rng.random((4, 4)) < 0.4, -1)
    start, fixed = root @ root.T, pattern | pattern.T
    np.testing.assert_allclose(covariance(start, fixed=fixed), start, atol=1e-10)
    cov = moved(covariance(start, fixed=fixed), seed).value
    assert (cov == cov.T).all()
    assert (cov[fixed] == start[fixed]).all()
    assert np.linalg.eigvalsh(cov)[0] >= -1e-12 * cov.max()


@given(seeds)
def test_a_step_in_a_covariance_means_the_same_in_any_units(seed):
    units = 10 ** np.random.default_rng(seed).uniform(-6, 6, 3)
    units = np.outer(units, units)
    scaled, plain = (moved(covariance(cov, fixed=CORNERS), seed) for cov in (COV * units, COV))
    np.testing.assert_allclose(scaled.value / units, plain, rtol=1e-8)


@given(seeds)
def test_any_step_keeps_dynamics_stable(seed):
    assert abs(np.linalg.eigvals(moved(stable(SHEAR), seed).value)).max() < 1
    assert abs(np.roots([1, *-moved(stable(np.zeros(4)), seed).value])).max() < 1


@given(seeds)
def test_any_step_keeps_rows_of_probabilities_and_their_zeros(seed):
    rows = moved(simplex(ROWS), seed).value
    np.testing.assert_allclose(rows.sum(1), 1)
    assert ((rows > 0) == (ROWS > 0)).all()


def test_partly_fixed_dynamics_that_are_unstable_are_nan():
    parameter = stable([0.5, 0.2], fixed=[False, True])
    assert np.isnan(eqx.tree_at(lambda p: p.raw, parameter, np.array([0.9, 0.2])).value[0])


BAD = [
    (positive, -1.0, "above 0"),
    (positive, 0.0, "above 0"),
    (positive, np.inf, "infinite"),
    (lambda x: interval(x, 0, 1), 1.0, "strictly between"),
    (covariance, [[1.0, 2.0], [2.0, 1.0]], "semi-definite"),
    (covariance, [[1.0, 0.5], [0.0, 1.0]], "symmetric"),
    (covariance, [[1.0, 0.0], [0.0, 0.0]], "variance of 0"),
    (simplex, [0.5, 0.6], "sum to 1"),
    (simplex, [1.5, -0.5], "negative"),
    (stable, 1.0, "between -1 and 1"),
    (stable, [0.5, 0.5], "stationary"),
    (stable, [[1.0, 1.0], [0.0, 0.5]], "spectral radius"),
]


@pytest.mark.parametrize(("wrap", "value", "message"), BAD)
def test_a_bad_value_is_refused_at_once_or_is_nan_under_a_trace(wrap, value, message):
    with pytest.raises(InputError, match=message):
        wrap(value)
    assert np.isnan(jax.jit(lambda x: wrap(x).value)(np.array(value))).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: positive([1.0, 2.0], fixed=[True]), r"\(1,\).*\(2,\)"),
        (lambda: positive([1.0, 2.0], fixed=[0, 1]), "booleans"),
        (lambda: covariance(COV, fixed=np.tri(3, dtype=bool)), "symmetric"),
        (lambda: positive(1.0, prior=3.0), "log_prob"),
        (lambda: interval(1.0, 0, np.inf), "upper must be finite"),
        (lambda: free(positive(1.0)), "already wrapped"),
        (lambda: stable(np.zeros((2, 3))), "square"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_network_passes_through_plain_jit_and_grad():
    net = eqx.nn.MLP(2, "scalar", 3, 1, key=jax.random.key(0))
    x = jnp.ones(2)
    value, slopes = jax.jit(jax.value_and_grad(lambda p: unwrap(p)(x)))(free(net))
    np.testing.assert_allclose(value, net(x), rtol=1e-6)
    assert slopes.value.layers[-1].bias == 1


def test_a_dict_may_hold_whole_numbers_masks_and_other_wrappers():
    tree = free({"a": 0, "b": np.ones(2), "c": positive(2.0)}, fixed=dict(a=False, b=True, c=None))
    assert tree.value["a"].dtype == np.float64
    assert tree.arrays["b"].fixed.array.all()
    assert tree.value["c"] == pytest.approx(2)


def test_arrays_keep_their_kind():
    assert isinstance(positive(jnp.ones(2)).value, jax.Array)
    assert covariance(COV.astype(np.float32)).value.dtype == np.float32
    assert free([1, 2]).value.dtype == np.float64
    assert float(positive(3)) == pytest.approx(3)


def test_a_model_prints_natural_values():
    class Model(eqx.Module):
        variance: object

    assert "positive(1000.)" in repr(Model(positive(1e3)))


@pytest.mark.parametrize("traced", ["raw", "held"])
def test_one_field_may_be_traced_beside_numpy_ones(traced):
    parameter = covariance(COV, fixed=CORNERS)
    value = jax.jit(lambda x: eqx.tree_at(lambda p: getattr(p, traced), parameter, x).value)
    np.testing.assert_allclose(value(getattr(parameter, traced)), COV, rtol=1e-5)
