"""The method object that asks `fit` for EM."""

import equinox as eqx

from dynax.core.errors import InputError


class EM(eqx.Module):
    """Fit by expectation-maximisation: `dx.fit(model, y, method=dx.EM())`.

    No iteration can lower the likelihood. Where they become slow, `accelerate` extrapolates
    from them, and keeps the result only if it is better.
    """

    accelerate: bool = eqx.field(default=True, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if not isinstance(self.accelerate, bool):
            raise InputError(f"accelerate must be True or False, not {self.accelerate!r}.")
