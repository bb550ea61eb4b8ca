"""What Gaussian classifiers say of a row besides its class: how far out it lies, and why."""

from collections.abc import Sized
from types import ModuleType
from typing import Any, cast

import jax
import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvjax import discriminant
from mvjax._src.core.checks import Points, Policy
from mvjax._src.core.compiled import staged
from mvjax._src.io.arrays import like_frame
from mvjax._src.io.host_types import NumpyOrJax, RowsLike
from mvjax._src.ops.runtime.outputs import Nearest
from mvjax.estimators._classifier import Classifier
from mvjax.estimators._failed_rows import has_no_label, is_nan


class ExplanationsMixin(Classifier):
    """Distances and feature effects, for a classifier whose ``model_`` is a ``Discriminant``."""

    def mahalanobis(self, X: RowsLike) -> NumpyOrJax:
        """Each row's squared Mahalanobis distance to its nearest class: a score for outliers."""
        return self._score(_least_distance, X, failed=is_nan, missing=self.missing)

    def nearest(self, X: RowsLike) -> Nearest:
        """Each row's nearest class by Mahalanobis distance, whatever the priors.

        Args:
            X: n × d rows.

        Returns:
            The pair ``(label, distance_sq)``, with labels from ``classes_``.

        >>> classifier = mv.estimators.QuadraticDiscriminantAnalysis().fit(X, y + 10)
        >>> classifier.nearest(X[::50]).label.tolist()
        [10, 11, 12]
        """
        found = self._score(discriminant.nearest, X, failed=has_no_label, missing=self.missing)
        return found._replace(label=self._labels_of(found.label))

    # Any: a frame of the user's library, or an array.
    def contributions(self, X: RowsLike) -> Any:
        """How far the squared distance to the nearest class falls when each feature is left out.

        Args:
            X: n × d rows with no missing values.

        Returns:
            n × d values, as in :func:`mvjax.discriminant.contributions`. If ``X`` is a frame, they
            are a frame of the same library, with its columns and index.

        >>> classifier = mv.estimators.QuadraticDiscriminantAnalysis().fit(X, y)
        >>> int(classifier.contributions(X[:1].at[0, 3].add(0.6)).argmax())
        3
        """
        _, values = self._score(_nearest_and_contributions, X, failed=has_no_label)
        return like_frame(X, values)

    # Any: as above.
    def evidence(self, X: RowsLike, a: object, b: object) -> Any:
        """How far the log-odds of class a over class b fall when each feature is left out.

        Args:
            X: n × d rows with no missing values.
            a, b: Each is one of ``classes_``, or one for each row.

        Returns:
            n × d values, as in :func:`mvjax.discriminant.evidence`. If ``X`` is a frame, they are
            a frame of the same library, with its columns and index.

        >>> classifier = mv.estimators.QuadraticDiscriminantAnalysis().fit(X, y + 10)
        >>> [round(value, 1) for value in classifier.evidence(X[70:71], 12, 11)[0].tolist()]
        [0.7, -1.7, -0.4, 0.4]
        """
        check_is_fitted(self)
        model, n = self._posterior_model(), len(cast(Sized, X))
        codes = self._codes_of("a", a, n, model), self._codes_of("b", b, n, model)
        values = self._score(discriminant.evidence, X, *codes, model=model, failed=_is_all_nan)
        return like_frame(X, values)

    def _codes_of(
        self, name: str, labels: object, n: int, model: discriminant.Discriminant
    ) -> np.ndarray:
        """For each of ``n`` rows, the position of its label among ``classes_``."""
        given = np.asarray(jax.device_get(labels))
        if given.shape not in ((), (n,)):
            raise ValueError(
                f"{name} must be one label, or one for each of {n} rows; got shape {given.shape}."
            )
        classes, priors = self.classes_.tolist(), jax.device_get(model.priors)
        position = {label: k for k, label in enumerate(classes) if priors[k] != 0}
        try:
            codes = np.array([position[label] for label in given.ravel().tolist()], np.int32)
        except KeyError as error:
            cause = "has no rows, or prior 0" if error.args[0] in classes else "is not in classes_"
            raise ValueError(f"{name} holds the label {error}, which {cause}.") from None
        return np.broadcast_to(codes, n)


@staged("missing")
def _least_distance(model: discriminant.Discriminant, X: Points, *, missing: Policy) -> jax.Array:
    return discriminant.nearest(model, X, missing=missing).distance_sq


def _nearest_and_contributions(
    model: discriminant.Discriminant, X: Points
) -> tuple[jax.Array, jax.Array]:
    """The label tells a row that cannot be scored from one that is infinitely far."""
    label = discriminant.nearest(model, X).label
    return label, discriminant.contributions(model, X, label)


def _is_all_nan(xp: ModuleType, values: NumpyOrJax) -> NumpyOrJax:
    return xp.isnan(values).all(1)
