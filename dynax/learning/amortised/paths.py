"""Drawing paths from the approximate posterior, and the bound that they estimate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from dynax.core.data import Data
from dynax.core.precision import cast
from dynax.inference.evidence import Evidence
from dynax.inference.looping import over_time
from dynax.inference.particle.steps import emission_term
from dynax.learning.amortised.moves import as_move, steer
from dynax.learning.amortised.network import PosteriorNetwork
from dynax.models.base import StateSpaceModel
from dynax.models.conditionals import check_next_state
from dynax.numerics.algebra import indices
from dynax.numerics.noise import Noise
from dynax.numerics.programs import Program
from dynax.numerics.windows import row_shapes

States = Float[Array, "count n"]


class Draws(NamedTuple):
    """How many paths to draw, and from what."""

    key: PRNGKeyArray
    paths: int
    mirrored: bool
    """Whether they come in pairs with opposite noise, whose errors largely cancel in a mean."""

    def normals(self, step: Array, like: Float[Array, " n"]) -> States:
        """The standard normal numbers of one step."""
        fresh = -(-self.paths // 2) if self.mirrored else self.paths
        normals = Noise.of(self.key, step).normal((fresh, len(like)), like.dtype)
        return jnp.concatenate([normals, -normals])[: self.paths]


def state_form(model: StateSpaceModel, dtype: Any) -> tuple[Array, Callable[[Array], PyTree]]:
    """A flat state of zeros, and the function that shapes one as the model takes it."""
    draw = jax.eval_shape(lambda key: model.at(0).initial().sample(key), jax.random.key(0))
    return ravel_pytree(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, dtype), draw))


def follow(
    network: PosteriorNetwork,
    model: StateSpaceModel,
    data: Data,
    draws: Draws,
    record: Callable[[States], Any],
) -> tuple[Any, Evidence]:
    """What `record` keeps of each step's states, and the mean of `log p(x, y) - log q(x)`."""
    dtype, steps = data.y.dtype, indices(len(data.y))
    blank, shaped = state_form(model, dtype)
    network, (setting, varying) = cast(network, dtype), over_time(model, data)
    network.check_sizes(data, len(blank))

    def advance(before: States | None, row: Any) -> tuple[States, tuple[Array, Any]]:
        step, y, summary, entries = row
        model, u = setting(entries)

        def one_path(x: Array | None, normals: Array) -> tuple[Array, Array]:
            move = as_move(model.initial() if x is None else model.transition(shaped(x), u), dtype)
            check_next_state(move.centre, blank)
            x, log_ratio = steer(move, network.advise(summary, move.centre), normals)
            return x, log_ratio + emission_term(model, shaped(x), y, u)

        states, terms = jax.vmap(one_path)(before, draws.normals(step, blank))
        if before is not None and data.length is not None:
            # Through padding a path stands still, or an unstable model would overflow.
            real = step < data.length
            states, terms = jnp.where(real, states, before), jnp.where(real, terms, 0)
        return states, (terms.mean(), record(states))

    rows = steps, data.y, network.read(data, steps < data.end), varying
    states, first = advance(None, jax.tree.map(lambda leaf: leaf[0], rows))
    program = Program.of(advance, states, row_shapes(rows)).hoisted()
    # Running a step again on the way back is quicker than keeping all that it computed.
    step = jax.checkpoint(lambda *given: program(*given), prevent_cse=False)  # pyright: ignore
    later = lax.scan(step, states, jax.tree.map(lambda leaf: leaf[1:], rows))[1]
    terms, kept = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later)
    return kept, Evidence(terms.sum(), jnp.where(jnp.isfinite(terms), len(steps), steps).min())
