"""How far a float32 result is from the answer in NumPy's float64.

Each function gives the worst error of any entry, as a share of the size that its rounding has.
"""

from typing import Any

import numpy as np

from mvjax.bench.jobs import Job
from mvjax.bench.samples import Sample
from mvjax.moments import Moments


def error(job: Job, actual: Any, sample: Sample, repeats: int) -> float:
    """The error of a job's result on ``repeats`` copies of a sample.

    Scores are checked in the first, the middle and the last copy. Rows that are not finite must
    all have NaN, or the label −1.
    """
    X, y, targets, weights, means, covariances = sample
    if job.is_fit:
        X = np.c_[X, targets] if job.kind == "least_squares" else X
        weights = np.ones(len(X)) if weights is None else weights.astype(float)
        kept = weights != 0
        return moments_error(actual, X[kept].astype(float), y[kept], weights[kept], repeats)
    actual, finite = actual.reshape(repeats, len(X), *actual.shape[1:]), np.isfinite(X).all(1)
    unscorable = actual[:, ~finite]
    if not (unscorable == -1 if job.output == "labels" else np.isnan(unscorable)).all():
        return np.inf
    covariances = covariances * (np.eye(X.shape[1]) if job.kind == "naive_bayes" else np.ones(1))
    copies = sorted({0, repeats // 2, repeats - 1})
    actual = np.concatenate([actual[copy, finite] for copy in copies])
    X = np.tile(X[finite].astype(float), (len(copies), 1))
    return scoring_error(job, actual, X, means.astype(float), covariances)


def squared_distances(X: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Each row's squared Mahalanobis distance to each mean, under one covariance or one each."""
    whiteners = np.linalg.inv(np.linalg.cholesky(covariances))
    if len(whiteners) == len(means):
        pairs = zip(means, whiteners, strict=True)
        return np.stack([np.square((X - mean) @ W.T).sum(1) for mean, W in pairs], 1)
    z, centres = (X - means[0]) @ whiteners[0].T, (means - means[0]) @ whiteners[0].T
    return np.square(z).sum(1)[:, None] - 2 * z @ centres.T + np.square(centres).sum(1)


def scoring_error(
    job: Job, actual: np.ndarray, X: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> float:
    """The error of a job's output under equally likely normals, for finite rows ``X``."""
    if job == Job("linear", "scores"):
        slopes = np.linalg.solve(covariances[0], means.T).T
        expected = X @ slopes.T - (slopes * means).sum(1) / 2 - np.log(len(means))
        units = np.sqrt(covariances[0].diagonal())
        lengths = np.linalg.norm(X / units, axis=1)[:, None] + np.linalg.norm(means / units, axis=1)
        return _worst(actual - expected, 1 + lengths * np.linalg.norm(slopes * units, axis=1))
    distances = squared_distances(X, means, covariances)
    constants = -np.linalg.slogdet(2 * np.pi * covariances)[1] / 2 - np.log(len(means))
    scores, sizes = constants - distances / 2, 1 + np.abs(constants) + distances / 2
    best, least_size = scores.max(1, keepdims=True), sizes.min(1, keepdims=True)
    log_proba = scores - best - np.log(np.exp(scores - best).sum(1, keepdims=True))
    match job.output:
        case "scores":
            return _worst(actual.reshape(scores.shape) - scores, sizes)
        case "distances":
            return _worst(actual.reshape(scores.shape) - distances, 1 + distances)
        case "log_proba":
            return _worst(actual - log_proba, sizes)
        case "proba":
            return _worst(actual - np.exp(log_proba), least_size)
    if not ((actual >= 0) & (actual < len(means))).all():
        return np.inf
    # A label may differ only where the two classes' scores are equal to within rounding.
    return _worst(best - np.take_along_axis(scores, actual[:, None], 1), least_size)


def moments_error(
    actual: Moments, X: np.ndarray, labels: np.ndarray, weights: np.ndarray, repeats: int
) -> float:
    """The error of the moments of ``repeats`` copies of the finite rows ``X``."""
    k, d = np.size(actual.weight), X.shape[1]
    members = (labels[:, None] == np.arange(k)) * weights[:, None] * repeats
    weight = members.sum(0)
    means = members.T @ X / weight[:, None]
    centred = X - means[labels]
    groups = members.sum(1, keepdims=True) if actual.pooled else members
    scatter = np.stack([(centred * w[:, None]).T @ centred for w in groups.T])
    squares = scatter.diagonal(0, 1, 2)
    sizes = np.sqrt(squares[:, :, None] * squares[:, None, :])
    if actual.diagonal:
        scatter = sizes = squares
    deviations = np.sqrt(squares / groups.sum(0)[:, None])
    count = (members != 0).sum(0) * repeats
    return max(
        _worst(np.reshape(actual.count, k) - count, count),
        _worst(np.reshape(actual.weight, k) - weight, weight),
        _worst(np.reshape(actual.mean, (k, d)) - means, deviations + np.abs(means)),
        _worst(np.reshape(actual.scatter, scatter.shape) - scatter, sizes),
    )


def _worst(differences: np.ndarray, sizes: np.ndarray) -> float:
    worst = float((np.abs(differences) / sizes).max())
    return np.inf if np.isnan(worst) else worst
