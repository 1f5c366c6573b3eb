"""The layers against loops in NumPy, on every route, and where float32 is strained."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from dynax.core.precision import cast
from dynax.nn import S4D, Mamba, Stack
from dynax.numerics import recurrence
from tests.nn.naive import in_float64, naive, naive_slopes

KEY = jax.random.key(0)
LENGTH = 67  # Prime, and more than two blocks.
both = pytest.mark.parametrize("kind", [S4D, Mamba])
slow = pytest.mark.slow


def inputs(length=LENGTH, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).normal(size=(length, 3)).astype(dtype)


def make(kind):
    return kind(3, 4, key=KEY, step_range=(0.01, 1.0))


def assert_close(found, expected, tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max(initial=0))


def parallel(layer, u):
    return layer(u)


def streamed(layer, u):
    return lax.scan(layer.step, layer.init_state(), u)[1]


@jax.jit
def squares(layer, u):
    return jax.value_and_grad(lambda layer: jnp.mean(layer(u) ** 2))(layer)


def check_values_and_gradients(evaluate, layer, u):
    rng = np.random.default_rng(1)
    expected = naive(layer, u)
    weights = rng.normal(size=expected.shape)

    @jax.jit
    def pulled(layer, u):
        y, pull = jax.vjp(evaluate, layer, u)
        return y, pull(weights)

    y, gradient = pulled(in_float64(layer), u)
    assert_close(y, expected, 1e-12)
    gradient = jax.tree.leaves(gradient)
    directions = [rng.normal(size=leaf.shape) for leaf in gradient]
    slopes = [np.vdot(leaf, along) for leaf, along in zip(gradient, directions, strict=True)]
    np.testing.assert_allclose(slopes, naive_slopes(layer, u, weights, directions), 1e-6, 1e-9)


@both
@pytest.mark.parametrize("evaluate", [parallel, pytest.param(streamed, marks=slow)])
def test_values_and_gradients_are_those_of_the_loop(kind, evaluate, x64):
    check_values_and_gradients(evaluate, make(kind), inputs())


@slow
@both
def test_so_are_those_of_the_accelerator_route(kind, x64, monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(
        recurrence.lax, "platform_dependent", lambda *args, default, **_: default(*args)
    )
    check_values_and_gradients(parallel, make(kind), inputs())
    jax.clear_caches()


@slow
@both
def test_an_accelerator_runs_no_loop_and_full_precision_products(kind):
    traced = squares.trace(make(kind), inputs(dtype=np.float32))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("stablehlo.while|callback|xla_cpu", program)
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@slow
@both
def test_a_stack_is_the_loop_and_streams(kind, x64):
    stack, u = Stack(kind, 3, 2, features=4, state_size=3, key=KEY), inputs(7)
    check_values_and_gradients(parallel, stack, u)
    assert_close(streamed(stack, u), naive(stack, u), 1e-12)


@slow
@both
@pytest.mark.parametrize("length", [1, 64, 2081])
def test_any_length(kind, length):
    layer, u = make(kind), inputs(length)
    assert_close(layer(u), naive(layer, u), 1e-12)


@both
def test_a_sequence_may_be_run_in_parts(kind):
    layer, u = make(kind), inputs(2 * LENGTH + 1)
    state, first = layer.run(layer.init_state(), u[:LENGTH])
    same, nothing = layer.run(state, u[:0])
    assert nothing.shape == (0, 3)
    state, middle = layer.step(same, u[LENGTH])
    _, last = layer.run(state, u[LENGTH + 1 :])
    assert_close(np.vstack([first, middle, last]), naive(layer, u), 1e-12)


run = jax.jit(parallel)


@both
@given(step=st.integers(0, LENGTH - 1), value=st.sampled_from([1e6, np.nan, np.inf]))
def test_no_input_reaches_an_earlier_output(kind, step, value):
    layer, u = make(kind), jnp.asarray(inputs())
    before, after = np.array(run(layer, u)), np.array(run(layer, u.at[step].set(value)))
    np.testing.assert_array_equal(after[:step], before[:step])
    assert (after[step] != before[step]).all()
    assert np.isfinite(value) or not np.isfinite(after[step:]).any()


def with_steps(layer, step):
    if isinstance(layer, S4D):
        return eqx.tree_at(lambda m: m.log_step, layer, jnp.full(3, np.log(step), "float32"))
    bias = step + np.log(-np.expm1(-step))
    return eqx.tree_at(lambda m: m.step_bias, layer, jnp.full(6, bias, "float32"))


def without_skip(layer):
    """The skip term would hide what the states contribute at a tiny step."""
    return eqx.tree_at(lambda m: m.skip, layer, replace_fn=jnp.zeros_like)


@slow
@both
def test_float32_is_right_at_tiny_and_huge_steps(kind):
    u = inputs(dtype=np.float32)
    for step in (1e-12, 1e-7, 1e-3, 30.0, 1e8):
        layer = without_skip(with_steps(make(kind), step))
        assert_close(layer(u), naive(layer, u), 2e-5)
        assert_close(jax.jit(streamed)(layer, u), naive(layer, u), 2e-5)
        with jax.enable_x64(True):
            exact = squares(*in_float64((layer, u)))[1]
        if 1e-12 < step < 1:
            assert_close(squares(layer, u)[1].log_rate, exact.log_rate, 1e-3)


@slow
@both
def test_float32_keeps_a_decay_too_slow_to_tell_from_none(kind):
    layer, u = without_skip(with_steps(make(kind), 1e-8)), inputs(20_000, np.float32)
    assert_close(layer(u), naive(layer, u), 2e-5)


@slow
@both
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([1.0, 30.0, 1e3, 1e30]))
def test_no_parameters_of_the_dynamics_make_it_blow_up(kind, seed, scale):
    rng = np.random.default_rng(seed)
    names = ("log_step", "log_rate", "frequency") if kind is S4D else ("log_rate",)
    layer = eqx.tree_at(
        lambda m: [getattr(m, name) for name in names],
        make(kind),
        replace_fn=lambda x: jnp.asarray(scale * rng.normal(size=x.shape), x.dtype),
    )
    found = squares(layer, inputs(dtype=np.float32))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))


@slow
@both
def test_a_long_sequence_trains_in_memory_linear_in_its_length(kind):
    layer, u = kind(3, 64, key=KEY), inputs(2**16, np.float32)
    short, long = (squares.lower(layer, x).compile() for x in (u[: 2**13], u))
    memory = [program.memory_analysis().temp_size_in_bytes for program in (short, long)]
    assert memory[1] < 9 * memory[0]
    loss, gradient = long(layer, u)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient))
    assert long(jax.tree.map(lambda x, g: x - 1e-3 * jnp.sign(g), layer, gradient), u)[0] < loss


@slow
@both
def test_forward_mode_second_derivatives_and_batches_of_layers(kind, x64):
    layer, u = cast(make(kind), float), inputs()
    along = jax.tree.map(jnp.cos, layer)
    pair = jax.tree.map(lambda x, v: jnp.stack([x - 1e-6 * v, x + 1e-6 * v]), layer, along)
    nearby = jax.jit(jax.vmap(squares, (0, None)))(pair, u)
    slopes = jax.jit(lambda m: jax.jvp(lambda m: squares(m, u), (m,), (along,))[1])(layer)
    assert_close(slopes, jax.tree.map(lambda x: (x[1] - x[0]) / 2e-6, nearby), 1e-6)


@slow
@pytest.mark.parametrize(("kind", "count", "length"), [(Mamba, 20, 20), (S4D, 2, 700)])
def test_the_gradient_of_a_batch_is_the_sum_over_its_sequences(kind, count, length, x64):
    layer = cast(make(kind), float)
    us = inputs(count * length).reshape(count, length, -1)
    found = jax.jit(jax.grad(lambda layer: count * jnp.mean(jax.vmap(layer)(us) ** 2)))(layer)
    each = [squares(layer, u)[1] for u in us]
    assert_close(found, jax.tree.map(lambda *parts: sum(parts), *each), 1e-9)


@pytest.mark.parametrize("size", [1, 5, 8])
def test_s4d_starts_at_the_spectrum_of_hippo(size):
    root = np.sqrt(2 * np.arange(size) + 1)
    hippo = -np.tril(np.outer(root, root), -1) - np.diag(np.arange(size) + 1)
    spectrum = np.linalg.eigvals(hippo + np.outer(root, root) / 2)
    layer = in_float64(S4D(1, size, key=KEY))
    upper = spectrum[np.argsort(spectrum.imag)][size // 2 :]
    np.testing.assert_allclose(-np.exp(layer.log_rate[0]) + 1j * layer.frequency[0], upper, 1e-6)


def test_s4d_is_scipys_zero_order_hold():
    layer, u = in_float64(make(S4D)), inputs()
    poles = zip(np.exp(layer.log_rate[0]), layer.frequency[0], strict=True)
    A = scipy.linalg.block_diag(*([[-rate, -w], [w, -rate]] for rate, w in poles))
    B = np.tile([1.0, 0.0], 2)[:, None]
    C = 2 * (layer.readout[0].reshape(2, 2).T * [1, -1]).reshape(1, 4)
    A, B, *_ = scipy.signal.cont2discrete((A, B, C, 0), np.exp(layer.log_step[0]), "zoh")
    # SciPy reads the state before the input has moved it, and the layer after.
    _, y, _ = scipy.signal.dlsim((A, B, C @ A, C @ B + layer.skip[0], 1), u[:, 0])
    assert_close(layer(u)[:, 0], y[:, 0], 1e-12)
