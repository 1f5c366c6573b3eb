"""Pictures of results, drawn with matplotlib, which is imported on first use.

Each function draws on `ax`, or on a new pyplot figure, and returns what it drew on.
"""

from dynax.plot.checks import diagnostics
from dynax.plot.fits import history
from dynax.plot.series import components, forecast, states
from dynax.plot.shading import regimes
from dynax.plot.tracks import track

__all__ = ["components", "diagnostics", "forecast", "history", "regimes", "states", "track"]
