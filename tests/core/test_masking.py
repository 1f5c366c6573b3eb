import jax
import numpy as np
import numpyro.distributions as foreign
import pytest
from scipy import stats

import dynax as dx
from dynax.core.masking import masked_log_prob

COV, Y = np.array([[2.0, 0.5, 0.3], [0.5, 1.0, -0.2], [0.3, -0.2, 3.0]]), np.array([2, np.nan, 0])
MARGINAL = stats.multivariate_normal(np.full(2, 0.5), COV[::2, ::2]).logpdf(Y[::2])
THREE = np.ones(3)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda p: dx.MultivariateNormal(p * THREE, COV), MARGINAL),
        (lambda p: foreign.MultivariateNormal(p * THREE, COV), MARGINAL),
        (lambda p: dx.Poisson(p * THREE), stats.poisson(0.5).logpmf(Y[::2]).sum()),
        (lambda p: foreign.Normal(p * THREE).to_event(1), stats.norm(0.5).logpdf(Y[::2]).sum()),
    ],
)
def test_missing_entries_are_marginalised(build, expected):
    value, slope = jax.jit(jax.value_and_grad(lambda p: masked_log_prob(build(p), Y)))(0.5)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    assert np.isfinite(slope)


def test_a_joint_distribution_allows_only_whole_gaps():
    density = jax.jit(lambda y: masked_log_prob(foreign.Dirichlet(THREE), y))
    assert density(np.full(3, np.nan)) == 0
    assert np.isnan(density(np.array([0.5, np.nan, 0.2])))


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (lambda: foreign.Cauchy(3.1, 0.1), stats.cauchy.logpdf(2 * np.pi - 3.1, 3.1, 0.1)),
        (
            lambda: foreign.VonMises(3.1, 5.0, validate_args=True),
            stats.vonmises.logpdf(-3.1, 5, 3.1),
        ),
    ],
)
def test_angles_may_be_in_any_turn(distribution, expected):
    found = jax.jit(lambda y: masked_log_prob(distribution(), y, (0,)))(
        np.array([-3.1 - 2 * np.pi])
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_gap_has_no_gradient_even_where_its_filling_is_impossible():
    slope = jax.grad(lambda rate: masked_log_prob(dx.Poisson(rate), np.array([np.nan])))
    assert jax.jit(slope)(0.0) == 0


def test_a_batch_of_numpyros_gaussian_vectors_is_one_observation():
    y = np.arange(6.0)
    found = jax.jit(masked_log_prob)(foreign.MultivariateNormal(np.zeros((2, 3)), COV), y)
    expected = stats.multivariate_normal(cov=COV).logpdf(y.reshape(2, 3)).sum()
    np.testing.assert_allclose(found, expected, rtol=1e-5)
