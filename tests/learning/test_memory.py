"""The directions of L-BFGS, against optax's."""

import jax
import numpy as np
import optax

from dynax.learning.memory import Memory, memory_size


def test_directions_are_those_of_optax_as_the_ring_fills_and_turns():
    random, size = np.random.default_rng(0), 4
    root = random.normal(size=(size, size))
    hessian, theirs = root @ root.T + 0.01 * np.eye(size), optax.scale_by_lbfgs(memory_size(size))
    x, gradient, memory = np.zeros(size), random.normal(size=size), Memory.empty(1, size)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        update = jax.jit(theirs.update)
        state = update(gradient, theirs.init(x), x)[1]
        for taken in range(3 * memory_size(size)):
            step, convex = random.normal(size=size), taken % 7 != 3
            change = hessian @ step * (1 if convex else -1)
            x, gradient = x + step, gradient + convex * change
            expected, state = update(gradient, state, x)
            found = memory.direction(np.array([taken]), step[None], change[None], gradient[None])
            np.testing.assert_allclose(found[0], -expected, rtol=1e-9)
