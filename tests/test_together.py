"""Every model under every method and verb, with every feature, against one independent answer.

The data always have a gap, and an input if the model takes one. The models, the answers and the
features are in `together/`. Nearly every cell compiles anew, so each model and method meets:

- by default, each verb with one feature in turn, and every seventh fit;
- with `--whole-table`, each verb with every feature, and each kind of fit with one in turn.
"""

import functools
import itertools

import jax
import pytest

import dynax as dx
from tests.together.cases import BOUNDS, FITS, METHODS, MODELS, SAMPLED, VERBS, refusal
from tests.together.cell import Cell

SHARING_A_COMPILATION = ["lists", "pandas", "saved"]
FEATURES = [
    SHARING_A_COMPILATION,
    ["sequences"],
    ["float32"],
    ["vmap"],
    ["mesh"],
    ["grad"],
    ["grad_of_vmap"],
    ["resume"],
]


def makes_sense(method, verb, feature):
    if verb == "lower_bound":
        return method in BOUNDS
    if "grad" in feature:  # Paths, draws and resampled moments have no consistent derivative.
        drawn = verb in ("sample_posterior", "viterbi") or METHODS[method].tolerance == SAMPLED
        return not drawn or verb in ("log_likelihood", *FITS)
    return not (verb.startswith("fit_each") and feature == "sequences")  # It takes no less.


def cells(whole):
    pairs = [(model, method) for model, own in MODELS.items() for method in own.methods]
    fits = itertools.cycle([True] + 6 * [whole])
    for (number, pair), (place, verb) in itertools.product(enumerate(pairs), enumerate(VERBS)):
        groups = [group for group in FEATURES if makes_sense(pair[1], verb, group[0])]
        refused = [group for group in groups if refusal(*pair, verb, group[0])]
        working = [group for group in groups if group not in refused]
        if working and (verb in FITS or not whole):
            in_turn = working[(number + place) % len(working)]
            working = [in_turn] if verb not in FITS or next(fits) else []
        if not whole:
            refused = [group[:1] for group in groups[:1] if group in refused]
        yield from ((*pair, verb, feature) for group in working + refused for feature in group)


def pytest_generate_tests(metafunc):
    if "feature" in metafunc.fixturenames:
        table = list(cells(metafunc.config.getoption("whole_table")))
        metafunc.parametrize(("model", "method", "verb", "feature"), table)


@functools.lru_cache(maxsize=1)
def release_code_on_change_of(method):
    """Thousands of live executables exhaust the process's memory maps."""
    jax.clear_caches()


@pytest.mark.slow
def test_cell(model, method, verb, feature, tmp_path):
    release_code_on_change_of(method)
    cell = Cell(model, method, verb, tmp_path)
    if advice := refusal(model, method, verb, feature):
        with pytest.raises(dx.InputError, match=advice):
            cell.check(feature)
    else:
        cell.check(feature)


@pytest.mark.parametrize(
    ("model", "method"),
    [pair for pair in itertools.product(MODELS, METHODS) if pair[1] not in MODELS[pair[0]].methods],
)
def test_a_method_that_does_not_apply_names_one_that_does(model, method):
    cell = Cell(model, MODELS[model].methods[0], "smooth" if method in BOUNDS else "filter")
    cell.method = METHODS[method].method
    with pytest.raises(
        dx.InputError, match=rf"Use .*dx\.{MODELS[model].methods[0].split('(')[0]}\("
    ):
        cell.found()
