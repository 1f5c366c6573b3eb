import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dynax as dx

KEY = jax.random.key(0)
OPTIONS = {"inference": dx.Amortised(), "optimizer": optax.adam(1e-2), "key": KEY}
FILTER = dx.ParticleFilter(1000, key=KEY, quantiles=())
RNG = np.random.default_rng(0)
Y, U = RNG.normal([5, -300], [1, 100], (12, 2)), RNG.normal(size=(15, 1))
MODEL = dx.nn.DeepMarkov(2, 2, input_size=1, hidden_size=4, key=KEY)


def test_a_new_model_is_the_linear_one_in_the_units_of_the_data():
    model, centre, scale = MODEL.in_units_of(Y, U[:12]), Y.mean(axis=0), Y.std(axis=0)
    H = scale[:, None] * dx.unwrap(model).sensors.output.weight[:2, :2].T
    twin = dx.LinearGaussian(F=0.8 * np.eye(2), Q=0.36, H=H, d=centre, R=(0.3 * scale) ** 2, P0=1)
    ahead, exact = dx.forecast(model, Y, 3, inputs=U, method=dx.EKF()), dx.forecast(twin, Y, 3)
    np.testing.assert_allclose(ahead.mean, exact.mean, rtol=1e-9)
    np.testing.assert_allclose(ahead.cov, exact.cov, rtol=1e-9)


def test_a_saved_model_opens_on_its_own(tmp_path):
    dx.save(model := MODEL.in_units_of(Y, U[:12]), tmp_path / "model")
    assert eqx.tree_equal(dx.load(tmp_path / "model"), model)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: dx.fit(MODEL, Y, **OPTIONS), "inputs has 0 entries per step, but input_size is 1"),
        (lambda: dx.fit(MODEL, Y[:, 0], inputs=U[:12], **OPTIONS), "observation_size is 2"),
        (lambda: dx.fit(MODEL, Y, inputs=U[:12]), r"inference=dx\.Amortised"),
        (lambda: dx.simulate(MODEL, 3, key=KEY), "input_size is 1"),
        (lambda: dx.nn.DeepMarkov(0, 1, key=KEY), "state_size"),
        (lambda: dx.nn.DeepMarkov(1, 1, key=0), "key must be"),
    ],
)
def test_mistakes_are_named(call, reason):
    with pytest.raises(dx.InputError, match=reason):
        call()


def van_der_pol(x, u):
    for _ in range(6):
        x = x + 0.1 * jnp.array([x[1], 2 * (1 - x[0] ** 2) * x[1] - x[0] + u[0]])
    return x


@pytest.fixture(scope="module")
def oscillations():
    """Many series of a forced oscillator, and their inputs."""
    truth = dx.NonlinearGaussian(
        f=van_der_pol, Q=0.01, h=lambda x, u: x[:1], R=0.04, m0=[0.0, 0.0], P0=0.25
    )
    inputs = 0.3 * np.random.default_rng(1).normal(size=(4000, 24, 1))
    return dx.simulate(truth, [24] * 4000, inputs=list(inputs), key=KEY)[1], inputs


def fitted(oscillations, steps, change=lambda x: x):
    """A fit to 128 series of unequal lengths, with gaps."""
    rng, (ys, inputs) = np.random.default_rng(2), (x[:128] for x in oscillations)
    ys, lengths = np.where(rng.random(ys.shape) < 0.05, np.nan, ys), rng.integers(16, 25, 128)
    cut = ([change(x[:n]) for x, n in zip(xs, lengths, strict=True)] for xs in (ys, inputs))
    model = dx.nn.DeepMarkov(2, 1, input_size=1, key=KEY)
    return dx.fit(model, dx.Sequences(*cut), **OPTIONS, batch_size=16, max_iterations=steps)


@pytest.mark.slow
def test_it_beats_every_linear_model_on_held_out_nonlinear_data(oscillations):
    fit, (ys, inputs) = fitted(oscillations, 600), oscillations
    held_out = dx.Sequences(ys[128:160], inputs[128:160])
    deep = dx.log_likelihood(fit.model, held_out, method=FILTER) / ys[128:160].size

    # A linear model of any size makes y a Gaussian whose mean is linear in the inputs. This is
    # the best such Gaussian, from 30 times the data, the held-out series among them.
    y, design = ys[..., 0], np.column_stack([np.ones(len(ys)), inputs[..., 0]])
    residuals = y - design @ np.linalg.lstsq(design, y)[0]
    cov = residuals.T @ residuals / len(y)
    misfit = np.sum(residuals[128:160].T * np.linalg.solve(cov, residuals[128:160].T), axis=0)
    linear = -(misfit.mean() + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2 / 24
    assert deep > linear + 0.15

    x, again = dx.simulate(fit.model, 24, inputs=inputs[0], key=KEY)
    assert x.shape == (24, 2) and again.dtype == np.float64
    assert again[8:].std() == pytest.approx(ys[:, 8:].std(), rel=0.3)


@pytest.mark.slow
def test_units_change_nothing_but_the_units(oscillations):
    plain, tiny = fitted(oscillations, 10), fitted(oscillations, 10, lambda x: 1e-9 * (x + 1e3))
    shift = tiny.observations * np.log(1e9)
    assert tiny.lower_bound - shift == pytest.approx(plain.lower_bound, rel=1e-6)
    np.testing.assert_allclose(tiny.params["P0"], plain.params["P0"], rtol=1e-6)
