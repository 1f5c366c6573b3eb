"""Run the races whose names match, and print a Markdown table."""

import argparse
import importlib
import pkgutil
import platform
import re

import jax

import benchmarks
from benchmarks.race import first_call, in_new_process, median_times

jax.config.update("jax_enable_x64", True)

RACES = {
    race.name: race
    for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks.")
    if module.name not in (__name__, "benchmarks.__main__")
    for race in getattr(importlib.import_module(module.name), "RACES", ())
}


def _first_call(name: str, contender: str) -> tuple[float, float]:
    return first_call(RACES[name], contender)


def _row(name: str, quick: bool) -> list[str]:
    times = median_times(RACES[name])
    ours, peer = times.pop("dynax"), min(times, key=times.__getitem__)
    ratio, target = times[peer] / ours, RACES[name].target
    cells = [name, peer, f"{times[peer] * 1e3:.3g}", f"{ours * 1e3:.3g}", f"{ratio:.1f}x"]
    cells.append(f"{target:g}x" + (" missed" if ratio < target else ""))
    for contender in () if quick else (peer, "dynax"):
        cells.append("{:.2f} s, {:.0f} MB".format(*in_new_process(_first_call, name, contender)))
    return cells


def main() -> None:
    """Parse the command line and run."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    parser.add_argument("--quick", action="store_true", help="skip first calls and memory")
    options = parser.parse_args()
    print(
        f"JAX {jax.__version__}, Python {platform.python_version()},",
        jax.devices()[0].device_kind,
        "\n",
    )
    heads = ["Workload", "Fastest peer", "Peer, ms", "dynax, ms", "Ratio", "Target"]
    heads += [] if options.quick else ["Peer's first call", "dynax's first call"]
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for name in filter(re.compile(options.pattern).search, RACES):
        print("|", " | ".join(_row(name, options.quick)), "|", flush=True)
        jax.clear_caches()
