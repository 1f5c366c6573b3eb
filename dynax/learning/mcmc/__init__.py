"""Particle MCMC (Andrieu, Doucet and Holenstein 2010): the posterior of the wrapped parameters.

A compiled `samplers.advance` takes each chain through a few iterations. Python supplies its
jumps, so the same compiled code starts the chains, measures the posterior and samples it.
"""
