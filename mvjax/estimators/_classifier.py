"""What the classifiers share: labels, fitting in parts, and the four ways to predict."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from mvjax._core import checks
from mvjax._rows.shards import on_shards
from mvjax.estimators._base import Estimator, atomic, attribute, warn


class Classifier(ClassifierMixin, Estimator):
    """Subclasses turn encoded rows into ``model_``, which ``_functions`` then scores."""

    _functions: Any
    missing: str
    classes_: np.ndarray

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "marginalize"
        return tags

    @atomic
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to complete rows. A whole-number weight counts as that many copies of its row."""
        return self._update(X, y, None, sample_weight, final=True)

    @atomic
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. The first call must list all ``classes``."""
        known = vars(self).get("classes_")
        if classes is None and known is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        classes = known if classes is None else np.unique(column_or_1d(classes))
        if known is not None and not np.array_equal(classes, known):
            raise ValueError(f"classes={classes!r} is not the same as on the last call: {known!r}.")
        return self._update(X, y, classes if known is None else known, sample_weight, final=False)

    def predict(self, X: Any) -> Any:
        """The most probable label of each row."""
        codes = self._score(self._functions.predict, X, failed=_unlabelled, **self._policies())
        if isinstance(codes, jax.Array) and self.classes_.dtype.kind in "fiub":
            table = self.classes_.astype(jax.dtypes.canonicalize_dtype(self.classes_.dtype))
            if np.array_equal(table, self.classes_):
                return _decode(jax.device_put(table), codes)
        return self.classes_.take(jax.device_get(codes))

    def predict_log_proba(self, X: Any) -> Any:
        """Log posteriors, a column for each of ``classes_``."""
        return self._posterior(self._functions.predict_log_proba, X)

    def predict_proba(self, X: Any) -> Any:
        """Posteriors, a column for each of ``classes_``."""
        return self._posterior(self._functions.predict_proba, X)

    def _learn(self, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        raise NotImplementedError

    def _policies(self) -> dict[str, str]:
        return {"missing": self.missing}

    def _posterior(self, score: Any, X: Any, model: Any = None) -> Any:
        return self._score(score, X, model=model, failed=_unscored, **self._policies())

    def _decision(self, scores: Any, shift: float = 0.0) -> Any:
        """Scores in scikit-learn's shape: for two classes, the second's lead over the first."""
        with self._precision(scores):
            return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores + float(shift)

    def _priors(self, priors: Any) -> Any:
        if priors is not None and np.shape(priors) != self.classes_.shape:
            raise ValueError(
                f"priors must have one entry for each of {len(self.classes_)} classes: {priors!r}."
            )
        if priors is not None and abs(np.asarray(priors).sum() - 1) > 1e-5:
            warn("The priors do not sum to 1. Renormalizing.")
        return priors

    def _update(self, X: Any, y: Any, classes: Any, sample_weight: Any, *, final: bool) -> Self:
        for name, policy in self._policies().items():
            checks.choice(name, policy, checks.POLICIES)
        X, weights = self._training(X, sample_weight)
        self.classes_, codes = _encode(y, classes)
        check_consistent_length(X, codes)
        with self._precision():
            self._learn(X, codes, weights, final=final)
        return self


class NaiveBayes(Classifier):
    """The method that scikit-learn's naive Bayes classifiers add."""

    def predict_joint_log_proba(self, X: Any) -> Any:
        """log P(x | k) + log P(k)."""
        return self._posterior(self._functions.scores, X)


fitted_priors = attribute(lambda self: self.model_.priors)


def _encode(y: Any, classes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each label's position among them; on the host, since JAX has no strings."""
    if y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    y = column_or_1d(jax.device_get(y) if isinstance(y, jax.Array) else y, warn=True)
    try:
        assert_all_finite(y, input_name="y")
        # Asked for counts, NumPy sorts and does not hash: seven times quicker for integers.
        seen = np.unique(y, return_counts=True)[0] if y.dtype.kind in "iu" else np.unique(y)
    except TypeError as error:
        raise ValueError("y mixes types of label, or has missing ones.") from error
    check_classification_targets(seen.repeat(2))  # each once would look like a continuous target
    classes = seen if classes is None else classes
    if len(classes) < 2:
        raise ValueError(f"y must have at least two classes; got {len(classes)} class.")
    if len(strays := seen[~np.isin(seen, classes)]):
        raise ValueError(
            f"y has labels {strays.tolist()} that are not in classes={classes.tolist()}."
        )
    as_given = y.dtype.kind in "iu" and np.array_equal(classes, np.arange(len(classes)))
    return classes, (y if as_given else np.searchsorted(classes, y)).astype(np.int32)


@jax.jit
def _decode(table: jax.Array, codes: jax.Array) -> jax.Array:
    return on_shards(lambda table, codes: table[codes], table, codes)


def _unlabelled(xp: Any, codes: Any) -> Any:
    return codes < 0


def _unscored(xp: Any, scores: Any) -> Any:
    return xp.isnan(scores[:, 0])
