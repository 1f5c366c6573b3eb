"""The Kalman passes in covariances, for the steps at which those provably lose few digits.

A step in covariances is a few matrix products, several times cheaper than a step on square
roots. But it subtracts. So the square-root passes take the start of a series, until a flat or
huge prior is spent and the covariance is well conditioned, and the steps in covariances take
the rest. Each of these checks how much cancelled in it. If any lost more than a quarter of its
digits, their answer is dropped and the square-root passes run on. A batch in lanes
hands over, and falls back, as one.

`run_forward` and `run_round_trip` are drivers like the plain ones, and give the same answers.
"""

from dynax.inference.gaussian.shortcut.handover import run_forward, run_round_trip

__all__ = ["run_forward", "run_round_trip"]
