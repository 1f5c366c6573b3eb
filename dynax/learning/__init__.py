"""Fitting a model's wrapped parameters to data."""
