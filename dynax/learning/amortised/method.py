"""Amortised variational inference, as a method."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from dynax.core.arrays import AnyArray
from dynax.core.checks import check_count, check_key
from dynax.core.data import Data
from dynax.core.errors import InputError
from dynax.core.results import Moments
from dynax.inference.evidence import Evidence
from dynax.inference.method import Method
from dynax.inference.particle.cloud import weighted_moments
from dynax.inference.randomised import Randomised
from dynax.inference.variational.ascent import Bounded
from dynax.learning.amortised.network import PosteriorNetwork
from dynax.learning.amortised.paths import Draws, Paths
from dynax.models.base import StateSpaceModel


class AmortisedPosterior(Bounded, Moments):
    """The moments of paths from the network, and their estimate of the `lower_bound`."""

    timeless_fields = ("lower_bound",)

    lower_bound: AnyArray


class Amortised(Method, Randomised):
    """Variational inference by a network, which `fit` trains together with the model.

        fit = dx.fit(model, y, inference=dx.Amortised(), optimizer=optax.adam(1e-2), key=key)
        post = dx.smooth(fit.model, new_y, method=fit.inference)

    Args:
        hidden_size: The width of the network.
        training_paths: How many paths of each series a step of `fit` draws.
        smoothing_paths: How many `smooth` takes its moments from.
        key: The source of its draws, unless the verb is given one.
    """

    continuous_only = True
    is_bound: ClassVar[bool] = True
    resamples: ClassVar[bool] = True
    """Asks a fit for fresh draws at every step."""
    trains_network: ClassVar[bool] = True

    hidden_size: int = eqx.field(static=True)
    training_paths: int = eqx.field(static=True)
    smoothing_paths: int = eqx.field(static=True)
    key: PRNGKeyArray | None
    network: PosteriorNetwork | None
    """None until it has been trained."""

    def __init__(
        self,
        hidden_size: int = 32,
        *,
        training_paths: int = 2,
        smoothing_paths: int = 1000,
        key: PRNGKeyArray | None = None,
    ) -> None:
        self.hidden_size = check_count(hidden_size, "hidden_size")
        self.training_paths = check_count(training_paths, "training_paths")
        self.smoothing_paths = check_count(smoothing_paths, "smoothing_paths")
        self.key, self.network = None if key is None else check_key(key), None

    def with_network(self, network: PosteriorNetwork | None) -> Amortised:
        """The method with another network."""
        return eqx.tree_at(lambda method: method.network, self, network, is_leaf=_is_none)

    def _trained(self) -> PosteriorNetwork:
        if self.network is None:
            raise InputError(
                "This Amortised has not been trained. Give it to dx.fit as inference=, and then "
                "use method=fit.inference."
            )
        return self.network

    def _cannot_filter(self) -> InputError:
        return InputError(
            "Amortised reads the data backwards, so it offers only smooth and sample_posterior. "
            "To filter or forecast, use another method, such as dx.ParticleFilter(1000)."
        )

    def init(self, model: StateSpaceModel) -> Any:
        """Refused: each state is drawn with the later data in view."""
        raise self._cannot_filter()

    def predict(self, model: StateSpaceModel, state: Any, u: PyTree | None = None) -> Any:
        """Refused, like `init`."""
        raise self._cannot_filter()

    def update(self, model: StateSpaceModel, state: Any, y: Any, u: PyTree | None = None) -> Any:
        """Refused, like `init`."""
        raise self._cannot_filter()

    def smooth(self, model: StateSpaceModel, data: Data) -> tuple[AmortisedPosterior, Evidence]:
        """Each state given all the observations, as the network sees it."""
        network, count = self._trained(), self.smoothing_paths
        draws, weights = Draws(self.key_for(0), count, True), jnp.full(count, 1 / count)

        def moments(states: Array) -> Moments:
            return weighted_moments(states, weights.astype(states.dtype))

        found, bound = Paths(network, model, data).follow(draws, moments)
        return AmortisedPosterior(found.mean, found.cov, bound.log_likelihood), bound

    def sample_posterior(
        self, model: StateSpaceModel, data: Data, key: PRNGKeyArray, count: int
    ) -> tuple[PyTree, Evidence]:
        """Independent paths from the network: (count, T, n), or a pytree of such arrays."""
        posterior = Paths(self._trained(), model, data)
        paths, bound = posterior.follow(Draws(key, count, False), lambda x: x)
        paths = paths.swapaxes(0, 1)
        shaped = jax.vmap(jax.vmap(posterior.shaped))(paths)
        return paths if eqx.is_array(shaped) else shaped, bound


def _is_none(node: Any) -> bool:
    return node is None
