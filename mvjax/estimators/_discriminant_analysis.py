"""scikit-learn's linear and quadratic discriminant analysis."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from mvjax import discriminant, fisher
from mvjax._core import checks
from mvjax._core.compiled import as_jit_argument
from mvjax._estimation.intensity import shrink_standardised
from mvjax._estimation.regularisation import Regularisation
from mvjax._rows.staging import HostBatch
from mvjax.discriminant import centred_plane, centred_scores
from mvjax.estimators._base import attribute, not_finite, refuse, warn_of_small_weights
from mvjax.estimators._classifier import fitted_priors
from mvjax.estimators._gaussian import GaussianClassifier
from mvjax.moments import Moments


class _DiscriminantAnalysis(GaussianClassifier):
    solver: str
    shrinkage: Any
    priors: Any
    covariance_estimator: Any
    tol: float

    means_ = attribute(lambda self: self.model_.means)
    priors_ = fitted_priors

    def _estimate(
        self, rows: HostBatch, kind: discriminant.Kind, options: Regularisation, *, final: bool
    ) -> None:
        """Fit ``model_``, with the class covariances that the arguments call for."""
        build = functools.partial(self._build, kind=kind, final=final, floor=self.tol)
        if self.covariance_estimator is not None:
            if self.shrinkage or rows.weights is not None or not final:
                refuse("covariance_estimator", self.covariance_estimator, _ALONE)
            self._gather(rows)
            build(self._from_covariance_estimator(rows), None, options=options)
        elif isinstance(self.shrinkage, str):
            checks.choice("A named shrinkage", self.shrinkage, ["auto"])
            self._gather(rows)
            warn_of_small_weights(self.moments_)
            build(
                shrink_standardised(self.moments_, rows if final else None), None, options=options
            )
        else:
            pooled = kind == "linear" and ("moments_" not in vars(self) or self.moments_.pooled)
            self._gather(rows, pooled=pooled)
            options = options.replace(shrinkage=as_jit_argument(self.shrinkage or 0.0))
            build(self.moments_, rows if final else None, options=options)

    def _from_covariance_estimator(self, rows: HostBatch) -> Moments:
        X, y = np.asarray(rows.X), rows.labels
        each = (clone(self.covariance_estimator).fit(X[y == k]) for k in np.unique(y))
        covariances = jnp.array([e.covariance_ for e in each], self.moments_.mean.dtype)
        return self.moments_.replace(scatter=self.moments_.weight[:, None, None] * covariances)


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
        checks.choice("solver", self.solver, ("svd", "lsqr", "eigen"))
        most = min(len(self.classes_) - 1, X.shape[1])
        self._n_components_ = most if self.n_components is None else self.n_components
        checks.whole_number("n_components", self._n_components_, 1, most)
        if np.ndim(self.shrinkage):
            refuse("shrinkage", self.shrinkage, "it must be one number")
        self._estimate(HostBatch(X, y, weights), "linear", Regularisation(), final=final)

    def _projection(self, *, whole: bool = False) -> fisher.Fisher:
        # Worked out when wanted, from the model's own factor, so that fitting never pays for it.
        return fisher.of_classifier(self.model_, None if whole else self._n_components_)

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
        rank = int(self.model_.structure.rank[0])
        return self._decision(scores, rank * math.log(2 * math.pi) / 2)

    def _learn(self, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        checks.choice("solver", self.solver, ("svd", "eigen"))
        if not 0 <= self.reg_param <= 1:
            raise ValueError(f"reg_param must lie in [0, 1]; got {self.reg_param!r}.")
        options = Regularisation.given(scale=1 - self.reg_param, ridge=self.reg_param)
        self._estimate(HostBatch(X, y, weights), "quadratic", options, final=final)
