"""The calls to mvjax that are timed and tuned."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from mvjax import discriminant, fisher, gaussian, moments, regression
from mvjax._src.core.status import check
from mvjax._src.moments.rows import covariance
from mvjax.bench.samples import Sample

_CLASSIFIER: dict[str, Callable[..., Any]] = {
    "labels": discriminant.predict,
    "scores": discriminant.scores,
    "distances": discriminant.mahalanobis_sq,
    "proba": discriminant.predict_proba,
    "log_proba": discriminant.predict_log_proba,
}
_NORMAL = {"scores": gaussian.logpdf, "distances": gaussian.mahalanobis_sq}


class Job(NamedTuple):
    """A kind of model, and what is asked of it: ``"fit"``, ``"moments"`` or a score of each row."""

    kind: Literal["quadratic", "linear", "naive_bayes", "fisher", "normal", "least_squares"]
    output: str

    @property
    def is_fit(self) -> bool:
        return self.output in ("fit", "moments")

    @property
    def has_classes(self) -> bool:
        return self.kind not in ("normal", "least_squares")

    @property
    def pass_name(self) -> str:
        """The pass that does the work on rows."""
        if self.is_fit:
            return "class_sums"
        if self.kind != "linear" or self.output == "distances":
            return "distances"
        return "affine" if self.output == "scores" else "linear_decisions"

    def arguments(self, sample: Sample) -> tuple[Any, ...]:
        """Rows, labels or targets, and weights to fit; or a model and the rows to score."""
        X, y, targets, weights, means, covariances = sample
        if self.is_fit:
            return X, targets if self.kind == "least_squares" else y, weights
        if self.kind == "normal":
            return gaussian.from_covariance(means[0], covariances[0]), X
        if self.kind == "naive_bayes":
            variances = covariances.diagonal(0, 1, 2).repeat(len(means) // len(covariances), 0)
            return discriminant.from_parameters(means, variances, kind="naive_bayes"), X
        covariances = covariances[0] if self.kind == "linear" else covariances
        return discriminant.from_parameters(means, covariances), X

    def call(self, k: int, *arguments: Any) -> Any:
        """Do the job on :meth:`arguments`, for ``k`` classes."""
        if not self.is_fit:
            return (_NORMAL if self.kind == "normal" else _CLASSIFIER)[self.output](*arguments)
        (X, y, weights), whole = arguments, self.output == "fit"
        match self.kind:
            case "normal":
                return (covariance if whole else moments.compute)(X, weights=weights)
            case "least_squares":
                fit = regression.fit if whole else regression.joint_moments
                return fit(X, y, weights=weights)
            case "fisher":
                return fisher.fit(X, y, k, weights=weights)
        pooled, diagonal = self.kind == "linear", self.kind == "naive_bayes"
        if whole:  # naive Bayes is smoothed, as scikit-learn's is
            smoothing = 1e-9 * diagonal
            return discriminant.fit(X, y, k, kind=self.kind, weights=weights, smoothing=smoothing)
        return moments.by_class(X, y, k, weights=weights, pooled=pooled, diagonal=diagonal)

    def answer(self, result: Any) -> np.ndarray:
        """The part of a result that peers are compared with. A model's status raises."""
        if self.output != "fit" or self.kind == "normal":
            return result
        check(result)
        if self.kind in ("fisher", "least_squares"):
            return result.explained_variance_ratio if self.kind == "fisher" else result.coef
        return result.covariances[0] if self.kind == "linear" else result.covariances

    def flops_a_row(self, d: int, k: int) -> int:
        """The least arithmetic that the job needs. A triangle takes d(d + 1)/2 multiply-adds."""
        if self.kind == "naive_bayes":
            return 4 * d * (1 if self.is_fit else k)
        if self.is_fit or self.kind == "normal":
            return d * (d + 1)
        return k * d * (2 if self.kind == "linear" else d + 1)


JOBS = {
    "quadratic-predict": Job("quadratic", "labels"),
    "quadratic-fit": Job("quadratic", "fit"),
    "linear-predict": Job("linear", "labels"),
    "linear-fit": Job("linear", "fit"),
    "fisher-fit": Job("fisher", "fit"),
    "naive-bayes-predict": Job("naive_bayes", "labels"),
    "naive-bayes-fit": Job("naive_bayes", "fit"),
    "log-density": Job("normal", "scores"),
    "covariance": Job("normal", "fit"),
    "least-squares": Job("least_squares", "fit"),
}
