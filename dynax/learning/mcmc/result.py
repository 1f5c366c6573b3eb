"""Draws from a posterior, and whether they can be trusted."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.precision import Precision
from dynax.learning.chunks import on_device
from dynax.learning.entries import by_name, is_fixed, learned_entries, values_at
from dynax.learning.layout import named_arrays, with_vector
from dynax.learning.mcmc.convergence import Convergence
from dynax.learning.mcmc.driver import Run
from dynax.learning.positions import raw_at
from dynax.learning.summary import Summary, title_of
from dynax.models.base import StateSpaceModel

_USABLE, _AMPLE = (1.05, 100), (1.01, 400)
"""The highest R-hat and the lowest effective size of each standard."""

_TOO_NOISY = 2.0
"""With more noise than this in the log-likelihood, more particles pay for themselves."""

_RARELY = 0.05


class MixingWarning(RuntimeWarning):
    """Chains disagree or have hardly moved, so their draws do not represent the posterior."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Chains:
    """What `mcmc` returns. Draws lead with (chains, draws), and leave out the warm-up."""

    _model: StateSpaceModel
    _run: Run
    _paths: PyTree
    _precision: Precision

    def _export(self, array: AnyArray) -> AnyArray:
        array = array.astype(self._precision.dtype)[()]
        return array if self._precision.on_host else on_device(array)

    @functools.cached_property
    def _values(self) -> Float[np.ndarray, "chains draws entries"]:
        return values_at(self._model, raw_at(self._model, self._run.points.position.astype(float)))

    @functools.cached_property
    def _convergence(self) -> Float[np.ndarray, "3 entries"]:
        found = np.full((3, self._values.shape[-1]), np.nan)
        for place in np.flatnonzero(~is_fixed(self._model)):
            found[:, place] = Convergence.of(self._values[..., place])
        return found

    @property
    def params(self) -> dict[str, Any]:
        """The draws on their natural scale, named as in `Fit.params`."""
        return by_name(self._model, self._values, self._export)

    @property
    def paths(self) -> Any:
        """The state path of each draw, (chains, draws, T, n), if `paths=True` was passed.

        For `Sequences` it is a list, with such an array for each series.
        """
        return self._paths if self._precision.on_host else on_device(self._paths)

    @property
    def r_hat(self) -> dict[str, Any]:
        """The rank-normalised split R-hat, which nears 1 as chains agree. NaN where fixed."""
        return by_name(self._model, self._convergence[0], self._export)

    @property
    def ess(self) -> dict[str, Any]:
        """How many independent draws all the chains are worth, for the bulk of the posterior."""
        return by_name(self._model, self._convergence[1], self._export)

    @property
    def tail_ess(self) -> dict[str, Any]:
        """The same, for the 5% and 95% quantiles."""
        return by_name(self._model, self._convergence[2], self._export)

    @property
    def acceptance(self) -> Float[AnyArray, " chains"]:
        """The share of its proposals that each chain took."""
        return self._export(self._run.acceptance.mean(axis=1))

    @property
    def log_likelihood(self) -> Float[AnyArray, "chains draws"]:
        """The estimate that each draw holds. Under `ParticleGibbs`, that of `y` and the path."""
        return self._export(self._run.points.log_likelihood)

    @property
    def noise(self) -> float:
        """The standard deviation of the log-likelihood's estimate, where the chains ended."""
        return self._run.noise

    @property
    def renewal(self) -> float | None:
        """The share of `ParticleGibbs` sweeps that changed the state least often changed."""
        return self._run.renewal

    @property
    def mixed(self) -> bool:
        """Whether every R-hat is at most 1.05 and every effective size at least 100."""
        return not self._short_of(_USABLE) and not self._paths_stick

    def model_at(self, chain: int, draw: int) -> Any:
        """The wrapped model of one draw, for any verb."""
        position = self._run.points.position[chain, draw]
        model = with_vector(self._model, raw_at(self._model, position))
        return model if self._precision.on_host else on_device(model)

    def to_dict(self) -> dict[str, dict[str, np.ndarray]]:
        """The groups that `arviz.from_dict` reads, with any paths named from "states"."""
        arrays, run = named_arrays(self._model), self._run
        posterior = by_name(arrays, self._values, np.array)
        for keys, leaf in jax.tree.leaves_with_path({"states": self._paths}):
            name = jax.tree_util.keystr(keys, simple=True, separator=".")
            posterior[name + "_" * (name in posterior)] = leaf
        statistics = {"lp": run.points.log_density, "acceptance_rate": run.acceptance}
        return {"posterior": posterior, "sample_stats": jax.tree.map(np.array, statistics)}

    @property
    def _paths_stick(self) -> bool:
        return self.renewal is not None and self.renewal < _RARELY

    def _short_of(self, standard: tuple[float, int]) -> str:
        """The entries that do not meet a standard, as a list to read."""
        r_hat, sizes = self._convergence[0], self._convergence[1:].min(axis=0)
        meets = (r_hat <= standard[0]) & (sizes >= standard[1])
        labels = [e.label for e in learned_entries(self._model) if not meets[e.place]]
        return ", ".join(labels[:6]) + (f" and {len(labels) - 6} more" if labels[6:] else "")

    def notes(self) -> Iterator[str]:
        """Each thing that is amiss, and what to do about it."""
        wanted = "R-hat is above {} or an effective size below {}"
        if names := self._short_of(_USABLE):
            yield (
                f"The chains have not mixed, so do not use these draws: {wanted.format(*_USABLE)} "
                f"for {names}. Raise warmup and num_samples."
            )
        elif names := self._short_of(_AMPLE):
            yield f"The figures are rough: {wanted.format(*_AMPLE)} for {names}. Raise num_samples."
        if self._paths_stick:
            yield (
                f"The paths have not mixed: one state changed in only {self.renewal:.1%} of the "
                "sweeps. Use more particles, or leave out method= for the marginal sampler."
            )
        if self._run.undefined:
            yield (
                f"The likelihood was NaN for {100 * self._run.undefined:.2g}% of the proposals. "
                "They were rejected, so the posterior leaves out wherever the model breaks down."
            )
        if self.noise > _TOO_NOISY:
            more = f"about {self.noise**2:.0f} times as many" if self.noise < np.inf else "far more"
            yield (
                f"The likelihood is too noisy: its log varies by {self.noise:.2g} between runs, so "
                f"chains stick at lucky estimates. Use {more} particles to bring that near 1."
            )

    def summary(self) -> Summary:
        """The posterior of each parameter, and in plain words anything that is amiss."""
        chains, draws = self._run.acceptance.shape
        rates = self._run.acceptance.mean(axis=1)
        facts = [
            ["Chains", str(chains)],
            ["Draws in each", str(draws)],
            ["Acceptance", f"{rates.min():.0%} to {rates.max():.0%}"],
            ["Log-likelihood noise", f"{self.noise:.2f}"]
            if self.renewal is None
            else ["Least renewal of a state", f"{self.renewal:.0%}"],
        ]
        rows = [["Parameter", "Mean", "Std. dev.", "2.5%", "97.5%", "R-hat", "ESS", "Tail ESS"]]
        for label, place, _ in learned_entries(self._model):
            values, (r_hat, *sizes) = self._values[..., place], self._convergence[:, place]
            numbers = values.mean(), values.std(), *np.quantile(values, [0.025, 0.975])
            cells = [*(f"{x:.4g}" for x in numbers), f"{r_hat:.3f}", *(f"{n:.0f}" for n in sizes)]
            rows.append([label, *cells])
        return Summary.of(f"Posterior of {title_of(self._model)}", [facts, rows], self.notes())

    def __repr__(self) -> str:
        return str(self.summary())
