"""The calls that are tuned, most valuable first. Each stands for one kind of problem."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from mvjax import discriminant, gaussian, moments, regression
from mvjax._src.ops.affine import affine
from mvjax._src.ops.class_sums import class_sums
from mvjax._src.ops.distances import distances
from mvjax._src.ops.linear_decisions import linear_decisions
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax.tune import float64, samples
from mvjax.tune.samples import Hardship, Shape

PASSES: dict[str, Pass] = {p.name: p for p in (distances, linear_decisions, affine, class_sums)}

_CLASSIFIER: dict[str, Callable[..., jax.Array]] = {
    "scores": discriminant.scores,
    "linear scores": discriminant.scores,
    "distances": discriminant.mahalanobis_sq,
    "labels": discriminant.predict,
    "log_proba": discriminant.predict_log_proba,
    "proba": discriminant.predict_proba,
}
_NORMAL: dict[str, Callable[..., jax.Array]] = {
    "scores": gaussian.logpdf,
    "distances": gaussian.mahalanobis_sq,
}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Scoring rows under one kind of model. The first output is timed, and all are checked."""

    pass_name: str
    kind: Literal["quadratic", "linear", "naive_bayes", "normal"]
    outputs: tuple[str, ...]
    shape: Shape
    tolerance: float = 1e-5

    def arguments(self, shape: Shape, hardship: Hardship) -> tuple[Any, ...]:
        """The model and the rows, on the device."""
        sample = samples.draw(shape, hardship, self.kind == "linear")
        X, covariances = _repeated(sample.X, shape), sample.covariances
        if self.kind == "normal":
            return gaussian.from_covariance(sample.means[0], covariances[0]), X
        if self.kind != "quadratic":
            covariances = covariances[0] if self.kind == "linear" else covariances.diagonal(0, 1, 2)
        return discriminant.from_parameters(sample.means, covariances, kind=self.kind), X

    def function(self, shape: Shape) -> Callable[..., Any]:
        """The public calls to make with :meth:`arguments`."""
        calls = _NORMAL if self.kind == "normal" else _CLASSIFIER
        outputs = self.outputs[:1] if shape == self.shape else self.outputs
        return lambda model, X: {output: calls[output](model, X) for output in outputs}

    def error(self, results: dict[str, jax.Array], shape: Shape, hardship: Hardship) -> float:
        """The worst error in the first, the middle and the last period of rows."""
        sample = samples.draw(shape, hardship, self.kind == "linear")
        finite, covariances = np.isfinite(sample.X).all(1), sample.covariances.astype(float)
        if self.kind == "naive_bayes":
            covariances *= np.eye(shape.d)
        periods = sorted({0, shape.repeats // 2, shape.repeats - 1})
        X = np.tile(sample.X[finite].astype(float), (len(periods), 1))
        errors = []
        for output, result in results.items():
            actual = np.asarray(result).reshape(shape.repeats, shape.period, *result.shape[1:])
            if not float64.marks_unscorable(actual[:, ~finite]):
                return np.inf
            actual = np.concatenate([actual[period, finite] for period in periods])
            means = sample.means.astype(float)
            errors.append(float64.scoring_error(output, actual, X, means, covariances))
        return max(errors)


@dataclasses.dataclass(frozen=True)
class Fitting:
    """Taking the moments from which one kind of model is fitted.

    The tolerance is under the 32 epsilons of noise that the rank rule allows a scatter at least.
    """

    kind: Literal["covariance", "least_squares", "quadratic", "linear", "naive_bayes"]
    shape: Shape
    pass_name: str = "class_sums"
    tolerance: float = 3e-6

    def arguments(self, shape: Shape, hardship: Hardship) -> tuple[Any, ...]:
        """The rows, their labels or targets, and any weights, on the device."""
        sample = samples.draw(shape, hardship, True)
        y = sample.targets if self.kind == "least_squares" else sample.labels
        return jax.tree.map(lambda a: _repeated(a, shape), (sample.X, y, sample.weights))

    def function(self, shape: Shape) -> Callable[..., Any]:
        """The public call to make with :meth:`arguments`."""
        if self.kind == "covariance":
            return lambda X, _, weights: moments.compute(X, weights=weights)
        if self.kind == "least_squares":
            return lambda X, y, weights: regression.joint_moments(X, y, weights=weights)
        pooled, diagonal = self.kind == "linear", self.kind == "naive_bayes"
        return lambda X, y, weights: moments.by_class(
            X, y, shape.k, weights=weights, pooled=pooled, diagonal=diagonal
        )

    def error(self, result: moments.Moments, shape: Shape, hardship: Hardship) -> float:
        """The worst error in the counts, weights, means and scatter."""
        sample = samples.draw(shape, hardship, True)
        X = np.c_[sample.X, sample.targets] if self.kind == "least_squares" else sample.X
        weights = np.ones(len(X)) if sample.weights is None else sample.weights.astype(float)
        kept = weights != 0
        rows = X[kept].astype(float), sample.labels[kept], weights[kept]
        return float64.moments_error(jax.device_get(result), *rows, shape.repeats)


def _repeated(array: np.ndarray, shape: Shape) -> jax.Array:
    return jnp.tile(array, (shape.repeats,) + (1,) * (array.ndim - 1))


Job = Scoring | Fitting

_SCORES, _LABELS, _POSTERIORS = ("scores", "distances"), ("labels",), ("proba", "log_proba")


def _main_jobs(d: int, repeats: int, suffix: str = "") -> dict[str, Job]:
    classes, single = Shape(d, 16, repeats), Shape(d, 1, repeats)
    jobs: dict[str, Job] = {
        "quadratic-labels": Scoring("distances", "quadratic", _LABELS, classes),
        "quadratic-scores": Scoring("distances", "quadratic", _SCORES, classes),
        "covariance": Fitting("covariance", single),
        "linear-labels": Scoring("linear_decisions", "linear", _LABELS, classes),
        "log-density": Scoring("distances", "normal", _SCORES, single),
        "quadratic-fit": Fitting("quadratic", classes),
        "linear-fit": Fitting("linear", classes),
        "quadratic-posteriors": Scoring("distances", "quadratic", _POSTERIORS, classes),
        "least-squares": Fitting("least_squares", single),
        "linear-posteriors": Scoring("linear_decisions", "linear", _POSTERIORS, classes),
        "linear-scores": Scoring("affine", "linear", ("linear scores",), classes),
        "naive-bayes-labels": Scoring("distances", "naive_bayes", _LABELS, classes),
        "naive-bayes-fit": Fitting("naive_bayes", classes),
    }
    return {name + suffix: job for name, job in jobs.items()}


_MANY_CLASSES = Shape(768, 1000, 65)

JOBS: dict[str, Job] = {
    **_main_jobs(64, 1029),
    "many-labels-768": Scoring("linear_decisions", "linear", _LABELS, _MANY_CLASSES),
    **_main_jobs(512, 65, "-512"),
    "many-posteriors-768": Scoring("linear_decisions", "linear", _POSTERIORS, _MANY_CLASSES),
    "many-distances-768": Scoring("distances", "linear", ("distances",), _MANY_CLASSES),
    **_main_jobs(128, 515, "-128"),
}


def in_miniature(job: Job) -> Job:
    """The job at a size that an interpreter can run."""
    d, k = job.shape.d, job.shape.k
    return dataclasses.replace(job, shape=Shape(min(d, 256), min(k, 3), repeats=1, period=61))
