"""How a fit climbed."""

from typing import Any

import numpy as np

from dynax.core.errors import InputError
from dynax.learning.result import Fit
from dynax.plot import canvas
from dynax.plot.marks import extremes


def _draw_one(ax: Any, fit: Fit, what: str) -> None:
    kept = extremes(fit.history)
    label = f"{str(fit.status).capitalize()} at {fit.history[-1]:.6g}"
    ax.plot(kept, fit.history[kept], marker="." if len(kept) <= 100 else None, label=label)
    ax.set_ylabel(what)


def _draw_many(ax: Any, fit: Fit, what: str) -> None:
    gains, steps = fit.history - fit.history[:, :1], np.arange(fit.history.shape[1])
    gains = np.where(steps <= fit.iterations[:, None], gains, np.nan)
    for rows, label in ((fit.converged, "converged"), (~fit.converged, "did not converge")):
        if count := rows.sum():
            # One line with breaks draws far faster than a line for each series.
            y = np.pad(gains[rows], ((0, 0), (0, 1)), constant_values=np.nan)
            x, alpha = np.tile(np.arange(y.shape[1]), count), max(count**-0.2, 0.2)
            ax.plot(x, y.ravel(), linewidth=1, alpha=alpha, label=f"{count} {label}")
    ax.set_ylabel(f"Gain in {what.lower()}")


def history(fit: Fit, *, ax: Any = None) -> Any:
    """The objective after each iteration. For `fit_each`, each series' gain since its start."""
    if not isinstance(fit, Fit):
        raise InputError(
            f"fit must be what dx.fit or dx.fit_each returns, not {type(fit).__name__}."
        )
    ax = canvas.new_axes(1, 1, (7, 3.6)) if ax is None else ax
    (own,) = canvas.each_axes(ax, 1)
    what = "Lower bound" if fit.is_bound else "Log-likelihood"
    what += " plus log-prior" if np.any(fit.log_prior) else ""
    (_draw_one if fit.history.ndim == 1 else _draw_many)(own, fit, what)
    own.set_xlabel("Iteration")
    own.locator_params(axis="x", integer=True)
    canvas.add_legend(own)
    return ax
