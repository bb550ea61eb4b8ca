"""Imputation as a transformer."""

from types import ModuleType
from typing import Literal, Self

import jax
import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from mvjax import impute
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.impute.model import default_tol
from mvjax.estimators._base import Estimator, atomic, attribute
from mvjax.estimators._warnings import warn


class GaussianImputer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Fill NaNs, as :mod:`mvjax.impute` does. No column is dropped.

    Args:
        method: ``"mean"`` for the column's mean; ``"regression"`` to predict from the rest of the
            row.
        max_iter: The most steps of EM to take.
        tol: When EM has converged, as in :func:`mvjax.impute.fit`.
    """

    def __init__(
        self,
        method: Literal["mean", "regression"] = "regression",
        *,
        max_iter: int = 1000,
        tol: float | None = None,
    ) -> None:
        self.method = method
        self.max_iter = max_iter
        self.tol = tol

    mean_ = attribute(lambda self: self.model_.mean)
    covariance_ = attribute(lambda self: self.model_.covariance)
    n_iter_ = attribute(lambda self: self.model_.n_iter)
    converged_ = attribute(lambda self: self.model_.converged)
    _accepts_nan = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @atomic
    def fit(self, X: RowsLike, y: object = None, sample_weight: NumbersLike | None = None) -> Self:
        """Estimate the normal. EM reads the rows many times, so they go to the device whole.

        Nearly redundant float32 columns are fitted in float64, which resolves far more of them.
        """
        rows = self._training_batch(X, sample_weight)
        model = self._fit_rows(rows, self.tol)
        if not self._double_ and _is_floored(model, len(rows.X)):
            self._double_ = True
            tol = default_tol(np.float32) if self.tol is None else self.tol
            model = self._fit_rows(rows._replace(X=np.asarray(rows.X, np.float64)), tol)
        self._set_model(model, final=True)
        if not self.converged_:
            warn(
                f"EM did not converge in {self.max_iter} steps: raise max_iter.", ConvergenceWarning
            )
        return self

    def transform(self, X: RowsLike) -> NumpyOrJax:
        """``X`` with its NaNs filled."""
        return self._as_transformed(self._score(impute.transform, X, failed=_is_unfilled))

    def _fit_rows(self, rows: HostBatch, tol: float | None) -> impute.Imputer:
        with self._precision_scope():
            return impute.fit(
                rows.X, weights=rows.weights, method=self.method, max_iter=self.max_iter, tol=tol
            )


def _is_floored(model: impute.Imputer, n: int) -> bool:
    """Whether ``n`` rows may vary in directions that the model does not resolve."""
    if model.covariance is None:
        return False
    resolved, covariance = jax.device_get((model.rank, model.covariance))
    return resolved < min(np.count_nonzero(covariance.diagonal()), n - 1)


def _is_unfilled(xp: ModuleType, filled: NumpyOrJax) -> NumpyOrJax:
    return ~xp.isfinite(filled)
