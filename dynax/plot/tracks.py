"""Two states against each other, with the ellipses of their covariance."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from dynax.core.checks import check_level
from dynax.core.errors import InputError
from dynax.plot import arguments, canvas
from dynax.plot.marks import MOST_POINTS, draw_dots, extremes


def _ellipse(mean: Float[np.ndarray, "2"], cov: Float[np.ndarray, "2 2"], level: float) -> Any:
    from matplotlib.patches import Ellipse

    variances, axes = np.linalg.eigh(cov)
    # The squared radius is chi-squared with two degrees of freedom.
    minor, major = 2 * np.sqrt(-2 * math.log1p(-level) * np.maximum(variances, 0))
    return Ellipse(tuple(mean), major, minor, angle=math.degrees(math.atan2(*axes[::-1, 1])))


def _thinned(points: Float[np.ndarray, "T 2"]) -> Float[np.ndarray, "kept 2"]:
    even = np.arange(0, len(points), -(-len(points) // MOST_POINTS))
    return points[np.unique(np.concatenate([even, *map(extremes, points.T)]))]


def track(
    result: Any,
    observed: Any = None,
    *,
    select: Any = (0, 1),
    names: Any = None,
    ellipses: int = 20,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """The path of two states in their plane, at equal scales.

    Args:
        result: From `filter`, `smooth` or `forecast`.
        observed: Positions (T, 2) to show as dots.
        select: The indices of the states along and up the page.
        names: One for each of the two.
        ellipses: How many to draw, evenly spread over the steps.
        level: The probability that each holds.
        ax: The axes to draw on.
    """
    mean = np.asarray(arguments.check_moments(result, "result").mean, np.float64)
    pair, level = arguments.as_selection(select, mean.shape[1], "select"), check_level(level)
    if len(pair) != 2:
        raise InputError(f"select must be two indices, not {select!r}.")
    if not isinstance(ellipses, int | np.integer) or ellipses < 0:
        raise InputError(f"ellipses must be a whole number of at least 0, not {ellipses!r}.")
    dots = None if observed is None else arguments.as_columns(observed, "observed")
    if dots is not None and dots.shape[1] != 2:
        raise InputError(f"observed has shape {dots.shape}, but needs two columns.")
    own = arguments.column_names(result.mean) or [f"State {i}" for i in range(mean.shape[1])]
    names = arguments.as_names(names, arguments.column_names(observed) or [own[i] for i in pair])
    cov = np.asarray(result.cov)[:, *np.ix_(pair, pair)].astype(np.float64)
    is_known = np.isfinite(cov).all(axis=(1, 2))
    mean, known = np.where(is_known[:, None], mean[:, pair], np.nan), np.flatnonzero(is_known)

    ax = canvas.new_axes(1, 1, (7, 5.5)) if ax is None else ax
    (own_ax,) = canvas.each_axes(ax, 1)
    if dots is not None:
        draw_dots(own_ax, *dots.T, label="Observed")
    color = own_ax.plot(*_thinned(mean).T, label="Mean")[0].get_color()
    own_ax.plot(*mean[known[:1]].T, "o", color=color, markerfacecolor="white", label="Start")
    steps = known[np.linspace(0, len(known) - 1, min(ellipses, len(known))).round().astype(int)]
    for step in steps:
        label = f"{100 * level:g}% region" if step == steps[0] else None
        patch = _ellipse(mean[step], cov[step], level)
        patch.set(facecolor=(color, 0.15), edgecolor=(color, 0.6), linewidth=0.8, label=label)
        own_ax.add_patch(patch)
    own_ax.set_aspect("equal", adjustable="datalim")
    own_ax.autoscale_view()
    own_ax.xaxis.label.set(**canvas.as_text(names[0]))
    own_ax.yaxis.label.set(**canvas.as_text(names[1]))
    canvas.add_legend(own_ax)
    return ax
