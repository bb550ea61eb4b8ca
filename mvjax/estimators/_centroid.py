"""scikit-learn's nearest-centroid classifier."""

from typing import Any

import numpy as np

from mvjax import discriminant
from mvjax._core import checks
from mvjax._rows.staging import HostBatch
from mvjax.estimators._base import attribute, refuse
from mvjax.estimators._gaussian import GaussianClassifier


class NearestCentroid(GaussianClassifier):
    """The nearest class mean, optionally shrunk toward the overall mean.

    As in scikit-learn, ``predict`` is Euclidean under equal priors, while scores and probabilities,
    and predictions under other priors, divide each feature by its pooled deviation. For scores that
    always agree with the predictions, use ``GaussianDiscriminant(kind="nearest_mean")``.
    """

    def __init__(
        self,
        metric: str = "euclidean",
        *,
        shrink_threshold: float | None = None,
        priors: Any = "uniform",
        missing: str = "error",
    ) -> None:
        self.metric = metric
        self.shrink_threshold = shrink_threshold
        self.priors = priors
        self.missing = missing

    centroids_ = attribute(lambda self: self.model_.means)

    def decision_function(self, X: Any) -> Any:
        """2·log P(k), less the squared standardised distance to each centroid."""
        scores = self._posterior(discriminant.scores, X)
        return self._decision(scores, np.log(np.square(self.class_prior_).sum()))

    def _posterior(self, score: Any, X: Any, model: Any = None) -> Any:
        return super()._posterior(score, X, vars(self).get("_standardised_"))

    def _learn(self, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        if self.metric != "euclidean":
            refuse("metric", self.metric, "only Euclidean centroids are means")
        if self.shrink_threshold is not None and not self.shrink_threshold >= 0:
            raise ValueError(
                f"shrink_threshold must not be negative; got {self.shrink_threshold!r}."
            )
        self._gather(HostBatch(X, y, weights), diagonal=True, pooled=True)
        if isinstance(self.priors, str):
            checks.choice("priors", self.priors, ("uniform", "empirical"))
            given = 1.0 if self.priors == "uniform" else None
        else:
            given = self._priors(self.priors)
        fit = discriminant.shrunken_centroids(self.moments_, self.shrink_threshold or 0.0, given)
        self._adopt(fit.euclidean, final=final)
        self.deviations_, self.within_class_std_dev_ = (
            np.array(fit.t_values),
            np.array(fit.deviations),
        )
        self.class_prior_, self._standardised_ = np.array(fit.priors), fit.standardised
        if not np.allclose(fit.priors, fit.euclidean.priors):
            self.model_ = fit.standardised
