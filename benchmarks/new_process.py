"""From a new Python process to a printed fit of the Nile."""

import subprocess
import sys
from functools import partial

from benchmarks.race import Race, Runner

_PROGRAMS = {
    "dynax": """
import dynax as dx
level = dx.LinearGaussian(F=1.0, H=1.0, Q=dx.positive(1e3), R=dx.positive(1e4), P0=dx.diffuse())
fit = dx.fit(level, dx.datasets.nile())
print(fit.summary())
print(fit.log_likelihood)
""",
    "statsmodels": """
import statsmodels.api as sm
y = sm.datasets.nile.load().data["volume"].to_numpy()
fit = sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True).fit(disp=False)
print(fit.summary())
print(fit.llf_obs.sum())
""",
}


def _log_likelihood_printed_by(program: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", program]).split()[-1])


def _contenders() -> dict[str, Runner]:
    return {name: partial(_log_likelihood_printed_by, text) for name, text in _PROGRAMS.items()}


RACES = [Race("new process: import, fit the Nile, print the summary", 1, _contenders, 1e-5)]
