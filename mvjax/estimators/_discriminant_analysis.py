"""scikit-learn's linear and quadratic discriminant analysis."""

import copy
import functools
from typing import Any, Literal

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from mvjax import discriminant, fisher
from mvjax._src.core import checks
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.checks import Policy
from mvjax._src.core.records import Record
from mvjax._src.core.status import Status
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.discriminant.kinds import Kind
from mvjax._src.models.discriminant.scores import centred_plane, centred_scores
from mvjax._src.models.fisher import of_classifier
from mvjax._src.solvers.regularisation import Regularisation
from mvjax.estimators import _conventions
from mvjax.estimators._base import attribute, raise_unsupported
from mvjax.estimators._classifier import fitted_priors
from mvjax.estimators._failed_rows import not_finite
from mvjax.estimators._gaussian_classifier import GaussianClassifier
from mvjax.estimators._warnings import status_of
from mvjax.moments import Moments

Solver = Literal["svd", "lsqr", "eigen"]


class _DiscriminantAnalysis(GaussianClassifier):
    """What the linear and quadratic classifiers share: the ways to estimate covariances."""

    solver: Solver
    shrinkage: float | Literal["auto"] | None
    priors: NumbersLike | None
    covariance_estimator: BaseEstimator | None
    tol: float

    means_ = attribute(lambda self: self.model_.means)
    priors_ = fitted_priors

    def _estimate(
        self, rows: HostBatch, kind: Kind, options: Regularisation, *, final: bool
    ) -> None:
        """Fit ``model_``, with the class covariances that the arguments call for."""
        fit = functools.partial(self._fit_model, final=final, floor=self.tol)
        if self.covariance_estimator is not None:
            if self.shrinkage:
                raise ValueError(
                    "covariance_estimator and shrinkage parameters are not None. Only one of the "
                    "two can be set: together they are not supported."
                )
            if not final:
                raise_unsupported(
                    "covariance_estimator", self.covariance_estimator, "partial_fit keeps no rows"
                )
            self._add_moments(rows)
            fit(None, self._from_covariance_estimator(rows), kind, options)
        elif isinstance(self.shrinkage, str):
            checks.choice("A named shrinkage", self.shrinkage, ["auto"])
            fit(*self._rows_or_moments(rows, final=final), kind, options, standardise=True)
        else:
            if self.shrinkage:
                options = options.replace(shrinkage=as_jit_argument(self.shrinkage))
            pooled = kind == "linear" and (not hasattr(self, "moments_") or self.moments_.pooled)
            fit(*self._rows_or_moments(rows, final=final, pooled=pooled), kind, options)

    def _from_covariance_estimator(self, rows: HostBatch) -> Moments:
        """``moments_``, with each class's covariance as ``covariance_estimator`` gives it."""
        X, y = np.asarray(rows.X), np.asarray(rows.labels)
        weights = np.ones(len(X)) if rows.weights is None else np.asarray(rows.weights)
        members = ((y == k) & (weights > 0) for k in range(len(self.classes_)))
        covariances = [self._class_covariance(X[each], weights[each]) for each in members]
        return _conventions.with_covariances(self.moments_, covariances)

    def _class_covariance(self, X: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """What ``covariance_estimator`` makes of one class's rows, each ``weights`` times over."""
        if not len(X):
            return np.zeros((X.shape[1], X.shape[1]))
        # Any: it needs only a fit method, so it may not be one that scikit-learn can clone.
        estimator: Any = copy.copy(self.covariance_estimator)
        if (weights == 1).all():
            estimator.fit(X)
        elif has_fit_parameter(estimator, "sample_weight"):
            estimator.fit(X, sample_weight=weights)
        elif (weights % 1 == 0).all():
            estimator.fit(X.repeat(weights.astype(int), axis=0))
        else:
            raise_unsupported(
                "covariance_estimator", estimator, "it takes no weights, and these are not whole"
            )
        if not hasattr(estimator, "covariance_"):
            raise ValueError(f"{type(estimator).__name__} does not have a covariance_ attribute.")
        return np.atleast_2d(estimator.covariance_)


class LinearDiscriminantAnalysis(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, _DiscriminantAnalysis
):
    """The linear classifier, and Fisher's projection as ``transform``.

    ``projection_`` is the :class:`mvjax.fisher.Fisher` record behind ``transform``.

    Args:
        solver: Has no effect: each gives the same model, with every attribute.
        shrinkage: How far, from 0 to 1, to shrink the covariance; ``"auto"`` for Ledoit and Wolf's
            intensity.
        priors: A probability for each class; by default its share of the rows.
        n_components: How many coordinates ``transform`` gives; by default all.
        store_covariance: Has no effect: ``covariance_`` is always available.
        tol: The share of its variance that each column gains, with a warning, if the pooled
            covariance is singular in a direction that separates the classes. 0 makes that an error.
        covariance_estimator: An estimator whose ``covariance_`` is used for each class.
        missing: Whether NaN in a row to score is an ``"error"``, or left out (``"marginalize"``).
    """

    def __init__(
        self,
        solver: Solver = "svd",
        shrinkage: float | Literal["auto"] | None = None,
        priors: NumbersLike | None = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: BaseEstimator | None = None,
        *,
        missing: Policy = "error",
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
    coef_ = attribute(lambda self: self._coef_and_intercept()[0])
    intercept_ = attribute(lambda self: self._coef_and_intercept()[1])
    projection_ = attribute(lambda self: self._projection())
    xbar_ = attribute(lambda self: self._projection().mean)
    scalings_ = attribute(lambda self: self._projection(whole=True).directions)
    explained_variance_ratio_ = attribute(lambda self: self._projection().explained_variance_ratio)

    def decision_function(self, X: RowsLike) -> NumpyOrJax:
        """``X @ coef_.T + intercept_``, computed about the mean."""
        return self._as_decision_function(self._score_classes(centred_scores, X))

    def transform(self, X: RowsLike) -> NumpyOrJax:
        """The rows' coordinates along Fisher's directions."""
        check_is_fitted(self)
        with self._precision_scope():
            projection = self._projection()
        return self._as_transformed(
            self._score(fisher.transform, X, model=projection, failed=not_finite)
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self._n_components_

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        checks.choice("solver", self.solver, ("svd", "lsqr", "eigen"))
        most = min(len(self.classes_) - 1, rows.X.shape[1])
        self._n_components_ = most if self.n_components is None else self.n_components
        checks.whole_number("n_components", self._n_components_, 1)
        if self._n_components_ > most:
            raise ValueError(
                "n_components cannot be larger than min(n_features, n_classes - 1): it must be "
                f"at most {most}; got {self.n_components}."
            )
        if self.shrinkage is not None and np.ndim(self.shrinkage):
            raise_unsupported("shrinkage", self.shrinkage, "it must be one number")
        self._estimate(rows, "linear", Regularisation.given(target="spherical"), final=final)

    def _projection(self, *, whole: bool = False) -> fisher.Fisher:
        # Worked out when wanted, from the model's own factor, so that fitting never pays for it.
        return of_classifier(self.model_, None if whole else self._n_components_)

    def _coef_and_intercept(self) -> tuple[jax.Array, ...]:
        """Each class's slopes and intercept; for two classes, the second's less the first's."""
        self._raise_if_faulty(self.model_)
        plane = centred_plane(self.model_)
        return tuple(a[1:] - a[:1] for a in plane) if len(self.classes_) == 2 else plane


class QuadraticDiscriminantAnalysis(_DiscriminantAnalysis):
    """The quadratic classifier.

    Args:
        solver: Has no effect: each gives the same model, with every attribute.
        shrinkage: How far, from 0 to 1, to shrink the covariance; ``"auto"`` for Ledoit and Wolf's
            intensity.
        priors: A probability for each class; by default its share of the rows.
        reg_param: Σ ← (1 − reg_param)·Σ + reg_param·I, for each class.
        store_covariance: Has no effect: ``covariance_`` is always available.
        tol: As in :class:`LinearDiscriminantAnalysis`.
        covariance_estimator: An estimator whose ``covariance_`` is used for each class.
        missing: Whether NaN in a row to score is an ``"error"``, or left out (``"marginalize"``).
    """

    def __init__(
        self,
        *,
        solver: Literal["svd", "eigen"] = "svd",
        shrinkage: float | Literal["auto"] | None = None,
        priors: NumbersLike | None = None,
        reg_param: float = 0.0,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: BaseEstimator | None = None,
        missing: Policy = "error",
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
    scalings_ = attribute(lambda self: _conventions.principal_variances(self.model_))
    rotations_ = attribute(lambda self: _conventions.class_eigenvectors(self.model_))

    def decision_function(self, X: RowsLike) -> NumpyOrJax:
        """log p(x | k) + log P(k), without the constant −(d/2)·log 2π."""
        scores = self._score_classes(discriminant.scores, X)
        return self._as_decision_function(scores, _conventions.quadratic_score_shift(self.model_))

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        checks.choice("solver", self.solver, ("svd", "eigen"))
        if not 0 <= self.reg_param <= 1:
            raise ValueError(f"reg_param must lie in [0, 1]; got {self.reg_param!r}.")
        options = Regularisation.given(
            target="spherical", scale=1 - self.reg_param, ridge=self.reg_param
        )
        self._estimate(rows, "quadratic", options, final=final)

    def _raise_if_faulty(self, record: Record) -> None:
        try:
            super()._raise_if_faulty(record)
        except ValueError as error:
            if status_of(record) != Status.SINGULAR_CLASS:
                raise
            k = int(record.fault[1])
            cause = f"The covariance matrix of class {self.classes_[k]} is not full rank."
            if "moments_" in vars(self) and self.moments_.count[k] == 1:
                cause += f" y has only 1 sample in class {self.classes_[k]}."
            raise np.linalg.LinAlgError(f"{cause} {error}") from None  # a kind of ValueError
