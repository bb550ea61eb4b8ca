"""Imputation as a transformer."""

from typing import Any, Self

from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning

from mvjax import impute
from mvjax.estimators._base import Estimator, atomic, attribute, warn


class GaussianImputer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Fill NaNs by ``"mean"`` or ``"regression"``, as :mod:`mvjax.impute` does. Shapes are kept."""

    def __init__(
        self, method: str = "regression", *, max_iter: int = 1000, tol: float | None = None
    ) -> None:
        self.method = method
        self.max_iter = max_iter
        self.tol = tol

    mean_ = attribute(lambda self: self.model_.mean)
    covariance_ = attribute(lambda self: self.model_.covariance)
    n_iter_ = attribute(lambda self: self.model_.n_iter)
    converged_ = attribute(lambda self: self.model_.converged)
    _fills_gaps = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @atomic
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Estimate the normal. EM reads the rows many times, so they go to the device whole."""
        X, weights = self._training(X, sample_weight)
        with self._precision():
            self._adopt(impute.fit(X, weights=weights, **self.get_params()), final=True)
        if not self.converged_:
            warn(
                f"EM did not converge in {self.max_iter} steps: raise max_iter.", ConvergenceWarning
            )
        return self

    def transform(self, X: Any) -> Any:
        """``X`` with its NaNs filled."""
        return self._score(impute.transform, X, failed=_unfilled)


def _unfilled(xp: Any, filled: Any) -> Any:
    return ~xp.isfinite(filled)
