"""A fit as a table to read."""

import collections
import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dynax.learning.entries import Entry, distinct_entries
from dynax.learning.layout import named_arrays, named_parameters, priors
from dynax.learning.record import Status
from dynax.learning.uncertainty import Caveat
from dynax.models.ready.sums import Sum

if TYPE_CHECKING:
    from dynax.learning.result import Fit

_MOST_ENTRIES = 36
"""An array with more entries than this gets one line."""

_ADVICE: dict[str, str] = {
    Status.COLLAPSED: "Not converged: a state's variance collapsed onto a few values, where the "
    "likelihood has no maximum. Try restarts, fewer states, or a prior or a bound on the variance.",
    Status.LIMIT_REACHED: "Not converged. Raise max_iterations, or go on from fit.model.",
    Status.DECREASED: "Not converged: the steps tried lowered the likelihood. Use a smaller "
    "learning rate or float64.",
    Status.NON_FINITE: "Not converged: the likelihood or its gradient stopped being finite. "
    "The steps may be too large, or the likelihood may have no maximum.",
}

_TRAINING_ADVICE = (
    "A network trains for all of max_iterations. If fit.history is still rising, go on from "
    "fit.model, with inference=fit.inference."
)

_CAVEATS = {
    Caveat.BOUNDARY: "boundary: the estimate is at an edge of its range, where a standard error "
    "means nothing. The other errors take it as known.",
    Caveat.NOT_IDENTIFIED: "not identified: the likelihood does not measurably fall as this "
    "changes, alone or with others. Fix one of them, or give it a prior.",
}

Table = list[list[str]]


class Errors(NamedTuple):
    """The uncertainty of each entry of the wrapped arrays."""

    stderr: np.ndarray
    interval: np.ndarray
    caveats: np.ndarray


class Summary(str):
    """Text that shows as itself at a prompt and in a notebook, as well as in `print`."""

    __slots__ = ()

    @classmethod
    def of(cls, title: str, tables: list[Table], notes: Iterator[str]) -> Summary:
        """The title, the tables that have more than a heading, and the notes as paragraphs."""
        blocks = [_table_lines(rows) for rows in tables if len(rows) > 1]
        blocks += [textwrap.wrap(note, 88) for note in notes]
        return cls("\n\n".join([title, *map("\n".join, blocks)]))

    def __repr__(self) -> str:
        return str(self)


def _table_lines(rows: Table) -> list[str]:
    """The rows, with their columns aligned."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]
    return [
        "   ".join(
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=False)]
        ).rstrip()
        for row in rows
    ]


def _rows(fit: Fit, cells: Callable[[Entry], list[str]]) -> Iterator[list[str]]:
    """A row for each entry, or just one for a large array."""
    arrays, wrappers = named_arrays(fit.model), named_parameters(fit.model)
    for name, array in distinct_entries(fit.model).items():
        mask, is_weights = arrays[name].fixed, fit.is_bound and name not in wrappers
        if mask.array.size > (1 if is_weights else _MOST_ENTRIES):
            yield [f"{name} {mask.shape}", "see fit.params"]
        else:
            yield from ([entry.label, *cells(entry)] for entry in array)


def _scores(fit: Fit) -> dict[str, Any]:
    """How well the model fits, under the names that the numbers deserve."""
    if fit.is_bound:
        return {"Lower bound": fit.lower_bound}
    return {"Log-likelihood": fit.log_likelihood, "AIC": fit.aic, "BIC": fit.bic}


def _one_fit(fit: Fit, values: np.ndarray, errors: Errors | None) -> tuple[Table, Table]:
    reached, *criteria = ([name, f"{score:.4f}"] for name, score in _scores(fit).items())
    facts = [
        ["Status", fit.status],
        ["Iterations", str(fit.iterations)],
        ["Observations", str(fit.observations)],
        ["Parameters", str(fit.num_params)],
        reached,
        *([["Log-prior", f"{fit.log_prior:.4f}"]] if priors(fit.model) else []),
        *criteria,
    ]

    def cells(entry: Entry) -> list[str]:
        estimate = f"{values[entry.place]:.6g}"
        if entry.fixed or errors is None:
            return [estimate, "fixed" * entry.fixed]
        if caveat := errors.caveats[entry.place]:
            return [estimate, caveat]
        numbers = errors.stderr[entry.place], *errors.interval[:, entry.place]
        return [estimate, *(f"{number:.6g}" for number in numbers)]

    titles = [] if errors is None else ["Std. error", "2.5%", "97.5%"]
    return facts, [["Parameter", "Estimate", *titles], *_rows(fit, cells)]


def _many_fits(fit: Fit, values: np.ndarray, errors: Errors | None) -> tuple[Table, Table]:
    statuses = zip(*np.unique(fit.status, return_counts=True), strict=True)
    facts = [["Series", str(len(fit.status))], *([s.capitalize(), str(n)] for s, n in statuses)]
    if not fit.converged.any():
        return facts, []

    def spread(values: Any) -> list[str]:
        return [f"{x:.6g}" for x in np.quantile(np.asarray(values)[fit.converged], [0, 0.5, 1])]

    def cells(entry: Entry) -> list[str]:
        estimates = spread(values[:, entry.place])
        if entry.fixed or errors is None:
            return [*estimates, "fixed" * entry.fixed]
        stderr = errors.stderr[fit.converged, entry.place]
        known = stderr[~np.isnan(stderr)]
        caveats = collections.Counter(errors.caveats[fit.converged, entry.place].tolist())
        counts = ", ".join(f"{count} {caveat}" for caveat, count in caveats.items() if caveat)
        return [*estimates, f"{np.median(known):.6g}" if len(known) else "", counts]

    titles = [] if errors is None else ["Median std. error"]
    return facts, [
        ["Where converged", "Lowest", "Median", "Highest", *titles],
        *_rows(fit, cells),
        *([name, *spread(score)] for name, score in _scores(fit).items()),
    ]


def _notes(fit: Fit, errors: Errors | None) -> Iterator[str]:
    if getattr(fit.inference, "trains_network", False) and fit.status == Status.LIMIT_REACHED:
        yield _TRAINING_ADVICE
    elif not np.ndim(fit.status) and fit.status in _ADVICE:
        yield _ADVICE[fit.status]
    if fit.is_bound:
        yield (
            "The fit maximised a lower bound on the log-likelihood. The gap between the two is "
            "not known, so there are no standard errors, AIC or BIC."
        )
        return
    if count := fit.diffuse_states:
        yield (
            f"The model has {count} diffuse state{'s' * (count > 1)}. Its log-likelihood, AIC and "
            "BIC compare only with those of models that have as many."
        )
    if errors is None:
        yield "Standard errors are left out for so many parameters. See fit.stderr."
        return
    yield from (text for caveat, text in _CAVEATS.items() if (errors.caveats == caveat).any())
    if priors(fit.model):
        yield "Estimates and errors are those of the posterior at its mode."


def title_of(model: Any) -> str:
    """What to call the model."""
    if isinstance(model, Sum):
        return " + ".join(model.parts)
    return getattr(getattr(model, "build", None), "__name__", type(model).__name__)


def summarise(fit: Fit, values: np.ndarray, errors: Errors | None) -> Summary:
    """How the search ended, and the estimates; of a batch, their range."""
    facts, estimates = (_many_fits if np.ndim(fit.status) else _one_fit)(fit, values, errors)
    return Summary.of(f"Fit of {title_of(fit.model)}", [facts, estimates], _notes(fit, errors))
