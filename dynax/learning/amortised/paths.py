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
from dynax.learning.amortised.network import PosteriorNetwork, forgetful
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


class _Row(NamedTuple):
    step: Array
    y: Array
    summary: Array
    varying: PyTree


class Paths:
    """The approximate posterior of one series, and the mean of `log p(x, y) - log q(x)`."""

    def __init__(self, network: PosteriorNetwork, model: StateSpaceModel, data: Data) -> None:
        self.network, self.data = cast(network, data.y.dtype), data
        draw = jax.eval_shape(lambda key: model.at(0).initial().sample(key), jax.random.key(0))
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, data.y.dtype), draw)
        self.blank, self.shaped = ravel_pytree(zeros)
        self.network.check_sizes(data, len(self.blank))
        steps, (self.setting, varying) = indices(len(data.y)), over_time(model, data)
        self.rows = _Row(steps, data.y, self.network.read(data, steps < data.end), varying)

    def _moved(self, before: States | None, row: _Row, normals: States) -> tuple[States, Array]:
        """The next states, and the mean of `log p - log q` for the moves to them."""
        model, u = self.setting(row.varying)

        def one_path(x: Array | None, normals: Array) -> tuple[Array, Array]:
            prior = model.initial() if x is None else model.transition(self.shaped(x), u)
            move = as_move(prior, self.blank.dtype)
            check_next_state(move.centre, self.blank)
            return steer(move, self.network.advise(row.summary, move.centre), normals)

        states, log_ratios = jax.vmap(one_path)(before, normals)
        if before is not None and self.data.length is not None:
            # Through padding a path stands still, or an unstable model would overflow.
            states = jnp.where(row.step < self.data.length, states, before)
        return states, log_ratios.mean()

    def _term(self, states: States, log_ratio: Array, row: _Row) -> Array:
        """One step's share of the bound."""
        model, u = self.setting(row.varying)
        emitted = jax.vmap(lambda x: emission_term(model, self.shaped(x), row.y, u))(states)
        return jnp.where(row.step < self.data.end, log_ratio + emitted.mean(), 0)

    def bound(self, draws: Draws) -> Evidence:
        """The bound from a few paths. All but their moves is done for every step at once."""

        def advance(before: States | None, given: tuple[_Row, States]) -> tuple[States, Any]:
            states, log_ratio = self._moved(before, *given)
            return states, (states, log_ratio)

        normals = jax.vmap(draws.normals, (0, None))(self.rows.step, self.blank)
        states, log_ratios = _scan(advance, (self.rows, normals))
        return _summed(jax.vmap(self._term)(states, log_ratios, self.rows))

    def follow(self, draws: Draws, record: Callable[[States], Any]) -> tuple[Any, Evidence]:
        """What `record` keeps of each step's states, and the bound. Nothing else is kept."""

        def advance(before: States | None, row: _Row) -> tuple[States, Any]:
            states, log_ratio = self._moved(before, row, draws.normals(row.step, self.blank))
            return states, (record(states), self._term(states, log_ratio, row))

        kept, terms = _scan(advance, self.rows)
        return kept, _summed(terms)


def _scan(advance: Callable[[States | None, Any], tuple[States, Any]], rows: PyTree) -> Any:
    """What `advance` returns at each step, of which the first has no states before it."""
    states, first = advance(None, jax.tree.map(lambda leaf: leaf[0], rows))
    program = Program.of(advance, states, row_shapes(rows)).hoisted()
    later = lax.scan(forgetful(program), states, jax.tree.map(lambda leaf: leaf[1:], rows))[1]
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later)


def _summed(terms: Float[Array, " T"]) -> Evidence:
    steps = indices(len(terms))
    return Evidence(terms.sum(), jnp.where(jnp.isfinite(terms), len(steps), steps).min())
