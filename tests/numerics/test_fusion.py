"""The functions that users write compile to one kernel, alone and in a batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import erf

from dynax.numerics.fusion import qualifies
from dynax.numerics.lanes import batch_first, batch_last, lanewise
from dynax.numerics.programs import streamlined
from dynax.numerics.scan import fused_scan
from tests.oracles import assert_close

NAMES = "sin tan tanh arcsin arccos arctan sinh cosh arcsinh arctanh cbrt exp2 log2"
FUNCTIONS = [*(getattr(jnp, name) for name in NAMES.split()), erf, jax.nn.gelu, jax.nn.softplus]


def _step(x, push):
    both = (jax.jvp(function, (x,), (jnp.tile(push, 2),)) for function in FUNCTIONS)
    x = 0.5 + 0.3 * jnp.cos(sum(value + slope for value, slope in both) / 50)
    return x, x


def test_elementary_functions_and_their_slopes(x64):
    starts, pushes = np.linspace(0.2, 0.8, 80).reshape(40, 2), np.linspace(0, 1, 5)[:, None]
    assert qualifies(streamlined(_step, starts[0], pushes[0]).jaxpr)
    exact = jax.vmap(lambda x: lax.scan(_step, x, pushes)[1])(starts)
    run = jax.jit(lambda x: fused_scan(_step, x, pushes)[1])
    assert_close((run(starts[0]), jax.vmap(run)(starts)), (exact[0], exact))


def test_narrow_integers_join_into_the_right_members_wide_ones():
    halves = np.arange(12, dtype=np.uint16).reshape(3, 2, 2)

    def joined(x):
        return lax.bitcast_convert_type(x, jnp.uint32)

    found = batch_first(lanewise(joined, 3, batch_last(True, halves)), 3)
    np.testing.assert_array_equal(found, joined(halves))
