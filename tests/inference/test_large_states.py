"""Past a dozen states the steps take other routes, which must lead to the same place."""

import jax
import numpy as np
import pytest

import dynax as dx
from tests.oracles import as_model, assert_close, dense_smoother, over_time, random_problem

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("n", [14, 33])
def test_a_diffuse_start_is_spent_and_then_skipped(n):
    arrays, y = random_problem(0, n, 4, 14, missing=0.1)
    diffuse = tuple(range(n - 1))
    post = dx.smooth(as_model(arrays, diffuse=diffuse), y)
    wanted = dense_smoother(over_time(arrays, 14), y, diffuse)
    assert_close((post.log_likelihood, post.mean, post.cov), wanted, 1e-7)


@pytest.mark.usefixtures("x64")
def test_members_of_a_batch_spend_their_starts_at_different_steps():
    arrays, y = random_problem(1, 14, 4, 14)
    diffuse, late = tuple(range(14)), np.where(np.arange(14)[:, None] < 5, np.nan, y)
    model = as_model(arrays, diffuse=diffuse)
    found = jax.vmap(lambda y: dx.log_likelihood(model, y))(np.stack([y, late]))
    wanted = [dense_smoother(over_time(arrays, 14), x, diffuse)[0] for x in (y, late)]
    assert_close(found, np.array(wanted), 1e-7)
