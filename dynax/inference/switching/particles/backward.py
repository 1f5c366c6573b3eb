"""Drawing paths of regimes backwards through the particles (Lindsten et al. 2016).

A path carries all that its later steps say of the state, as n made-up sensors. To step back
it has its particle's parent, and is offered another, which it takes by a Metropolis step
(Bunch and Godsill 2013). So paths do not merge as their ancestry does.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, Int, PRNGKeyArray

from dynax.core.data import Data
from dynax.core.system import Affine
from dynax.inference.gaussian import belief
from dynax.inference.gaussian.belief import Belief
from dynax.inference.gaussian.nonlinear.steps import Sighting
from dynax.inference.gaussian.spread import Spread
from dynax.inference.looping import over_time, with_next
from dynax.inference.particle.cloud import select
from dynax.inference.switching.particles.hypotheses import Survivors
from dynax.inference.switching.smoothing.two_filter import read
from dynax.models.equations import EMISSION, TRANSITION
from dynax.models.switching.linear import SwitchingLinearGaussian
from dynax.numerics.algebra import indices
from dynax.numerics.members import over_members
from dynax.numerics.noise import Noise
from dynax.numerics.roots import covariance_root, triangular_root
from dynax.numerics.semirings import safe_log
from dynax.numerics.windows import row

_OFFERING, _ACCEPTING = 6, 7
"""The streams of a step's noise, past those of the filter."""

Future = Float[Array, "n n+1"]
"""`[C, c]`, such that the later data's density is that of reading `c = C x + N(0, I)`."""


class History(NamedTuple):
    """What is kept of each step's survivors."""

    means: Float[Array, "*T N n"]
    roots: Float[Array, "*T N n n"]
    regimes: Int[Array, "*T N"]
    parents: Int[Array, "*T N"]

    @classmethod
    def of(cls, alive: Survivors) -> History:
        """One step's."""
        return cls(alive.beliefs.mean, alive.beliefs.spread.root, alive.regimes, alive.parents)


def _one_step_earlier(y: Float[Array, " m"], path: tuple[Future, Affine, Affine]) -> Future:
    """The future of the step before, by filtering one step from a known state."""
    (future, (F, noise_root, b), (H, R, d)), n = path, len(path[0])
    ones = jnp.ones(n, F.dtype)
    noise = jnp.concatenate([R, ones]) if R.ndim == 1 else block_diag(R, jnp.diag(ones))
    values = jnp.concatenate([y if d is None else y - d, future[:, n]])
    seen = Sighting(jnp.concatenate([H, future[:, :n]]), noise, values)
    means = jnp.concatenate([-F.T, (0 * ones if b is None else b)[None]])
    return triangular_root(read(Spread(noise_root), means, seen, exact=jnp.nan)[2])[:n]


def _given_future(_: None, given: tuple[Future, Array, Array]) -> tuple[Belief, Float[Array, ""]]:
    """A particle's belief once it has seen a future, and that future's log-density."""
    (future, mean, root), ones = given, jnp.ones_like(given[1])
    own = Belief.of(mean, Spread(root))
    return belief.update(own, future[:, :-1], ones, future[:, -1], ones > 0, None)[:2]


_all_earlier, _all_given_future = over_members(_one_step_earlier), over_members(_given_future)


def trace_back(
    model: SwitchingLinearGaussian,
    data: Data,
    history: History,
    key: PRNGKeyArray,
    ends: Int[Array, " M"],
    record: Callable[[Int[Array, " M"], Int[Array, " M"], Belief], Any],
) -> Any:
    """Paths from the particles `ends`. Each step leaves `record(places, regimes, beliefs)`.

    The beliefs are given all the data. They are NaN if a later `y` has no noise given the state.
    """
    (setting, varying), steps, dtype = over_time(model, data), len(data.y), data.y.dtype
    count, n = history.means.shape[1:]
    root_of = jax.vmap(functools.partial(covariance_root, slack=model.slack(dtype)))

    def step(later: tuple[Array, Array, Array], given: Any) -> tuple[tuple, Any]:
        (parents, regimes, futures), (t, y, then) = later, given
        now, noise, going_on = row(history, t), Noise.of(key, t), t + 1 < data.end
        ahead: Any = setting(then)
        F, Q, b = ahead.model.one_step(TRANSITION, ahead.u, dtype)
        equations = Affine(F, root_of(Q), b), ahead.model.one_step(EMISSION, ahead.u, dtype)
        futures = _all_earlier(y, (futures, *select(equations, regimes)))
        futures = jnp.where(going_on, futures, 0)

        offers = noise.stream(_OFFERING).uniform(ends.shape, dtype) * count
        offers = jnp.minimum(offers.astype(ends.dtype), count - 1)
        both = jnp.concatenate([jnp.where(going_on, parents, ends), offers])
        tried = select(now, both)
        beliefs, fits = _all_given_future(None, (jnp.tile(futures, (2, 1, 1)), *tried[:2]))
        moves = safe_log(ahead.model.transition_probs(ahead.u, dtype))
        old, new = jnp.split(fits + moves[tried.regimes, jnp.tile(regimes, 2)], 2)
        taken = going_on & (
            noise.stream(_ACCEPTING).uniform(ends.shape, dtype) < jnp.exp(new - old)
        )
        places, parents, regimes, beliefs = select(
            (both, tried.parents, tried.regimes, beliefs), indices(len(ends)) + len(ends) * taken
        )
        return (parents, regimes, futures), record(places, regimes, beliefs)

    rows = indices(steps), *with_next((data.y, varying), 0, steps)[1]
    last = ends, jnp.zeros_like(ends), jnp.zeros((len(ends), n, n + 1), dtype)
    return lax.scan(step, last, rows, reverse=True)[1]
