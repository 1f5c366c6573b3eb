"""What the verbs return for a switching model."""

from typing import ClassVar

from dynax.core.arrays import AnyArray
from dynax.core.results import Moments, Posterior
from dynax.inference.evidence import Evidence


class SwitchingMoments(Moments):
    """Each regime's `probs` (T, K), and the state's `mean` and `cov` over all regimes."""

    probs: AnyArray

    labelled_fields: ClassVar[tuple[str, ...]] = ("mean", "probs")


class SwitchingPosterior(Posterior):
    """Each regime's `probs` (T, K) given the data, and the state's moments over all regimes.

    `interval` is that of a Gaussian with these moments.
    """

    probs: AnyArray

    labelled_fields: ClassVar[tuple[str, ...]] = ("mean", "probs")

    @classmethod
    def of(cls, moments: SwitchingMoments, evidence: Evidence) -> SwitchingPosterior:
        """The result of a pass."""
        return cls(moments.mean, moments.cov, evidence.log_likelihood, moments.probs)
