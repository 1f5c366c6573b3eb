"""Distributions, parameter wrappers, result types and errors."""
