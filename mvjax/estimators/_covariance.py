"""scikit-learn's covariance estimators."""

from typing import Literal, Self

import numpy as np

from mvjax import gaussian, moments
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.models.gaussian.fitting import from_scatter
from mvjax._src.models.gaussian.scores import precision, projected_mahalanobis_sq
from mvjax.estimators import _conventions
from mvjax.estimators._base import Estimator, atomic, attribute
from mvjax.estimators._failed_rows import is_nan, not_finite
from mvjax.estimators._warnings import warn, warn_if_unresolved, warn_of_small_weights


class UnknownNormError(ValueError, NotImplementedError):
    """Caught both as mvjax's other bad arguments are, and as scikit-learn's unknown norm is."""


class EmpiricalCovariance(Estimator):
    """The maximum-likelihood covariance. If it is singular, distances use its pseudo-inverse.

    Args:
        store_precision: Whether ``precision_`` is available.
        assume_centered: Whether to take the mean as zero.
    """

    moments_: moments.Moments
    _shrinkage: Literal["auto", "oas"] | None = None

    def __init__(self, *, store_precision: bool = True, assume_centered: bool = False) -> None:
        self.store_precision = store_precision
        self.assume_centered = assume_centered

    location_ = attribute(lambda self: self.model_.mean)
    covariance_ = attribute(lambda self: self.model_.covariance)
    precision_ = attribute(lambda self: precision(self.model_) if self.store_precision else None)

    @atomic
    def fit(self, X: RowsLike, y: object = None, sample_weight: NumbersLike | None = None) -> Self:
        """Estimate the mean and covariance of the rows."""
        return self._update(X, sample_weight, final=True)

    @atomic
    def partial_fit(
        self, X: RowsLike, y: object = None, sample_weight: NumbersLike | None = None
    ) -> Self:
        """Add rows to those seen so far."""
        return self._update(X, sample_weight, final=False)

    def get_precision(self) -> np.ndarray:
        """The inverse of the covariance, or its pseudo-inverse."""
        return attribute(lambda fitted: precision(fitted.model_)).fget(self)

    def mahalanobis(self, X: RowsLike) -> NumpyOrJax:
        """Each row's squared Mahalanobis distance."""
        return self._score(projected_mahalanobis_sq, X, failed=not_finite)

    def score(self, X_test: RowsLike, y: object = None) -> float:
        """The rows' mean log-density: −∞ if one is off a singular normal's subspace."""
        return float(
            np.asarray(self._score(gaussian.logpdf, X_test, failed=is_nan)).mean(dtype=float)
        )

    def error_norm(
        self,
        comp_cov: NumbersLike,
        norm: _conventions.Norm = "frobenius",
        scaling: bool = True,
        squared: bool = True,
    ) -> float:
        """The distance to ``comp_cov``; ``scaling`` divides its square by the feature count."""
        if norm not in ("frobenius", "spectral"):
            raise UnknownNormError(f"norm must be 'frobenius' or 'spectral'; got {norm!r}.")
        error = np.asarray(comp_cov) - self.covariance_
        return _conventions.matrix_norm(error, norm, scaled=scaling, squared=squared)

    def _update(self, X: RowsLike, sample_weight: NumbersLike | None, *, final: bool) -> Self:
        rows = self._training_batch(X, sample_weight)
        if final and len(rows.X) == 1:
            warn("Only one sample available. You may want to reshape your data array.")
        with self._precision_scope():
            self._merge_into("moments_", self._moments_of(rows, read_once=not final))
            again, centred = rows if final else None, not self.assume_centered
            model, shrinkage = from_scatter(again, self.moments_, self._shrinkage, centred=centred)
            if shrinkage is not None:
                warn_of_small_weights(self.moments_)
                self.shrinkage_ = float(np.asarray(shrinkage))
            self._set_model(model, final=final)
            if not final:
                warn_if_unresolved(model, self.moments_, model.whitener)
        return self


class LedoitWolf(EmpiricalCovariance):
    """The covariance, shrunk by Ledoit and Wolf's intensity. Rows are always read in blocks.

    Args:
        store_precision: Whether ``precision_`` is available.
        assume_centered: Whether to take the mean as zero.
        block_size: Has no effect.
    """

    _shrinkage = "auto"

    def __init__(
        self, *, store_precision: bool = True, assume_centered: bool = False, block_size: int = 1000
    ) -> None:
        super().__init__(store_precision=store_precision, assume_centered=assume_centered)
        self.block_size = block_size

    partial_fit = property()  # type: ignore[assignment]  # the intensity needs a second pass


class OAS(EmpiricalCovariance):
    """The covariance, shrunk by the oracle approximating intensity.

    Args:
        store_precision: Whether ``precision_`` is available.
        assume_centered: Whether to take the mean as zero.
    """

    _shrinkage = "oas"
