"""Differentiable state-space inference in JAX."""

# Importing Equinox later, within a user's first jitted call, would make the second compile too.
import equinox  # noqa: F401
import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
