"""scikit-learn's covariance estimators."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mvjax import gaussian, moments, shrinkage
from mvjax._core import checks
from mvjax._estimation.intensity import ledoit_wolf_intensity
from mvjax._rows.staging import HostBatch
from mvjax.estimators._base import (
    Estimator,
    atomic,
    attribute,
    not_finite,
    status_of,
    warn_of_small_weights,
)
from mvjax.moments import about_origin
from mvjax.shrinkage import shrunk_by


class EmpiricalCovariance(Estimator):
    """The maximum-likelihood covariance. Distances ignore constant and redundant features."""

    moments_: moments.Moments

    def __init__(self, *, store_precision: bool = True, assume_centered: bool = False) -> None:
        self.store_precision = store_precision
        self.assume_centered = assume_centered

    location_ = attribute(lambda self: self.model_.mean)
    covariance_ = attribute(lambda self: self.model_.covariance)
    precision_ = attribute(lambda self: self._inverse() if self.store_precision else None)

    @atomic
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Estimate the mean and covariance of the rows."""
        return self._update(X, sample_weight, final=True)

    @atomic
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far."""
        return self._update(X, sample_weight, final=False)

    def get_precision(self) -> np.ndarray:
        """The inverse of the covariance, or its pseudo-inverse."""
        return attribute(EmpiricalCovariance._inverse).fget(self)

    def mahalanobis(self, X: Any) -> Any:
        """Each row's squared Mahalanobis distance."""
        return self._score(gaussian.mahalanobis_sq, X, failed=not_finite)

    def score(self, X_test: Any, y: Any = None) -> float:
        """The rows' mean log-density."""
        return float(
            np.asarray(self._score(gaussian.logpdf, X_test, failed=not_finite)).mean(dtype=float)
        )

    def error_norm(
        self, comp_cov: Any, norm: str = "frobenius", scaling: bool = True, squared: bool = True
    ) -> float:
        """The distance to ``comp_cov``; ``scaling`` divides its square by the feature count."""
        checks.choice("norm", norm, ("frobenius", "spectral"))
        error = np.asarray(comp_cov) - self.covariance_
        size = np.linalg.norm(error, 2 if norm == "spectral" else "fro") / len(error) ** (
            scaling / 2
        )
        return float(size**2 if squared else size)

    def _update(self, X: Any, sample_weight: Any, *, final: bool) -> Self:
        X, weights = self._training(X, sample_weight)
        with self._precision():
            self._accumulate("moments_", self._summarise(HostBatch(X, weights=weights)))
            summary = about_origin(self.moments_) if self.assume_centered else self.moments_
            estimate = self._estimate(summary, X, weights)
            parameters = estimate.mean, estimate.covariance
            model = gaussian.from_covariance(*parameters, allow_singular=True)
            self._adopt(
                model.replace(fault=estimate.fault) if status_of(estimate) else model, final=final
            )
        return self

    def _estimate(self, summary: moments.Moments, X: Any, weights: Any) -> shrinkage.Shrunk:
        return shrunk_by(summary, jnp.zeros((), summary.mean.dtype))

    def _inverse(self) -> Any:
        return gaussian.precision(self.model_)


class LedoitWolf(EmpiricalCovariance):
    """The covariance, shrunk by Ledoit and Wolf's intensity. Rows are always read in blocks."""

    def __init__(
        self, *, store_precision: bool = True, assume_centered: bool = False, block_size: int = 1000
    ) -> None:
        super().__init__(store_precision=store_precision, assume_centered=assume_centered)
        self.block_size = block_size

    partial_fit = property()  # type: ignore[assignment]  # the intensity needs a second pass

    def _estimate(self, summary: moments.Moments, X: Any, weights: Any) -> shrinkage.Shrunk:
        warn_of_small_weights(summary)
        intensity = ledoit_wolf_intensity(summary, HostBatch(X, weights=weights))
        self.shrinkage_ = float(intensity)
        return shrunk_by(summary, intensity)


class OAS(EmpiricalCovariance):
    """The covariance, shrunk by the oracle approximating intensity."""

    def _estimate(self, summary: moments.Moments, X: Any, weights: Any) -> shrinkage.Shrunk:
        warn_of_small_weights(summary)
        estimate = shrinkage.oas_from_moments(summary)
        self.shrinkage_ = float(estimate.shrinkage)
        return estimate
