"""Distributions, with NumPyro's `sample(key)` and `log_prob(value)`.

The families are here. Those made of other distributions, `mixture.Mixture` and
`independent.Independent`, build on `core.masking`, which builds on the families.
"""

from dynax.core.distributions.circular import VonMises
from dynax.core.distributions.continuous import Gamma, StudentT
from dynax.core.distributions.counts import Bernoulli, NegativeBinomial, Poisson
from dynax.core.distributions.gaussian import MultivariateNormal, Normal
from dynax.core.distributions.spline import SplineDensity

__all__ = [
    "Bernoulli",
    "Gamma",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "SplineDensity",
    "StudentT",
    "VonMises",
]
