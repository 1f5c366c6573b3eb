"""Adding models: the states side by side, and the contributions to `y` summed."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, PyTree

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.system import Prior
from dynax.models.base import shown
from dynax.models.columns import Columns, input_names
from dynax.models.linear_gaussian import LinearGaussian
from dynax.models.parametric import Parametric
from dynax.models.quantities import as_quantity
from dynax.models.ready.clues import LARGEST, Clues
from dynax.models.ready.part import Block, Part
from dynax.models.starts import Start, diffuse
from dynax.numerics.algebra import as_matrix

_START = "start"
"""The entry of `params` that holds the `m0` and `P0` of `with_start`."""


class _Joined(eqx.Module):
    """`join` of some pieces, of which one or more are functions of `u`."""

    join: Callable[[list[Any]], Array] = eqx.field(static=True)
    pieces: list[Any]

    def __call__(self, u: PyTree) -> Array:
        return self.join([piece(u) if callable(piece) else piece for piece in self.pieces])


def _joined(join: Callable[[list[Array]], Array], pieces: list[Any]) -> Any:
    pieces = [piece for piece in pieces if piece is not None]
    if any(map(callable, pieces)):
        return _Joined(join, pieces)
    return join(pieces) if pieces else None


def _along_diagonal(matrices: list[Array]) -> Array:
    return block_diag(*matrices)


def _independent(covs: list[Array]) -> Array:
    """The joint covariance, as its diagonal if all of these are."""
    if all(cov.ndim == 1 for cov in covs):
        return jnp.concatenate(covs)
    return block_diag(*map(as_matrix, covs))


def _total(terms: list[Array]) -> Array:
    """The sum of offsets, or of covariances of which some may be diagonals."""
    is_full = any(term.ndim == 2 for term in terms)
    return functools.reduce(jnp.add, map(as_matrix, terms) if is_full else terms)


def _sensors(parts: dict[str, Part]) -> int:
    counts = {name: count for name, part in parts.items() if (count := part.sensors())}
    if len(set(counts.values())) > 1:
        raise InputError(f"The parts of a sum must observe equally many series, not {counts}.")
    return max(counts.values(), default=1)


def _placed(blocks: list[Block]) -> Iterator[tuple[int, Block]]:
    """Each block, after the place of its first state."""
    firsts = itertools.accumulate((block.size for block in blocks), initial=0)
    return zip(firsts, blocks, strict=False)


def _default_start(blocks: list[Block]) -> dict[str, Any]:
    flat = [first + state for first, block in _placed(blocks) for state in block.prior.diffuse]
    mean = jnp.concatenate([block.prior.mean for block in blocks])
    cov = _independent([block.prior.cov for block in blocks])
    if len(flat) == len(mean):
        return {"m0": mean, "P0": diffuse()}
    return {"m0": mean, "P0": diffuse(flat, rest=cov) if flat else cov}


def _assemble(order: str, **params: Any) -> LinearGaussian:
    parts = {name: params[name] for name in order.split()}
    sensors = _sensors(parts)
    blocks = [part.block(sensors) for part in parts.values()]
    if not any(block.size for block in blocks):
        # A model needs a state, so it gets one that stays at zero.
        zero = jnp.zeros(1)
        blocks.append(Block(Prior(zero, zero, ()), zero[None], zero, jnp.zeros((sensors, 1))))
    pushes = [jnp.zeros(block.size) if block.b is None else block.b for block in blocks]
    is_pushed = any(block.b is not None for block in blocks)
    R = _joined(_total, [block.R for block in blocks])
    return LinearGaussian(
        F=_joined(_along_diagonal, [block.F for block in blocks]),
        Q=_joined(_independent, [block.Q for block in blocks]),
        b=_joined(jnp.hstack, pushes) if is_pushed else None,
        H=_joined(jnp.hstack, [block.H for block in blocks]),
        R=0.0 if R is None else R,
        d=_joined(_total, [block.d for block in blocks]),
        **_default_start(blocks) | params.get(_START, {}),
    )


def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


class Sum(Parametric):
    """Ready-made models, added up. Every verb takes it, as the `LinearGaussian` it stands for."""

    @classmethod
    def of(cls, parts: dict[str, Part], start: dict[str, Any] | None = None) -> Sum:
        """The sum of `parts`, whose states come in that order."""
        for name in parts:
            if not isinstance(name, str) or not name.isidentifier() or name in (_START, "order"):
                raise InputError(
                    f"name must be an identifier but 'start' or 'order', not {name!r}."
                )
        _sensors(parts)
        # JAX sorts a dict's keys, so the order is kept apart.
        settings = (("order", " ".join(parts)),)
        return cls({**parts, _START: start} if start else parts, _assemble, settings)

    @property
    def parts(self) -> dict[str, Part]:
        """The terms of the sum by name, in the order of their states."""
        return {name: self.params[name] for name in str(dict(self.settings)["order"]).split()}

    def blocks(self) -> dict[str, tuple[int, Block]]:
        """The place of each part's first state, and its matrices."""
        parts = {name: paramax.unwrap(part) for name, part in self.parts.items()}
        blocks = [part.block(_sensors(parts)) for part in parts.values()]
        return dict(zip(parts, _placed(blocks), strict=True))

    def with_start(self, *, m0: Any = None, P0: Any = None) -> Sum:
        """This model with another first state. `m0` and `P0` are as in `LinearGaussian`."""
        given = {
            name: value if isinstance(value, Start) else as_quantity(value, name)
            for name, value in (("m0", m0), ("P0", P0))
            if value is not None
        }
        return Sum.of(self.parts, self.params.get(_START, {}) | given)

    @property
    def has_guesses(self) -> bool:
        """Whether some part was left to its default starts."""
        return any(part.to_guess for part in self.parts.values())

    def guessed(self, data: Data | list[Data]) -> Sum:
        """Plain numbers are guessed for each series, and wrapped once for all."""
        parts, first = self.parts, data if isinstance(data, Data) else data[0]
        if first.y.shape[1] != (sensors := _sensors(parts)):
            raise InputError(f"y has shape {first.y.shape}, but the model has {sensors} series.")
        guessers = {name: (part.guesses, part.to_guess) for name, part in parts.items()}

        def guess(series: Data) -> dict[str, dict[str, Any]]:
            # The parts take turns, so a second cycle looks past the first.
            y = np.asarray(series.y, float)
            clues = Clues(np.where(abs(y) < LARGEST, y, np.nan), series.inputs, parts)
            for name, (guesses, wanted) in guessers.items():
                offered = guesses(clues) if wanted else {}
                clues.found[name] = {field: offered[field] for field in wanted}
            return clues.found

        with np.errstate(all="ignore"):
            found = guess(data) if isinstance(data, Data) else _stacked(list(map(guess, data)))
        started = {name: part.started_at(found[name]) for name, part in parts.items()}
        return dataclasses.replace(self, params=self.params | started)

    def input_names(self) -> tuple[str, ...]:
        """Those of all regressors and time steps."""
        return input_names(self)

    @property
    def reads_time_steps(self) -> bool:
        """Whether some part takes its `dt` from the inputs."""
        return any(isinstance(getattr(part, "dt", None), Columns) for part in self.parts.values())

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Refuse inputs that make no sense to some part."""
        for part in () if inputs is None else self.parts.values():
            part.check_inputs(inputs, first_step)

    def __add__(self, other: Sum) -> Sum:
        if not isinstance(other, Sum):
            raise InputError(f"Only ready-made models add up, not a {type(other).__name__}.")
        if _START in self.params or _START in other.params:
            raise InputError("with_start is for the whole state, so call it after adding.")
        for name in self.parts.keys() & other.parts.keys():
            raise InputError(f"Two parts are called {name!r}. Give one another name=.")
        return Sum.of(self.parts | other.parts)

    def __repr__(self) -> str:
        terms = [f"{name}: {shown(part, 10**4)}" for name, part in self.parts.items()]
        if _START in self.params:
            terms.append(f"{_START}: {shown(self.params[_START], 10**4)}")
        return "Sum(\n  " + "\n  ".join(terms) + "\n)"
