"""Checks that need several devices. `test_sharding.py` runs each in a new process."""

import contextlib
import functools
import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dynax as dx
from tests.oracles import assert_close

MODEL = dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(1.0), R=dx.positive(1.0), P0=4.0)
YS = np.random.default_rng(0).normal(size=(8, 20)).cumsum(axis=1)
YS += np.random.default_rng(1).normal(size=YS.shape)
RAGGED = [y[: 20 - number] for number, y in enumerate(YS[:7])]
"""Seven series, which no mesh here divides evenly."""


def smoothed(many, mesh):
    posts = dx.smooth(MODEL, many, mesh=mesh)
    return posts.mean, posts.log_likelihoods, posts[5]


def other_verbs(many, mesh):
    key = jax.random.key(0)
    return (
        dx.log_likelihood(MODEL, many, mesh=mesh),
        dx.filter(MODEL, many, mesh=mesh).cov,
        dx.forecast(MODEL, many, steps=2, mesh=mesh),
        dx.sample_posterior(MODEL, many, key=key, mesh=mesh),
        dx.simulate(MODEL, many.lengths.tolist(), key=key, mesh=mesh),
    )


def gradients(many, mesh):
    closed = jax.grad(lambda model: dx.log_likelihood(model, many, mesh=mesh))
    passed = jax.jit(jax.value_and_grad(functools.partial(dx.log_likelihood, mesh=mesh)))
    return closed(MODEL), passed(MODEL, many)


def jitted_on_closed_data(many, mesh):
    return jax.jit(lambda model: dx.log_likelihood(model, many, mesh=mesh))(MODEL)


def fits(many, mesh):
    found = dx.fit(MODEL, many, mesh=mesh), dx.fit_each(MODEL, many, mesh=mesh)
    assert all(np.all(fit.converged) for fit in found)
    return [(fit.params, fit.log_likelihood, fit.observations) for fit in found]


def minibatch_fit(many, mesh):
    options = {"optimizer": optax.adam(0.1), "max_iterations": 6, "key": jax.random.key(0)}
    fit = dx.fit(MODEL, many, batch_size=3, mesh=mesh, **options)
    return fit.params, fit.history


def compare(results, many, mesh, tolerance, context=None):
    """Each of `results` is the same with the mesh as without."""
    for result in results:
        with context(mesh) if context else contextlib.nullcontext():
            got = result(many, mesh)
        assert_close(jax.device_get(got), jax.device_get(result(many, None)), tolerance)


def numpy_data():
    many, mesh = dx.Sequences(RAGGED), jax.make_mesh((2, 2), ("a", "b"))
    compare([smoothed, other_verbs], many, mesh, 1e-9, jax.set_mesh)
    compare([gradients], many, mesh, 1e-5, jax.set_mesh)
    compare([jitted_on_closed_data], many, mesh, 1e-5)


def fitting():
    many, mesh = dx.Sequences(RAGGED), jax.make_mesh((2, 2), ("a", "b"))
    compare([fits, minibatch_fit], many, mesh, 1e-7, jax.set_mesh)


def jax_data():
    jax.config.update("jax_enable_x64", True)
    many, mesh = dx.Sequences(jnp.asarray(YS[:7])), jax.make_mesh((4,), ("a",))
    compare([smoothed, gradients], many, mesh, 1e-7)
    compare([smoothed], many, mesh, 1e-7, jax.set_mesh)
    compare([smoothed], many, Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), 1e-7)


def every_family():
    """The table's cells see one device. Here some devices have a series, and others padding."""
    # Importing it makes a key, after which two hosts could no longer join.
    from tests.together.cell import Cell

    for model, method in [
        ("NonlinearGaussian", "EKF"),
        ("NonlinearGaussian", "UKF"),
        ("NonlinearGaussian", "EnKF"),
        ("own", "ParticleFilter"),
        ("HMM", "ForwardBackward"),
        ("FactorialHMM", "Variational"),
        ("SwitchingLinearGaussian", "IMM"),
    ]:
        Cell(model, method, "smooth").check("mesh")


def communication():
    """In float32, on data that the user has sharded."""
    want = jax.jit(jax.value_and_grad(dx.log_likelihood))(MODEL, dx.Sequences(jnp.asarray(YS)))
    for mesh in (Mesh(jax.devices(), ("a",)), jax.make_mesh((4,), ("a",))):
        many = dx.Sequences(jax.device_put(YS, NamedSharding(mesh, PartitionSpec("a"))))
        loss = functools.partial(dx.log_likelihood, mesh=mesh)
        program = jax.jit(jax.value_and_grad(loss)).lower(MODEL, many).compile()
        assert_close(jax.device_get(program(MODEL, many)), want, 1e-5)
        text = program.as_text()
        assert not re.search("all-gather|all-to-all|collective-permute|reduce-scatter", text)
        sums = "".join(re.findall(r"= (.*) all-reduce(?:-start)?\(", text))
        shapes = [re.findall(r"\d+", shape) for shape in re.findall(r"\[(.*?)\]", sums)]
        assert {math.prod(map(int, shape)) for shape in shapes} == {1}


def users_own():
    each, rows = jax.vmap(dx.log_likelihood, (None, 0)), PartitionSpec("a")
    want = np.array([dx.log_likelihood(MODEL, y) for y in YS])
    mesh = Mesh(jax.devices(), ("a",))
    ys = jax.device_put(YS, NamedSharding(mesh, rows))
    assert_close(jax.jit(each)(MODEL, ys), want, 1e-5)
    specs = {"in_specs": (PartitionSpec(), rows), "out_specs": rows}
    mapped = jax.shard_map(each, mesh=mesh, check_vma=False, **specs)
    assert_close(jax.jit(mapped)(MODEL, ys), want, 1e-5)
    with jax.set_mesh(jax.make_mesh((4,), ("a",))):
        automatic = jax.sharding.auto_axes(each, out_sharding=rows)
        got = jax.jit(automatic)(MODEL, jax.device_put(YS, rows))
    assert_close(np.asarray(got), want, 1e-5)


def one_of_two_hosts(address, number):
    jax.distributed.initialize(
        address,
        2,
        int(number),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh = jax.make_mesh((4,), ("a",))
    assert len(mesh.local_devices) == 2
    compare([smoothed, fits], dx.Sequences(RAGGED), mesh, 1e-7)
    own = np.split(YS, 2)[int(number)].astype(np.float32)
    ys = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("a")), own)
    fit = dx.fit(MODEL, dx.Sequences(ys), mesh=mesh)
    assert fit.converged and fit.observations == YS.size
    assert_close(fit.log_likelihood, dx.log_likelihood(fit.model, dx.Sequences(YS)), 1e-5)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
