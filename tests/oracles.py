"""Deliberately naive answers, which share no code with dynax.

A problem is a dict of arrays in which F, Q, b, H, R and d all lead with time.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import dynax as dx

STEPWISE = ("F", "Q", "b", "H", "R", "d")


def random_covariance(rng, size, rank=None):
    root = rng.normal(size=(size, size + 2 if rank is None else rank))
    return root @ root.T / (size + 2)


def random_problem(seed, n, m, T, *, varying=(), missing=0.0, diagonal_R=False, rank_Q=None):
    """A stable model's arrays and some data. Only the names in `varying` lead with time."""
    rng = np.random.default_rng(seed)
    draws = {
        "F": lambda: 0.9 * np.linalg.qr(rng.normal(size=(n, n)))[0],
        "Q": lambda: random_covariance(rng, n, rank_Q),
        "b": lambda: rng.normal(size=n),
        "H": lambda: rng.normal(size=(m, n)),
        "R": lambda: rng.uniform(0.5, 2, m) if diagonal_R else random_covariance(rng, m),
        "d": lambda: rng.normal(size=m),
    }
    arrays = {
        name: np.stack([draw() for _ in range(T)]) if name in varying else draw()
        for name, draw in draws.items()
    }
    arrays |= {"m0": rng.normal(size=n), "P0": random_covariance(rng, n)}
    y = 2 * rng.normal(size=(T, m))
    y[rng.random((T, m)) < missing] = np.nan
    return arrays, y


def as_model(arrays, varying=(), diffuse=()):
    fields = {k: dx.per_step(v) if k in varying else v for k, v in arrays.items()}
    if diffuse:
        all_flat = len(diffuse) == len(arrays["m0"])
        fields["P0"] = dx.diffuse() if all_flat else dx.diffuse(diffuse, rest=fields["P0"])
    return dx.LinearGaussian(**fields)


def over_time(arrays, T, varying=(), xp=np):
    """Every stepwise array with a time axis, and every covariance as a symmetric matrix."""
    full = dict(arrays)
    for name in STEPWISE:
        value = xp.asarray(arrays[name])
        value = value if name in varying else xp.broadcast_to(value, (T, *value.shape))
        if name in ("Q", "R") and value.ndim == 2:
            value = value[:, :, None] * xp.eye(value.shape[1])[None]
        full[name] = value
    return full | {name: (full[name] + full[name].mT) / 2 for name in ("Q", "R", "P0")}


def dense_posterior(problem, y, diffuse=(), xp=np):
    """The log-likelihood, and the mean (T, n) and covariance (T, n, T, n) of the whole path.

    The joint Gaussian is written out and conditioned. Flat states are estimated by
    generalised least squares.
    """
    T, n = len(y), len(problem["m0"])
    block_diag = scipy.linalg.block_diag if xp is np else jax.scipy.linalg.block_diag
    proper = np.diag([float(i not in diffuse) for i in range(n)])
    shocks = block_diag(proper @ problem["P0"] @ proper, *problem["Q"][1:])
    rows = [xp.eye(n, n * T)]
    for t in range(1, T):
        rows.append(problem["F"][t] @ rows[-1] + xp.eye(n, n * T, n * t))
    path = xp.concatenate(rows)
    mean = path @ xp.concatenate([problem["m0"], problem["b"][1:].ravel()])
    cov = path @ shocks @ path.T

    seen = np.flatnonzero(~np.isnan(y).ravel())
    H = block_diag(*problem["H"])[seen]
    S = H @ cov @ H.T + block_diag(*problem["R"])[np.ix_(seen, seen)]
    residual = (y - problem["d"]).ravel()[seen] - H @ mean
    inverse = xp.linalg.inv(S)
    gain = cov @ H.T @ inverse
    mean, cov = mean + gain @ residual, cov - gain @ H @ cov
    misfit = residual @ inverse @ residual + xp.linalg.slogdet(S)[1] + len(seen) * np.log(2 * np.pi)
    if diffuse:
        flat = path[:, np.array(diffuse)]
        X = H @ flat
        information, pull, left = X.T @ inverse @ X, X.T @ inverse @ residual, flat - gain @ X
        estimate = xp.linalg.solve(information, pull)
        mean, cov = mean + left @ estimate, cov + left @ xp.linalg.solve(information, left.T)
        misfit += xp.linalg.slogdet(information)[1] - pull @ estimate
    return -misfit / 2, mean.reshape(T, n), cov.reshape(T, n, T, n)


def dense_smoother(problem, y, diffuse=(), xp=np):
    log_likelihood, mean, cov = dense_posterior(problem, y, diffuse, xp)
    return log_likelihood, mean, xp.einsum("titj->tij", cov)


def naive_filter(problem, y):
    """The textbook filter, in JAX: log-likelihood, filtered and predicted moments."""

    def step(carry, row):
        (mean, cov), (t, F, Q, b, H, R, d, y) = carry, row
        mean = jnp.where(t > 0, F @ mean + b, mean)
        cov = jnp.where(t > 0, F @ cov @ F.T + Q, cov)
        seen = ~jnp.isnan(y)
        H = H * seen[:, None]
        S = H @ cov @ H.T + jnp.where(jnp.outer(seen, seen), R, jnp.eye(len(y)))
        residual = jnp.where(seen, y - d, 0) - H @ mean
        gain = jnp.linalg.solve(S, H @ cov).T
        misfit = residual @ jnp.linalg.solve(S, residual) + jnp.linalg.slogdet(S)[1]
        after = cov - gain @ S @ gain.T
        filtered = mean + gain @ residual, (after + after.T) / 2
        return filtered, (-(misfit + seen.sum() * np.log(2 * np.pi)) / 2, filtered, (mean, cov))

    rows = jnp.arange(len(y)), *(problem[name] for name in STEPWISE), y
    terms, filtered, predicted = jax.lax.scan(step, (problem["m0"], problem["P0"]), rows)[1]
    return terms.sum(), filtered, predicted


def naive_smoother(problem, y):
    """The textbook Rauch-Tung-Striebel smoother: log-likelihood, means, covariances."""
    log_likelihood, filtered, predicted = jax.tree.map(np.array, naive_filter(problem, y))
    means, covs = filtered
    for t in reversed(range(len(y) - 1)):
        gain = np.linalg.solve(predicted[1][t + 1], problem["F"][t + 1] @ covs[t]).T
        means[t] += gain @ (means[t + 1] - predicted[0][t + 1])
        covs[t] += gain @ (covs[t + 1] - predicted[1][t + 1]) @ gain.T
    return log_likelihood, means, covs


def assert_close(got, want, tolerance=1e-9):
    """Leaf by leaf, relative to the leaf's largest entry or to 1."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.shape(a) == np.shape(b)
        scale = max(1, np.abs(np.nan_to_num(b, posinf=0, neginf=0)).max(initial=0))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def scalar_model(**changes):
    """F = H = Q = R = P0 = 1 and m0 = 0."""
    return dx.LinearGaussian(
        **{"F": 1.0, "H": 1.0, "Q": 1.0, "R": 1.0, "m0": 0.0, "P0": 1.0} | changes
    )
