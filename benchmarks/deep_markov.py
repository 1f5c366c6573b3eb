"""Training a deep Markov model: a race with NumPyro's SVI.

Both contenders train the same model and posterior network, from the same weights, with two
paths a step. NumPyro's whole loop is compiled once. Our time includes the checks at the end of a
fit and the estimate of its bound, which are a sixth of the work.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from numpyro import distributions
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

import dynax as dx
from benchmarks.race import Race, Runner
from dynax.core.data import Data
from dynax.learning.amortised.network import PosteriorNetwork
from dynax.learning.amortised.parts import Units

KEY, ADAM = jax.random.key(0), optax.adam(1e-2)


def _van_der_pol(x: jax.Array, _: None) -> jax.Array:
    for _step in range(6):
        x = x + 0.1 * jnp.array([x[1], 2 * (1 - x[0] ** 2) * x[1] - x[0]])
    return x


OSCILLATOR = dx.NonlinearGaussian(
    f=_van_der_pol, Q=0.01, h=lambda x, _: x[:1], R=0.04, m0=[0.0, 0.0], P0=0.5
)


def _numpyro_svi(start: dx.nn.DeepMarkov, network: PosteriorNetwork, ys: np.ndarray) -> SVI:
    count, length, _ = ys.shape
    first = jnp.zeros((count, start.state_size))

    def prior(model: Any, t: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        initial, later = model.initial(), jax.vmap(model.transition)(x)
        return jnp.where(t, later.loc, initial.loc), jnp.where(t, later.scale, initial.cov**0.5)

    def generate() -> None:
        model = dx.unwrap(numpyro.param("model", start))

        def step(x: jax.Array, row: Any) -> tuple[jax.Array, None]:
            with numpyro.plate("series", count):
                x = numpyro.sample("x", distributions.Normal(*prior(model, row[0], x)).to_event(1))
                seen = jax.vmap(model.emission)(x)
                sensor = distributions.Normal(seen.loc, seen.scale).to_event(1)
                numpyro.sample("y", sensor, obs=row[1])
            return x, None

        scan(step, first, (jnp.arange(length), ys.swapaxes(0, 1)))

    def guide() -> None:
        model = dx.unwrap(numpyro.param("model", start))
        layers = numpyro.param("layers", network.layers)
        own = PosteriorNetwork(layers, network.y_units, network.input_units, network.state_units)
        summaries = jax.vmap(lambda y: own.read(Data(y), jnp.ones(length, bool)))(ys)

        def step(x: jax.Array, row: Any) -> tuple[jax.Array, None]:
            loc, scale = prior(model, row[0], x)
            weights, miss, firmness = jax.vmap(own.advise)(row[1], loc)
            cov = jnp.linalg.inv(jax.vmap(jnp.diag)(firmness / scale**2) + weights.mT @ weights)
            mean = loc + (cov @ weights.mT @ miss[..., None])[..., 0]
            posterior = distributions.MultivariateNormal(mean, cov)
            with numpyro.plate("series", count):
                return numpyro.sample("x", posterior), None

        scan(step, first, (jnp.arange(length), summaries.swapaxes(0, 1)))

    return SVI(generate, guide, ADAM, Trace_ELBO(num_particles=2))


def _training(count: int, length: int, steps: int) -> dict[str, Runner]:
    ys = dx.simulate(OSCILLATOR, [length] * count, key=KEY)[1]
    series = dx.Sequences(ys)
    model = dx.nn.DeepMarkov(2, 1, key=KEY).in_units_of(series)
    units = model.y_units, model.input_units, Units.plain(2)
    network = PosteriorNetwork.drawn(np.random.default_rng(0), 32, *units)
    options = {"optimizer": ADAM, "key": KEY, "max_iterations": steps, "progress": False}
    method = dx.Amortised().with_network(network)
    with jax.enable_x64(True):
        svi = _numpyro_svi(*jax.device_put((model, network)), jnp.asarray(ys))
        state = svi.init(KEY)
    run = jax.jit(lambda state: jax.lax.scan(lambda s, _: svi.update(s), state, length=steps)[1])

    def gain(bounds: np.ndarray) -> float:
        """What the last quarter of the steps have over standard normal noise of the data's size."""
        return bounds[-steps // 4 :].mean() / ys.size + np.log(2 * np.pi * np.e * ys.var()) / 2

    def by_numpyro() -> float:
        with jax.enable_x64(True):
            return gain(-np.asarray(run(state)))

    return {
        "dynax": lambda: gain(dx.fit(model, series, inference=method, **options).history),
        "numpyro": by_numpyro,
    }


RACES = [
    Race("deep Markov training, 16 series T=40, 300 steps", 2, partial(_training, 16, 40, 300), 0.1)
]
