"""Each job as one would write it without mvjax. ``xp`` is jax.numpy, NumPy, PyTorch or CuPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mvjax.bench.jobs import Job
from mvjax.bench.samples import Sample


class PlainModel(NamedTuple):
    """Equally likely normals, factored beforehand as mvjax's are."""

    means: Any
    whiteners: Any
    constants: Any  # −½ log|2πΣ|
    slopes: Any  # of the linear classifier that has the first class's covariance
    variances: Any


def normals(sample: Sample) -> PlainModel:
    """A sample's normals, factored in float64 and then cast to its type."""
    means, covariances = sample.means.astype(float), sample.covariances.astype(float)
    whiteners = np.tril(np.linalg.inv(np.linalg.cholesky(covariances)))
    constants = -np.linalg.slogdet(2 * np.pi * covariances)[1] / 2
    slopes = means @ whiteners[0].T @ whiteners[0]
    variances = np.broadcast_to(covariances.diagonal(0, 1, 2), means.shape)
    arrays = means, whiteners, constants, slopes, variances
    return PlainModel(*(array.astype(sample.X.dtype) for array in arrays))


def log_density(xp: Any, X: Any, p: PlainModel, k: int = 0) -> Any:
    return p.constants[k] - (((X - p.means[k]) @ p.whiteners[k].T) ** 2).sum(1) / 2


def quadratic_scores(xp: Any, X: Any, p: PlainModel) -> Any:
    k = len(p.means)
    return xp.stack([log_density(xp, X, p, c) for c in range(k)], 1) - float(np.log(k))


def quadratic_scores_at_once(xp: Any, X: Any, p: PlainModel) -> Any:
    k, d = p.means.shape
    centres = (p.whiteners * p.means[:, None]).sum(2)
    z = (X @ p.whiteners.reshape(k * d, d).T).reshape(-1, k, d) - centres
    return p.constants - (z**2).sum(2) / 2 - float(np.log(k))


def linear_predict(xp: Any, X: Any, p: PlainModel) -> Any:
    return (X @ p.slopes.T - (p.slopes * p.means).sum(1) / 2).argmax(1)


def naive_bayes_predict(xp: Any, X: Any, p: PlainModel) -> Any:
    squares = (X * X) @ (1 / p.variances).T - 2 * X @ (p.means / p.variances).T
    return (squares + (p.means**2 / p.variances + xp.log(p.variances)).sum(1)).argmin(1)


def covariance(xp: Any, X: Any, y: Any, classes: Any) -> Any:
    centred = X - X.mean(0)
    return centred.T @ centred / len(X)


def _within(xp: Any, X: Any, y: Any, classes: Any) -> tuple[Any, Any]:
    members = (y[:, None] == classes) * xp.ones_like(X[:, :1])
    shares = members / members.sum(0)
    return shares, X - (shares.T @ X)[y]


def quadratic_fit(xp: Any, X: Any, y: Any, classes: Any) -> Any:
    shares, centred = _within(xp, X, y, classes)
    return xp.stack([(centred * share[:, None]).T @ centred for share in shares.T], 0)


def linear_fit(xp: Any, X: Any, y: Any, classes: Any) -> Any:
    _, centred = _within(xp, X, y, classes)
    return centred.T @ centred / len(X)


def naive_bayes_fit(xp: Any, X: Any, y: Any, classes: Any) -> Any:
    shares, centred = _within(xp, X, y, classes)
    return shares.T @ centred**2


def least_squares(xp: Any, X: Any, y: Any, classes: Any) -> Any:
    centred = X - X.mean(0)
    return xp.linalg.solve(centred.T @ centred, centred.T @ (y - y.mean()))


def arguments(job: Job, sample: Sample) -> tuple[Any, ...]:
    """What follows ``xp`` in a call of the job's formulas, in NumPy."""
    if job.is_fit:
        return *job.arguments(sample)[:2], np.arange(len(sample.means), dtype=np.int32)
    return sample.X, normals(sample)


FORMULAS: dict[Job, dict[str, Callable[..., Any]]] = {
    Job("quadratic", "scores"): {"": quadratic_scores, ", one product": quadratic_scores_at_once},
    Job("quadratic", "labels"): {
        "": lambda *args: quadratic_scores(*args).argmax(1),
        ", one product": lambda *args: quadratic_scores_at_once(*args).argmax(1),
    },
    Job("linear", "labels"): {"": linear_predict},
    Job("naive_bayes", "labels"): {"": naive_bayes_predict},
    Job("normal", "scores"): {"": log_density},
    Job("normal", "fit"): {"": covariance},
    Job("quadratic", "fit"): {"": quadratic_fit},
    Job("linear", "fit"): {"": linear_fit},
    Job("naive_bayes", "fit"): {"": naive_bayes_fit},
    Job("least_squares", "fit"): {"": least_squares},
}
"""Each job's formulas, by what they add to the library's name."""
