"""scikit-learn's nearest-centroid classifier."""

from typing import Literal

import numpy as np

from mvjax import discriminant
from mvjax._src.core import checks
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.checks import PerClass, Policy
from mvjax._src.core.records import Record
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.discriminant.nearest_centroid import shrunken_centroids
from mvjax.estimators import _conventions
from mvjax.estimators._base import attribute, raise_unsupported
from mvjax.estimators._gaussian_classifier import GaussianClassifier


class NearestCentroid(GaussianClassifier):
    """The nearest class mean, optionally shrunk toward the overall mean.

    As in scikit-learn, ``predict`` is Euclidean under equal priors, while scores and probabilities,
    and predictions under other priors, divide each feature by its pooled deviation. For scores that
    always agree with the predictions, use ``GaussianDiscriminant(kind="nearest_mean")``.

    Args:
        metric: Only ``"euclidean"`` is supported.
        shrink_threshold: How far each centroid's t-values are moved toward zero.
        priors: ``"uniform"``, ``"empirical"``, or a probability for each class.
        missing: Whether NaN in a row to score is an ``"error"``, or left out (``"marginalize"``).
    """

    _rescaled_priors = "The priors do not sum to 1. Normalizing such that it sums to one."

    def __init__(
        self,
        metric: Literal["euclidean"] = "euclidean",
        *,
        shrink_threshold: float | None = None,
        priors: Literal["uniform", "empirical"] | NumbersLike = "uniform",
        missing: Policy = "error",
    ) -> None:
        self.metric = metric
        self.shrink_threshold = shrink_threshold
        self.priors = priors
        self.missing = missing

    centroids_ = attribute(lambda self: self.model_.means)

    def decision_function(self, X: RowsLike) -> NumpyOrJax:
        """2·log P(k), less the squared standardised distance to each centroid."""
        scores = self._score_classes(discriminant.scores, X)
        return self._as_decision_function(
            scores, _conventions.centroid_score_shift(self.class_prior_)
        )

    def _posterior_model(self) -> Record | None:
        return vars(self).get("_standardised_")

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        if self.metric != "euclidean":
            raise_unsupported("metric", self.metric, "only Euclidean centroids are means")
        if self.shrink_threshold is not None and not self.shrink_threshold >= 0:
            raise ValueError(
                f"shrink_threshold must not be negative; got {self.shrink_threshold!r}."
            )
        self._add_moments(rows, diagonal=True, pooled=True)
        if isinstance(self.priors, str):
            checks.choice("priors", self.priors, ("uniform", "empirical"))
            given: PerClass | None = 1.0 if self.priors == "uniform" else None
        else:
            given = self._validate_priors(self.priors)
        threshold = as_jit_argument(self.shrink_threshold or 0.0)
        fit = shrunken_centroids(self.moments_, threshold, given)
        self._set_model(fit.euclidean, final=final)
        self.deviations_, self.within_class_std_dev_ = (
            np.array(fit.t_values),
            np.array(fit.deviations),
        )
        self.class_prior_, self._standardised_ = np.array(fit.priors), fit.standardised
        if not np.allclose(fit.priors, fit.euclidean.priors):
            self.model_ = fit.standardised
