"""Small-matrix algebra and loop drivers: the only code that knows about XLA."""
