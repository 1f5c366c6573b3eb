"""Small nonlinear models."""

import jax
import jax.numpy as jnp
import numpy as np

import dynax as dx

KEY = jax.random.key(0)


def swing(x, u, gravity=9.8):
    speed = x[1] - 0.05 * gravity * jnp.sin(x[0])
    return jnp.array([x[0] + 0.05 * speed, speed])


def sideways(x, u):
    return jnp.sin(x[0])


def pendulum(**changes):
    given = {"f": swing, "Q": [1e-3, 2e-2], "h": sideways, "R": 0.05, "m0": [1.0, 0.0], "P0": 0.1}
    return dx.NonlinearGaussian(**given | changes)


def swings():
    """Forty observations of `pendulum()`, one of them missing."""
    rng, x, ys = np.random.default_rng(0), np.array([1.2, 0.1]), []
    for _ in range(40):
        ys.append(np.sin(x[:1]) + 0.05**0.5 * rng.normal())
        speed = x[1] - 0.49 * np.sin(x[0])
        x = rng.normal([x[0] + 0.05 * speed, speed], np.sqrt([1e-3, 2e-2]))
    ys[7] = [np.nan]
    return np.array(ys)


def same(x, u):
    return x


def compass(**changes):
    given = {"f": same, "Q": 0.01, "h": same, "R": 0.01, "m0": 3.1, "P0": 0.01}
    return dx.NonlinearGaussian(**given | changes, state_angles=0, observation_angles=0)


def runge_kutta(slope, x, dt):
    a = slope(x)
    b = slope(x + dt / 2 * a)
    c = slope(x + dt / 2 * b)
    return x + dt / 6 * (a + 2 * b + 2 * c + slope(x + dt * c))


def lorenz_96(x, u):
    return runge_kutta(
        lambda x: (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8, x, 0.05
    )
