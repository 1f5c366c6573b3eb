import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpyro import distributions as nd

import dynax as dx
from dynax.core.precision import Precision
from dynax.learning.amortised.suitability import check_suitable

KEY, Y = jax.random.key(0), np.array([1.0, 2.0, 3.0])
LEVEL = dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(1.0), R=1.0, P0=1.0)
OPTIONS = {"inference": dx.Amortised(), "optimizer": optax.adam(1e-2), "key": KEY}


class Chain(dx.StateSpaceModel):
    step: object = eqx.field(static=True)

    def initial(self):
        return dx.Normal(0.0, 1.0)

    def transition(self, x, u):
        return self.step(x)

    def emission(self, x, u):
        return dx.Normal(x, 1.0)


class HeavyTailed(nd.InverseGamma):
    """A family that is not known by name, draws by rejection and has no variance."""


class Simulator:
    def __init__(self, x):
        self.x = x

    def sample(self, key):
        return self.x + jax.random.uniform(key)


class Jitter(Simulator):
    def log_prob(self, value):
        return jax.scipy.stats.uniform.logpdf(value, self.x)


class Rounded(Jitter):
    def sample(self, key):
        return jnp.round(super().sample(key))


class Unguarded(Simulator):
    def log_prob(self, value):
        return jnp.zeros_like(value)


class Growth(Simulator):
    def sample(self, key):
        return self.x + jnp.abs(jax.random.normal(key))

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value, self.x) + np.log(2)


class Skewed(Simulator):
    def sample(self, key):
        return self.x + jnp.exp(jax.random.normal(key))

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(log := jnp.log(value - self.x)) - log


def same(x, u):
    return x


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Chain(Rounded), "discrete or constant"),
        (Chain(lambda x: dx.Categorical(jnp.array([0.5, 0.5]))), "draws discrete states"),
        (Chain(Simulator), "needs a log_prob"),
        (Chain(Jitter), "has bounds"),
        (Chain(lambda x: dx.Normal(jnp.where(x > 0, 1.0, -1.0), 1.0)), "transition compares"),
        (Chain(lambda x: dx.VonMises(x, 1.0)), "angles"),
        (Chain(lambda x: nd.VonMises(x, 1.0)), "angles"),
        (Chain(lambda x: dx.MultivariateNormal(x[None], 1.0, angles=(0,))), "angles"),
        (Chain(Growth), "never draws"),
        pytest.param(Chain(Unguarded), "never draws", marks=pytest.mark.slow),
        pytest.param(Chain(Skewed), "has bounds", marks=pytest.mark.slow),
        pytest.param(
            Chain(lambda x: HeavyTailed(1 + jax.nn.sigmoid(x), 1.0)),
            "finite mean and variance",
            marks=pytest.mark.slow,
        ),
        (dx.NonlinearGaussian(f=same, h=same, Q=1, R=1, m0=0, P0=1, state_angles=[0]), "angles"),
        (dx.LinearGaussian(F=1.0, H=1.0, Q=1.0, R=1.0, P0=dx.diffuse()), "P0 is diffuse"),
    ],
)
def test_a_model_that_cannot_be_learned_is_told_why(model, reason):
    with pytest.raises(dx.InputError, match=reason):
        dx.fit(model, Y, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda x: dx.StudentT(1.0, 1e12 + x, 1e9),
        lambda x: dx.Mixture([0.9, 0.1], dx.Normal(x + jnp.array([0, 8]), [0.1, 3.0])),
        lambda x: nd.Exponential(jnp.exp(x), validate_args=False),
        lambda x: nd.InverseGamma(1.5, jnp.exp(x), validate_args=False),
    ],
    ids=["too large for fractions", "two modes", "guarded by its support", "no variance"],
)
def test_a_sound_distribution_is_not_refused(step):
    assert check_suitable(Chain(step), None, Precision.of(Y.astype(np.float32))) is None


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: dx.fit(LEVEL, Y, **OPTIONS | {"optimizer": None}), "bound from Amortised"),
        (lambda: dx.fit(LEVEL, Y, **OPTIONS | {"key": None}), "needs key="),
        (lambda: dx.fit(LEVEL, Y, inference=dx.Amortised(), method=dx.EM()), "by gradients"),
        (lambda: dx.fit_each(LEVEL, [Y, Y], **OPTIONS), "one network for all"),
        (lambda: dx.smooth(LEVEL, Y, method=dx.Amortised(), key=KEY), "not been trained"),
        (lambda: dx.filter(LEVEL, Y, method=dx.Amortised()), "reads the data backwards"),
        (lambda: dx.forecast(LEVEL, Y, 2, method=dx.Amortised()), "reads the data backwards"),
        (lambda: dx.log_likelihood(LEVEL, Y, method=dx.Amortised()), "only a lower bound"),
        (lambda: dx.Amortised(0), "hidden_size"),
        (lambda: dx.Amortised(training_paths=1.5), "training_paths"),
    ],
)
def test_a_call_that_cannot_work_is_told_what_would(call, reason):
    with pytest.raises(dx.InputError, match=reason):
        call()
