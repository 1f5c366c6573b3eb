"""Races of the Rao-Blackwellised particle filter, on a manoeuvring target.

Both filters follow each particle into every regime, and keep N of the outcomes. The peer has
no likelihood, so the race is for the filtered means, which agree to their Monte Carlo error.
Its other filter, `rbpfilter`, never updates its particles' regimes, so it is left out.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.slds.inference import DiscreteParamsSLDS, LGParamsSLDS, ParamsSLDS, rbpfilter_optimal
from jaxtyping import Array, PRNGKeyArray

import dynax as dx
from benchmarks.race import Race, Runner
from benchmarks.switching_problems import drawn, target


def _for_dynamax(model: dx.SwitchingLinearGaussian) -> ParamsSLDS:
    chain = model.initial_probs, model.transition_matrix, model.transition_matrix
    linear = LGParamsSLDS(
        *map(jnp.asarray, (model.m0, model.P0 * np.eye(4), model.F, model.Q)),
        dynamics_bias=None,
        dynamics_input_weights=None,
        emission_weights=jnp.asarray(model.H),
        emission_cov=model.R * jnp.eye(2),
        emission_bias=None,
        emission_input_weights=None,
    )
    return ParamsSLDS(DiscreteParamsSLDS(*map(jnp.asarray, chain)), linear).initialize(3, 4, 2)


def _filtered(count: int, length: int) -> dict[str, Runner]:
    model, key, method = target(), jax.random.key(0), dx.RBPF(count)
    y, params = jnp.asarray(drawn(model, length)[1]), _for_dynamax(model)

    @jax.jit
    def by_dynamax(y: Array, key: PRNGKeyArray) -> Array:
        found = rbpfilter_optimal(count, params, y, key)
        return jnp.einsum("tn,tni->ti", found["weights"], found["means"])

    return {
        "dynax": lambda: dx.filter(model, y, method=method, key=key).mean,
        "dynamax": lambda: by_dynamax(y, key),
    }


RACES = [
    Race("RBPF's means, K=3 n=4 m=2 N=20 T=1,000", 3, partial(_filtered, 20, 1000), 0.05),
    Race("RBPF's means, K=3 n=4 m=2 N=200 T=500", 3, partial(_filtered, 200, 500), 0.05),
]
