"""The errors that dynax raises. Steps in their messages count from 0, like array rows."""


class InputError(ValueError):
    """A model, data set or option that cannot be used. The message names the argument."""


class InferenceError(ValueError):
    """Valid input on which a method breaks down. The message names the step."""
