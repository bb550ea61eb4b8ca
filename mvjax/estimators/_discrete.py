"""scikit-learn's Bernoulli and categorical naive Bayes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.validation import check_non_negative

from mvjax import discrete
from mvjax._core.compiled import compiled
from mvjax._core.dtypes import working_dtype
from mvjax.estimators._base import attribute, warn
from mvjax.estimators._classifier import NaiveBayes


class _DiscreteNB(NaiveBayes):
    """A classifier of counts, which it holds as ``counts_``."""

    _functions = discrete
    counts_: discrete.Counts
    alpha: Any
    force_alpha: bool
    fit_prior: bool
    class_prior: Any

    class_count_ = attribute(lambda self: self.counts_.weight)
    class_log_prior_ = attribute(lambda self: jnp.log(self.model_.priors))

    def _add(self, counts: discrete.Counts, *, final: bool) -> None:
        self._accumulate("counts_", counts)
        alpha = np.asarray(self.alpha, float)
        if not self.force_alpha and 0 <= alpha.min() < 1e-10:
            warn("alpha is under 1e-10, and is raised to it. Use force_alpha=True to keep it.")
            alpha = np.maximum(alpha, 1e-10)
        priors = self._priors(self.class_prior)
        priors = 1.0 if priors is None and not self.fit_prior else priors
        self._adopt(discrete.from_counts(self.counts_, alpha=alpha, priors=priors), final=final)


class BernoulliNB(_DiscreteNB):
    """Naive Bayes for binary features. Values above ``binarize`` count as 1, and the rest as 0."""

    def __init__(
        self,
        *,
        alpha: Any = 1.0,
        force_alpha: bool = True,
        binarize: float | None = 0.0,
        fit_prior: bool = True,
        class_prior: Any = None,
        missing: str = "error",
    ) -> None:
        self.alpha = alpha
        self.force_alpha = force_alpha
        self.binarize = binarize
        self.fit_prior = fit_prior
        self.class_prior = class_prior
        self.missing = missing

    feature_count_ = attribute(lambda self: self.counts_.table[:, 1::2])
    feature_log_prob_ = attribute(lambda self: self.model_.log_probabilities[:, 1::2])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True
        return tags

    def _learn(self, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        def count(X: Any, y: Any, weights: Any) -> discrete.Counts:
            return discrete.count(
                _binarize(X, self.binarize), y, len(self.classes_), weights=weights
            )

        self._add(self._summary(count, X, y, weights), final=final)

    def _score(self, score: Any, X: Any, **options: Any) -> Any:
        def binarized(model: discrete.Discrete, X: Any, **policies: str) -> Any:
            return score(model, _binarize(X, self.binarize), **policies)

        return super()._score(binarized, X, **options)

    def _strays(self, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
        return [("a value outside [0, 1]", ((values < 0) | (values > 1)) & (self.binarize is None))]


class CategoricalNB(_DiscreteNB):
    """Naive Bayes for categories coded from 0.

    A code past those seen in training (and ``min_categories``), or a negative one, is an error.
    With ``unknown="marginalize"``, that feature is left out of that row's score.
    """

    def __init__(
        self,
        *,
        alpha: Any = 1.0,
        force_alpha: bool = True,
        fit_prior: bool = True,
        class_prior: Any = None,
        min_categories: Any = None,
        missing: str = "error",
        unknown: str = "error",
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.positive_only = True
        return tags

    def _learn(self, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        least = np.asarray(1 if self.min_categories is None else self.min_categories)
        if least.dtype.kind not in "iu" or least.shape not in ((), X.shape[1:]) or least.min() < 1:
            raise ValueError(
                f"min_categories must be a positive whole number, or one for each of {X.shape[1]} "
                f"features; got {self.min_categories!r}."
            )
        live = X if weights is None or weights.all() else np.asarray(X)[np.asarray(weights) != 0]
        check_non_negative(np.atleast_2d(live.min(initial=0)), "CategoricalNB (input X)")
        top = np.nan_to_num(np.asarray(live.max(0, initial=0), float), posinf=0)
        sizes = np.maximum(np.minimum(top, 2**62).astype(int) + 1, least)
        if "counts_" in vars(self):  # keep the shape, and so the compiled code, from batch to batch
            sizes = np.maximum(sizes, self.counts_.n_categories)
        options = {"n_classes": len(self.classes_), "n_categories": sizes}
        self._add(self._summary(discrete.count, X, y, weights, **options), final=final)

    def _rows(self, X: Any, *, reset: bool) -> Any:
        X = super()._rows(X, reset=reset)
        if isinstance(X, np.ndarray) and X.dtype.kind == "f" and (np.floor(X) < X).any():
            warn("X has fractions, which are rounded down to categories.", DataConversionWarning)
            return np.floor(X)
        return X

    def _policies(self) -> dict[str, str]:
        return {"missing": self.missing, "unknown": self.unknown}

    def _strays(self, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
        unknown = (values < 0) | (values >= self.n_categories_) | (values % 1 > 0)
        cause = "an unknown category (see min_categories, and unknown='marginalize')"
        return [(cause, unknown & (self.unknown == "error"))]

    def _by_feature(self, table: jax.Array) -> list[np.ndarray]:
        return np.split(np.asarray(table), np.cumsum(self.counts_.n_categories)[:-1], axis=1)


@compiled()
def _binarize(X: Any, threshold: float | None) -> Any:
    if threshold is None:
        return X
    X = X.astype(working_dtype(X))
    return jnp.where(jnp.isfinite(X), (jnp.asarray(threshold, X.dtype) < X).astype(X.dtype), X)
