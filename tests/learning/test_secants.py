import jax
import numpy as np
import optax

from dynax.learning.secants import Secants


def test_the_directions_are_optaxs_also_once_the_memory_is_full(x64):
    rng = np.random.default_rng(0)
    root, points = rng.normal(size=(6, 6)), rng.normal(size=(12, 6))
    gradients = points @ root @ root.T + points**3 / 10
    theirs, ours, row = optax.scale_by_lbfgs(4), Secants(2, 4, 6), np.array([1])
    update = jax.jit(theirs.update)
    state = update(gradients[0], theirs.init(points[0]), points[0])[1]
    for t in range(1, len(points)):
        expected, state = update(gradients[t], state, points[t])
        ours.remember(row, row * t, points[[t]] - points[t - 1], gradients[[t]] - gradients[t - 1])
        np.testing.assert_allclose(-ours.direction(row, gradients[[t]])[0], expected, rtol=1e-9)
