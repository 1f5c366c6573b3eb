"""One of everything that format 1 can name. format_1.dynax holds these, and is never rewritten."""

import numpy as np

import dynax as dx
from dynax.core.precision import Precision
from dynax.inference.ensemble.ensemble import Ensemble
from dynax.inference.particle.cloud import Parents, Particles
from dynax.learning.mcmc.driver import Run
from dynax.learning.mcmc.samplers import Point

COV = np.array([[2.0, 0.5], [0.5, 1.0]])


def everything():
    wrapped = dx.LinearGaussian(
        F=dx.stable([[0.5, 0.2], [0.0, 0.3]]),
        Q=dx.covariance(COV, fixed=[[True, False], [False, False]]),
        H=dx.free([[1.0, 0.5]], fixed=[[True, False]], prior=dx.Normal(0.0, 2.0)),
        R=dx.per_step(dx.positive([1.0, 2.0, 3.0])),
        m0=dx.free([0.1, 0.2], prior=dx.MultivariateNormal(np.zeros(2), COV)),
        b=dx.simplex([0.25, 0.75]),
        d=dx.interval(np.float32(0.5), -1, 2),
        P0=dx.diffuse([0], rest=4.0),
    )
    structural = (
        dx.level(dx.positive(0.5))
        + dx.trend(0.0, dx.positive(0.1), damping=dx.interval(0.8, 0, 1))
        + dx.seasonal(3, variance=0.1)
        + dx.seasonal(7.5, 2, variance=0.2, name="weekly")
        + dx.cycle(9.0, damping=0.5, variance=0.3)
        + dx.regression(["price"], variance=0.01)
        + dx.regression(["heat"], coefficients=dx.free([2.0]), name="weather")
        + dx.noise(dx.positive(1.5))
    )
    ar = dx.stable([0.5, 0.0, 0.1], fixed=[False, True, False])
    seasonal = {"seasonal_ar": dx.stable([0.2]), "ma": dx.invertible([0.4]), "variance": 2.0}
    sensors = {"loadings": dx.free([[1.0], [2.0]]), "noise_variance": [1.0, 2.0]}
    moving = dx.constant_velocity(diffusion=0.5, dt="dt") + dx.noise(1.0)
    walk = dx.LinearGaussian(F=np.eye(2), Q=1.0, H=[[1.0, 0.0]], R=1.0, P0=dx.diffuse())
    return {
        "wrapped": wrapped,
        "structural": structural,
        "arima": dx.arima((3, 1, 1), (1, 0, 0, 2), ar=ar, **seasonal),
        "factors": dx.dynamic_factors(2, ar=dx.stable(0.5), variance=1.0, mean=0.0, **sensors),
        "motion": moving.with_start(m0=[1.0, 2.0], P0=COV),
        "sde": dx.linear_sde(-0.5, dx.positive(2.0), H=1.0, dt=0.5),
        "tree": dx.free({"a": 1.0, "b": [np.ones(2), "text"]}),
        "state": dx.Kalman().update(walk, dx.Kalman().init(walk), 3.0)[0],
    }


def sampled():
    """The types of format_1_sampled.dynax, which is never rewritten either."""
    values, log_weights, step = np.array([0.5, 1.5]), np.log([0.25, 0.75]), np.int32(3)
    parents = Parents(values - 1, log_weights, np.True_)
    return {
        "volatility": dx.stochastic_volatility(),
        "counts": dx.Poisson(2.0),
        "ensemble": Ensemble(np.ones(1), np.array([[-1.0], [1.0]]), step),
        "particles": Particles(
            values, log_weights, np.arange(2, dtype=np.int32), np.float64(1.6), step, (0,), parents
        ),
    }


def unnamed():
    """format_1_unnamed.dynax holds these as code, from before their classes were registered."""
    matrix = dx.simplex([[0.9, 0.1], [0.2, 0.8]])
    return {
        "hmm": dx.hmm(2, [dx.Gamma, dx.VonMises], transition_matrix=matrix),
        "hsmm": dx.hsmm(2, dx.Poisson),
        "factorial": dx.factorial_hmm(2, 3),
        "switching": dx.switching(2, 1),
        "state": dx.RegimeState(np.int32(1), np.ones(2)),
    }


def chains(model):
    """Draws of one number, at unconstrained positions 0 to 1. format_1_chains.dynax has some."""
    position, zeros = np.linspace(0, 1, 16).reshape(2, 8, 1), np.zeros((2, 8))
    run = Run(Point(position, zeros, zeros, None), zeros + 0.5, 0.0, 0.25, None)
    return dx.Chains(model, run, np.ones((2, 8, 3, 1)), Precision(np.dtype(float), True))
