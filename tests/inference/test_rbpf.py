import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import dynax as dx
from tests import switching_oracle as oracle

KEY, MANY = jax.random.key(0), dx.RBPF(2000)
ARRAYS = oracle.random_arrays(0)
Y = oracle.draw(ARRAYS, 6, 1)[2]
Y[2, 0] = Y[4] = np.nan


def model_of(**changes):
    return dx.SwitchingLinearGaussian(**ARRAYS | changes)


def assert_near(post, exact, tolerance):
    for name in ("probs", "mean", "cov"):
        assert_allclose(getattr(post, name), getattr(exact, name), atol=tolerance, err_msg=name)


@pytest.mark.filterwarnings("ignore::dynax.CollapseWarning")
def test_the_likelihood_is_unbiased_with_three_particles(x64):
    def estimate(key):
        return dx.log_likelihood(model_of(), jnp.asarray(Y), method=dx.RBPF(3), key=key)

    found = jax.lax.map(estimate, jax.random.split(KEY, 4000))
    ratios = np.exp(found - oracle.smoothed(ARRAYS, Y).log_likelihood)
    error = ratios.std() / len(ratios) ** 0.5
    assert 0 < error < 0.005
    assert abs(ratios.mean() - 1) < 4 * error


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"H": 0 * ARRAYS["H"]},
        {"Q": 0 * ARRAYS["Q"]},
        {"initial_probs": np.array([1.0, 0]), "transition_matrix": np.array([[0.7, 0.3], [0, 1]])},
    ],
    ids=["general", "no continuous state", "no state noise", "structural zeros"],
)
def test_the_filter_approaches_enumeration(changes):
    post = dx.filter(model_of(**changes), Y, method=MANY, key=KEY)
    exact = oracle.filtered(ARRAYS | changes, Y)
    # Systematic resampling misplaces about one particle for each of the 32 histories.
    assert_near(post, exact, 32 / 2000)
    assert post.log_likelihood == pytest.approx(exact.log_likelihood, abs=32 / 2000)
    assert (post.probs[exact.probs == 0] == 0).all()


def test_identical_regimes_give_the_kalman_filter():
    same = {name: ARRAYS[name][[0, 0]] for name in ("F", "Q", "b", "H", "R", "d", "m0", "P0")}
    post = dx.filter(model_of(**same), Y, method=MANY, key=KEY)
    log_likelihood, mean, cov = oracle.given_path(ARRAYS, [0] * len(Y), Y)
    assert post.log_likelihood == pytest.approx(log_likelihood, rel=1e-12)
    assert_allclose(post.mean[-1], mean[-1], rtol=1e-10)
    assert_allclose(post.cov[-1], cov[-1], rtol=1e-10)


def test_misuse_is_named():
    with pytest.raises(dx.InputError, match="needs key="):
        dx.filter(model_of(), Y, method=MANY)
    with pytest.raises(dx.InputError, match=r"needs a dx\.SwitchingLinearGaussian"):
        dx.filter(dx.LinearGaussian(F=1, Q=1, H=1, R=1, P0=1), Y[:, 0], method=MANY, key=KEY)
    with pytest.raises(dx.InputError, match="particles"):
        dx.RBPF(0)
    with pytest.raises(dx.InputError, match=r"dx.RBPF\(particles\) or dx.Variational"):
        dx.filter(model_of(), Y)


@pytest.mark.slow
def test_the_smoother_approaches_enumeration():
    post = dx.smooth(model_of(), Y, method=MANY, key=KEY)
    assert_near(post, oracle.smoothed(ARRAYS, Y), 2 / 2000**0.5)
    with pytest.raises(dx.InferenceError, match="H Q H' \\+ R"):
        exact = {"Q": 0 * ARRAYS["Q"], "R": ARRAYS["R"] * [[1, 0], [0, 0]]}
        gappy = np.where(np.arange(12).reshape(6, 2) == 3, Y, np.nan)
        dx.smooth(model_of(**exact), gappy, method=MANY, key=KEY)


@pytest.mark.slow
def test_whole_paths_have_their_posterior_probabilities():
    count, exact = 4000, oracle.smoothed(ARRAYS, Y)
    regimes, x = dx.sample_posterior(model_of(), Y, method=MANY, key=KEY, num_samples=count)
    for path in map(np.array, itertools.product(range(2), repeat=len(Y))):
        prior = (
            ARRAYS["initial_probs"][path[0]]
            * ARRAYS["transition_matrix"][path[:-1], path[1:]].prod()
        )
        chance = prior * np.exp(oracle.given_path(ARRAYS, path, Y)[0] - exact.log_likelihood)
        share = (regimes == path).all(axis=1).mean()
        assert abs(share - chance) < 4 * (chance / count) ** 0.5 + 2 / count
    errors = (np.diagonal(exact.cov, axis1=1, axis2=2) / count) ** 0.5
    assert (np.abs(x.mean(axis=0) - exact.mean) < 4 * errors).all()


@pytest.mark.slow
def test_a_fit_by_its_gradients_finds_the_maximum_of_kims_filter():
    def model(F):
        chain = {"initial_probs": [0.5, 0.5], "transition_matrix": 0.03 + 0.94 * np.eye(2)}
        return dx.SwitchingLinearGaussian(**chain, F=F, Q=1.0, H=1.0, R=0.1, P0=1.0)

    y, start = dx.simulate(model([0.9, -0.7]), 300, key=KEY)[1], model(dx.free([0.5, -0.3]))
    options = {"optimizer": optax.adam(5e-2), "max_iterations": 200, "key": KEY}
    ours = dx.fit(start, y, inference=dx.RBPF(50), **options)
    kims = dx.fit(start, y, inference=dx.GPB(2))
    assert ours.converged
    assert (np.abs(ours.params["F"] - kims.params["F"]) < kims.stderr["F"] / 2).all()
