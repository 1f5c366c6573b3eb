"""Many series at once give what each gives alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dynax as dx
from tests.inference.test_steps import StepsOnly
from tests.oracles import (
    as_model,
    assert_close,
    dense_smoother,
    over_time,
    random_problem,
    scalar_model,
)

LENGTHS = [9, 1, 11, 4, 4]


def moments(post):
    return post.log_likelihood, post.mean, post.cov


def ragged(ahead=0):
    """A time-varying model with inputs, its series and inputs, and the dense answers."""
    arrays, _ = random_problem(0, 2, 2, max(LENGTHS) + ahead, varying=("F", "R"))
    model = as_model(arrays | {"B": np.ones((2, 1))}, ("F", "R"), diffuse=(0,))
    ys = [random_problem(i, 2, 2, T, missing=0.2 * (T > 1))[1] for i, T in enumerate(LENGTHS)]
    us = [np.cos(i + np.arange(T + ahead)) for i, T in enumerate(LENGTHS)]
    answers = []
    for y, u in zip(ys, us, strict=True):
        own = arrays | {name: arrays[name][: len(u)] for name in ("F", "R")}
        own["b"] = arrays["b"] + u[:, None]
        y = np.pad(y, ((0, ahead), (0, 0)), constant_values=np.nan)
        answers.append(dense_smoother(over_time(own, len(u), ("F", "R", "b")), y, (0,)))
    return model, ys, us, answers


def test_smoother_and_likelihood():
    model, ys, us, answers = ragged()
    posts = dx.smooth(model, dx.Sequences(ys, us))
    assert_close([moments(post) for post in posts], answers)
    assert_close(
        (list(posts.log_likelihoods), posts.mean, posts.cov), tuple(zip(*answers, strict=True))
    )
    assert_close(posts.interval(0.5)[0][2], posts[2].interval(0.5)[0])
    total = dx.log_likelihood(model, dx.Sequences(ys), inputs=us)
    assert_close((total, posts.log_likelihood), 2 * (sum(answer[0] for answer in answers),))


@pytest.mark.parametrize("method", [None, StepsOnly()])
def test_each_series_is_forecast_from_its_own_end(method):
    model, ys, us, answers = ragged(ahead=2)
    states = dx.forecast(model, dx.Sequences(ys, us), steps=2, method=method).states
    want = [np.stack([answer[part][-2:] for answer in answers]) for part in (1, 2)]
    assert_close([states.mean, states.cov], want)


@pytest.mark.slow
def test_padding_cannot_overflow_an_explosive_model(x64):
    model, ys = scalar_model(F=3.0), [np.ones(2000), np.array([1.0, 2.0])]
    got = jax.jit(jax.value_and_grad(dx.log_likelihood))(model, dx.Sequences(ys))
    alone = [jax.value_and_grad(dx.log_likelihood)(model, y) for y in ys]
    assert_close(got, jax.tree.map(jnp.add, *alone))
    assert_close(dx.smooth(model, dx.Sequences(ys))[1], dx.smooth(model, ys[1]))


def test_draws_are_independent_between_series():
    count, y = 5000, [1, 2, 3]
    paths = dx.sample_posterior(
        scalar_model(), dx.Sequences([y, [0], y]), key=jax.random.key(0), num_samples=count
    )
    assert [path.shape for path in paths] == [(count, 3, 1), (count, 1, 1), (count, 3, 1)]
    assert paths[2][:, 2].mean() == pytest.approx(2.384615, abs=4 / np.sqrt(count))
    assert abs(np.corrcoef(paths[0][:, 0, 0], paths[2][:, 0, 0])[0, 1]) < 4 / np.sqrt(count)


def test_simulation_of_several_lengths():
    model = scalar_model(Q=0, R=0, P0=0, B=1.0)
    _, ys = dx.simulate(model, [2, 3], key=jax.random.key(0), inputs=[[0, 1], [0, 2, 3]])
    assert [y.ravel().tolist() for y in ys] == [[0, 1], [0, 2, 5]]


def test_a_wide_mix_of_lengths_makes_few_groups_and_little_padding():
    lengths = np.random.default_rng(0).lognormal(4, 2, 3000).astype(int) + 1
    many = dx.Sequences([np.zeros(length) for length in lengths])
    assert len(many.groups) <= 5
    assert sum(group.data.y.size for group in many.groups) < 3.5 * lengths.sum()
    assert [len(y) for y in many] == lengths.tolist()


def test_series_in_several_groups_keep_their_order():
    ys = [np.full(length, float(length)) for length in [3, 40_000, 5, 2, 4]]
    many, model = dx.Sequences(ys), scalar_model(R=0.0)
    assert len(many.groups) > 1
    assert_close(dx.forecast(model, many, steps=1).mean.ravel(), many.lengths.astype(float))


def test_similar_lengths_share_compiled_code(caplog):
    dx.filter(scalar_model(), dx.Sequences([np.ones(100), np.ones(7)]))
    with jax.log_compiles():
        dx.filter(scalar_model(), dx.Sequences([np.ones(55), np.ones(103)]))
    assert not caplog.records


def test_an_array_of_series_gives_arrays():
    posts = dx.filter(scalar_model(), dx.Sequences(jnp.ones((4, 3))))
    assert isinstance(posts.mean, jax.Array) and posts.std.shape == (4, 3, 1)


@pytest.mark.parametrize(
    ("series", "inputs", "message"),
    [
        ([], None, "series is empty"),
        ([[1, 2], []], None, r"Series 1: y has shape \(0,\)"),
        ([1, 2], None, r"Series 0: y has shape \(\)"),
        ([[1, 2], [[1, 2]]], None, "Series 1: Each step's y and inputs have shapes"),
        ([[1], [2]], [[1]], "one entry for each of the 2 series"),
        ([[1], [2, 3]], [[1], [2]], r"Series 1: inputs has shape \(1,\)"),
        ([[1], [2]], [[1, 2], [2, 3]], "inputs have 1 rows more than their series"),
        (np.ones((2, 2)), [[1, 1], [1, np.nan]], "Series 1: inputs at step 1"),
        ([[1], [2, np.inf]], None, "Series 1: y at step 1 is infinite"),
    ],
)
def test_errors_name_the_series(series, inputs, message):
    with pytest.raises(dx.InputError, match=message):
        dx.log_likelihood(scalar_model(), dx.Sequences(series, inputs))


@pytest.mark.parametrize("own_gap", [False, True])
def test_a_batch_that_runs_in_pieces_equals_its_series_alone(own_gap):
    model = dx.LinearGaussian(F=0.9, Q=0.5, H=1.0, R=2.0, P0=1.0)
    ys = np.random.default_rng(0).normal(size=(601, 130))
    ys[:, 7] = np.nan
    ys[-1, 20] = np.nan if own_gap else 0
    posts = dx.smooth(model, dx.Sequences(ys))
    for number in (0, 300, 600):
        alone = dx.smooth(model, ys[number])
        np.testing.assert_allclose(posts.mean[number], alone.mean, atol=1e-12)
        np.testing.assert_allclose(posts.cov[number], alone.cov, atol=1e-12)
    np.testing.assert_allclose(posts.log_likelihood, posts.log_likelihoods.sum())
    ys[500, 3] = np.inf
    with pytest.raises(dx.InputError, match="500"):
        dx.smooth(model, dx.Sequences(ys))
