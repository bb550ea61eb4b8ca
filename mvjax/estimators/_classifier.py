"""What the classifiers share: labels, fitting in parts, and the ways to predict."""

from collections.abc import Sized
from types import ModuleType
from typing import Any, Self, cast

import jax
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from mvjax._src.core import checks
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.checks import PerClass, Policy
from mvjax._src.io.arrays import labels_in_standard_types
from mvjax._src.io.host_types import LabelsLike, NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch, put_beside
from mvjax._src.ops.runtime.outputs import Ranking
from mvjax._src.ops.runtime.shards import on_shards
from mvjax.estimators._base import WARM_ROWS, ScoreFunction, atomic, attribute
from mvjax.estimators._failed_rows import has_no_label, is_nan
from mvjax.estimators._warm_up import WarmUpMixin
from mvjax.estimators._warnings import warn

_WARM_K = 16  # after warm_up, one compiled ranking serves every k up to this


class Classifier(ClassifierMixin, WarmUpMixin):
    """Subclasses turn encoded rows into ``model_``, which ``_functions`` then scores."""

    _functions: ModuleType  # mvjax.discriminant or mvjax.discrete
    missing: Policy
    # scikit-learn's classes word these differently, and programs match on the words.
    _negative_priors = "priors must be non-negative"
    _rescaled_priors = "The priors do not sum to 1. Renormalizing."

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "marginalize"
        return tags

    @atomic
    def fit(self, X: RowsLike, y: LabelsLike, sample_weight: NumbersLike | None = None) -> Self:
        """Fit to labelled rows. A whole-number weight counts as that many copies of its row."""
        return self._update(X, y, None, sample_weight, final=True)

    @atomic
    def partial_fit(
        self,
        X: RowsLike,
        y: LabelsLike,
        classes: LabelsLike | None = None,
        sample_weight: NumbersLike | None = None,
    ) -> Self:
        """Add rows to those seen so far. The first call must list all ``classes``."""
        known = vars(self).get("classes_")
        if classes is None and known is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        listed = np.unique(column_or_1d(known if classes is None else classes))
        if known is not None and not np.array_equal(listed, known):
            raise ValueError(
                f"classes={listed!r} is not the same as on last call to partial_fit: {known!r}."
            )
        _check_two_classes(listed)
        return self._update(X, y, listed if known is None else known, sample_weight, final=False)

    def predict(self, X: RowsLike) -> NumpyOrJax:
        """The most probable label of each row."""
        codes = self._score(
            self._functions.predict, X, model=None, failed=has_no_label, **self._policies()
        )
        return self._labels_of(codes)

    def top_k(self, X: RowsLike, k: int) -> Ranking:
        """Each row's ``k`` most probable labels, with no score of the others ever stored.

        Args:
            X: n × d rows.
            k: How many classes to keep for each row.

        Returns:
            The pair ``(labels, log_proba)``, each n × k, the best first. A place beyond the classes
            that are possible, such as those that have rows, holds None and −∞. The labels are then
            an array of objects.

        >>> classifier = mv.estimators.QuadraticDiscriminantAnalysis().fit(X, y + 10)
        >>> classifier.top_k(X[70:71], 2).labels.tolist()
        [[12, 11]]
        """
        check_is_fitted(self)
        checks.whole_number("k", k, 1, len(self.classes_))
        is_warm = len(cast(Sized, X)) <= WARM_ROWS.get(self, 0)
        found = self._score(
            self._functions.top_k,
            X,
            model=self._posterior_model(),
            failed=has_no_label,
            k=max(k, min(_WARM_K, len(self.classes_))) if is_warm else k,
            **self._policies(),
        )
        codes, log_proba = (_first_columns(a, k) for a in found) if is_warm else found
        if (is_missing := jax.device_get(codes) < 0).any():
            labels = np.where(is_missing, np.array(None), self.classes_.take(jax.device_get(codes)))
        else:
            labels = self._labels_of(codes)
        return found._replace(labels=labels, log_proba=log_proba)

    def predict_log_proba(self, X: RowsLike) -> NumpyOrJax:
        """Log posteriors, a column for each of ``classes_``."""
        return self._score_classes(self._functions.predict_log_proba, X)

    def predict_proba(self, X: RowsLike) -> NumpyOrJax:
        """Posteriors, a column for each of ``classes_``."""
        return self._score_classes(self._functions.predict_proba, X)

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        """Add ``rows``, labelled from 0, and set ``model_``. If ``final``, no more will come."""
        raise NotImplementedError

    def _policies(self) -> dict[str, Policy]:
        """The arguments that say how to score values that are missing or unknown."""
        return {"missing": self.missing}

    # Any: each subclass holds its own type of record.
    def _posterior_model(self) -> Any:
        """The model behind the scores and posteriors."""
        return vars(self).get("model_")

    def _score_classes(self, score: ScoreFunction, X: RowsLike) -> NumpyOrJax:
        """``score`` the rows, as n × k values."""
        model = self._posterior_model()
        return self._score(score, X, model=model, failed=is_nan, **self._policies())

    # Any: NumPy's labels, or JAX's where they came from JAX's rows and it can hold them.
    def _labels_of(self, codes: NumpyOrJax) -> Any:
        """The labels at these positions among ``classes_``, none of which may be −1."""
        if isinstance(codes, jax.Array) and self.classes_.dtype.kind in "fiub":
            table = self.classes_.astype(jax.dtypes.canonicalize_dtype(self.classes_.dtype))
            if np.array_equal(table, self.classes_):
                if not self._stays_on_device(codes):
                    return put_beside(codes, table.take(jax.device_get(codes)))
                return _decode_labels(jax.device_put(table), codes)
        return self.classes_.take(jax.device_get(codes))

    def _as_decision_function(self, scores: NumpyOrJax, shift: float = 0.0) -> NumpyOrJax:
        """Scores in scikit-learn's shape: for two classes, the second's lead over the first."""
        with self._precision_scope(scores):
            if isinstance(scores, jax.Array) and not self._stays_on_device(scores):
                values = self._as_decision_function(jax.device_get(scores), shift)
                return put_beside(scores, np.asarray(values))
            return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores + float(shift)

    def _validate_priors(self, priors: NumbersLike | None) -> PerClass | None:
        """``priors``, checked and as an array."""
        if priors is not None and np.shape(priors) != self.classes_.shape:
            raise ValueError(
                "Number of priors must match number of classes: priors must have one entry for "
                f"each of {len(self.classes_)} classes; got {priors!r}."
            )
        if priors is not None and np.asarray(priors).min() < 0:
            raise ValueError(f"{self._negative_priors}; got {priors!r}.")
        if priors is not None and abs(np.asarray(priors).sum() - 1) > 1e-5:
            warn(self._rescaled_priors)
        return as_jit_argument(priors)

    def _update(
        self,
        X: RowsLike,
        y: LabelsLike,
        classes: np.ndarray | None,
        sample_weight: NumbersLike | None,
        *,
        final: bool,
    ) -> Self:
        for name, policy in self._policies().items():
            checks.choice(name, policy, checks.POLICIES)
        rows = self._training_batch(X, sample_weight)
        self.classes_, codes = _encode_labels(y, classes)
        check_consistent_length(rows.X, codes)
        with self._precision_scope():
            self._fit_batch(rows._replace(labels=codes), final=final)
        return self


fitted_priors = attribute(lambda self: self.model_.priors)


def read_labels(y: LabelsLike) -> tuple[np.ndarray, np.ndarray]:
    """``y`` as checked labels, and the distinct ones; on the host, since JAX has no strings."""
    if y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    y = labels_in_standard_types(y)
    labels = column_or_1d(jax.device_get(y) if isinstance(y, jax.Array) else y, warn=True)
    try:
        assert_all_finite(labels, input_name="y")
        seen = _distinct(labels)
    except TypeError as error:
        raise ValueError("y mixes types of label, or has missing ones.") from error
    check_classification_targets(seen.repeat(2))  # each once would look like a continuous target
    return labels, seen


def _distinct(labels: np.ndarray) -> np.ndarray:
    """``np.unique``, which for a million integers would outlast the fit."""
    if labels.dtype.kind != "i" or not len(labels):
        return np.unique(labels)
    if labels.min() >= 0 and labels.max() < len(labels):
        return np.flatnonzero(np.bincount(labels)).astype(labels.dtype)
    return np.unique(labels, return_counts=True)[0]  # asked for counts, it sorts and does not hash


def _check_two_classes(classes: np.ndarray) -> None:
    if len(classes) < 2:
        raise ValueError(f"y must have at least two classes; got {len(classes)} class.")


def _encode_labels(y: LabelsLike, classes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each label's position among them."""
    labels, seen = read_labels(y)
    if classes is None:
        classes = seen
        _check_two_classes(classes)
    if len(unlisted := seen[~np.isin(seen, classes)]):
        raise ValueError(
            f"The target labels {unlisted.tolist()} in y do not exist in the initial classes "
            f"{classes.tolist()}."
        )
    as_given = labels.dtype.kind in "iu" and np.array_equal(classes, np.arange(len(classes)))
    return classes, (labels if as_given else np.searchsorted(classes, labels)).astype(np.int32)


@jax.jit
def _decode_labels(table: jax.Array, codes: jax.Array) -> jax.Array:
    return on_shards(lambda table, codes: table[codes], table, codes)


def _first_columns(values: NumpyOrJax, k: int) -> NumpyOrJax:
    """``values[:, :k]``, cut on the host, where that compiles nothing."""
    columns = jax.device_get(values)[:, :k]
    return put_beside(values, columns) if isinstance(values, jax.Array) else columns
