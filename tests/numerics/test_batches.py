"""A user's `vmap`, on every route that it can take, against naive answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dynax as dx
from dynax.numerics.lanes import Lanes, batch_first, is_lanes, lanewise
from tests.oracles import as_model, assert_close, naive_filter, over_time, random_problem

pytestmark = pytest.mark.usefixtures("x64")


def batch(size, n, m, T, **options):
    problems = [random_problem(seed, n, m, T, **options) for seed in range(size)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *problems)


def ours(arrays, y):
    return dx.log_likelihood(as_model(arrays), y)


def naive(arrays, y):
    return naive_filter(over_time(arrays, len(y), xp=jnp), y)[0]


@pytest.mark.parametrize(("size", "n", "T"), [(37, 2, 150), (131, 3, 23)])
@pytest.mark.slow
def test_gradients_of_different_models_in_lanes(size, n, T):
    given = batch(size, n, 2, T, missing=0.1)

    def total(f):
        return jax.jit(jax.value_and_grad(lambda *given: jax.vmap(f)(*given).sum(), (0, 1)))(*given)

    assert_close(total(ours), total(naive))


@pytest.mark.parametrize(("size", "n", "diffuse"), [(300, 2, (0,)), (5, 14, ())])
@pytest.mark.slow
def test_series_that_share_a_model_with_and_without_shared_gaps(size, n, diffuse):
    model = as_model(random_problem(0, n, 2, 1)[0], diffuse=diffuse)
    smooth, ys = jax.jit(jax.vmap(dx.smooth, (None, 0))), batch(size, n, 2, 150)[1]
    for gap in [(slice(None), 70), (size - 1, 3, 0)]:
        ys[gap] = np.nan
        posts = smooth(model, ys)
        for i in (0, size - 1):
            assert_close(jax.tree.map(lambda x, i=i: x[i], posts), dx.smooth(model, ys[i]))


@pytest.mark.slow
def test_nested_batches_of_models_and_series():
    arrays, ys = batch(5, 2, 1, 20)[0], batch(9, 2, 1, 20, missing=0.1)[1]

    def table(f):
        return jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(f), (None, 0)), (0, None)))(arrays, ys)

    assert_close(table(ours), table(naive))


def test_one_bad_member_spoils_no_other():
    arrays, ys = batch(64, 2, 1, 20)
    want = np.array(jax.vmap(naive)(arrays, ys))
    arrays["R"][3], ys[5, 7] = -1, np.inf
    got = np.array(jax.jit(jax.vmap(ours))(arrays, ys))
    assert np.flatnonzero(np.isnan(got)).tolist() == [3, 5]
    assert_close(np.delete(got, [3, 5]), np.delete(want, [3, 5]))


def test_lanes_equal_vmap_on_operations_that_have_no_rule_of_their_own():
    def function(x, shared):
        ordered = jnp.sort(x @ shared, axis=0)
        chosen = jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, ordered)
        return jnp.linalg.solve(shared, chosen)[jnp.argmax(x[0])], jnp.tanh(shared)

    rng = np.random.default_rng(0)
    xs, shared = jnp.array(rng.normal(size=(5, 3, 3))), jnp.array(rng.normal(size=(3, 3)))
    got = lanewise(function, 5, Lanes(jnp.moveaxis(xs, 0, -1)), shared)
    assert [is_lanes(output) for output in got] == [True, False]
    assert_close(batch_first(got, 5), jax.vmap(function, (0, None))(xs, shared))
