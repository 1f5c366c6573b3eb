import inspect
import json
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dynax as dx
from dynax.core.distributions.base import Distribution
from dynax.core.parameters.base import ArrayParameter
from dynax.core.results import Stepwise
from dynax.models.ready.part import Part
from dynax.storage import registry, wrappers
from tests.learning.problems import NILE, level
from tests.storage.saved import COV, chains, everything, sampled, unnamed

FORMAT_1 = Path(__file__).with_name("format_1.dynax")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.dynax"


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


def rewrite(path, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    description = json.loads(members["dynax.json"])
    change(description)
    with zipfile.ZipFile(path, "w") as file:
        for name, member in (members | {"dynax.json": json.dumps(description)}).items():
            file.writestr(name, member)


def test_everything_comes_back_exactly(path):
    plain = [None, True, 3, "a", 0.1, -np.inf, np.float32(2), (1, ()), jnp.ones(2, jnp.bfloat16)]
    by_number = {7: level(), 3: dx.Posterior(np.ones((1, 1)), np.ones((1, 1, 1)), np.float64(2))}
    for value in (everything(), sampled(), unnamed(), by_number, jax.device_put(level()), plain):
        dx.save(value, path)
        assert_identical(dx.load(path), value)
        assert_identical(dx.load(path, like=value), value)
    dx.save(jax.random.key(7), path)
    assert dx.load(path) == jax.random.key(7)


def test_a_file_of_format_1_still_means_the_same():
    def meaning(values):
        state, tree = values.pop("state"), values.pop("tree")
        models = {name: getattr(model, "params", model) for name, model in values.items()}
        return jax.tree.leaves((dx.unwrap(models), tree.value["a"], state.mean, state.cov))

    loaded = dx.load(FORMAT_1)
    assert jax.tree.structure(loaded) == jax.tree.structure(everything())
    for found, expected in zip(meaning(loaded), meaning(everything()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-15)


def test_sampled_states_of_format_1_still_mean_the_same():
    loaded = dx.load(FORMAT_1.with_name("format_1_sampled.dynax"))
    assert jax.tree.structure(loaded) == jax.tree.structure(sampled())
    assert dx.unwrap(loaded["volatility"]).rho == pytest.approx(0.9)
    assert (loaded["counts"].rate, loaded["ensemble"].cov.item()) == (2, 2)
    np.testing.assert_allclose(loaded["particles"].weights, [0.25, 0.75])


def test_a_nonlinear_model_takes_only_its_functions_from_the_template(path):
    def model(Q, angles):
        fixed = {"f": jnp.add, "h": jnp.add, "R": 1.0, "m0": 0.0, "P0": 1.0}
        return dx.NonlinearGaussian(Q=dx.positive(Q), state_angles=angles, **fixed)

    dx.save(model(2.0, [0]), path)
    assert_identical(dx.load(path, like=model(1.0, [])), model(2.0, [0]))
    with pytest.raises(dx.InputError, match=r"At f it has add.*like="):
        dx.load(path)


def test_natural_values_are_enough_if_the_coordinates_are_unknown(monkeypatch):
    exact = dx.load(FORMAT_1)
    monkeypatch.setattr(wrappers, "COORDINATES", {})
    natural = dx.load(FORMAT_1)
    assert jax.tree.structure(natural) == jax.tree.structure(exact)
    np.testing.assert_allclose(natural["wrapped"].Q.value, COV)
    np.testing.assert_allclose(natural["arima"].parts["arima"].ma.value, [0.4])


def test_every_part_and_wrapper_has_a_name():
    def concrete(cls):
        subclasses = cls.__subclasses__()
        return set().union(*map(concrete, subclasses)) if subclasses else {cls}

    own = {c for c in concrete(Part) | concrete(ArrayParameter) if c.__module__[:6] == "dynax."}
    assert own <= {*registry.NAMES, *wrappers.COORDINATES.values()}


def test_every_model_distribution_and_result_has_a_name():
    def below(cls):
        return {c for sub in cls.__subclasses__() for c in {sub} | below(sub)}

    inspect.getmembers(dx)  # Names load on first use.
    own = below(dx.StateSpaceModel) | below(Distribution) | below(Stepwise)
    left = {c for c in own - {*registry.NAMES} if not inspect.isabstract(c)}
    names = {c.__name__ for c in left if c.__module__[:6] == "dynax."}
    # These two and private classes live only within a call.
    assert {name for name in names if not name.startswith("_")} <= {"Pair", "UnderWay"}


def test_what_was_saved_as_code_before_its_class_had_a_name_still_loads():
    other = unnamed() | {"state": dx.RegimeState(np.int32(0), np.zeros(2))}
    loaded = dx.load(FORMAT_1.with_name("format_1_unnamed.dynax"), like=other)
    assert bool(eqx.tree_equal(loaded, unnamed(), rtol=1e-12))


def test_chains_of_format_1_still_mean_the_same():
    loaded = dx.load(FORMAT_1.with_name("format_1_chains.dynax"))
    variances = np.exp(np.linspace(0, 1, 16)).reshape(2, 8)
    np.testing.assert_allclose(loaded.params["level.variance"], variances)
    assert (loaded.noise, loaded.paths.shape) == (0.25, (2, 8, 3, 1))
    assert loaded.summary() == chains(dx.level()).summary()


def test_chains_take_their_code_from_a_model(path):
    def walk(q):
        return dx.level(q)

    saved = chains(dx.parametric(walk, q=dx.positive(1.0)))
    dx.save(saved, path)
    for like in (dx.parametric(walk, q=dx.positive(5.0)), saved):
        assert_identical(dx.load(path, like=like).model_at(1, 3), saved.model_at(1, 3))
    with pytest.raises(dx.InputError, match="At model it has parametric, but like= has sum"):
        dx.load(path, like=dx.level())


def test_many_series_and_their_results_come_back(path):
    many = dx.Sequences([NILE[:5], NILE[:3]], [{"u": np.arange(6)}, {"u": np.arange(4)}])
    for value in (many, dx.filter(level(), dx.Sequences([NILE[:5], NILE[:3]]))):
        dx.save(value, path)
        assert_identical(dx.load(path), value)


def test_a_distribution_that_was_saved_with_lists_fits_its_template(path):
    dx.save(registry.TYPES["Normal"].build(loc=[0, 1], scale=2), path)
    np.testing.assert_array_equal(dx.load(path, like=dx.Normal([5, 5], 1)).loc, [0, 1])
    with pytest.raises(dx.InputError, match=r"shape \(2,\), but like= has .* \(3,\)"):
        dx.load(path, like=dx.Normal([5, 5, 5], 1))


def test_values_that_rounded_onto_a_bound_and_stacks_come_back(path):
    edge = eqx.tree_at(lambda p: p.raw, dx.interval(0.5, 0, 1), np.array(50.0))
    fits = dx.fit_each(level(), np.stack([NILE, NILE / 2]))
    parts = jax.tree.map(lambda x: np.stack([x] * 3), dx.level(dx.positive(1.0)) + dx.noise(1.0))
    for value, like in ((edge, None), (fits.model, None), (fits.model, level()), (parts, None)):
        dx.save(value, path)
        assert_identical(dx.load(path, like=like), value)


def test_a_filter_resumes_from_a_saved_state(path):
    model, kalman = level(), dx.Kalman()
    state = kalman.update(model, kalman.init(model), NILE[0])[0]
    dx.save({"model": model, "state": state}, path)
    resumed = kalman.update(model, kalman.predict(**dx.load(path)), NILE[1])
    assert_identical(resumed, kalman.update(model, kalman.predict(model, state), NILE[1]))


def test_float64_is_not_rounded_where_jax_has_only_float32(path):
    with jax.enable_x64(True):
        dx.save(jnp.asarray([0.1]), path)
    assert dx.load(path).tolist() == [0.1]


class Network(dx.LinearGaussian):
    pass


class Laplace:
    def log_prob(self, value):
        return -abs(value)


def noise_of(u):
    return u**2


def with_code(seed=0, width=3, function=noise_of, cls=Network):
    network = eqx.nn.MLP(1, 1, width, 1, key=jax.random.key(seed))
    Q = dx.positive(1.0 + seed, prior=LAPLACE)
    inner = cls(F=1.0, H=1.0, Q=Q, R=function, P0=1.0)
    return inner, dx.parametric(noise_of, network=dx.free(network), order=2)


LAPLACE = Laplace()


def test_code_comes_from_the_template_and_numbers_from_the_file(path):
    dx.save(with_code(), path)
    assert eqx.tree_equal(dx.load(path, like=with_code(seed=1)), with_code())
    with pytest.raises(dx.InputError, match=r"Network.*like="):
        dx.load(path)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: with_code(width=4), r"weight it has numbers of shape \(3, 1\).*\(4, 1\)"),
        (lambda: with_code(function=jnp.exp), "At 0.R it has noise_of, but like= has exp"),
        (lambda: with_code(function=1.0), r"noise_of, but like= has numbers"),
        (lambda: with_code(cls=dx.LinearGaussian), "Network, but like= has LinearGaussian"),
        (lambda: with_code()[:1], "fields"),
    ],
)
def test_a_template_of_another_form_is_refused(path, like, message):
    dx.save(with_code(), path)
    with pytest.raises(dx.InputError, match=message):
        dx.load(path, like=like())


def test_no_cut_or_changed_byte_gives_another_model(path):
    dx.save(level(), path)
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place])
        with pytest.raises(dx.InputError, match="damaged"):
            dx.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            outcome = dx.load(path)
        except dx.InputError as error:
            assert "damaged" in str(error)
        else:
            assert_identical(outcome, level())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.update(format=2), "format 2.*Upgrade"),
        (lambda file: file["content"]["value"].update(type="HMM2"), "'HMM2'.*later dynax"),
        (lambda file: file["content"]["value"]["fields"].pop("Q"), "damaged.*'Q'"),
        (lambda file: file["content"]["value"]["fields"].update(G=1), "no field 'G'"),
    ],
)
def test_a_newer_or_altered_file_is_refused(path, change, message):
    dx.save(level(), path)
    rewrite(path, change)
    with pytest.raises(dx.InputError, match=message):
        dx.load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    dx.save(level(), path)
    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        dx.save(level(1, 1), path)
    assert_identical(dx.load(path), level())
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: dx.save(path, level()), r"save\(model, path\)"),
        (lambda path: dx.save(dx.fit(level(), NILE), path), r"fit\.model"),
        (lambda path: dx.save(np.array(["a"], object), path), "numbers"),
        (lambda path: dx.save(dx.Moments(pd.Series([1.0]), 1.0), path), "with pandas"),
        (lambda path: dx.save(level(), path.parent), "folder"),
        (lambda path: jax.jit(lambda model: dx.save(model, path))(level()), "under jit"),
    ],
)
def test_bad_calls_are_refused(path, call, message):
    with pytest.raises(dx.InputError, match=message):
        call(path)
    assert not path.exists()
