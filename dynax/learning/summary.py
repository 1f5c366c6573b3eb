"""A fit as a table to read."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from dynax.learning.layout import Layout, named_arrays, priors
from dynax.learning.record import Status

if TYPE_CHECKING:
    from dynax.learning.result import Fit

_MOST_ENTRIES = 36
"""An array with more entries than this gets one line."""

_ADVICE: dict[str, str] = {
    Status.LIMIT_REACHED: "Not converged. Raise max_iterations, or go on from fit.model.",
    Status.DECREASED: "Not converged: the steps tried lowered the likelihood. Use a smaller "
    "learning rate or float64.",
    Status.NON_FINITE: "Not converged: the likelihood or its gradient stopped being finite. "
    "The steps may be too large, or the likelihood may have no maximum.",
}


class Summary(str):
    """Text that shows as itself at a prompt and in a notebook, as well as in `print`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]
    return [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def _entries(model: Any) -> Iterator[tuple[str, np.ndarray | None, bool]]:
    """The label of each entry, its value or values, and whether it is fixed."""
    for name, parameter in named_arrays(model).items():
        fixed = parameter.fixed.array
        if fixed.size > _MOST_ENTRIES:
            yield f"{name} {fixed.shape}", None, False
            continue
        value = np.asarray(parameter)
        for index in np.ndindex(fixed.shape):
            if parameter.maker != "covariance" or len(index) < 2 or index[-2] >= index[-1]:
                yield name + (str(list(index)) if index else ""), value[..., *index], fixed[index]


def _one_fit(fit: "Fit") -> tuple[list[list[str]], list[list[str]]]:
    facts = [
        ["Status", fit.status],
        ["Iterations", str(fit.iterations)],
        ["Observations", str(fit.observations)],
        ["Parameters", str(len(Layout.of(fit.model).start))],
        ["Log-likelihood", f"{fit.log_likelihood:.4f}"],
    ]
    if priors(fit.model):
        facts.append(["Log-prior", f"{fit.log_prior:.4f}"])
    estimates = [
        [label, "see fit.params" if value is None else f"{value:.6g}", "fixed" * int(fixed)]
        for label, value, fixed in _entries(fit.model)
    ]
    return facts, [["Parameter", "Estimate"], *estimates]


def _many_fits(fit: "Fit") -> tuple[list[list[str]], list[list[str]]]:
    statuses = zip(*np.unique(fit.status, return_counts=True), strict=True)
    facts = [["Series", str(len(fit.status))], *([s.capitalize(), str(n)] for s, n in statuses)]
    if not fit.converged.any():
        return facts, []

    def spread(values: np.ndarray | None) -> list[str]:
        if values is None:
            return ["see fit.params"]
        return [f"{x:.6g}" for x in np.quantile(values[fit.converged], [0, 0.5, 1])]

    return facts, [
        ["Where converged", "Lowest", "Median", "Highest"],
        *([label, *spread(values)] for label, values, _ in _entries(fit.model)),
        ["Log-likelihood", *spread(np.asarray(fit.log_likelihood))],
    ]


def summarise(fit: "Fit") -> Summary:
    """How the search ended, and the estimates; of a batch, their range."""
    batched = np.ndim(fit.status) > 0
    facts, estimates = _many_fits(fit) if batched else _one_fit(fit)
    title = getattr(getattr(fit.model, "build", None), "__name__", type(fit.model).__name__)
    lines = [f"Fit of {title}", "", *_table(facts)]
    if estimates:
        lines += ["", *_table(estimates)]
    if not batched and fit.status in _ADVICE:
        lines += ["", _ADVICE[fit.status]]
    return Summary("\n".join(lines))
