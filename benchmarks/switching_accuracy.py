"""How well the collapsing filters and smoothers recover simulated regimes and states.

Run `python -m benchmarks.switching_accuracy` for the table in docs/switching.md.
"""

from typing import Any

import jax
import numpy as np

import dynax as dx

STEPS = 5000
SHAPES = {"F": (2, 2), "Q": (2, 2), "b": (2,), "H": (1, 2), "R": (1, 1), "d": (1,)}
VELOCITY, NOISE = [[1, 1], [0, 1]], np.array([[1 / 3, 1 / 2], [1 / 2, 1]])


def _model(**given: Any) -> dx.SwitchingLinearGaussian:
    """Everything switches, so that all the models share their compiled code."""
    given = {"b": 0, "H": [1, 0], "R": 1, "d": 0} | given
    full = {name: np.broadcast_to(given[name], (2, *shape)) for name, shape in SHAPES.items()}
    moves = [[0.95, 0.05], [0.05, 0.95]]
    return dx.SwitchingLinearGaussian(
        initial_probs=[0.5, 0.5], transition_matrix=moves, P0=1.0, **full
    )


MODELS = {
    "Manoeuvres": _model(F=VELOCITY, Q=[1e-3 * NOISE, NOISE]),
    "Switching drift": _model(F=0.7 * np.eye(2), Q=0.01 * np.eye(2), b=[[0.5, 0], [-0.5, 0]]),
    "MA(1), switching mean": _model(
        F=np.eye(2, k=1), Q=np.outer([1, 0.5], [1, 0.5]), R=0, d=[[1], [-1]]
    ),
}
METHODS = {
    "filter, `GPB(1)`": (dx.filter, dx.GPB(1)),
    "filter, `IMM()`": (dx.filter, dx.IMM()),
    "filter, `GPB(2)`": (dx.filter, dx.GPB(2)),
    "smooth, `IMM()`": (dx.smooth, dx.IMM()),
    "smooth, `GPB(2)`": (dx.smooth, dx.GPB(2)),
    'smooth, `GPB(2, smoother="kim")`': (dx.smooth, dx.GPB(2, smoother="kim")),
}


def _cell(verb: Any, method: Any, model: dx.SwitchingLinearGaussian) -> str:
    (regimes, x), y = dx.simulate(model, STEPS, key=jax.random.key(0))
    try:
        post = verb(model, y, method=method)
    except dx.InferenceError:
        return "overflows"
    error = np.sqrt(np.mean((post.mean - x)[:, 0] ** 2))
    claimed = np.sqrt(np.mean(post.cov[:, 0, 0]))
    return f"{np.mean(post.probs.argmax(1) == regimes):.1%}, {error:.2f} ({claimed:.2f})"


if __name__ == "__main__":
    print("| | " + " | ".join(MODELS) + " |\n|---" + "|---" * len(MODELS) + "|")
    for name, pair in METHODS.items():
        print(f"| {name} | " + " | ".join(_cell(*pair, model) for model in MODELS.values()) + " |")
