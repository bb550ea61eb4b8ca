"""scikit-learn's Gaussian naive Bayes."""

import numpy as np

from mvjax import discriminant, moments
from mvjax._src.core.checks import Policy
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.solvers.regularisation import Regularisation
from mvjax.estimators import _conventions
from mvjax.estimators._base import attribute
from mvjax.estimators._classifier import fitted_priors
from mvjax.estimators._gaussian_classifier import GaussianClassifier


class GaussianNB(GaussianClassifier):
    """Gaussian naive Bayes.

    Args:
        priors: A probability for each class; by default its share of the rows.
        var_smoothing: The share of the largest column variance that every variance gains. By
            default 1e-9, but no column gains more than 1e-4 of its own overall variance.
        missing: Whether NaN in a row to score is an ``"error"``, or left out (``"marginalize"``).
    """

    _negative_priors = "Priors must be non-negative"

    def __init__(
        self,
        *,
        priors: NumbersLike | None = None,
        var_smoothing: float | None = None,
        missing: Policy = "error",
    ) -> None:
        self.priors = priors
        self.var_smoothing = var_smoothing
        self.missing = missing

    theta_ = attribute(lambda self: self.moments_.mean)
    var_ = attribute(lambda self: self.model_.covariances)
    class_count_ = attribute(lambda self: self.moments_.weight)
    class_prior_ = fitted_priors

    @attribute
    def epsilon_(self) -> NumpyOrJax:
        """What each column's variances gained."""
        if self.var_smoothing is not None and self._is_of_format_1():
            return self.var_smoothing * moments.total(self.moments_).variance()
        return self._epsilon_

    def predict_joint_log_proba(self, X: RowsLike) -> NumpyOrJax:
        """log p(x | k) + log P(k)."""
        return self._score_classes(discriminant.log_joint, X)

    def _is_of_format_1(self) -> bool:
        """Whether this was loaded from format 1, which smooths by each column's own variance."""
        return self.__sklearn_is_fitted__() and "_epsilon_" not in vars(self)

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        share = self.var_smoothing
        if share is not None and not 0 <= share < np.inf:
            raise ValueError(f"var_smoothing must be finite and not negative; got {share!r}.")
        self._add_moments(rows, diagonal=True)
        summary = self.moments_
        if share is None or not self._is_of_format_1():
            summary, self._epsilon_ = _conventions.smoothed(summary, share)
            # Any smoothing above zero lifts variances clear of rounding, which ε alone may not.
            share = 0.0 if share == 0 else 1e-30
        options = Regularisation.given(smoothing=share).without_plain_zeros()
        self._fit_model(None, summary, "naive_bayes", options, final=final, floor=0)
