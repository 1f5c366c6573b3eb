import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, interpolate, special, stats

import dynax as dx
from dynax.core.masking import masked_log_prob

pytestmark = pytest.mark.usefixtures("x64")

DRAWS = 4000
LINE = np.array([-30.0, -2.5, 0.0, 1e-9, 0.7, 3.0, 30.0, 200.0])
COUNTS = np.array([-1.0, 0.0, 0.5, 1.0, 2.0, 7.0, 30.0, 120.0])
ANGLES = np.array([-3.1, -2.0, -0.3, 0.0, 0.4, 1.0, 2.9, 3.1])
EIGHT, FORTY = np.arange(8) / 28, stats.binom.pmf(np.arange(40), 39, 0.5)
FAMILIES = {
    "normal": (dx.Normal(1, 2), stats.norm(1, 2), LINE),
    "gamma": (dx.Gamma(2.5, 2), stats.gamma(2.5, scale=0.5), LINE),
    "exponential": (dx.Gamma(1, 2), stats.expon(scale=0.5), LINE),
    "t": (dx.StudentT(5, 0, 2), stats.t(5, 0, 2), LINE),
    "t near normal": (dx.StudentT(300, 0, 2), stats.t(300, 0, 2), LINE),
    "bernoulli": (dx.Bernoulli(0.3), stats.bernoulli(0.3), COUNTS),
    "categorical": (dx.Categorical(EIGHT), stats.rv_discrete(values=(range(8), EIGHT)), COUNTS),
    "many outcomes": (dx.Categorical(FORTY), stats.binom(39, 0.5), COUNTS),
    "poisson": (dx.Poisson(3), stats.poisson(3), COUNTS),
    "nbinom": (dx.NegativeBinomial(mean=6, concentration=2), stats.nbinom(2, 0.25), COUNTS),
    "nbinom wide": (dx.NegativeBinomial(mean=6, concentration=54), stats.nbinom(54, 0.9), COUNTS),
}


@jax.jit
def described(distribution, x):
    return distribution.log_prob(x), distribution.cdf(x), distribution.sf(x)


@jax.jit
def draws(distribution):
    return jax.vmap(distribution.sample)(jax.random.split(jax.random.key(0), DRAWS))


def assert_draws_follow(drawn, cdf, points):
    """By the Dvoretzky-Kiefer-Wolfowitz bound, a right sampler fails once in 10,000 keys."""
    found = np.mean(np.asarray(drawn)[:, None] <= points, axis=0)
    assert np.abs(found - cdf).max() < np.sqrt(np.log(2e4) / (2 * DRAWS))


@pytest.mark.parametrize("name", FAMILIES)
def test_families_agree_with_scipy(name):
    ours, theirs, x = FAMILIES[name]
    log_prob = getattr(theirs, "logpdf", None) or theirs.logpmf
    expected = log_prob(x), theirs.cdf(x), theirs.sf(x)
    np.testing.assert_allclose(described(ours, x), expected, rtol=1e-9)
    np.testing.assert_allclose(jax.jit(lambda d: (d.mean, d.variance))(ours), theirs.stats())


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_draws_follow_their_distribution(name):
    ours, theirs, _ = FAMILIES[name]
    points = theirs.ppf(np.linspace(0.02, 0.98, 25))
    assert_draws_follow(draws(ours), theirs.cdf(points), points)


@pytest.mark.parametrize(("loc", "concentration"), [(0.4, 0.0), (0.4, 2.0), (3.0, 30.0), (0, 1e4)])
def test_von_mises(loc, concentration):
    ours, theirs = dx.VonMises(loc, concentration), stats.vonmises(concentration or 1e-300, loc)
    x = ANGLES if concentration < 100 else ANGLES / 30
    log_prob, cdf, sf = described(ours, x + 4 * np.pi)
    np.testing.assert_allclose(log_prob, theirs.logpdf(x), rtol=1e-9)
    reach = np.pi if concentration < 100 else 0.3
    for found, ends in ((cdf, [(-reach, at) for at in x]), (sf, [(at, reach) for at in x])):
        masses = [integrate.quad(theirs.pdf, *pair, epsabs=0, epsrel=1e-10)[0] for pair in ends]
        np.testing.assert_allclose(found, masses, rtol=1e-8)
    assert_draws_follow(draws(ours), cdf, x)


@pytest.mark.slow
def test_von_mises_draws_have_the_gradient_of_their_mean():
    slopes = jax.jit(jax.jacfwd(lambda k: jnp.cos(draws(dx.VonMises(0.0, k)))))(2.0)
    expected = -jax.grad(lambda k: dx.VonMises(0.0, k).variance)(2.0)
    assert abs(slopes.mean() - expected) < 4 * slopes.std() / DRAWS**0.5


def test_families_reach_their_limits():
    t, counts = dx.StudentT(1e15, 0, 2), dx.NegativeBinomial(mean=3, concentration=1e15)
    np.testing.assert_allclose(described(t, LINE)[0], stats.norm(0, 2).logpdf(LINE))
    np.testing.assert_allclose(described(counts, COUNTS)[0], stats.poisson(3).logpmf(COUNTS))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tails_keep_their_digits_on_the_way_to_those_limits(dtype):
    sizes, rtol = 10.0 ** np.c_[0:16:0.5], 3e-4 if dtype == np.float32 else 1e-9
    t, counts = np.array([-6, -2, -0.3, 0, 0.7, 5]), np.array([0, 1, 2, 4, 7, 15])
    found = described(dx.StudentT(dtype(sizes)), dtype(t))[1:]
    np.testing.assert_allclose(found, [stats.t.cdf(t, sizes), stats.t.sf(t, sizes)], rtol=rtol)
    ratios = (sizes + np.arange(200)) / (sizes + 3) * 3 / np.arange(1, 201)
    probs = np.cumprod(np.hstack([np.exp(-sizes * np.log1p(3 / sizes)), ratios]), axis=1)
    exact = probs.cumsum(1)[:, counts], probs[:, ::-1].cumsum(1)[:, -2 - counts]
    ours = dx.NegativeBinomial(mean=3, concentration=dtype(sizes))
    np.testing.assert_allclose(described(ours, dtype(counts))[1:], exact, rtol=rtol)


def test_a_narrow_direction_has_its_variance_in_float32():
    sizes = 10.0 ** np.arange(-1, 8, 0.25)
    exact = 1 - special.i1e(sizes) / special.i0e(sizes)
    for dtype, rtol in ((np.float32, 1e-5), (np.float64, 1e-7)):
        found = jax.jit(lambda d: d.variance)(dx.VonMises(0, dtype(sizes)))
        np.testing.assert_allclose(found, exact, rtol=rtol)


@pytest.mark.parametrize(
    "edge",
    [
        dx.Gamma(0.5, 2),
        dx.Bernoulli([0, 1] * 4),
        dx.Poisson(0),
        dx.NegativeBinomial(mean=0, concentration=2),
        dx.Mixture([1, 0], dx.Poisson([0, 2])),
    ],
    ids=lambda edge: type(edge).__name__,
)
def test_impossible_values_leave_gradients_finite(edge):
    logs, slopes = jax.jit(lambda d: (d.log_prob(COUNTS), jax.jacrev(type(d).log_prob)(d, COUNTS)))(
        edge
    )
    assert logs[0] == -np.inf and not np.isnan(logs).any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (dx.Normal(0, [1, -1]), r"e.scale \(state 1\) must be finite and above 0, but is -1"),
        (dx.Gamma([1, 0]), r"e.concentration \(state 1\)"),
        (dx.Bernoulli(dx.free([0.5, 1.5])), r"e.probs \(state 1\) must be between 0 and 1"),
        (dx.Poisson(dx.per_step([[1, 1], [1, 1], [-1, 1]])), r"e.rate \(step 2, state 0\)"),
        (dx.MultivariateNormal(np.zeros((1, 2)), np.ones((1, 2, 2))), r"state 0\) is singular"),
        (dx.Mixture([[0.5, 0.5], [0.5, 0.6]], dx.Poisson(1)), r"e.weights \(state 1\)"),
        (dx.Mixture([[1.0]], dx.StudentT([[-1]])), r"e.components.df \(state 0, component 0\)"),
        (dx.Independent(dx.Poisson(1), dx.VonMises(0, -1)), r"e.parts\[1\].concentration must"),
        (dx.SplineDensity([[0.2, 0.3, 0.5]], 1, 1), "e.lower must be below upper"),
    ],
)
def test_the_check_names_the_parameter_and_the_state(bad, message):
    with pytest.raises(dx.InputError, match=message):
        bad.check_values("e", ("state",))


def test_invalid_parameters_give_nan_under_a_trace():
    for bad in (dx.Gamma(-2.5, 2), dx.StudentT(5, 0, -2), dx.Bernoulli(1.2), dx.VonMises(0, -1)):
        assert np.isnan(described(bad, LINE)).all()
    assert np.isnan(draws(dx.VonMises(0, np.inf))).all()


def test_bad_arguments_are_named():
    with pytest.raises(dx.InputError, match="Wrap a whole list"):
        dx.Poisson([dx.positive(1.0), 2.0])
    with pytest.raises(dx.InputError, match=r"loc \(2,\), scale \(3,\)"):
        dx.Normal([0, 1], [1, 1, 1]).log_prob(0.0)
    with pytest.raises(dx.InputError, match=r"components.rate has shape \(3,\)"):
        dx.Mixture([0.5, 0.5], dx.Poisson([1, 2, 3])).log_prob(0.0)
    with pytest.raises(dx.InputError, match="one distribution or more"):
        dx.Independent(dx.Poisson(1), 1)


def test_a_mixture_of_scalars():
    mixture = dx.Mixture(dx.simplex([0.3, 0.7]), dx.Normal(dx.free([-1, 2]), 2))
    a, b = stats.norm(-1, 2), stats.norm(2, 2)
    log_prob = np.logaddexp(np.log(0.3) + a.logpdf(LINE), np.log(0.7) + b.logpdf(LINE))
    tails = [0.3 * f(a, LINE) + 0.7 * f(b, LINE) for f in (type(a).cdf, type(a).sf)]
    np.testing.assert_allclose(described(mixture, LINE), [log_prob, *tails], rtol=1e-9)
    np.testing.assert_allclose(jax.jit(lambda d: (d.mean, d.variance))(mixture), [1.1, 5.89])
    assert_draws_follow(draws(mixture), tails[0], LINE)


def test_a_mixture_of_directions_has_circular_moments():
    mixture = dx.Mixture([0.3, 0.7], dx.VonMises([3.0, -2.5], [2.0, 5.0]))
    angles = np.linspace(-np.pi, np.pi, 64, endpoint=False)
    density = stats.vonmises.pdf(angles[:, None], [2, 5], [3, -2.5]) @ [0.3, 0.7]
    resultant = 2 * np.pi * np.mean(density * np.exp(1j * angles))
    found = jax.jit(lambda d: (d.mean, d.variance))(mixture)
    np.testing.assert_allclose(found, [np.angle(resultant), 1 - abs(resultant)])


def test_mixtures_and_products_are_marginalised():
    loc, cov = np.array([[0.0, 1], [2, -1]]), np.array([[[2, 0.5], [0.5, 1]], [[1, 0], [0, 3]]])
    both = dx.Independent(dx.Gamma(2, 1), dx.Mixture([0.3, 0.7], dx.MultivariateNormal(loc, cov)))
    density = jax.jit(jax.value_and_grad(masked_log_prob))
    for y in np.array([[1, 0.5, 2], [np.nan, np.nan, 2], [1, np.nan, np.nan], [np.nan] * 3]):
        seen, expected = ~np.isnan(y[1:]), np.nan_to_num(stats.gamma(2).logpdf(y[0]))
        if seen.any():
            each = map(
                stats.multivariate_normal, loc[:, seen], cov[:, seen][:, :, seen], strict=False
            )
            expected += np.log(np.dot([0.3, 0.7], [one.pdf(y[1:][seen]) for one in each]))
        value, slopes = density(both, y)
        np.testing.assert_allclose(value, expected, rtol=1e-12)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
    spread = 0.3 * cov[0] + 0.7 * cov[1] + 0.21 * np.outer(*[loc[0] - loc[1]] * 2)
    np.testing.assert_allclose(jax.jit(lambda d: d.covariance_matrix)(both)[1:, 1:], spread)


def test_a_spline_density_is_its_pieces():
    weights, x = np.array([0.1, 0.4, 0.0, 0.3, 0.2]), np.linspace(-9, 14, 8)
    spline = dx.SplineDensity(weights, -2, 6)
    knots = [centre + 2.0 * np.arange(-2, 3) for centre in (0, 2, 4)]
    bumps = [interpolate.BSpline.basis_element(own, extrapolate=False) for own in knots]
    first, last = (stats.logistic(centre, 2 / np.pi) for centre in (-2, 6))

    def pieces(x):
        return np.array([first.pdf(x), *(np.nan_to_num(b(x)) / 2 for b in bumps), last.pdf(x)])

    def integral(f, end=80):
        breaks = [knot for knot in range(-4, 10, 2) if knot < end]
        return integrate.quad(lambda x: f(x) * weights @ pieces(x), -80, end, points=breaks)[0]

    log_prob, cdf, sf = described(spline, x)
    np.testing.assert_allclose(np.exp(log_prob), weights @ pieces(x))
    np.testing.assert_allclose(cdf, [integral(lambda _: 1, end) for end in x], atol=1e-9)
    np.testing.assert_allclose(cdf + sf, 1)
    mean, variance, basis = jax.jit(lambda d: (d.mean, d.variance, d.log_basis(x)))(spline)
    np.testing.assert_allclose(np.exp(basis), pieces(x).T, atol=1e-15)
    np.testing.assert_allclose(mean, integral(lambda x: x))
    np.testing.assert_allclose(variance, integral(lambda x: (x - float(mean)) ** 2))
    assert_draws_follow(draws(spline), cdf, x)
    far = described(spline, x + 1e4)[0]
    np.testing.assert_allclose(far, np.log(0.2) + last.logpdf(x + 1e4))


@pytest.mark.parametrize("mean", [1e4, 1e6])
def test_large_values_keep_their_digits_in_float32(mean):
    values, shape = np.round(mean + mean**0.5 * np.array([-3, 0, 0.5, 30])), np.float32(1000)
    ours = (
        dx.Poisson(np.float32(mean)),
        dx.Gamma(np.float32(mean), np.float32(1)),
        dx.NegativeBinomial(mean=np.float32(mean), concentration=shape),
    )
    theirs = stats.poisson(mean).logpmf, stats.gamma(mean).logpdf
    theirs += (stats.nbinom(1000, 1000 / (1000 + mean)).logpmf,)
    found = jax.jit(lambda ours, x: [own.log_prob(x) for own in ours])(ours, np.float32(values))
    assert all(logs.dtype == np.float32 for logs in found)
    np.testing.assert_allclose(found, [exact(values) for exact in theirs], rtol=3e-5)
