"""The vector of learned numbers, whose layout is remembered for each structure of model."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import dynax as dx
from dynax.learning.layout import Layout, vector_of, with_vector


def model(fixed, scale=1.0):
    return {"a": dx.free(scale * np.array([1.0, 2, 3]), fixed=fixed), "b": dx.positive(np.e)}


def test_models_that_differ_only_in_masks_or_values_have_their_own_vectors():
    assert_allclose(Layout.of(model([True, False, False])).start, [2, 3, 1])
    assert_allclose(Layout.of(model([False, True, False])).start, [1, 3, 1])
    assert_allclose(Layout.of(model([False, True, False], 10)).start, [10, 30, 1])


def test_one_layout_serves_both_precisions():
    def round_trip(x):
        return vector_of(with_vector(model([False, True, False]), x))

    for dtype in (np.float64, np.float32):
        with jax.enable_x64(dtype is np.float64):
            assert_allclose(jax.jit(round_trip)(np.array([4, 5, 6], dtype)), [4, 5, 6])
