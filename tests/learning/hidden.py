"""Small hidden Markov problems, made with NumPy alone."""

import jax
import numpy as np
from scipy import stats

import dynax as dx

EM = dx.EM()
PLAIN = dx.EM(accelerate=False)


def sticky(states, stay=0.8):
    return np.where(np.eye(states), stay, (1 - stay) / (states - 1))


def path(matrix, steps, random):
    sums, states = np.cumsum(matrix, axis=1), [0]
    for draw in random.random(steps - 1):
        states.append(np.searchsorted(sums[states[-1]], draw))
    return np.array(states)


def wrapped(emissions, matrix, first=None):
    first = np.full(len(matrix), 1 / len(matrix)) if first is None else first
    return dx.HMM(
        initial_probs=dx.simplex(first), transition_matrix=dx.simplex(matrix), emissions=emissions
    )


def normal(loc, scale):
    return dx.Normal(dx.free(np.array(loc, float)), dx.positive(np.array(scale, float)))


def skewed_and_bimodal(states, random):
    """A Gamma in state 0, and two bumps on either side of it in state 1."""
    bumps = random.choice([-1.0, 5.0], len(states)) + 0.7 * random.standard_normal(len(states))
    return np.where(states == 0, random.gamma(3, 0.6, len(states)), bumps)


def density_errors(model):
    """The integrated absolute error of each of those two densities."""
    grid = np.linspace(-5, 10, 601)
    bumps = (stats.norm.pdf(grid, -1, 0.7) + stats.norm.pdf(grid, 5, 0.7)) / 2
    true = np.stack([stats.gamma.pdf(grid, 3, scale=0.6), bumps], axis=1)
    emissions = dx.unwrap(model).emissions
    if isinstance(emissions, dx.Mixture):
        parts = stats.norm.pdf(
            grid[:, None, None], emissions.components.loc, emissions.components.scale
        )
        found = np.sum(emissions.weights * parts, axis=-1)
    else:
        found = np.exp(jax.jit(type(emissions).log_prob)(emissions, grid[:, None]))
    errors = [np.trapezoid(abs(own - true), grid, axis=0) for own in (found, found[:, ::-1])]
    return min(errors, key=np.sum)
