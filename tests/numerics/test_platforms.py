"""The CPU's tuned drivers against the plain scans that accelerators run."""

import re

import jax
import numpy as np
import pytest

import dynax as dx
from dynax.numerics import dispatch
from tests.oracles import as_model, assert_close, random_problem

KEY = jax.random.key(0)
VERBS = {
    "log_likelihood": dx.log_likelihood,
    "gradient": jax.grad(dx.log_likelihood),
    "filter": dx.filter,
    "smooth": dx.smooth,
    "forecast": lambda model, y: dx.forecast(model, y, steps=3),
    "sample_posterior": lambda model, y: dx.sample_posterior(model, y, key=KEY),
    "simulate": lambda model, y: dx.simulate(model, 9, key=KEY, start=model.m0),
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(("n", "batched"), [(3, False), (3, True), (22, False)])
def test_every_verb_lowers_for_cuda_with_nothing_of_the_cpus(verb, n, batched):
    arrays, y = random_problem(0, n, 2, 30)
    given, function = (as_model(arrays, diffuse=(0,)), y), VERBS[verb]
    if batched:
        given, function = jax.tree.map(lambda x: np.stack([x] * 5), given), jax.vmap(function)
    program = jax.jit(function).trace(*given).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in program
    assert not re.search("callback|xla_cpu|lapack", program)
    assert all("HIGHEST" in line for line in program.splitlines() if "dot_general" in line)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.slow
def test_the_accelerator_route_equals_the_cpu_route(batch, monkeypatch, x64):
    arrays, y = random_problem(0, 3, 2, 400)
    y[200] = np.nan
    model = as_model(arrays, diffuse=(0,))

    def results():
        def both(model):
            return dx.smooth(model, y), jax.value_and_grad(dx.log_likelihood)(model, y)

        models = jax.tree.map(lambda x: np.broadcast_to(x, (*batch, *x.shape)), model)
        return jax.jit(jax.vmap(both) if batch else both)(models)

    tuned = results()
    jax.clear_caches()
    monkeypatch.setattr(
        dispatch.lax, "platform_dependent", lambda *args, default, **_: default(*args)
    )
    plain = results()
    jax.clear_caches()
    assert_close(tuned, plain, 1e-11)


@pytest.mark.parametrize("steps", [1, 3])
def test_kernels_compile_when_nearly_every_argument_is_a_constant(steps):
    def log_likelihood(F):
        return dx.log_likelihood(dx.LinearGaussian(F=F, H=1, Q=1, R=1, P0=1), np.zeros(steps, "f4"))

    step, slope = 1e-2, jax.jit(jax.grad(log_likelihood))(1.0)
    difference = (log_likelihood(1 + step) - log_likelihood(1 - step)) / (2 * step)
    assert slope == pytest.approx(difference, abs=1e-3)


def test_memory_of_a_long_gradient_is_a_small_multiple_of_the_data(x64):
    arrays, _ = random_problem(0, 4, 2, 1)
    y = jax.ShapeDtypeStruct((10**7, 2), np.float64)
    compiled = jax.jit(jax.grad(dx.log_likelihood)).lower(as_model(arrays), y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5 * 8 * y.size
