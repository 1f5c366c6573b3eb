"""Races on a radar that measures range and bearing, and on the Lorenz-96 ring."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import kalman_py
import numpy as np
from dynamax import nonlinear_gaussian_ssm as nlgssm
from filterpy.kalman import EnsembleKalmanFilter
from jaxtyping import Array

import dynax as dx
from benchmarks.race import Race, Runner

F = np.eye(4) + 0.1 * np.eye(4, k=2)
Q = 0.01 * np.kron([[0.1**3 / 3, 0.1**2 / 2], [0.1**2 / 2, 0.1]], np.eye(2))
R, M0, P0 = np.diag([0.25, 1e-4]), np.array([500.0, 200.0, 1.0, 0.5]), np.eye(4)


def _move(x: Array, _: Any = None) -> Array:
    return F @ x


def _sense(x: Array, _: Any = None) -> Array:
    return jnp.array([jnp.sqrt(x[0] ** 2 + x[1] ** 2), jnp.arctan2(x[1], x[0])])


def _radar(Q: Any = Q, R: Any = R) -> dx.NonlinearGaussian:
    """It starts one step after `M0` and `P0`, from which kalman-py predicts first."""
    return dx.NonlinearGaussian(f=_move, Q=Q, h=_sense, R=R, m0=F @ M0, P0=F @ P0 @ F.T + Q)


def _by_dynamax(kind: str, verb: str, model: dx.NonlinearGaussian, y: Array) -> Any:
    params = nlgssm.ParamsNLGSSM(model.m0, model.P0, _move, model.Q, _sense, model.R)
    if kind == "EKF":
        return getattr(nlgssm, f"extended_kalman_{verb}")(params, y)
    return getattr(nlgssm, f"unscented_kalman_{verb}")(params, y, nlgssm.UKFHyperParams(1, 2, 0))


def _track(length: int) -> Array:
    return jnp.asarray(dx.simulate(_radar(), length, key=jax.random.key(0))[1])


def _means(kind: str, smooth: bool, length: int) -> dict[str, Runner]:
    model, y, method = _radar(), _track(length), getattr(dx, kind)()
    peers = {"EKF": kalman_py.ExtendedKalmanFilter, "UKF": kalman_py.UnscentedKalmanFilter}
    peer, verb = peers[kind](_move, _sense, Q, R, M0, P0), dx.smooth if smooth else dx.filter

    def by_kalman_py() -> Array:
        filtered = peer.filter(y, 0.1, backend="jax")
        return (peer.smooth(filtered) if smooth else filtered).means

    @jax.jit
    def by_dynamax(y: Array) -> Array:
        post = _by_dynamax(kind, "smoother" if smooth else "filter", model, y)
        return post.smoothed_means if smooth else post.filtered_means

    return {
        "dynax": lambda: verb(model, y, method=method).mean,
        "kalman-py": by_kalman_py,
        "dynamax": partial(by_dynamax, y),
    }


def _likelihoods(kind: str) -> dict[str, Any]:
    return {
        "dynax": lambda model, y: dx.log_likelihood(model, y, method=getattr(dx, kind)()),
        "dynamax": lambda model, y: _by_dynamax(kind, "filter", model, y).marginal_loglik,
    }


def _gradient(kind: str, length: int) -> dict[str, Runner]:
    def runner(log_likelihood: Any) -> Runner:
        def of_scales(scales: Array, y: Array) -> Array:
            return log_likelihood(_radar(scales[0] * Q, scales[1] * R), y)

        return partial(jax.jit(jax.grad(of_scales)), jnp.array([2.0, 2.0]), _track(length))

    return {name: runner(each) for name, each in _likelihoods(kind).items()}


def _batch(kind: str, count: int, length: int) -> dict[str, Runner]:
    ys = jnp.asarray(dx.simulate(_radar(), [length] * count, key=jax.random.key(0))[1])
    return {
        name: partial(jax.jit(jax.vmap(partial(each, _radar()))), ys)
        for name, each in _likelihoods(kind).items()
    }


def _ring(x: Any, _: Any = None) -> Any:
    xp = x.__array_namespace__()
    return x + 0.01 * ((xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x + 8)


def _ensemble(n: int, members: int, length: int) -> dict[str, Runner]:
    """The two draw different numbers, so only the size of the last mean is compared."""
    m0, key = np.random.default_rng(0).normal(2, 3, n), jax.random.key(0)
    model = dx.NonlinearGaussian(f=_ring, Q=0.01, h=lambda x, _: x, R=1.0, m0=m0, P0=1.0)
    y, method = dx.simulate(model, length, key=key)[1], dx.EnKF(members, key=jax.random.key(1))

    def by_filterpy() -> float:
        peer = EnsembleKalmanFilter(m0, np.eye(n), n, 0.01, members, lambda x: x, _ring)
        peer.Q *= 0.01
        for observation in y:
            peer.update(observation)
            last = np.std(peer.x)
            peer.predict()
        return last

    return {
        "dynax": lambda: np.std(dx.filter(model, y, method=method).mean[-1]),
        "filterpy": by_filterpy,
    }


# dynamax adds 1e-9 to each variance that it inverts, which shows beside R's 1e-4.
RACES = [
    *(
        Race(
            f"{kind}{what}, range and bearing, n=4{size}", target, partial(make, kind, *rest), 1e-4
        )
        for kind in ("EKF", "UKF")
        for what, size, target, make, *rest in [
            ("", " T=5,000", 3, _means, False, 5000),
            (" smoother", " T=4,999", 2, _means, True, 4999),
            (" gradient", " T=5,000", 5, _gradient, 5000),
            (" log-likelihood", ", 509 series of T=200", 2, _batch, 509, 200),
        ]
    ),
    Race("EnKF, Lorenz-96, n=40, 100 members, T=200", 2, partial(_ensemble, 40, 100, 200), 0.1),
]
