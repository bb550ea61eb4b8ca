"""scikit-learn's least squares and ridge regression."""

import functools
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.model_selection import GridSearchCV
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted

from mvjax import moments, regression
from mvjax._core import checks
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch
from mvjax.estimators._base import Estimator, atomic, attribute, not_finite, refuse


class _LeastSquares(MultiOutputMixin, RegressorMixin, Estimator):
    """Holds the joint moments of rows and targets as ``moments_``, unless it solved the dual."""

    fit_intercept: bool
    moments_: moments.Moments

    coef_ = attribute(lambda self: self._checked().coef.T)
    intercept_ = attribute(lambda self: self._checked().intercept if self.fit_intercept else 0.0)

    @atomic
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit, reading the rows again to refine, or for QR, if their conditioning calls for it."""
        X, y, weights = self._problem(X, y, sample_weight)
        with self._precision():
            if len(X) >= X.shape[1]:
                self.moments_ = self._summarise(_batch(X, y, weights))
            self._solve(
                functools.partial(self._from_rows, X, y, weights), X, y, weights, final=True
            )
        return self

    @atomic
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows to those seen so far. It cannot refine, so ill-conditioning raises on use."""
        if self.__sklearn_is_fitted__() and "moments_" not in vars(self):
            raise ValueError("A fit to fewer rows than features keeps no moments to add to.")
        X, y, weights = self._problem(X, y, sample_weight)
        self._passes_ = 1
        with self._precision():
            self._accumulate("moments_", self._summarise(_batch(X, y, weights)))
            options = {"n_targets": y.size // len(y), "intercept": self.fit_intercept}
            solve = functools.partial(regression.from_moments, self.moments_, **options)
            self._solve(solve, X, y, weights, final=False)
        return self

    def predict(self, X: Any) -> Any:
        """``X @ coef_.T + intercept_``, computed about the mean."""
        return self._score(regression.predict, X, failed=not_finite)

    def _ridges(self, X: Any, y: Any, weights: Any) -> Any:
        """Check the arguments, and return one ridge or one a target."""
        raise NotImplementedError

    def _is_vector(self, y: Any) -> bool:
        return y.ndim == 1

    def _problem(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        if y is None:
            raise ValueError("A regression requires y to be passed, but the target y is None.")
        X, weights = self._training(X, sample_weight)
        dtype = np.float64 if self._double_ else np.float32
        if not isinstance(y, jax.Array):
            y = check_array(y, dtype=dtype, ensure_2d=False, input_name="y")
        check_consistent_length(X, y)
        with self._precision():
            return X, y.astype(dtype, copy=False), weights

    def _from_rows(self, X: Any, y: Any, weights: Any, *, ridge: float) -> regression.Regression:
        Y, self._passes_ = y.reshape(len(y), -1), 1
        if "moments_" not in vars(self):
            return regression.fit(X, Y, weights=weights, ridge=ridge, intercept=self.fit_intercept)
        model, self._passes_ = regression.from_passes(
            self.moments_,
            _batch(X, y, weights),
            n_targets=Y.shape[1],
            ridge=ridge,
            intercept=self.fit_intercept,
        )
        return model

    def _solve(self, solve: Any, X: Any, y: Any, weights: Any, *, final: bool) -> None:
        ridges, t = np.ravel(self._ridges(X, y, weights)).astype(float), y.size // len(y)
        if len(ridges) not in (1, t):
            raise ValueError(
                f"alpha must be a number, or one for each of {t} targets; got {ridges}."
            )
        model = regression.join_targets([solve(ridge=ridge) for ridge in ridges])
        self._adopt(regression.finished(model, vector=self._is_vector(y)), final=final)

    def _checked(self) -> regression.Regression:
        self._check(self.model_)
        return self.model_


class LinearRegression(_LeastSquares):
    """Least squares, right to the conditioning of the rows, with its inference."""

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive

    rank_ = attribute(lambda self: self.model_.rank)

    @attribute
    def singular_(self) -> Any:
        """The singular values of the centred rows; from moments, to √eps of the largest."""
        if "moments_" not in vars(self):
            return self._singular_
        d = self.n_features_in_
        return regression.singular_values_of_moments(self.moments_, d, self.fit_intercept)

    def summary(self, *, weighting: str = "frequency") -> regression.Summary:
        """Standard errors, tests and R², as :func:`mvjax.regression.summary` gives them."""
        check_is_fitted(self)
        with self._precision():
            names = vars(self).get("feature_names_in_")
            summary = regression.summary(self.model_, weighting=weighting, names=names)
        self._check(summary)
        return jax.device_get(summary)

    def interval(
        self, X: Any, *, weighting: str = "frequency", **options: Any
    ) -> regression.Interval:
        """Confidence or prediction bounds, with options as in :func:`mvjax.regression.interval`."""
        if "level" in options and not 0 < options["level"] < 1:
            raise ValueError(f"level must lie between 0 and 1; got {options['level']!r}.")
        self.summary(weighting=weighting)
        self.predict(X)  # raises for a row that cannot be scored
        X = self._rows(X, reset=False)
        with self._precision(X):
            bounds = regression.interval(self.model_, X, weighting=weighting, **options)
        return bounds if isinstance(X, jax.Array) else jax.device_get(bounds)

    def _ridges(self, X: Any, y: Any, weights: Any) -> float:
        if self.positive:
            refuse("positive", self.positive, _UNCONSTRAINED)
        if self.tol != 1e-6:
            refuse("tol", self.tol, "the rank is decided at the precision of the rows")
        return 0.0

    def _from_rows(self, X: Any, y: Any, weights: Any, *, ridge: float) -> regression.Regression:
        model = super()._from_rows(X, y, weights, ridge=ridge)
        if "moments_" not in vars(self):
            rows = Batch(*_batch(X, y, weights))
            self._singular_ = regression.singular_values(rows, self.fit_intercept)
        return model


class _Penalised(_LeastSquares):
    def _is_vector(self, y: Any) -> bool:
        return y.size == len(y)  # scikit-learn's ridge drops the axis of a single target


class Ridge(_Penalised):
    """Ridge regression. It is solved exactly, which meets any ``tol`` or ``max_iter``.

    Attributes:
        n_iter_: For each target, how many passes were made over the rows.
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    n_iter_ = attribute(lambda self: np.full(self.model_.level.size, self._passes_))

    def _ridges(self, X: Any, y: Any, weights: Any) -> Any:
        checks.choice("solver", self.solver, _RIDGE_SOLVERS)
        if self.positive:
            refuse("positive", self.positive, _UNCONSTRAINED)
        self.solver_ = "cholesky"
        return self.alpha


class RidgeCV(_Penalised):
    """Ridge regression, with ``alpha_`` chosen by exact leave-one-out error, or by ``cv``.

    Attributes:
        best_score_: Minus the mean squared error at ``alpha_``.
        loo_error_: That error for each of ``alphas`` and each target.
    """

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    partial_fit = property()  # type: ignore[assignment]  # leaving rows out needs them all

    def _ridges(self, X: Any, y: Any, weights: Any) -> Any:
        checks.choice("gcv_mode", self.gcv_mode, (None, "auto", "svd", "eigen"))
        if self.store_cv_results:
            refuse("store_cv_results", True, "errors are summed a block at a time; see loo_error_")
        if self.cv is not None:
            return self._search(X, y, weights)
        checks.choice("Without cv, scoring", self.scoring, (None, "neg_mean_squared_error"))
        if len(X) < 2:
            raise ValueError("Leaving one row out needs two or more; got 1 sample.")
        alphas, Y = np.ravel(self.alphas).astype(float), y.reshape(len(y), -1)
        path = regression.ridge_path(X, Y, alphas, weights=weights, intercept=self.fit_intercept)
        self._check(path)
        self.loo_error_ = np.array(path.loo_error)
        each = self.alpha_per_target and Y.shape[1] > 1
        errors = self.loo_error_ if each else self.loo_error_.mean(1)
        self.alpha_, self.best_score_ = alphas[np.nanargmin(errors, 0)], -np.nanmin(errors, 0)
        return self.alpha_

    def _search(self, X: Any, y: Any, weights: Any) -> float:
        if self.alpha_per_target:
            refuse("alpha_per_target", True, "it needs cv=None")
        ridge, grid = Ridge(fit_intercept=self.fit_intercept), {"alpha": np.ravel(self.alphas)}
        search = GridSearchCV(
            ridge, grid, scoring=self.scoring, cv=self.cv, refit=False, error_score="raise"
        )
        search.fit(X, y, **({} if weights is None else {"sample_weight": weights}))
        self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_
        return self.alpha_


def _batch(X: Any, y: Any, weights: Any) -> HostBatch:
    return HostBatch(X, weights=weights, targets=y.reshape(len(y), -1))


_UNCONSTRAINED = "constrained coefficients have no closed form"
_RIDGE_SOLVERS = "auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"
