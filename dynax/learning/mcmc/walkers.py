"""The chains as Python sees them: it hands them moves, and reads what came of those."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, PRNGKeyArray

from dynax.core.errors import InferenceError
from dynax.core.precision import call_compiled, to_host
from dynax.learning.chunks import Chunks, on_device, take
from dynax.learning.mcmc.samplers import Iteration, Moves, Sampler, Target, advance, unstarted
from dynax.learning.restarts import generator

STRIDE = 25
"""The most iterations in one compiled call."""

_TRIES = 100
"""How many runs of a filter may find no likelihood at the start before a chain gives up."""


class Walkers:
    """All the chains' points. Use it within the scope of the precision."""

    def __init__(
        self,
        sampler: Sampler,
        target: Target,
        position: Float[np.ndarray, " p"],
        chains: int,
        key: PRNGKeyArray,
        mesh: Mesh | None,
    ) -> None:
        self.sampler, self.chains, self.size = sampler, chains, len(position)
        self.moves = sampler.moves(self.size)
        self.random = generator(key)
        self._shared = sampler, on_device(target)
        self._chunks = Chunks(chains + (0 if mesh is None else -chains % mesh.size), mesh)
        first = call_compiled(unstarted, *self._shared, position)
        self.points = jax.tree.map(lambda leaf: np.stack([to_host(leaf)] * chains), first)

    def run(self, jumps: Float[np.ndarray, "chains count moves p"], thresholds: Any) -> Iteration:
        """Take up to `STRIDE` iterations. Results lead with the chains and the iterations."""
        count, dtype = jumps.shape[1], self.points.position.dtype

        def padded(given: np.ndarray) -> np.ndarray:
            full = np.zeros((self.chains, STRIDE, *given.shape[2:]), dtype)
            full[:, :count] = given
            return full

        moves = Moves(padded(jumps), padded(np.broadcast_to(thresholds, jumps.shape[:-1])))
        seeds = self.random.integers(2**32, size=(self.chains, STRIDE, 2), dtype=np.uint32)
        shared, own = (*self._shared, np.int32(count)), (self.points, moves, seeds)
        self.points, done = self._chunks.map(advance, shared, self.chains, lambda i: take(own, i))
        return take(done, np.s_[:, :count])

    def walk(self, root: Float[np.ndarray, "p p"], count: int) -> tuple[Iteration, np.ndarray]:
        """Metropolis iterations with jumps of covariance `root.T @ root`, and which were taken."""
        shape = self.chains, count, self.moves
        thresholds = -self.random.exponential(size=shape).astype(self.points.position.dtype)
        done = self.run(self.random.normal(size=(*shape, self.size)) @ root, thresholds)
        if not (done.log_ratios < np.inf).all():
            raise InferenceError(
                "ParticleGibbs drew a path that has no density: from some states the transition "
                "has no noise. Leave out method= for the marginal sampler."
            )
        return done, np.asarray(done.log_ratios > thresholds)

    def probe(self, jumps: Float[np.ndarray, "count p"]) -> Float[np.ndarray, "chains count"]:
        """The log of the density ratio of each jump, of which none is taken."""
        rows = np.pad(jumps, [(0, -len(jumps) % self.moves), (0, 0)])
        rows = np.stack([rows.reshape(-1, self.moves, self.size)] * self.chains)
        parts = np.split(rows, range(STRIDE, rows.shape[1], STRIDE), axis=1)
        ratios = np.concatenate([self.run(part, np.inf).log_ratios for part in parts], axis=1)
        return ratios.reshape(self.chains, -1)[:, : len(jumps)]

    def leap(self, scales: Float[np.ndarray, " p"] | float) -> None:
        """Take one random jump each, wherever it leads, so long as it has a density."""
        jumps = np.zeros((self.chains, 1, self.moves, self.size))
        jumps[:, 0, -1] = scales * self.random.normal(size=(self.chains, self.size))
        self.run(jumps, -np.inf)

    def start(self) -> bool:
        """Find the density at the model's own values, and say whether there is any."""
        for _ in range(_TRIES):
            self.leap(0.0)
            if (sound := np.isfinite(self.points.log_density)).any():
                own = np.where(sound, np.arange(self.chains), sound.argmax())
                self.points = take(self.points, own)
                return True
        return False
