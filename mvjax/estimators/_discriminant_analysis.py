"""scikit-learn's linear and quadratic discriminant analysis."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from mvjax import _checks, discriminant, fisher
from mvjax._compiled import compiled
from mvjax.discriminant._scores import centred_plane, centred_scores
from mvjax.estimators._base import attribute, not_finite, refuse
from mvjax.estimators._classifier import fitted_priors
from mvjax.estimators._gaussian import GaussianClassifier
from mvjax.estimators._shrinkage import toward_diagonal
from mvjax.moments import Moments


class _DiscriminantAnalysis(GaussianClassifier):
    solver: str
    shrinkage: Any
    priors: Any
    covariance_estimator: Any

    means_ = attribute(lambda self: self.model_.means)
    priors_ = fitted_priors

    def _estimate(
        self, X: Any, y: Any, weights: Any, *, final: bool, pooled: bool
    ) -> tuple[Moments, dict[str, Any]]:
        """Moments with the scatter that the arguments call for, and the options left over."""
        options = {"priors": self._priors(self.priors), "shrinkage": 0.0}
        if self.covariance_estimator is not None:
            if self.shrinkage or weights is not None or not final:
                refuse("covariance_estimator", self.covariance_estimator, _ALONE)
            self._gather(X, y, None)
            each = (
                clone(self.covariance_estimator).fit(np.asarray(X)[y == k]) for k in np.unique(y)
            )
            covariances = jnp.array([e.covariance_ for e in each], self.moments_.mean.dtype)
            scatter = self.moments_.weight[:, None, None] * covariances
            return self.moments_.replace(scatter=scatter), options
        if isinstance(self.shrinkage, str):
            _checks.choice("A named shrinkage", self.shrinkage, ["auto"])
            self._gather(X, y, weights)
            return toward_diagonal(self.moments_, (X, y, weights), final=final), options
        self._gather(
            X, y, weights, pooled=pooled and ("moments_" not in vars(self) or self.moments_.pooled)
        )
        return self.moments_, options | {"shrinkage": self.shrinkage or 0.0}


_ALONE = "it cannot be combined with shrinkage, sample_weight or partial_fit"


class LinearDiscriminantAnalysis(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, _DiscriminantAnalysis
):
    """The linear classifier, and Fisher's projection as ``transform``.

    Every ``solver`` gives the same model, with every attribute. ``tol`` is the share of its
    variance that each column gains, with a warning, if the pooled covariance is singular in a
    direction that separates the classes; 0 makes that an error. ``projection_`` is the
    :class:`mvjax.fisher.Fisher` record behind ``transform``.
    """

    def __init__(
        self,
        solver: str = "svd",
        shrinkage: Any = None,
        priors: Any = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: Any = None,
        *,
        missing: str = "error",
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_components = n_components
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator
        self.missing = missing

    covariance_ = attribute(lambda self: self.model_.covariances[0])
    coef_ = attribute(lambda self: self._plane()[0])
    intercept_ = attribute(lambda self: self._plane()[1])
    projection_ = attribute(lambda self: self._projection())
    xbar_ = attribute(lambda self: self._projection().mean)
    scalings_ = attribute(lambda self: self._projection(whole=True).directions)
    explained_variance_ratio_ = attribute(lambda self: self._projection().explained_variance_ratio)

    def decision_function(self, X: Any) -> Any:
        """``X @ coef_.T + intercept_``, computed about the mean."""
        return self._decision(self._posterior(centred_scores, X))

    def transform(self, X: Any) -> Any:
        """The rows' coordinates along Fisher's directions."""
        check_is_fitted(self)
        with self._precision():
            projection = self._projection()
        return self._score(fisher.transform, X, model=projection, failed=not_finite)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self._n_components_

    def _learn(self, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        _checks.choice("solver", self.solver, ("svd", "lsqr", "eigen"))
        most = min(len(self.classes_) - 1, X.shape[1])
        self._n_components_ = most if self.n_components is None else self.n_components
        _checks.whole("n_components", self._n_components_, 1, most)
        summary, options = self._estimate(X, y, weights, final=final, pooled=True)
        _checks.scalars(summary.mean, shrinkage=options["shrinkage"])
        self._build(summary, final=final, floor=self.tol, kind="linear", **options)

    def _projection(self, *, whole: bool = False) -> fisher.Fisher:
        # Worked out when wanted, from the model's own factor, so that fitting never pays for it.
        return _project(self.model_, None if whole else self._n_components_)

    def _plane(self) -> tuple[Any, ...]:
        self._check(self.model_)
        plane = centred_plane(self.model_)
        return tuple(a[1:] - a[:1] for a in plane) if len(self.classes_) == 2 else plane


class QuadraticDiscriminantAnalysis(_DiscriminantAnalysis):
    """The quadratic classifier. ``reg_param`` blends each covariance with the identity.

    Every ``solver`` gives the same model. ``tol`` is as in :class:`LinearDiscriminantAnalysis`.
    """

    def __init__(
        self,
        *,
        solver: str = "svd",
        shrinkage: Any = None,
        priors: Any = None,
        reg_param: float = 0.0,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: Any = None,
        missing: str = "error",
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.reg_param = reg_param
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator
        self.missing = missing

    covariance_ = attribute(lambda self: list(self.model_.covariances))
    scalings_ = attribute(lambda self: list(jnp.linalg.eigvalsh(self.model_.covariances)[:, ::-1]))
    rotations_ = attribute(
        lambda self: list(jnp.linalg.eigh(self.model_.covariances)[1][..., ::-1])
    )

    def decision_function(self, X: Any) -> Any:
        """log p(x | k) + log P(k), without the constant −(d/2)·log 2π."""
        scores = self._posterior(discriminant.scores, X)
        rank = np.count_nonzero(np.asarray(self.model_.whiteners)[0].diagonal())
        return self._decision(scores, rank * math.log(2 * math.pi) / 2)

    def _learn(self, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        _checks.choice("solver", self.solver, ("svd", "eigen"))
        if not 0 <= self.reg_param <= 1:
            raise ValueError(f"reg_param must lie in [0, 1]; got {self.reg_param!r}.")
        summary, options = self._estimate(X, y, weights, final=final, pooled=False)
        if self.reg_param:
            summary = summary.replace(scatter=(1 - float(self.reg_param)) * summary.scatter)
        self._build(summary, final=final, floor=self.tol, ridge=self.reg_param, **options)


@compiled("n_components")
def _project(model: discriminant.Discriminant, n_components: int | None) -> fisher.Fisher:
    parts = model.means, model.priors, model.covariances[0], model.whiteners[0]
    return fisher._from_factor(*parts, n_components, model.fault)
