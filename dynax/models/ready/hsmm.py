"""A hidden semi-Markov model that takes its shapes and its starts from the data."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from dynax.core.categorical import Categorical
from dynax.core.checks import check_count
from dynax.core.data import Data
from dynax.core.distributions import NegativeBinomial, Normal, Poisson
from dynax.core.errors import InputError
from dynax.core.modules import with_fields
from dynax.core.parameters import Parameter, positive, simplex
from dynax.models.discrete import clustering, relabelling
from dynax.models.discrete.clustering import Weights
from dynax.models.discrete.hsmm import HSMM, check_tail
from dynax.models.discrete.many_maxima import Random
from dynax.models.discrete.redrawing import Guessed, Redrawn, observed
from dynax.models.ready.hmm import UnstartedHMM, hmm
from dynax.models.starts import Start

_CONCENTRATION = 4
"""That of the negative binomial with which visits start: with a mode, but in no way sure of it."""


def _mean_visits(weights: Weights) -> Float[np.ndarray, " K"]:
    """From how fast each regime's autocovariance falls past lag 1, which noise does not touch."""
    shares = weights.mean(axis=0)
    power = np.abs(np.fft.rfft(weights - shares, 2 * len(weights) + 2, axis=0)) ** 2
    covariances = np.fft.irfft(power, axis=0)[1:]
    fallen = 1 - covariances / np.where(covariances[0] > 0, covariances[0], np.inf)
    lags = np.argmax(fallen > 0.4, axis=0)
    reach = 1 + lags / np.maximum(fallen[lags, np.arange(len(shares))], 0.4)
    return np.maximum(reach / (1 - shares), 1.5)


def _dwell(family: type, extra: Float[np.ndarray, " K"], lengths: int) -> Any:
    """A wrapped distribution with these means. A table has so many `lengths`."""
    if family is Poisson:
        return Poisson(positive(extra))
    if family is NegativeBinomial:
        spread = positive(np.full(len(extra), _CONCENTRATION))
        return NegativeBinomial(mean=positive(extra), concentration=spread)
    draws = np.arange(1, lengths + 1)
    logs = (_CONCENTRATION - 1) * np.log(draws) - _CONCENTRATION * draws / (1 + extra[:, None])
    table = np.exp(logs - logs.max(axis=1, keepdims=True))
    return Categorical(simplex(0.9 * table / table.sum(axis=1, keepdims=True) + 0.1 / lengths))


@dataclasses.dataclass(frozen=True)
class GuessedVisits(Guessed):
    """The starts of an `HMM` for the order of the visits, together with their lengths."""

    wanted: UnstartedHSMM

    draws = Redrawn.draws  # The spectral estimate is of an HMM.

    def _drawn(self, series: list[Data], random: Random) -> Any:
        """A start from clusters. The first keeps the values that the user gave."""
        weights, wanted = self._weights(series, random), self.wanted
        jumps = self._with_chain(self.model, np.ones(wanted.size), clustering.transitions(weights))
        jumps = self._with_emissions(jumps, observed(series), weights, random)
        extra = _mean_visits(weights) - 1
        if random is None:
            jumps = with_fields(jumps, **{name: getattr(self.model, name) for name in self.given})
        else:
            extra *= random.lognormal(sigma=0.3, size=len(extra))
        return HSMM(
            initial_probs=jumps.initial_probs,
            transition_matrix=jumps.transition_matrix,
            emissions=jumps.emissions,
            dwell=_dwell(wanted.dwell, extra, (wanted.max_dwell or 0) + wanted.geometric_tail),
            max_dwell=wanted.max_dwell,
            geometric_tail=wanted.geometric_tail,
        )

    def in_order(self, fitted: Any, series: list[Data]) -> Any:
        """From the lowest mean to the highest, unless what was given tells the regimes apart."""
        order = relabelling.by_mean(fitted.jumps)
        jumps = relabelling.renumbered(fitted.jumps, order)
        if not (self._is_symmetric(order) and relabelling.same_structure(fitted.jumps, jumps)):
            return fitted
        dwell = jax.tree.map(
            lambda parameter: relabelling.permuted(parameter, order),
            fitted.dwell,
            is_leaf=lambda node: isinstance(node, Parameter),
        )
        return with_fields(fitted, **vars(jumps), dwell=dwell)


class UnstartedHSMM(UnstartedHMM):
    """What `hsmm` returns. A fit, or `started_from`, makes an `HSMM` of it."""

    dwell: type = eqx.field(static=True)
    max_dwell: int | None = eqx.field(static=True)
    geometric_tail: bool = eqx.field(static=True)

    @property
    def is_truncated(self) -> bool:
        """That of the model to come."""
        return not self.geometric_tail and self.dwell is not Categorical

    @property
    def is_stationary(self) -> bool:
        """That of the model to come."""
        return isinstance(self.initial_probs, Start)

    def chain(self) -> dict[str, Any]:
        """Those of an `hmm`, but that no regime follows itself."""
        others = {"transition_matrix": simplex((1 - np.eye(self.size)) / (self.size - 1))}
        return super().chain() | (others if self.transition_matrix is None else {})

    def sized(self, series: list[Data]) -> GuessedVisits:
        """The shapes of the emissions come from all the data."""
        return GuessedVisits(**vars(super().sized(series)), wanted=self)


def hsmm(
    regimes: int,
    emissions: Any = Normal,
    *,
    dwell: type = NegativeBinomial,
    max_dwell: int | None = None,
    geometric_tail: bool = False,
    **options: Any,
) -> UnstartedHSMM:
    """A semi-Markov model for `dx.fit`, which tries several starts and sorts the regimes by mean.

    Args:
        regimes: How many.
        emissions: As in `dx.hmm`, and so are the further `options`.
        dwell: `dx.NegativeBinomial`, `dx.Poisson`, or `dx.Categorical` for a free table of the
            lengths up to `max_dwell`.
        max_dwell: As in `dx.HSMM`.
        geometric_tail: As in `dx.HSMM`. A table then has one more entry, for all longer visits.
    """
    if check_count(regimes, "regimes") < 2:
        raise InputError("regimes must be at least 2, as a visit ends in a move to another.")
    if not isinstance(dwell, type) or dwell not in (NegativeBinomial, Poisson, Categorical):
        raise InputError(
            f"dwell must be dx.NegativeBinomial, dx.Poisson or dx.Categorical, not {dwell!r}. For "
            "another distribution, or starts of your own, use dx.HSMM."
        )
    if (max_dwell := check_tail(max_dwell, geometric_tail)) is None and dwell is Categorical:
        raise InputError("A free table of dwell times needs max_dwell, the longest visit.")
    jumps = hmm(regimes, emissions, **options)
    model = with_fields(
        jumps, UnstartedHSMM, dwell=dwell, max_dwell=max_dwell, geometric_tail=geometric_tail
    )
    HSMM(**model.chain(), emissions=Normal(0.0, 1.0), dwell=Poisson(1.0), max_dwell=max_dwell)
    return model
