"""Particle methods, which hold the state as a weighted sample (Gordon et al. 1993).

At each step the particles move by the model's transition, and each is weighted by the
density that it gives the observation. The mean of those densities estimates the step's
likelihood, and their product over time is unbiased. When few particles hold most of the
weight, they are resampled: heavy ones are copied and light ones dropped.
"""
