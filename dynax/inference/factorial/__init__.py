"""Approximate inference for factorial models, one chain at a time."""
