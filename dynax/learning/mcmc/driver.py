"""Running started chains through their warm-up and their draws."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from dynax.learning.chunks import put, take
from dynax.learning.mcmc.samplers import Point
from dynax.learning.mcmc.tuning import likelihood_noise, warm_up
from dynax.learning.mcmc.walkers import STRIDE, Walkers
from dynax.learning.progress import progress_bar

_NOISE_RUNS = 100


class Schedule(NamedTuple):
    """How many iterations each chain takes."""

    warmup: int
    draws: int
    thin: int


class Run(NamedTuple):
    """The draws, which lead with the chains, and how the sampler fared."""

    points: Point
    acceptance: Float[np.ndarray, "chains draws"]
    undefined: float
    """The share of proposals whose likelihood was NaN."""
    noise: float
    renewal: float | None


def sample(
    walkers: Walkers, kinds: Int[np.ndarray, " p"], schedule: Schedule, progress: bool | None
) -> Run:
    """Tune the jumps, and then draw with them held fixed."""
    warmup, draws, thin = schedule
    total, points, renewals = draws * thin, None, None
    acceptance, undefined = np.empty((walkers.chains, total)), 0.0
    with progress_bar("Warming up", warmup + total, progress) as bar:
        root = warm_up(walkers, kinds, warmup, bar.update)
        bar.set_description("Sampling")
        for begun in range(0, total, STRIDE):
            end = min(begun + STRIDE, total)
            done, taken = walkers.walk(root, end - begun)
            acceptance[:, begun:end] = taken.mean(axis=2)
            undefined += done.undefined.mean(axis=(0, 2)).sum() / total
            counts = jax.tree.map(lambda renewed: renewed.sum(axis=(0, 1)), done.renewed)
            renewals = jax.tree.map(np.add, renewals, counts) if begun else counts
            points = points or jax.tree.map(
                lambda x: np.empty((len(x), draws, *x.shape[2:]), x.dtype), done.point
            )
            kept = take(done.point, np.s_[:, (-1 - begun) % thin :: thin])
            put(points, np.s_[:, begun // thin : end // thin], kept)
            bar.set_postfix_str(f"accepting {taken.mean():.0%}", refresh=False)
            bar.update(end - begun)
    assert points is not None
    fewest = [counts.min() / acceptance.size for counts in jax.tree.leaves(renewals)]
    return Run(
        points,
        acceptance.reshape(-1, draws, thin).mean(axis=2),
        float(undefined),
        likelihood_noise(walkers, max(STRIDE, _NOISE_RUNS // walkers.chains)),
        float(min(fewest)) if fewest else None,
    )
