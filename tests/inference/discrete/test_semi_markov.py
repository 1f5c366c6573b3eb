import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import dynax as dx
from tests.enumeration import over_paths

FIRST = np.array([0.5, 0.3, 0.2])
MATRIX = np.array([[0, 0.7, 0.3], [0.4, 0, 0.6], [0.9, 0.1, 0]])
MEANS = np.array([-1.0, 0.5, 2.0])
RATES = np.array([1.5, 0.6, 3.0])
Y = np.array([-0.8, -1.3, 0.9, np.nan, 2.2, 1.4])
TABLE = np.array([[0.2, 0.5, 0.3], [0.6, 0.0, 0.4], [0.5, 0.5, 0.0]])
KEY = jax.random.key(0)


class Zeta(eqx.Module):
    """A user's own distribution, with a tail heavier than any geometric one."""

    power: np.ndarray

    def log_prob(self, value):
        return -self.power * jnp.log1p(value) - jnp.log(jax.scipy.special.zeta(self.power, 1.0))


def model(dwell, initial_probs=FIRST, **options):
    return dx.HSMM(
        initial_probs=initial_probs,
        transition_matrix=MATRIX,
        emissions=dx.Normal(MEANS, 0.8),
        dwell=dwell,
        **options,
    )


def poisson(rates=RATES):
    return [stats.poisson(rate, loc=1) for rate in rates]


def tables(rows):
    return [stats.rv_discrete(values=(1 + np.arange(len(row)), row)) for row in rows]


def enumerated(lengths, y=Y, stationary=False):
    """Every path, weighed visit by visit with SciPy's distributions of their `lengths`."""
    span = np.arange(400)
    with np.errstate(all="ignore"):
        ends = np.array([each.logpmf(span) for each in lengths])
        lasts = np.array([each.logsf(span - 1) for each in lengths])
    first_ends, first_lasts = (np.log(FIRST)[:, None] + x for x in (ends, lasts))
    if stationary:
        # What is left of the first visit has the length's survival function as its density.
        entries = np.linalg.matrix_power(MATRIX, 500)[0]
        first_ends = np.log(entries / (entries @ [x.mean() for x in lengths]))[:, None] + lasts
        first_lasts = np.logaddexp.accumulate(first_ends[:, ::-1], axis=1)[:, ::-1]
    emitted = np.nan_to_num(stats.norm.logpdf(y[:, None], MEANS, 0.8))

    def log_joint(path):
        visits = [(regime, len(list(run))) for regime, run in itertools.groupby(path)]
        total = emitted[np.arange(len(y)), path].sum()
        if len(visits) == 1:
            return total + first_lasts[visits[0]]
        total += sum(np.log(MATRIX[a, b]) for (a, _), (b, _) in itertools.pairwise(visits))
        return (
            total + first_ends[visits[0]] + sum(ends[x] for x in visits[1:-1]) + lasts[visits[-1]]
        )

    return over_paths(3, len(y), log_joint)


def by_segments(lengths, logs):
    """The likelihood of two alternating regimes, summed over the start of each visit."""
    steps, sums = len(logs), np.vstack([[0, 0], np.cumsum(logs, axis=0)])
    ends = np.array([each.logpmf(np.arange(steps + 1)) for each in lengths]).T
    lasts = np.array([each.logsf(np.arange(steps + 1) - 1) for each in lengths]).T
    begins = np.log([[0.5, 0.5]])
    for t in range(1, steps):
        ended = logsumexp(begins + sums[t] - sums[:t] + ends[t:0:-1], axis=0)
        begins = np.vstack([begins, ended[::-1]])
    return logsumexp(begins + sums[-1] - sums[:-1] + lasts[:0:-1])


def alternating(dwell, gap=4.0, **options):
    return dx.HSMM(
        initial_probs=[0.5, 0.5],
        transition_matrix=[[0, 1], [1, 0]],
        emissions=dx.Normal([0.0, gap], 1.0),
        dwell=dwell,
        **options,
    )


def test_every_verb_agrees_with_enumeration():
    own, expected = model(dx.Poisson(RATES)), enumerated(poisson())
    post = dx.smooth(own, Y)
    np.testing.assert_allclose(post.log_likelihood, expected.log_likelihood, rtol=1e-12)
    np.testing.assert_allclose(post.probs, expected.probs, atol=1e-12)
    np.testing.assert_allclose(dx.pair_posteriors(own, Y), expected.pairs, atol=1e-12)
    np.testing.assert_array_equal(dx.viterbi(own, Y), expected.best)


@pytest.mark.slow
def test_gradient_agrees_with_enumeration(x64):
    found = jax.grad(lambda r: dx.log_likelihood(model(dx.Poisson(r), max_dwell=7), Y))(RATES)
    sides = [
        [enumerated(poisson(RATES + side * step)).log_likelihood for side in (1e-6, -1e-6)]
        for step in np.eye(3)
    ]
    np.testing.assert_allclose(found, -np.diff(sides)[:, 0] / 2e-6, atol=1e-7)


@given(st.lists(st.floats(1e-3, 900), min_size=3, max_size=3))
def test_any_rates_agree_with_enumeration(rates):
    found = dx.smooth(model(dx.Poisson(rates)), Y).log_likelihood
    np.testing.assert_allclose(found, enumerated(poisson(rates)).log_likelihood, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dwell", "lengths"),
    [
        (dx.Categorical(TABLE), tables(TABLE)),
        (
            dx.NegativeBinomial(mean=RATES, concentration=0.5),
            [stats.nbinom(0.5, 0.5 / (0.5 + rate), loc=1) for rate in RATES],
        ),
        (Zeta(1 + RATES), [stats.zipf(1 + rate) for rate in RATES]),
    ],
)
def test_other_dwell_times_agree_with_enumeration(dwell, lengths):
    post, expected = dx.smooth(model(dwell), Y), enumerated(lengths)
    np.testing.assert_allclose(post.log_likelihood, expected.log_likelihood, rtol=1e-10)
    np.testing.assert_allclose(post.probs, expected.probs, atol=1e-10)


@pytest.mark.slow
def test_stationary_start_is_censored_too():
    found = dx.log_likelihood(model(dx.Poisson(RATES), dx.stationary()), Y)
    np.testing.assert_allclose(found, enumerated(poisson(), stationary=True).log_likelihood)


@pytest.mark.slow
@pytest.mark.parametrize("table", [False, True])
def test_the_best_path_from_a_stationary_start_sums_over_the_first_age(table):
    dwell, lengths = (dx.Categorical(TABLE), tables(TABLE))
    if not table:
        dwell, lengths = dx.Poisson(4 * RATES), poisson(4 * RATES)
    for y in np.random.default_rng(0).normal(0.5, 1.2, (10, 4)):
        best = enumerated(lengths, y, stationary=True).best
        np.testing.assert_array_equal(dx.viterbi(model(dwell, dx.stationary()), y), best)


@pytest.mark.slow
def test_a_resumed_best_path_sums_over_the_earlier_steps():
    own = model(dx.Categorical(TABLE))
    for y in np.random.default_rng(1).normal(0.5, 0.7, (8, 5)):
        (online := dx.Online(own)).step(y[0])
        online.step(y[1])
        weights = enumerated(tables(TABLE), y).weights.reshape(9, 3, 3, 3).sum(axis=0)
        found = dx.viterbi(own, y[2:], method=dx.resume(online.state))
        np.testing.assert_array_equal(found, np.unravel_index(weights.argmax(), weights.shape))


@pytest.mark.slow
def test_geometric_tail_is_the_stated_model():
    rows = np.array([each.pmf(1 + np.arange(300)) for each in poisson()])
    hazard = (rows[:, 1] / (1 - rows[:, 0]))[:, None]
    rows[:, 1:] = rows[:, 1:2] * (1 - hazard) ** np.arange(299)
    own = model(dx.Poisson(RATES), max_dwell=2, geometric_tail=True)
    np.testing.assert_allclose(dx.log_likelihood(own, Y), enumerated(tables(rows)).log_likelihood)


@pytest.mark.slow
def test_forecast_filter_and_draws_agree_with_enumeration():
    own, gaps = model(dx.Poisson(RATES)), np.append(Y[:4], [np.nan] * 2)
    ahead, expected = dx.forecast(own, Y[:4], 2), enumerated(poisson(), gaps).probs
    np.testing.assert_allclose(ahead.states.probs, expected[4:], atol=1e-12)
    np.testing.assert_allclose(ahead.mean[:, 0], expected[4:] @ MEANS)
    np.testing.assert_allclose(dx.filter(own, Y).probs[3], expected[3], atol=1e-12)
    drawn = np.eye(3)[dx.sample_posterior(own, Y, key=KEY, num_samples=4000)].mean(axis=0)
    np.testing.assert_allclose(drawn, enumerated(poisson()).probs, atol=4 * 0.5 / 4000**0.5)


LONG = np.repeat([0.0, 4.0, 0.0], [6, 90, 7])


@pytest.mark.slow
def test_a_visit_far_into_the_tail_is_exact():
    """Its prior probability is e^-190, and yet the data insist on it."""
    logs = stats.norm.logpdf(10 * LONG[:, None], [0.0, 40.0])
    found = dx.log_likelihood(alternating(dx.Poisson(5.0), gap=40.0), 10 * LONG)
    np.testing.assert_allclose(found, by_segments(poisson([5, 5]), logs), rtol=1e-12)


def test_max_dwell_is_refused_only_where_it_matters():
    own, short = alternating(dx.Poisson(5.0), max_dwell=40), np.resize([0.0] * 6 + [4.0] * 7, 103)
    expected = by_segments(poisson([5, 5]), stats.norm.logpdf(short[:, None], [0.0, 4.0]))
    np.testing.assert_allclose(dx.log_likelihood(own, short), expected, rtol=1e-12)
    with pytest.raises(dx.InferenceError, match="Raise max_dwell"):
        dx.log_likelihood(alternating(dx.Poisson(5.0), gap=40.0, max_dwell=40), 10 * LONG)


@pytest.mark.slow
def test_no_verb_truncates_silently():
    own = model(dx.Poisson(RATES), max_dwell=2)
    for verb in (dx.viterbi, dx.filter):
        with pytest.raises(dx.InferenceError, match="max_dwell"):
            verb(own, np.full(6, 2.0))
    with pytest.raises(dx.InferenceError, match="max_dwell"):
        dx.forecast(own, Y[:1], 5)
    assert np.isnan(jax.jit(dx.log_likelihood)(own, jnp.asarray(Y)))
    with pytest.raises(dx.InputError, match="geometric_tail"):
        dx.ForwardBackward().init(own)


@pytest.mark.slow
def test_no_stream_truncates_silently():
    own, tailed = (model(dx.Poisson(RATES), max_dwell=2, geometric_tail=x) for x in (False, True))
    with pytest.raises(dx.InputError, match="geometric_tail"):
        dx.Online(own).step(0.0)
    (online := dx.Online(tailed)).step(0.0)
    with pytest.raises(dx.InputError, match="geometric_tail"):
        dx.log_likelihood(own, Y[:1], method=dx.resume(online.state))


@pytest.mark.slow
def test_a_density_says_when_its_start_needs_more_ages():
    own = alternating(dx.Poisson(dx.positive(300.0)), gap=40.0)
    with pytest.raises(dx.InferenceError, match="Raise max_dwell"):
        dx.log_density(own, np.zeros(300))


@pytest.mark.slow
def test_residuals_are_refused_if_the_data_they_leave_out_hide_a_long_visit():
    own, y = alternating(dx.Poisson(5.0), gap=40.0, max_dwell=9), 40.0 * (np.arange(13) == 6)
    assert np.isfinite(dx.log_likelihood(own, y))
    with pytest.raises(dx.InferenceError, match="max_dwell"):
        dx.pseudo_residuals(own, y, kind="ordinary")


@pytest.mark.slow
def test_em_reports_no_truncated_likelihood():
    own = alternating(dx.Poisson(dx.positive(5.0)), gap=40.0, max_dwell=9)
    ys = 40.0 * np.array([np.arange(13) == 6, np.arange(13) == 12])
    fits = dx.fit_each(own, ys, method=dx.EM(), max_iterations=3)
    assert np.isfinite(fits.log_likelihood).tolist() == [True, False]


@pytest.mark.slow
def test_a_hazard_below_the_smallest_float_still_counts():
    y = np.float32([0, 0, 40, 40, 0, 0])
    found = dx.smooth(alternating(dx.Poisson(150.0), gap=40.0), y)
    logs = stats.norm.logpdf(np.float64(y)[:, None], [0.0, 40.0])
    np.testing.assert_allclose(found.log_likelihood, by_segments(poisson([150, 150]), logs), 1e-5)
    np.testing.assert_allclose(found.probs[:, 1], y / 40, atol=1e-5)


def test_simulated_visits_have_their_distribution():
    regimes, y = dx.simulate(alternating(dx.Poisson([3.0, 300.0])), 60_000, key=KEY)
    lengths = np.diff(np.flatnonzero(np.diff(regimes, prepend=-1)))
    for first, rate in zip((regimes[0], 1 - regimes[0]), (3, 300), strict=True):
        own = lengths[first::2]
        assert abs(own.mean() - 1 - rate) < 4 * (rate / len(own)) ** 0.5
    assert abs(np.std(y[:, 0] - 4 * regimes) - 1) < 4 / (2 * len(y)) ** 0.5


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"transition_matrix": np.full((3, 3), 1 / 3)}, "zeros on its diagonal"),
        ({"dwell": dx.Gamma(2.0, 1.0)}, "distribution on 0, 1, 2"),
        ({"dwell": [3, 4, 5]}, "distribution on 0, 1, 2"),
        ({"dwell": dx.Poisson([1.0, 2.0])}, "dwell.rate has shape"),
        ({"dwell": dx.Poisson([1.0, -2.0, 1.0])}, r"dwell.rate \(regime 1\)"),
        ({"dwell": dx.Poisson(dx.per_step(np.ones((6, 3))))}, "cannot vary"),
        ({"geometric_tail": True}, "needs max_dwell"),
        ({"max_dwell": 30_000}, r"90,000 expanded states.*geometric_tail=True"),
    ],
)
def test_bad_models_are_refused(changes, words):
    sound = {"transition_matrix": MATRIX, "dwell": dx.Poisson(RATES)}
    with pytest.raises(dx.InputError, match=words):
        dx.HSMM(initial_probs=FIRST, emissions=dx.Normal(MEANS, 1.0), **sound | changes)
