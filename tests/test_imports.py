"""Names load on first use, so any of them may come first, and at any moment."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import dynax as dx

PACKAGE = Path(dx.__file__).parent


def test_the_stub_exports_what_it_imports():
    *_, exported = ast.parse((PACKAGE / "__init__.pyi").read_text()).body
    assert sorted(ast.literal_eval(exported.value)) == dx.__all__ == dir(dx)


def test_no_module_needs_another_to_be_imported_first():
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        imports = [x for x in ast.parse(path.read_text()).body if isinstance(x, ast.ImportFrom)]
        targets = [f"{x.module}.{alias.name}".split(".") for x in imports for alias in x.names]
        run = {".".join(target[:end]) for target in targets for end in range(1, len(target) + 1)}
        graph[name] = {other for other in run if not f"{name}.".startswith(f"{other}.")}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("dynax.core.data") < order.index("dynax.api.verbs")


def test_the_verbs_and_fit_load_no_family_but_the_linear_one():
    program = "import sys, dynax as dx; dx.filter, dx.fit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    families = ("discrete", "particle", "switching", "ensemble", "gaussian.nonlinear")
    others = ("optax", "dynax.nn", *(f"dynax.inference.{family}" for family in families))
    assert "dynax.inference.gaussian.kalman" in loaded and not {*others} & {*loaded}


def test_loading_changes_no_setting_makes_no_array_and_needs_no_extra():
    program = """
import sys, jax
before = dict(jax.config.values)
import dynax
assert not any(name.startswith("dynax.") for name in sys.modules)

traces = []
@jax.jit
def load():
    traces.append(exec("from dynax import *", {}))

assert not load.trace().jaxpr.eqns and not jax.live_arrays()
load.trace()
assert len(traces) == 1
assert not dynax.numerics.double.is_tracing()
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"pandas", "matplotlib", "scipy.stats"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
