"""Each job as one would write it without mvjax. ``xp`` is jax.numpy, NumPy, PyTorch or CuPy."""

from typing import Any, NamedTuple

import numpy as np


class Parameters(NamedTuple):
    """The normals that the rows are drawn from, with equal priors."""

    means: Any
    covariances: Any
    whiteners: Any
    constants: Any  # −½ log|2πΣ|
    slopes: Any  # of the linear classifier that has the first class's covariance
    variances: Any


def parameters(d: int, k: int) -> Parameters:
    """Overlapping classes with their own correlations, in float64."""
    rng = np.random.default_rng(0)
    means = rng.standard_normal((k, d)) * 2 / np.sqrt(d)
    roots = np.eye(d) + rng.standard_normal((k, d, d)) / (3 * np.sqrt(d))
    covariances = roots @ roots.mT
    whiteners = np.tril(np.linalg.inv(np.linalg.cholesky(covariances)))
    constants = -np.linalg.slogdet(2 * np.pi * covariances)[1] / 2
    slopes = means @ np.linalg.inv(covariances[0])
    return Parameters(
        means, covariances, whiteners, constants, slopes, covariances.diagonal(0, 1, 2).copy()
    )


def log_density(xp: Any, X: Any, y: Any, p: Parameters, k: int = 0) -> Any:
    return p.constants[k] - (((X - p.means[k]) @ p.whiteners[k].T) ** 2).sum(1) / 2


def quadratic_scores(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    k = len(p.means)
    return xp.stack([log_density(xp, X, y, p, c) for c in range(k)], 1) - float(np.log(k))


def quadratic_scores_at_once(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    k, d = p.means.shape
    z = (X @ p.whiteners.reshape(k * d, d).T).reshape(-1, k, d) - (
        p.whiteners * p.means[:, None]
    ).sum(2)
    return p.constants - (z**2).sum(2) / 2 - float(np.log(k))


def quadratic_predict(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    return quadratic_scores(xp, X, y, p).argmax(1)


def linear_predict(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    return (X @ p.slopes.T - (p.slopes * p.means).sum(1) / 2).argmax(1)


def naive_bayes_predict(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    squares = (X * X) @ (1 / p.variances).T - 2 * X @ (p.means / p.variances).T
    return (squares + (p.means**2 / p.variances + xp.log(p.variances)).sum(1)).argmin(1)


def covariance(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    centred = X - X.mean(0)
    return centred.T @ centred / len(X)


def _within(xp: Any, X: Any, y: Any, k: int) -> tuple[Any, Any]:
    members = xp.stack([y == c for c in range(k)], 1) * xp.ones_like(X[:, :1])
    shares = members / members.sum(0)
    return shares, X - (shares.T @ X)[y]


def quadratic_fit(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    shares, centred = _within(xp, X, y, len(p.means))
    return xp.stack([(centred * share[:, None]).T @ centred for share in shares.T], 0)


def linear_fit(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    _, centred = _within(xp, X, y, len(p.means))
    return centred.T @ centred / len(X)


def naive_bayes_fit(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    shares, centred = _within(xp, X, y, len(p.means))
    return shares.T @ centred**2


def least_squares(xp: Any, X: Any, y: Any, p: Parameters) -> Any:
    centred = X - X.mean(0)
    return xp.linalg.solve(centred.T @ centred, centred.T @ (y * xp.ones_like(X[:, 0])))
