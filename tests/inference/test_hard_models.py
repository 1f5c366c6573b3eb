"""Ill-conditioned models whose true answers were computed to 60 digits."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import dynax as dx

pytestmark = pytest.mark.slow

CASES = {
    p.stem: json.loads(p.read_text()) for p in sorted(Path(__file__).parent.glob("hard/*.json"))
}


def moment_errors(case, kind, posterior):
    """The largest errors, in true posterior standard deviations."""
    assert np.isfinite(posterior.mean).all() and np.isfinite(posterior.cov).all()
    means, covs = np.array(case[f"{kind}_means"]), np.array(case[f"{kind}_covs"])
    sd = np.maximum(np.sqrt(np.einsum("tii->ti", covs)), case["sd_floor"])
    return {
        "loglik": abs(float(posterior.log_likelihood) - case["loglik"]),
        "mean": np.max(abs(posterior.mean[case["steps"]] - means) / sd),
        "cov": np.max(abs(posterior.cov[case["steps"]] - covs) / (sd[:, :, None] * sd[:, None, :])),
    }


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name, case in CASES.items() for dtype in case["tolerance"]],
)
def test_filter_smoother_and_gradient_are_within_tolerance(name, dtype):
    case = CASES[name]
    tolerance = case["tolerance"][dtype]
    arrays = {k: np.array(case[k], float).astype(dtype) for k in ("F", "Q", "H", "R", "m0", "P0")}
    model, y = dx.LinearGaussian(**arrays), np.array(case["y"], float).astype(dtype)

    for kind, verb in (("filtered", dx.filter), ("smoothed", dx.smooth)):
        posterior = verb(model, y)
        assert posterior.mean.dtype == dtype
        for measure, error in moment_errors(case, kind, posterior).items():
            assert error <= tolerance[measure], (kind, measure)

    def scaled(factors):
        noise = {"Q": factors[0] * arrays["Q"], "R": factors[1] * arrays["R"]}
        return dx.log_likelihood(dx.LinearGaussian(**arrays | noise), y)

    with jax.enable_x64(dtype == "float64"):
        gradient = np.array(jax.jit(jax.grad(scaled))(np.ones(2, dtype)))
    truth = np.array([case["dloglik_dlogq"], case["dloglik_dlogr"]])
    assert np.max(abs(gradient - truth) / np.maximum(abs(truth), 1)) <= tolerance["grad"]
