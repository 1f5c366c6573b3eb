"""The diagonal structured state-space layer (Gu, Gupta, Goel and Ré 2022).

Each feature drives its own damped oscillators, `h' = A h + u`, and is read as
`y = 2 Re(C h) + D u`. The input is held constant over a step, which makes the step exact.

The layer does not change with time, so a block of steps is three matrix products: input
to output, input to the state at the block's end, and the state at its start to output.
Only the states between blocks need the recurrence.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, PRNGKeyArray

from dynax.core.checks import check_count, check_key
from dynax.nn.layer import SequenceLayer
from dynax.nn.weights import LARGEST, STEP_RANGE, capped_exp, draw_log_steps
from dynax.numerics.recurrence import SERIES_RADIUS, advance, exprel, linear_recurrence

_BLOCK = 32

Modes = Complex[Array, "features modes"]


def hippo_frequencies(state_size: int) -> Float[np.ndarray, " modes"]:
    """The eigenvalues of the normal part of the HiPPO-LegS matrix are -1/2 ± i times these."""
    scale = np.sqrt(np.arange(state_size) + 0.5)
    lower = np.tril(np.outer(scale, scale), -1)
    return np.linalg.eigvalsh(1j * (lower - lower.T))[state_size // 2 :]


class S4D(SequenceLayer):
    """A linear filter for each feature, with `state_size` real states in conjugate pairs.

    The first step sizes are log-uniform in `step_range`; a memory lasts about 2 / step.
    """

    log_step: Float[Array, " features"]
    log_rate: Float[Array, "features modes"]
    frequency: Float[Array, "features modes"]
    readout: Float[Array, "features 2*modes"]
    """The real parts of C, then the imaginary parts. The state has the same layout."""
    skip: Float[Array, " features"]

    def __init__(
        self,
        features: int,
        state_size: int,
        *,
        key: PRNGKeyArray,
        step_range: tuple[float, float] = STEP_RANGE,
    ) -> None:
        features = check_count(features, "features")
        frequencies = hippo_frequencies(check_count(state_size, "state_size"))
        keys = jax.random.split(check_key(key), 3)
        self.log_step = draw_log_steps(keys[0], features, step_range)
        self.log_rate = jnp.asarray(np.full((features, len(frequencies)), np.log(0.5)))
        self.frequency = jnp.asarray(np.tile(frequencies, (features, 1)))
        self.readout = jax.random.normal(keys[1], (features, 2 * len(frequencies))) * 0.5**0.5
        self.skip = jax.random.normal(keys[2], (features,))

    @property
    def in_features(self) -> int:
        """The size of one step of the input, and of the output."""
        return self.skip.shape[-1]

    def init_state(self) -> Float[np.ndarray, "features 2*modes"]:
        """Oscillators at rest."""
        return np.zeros(self.readout.shape)

    def _discretised(self) -> tuple[Modes, Modes]:
        """`z` and `gain`, such that one step is `h = exp(z) h + gain u`."""
        step = capped_exp(self.log_step)[:, None]
        pole = lax.complex(-capped_exp(self.log_rate), jnp.clip(self.frequency, -LARGEST, LARGEST))
        z = step * pole
        # Near zero the quotient is 0/0 and its derivative cancels. The series is exact there.
        is_small = jnp.abs(z) < SERIES_RADIUS
        near, far = step * exprel(jnp.where(is_small, z, 0)), jnp.where(is_small, 1, pole)
        return z, jnp.where(is_small, near, jnp.expm1(z) / far)

    def forward(self, state: Array, u: Float[Array, "T features"]) -> tuple[Array, Array]:
        """The new state and the outputs."""
        length, size = len(u), min(len(u), _BLOCK)
        z, gain = self._discretised()
        powers = jnp.exp(jnp.arange(size + 1, dtype=u.dtype)[None, :, None] * z[:, None])
        readout = 2 * _complex(self.readout)[:, None]
        impulse = gain[:, None] * powers[:, :-1]
        to_end = _real(impulse[:, ::-1])

        # Zero times NaN would carry a bad input back to the earlier steps of its block.
        is_finite = jnp.isfinite(u)
        padded = jnp.pad(jnp.where(is_finite, u, 0), ((0, -length % size), (0, 0)))
        blocks = padded.T.reshape(u.shape[1], -1, size)

        change = jnp.expm1(size * z)
        drives = _complex(jnp.einsum("fbk,fkm->bfm", blocks, to_end))
        start = _complex(state)
        _, ends = linear_recurrence(lambda drive: (change, drive), lambda _, h: h, start, drives)
        starts = jnp.concatenate([start[None], ends[:-1]])

        within = blocks @ _convolution_matrix((readout * impulse).real.sum(-1))
        carried = jnp.einsum("bfm,fkm->fbk", _real(starts), _real((readout * powers[:, 1:]).conj()))
        y = (within + carried).reshape(u.shape[1], -1).T[:length] + self.skip[None] * u

        rest = (length - 1) % size + 1
        drive = jnp.einsum("fk,fkm->fm", blocks[:, -1, :rest], to_end[:, -rest:])
        end = _real(advance(starts[-1], jnp.expm1(rest * z), _complex(drive)))

        steps = jnp.arange(length, dtype=jnp.int32)[:, None]
        first_bad = jnp.where(is_finite, length, steps).min(0)
        end = jnp.where(first_bad[:, None] < length, jnp.nan, end)
        return end, jnp.where(steps < first_bad[None], y, jnp.nan)


def _complex(parts: Float[Array, "... 2*modes"]) -> Complex[Array, "... modes"]:
    return lax.complex(*jnp.split(parts, 2, axis=-1))


def _real(values: Complex[Array, "... modes"]) -> Float[Array, "... 2*modes"]:
    return jnp.concatenate([values.real, values.imag], axis=-1)


def _convolution_matrix(kernel: Float[Array, "features k"]) -> Float[Array, "features k k"]:
    """Entry (i, j) is `kernel[j - i]`, or zero: rows of 2k, read in rows of 2k - 1, slide right."""
    features, size = kernel.shape
    repeated = jnp.tile(jnp.pad(kernel, ((0, 0), (0, size))), (1, size))
    return repeated[:, :-size].reshape(features, size, -1)[..., :size]
