"""R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021).

Chains are split in two, which shows up a drift, and draws are replaced by the normal scores
of their ranks, which makes heavy tails harmless. Draws that never vary give NaN.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Draws = Float[np.ndarray, "chains draws"]

_FEWEST_DRAWS = 8


def _halves(draws: Draws) -> Draws:
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _normal_scores(draws: Draws) -> Draws:
    from scipy.special import ndtri  # Here, as it would slow down `import dynax`.

    _, which, counts = np.unique(draws, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts - 1) / 2  # Rejections make ties, which share a rank.
    return ndtri((ranks - 3 / 8) / (draws.size + 1 / 4))[which].reshape(draws.shape)


def _variances(draws: Draws) -> tuple[np.floating, np.floating]:
    """The variance within a chain, and that of all together."""
    within = draws.var(axis=1, ddof=1).mean()
    return within, within * (1 - 1 / draws.shape[1]) + draws.mean(axis=1).var(ddof=1)


def _scale_reduction(draws: Draws) -> float:
    within, overall = _variances(_normal_scores(draws))
    return float(np.sqrt(overall / within))


def _effective_size(draws: Draws) -> float:
    """By Geyer's rule: sums of two successive autocorrelations are positive and decrease."""
    length, (within, overall) = draws.shape[1], _variances(draws)
    if overall == 0:
        return np.nan
    spectrum = np.fft.rfft(draws - draws.mean(axis=1, keepdims=True), 2 * length)
    covariances = np.fft.irfft(np.mean(np.abs(spectrum) ** 2, axis=0))[:length] / length
    correlations = np.r_[1, 1 - (within - covariances[1:]) / overall]
    pairs = correlations[: (length - 1) // 2 * 2].reshape(-1, 2).sum(axis=1)
    used = np.argmax(np.r_[pairs[:-1] <= 0, True])
    time = 2 * np.minimum.accumulate(pairs[:used]).sum() - 1 + max(correlations[2 * used], 0)
    return draws.size / max(time, 1 / np.log10(draws.size))


class Convergence(NamedTuple):
    """How well chains agree about one number, and how many independent draws they are worth."""

    r_hat: float
    ess: float
    tail_ess: float
    """The effective size for the 5% and 95% quantiles, whichever is less."""

    @classmethod
    def of(cls, draws: Draws) -> Convergence:
        """That of some draws."""
        if draws.shape[1] < _FEWEST_DRAWS:
            return cls(np.nan, np.nan, np.nan)
        halves = _halves(draws)
        below = (halves <= level for level in np.quantile(draws, [0.05, 0.95]))
        with np.errstate(divide="ignore", invalid="ignore"):
            folded = np.abs(halves - np.median(halves))
            return cls(
                np.maximum(_scale_reduction(halves), _scale_reduction(folded)),
                _effective_size(_normal_scores(halves)),
                np.min([_effective_size(side.astype(float)) for side in below]),
            )
