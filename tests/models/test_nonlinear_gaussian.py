"""What may stand for a model's functions, and what is refused."""

import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dynax as dx
from dynax.numerics.fusion import qualifies
from dynax.numerics.programs import streamlined
from dynax.numerics.scan import fused_scan
from tests.inference.nonlinear_problems import KEY, pendulum, runge_kutta, same, swing, swings
from tests.oracles import assert_close


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": lambda x, u: x[:1]}, r"f returned shape \(1,\), but must return \(2,\)"),
        ({"f": lambda x, u: x[:, None]}, r"f returned shape \(2, 1\)"),
        ({"f": lambda x, u: None}, "f returned None"),
        ({"f": lambda x: x}, "f must take two arguments"),
        ({"f": np.eye(2)}, "f must be a function"),
        ({"h": same}, r"h returned shape \(2,\), but y has 1"),
        ({"R": np.eye(2)}, r"R has shape \(2, 2\).*h returned shape \(1,\)"),
        ({"Q": lambda u: u}, "Q is a function of the input u"),
        ({"Q": [1.0, -1.0]}, "Q has a negative variance"),
        ({"P0": dx.diffuse()}, "P0 must be a covariance"),
        ({"state_angles": [2]}, "there are 2 entries"),
        ({"state_angles": [True, False]}, "positions of angles"),
    ],
)
def test_a_fault_is_named(changes, message):
    with pytest.raises(dx.InputError, match=message):
        dx.filter(pendulum(**changes), swings(), method=dx.EKF())


def test_the_methods_that_apply_are_listed():
    with pytest.raises(dx.InputError, match=r"dx\.EKF\(\), dx\.UKF\(\)"):
        dx.filter(pendulum(), swings())


@pytest.mark.parametrize("method", [dx.EKF(), dx.UKF(), dx.EnKF(10, key=KEY)])
def test_divergence_is_reported_at_its_first_step_even_in_a_gap(method):
    model = dx.NonlinearGaussian(f=lambda x, u: x * jnp.sqrt(u), Q=1, h=same, R=1, m0=0, P0=1)
    with pytest.raises(dx.InferenceError, match=r"fails at step 3\..*diverged"):
        dx.filter(model, [1, 1, 1, None, 1], inputs=[-1.0, 1, 1, -1, 1], method=method)


def test_inputs_drive_the_functions_and_the_noise():
    u, y = np.linspace(0, 2, 9), np.arange(9.0)
    noise = {"Q": lambda u: u, "R": lambda u: 1 + u, "m0": 0.0, "P0": 1.0}
    model = dx.NonlinearGaussian(f=lambda x, u: x + u, h=lambda x, u: u * x, **noise)
    linear = dx.LinearGaussian(F=1.0, B=1.0, H=lambda u: u, **noise)
    assert_close(dx.smooth(model, y, inputs=u, method=dx.UKF()), dx.smooth(linear, y, inputs=u))


def test_every_operation_of_the_fast_loop_compiles_in_it(x64):
    def step(x, row):
        waves = jnp.sin(x) + jnp.cos(x) + jnp.tan(x / 9) + jnp.tanh(x) + jnp.arctan2(x, row)
        curves = jnp.exp(-jnp.square(x)) + jnp.expm1(x / 9) + jnp.log1p(x**2) + jax.nn.sigmoid(x)
        stairs = jnp.floor(x) + jnp.ceil(x) + jnp.round(x) + x % 2 + jnp.arctan(x) + row**x
        first, second = jnp.unstack(waves + curves + stairs)
        mixed = jnp.einsum(
            "bij,bjk->ki",
            np.arange(12.0).reshape(2, 2, 3),
            jnp.stack([jnp.outer(jnp.r_[x, 1], x)] * 2),
        )
        return jnp.stack([second, first]) / 20 + mixed[0] / 500, mixed

    given = jnp.array([0.3, -0.4]), jnp.linspace(1, 2, 20)
    assert qualifies(streamlined(step, given[0], given[1][0]).jaxpr)
    assert_close(fused_scan(step, *given), lax.scan(step, *given), 1e-12)


def test_a_function_that_cannot_take_the_fast_loop(x64):
    def awkward(x, u):
        return jnp.linalg.solve(2 * jnp.eye(2) + 0 * jnp.sort(x)[0], 2 * swing(x, u))

    def results(f):
        return jax.value_and_grad(dx.log_likelihood)(pendulum(f=f), swings(), method=dx.EKF())

    assert_close(results(awkward), results(swing))


@pytest.mark.slow
@pytest.mark.parametrize("method", [dx.EKF(), dx.UKF()])
def test_dynamics_from_a_diffrax_solve(method, x64):
    def slope(x, gravity):
        return jnp.array([x[1], -gravity * jnp.sin(x[0])])

    def solved(x, u, gravity):
        term = diffrax.ODETerm(lambda t, x, gravity: slope(x, gravity))
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 0.05, 0.025, x, gravity).ys[0]

    def by_hand(x, u, gravity):
        return runge_kutta(lambda x: slope(x, gravity), x, 0.05)

    def log_likelihood(gravity, f):
        return dx.log_likelihood(pendulum(f=lambda x, u: f(x, u, gravity)), swings(), method=method)

    with jax.numpy_rank_promotion("allow"):
        assert_close(*(jax.value_and_grad(log_likelihood)(9.0, f) for f in (solved, by_hand)), 1e-4)


def test_a_fit_recovers_a_pendulum():
    y = dx.simulate(pendulum(Q=[1e-5, 1e-3]), 600, key=KEY)[1]
    y[::7] = np.nan
    f = functools.partial(swing, gravity=dx.positive(7.0))
    fit = dx.fit(pendulum(f=f, Q=[1e-5, 1e-3], R=dx.positive(1.0)), y, inference=dx.EKF())
    assert fit.converged
    for (name, estimate), truth in zip(fit.params.items(), (9.8, 0.05), strict=True):
        assert abs(estimate - truth) < 3.5 * fit.stderr[name] < 0.25 * truth


class Lorenz63(eqx.Module):
    constants: jax.Array

    def __call__(self, x, u):
        sigma, rho, beta = self.constants

        def slope(v):
            a, b, c = v
            return jnp.array([sigma * (b - a), a * (rho - c) - b, a * b - beta * c])

        return runge_kutta(slope, x, 0.02)


@pytest.mark.slow
def test_a_fit_recovers_lorenz_63_from_one_coordinate():
    truth, rest = np.array([10, 28, 8 / 3]), {"Q": 0.01, "m0": [1.0, 1, 20], "P0": 1.0}
    rest["h"] = lambda x, u: x[0]
    y = dx.simulate(dx.NonlinearGaussian(f=Lorenz63(truth), R=1.0, **rest), 2000, key=KEY)[1]
    rough = dx.NonlinearGaussian(f=Lorenz63(dx.positive([6, 20, 1.5])), R=dx.positive(5.0), **rest)
    fit = dx.fit(rough, y, inference=dx.UKF())
    errors = fit.stderr["f.constants"]
    assert fit.converged
    assert np.all(np.abs(fit.params["f.constants"] - truth) < 3.5 * errors)
    assert np.all(errors < 0.05 * truth)


def test_no_count_at_a_rate_of_zero_has_a_slope():
    assert jax.value_and_grad(lambda rate: dx.Poisson(rate).log_prob(0))(0.0) == (0, -1)


@pytest.mark.slow
def test_annotations_may_name_types_that_only_a_type_checker_imports():
    def keep(x: NotImported, u: None) -> NotImported:
        return x

    def total(f):
        model = dx.NonlinearGaussian(f=f, h=f, Q=1.0, R=1.0, m0=0.0, P0=1.0)
        return dx.log_likelihood(model, np.ones(4), method=dx.EKF())

    assert_close(total(keep), total(same))
