"""Exact steps in continuous time, against closed forms and Van Loan's matrix exponential."""

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dynax as dx
from tests.oracles import assert_close, dense_smoother, random_covariance

GAPS = np.array([0, 1e-9, 0.3, 2.0])


def van_loan(A, diffusion, offset, dt):
    n = len(A)
    block = scipy.linalg.expm(dt * np.block([[-A, diffusion], [0 * A, A.T]]))
    F, pushed = block[n:, n:].T, scipy.linalg.expm(dt * np.r_[np.c_[A, offset], [[0] * (n + 1)]])
    return F, F @ block[:n, n:], pushed[:n, n]


def stacked(A, diffusion, offset, gaps):
    steps = [van_loan(A, diffusion, offset, dt) for dt in gaps]
    return tuple(map(np.array, zip(*steps, strict=True)))


@given(st.integers(0, 10**6), st.floats(-6, 6))
def test_steps_are_van_loans_in_any_units(seed, exponent):
    rng, units = np.random.default_rng(seed), 10 ** np.array([exponent, 0, -exponent])
    A, diffusion, offset = rng.normal(size=(3, 3)), random_covariance(rng, 3, 1), rng.normal(size=3)
    ratios, products = np.outer(units, 1 / units), np.outer(units, units)
    F, Q, b = dx.discretise(A * ratios, diffusion * products, GAPS, offset=offset * units)
    assert_close((F / ratios, Q / products, b / units), stacked(A, diffusion, offset, GAPS))


def test_stiff_drifts_and_long_gaps_keep_every_digit():
    rates, gaps = np.array([1e9, 1.0, 1e-6]), np.array([1e-12, 1.0, 1e5, np.inf])
    F, Q, b = dx.discretise(-np.diag(rates), np.ones((3, 3)), gaps, offset=np.ones(3))
    sums, times = np.add.outer(rates, rates), gaps[:, None]
    assert_allclose(F.diagonal(axis1=1, axis2=2), np.exp(-rates * times), rtol=1e-12)
    assert_allclose(Q, -np.expm1(-sums * times[..., None]) / sums, rtol=1e-12)
    assert_allclose(b, -np.expm1(-rates * times) / rates, rtol=1e-12)


def test_integrated_noise_is_exact_in_its_smallest_entries():
    gaps = np.array([0, 1e-9, 1.0, 1e9])
    F, Q, _ = dx.discretise(np.eye(3, k=1), np.diag([0.0, 0, 1]), gaps, offset=np.zeros(3))
    assert_allclose([F[:, 0, 2], Q[:, 0, 0]], [gaps**2 / 2, gaps**5 / 20], rtol=1e-13)


@pytest.mark.usefixtures("x64")
def test_gradients_at_zero_short_and_long_gaps():
    def variance(rate, dt):
        return dx.discretise(-rate, 1.0, dt)[1][0, 0]

    gaps = np.array([0, 0.01, 3.0, 1e6])
    by_rate, by_gap = jax.jit(jax.vmap(jax.grad(variance, (0, 1)), (None, 0)))(0.7, gaps)
    decay = np.exp(-1.4 * gaps)
    assert_close((by_rate, by_gap), ((gaps * decay - (1 - decay) / 1.4) / 0.7, decay))


class TestAtIrregularTimes:
    rng = np.random.default_rng(0)
    gaps, y = np.array([0, 0.3, 0, 2, 0.01, 1.5, 0.7, 1]), rng.normal(size=(8, 2))

    def check(self, model, A, diffusion, offset, H, m0, P0, diffuse):
        F, Q, b = stacked(A, diffusion, offset, self.gaps)
        seen = {"H": [H] * 8, "R": [0.5 * np.eye(2)] * 8, "d": 0}
        problem = {"F": F, "Q": Q, "b": b, "m0": m0, "P0": P0} | seen
        post = dx.smooth(model + dx.noise(0.5), self.y, inputs=self.gaps)
        wanted = dense_smoother(problem, self.y, diffuse)
        assert_close((post.log_likelihood, post.mean, post.cov), wanted, 1e-8)
        return dx.components(model, post), wanted[1]

    def test_constant_acceleration(self):
        diffusion, zeros = np.array([[1.0, 0.3], [0.3, 0.5]]), np.zeros(6)
        model = dx.constant_acceleration(2, dt="inputs", diffusion=diffusion)
        full, start = np.pad(diffusion, (4, 0)), (zeros, np.eye(6), tuple(range(6)))
        parts, mean = self.check(model, np.eye(6, k=2), full, zeros, np.eye(2, 6), *start)
        assert_close(parts["motion.velocity"].mean, mean[:, 2:4], 1e-8)

    def test_a_position_wanders_while_its_velocity_settles(self):
        A, diffusion, offset = np.array([[0, 1], [0, -2.0]]), np.diag([0, 3.0]), np.array([0, 1.0])
        model = dx.linear_sde(A, diffusion, H=np.eye(2), offset=offset, dt="inputs")
        self.check(model, A, diffusion, offset, np.eye(2), [0, 0.5], np.diag([0, 0.75]), (0,))

    @pytest.mark.parametrize("nested", [False, True])
    def test_time_may_not_run_backwards(self, nested):
        def build():
            return dx.constant_velocity(2, dt="inputs", diffusion=1.0) + dx.noise(1.0)

        model, gaps = dx.parametric(build) if nested else build(), self.gaps - 0.005
        with pytest.raises(dx.InputError, match="dt is negative at step 2"):
            dx.log_likelihood(model, self.y, inputs=gaps)


def test_a_traced_drift_that_lets_a_state_wander_asks_for_diffuse():
    def build(drag):
        return dx.linear_sde([[0, 1], [0, -drag]], [0, 1], H=[1, 0]) + dx.noise(0.3)

    with jax.enable_x64(True), pytest.raises(dx.InputError, match=r"States \[0\] wander.*diffuse="):
        dx.parametric(build, drag=dx.positive(0.5)).check_values()


@pytest.mark.slow
def test_a_rate_is_learned_as_the_autoregression_that_it_implies():
    y = dx.simulate(dx.arima((1, 0, 0), ar=0.8, variance=1.0), 200, key=jax.random.key(0))[1]
    sde = dx.fit(dx.linear_sde(dx.free(-1.0), H=1.0, dt="inputs"), y, inputs=np.full(200, 0.5))
    discrete = dx.fit(dx.arima((1, 0, 0)), y)
    assert_allclose(np.exp(sde.params["sde.drift"] / 2), discrete.params["arima.ar"], rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dx.discretise(-1.0, 1.0, [1, -1]), "negative"),
        (lambda: dx.discretise(1.0, 1.0, [1, np.inf]), "overflow"),
        (lambda: dx.discretise([[1, 2]], 1.0, 1.0), "square"),
        (lambda: dx.discretise(-1.0, None, 1.0), "diffusion is needed"),
        (lambda: dx.linear_sde(-np.eye(2), H=[1, 0, 0]), "H has shape"),
        (lambda: dx.linear_sde(np.eye(2, k=1), H=[1, 0], diffuse=[0]), "State 1 wanders"),
        (lambda: dx.constant_velocity(dt=GAPS), 'dt="inputs"'),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(dx.InputError, match=message):
        call()
