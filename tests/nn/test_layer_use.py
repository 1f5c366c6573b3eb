"""Layers as users meet them: their data, their mistakes, and the tools around."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax import lax

import dynax as dx
from dynax.nn import S4D, Mamba, Stack
from tests.nn.naive import naive

KEY = jax.random.key(0)
U = np.arange(10.0).reshape(5, 2) % 3


@pytest.fixture(scope="module")
def layer():
    return Mamba(2, 2, key=KEY, expand=1, conv_size=1)


def test_precision_follows_the_data(layer):
    y = layer(U)
    assert type(y) is np.ndarray and y.dtype == np.float64
    np.testing.assert_allclose(y, naive(layer, U), 1e-12)
    for held in (U.tolist(), U.astype(int), np.ma.array(U), pd.DataFrame(U).astype("Int64")):
        np.testing.assert_array_equal(layer(held), y)
    single = jax.jit(layer)(jnp.asarray(U))
    assert isinstance(single, jax.Array) and single.dtype == np.float32
    np.testing.assert_allclose(single, y, 1e-4, 1e-7)


def test_step_scans_over_float32_with_x64_on(layer, x64):
    _, y = lax.scan(layer.step, layer.init_state(), jnp.asarray(U, "float32"))
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, naive(layer, U), 1e-4, 1e-7)


def test_a_stream_compiles_once(layer, caplog):
    state, _ = layer.step(layer.init_state(), U[0])
    other = jax.tree.map(lambda x: x + 1, layer)
    with jax.log_compiles():
        other.step(state, U[1])
    assert "Compiling" not in caplog.text


def test_one_feature_needs_no_axis():
    layer = Mamba(1, 1, key=KEY)
    expected = naive(layer, U[:, :1])
    np.testing.assert_allclose(layer(U[:, 0]), expected, 1e-12)
    np.testing.assert_allclose(layer.step(layer.init_state(), 2.0)[1], naive(layer, [[2]])[0])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda m: m(U.T), r"shape \(2, 5\).*\(T, 2\)"),
        (lambda m: m(U[0]), r"shape \(2,\).*\(T, 2\)"),
        (lambda m: m(U[None]), "vmap"),
        (lambda m: m(U[:, :1]), r"shape \(5, 1\)"),
        (lambda m: m(np.ma.masked_equal(U, 2)), "u at step 1 has a missing"),
        (lambda m: m.step(m.init_state(), U), r"one step \(2,\)"),
        (lambda m: m.step(m.init_state(), [0, np.inf]), "u_t has a missing or infinite"),
        (lambda m: m.step(Mamba(2, 3, key=KEY).init_state(), U[0]), "state has the shapes"),
        (lambda m: m.run(None, U), "init_state"),
        (lambda m: S4D(2, 0, key=KEY), "state_size must be"),
        (lambda m: Mamba(2.0, 2, key=KEY), "features must be"),
        (lambda m: S4D(2, 2, key=0), "key must be"),
        (lambda m: S4D(2, 2, key=KEY, step_range=(0, 1)), "step_range must be"),
        (lambda m: Mamba(2, 2, key=KEY, step_range=0.1), "step_range must be"),
        (lambda m: Mamba(2, 2, key=KEY, step_range=(1, np.inf)), "step_range must be"),
        (lambda m: Stack(m, 2, 2, key=KEY), "layer must make the layers"),
    ],
)
def test_mistakes_are_named(layer, mistake, words):
    with pytest.raises(dx.InputError, match=words):
        mistake(layer)


@pytest.mark.slow
def test_a_stack_trains_with_equinox_and_optax():
    maker = functools.partial(Mamba, step_range=(0.1, 1.0))
    model = eqx.nn.Sequential([Stack(maker, 1, 1, features=8, state_size=4, depth=1, key=KEY)])
    optimizer = optax.adam(2e-2)

    def error(model, key):
        u = jax.random.normal(key, (16, 12, 1))
        return jnp.mean((jax.vmap(model)(u)[:, 1:] - u[:, :-1]) ** 2)

    @eqx.filter_jit
    def update(model, state, key):
        loss, gradient = eqx.filter_value_and_grad(error)(model, key)
        changes, state = optimizer.update(gradient, state)
        return eqx.apply_updates(model, changes), state, loss

    state = optimizer.init(model)
    for key in jax.random.split(KEY, 300):
        model, state, loss = update(model, state, key)
    assert loss < 0.1  # Without memory, the best is 1.


@pytest.mark.slow
def test_a_gradient_passes_through_numpy_data_with_x64_off(layer):
    slope = jax.grad(lambda layer, u: layer(u).sum())
    through_numpy = jax.jit(lambda layer: slope(layer, U))(layer)
    pairs = map(jax.tree.leaves, (through_numpy, jax.jit(slope)(layer, jnp.asarray(U))))
    for found, expected in zip(*pairs, strict=True):
        np.testing.assert_allclose(found, expected, 1e-3, 1e-6)


@pytest.mark.parametrize("kind", [S4D, Mamba])
def test_a_stack_and_its_state_are_wrapped_saved_and_loaded(kind, tmp_path):
    stack = Stack(kind, 2, 1, features=2, state_size=2, depth=1, key=KEY)
    template = jax.tree.map(jnp.zeros_like, stack)
    dx.save((dx.free(stack), stack.init_state()), tmp_path / "stack.dynax")
    loaded, state = dx.load(tmp_path / "stack.dynax", like=(dx.free(template), stack.init_state()))
    for found, saved in ((dx.unwrap(loaded), stack), (state, stack.init_state())):
        assert jax.tree.structure(found) == jax.tree.structure(saved)
        jax.tree.map(np.testing.assert_array_equal, found, saved)
