"""What networks that read data are made of. NumPy draws them, so they hold float64."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.data import Data
from dynax.core.parameters.backend import namespace
from dynax.core.precision import on_host
from dynax.core.sequences import Sequences


class Dense(eqx.Module):
    """`x @ weight + bias`."""

    weight: Float[AnyArray, "inputs outputs"]
    bias: Float[AnyArray, " outputs"]

    @classmethod
    def drawn(
        cls, random: np.random.Generator, inputs: int, outputs: int, gain: float = 1.0
    ) -> Dense:
        """A layer whose outputs are about `gain` times as large as its inputs."""
        return cls(random.normal(0, gain / inputs**0.5, (inputs, outputs)), np.zeros(outputs))

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        """The map."""
        return jnp.matmul(x, self.weight, precision="highest") + self.bias


class Units(eqx.Module):
    """Where each entry of a vector lies, and how widely. Networks see only the departures."""

    centre: Float[AnyArray, " k"]
    scale: Float[AnyArray, " k"]

    @classmethod
    def plain(cls, size: int) -> Units:
        """Those of numbers that are standard already."""
        return cls(np.zeros(size), np.ones(size))

    @classmethod
    def of(cls, rows: Float[np.ndarray, "N k"], variance: Any = 0.0) -> Units:
        """Those of the finite entries of `rows`, each of which has a further `variance`."""
        columns = np.ma.masked_invalid(rows.astype(np.float64))
        centre = columns.mean(axis=0).filled(0)
        spread = np.sqrt(columns.var(axis=0).filled(0) + variance)
        # A constant has no spread but its rounding, and is measured by its own size.
        varies = spread > 8 * np.finfo(rows.dtype).eps * np.abs(centre)
        return cls(centre, np.select([varies, centre != 0], [spread, np.abs(centre)], 1.0))

    def standardised(self, value: Float[Array, " k"]) -> Float[Array, " k"]:
        """`value`, without its units."""
        return (value - self.centre) / self.scale


def input_columns(inputs: PyTree | None, y: Float[AnyArray, "T m"]) -> Float[AnyArray, "T k"]:
    """Each step's inputs as one vector, which is empty if there are none."""
    columns = [u.reshape(len(y), -1).astype(y.dtype) for u in jax.tree.leaves(inputs)]
    return namespace(y).concatenate([y[:, :0], *columns], axis=1)


def units_of(data: Data | Sequences) -> tuple[Units, Units]:
    """Those of the observations and of the inputs, over all the series."""
    data = on_host(data)
    each = [data] if isinstance(data, Data) else list(map(data.data, range(len(data))))
    y, inputs = jax.tree.map(lambda *rows: np.concatenate(rows), *(one[:2] for one in each))
    return Units.of(y), Units.of(input_columns(inputs, y))
