"""The restricted `exp` and `log` against NumPy's."""

import jax
import numpy as np

from dynax.numerics.elementary import exp_of_negative, log_of_positive

DOUBLE = np.finfo(float)


def test_exp_is_right_to_rounding_and_loses_less_than_the_smallest_float(x64):
    x = -np.concatenate([np.geomspace(1e-20, 800, 20_000), np.linspace(700, 712, 20_000)])
    x = np.append(x, [0, -1e300, -np.inf, np.nan])
    found = jax.jit(exp_of_negative)(x)
    np.testing.assert_allclose(found, np.exp(x), 3 * DOUBLE.eps, DOUBLE.tiny)
    np.testing.assert_array_equal(found[-4:], [1, 0, 0, np.nan])


def test_log_is_right_to_rounding(x64):
    x = np.concatenate([np.geomspace(DOUBLE.tiny, 1e308, 20_000), np.linspace(0.5, 2, 20_001), [1]])
    np.testing.assert_allclose(jax.jit(log_of_positive)(x), np.log(x), 3 * DOUBLE.eps)
