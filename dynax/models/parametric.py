"""Models that are functions of a few named parameters."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import paramax
from jaxtyping import PyTree

from dynax.core.data import Data, as_rows
from dynax.core.errors import InputError
from dynax.core.precision import cast
from dynax.models.base import StateSpaceModel
from dynax.models.linear_gaussian import LinearGaussian


class Parametric(StateSpaceModel, paramax.AbstractUnwrappable[StateSpaceModel]):
    """`build(**params)`, called whenever a verb needs the model. Make one with `parametric`."""

    params: dict[str, Any]
    build: Callable[..., StateSpaceModel] = eqx.field(static=True)
    settings: tuple[tuple[str, int | str], ...] = eqx.field(static=True)

    def built(self) -> StateSpaceModel:
        """What `build` returns, which may be parametric in turn."""
        model = self.build(**paramax.unwrap(self.params), **dict(self.settings))
        if not isinstance(model, StateSpaceModel):
            raise InputError(f"build must return a model, but returned {type(model).__name__}.")
        if paramax.contains_unwrappables(model.params if isinstance(model, Parametric) else model):
            raise InputError(
                "build returned a model with wrapped parameters, which fit could not reach. "
                "Wrap them in the call instead: dx.parametric(build, q=dx.positive(1.0))."
            )
        return model

    def unwrap(self) -> StateSpaceModel:
        """The model at the current parameters."""
        return paramax.unwrap(self.built())

    @property
    def has_guesses(self) -> bool:
        """Whether some starts are yet to be guessed from the data. A user's own never are."""
        return False

    def guessed(self, data: Data | list[Data]) -> Parametric:
        """The model with those guesses made from a concrete series. A list gives stacks."""
        return self

    def started_from(self, y: Any, inputs: Any = None) -> Parametric:
        """The model from which a fit to this series starts."""
        return self.guessed(as_rows(y, named_inputs(self, inputs))) if self.has_guesses else self

    def input_names(self) -> tuple[str, ...]:
        """The inputs that the model is known to read by name."""
        return model.input_names() if isinstance(model := self.built(), Parametric) else ()

    def check_values(self, inputs: PyTree | None = None, first_step: int = 0) -> None:
        """Ask what `build` returns, if that too knows the user's words for things."""
        if isinstance(model := self.built(), Parametric):
            model.check_values(inputs, first_step)
            traced = eqx.filter_eval_shape(_diffuse_states, cast(self, float))
            if (wandering := _diffuse_states(self)) != traced:
                raise InputError(
                    f"States {wandering} wander at these parameters, but build cannot see that "
                    "while they are traced. Give linear_sde its diffuse=, and write a damping "
                    "of 1 inside build."
                )

    def initial(self) -> Any:
        """That of the built model."""
        return self.unwrap().initial()

    def transition(self, x: PyTree, u: PyTree | None) -> Any:
        """That of the built model."""
        return self.unwrap().transition(x, u)

    def emission(self, x: PyTree, u: PyTree | None) -> Any:
        """That of the built model."""
        return self.unwrap().emission(x, u)


def _diffuse_states(model: Parametric) -> list[int]:
    plain: Any = model.unwrap()
    return list(plain.prior(float).diffuse) if isinstance(plain, LinearGaussian) else []


def named_inputs(model: Any, inputs: Any) -> Any:
    """A DataFrame as the dict of those columns that the model reads by name, if it reads any.

    A list has the inputs of each of many series.
    """
    each = inputs if type(inputs) is list else [inputs]
    are_frames = bool(each) and all(hasattr(frame, "columns") for frame in each)
    if not (are_frames and (names := getattr(model, "input_names", tuple)())):
        return inputs
    for frame in each:
        if missing := [name for name in names if name not in frame.columns]:
            raise InputError(f"inputs lacks the columns {missing}. It has {list(frame.columns)}.")
    dicts = [{name: frame[name] for name in names} for frame in each]
    return dicts if each is inputs else dicts[0]


def parametric(build: Callable[..., StateSpaceModel], /, **params: Any) -> Parametric:
    """A model whose matrices are functions of a few physical parameters.

    `build` gets the parameters by name, on their natural scale, and must be traceable
    by JAX. `fit` learns the wrapped ones. Python ints and strings stay static, so they
    can set shapes.

        def ar1(phi, q):
            return dx.LinearGaussian(F=phi, Q=q, H=1.0, R=0.0, P0=dx.stationary())

        model = dx.parametric(ar1, phi=dx.stable(0.5), q=dx.positive(1.0))
    """
    if not callable(build):
        raise InputError(f"build must be a function that returns a model, not {build!r}.")
    settings = {name: value for name, value in params.items() if isinstance(value, int | str)}
    numbers = {name: value for name, value in params.items() if name not in settings}
    return Parametric(numbers, build, tuple(sorted(settings.items())))
