"""A model and a network as one model, and their bound as its likelihood, for the usual search."""

import dataclasses
from typing import Any

import numpy as np
import paramax
from jaxtyping import Float, PyTree

from dynax.core.data import Data
from dynax.core.parameters import free
from dynax.inference.evidence import Evidence
from dynax.learning.amortised.method import Amortised
from dynax.learning.amortised.network import PosteriorNetwork
from dynax.learning.amortised.paths import Draws, Paths
from dynax.learning.layout import vector_of, with_vector
from dynax.models.base import StateSpaceModel


class Pair(StateSpaceModel):
    """`model`, with the weights of `posterior` as further parameters that come after its own."""

    model: StateSpaceModel
    posterior: PosteriorNetwork

    @classmethod
    def of(cls, model: StateSpaceModel, network: PosteriorNetwork) -> Pair:
        """The two, with the network's layers wrapped for learning."""
        return cls(model, dataclasses.replace(network, layers=free(network.layers)))

    def parted(self, x: Float[np.ndarray, " p"]) -> tuple[np.ndarray, PosteriorNetwork]:
        """The model's share of a vector of all the learned numbers, and the rest as a network."""
        own, weights = np.split(x, [-len(vector_of(self.posterior))])
        return own, paramax.unwrap(with_vector(self.posterior, weights))

    def initial(self) -> Any:
        """That of `model`."""
        return self.model.initial()

    def transition(self, x: PyTree, u: PyTree | None) -> Any:
        """That of `model`."""
        return self.model.transition(x, u)

    def emission(self, x: PyTree, u: PyTree | None) -> Any:
        """That of `model`."""
        return self.model.emission(x, u)

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Those of `model`."""
        self.model.check_values(inputs, first_step)


class Training(Amortised):
    """The method whose evidence, of a `Pair`, is the bound."""

    @classmethod
    def of(cls, method: Amortised) -> Training:
        """The one that draws as `method` would. The network is the pair's."""
        return cls(training_paths=method.training_paths, key=method.key)  # pyright: ignore

    def evidence(self, model: Any, data: Data) -> Evidence:
        """An unbiased estimate of the bound, as is its gradient."""
        draws = Draws(self.key_for(0), self.training_paths, True)
        return Paths(model.posterior, model.model, data).bound(draws)
