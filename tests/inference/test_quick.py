"""The first try in covariances: right where it answers, and silent where it would be wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dynax as dx
from dynax.inference.attempts import either
from dynax.inference.evidence import Evidence
from dynax.numerics.cholesky import cholesky, is_surely_covariance
from tests.oracles import (
    as_model,
    assert_close,
    dense_posterior,
    over_time,
    random_covariance,
    random_problem,
)

BOTH = pytest.mark.parametrize("method", [dx.EKF(), dx.UKF()], ids=["EKF", "UKF"])
ARRAYS, Y = random_problem(0, 3, 2, 12, missing=0.3)
# Each variable keeps a ten-thousandth of its variance given those before it, and yet some
# combination of the three has none to speak of.
CHAIN = np.array([[1, 1, 0], [0, 1e-2, 1], [0, 0, 1e-2]])
NO_NOISE = {"F": np.eye(3), "Q": np.zeros((3, 3))}


@functools.partial(jax.jit, static_argnums=0)
def _first_try(method, arrays):
    return dx.smooth(as_model(arrays), Y, method=method.forms_to_try()[0])


@BOTH
@pytest.mark.parametrize("unit", [1e-100, 1.0, 1e100])
def test_it_answers_an_ordinary_model_in_any_units(method, unit, x64):
    scaled = {name: ARRAYS[name] * unit for name in ("m0", "b")} | {"H": ARRAYS["H"] / unit}
    scaled |= {name: ARRAYS[name] * unit**2 for name in ("Q", "P0")}
    found = _first_try(method, ARRAYS | scaled)
    log_likelihood, mean, cov = dense_posterior(over_time(ARRAYS, len(Y)), Y)
    exact = mean, np.einsum("titj->tij", cov), log_likelihood
    assert_close((found.mean / unit, found.cov / unit**2, found.log_likelihood), exact, 1e-11)


@BOTH
@pytest.mark.parametrize(
    "changes",
    [
        {"P0": 1e12 * np.eye(3)},
        {"R": np.zeros((2, 2))},
        {"P0": CHAIN.T @ CHAIN} | NO_NOISE,
        {"H": np.ones((2, 3)), "R": np.ones((2, 2)) + 1e-12 * np.eye(2)},
        {"Q": np.array([[1, 1.001, 0], [1.001, 1, 0], [0, 0, 1]])},
        {"Q": np.eye(3) + 0.1 * np.eye(3, k=1)},
        {"P0": np.eye(3) + 0.1 * np.eye(3, k=-1)},
    ],
    ids=["vague", "exact", "chain", "twins", "indefinite", "asymmetric Q", "asymmetric P0"],
)
def test_it_declines_what_is_hard_or_invalid(method, changes, x64):
    assert np.isnan(_first_try(method, ARRAYS | changes).log_likelihood)


def test_sigma_points_decline_a_state_that_is_far_from_zero(x64):
    assert np.isnan(_first_try(dx.UKF(), ARRAYS | {"m0": np.full(3, 1e9)}).log_likelihood)


@pytest.mark.slow
def test_one_hard_member_of_a_batch_gets_the_careful_answer(x64):
    def log_likelihood(scale, method):
        return dx.log_likelihood(as_model(ARRAYS | {"P0": scale * np.eye(3)}), Y, method=method)

    scales = np.array([1, 1e14])
    found = jax.vmap(functools.partial(log_likelihood, method=dx.EKF()))(scales)
    assert_close(found, np.array([log_likelihood(scale, None) for scale in scales]))


@pytest.mark.slow
def test_the_gradient_of_a_long_pass_in_either_form(x64):
    arrays, y = random_problem(0, 13, 2, 60, missing=0.2)

    @jax.jit
    @jax.value_and_grad
    def of_scale(scale, P0):
        scaled = {name: scale * arrays[name] for name in "FQHR"}
        return dx.log_likelihood(as_model(arrays | scaled | {"P0": P0}), y, method=dx.EKF())

    for P0 in (arrays["P0"], np.zeros((13, 13))):
        difference = (of_scale(1 + 1e-5, P0)[0] - of_scale(1 - 1e-5, P0)[0]) / 2e-5
        assert_close(of_scale(1.0, P0)[1], difference, 1e-6)


@pytest.mark.parametrize("x", [2.0, 6.0])
def test_no_derivative_meets_the_nan_of_a_pass_that_is_not_taken(x):
    def cube(x):
        def of(value):
            return None, Evidence(value(), jnp.int32(0))

        quick = functools.partial(of, lambda: x**3 * (jnp.sqrt(x - 5) / jnp.sqrt(x - 5)))
        return either(quick, functools.partial(of, lambda: x**3), True)[1].log_likelihood

    slopes = jax.grad(cube), jax.hessian(cube), jax.grad(jax.grad(jax.jit(cube)))
    np.testing.assert_allclose([slope(x) for slope in slopes], [3 * x**2, 6 * x, 6 * x], 1e-5)


def test_a_subclass_keeps_its_fields_and_what_it_overrides(x64):
    class Refusing(dx.EKF):
        name: str
        tries: int

        def linearise(self, *_):
            raise LookupError(self.name, self.tries)

    def run():
        return dx.filter(as_model(ARRAYS), Y, method=Refusing("mine", 3)).mean

    for call in (run, jax.jit(run)):
        with pytest.raises(LookupError, match="mine"):
            call()


@pytest.mark.parametrize("k", [3, 7, 20, 50])
def test_each_elimination_and_its_derivative_against_lapack(k, x64):
    rng = np.random.default_rng(k)
    given, slopes = ((random_covariance(rng, k), rng.normal(size=(k, 2))) for _ in range(2))

    def by_lapack(cov, beside):
        lower = jnp.linalg.cholesky(cov)
        return lower.T, jnp.linalg.solve(lower, beside)

    found, exact = (jax.jit(lambda f=f: jax.jvp(f, given, slopes))() for f in (cholesky, by_lapack))
    assert_close(found, exact, 1e-8)


def test_singular_covariances_are_valid_but_not_their_neighbours(x64):
    cases = [[[1, 1], [1, 1]], [[0, 0], [0, 2]], [[0, 1e-9], [1e-9, 2]], [[1, 0], [0, np.inf]]]
    found = jax.jit(jax.vmap(is_surely_covariance))(np.array(cases))
    assert found.tolist() == [True, True, False, False]
