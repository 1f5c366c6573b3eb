"""The selective state-space block (Gu and Dao 2023).

The input is widened, convolved with its last few steps, and fed to decaying states,
`h = exp(-step * rate) h + step * B x`, which are read as `C h + D x`, gated and narrowed.
The step, B and C are functions of the input: a long step forgets the past and writes the
present, and a short one lets the present go by.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_count, check_key
from dynax.nn.layer import SequenceLayer
from dynax.nn.weights import STEP_RANGE, capped_exp, draw_log_steps, draw_weights
from dynax.numerics.recurrence import decay_change, linear_recurrence

_FEATURES_PER_RANK = 16


class Mamba(SequenceLayer):
    """A selective block with `expand * features` channels of `state_size` states each.

    The convolution sees `conv_size` steps. The first step sizes are log-uniform in `step_range`.
    """

    in_weight: Float[Array, "features channels"]
    gate_weight: Float[Array, "features channels"]
    conv_weight: Float[Array, "conv_size channels"]
    conv_bias: Float[Array, " channels"]
    select_weight: Float[Array, "channels 2*states+rank"]
    """Gives B, then C, then the few numbers from which all channels' steps are made."""
    step_weight: Float[Array, "rank channels"]
    step_bias: Float[Array, " channels"]
    log_rate: Float[Array, "states channels"]
    skip: Float[Array, " channels"]
    out_weight: Float[Array, "channels features"]

    def __init__(
        self,
        features: int,
        state_size: int,
        *,
        key: PRNGKeyArray,
        expand: int = 2,
        conv_size: int = 4,
        step_range: tuple[float, float] = STEP_RANGE,
    ) -> None:
        features, states = check_count(features, "features"), check_count(state_size, "state_size")
        channels, rank = (
            check_count(expand, "expand") * features,
            -(-features // _FEATURES_PER_RANK),
        )
        keys = jax.random.split(check_key(key), 7)
        self.in_weight = draw_weights(keys[0], features, channels)
        self.gate_weight = draw_weights(keys[1], features, channels)
        self.conv_weight = draw_weights(keys[2], check_count(conv_size, "conv_size"), channels)
        self.conv_bias = jnp.zeros(channels)
        self.select_weight = draw_weights(keys[3], channels, 2 * states + rank)
        self.step_weight = draw_weights(keys[4], rank, channels)
        steps = jnp.exp(draw_log_steps(keys[5], channels, step_range))
        self.step_bias = steps + jnp.log(-jnp.expm1(-steps))  # The inverse of softplus.
        self.log_rate = jnp.asarray(np.tile(np.log(np.arange(1, states + 1))[:, None], channels))
        self.skip = jnp.ones(channels)
        self.out_weight = draw_weights(keys[6], channels, features)

    @property
    def in_features(self) -> int:
        """The size of one step of the input, and of the output."""
        return self.out_weight.shape[-1]

    def init_state(self) -> tuple[AnyArray, AnyArray]:
        """The convolution's recent inputs, and the decaying states."""
        return np.zeros(self.conv_weight[1:].shape), np.zeros(self.log_rate.shape)

    def forward(
        self, state: tuple[Array, Array], u: Float[Array, "T features"]
    ) -> tuple[tuple[Array, Array], Array]:
        """The new state and the outputs."""
        recent, hidden = state
        length, states = len(u), len(hidden)
        wide = jnp.concatenate([recent, u @ self.in_weight])
        taps = (w[None] * wide[lag : lag + length] for lag, w in enumerate(self.conv_weight))
        x = jax.nn.silu(sum(taps, self.conv_bias[None]))

        B, C, low_rank = jnp.split(x @ self.select_weight, [states, 2 * states], axis=1)
        step = jax.nn.softplus(low_rank @ self.step_weight + self.step_bias[None])
        pole = -capped_exp(self.log_rate)

        # As matrix products, the write and the read have faster gradients than as broadcasts.
        def terms(row: _Selection) -> tuple[Array, Array]:
            return decay_change(row.step[None] * pole), jnp.tensordot(row.B, row.step * row.x, 0)

        rows = _Selection(x, step, B, C)
        hidden, y = linear_recurrence(terms, lambda row, hidden: row.C @ hidden, hidden, rows)
        gated = (y + self.skip[None] * x) * jax.nn.silu(u @ self.gate_weight)
        return (wide[length:], hidden), gated @ self.out_weight


class _Selection(NamedTuple):
    x: Float[Array, "... channels"]
    step: Float[Array, "... channels"]
    B: Float[Array, "... states"]
    C: Float[Array, "... states"]
