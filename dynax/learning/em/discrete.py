"""EM for every model with finitely many states (Baum, Petrie, Soules and Weiss 1970).

The expected log-density of the states and the data is a sum of three terms: the first state,
the moves and the emissions. In an `HMM` each has parameters of its own, many with a closed
form. All others, and all those of any other model, take a step of `ascent`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from dynax.core.data import Data
from dynax.core.parameters.moving import from_counts, takes_counts
from dynax.inference.discrete import passes
from dynax.inference.discrete.method import ForwardBackward
from dynax.inference.discrete.trellis import Trellis
from dynax.inference.discrete.truncation import vouched_whole
from dynax.inference.method import Method
from dynax.learning.em.ascent import ascend
from dynax.learning.em.emissions import updated
from dynax.learning.em.family import Family, Total, refusal
from dynax.learning.em.weighted import Weighted, unless_slight
from dynax.learning.layout import named_arrays
from dynax.models.discrete.base import DiscreteModel
from dynax.models.discrete.hmm import HMM
from dynax.models.discrete.members import Members, varies, with_field
from dynax.models.starts import Start


class Uses(NamedTuple):
    """The expected uses of each state at each step, and of each leaf of the moves."""

    probs: Float[Array, "T S"]
    counts: PyTree


def expected_log(uses: Array, probs: Array) -> Float[Array, ""]:
    """The sum of the log-probabilities, each as often as it is used."""
    # Multiplying by 0 keeps the NaN of invalid probabilities, which must not pass for a gain.
    return jnp.sum(uses * jnp.log(jnp.where(uses == 0, 1 + 0 * probs, probs)))


def _of_chain(trellis: Trellis, uses: Uses) -> Float[Array, ""]:
    moves = jax.tree.leaves(jax.tree.map(expected_log, uses.counts, trellis.moves))
    return sum(moves, expected_log(uses.probs[0], trellis.first))


def _of_emissions(trellis: Trellis, uses: Uses) -> Float[Array, ""]:
    logs = trellis.log_emissions()
    return jnp.sum(uses.probs * jnp.where((uses.probs == 0) & (logs == -jnp.inf), 0, logs))


def _with_chain(model: HMM, total: Total) -> HMM:
    if takes_counts(model.initial_probs):
        first = total(lambda _, __, uses: uses.probs[0], model)
        model = with_field(model, "initial_probs", from_counts(model.initial_probs, first))
    if takes_counts(model.transition_matrix) and not isinstance(model.initial_probs, Start):
        counts = total(lambda _, __, uses: uses.counts.probs, model)
        counts = unless_slight(counts, counts.sum(axis=1, keepdims=True))
        model = with_field(model, "transition_matrix", from_counts(model.transition_matrix, counts))
    return model


def _with_emissions(model: HMM, total: Total) -> HMM:
    if varies(model.emissions):
        return model

    def over_series(function: Callable[[Array, Array], PyTree]) -> PyTree:
        return total(lambda _, data, uses: function(data.y, uses.probs), model)

    sensors = len(jax.eval_shape(lambda: over_series(lambda y, _: y[0])))
    data = Weighted(over_series, Members((model.size,)), sensors)
    return with_field(model, "emissions", updated(model.emissions, data))


@dataclasses.dataclass(frozen=True)
class DiscreteFamily(Family):
    """The steps for a `DiscreteModel`, or for a `Parametric` that builds one."""

    rereads: ClassVar[bool] = True
    takes_parametric: ClassVar[bool] = True

    parallel: bool

    @classmethod
    def of(cls, model: Any, inference: Method | None) -> Self:
        """Any constraints and priors will do."""
        if inference is not None and not isinstance(inference, ForwardBackward):
            name = type(inference).__name__
            raise refusal(f"its E-step is dx.ForwardBackward(), but inference= is a {name}")
        return cls(inference is not None and inference.parallel)

    def expect(self, model: DiscreteModel, data: Data) -> tuple[Uses, Float[Array, ""]]:
        """One forward-backward pass."""
        trellis = ForwardBackward().trellis(model, data)
        found = passes.expectations(trellis, self.parallel)
        evidence = vouched_whole(model, trellis, self.parallel, None, found.evidence)[1]
        return Uses(found.probs, found.counts), evidence.log_likelihood

    def maximise(self, model: Any, statistics: Total) -> Any:
        """The closed forms, and then a step for each term that still has something to learn."""

        def height(terms: tuple[Callable[[Trellis, Uses], Array], ...], model: Any) -> Array:
            def of_series(plain: DiscreteModel, data: Data, uses: Uses) -> Any:
                trellis = ForwardBackward().trellis(plain, data)
                return sum(term(trellis, uses) for term in terms)

            return statistics(of_series, model)

        if type(model) is not HMM:
            return ascend(functools.partial(height, (_of_chain, _of_emissions)), model)
        before = named_arrays(model)
        model = _with_emissions(_with_chain(model, statistics), statistics)
        left = {name for name, own in named_arrays(model).items() if own.raw is before[name].raw}
        emitting = {name for name in left if name.startswith("emissions")}
        model = ascend(functools.partial(height, (_of_chain,)), model, left - emitting)
        return ascend(functools.partial(height, (_of_emissions,)), model, emitting)
