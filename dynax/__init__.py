"""Differentiable state-space inference in JAX."""

# Importing Equinox later, within a user's first jitted call, would make the second compile too.
import equinox  # noqa: F401
import jax as _jax
import lazy_loader

# Whether the float64 numbers being traced were given in float32. A new context changes the key of
# every `jit`, so this too cannot wait for the modules in `numerics` that use it.
_widened = _jax.make_user_context(False)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
