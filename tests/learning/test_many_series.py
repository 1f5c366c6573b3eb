"""Fits to `Sequences`, against regressions whose maxima have closed forms."""

import jax
import numpy as np
import optax
import pytest

import dynax as dx
from dynax.core import packing
from dynax.learning.minibatches import Minibatches

LENGTHS = [3, 30, 2, 4, 3, 29, 4, 2, 3, 4, 3, 2, 3]
VARIANCES = np.linspace(1, 2, max(LENGTHS))
US = [np.random.default_rng(i).normal(size=T) for i, T in enumerate(LENGTHS)]
YS = [2 * u + np.random.default_rng(100 + i).normal(size=len(u)) for i, u in enumerate(US)]
YS[1][5] = np.nan

# Each series' information on the slope, and its weighted sum of products.
INFORMATION, PRODUCTS = np.transpose(
    [
        np.nansum([u * u + 0 * y, u * y] / VARIANCES[: len(y)], axis=1)
        for u, y in zip(US, YS, strict=True)
    ]
)
KEY = jax.random.key(0)
SGD = optax.sgd(optax.cosine_decay_schedule(0.002, 600))
FROZEN = optax.sgd(0.0)


def regression(prior=None):
    slope = dx.free(0.0, prior=prior)
    return dx.LinearGaussian(F=0.0, Q=0.0, P0=0.0, H=0.0, R=dx.per_step(VARIANCES), D=slope)


def log_likelihood(slope):
    residuals = np.concatenate([y - slope * u for u, y in zip(US, YS, strict=True)])
    variances = np.concatenate([VARIANCES[:T] for T in LENGTHS])
    return -np.nansum(residuals**2 / variances + np.log(2 * np.pi * variances)) / 2


@pytest.fixture(autouse=True)
def little_padding(monkeypatch):
    """Even these few series then make two groups, one with a row of padding."""
    monkeypatch.setattr(packing, "_FREE_PADDING", 0)


@pytest.fixture
def many(little_padding):
    return dx.Sequences(YS, US)


def test_one_model_for_all_series(many):
    fit = dx.fit(regression(), many)
    assert fit.converged and fit.observations == sum(LENGTHS) - 1
    assert fit.params["D"] == pytest.approx(PRODUCTS.sum() / INFORMATION.sum())
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params["D"]))


def test_each_series_keeps_its_place(many):
    fits = dx.fit_each(regression(), YS, inputs=US)
    np.testing.assert_allclose(fits.params["D"], PRODUCTS / INFORMATION, atol=1e-6)
    assert fits.observations.tolist() == [np.count_nonzero(~np.isnan(y)) for y in YS]
    np.testing.assert_array_equal(fits.history[:, -1], fits.log_likelihood)
    np.testing.assert_array_equal(dx.fit_each(regression(), many).history, fits.history)


def test_a_bad_input_fails_its_own_series_alone():
    us = [u.copy() for u in US]
    us[1][5], us[3][0] = np.nan, np.inf  # The first is where y is missing too.
    fits = dx.fit_each(regression(), YS, inputs=us)
    assert np.flatnonzero(~fits.converged).tolist() == [1, 3]
    assert set(fits.status[[1, 3]]) == {"non-finite"}
    with pytest.raises(dx.InputError, match="Series 1: inputs at step 5"):
        dx.fit(regression(), dx.Sequences(YS, us))


def test_minibatches_reach_the_mode_with_the_prior_counted_once(many):
    model, options = regression(dx.Normal(0.0, 0.2)), {"batch_size": 4, "key": KEY}
    fit = dx.fit(model, many, optimizer=SGD, max_iterations=600, **options)
    assert fit.params["D"] == pytest.approx(PRODUCTS.sum() / (INFORMATION.sum() + 25), rel=1e-2)
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params["D"]))
    assert fit.status == "limit reached"
    assert dx.fit(model, many, optimizer=SGD, tolerance=0.01, **options).converged


def test_the_estimates_of_an_epoch_average_to_the_whole(many):
    fit = dx.fit(regression(), many, optimizer=FROZEN, batch_size=4, key=KEY, max_iterations=8)
    assert fit.status == "limit reached"
    assert np.ptp(fit.history) > 1
    np.testing.assert_allclose(fit.history[1:].reshape(2, 4).mean(axis=1), log_likelihood(0.0))


def test_minibatches_are_small_and_of_one_shape_for_each_group(many):
    pieces = list(Minibatches(many.groups, 3, lambda x: x).pieces(np.random.default_rng(0)))
    assert {piece.data.y.shape for piece in pieces} == {(3, 32, 1), (3, 4, 1)}
    seen = np.concatenate([piece.series for piece in pieces])
    assert sorted(seen[seen >= 0]) == list(range(len(YS)))


@pytest.mark.parametrize(("rate", "status"), [(-1e-3, "decreased"), (1e100, "non-finite")])
def test_a_failed_minibatch_search_keeps_its_start(many, rate, status):
    options = {"batch_size": 4, "key": KEY, "max_iterations": 5}
    fit = dx.fit(regression(), many, optimizer=optax.sgd(rate), **options)
    assert fit.status == status and fit.params["D"] == 0


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "optimizer": FROZEN, "key": KEY}])
def test_a_series_without_a_likelihood_is_named(options):
    ys = [*YS[:-1], np.array([0, np.inf, 0])]
    with pytest.raises(dx.InputError, match="Series 12: y at step 1"):
        dx.fit(regression(), dx.Sequences(ys, US), **options)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (YS[1], {"batch_size": 2}, "must be dx.Sequences"),
        (dx.Sequences(YS), {"batch_size": 2}, "optimizer="),
        (dx.Sequences(YS), {"batch_size": 2, "optimizer": SGD}, "key="),
        (dx.Sequences(YS), {"batch_size": 0, "optimizer": SGD, "key": KEY}, "at least 1"),
        (dx.Sequences(YS), {"mesh": "all"}, "jax.sharding.Mesh"),
    ],
)
def test_bad_options_are_refused(y, options, message):
    with pytest.raises(dx.InputError, match=message):
        dx.fit(regression(), y, **options)
