"""The errors that dynax raises. Steps in their messages count from 0, like array rows."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """A model, data set or option that cannot be used. The message names the argument."""


class InferenceError(ValueError):
    """Valid input on which a method breaks down. The message names the step."""


class TruncationError(InferenceError):
    """Visits longer than a semi-Markov model tracks could change the result."""


@contextlib.contextmanager
def naming(subject: str, hint: str = "") -> Iterator[None]:
    """Say, in any error raised inside, what it is about."""
    try:
        yield
    except (InputError, InferenceError) as error:
        raise type(error)(f"{subject}: {error}{hint}") from None


def naming_series(number: int) -> contextlib.AbstractContextManager:
    """`naming` one of many series."""
    return naming(f"Series {number}")
