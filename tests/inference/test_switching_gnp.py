"""Lam's model of US real GNP, as estimated by Kim (1994) and by Kim and Nelson (1999, 5.4.2).

The data are US government statistics for 1947Q1 to 1984Q4, as distributed with the book. The
estimates, the log-likelihood and the cycle are the output of its program.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import dynax as dx

GNP = """
1056.5 1063.2 1067.1 1080.0 1086.8 1106.1 1116.3 1125.5 1112.4 1105.9 1114.3 1103.3 1148.2 1181.0
1225.3 1260.2 1286.6 1320.4 1349.8 1356.0 1369.2 1365.9 1378.2 1406.8 1431.4 1444.9 1438.2 1426.6
1406.8 1401.2 1418.0 1438.8 1469.6 1485.7 1505.5 1518.7 1515.7 1522.6 1523.7 1540.6 1553.3 1552.4
1561.5 1537.3 1506.1 1514.2 1550.0 1586.7 1606.4 1637.0 1629.5 1643.4 1671.6 1666.8 1668.4 1654.1
1671.3 1692.1 1716.3 1754.9 1777.9 1796.4 1813.1 1810.1 1834.6 1860.0 1892.5 1906.1 1948.7 1965.4
1985.2 1993.7 2036.9 2066.4 2099.3 2147.6 2190.1 2195.8 2218.3 2229.2 2241.8 2255.2 2287.7 2300.6
2327.3 2366.9 2385.3 2383.0 2416.5 2419.8 2433.2 2423.5 2408.6 2406.5 2435.8 2413.8 2478.6 2478.4
2491.1 2491.0 2545.6 2595.1 2622.1 2671.3 2734.0 2741.0 2738.3 2762.8 2747.4 2755.2 2719.3 2695.4
2642.7 2669.6 2714.9 2752.7 2804.4 2816.9 2828.6 2856.8 2896.0 2942.7 3001.8 2994.1 3020.5 3115.9
3142.6 3181.6 3181.7 3178.7 3207.4 3201.3 3233.4 3157.0 3159.1 3199.2 3261.1 3250.2 3264.6 3219.0
3170.4 3179.9 3154.5 3159.3 3186.6 3258.3 3306.4 3365.1 3444.7 3487.1 3507.4 3520.4
"""
GROWTH = 100 * np.diff(np.log(np.array(GNP.split(), float)))
BURN_IN = 22
FIRST_ROWS = np.where(np.arange(len(GROWTH)) < BURN_IN, GROWTH, np.nan)
PUBLISHED = [0.950262, 0.442799, 1.260842, -0.353435, 0.801414, -1.291663, 2.23743]


def lam(p11, p00, phi1, phi2, sigma, mu0, delta, start=None):
    F, Q = jnp.array([[phi1, phi2], [1, 0]]), jnp.diag(jnp.array([sigma**2, 0]))
    return dx.SwitchingLinearGaussian(
        initial_probs=dx.stationary(),
        transition_matrix=[[p00, 1 - p00], [1 - p11, p11]],
        F=F,
        Q=Q,
        H=[1.0, -1.0],
        R=0.0,
        d=[mu0, mu0 + delta],
        m0=None if start is None else F @ start,
        P0=dx.stationary() if start is None else Q,
    )


@pytest.mark.slow
def test_kims_filter_gives_the_published_likelihood_and_cycle(x64):
    whole, first = (dx.filter(lam(*PUBLISHED), y, method=dx.GPB(2)) for y in (GROWTH, FIRST_ROWS))
    assert_allclose(whole.log_likelihood - first.log_likelihood, -178.915776, 0, 1e-6)
    cycle = [4.311466, 4.767204, 4.698398, 3.708395, 2.355974, 1.032506, -0.268984, -0.345743]
    assert_allclose(whole.mean[BURN_IN : BURN_IN + 8, 0], cycle, 0, 1e-4)
    assert_allclose(whole.mean[-3:, 0], [0.356571, 0.231505, -0.118546], 0, 1e-4)
    # From a Kim filter written separately in NumPy.
    low = [9.223e-06, 8.62e-05, 0.000731966, 0.031592735, 0.044929247, 0.240564006, 0.05760256]
    assert_allclose(whole.probs[BURN_IN : BURN_IN + 7, 0], low, 0, 1e-8)
    assert_allclose(whole.log_likelihood, -219.349152905, 0, 1e-8)


@pytest.mark.slow
def test_the_particle_filter_finds_the_exact_likelihood_that_kims_misses(x64):
    """The exact value is from a recursion on a grid. The estimate's deviation is about 0.007."""
    found = dx.log_likelihood(lam(*PUBLISHED), GROWTH, method=dx.RBPF(2000), key=jax.random.key(0))
    assert_allclose(found, -220.020349837, 0, 0.035)


@pytest.mark.slow
def test_the_maximum_is_the_published_one(x64):
    def loss(parameters):
        of = jax.tree_util.Partial(dx.log_likelihood, lam(*parameters), method=dx.GPB(2))
        first, whole = jax.lax.map(of, jnp.array([FIRST_ROWS, GROWTH]))
        return first - whole

    bounds = [(0.01, 0.99)] * 2 + [(1, 1.3), (-0.6, -0.31), (0.1, 2), (-3, 0), (0, 4)]
    start, slopes = [0.9, 0.5, 1.2, -0.4, 1.0, -1.0, 2.0], jax.jit(jax.value_and_grad(loss))
    found = minimize(slopes, start, jac=True, bounds=bounds, tol=1e-13)
    assert_allclose(found.x, PUBLISHED, 0, 1e-4)
