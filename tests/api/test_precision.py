"""Precision follows the data, and calling twice compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dynax as dx
from tests.oracles import assert_close, scalar_model

Y = np.array([1.0, 2.0, 3.0])


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpy_in_gives_numpy_out_whatever_the_flag(flag, dtype):
    with jax.enable_x64(flag):
        post = dx.filter(scalar_model(), Y.astype(dtype))
    assert type(post.mean) is np.ndarray and post.mean.flags.writeable
    assert post.mean.dtype == post.cov.dtype == post.std.dtype == post.log_likelihood.dtype == dtype


@pytest.mark.parametrize("flag", [False, True])
def test_jax_in_gives_jax_out(flag):
    with jax.enable_x64(flag):
        post = dx.filter(scalar_model(), jnp.asarray(Y, jnp.float32))
        lower, _ = post.interval()
    assert isinstance(lower, jax.Array) and post.mean.dtype == lower.dtype == jnp.float32


TRANSFORMS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "hessian of jit": lambda f: jax.hessian(jax.jit(f)),
    "vmap of jit": lambda f: lambda R: jax.vmap(jax.jit(f))(jnp.full(2, R)),
    "grad of vmap": lambda f: jax.grad(lambda R: jax.vmap(f)(jnp.full(2, R)).sum()),
    "grad of scan": lambda f: jax.grad(lambda R: jax.lax.map(f, jnp.full(2, R)).sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("verb", ["log_likelihood", "smooth"])
@pytest.mark.slow
def test_numpy_data_stay_unrounded_under_a_float32_trace(transform, verb):
    def result(offset):
        def of(R):
            found = getattr(dx, verb)(scalar_model(R=R, d=offset), Y + offset)
            return found if verb == "log_likelihood" else found.mean.sum()

        return TRANSFORMS[transform](of)(1.0)

    far = result(1e10)
    assert far.dtype == jnp.float32
    with jax.enable_x64(True):
        assert_close(far, result(0.0), 1e-6)


@pytest.mark.slow
def test_float64_draws_and_wrapped_stationary_models_work_under_a_float32_trace(caplog):
    model = dx.LinearGaussian(
        F=dx.stable(0.5 * np.eye(2)),
        Q=dx.covariance(np.eye(2)),
        b=1.0,
        H=[1, 2],
        R=1.0,
        P0=dx.stationary(),
    )

    def results():
        draw = jax.jit(lambda key: dx.sample_posterior(model, Y, key=key))(jax.random.key(0))
        return draw, jax.grad(dx.log_likelihood)(model, Y)

    narrow = results()
    with jax.log_compiles():
        jax.grad(dx.log_likelihood)(model, 2 * Y)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    with jax.enable_x64(True):
        assert_close(narrow, results(), 1e-5)


def test_a_singular_covariance_rounded_to_float32_is_still_accepted():
    loading = np.array([0.1, 0.7, 1.3])
    model = dx.LinearGaussian(F=np.eye(3), H=loading, Q=np.outer(loading, loading), R=1.0, P0=1.0)
    rounded = jax.jit(lambda model: dx.log_likelihood(model, Y))(model)
    assert rounded == pytest.approx(dx.log_likelihood(model, Y), rel=1e-5)


def test_new_values_do_not_compile_again(caplog):
    dx.smooth(scalar_model(Q=dx.positive(1.0)), Y)
    with jax.log_compiles():
        dx.smooth(scalar_model(Q=dx.positive(2.0), R=3), 2 * Y)
    assert not caplog.records
