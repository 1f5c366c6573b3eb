"""The network that says what the data from each step on have to tell of that step's state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.learning.amortised.parts import Dense, Units, input_columns
from dynax.numerics.algebra import diagonal, dot

_HEAD_GAIN = 0.1
"""The outputs start small, so that the first advice is mild."""


def forgetful(step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The step of a scan, run again on the way back. Keeping all that it computed is slower."""
    return jax.checkpoint(lambda *given: step(*given), prevent_cse=False)  # pyright: ignore


class Advice(NamedTuple):
    """The factor `exp(-|weights (x - expected) - miss|² / 2)` on a transition."""

    weights: Float[Array, "n n"]
    miss: Float[Array, " n"]
    firmness: Float[Array, " n"]
    """Scales the precision of the transition's noise. Below 1, the posterior can be wider."""


class Layers(eqx.Module):
    """All that is learned: a gated recurrent unit (Cho et al. 2014), and what reads it."""

    reader: Dense
    memory: Dense
    summary: Dense
    """Gives a share of the combiner's hidden layer, and a linear share of the outputs."""
    combiner: Dense
    head: Dense


class PosteriorNetwork(eqx.Module):
    """Reads a series backwards, and then advises each step of a path drawn forwards."""

    layers: Layers
    y_units: Units
    input_units: Units
    state_units: Units

    @classmethod
    def drawn(
        cls, random: np.random.Generator, hidden: int, y: Units, inputs: Units, states: Units
    ) -> PosteriorNetwork:
        """An untrained network for data and states in these units."""
        features, n = 2 * len(y.scale) + len(inputs.scale), len(states.scale)
        outputs = n * (n + 2)
        gains = np.repeat([1.0, _HEAD_GAIN], [hidden, outputs])
        summary = Dense.drawn(random, hidden + features, hidden + outputs)
        layers = Layers(
            reader=Dense.drawn(random, features, 3 * hidden),
            memory=Dense.drawn(random, hidden, 3 * hidden),
            summary=Dense(summary.weight * gains, summary.bias),
            combiner=Dense.drawn(random, n, hidden),
            head=Dense.drawn(random, hidden, outputs, _HEAD_GAIN),
        )
        return cls(layers, y, inputs, states)

    def check_sizes(self, data: Data, states: int) -> None:
        """Refuse data or a model of other sizes than the network was made for."""
        given = data.y.shape[1], input_columns(data.inputs, data.y).shape[1], states
        own = tuple(len(u.scale) for u in (self.y_units, self.input_units, self.state_units))
        if given != own:
            raise InputError(
                f"A step has (sensors, inputs, states) of sizes {given}, but this Amortised was "
                f"trained for {own}. Fit a new dx.Amortised()."
            )

    def _features(self, y: Float[Array, " m"], u: Float[Array, " k"]) -> Float[Array, " 2*m+k"]:
        gaps = jnp.isnan(y)
        seen = self.y_units.standardised(jnp.where(gaps, self.y_units.centre, y))
        return jnp.concatenate([seen, gaps.astype(y.dtype), self.input_units.standardised(u)])

    def read(self, data: Data, real: Bool[Array, " T"]) -> Float[Array, "T summary"]:
        """For each step, a summary of the `real` steps from it on."""
        layers = self.layers

        def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            reset, keep, new = jnp.split(layers.reader(row[0]), 3)
            old = jnp.split(layers.memory(later), 3)
            proposed = jnp.tanh(new + jax.nn.sigmoid(reset + old[0]) * old[2])
            hidden = proposed + jax.nn.sigmoid(keep + old[1]) * (later - proposed)
            hidden = jnp.where(row[1], hidden, 0)
            return hidden, hidden

        features = jax.vmap(self._features)(data.y, input_columns(data.inputs, data.y))
        blank = jnp.zeros_like(layers.combiner.bias)
        hidden = lax.scan(forgetful(step), blank, (features, real), reverse=True)[1]
        return jax.vmap(layers.summary)(jnp.concatenate([hidden, features], axis=1))

    def advise(self, summary: Float[Array, " summary"], expected: Float[Array, " n"]) -> Advice:
        """The advice for a step whose state the model alone puts at `expected`."""
        n, expected = len(expected), self.state_units.standardised(expected)
        hidden, outputs = jnp.split(summary, [len(self.layers.combiner.bias)])
        outputs += self.layers.head(jnp.tanh(hidden + self.layers.combiner(expected)))
        target, log_firmness, table = (
            outputs[:n],
            outputs[n : 2 * n],
            outputs[2 * n :].reshape(n, n),
        )
        weights = jnp.exp(diagonal(table))[:, None] * jnp.where(np.eye(n, dtype=bool), 1, table)
        miss = dot(weights, target - expected)
        return Advice(weights / self.state_units.scale[None], miss, jnp.exp(log_firmness))
