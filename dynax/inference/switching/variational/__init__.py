"""Variational inference in a switching linear model (Ghahramani and Hinton 2000).

The posterior is approximated by a chain of regimes times a linear-Gaussian chain of states.
Given either, the best other is exact inference in a model of the same kind: forward-backward
on the expected log-densities, or the Kalman smoother on the averaged equations.
"""
