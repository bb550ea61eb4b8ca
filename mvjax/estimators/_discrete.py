"""scikit-learn's Bernoulli and categorical naive Bayes."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_non_negative

from mvjax import discrete, stream
from mvjax._src.core.checks import Policy
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax.estimators import _conventions
from mvjax.estimators._base import ScoreFunction, attribute
from mvjax.estimators._classifier import Classifier
from mvjax.estimators._warnings import warn


class _DiscreteNB(Classifier):
    """A classifier of counts, which it holds as ``counts_``."""

    _functions = discrete
    counts_: discrete.Counts
    alpha: NumbersLike
    force_alpha: bool
    fit_prior: bool
    class_prior: NumbersLike | None

    class_count_ = attribute(lambda self: self.counts_.weight)
    class_log_prior_ = attribute(lambda self: jnp.log(self.model_.priors))

    def predict_joint_log_proba(self, X: RowsLike) -> NumpyOrJax:
        """log P(x | k) + log P(k)."""
        return self._score_classes(discrete.scores, X)

    def _add_counts(
        self, count: Callable[..., discrete.Counts], rows: HostBatch, *, final: bool
    ) -> None:
        """Add ``count(X, y, ...)`` of ``rows`` to ``counts_``, and set ``model_``."""
        count = functools.partial(count, missing=self.missing)
        counts = stream.reduce(count, (rows.X, rows.labels, rows.weights), weighted=True)
        self._raise_if_faulty(counts)
        self._merge_into("counts_", counts)
        alpha = np.asarray(self.alpha, float)
        if not self.force_alpha and 0 <= alpha.min() < 1e-10:
            warn(
                "alpha too small will result in numeric errors, setting alpha = 1.0e-10. Use "
                "force_alpha=True to keep it."
            )
            alpha = np.maximum(alpha, 1e-10)
        priors = self._validate_priors(self.class_prior)
        priors = 1.0 if priors is None and not self.fit_prior else priors
        self._set_model(discrete.from_counts(self.counts_, alpha=alpha, priors=priors), final=final)


class BernoulliNB(_DiscreteNB):
    """Naive Bayes for binary features. Values above ``binarize`` count as 1, and the rest as 0.

    Args:
        alpha: What is added to every count.
        force_alpha: If false, an ``alpha`` under 1e-10 is raised to that.
        binarize: The threshold, or None if the features already lie in [0, 1].
        fit_prior: If false, the classes are equally probable.
        class_prior: A probability for each class, which overrides ``fit_prior``.
        missing: Whether NaN to fit or score is an ``"error"`` or left out (``"marginalize"``).
    """

    def __init__(
        self,
        *,
        alpha: NumbersLike = 1.0,
        force_alpha: bool = True,
        binarize: float | None = 0.0,
        fit_prior: bool = True,
        class_prior: NumbersLike | None = None,
        missing: Policy = "error",
    ) -> None:
        self.alpha = alpha
        self.force_alpha = force_alpha
        self.binarize = binarize
        self.fit_prior = fit_prior
        self.class_prior = class_prior
        self.missing = missing

    feature_count_ = attribute(lambda self: self.counts_.table[:, 1::2])
    feature_log_prob_ = attribute(lambda self: self.model_.log_probabilities[:, 1::2])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True
        return tags

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        def count(
            X: NumpyOrJax, y: NumpyOrJax, weights: NumpyOrJax | None, missing: Policy
        ) -> discrete.Counts:
            X = _conventions.binarize(X, self.binarize)
            return discrete.count(X, y, len(self.classes_), weights=weights, missing=missing)

        self._add_counts(count, rows, final=final)

    def _score(
        self,
        score: ScoreFunction,
        X: RowsLike,
        *by_row: np.ndarray,
        **options: Any,
    ) -> PyTree:
        def binarized(model: discrete.Discrete, X: NumpyOrJax, **options: Any) -> PyTree:
            return score(model, _conventions.binarize(X, self.binarize), **options)

        return super()._score(binarized, X, *by_row, **options)

    def _invalid_values(self, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
        return [("a value outside [0, 1]", ((values < 0) | (values > 1)) & (self.binarize is None))]


class CategoricalNB(_DiscreteNB):
    """Naive Bayes for categories coded from 0.

    A code past those seen in training (and ``min_categories``), or a negative one, is an error.
    With ``unknown="marginalize"``, that feature is left out of that row's score.

    Args:
        alpha: What is added to every count.
        force_alpha: If false, an ``alpha`` under 1e-10 is raised to that.
        fit_prior: If false, the classes are equally probable.
        class_prior: A probability for each class, which overrides ``fit_prior``.
        min_categories: The fewest categories to allow for: one number, or one a feature.
        missing: Whether NaN to fit or score is an ``"error"`` or left out (``"marginalize"``).
        unknown: The same choice, for a category that the model does not have.
    """

    def __init__(
        self,
        *,
        alpha: NumbersLike = 1.0,
        force_alpha: bool = True,
        fit_prior: bool = True,
        class_prior: NumbersLike | None = None,
        min_categories: NumbersLike | None = None,
        missing: Policy = "error",
        unknown: Policy = "error",
    ) -> None:
        self.alpha = alpha
        self.force_alpha = force_alpha
        self.fit_prior = fit_prior
        self.class_prior = class_prior
        self.min_categories = min_categories
        self.missing = missing
        self.unknown = unknown

    n_categories_ = attribute(lambda self: np.array(self.counts_.n_categories))
    category_count_ = attribute(lambda self: self._by_feature(self.counts_.table))
    feature_log_prob_ = attribute(lambda self: self._by_feature(self.model_.log_probabilities))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.positive_only = True
        return tags

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        X, weights = rows.X, rows.weights
        least = np.asarray(1 if self.min_categories is None else self.min_categories)
        if least.dtype.kind not in "iu" or least.shape not in ((), X.shape[1:]) or least.min() < 1:
            raise ValueError(
                f"'min_categories' should have shape () or ({X.shape[1]},), and hold positive "
                f"whole numbers; got {self.min_categories!r}."
            )
        counted = X if weights is None or weights.all() else np.asarray(X)[np.asarray(weights) != 0]
        lowest = counted.__array_namespace__().nanmin(counted, initial=0)
        check_non_negative(np.atleast_2d(lowest), "CategoricalNB (input X)")
        if counted is not X:  # bagging gives weight 0 to rows that it will later score
            X = np.nan_to_num(np.asarray(X), posinf=0)
        largest = X.__array_namespace__().nanmax(X, 0, initial=0)
        largest = np.nan_to_num(np.asarray(largest, float), posinf=0)
        sizes = np.maximum(np.minimum(largest, 2**62).astype(int) + 1, least)
        if "counts_" in vars(self):  # keep the shape, and so the compiled code, from batch to batch
            sizes = np.maximum(sizes, self.counts_.n_categories)
        count = functools.partial(discrete.count, n_classes=len(self.classes_), n_categories=sizes)
        self._add_counts(count, rows, final=final)

    def _validate_rows(self, X: RowsLike, *, reset: bool) -> NumpyOrJax:
        X = super()._validate_rows(X, reset=reset)
        if isinstance(X, np.ndarray) and X.dtype.kind == "f" and (np.floor(X) < X).any():
            warn("X has fractions, which are rounded down to categories.", DataConversionWarning)
            return np.floor(X)
        return X

    def _policies(self) -> dict[str, Policy]:
        return {"missing": self.missing, "unknown": self.unknown}

    def _invalid_values(self, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
        unknown = (values < 0) | (values >= self.n_categories_) | (values % 1 > 0)
        cause = "an unknown category (see min_categories, and unknown='marginalize')"
        return [(cause, unknown & (self.unknown == "error"))]

    def _raise_for_row(self, X: NumpyOrJax, row: int, missing: Policy | None) -> NoReturn:
        try:
            super()._raise_for_row(X, row, missing)
        except ValueError as error:
            if self.unknown == "error" and (np.asarray(X[row]) < 0).any():
                error.args = (
                    f"Negative values in data passed to CategoricalNB (input X). {error}",
                )
            raise

    def _by_feature(self, table: jax.Array) -> list[np.ndarray]:
        return np.split(np.asarray(table), np.cumsum(self.counts_.n_categories)[:-1], axis=1)
