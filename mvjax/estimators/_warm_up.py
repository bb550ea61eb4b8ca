"""Compiling ahead of time all that a service will call."""

import copy
import itertools
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvjax._src.core import checks
from mvjax._src.io.staging import chunk_rows, padded_length
from mvjax.estimators._base import WARM_ROWS, Estimator

_METHODS = (
    "predict",
    "predict_proba",
    "predict_log_proba",
    "predict_joint_log_proba",
    "decision_function",
    "top_k",
    "nearest",
    "mahalanobis",
    "mahalanobis_sq",
    "contributions",
    "evidence",
    "transform",
)


class WarmUpMixin(Estimator):
    """Gives a classifier ``warm_up``."""

    classes_: np.ndarray

    def warm_up(self, max_rows: int, *methods: str | tuple[str, int]) -> Self:
        """Compile now, so that no later batch of up to ``max_rows`` rows compiles anything.

        That holds for arrays and frames of any numeric type and layout, since each such batch is
        padded on the host to one of a few lengths, as float32 or float64. Compiled code belongs to
        the process and the model's shapes, so call this after loading or fitting.

        Args:
            max_rows: The most rows that a batch will have.
            *methods: The names of the methods to compile; by default all that score rows.
                ``"top_k"`` serves every k up to 16, and ``("top_k", k)`` a larger one.

        Returns:
            The classifier.

        >>> classifier = mv.estimators.GaussianNB().fit(X, y).warm_up(4, "predict")
        >>> classifier.predict(X[::50]).tolist()
        [0, 1, 2]
        """
        check_is_fitted(self)
        checks.whole_number("max_rows", max_rows, 1)
        calls = [self._warm_up_call(m) for m in methods or self._scoring_methods()]
        d = self.n_features_in_
        lengths, longest = [1], min(max_rows, chunk_rows(np.empty((0, d))))
        while lengths[-1] < longest:
            lengths.append(padded_length(lengths[-1] + 1))

        # Rows of zeros stand in for the user's. They have no names, and may have probability 0.
        draft = copy.copy(self)
        draft.__dict__.pop("feature_names_in_", None)
        draft.__dict__["_raise_for_row"] = lambda *_: None
        WARM_ROWS[draft] = lengths[-1]
        for (name, *arguments), n, dtype in itertools.product(calls, lengths, "fd"):
            getattr(draft, name)(np.zeros((n, d), dtype), *arguments)
        WARM_ROWS[self] = max(max_rows, WARM_ROWS.get(self, 0))
        return self

    def _scoring_methods(self) -> list[str]:
        return [name for name in _METHODS if hasattr(self, name)]

    def _warm_up_call(self, method: str | tuple[str, int]) -> tuple[Any, ...]:
        """A method's name, and its arguments after the rows."""
        name, *arguments = method if isinstance(method, tuple) else (method,)
        checks.choice("A method to warm up", name, self._scoring_methods())
        likeliest = self.classes_[np.argmax(np.asarray(self.model_.priors))]
        defaults: dict[object, list[Any]] = {"top_k": [1], "evidence": [likeliest, likeliest]}
        return name, *(arguments or defaults.get(name, []))
