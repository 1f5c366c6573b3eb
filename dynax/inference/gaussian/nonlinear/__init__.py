"""Gaussian filters for nonlinear models: ways to linearise in front of the one Gaussian step."""
