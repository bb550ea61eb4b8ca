"""scikit-learn's least squares and ridge regression."""

import contextlib
import functools
from collections.abc import Iterator, Sized
from typing import Any, Literal, Self, cast, get_args

import jax
import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import assert_all_finite, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted

from mvjax import moments, regression
from mvjax._src.core import checks
from mvjax._src.core.feature_names import agreed_names
from mvjax._src.core.records import Names, as_names
from mvjax._src.io.arrays import as_numbers, column_names, in_standard_types
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.regression.dual import singular_values, singular_values_of_moments
from mvjax._src.models.regression.fitting import solve, solves_dual
from mvjax._src.models.regression.inference import Weighting
from mvjax._src.models.regression.problem import LeastSquares
from mvjax._src.ops.class_sums import targets_kept_apart
from mvjax._src.ops.runtime.batch import Batch
from mvjax.estimators._base import Estimator, atomic, attribute, raise_unsupported
from mvjax.estimators._failed_rows import not_finite
from mvjax.estimators._warnings import warn_if_unresolved

RidgeSolver = Literal["auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"]


class _LeastSquares(MultiOutputMixin, RegressorMixin, Estimator):
    """Holds the joint moments of rows and targets as ``moments_``, unless it solved the dual."""

    fit_intercept: bool
    moments_: moments.Moments

    coef_ = attribute(lambda self: self._validated_model().coef.T)

    @attribute
    def intercept_(self) -> jax.Array | float:
        """The constant term: one for each column of ``y``, or a number if ``y`` is a vector."""
        if not self.fit_intercept:
            return 0.0
        intercept = self._validated_model().intercept
        return intercept.reshape(-1) if vars(self).get("_target_columns_") else intercept

    @atomic
    def fit(self, X: RowsLike, y: NumbersLike, sample_weight: NumbersLike | None = None) -> Self:
        """Fit, reading the rows again to refine if their conditioning calls for it."""
        return self._fit_rows(self._regression_batch(X, y, sample_weight))

    @atomic
    def partial_fit(
        self, X: RowsLike, y: NumbersLike, sample_weight: NumbersLike | None = None
    ) -> Self:
        """Add rows to those seen so far. It cannot refine, so ill-conditioning raises on use."""
        if self.__sklearn_is_fitted__() and "moments_" not in vars(self):
            raise ValueError("A fit to fewer rows than features keeps no moments to add to.")
        rows = self._regression_batch(X, y, sample_weight)
        return self._fit_rows(rows, final=False)

    def predict(self, X: RowsLike) -> NumpyOrJax:
        """``X @ coef_.T + intercept_``, computed about the mean."""
        return self._score(regression.predict, X, failed=not_finite)

    def score(self, X: RowsLike, y: NumbersLike, sample_weight: NumbersLike | None = None) -> float:
        """R², averaged over the targets."""
        self._check_target_names(y)
        return super().score(X, y, sample_weight)

    def _fit_rows(self, rows: HostBatch, *, final: bool = True, **params: object) -> Self:
        """Add ``rows``, and set ``model_``. If ``final``, no more will come."""
        batch, y = with_target_matrix(rows), targets_of(rows)
        t = targets_of(batch).shape[1]
        with self._precision_scope(), _naming_bad_targets(y):
            if not (final and solves_dual(rows)):
                earlier = vars(self).get("moments_")
                apart = targets_kept_apart(batch) if earlier is None else earlier.n_targets
                n_targets = t if apart else 0
                summary = self._moments_of(batch, n_targets=n_targets, read_once=not final)
                self._merge_into("moments_", summary)
            ridges = np.ravel(self._choose_ridges(rows, **params)).astype(float)
            if len(ridges) not in (1, t):
                raise ValueError(
                    "Number of targets and number of penalties do not correspond: "
                    f"{len(ridges)} != {t}. alpha must be a number, or one for each target."
                )
            model, reread, _ = solve(
                LeastSquares(t, self.fit_intercept),
                vars(self).get("moments_"),
                batch if final else None,
                ridges if len(ridges) > 1 else ridges[0],
                None,
                vector=self._has_vector_output(y),
            )
            self._passes_, self._target_columns_ = 1 + int(jax.device_get(reread)), y.ndim == 2
            self._set_model(model, final=final)
            if not final and model.whitener is not None:
                warn_if_unresolved(model, self.moments_, model.whitener)
        return self

    def _choose_ridges(self, rows: HostBatch) -> NumbersLike:
        """Check the arguments, and return one ridge or one a target."""
        raise NotImplementedError

    def _has_vector_output(self, y: NumpyOrJax) -> bool:
        """Whether predictions are n values, with no axis of targets."""
        return y.ndim == 1

    def _regression_batch(
        self, X: RowsLike, y: NumbersLike, sample_weight: NumbersLike | None
    ) -> HostBatch:
        """The checked rows and weights, with the targets in the precision of the fit."""
        if y is None:
            raise ValueError("A regression requires y to be passed, but the target y is None.")
        if len(shape := getattr(sample_weight, "shape", ())) > 1:
            raise ValueError(f"Sample weights must be 1D array or scalar; got shape {shape}.")
        rows = self._training_batch(X, sample_weight)
        dtype = np.float64 if self._double_ else np.float32
        if names := self._check_target_names(y):
            self._target_names_ = names
        y = in_standard_types(y)
        if isinstance(y, jax.Array):
            targets = y
        else:
            targets = check_array(y, dtype=dtype, ensure_2d=False, ensure_all_finite=False)
        check_consistent_length(rows.X, targets)
        with self._precision_scope():
            return rows._replace(targets=targets.astype(dtype, copy=False))

    def _check_target_names(self, y: NumbersLike) -> Names:
        """The columns of ``y`` and of the targets that were fitted, which must agree."""
        return agreed_names(
            {"the fit": vars(self).get("_target_names_", ()), "y": as_names(column_names(y) or ())}
        )

    def _validated_model(self) -> regression.Regression:
        self._raise_if_faulty(self.model_)
        return self.model_


class LinearRegression(_LeastSquares):
    """Least squares, with standard errors, tests and intervals.

    Args:
        fit_intercept: Whether to fit a constant term.
        copy_X, n_jobs: Have no effect.
        tol: Only the default is supported: the rank is decided at the precision of the rows.
        positive: Only False is supported.
    """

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
    def singular_(self) -> jax.Array:
        """The singular values of the centred rows; from moments, to √eps of the largest."""
        if "moments_" not in vars(self):
            return self._singular_
        d = self.n_features_in_
        return singular_values_of_moments(self.moments_, d, self.fit_intercept)

    def summary(self, *, weighting: Weighting = "frequency") -> regression.Summary:
        """Standard errors, tests and R², as :func:`mvjax.regression.summary` gives them."""
        check_is_fitted(self)
        with self._precision_scope():
            names = vars(self).get("feature_names_in_")
            summary = regression.summary(self.model_, weighting=weighting, names=names)
        self._raise_if_faulty(summary)
        return jax.device_get(summary)

    def interval(
        self,
        X: RowsLike,
        *,
        weighting: Weighting = "frequency",
        **options: Any,  # passed on unchanged
    ) -> regression.Interval:
        """Confidence or prediction bounds, with options as in :func:`mvjax.regression.interval`."""
        if "level" in options and not 0 < options["level"] < 1:
            raise ValueError(f"level must lie between 0 and 1; got {options['level']!r}.")
        self.summary(weighting=weighting)
        given = options.pop("weights", None)
        by_row = [] if given is None else [np.asarray(jax.device_get(as_numbers(given)))]
        if by_row and by_row[0].shape != (n := len(cast(Sized, X)),):
            raise ValueError(
                f"weights must hold one value a row, shape {(n,)}; got shape {by_row[0].shape}."
            )

        def bounds(model: Any, X: NumpyOrJax, weights: Any) -> regression.Interval:
            return regression.interval(model, X, weighting=weighting, weights=weights, **options)

        score = bounds if by_row else functools.partial(bounds, weights=None)
        return self._score(score, X, *by_row, failed=not_finite)

    def _choose_ridges(self, rows: HostBatch) -> float:
        if self.positive:
            raise_unsupported("positive", self.positive, _UNCONSTRAINED)
        if self.tol != 1e-6:
            raise_unsupported("tol", self.tol, "the rank is decided at the precision of the rows")
        return 0.0

    def _fit_rows(self, rows: HostBatch, *, final: bool = True, **params: object) -> Self:
        super()._fit_rows(rows, final=final, **params)
        if "moments_" not in vars(self):
            with self._precision_scope():
                batch = Batch._make(with_target_matrix(rows))
                self._singular_ = singular_values(batch, self.fit_intercept)
        return self


class Penalised(_LeastSquares):
    """What ``Ridge`` and ``RidgeCV`` share."""

    def _has_vector_output(self, y: NumpyOrJax) -> bool:
        return y.size == len(y)  # scikit-learn's ridge drops the axis of a single target


class Ridge(Penalised):
    """Ridge regression. It is solved directly, without iteration.

    Args:
        alpha: The penalty on the squared coefficients: one number, or one a target.
        fit_intercept: Whether to fit a constant term.
        copy_X, max_iter, tol, solver, random_state: Have no effect.
        positive: Only False is supported.

    Attributes:
        n_iter_: For each target, how many passes were made over the rows.
    """

    def __init__(
        self,
        alpha: NumbersLike = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: RidgeSolver = "auto",
        positive: bool = False,
        random_state: int | np.random.RandomState | None = None,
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

    def _choose_ridges(self, rows: HostBatch) -> NumbersLike:
        checks.choice("solver", self.solver, get_args(RidgeSolver))
        if self.positive:
            raise_unsupported("positive", self.positive, _UNCONSTRAINED)
        self.solver_ = "cholesky"
        return self.alpha


@contextlib.contextmanager
def _naming_bad_targets(y: NumpyOrJax) -> Iterator[None]:
    """The fit finds values that are not finite, so ``y`` is searched for them only if it fails."""
    try:
        yield
    except ValueError:
        assert_all_finite(np.asarray(y), input_name="y")
        raise


def targets_of(rows: HostBatch) -> NumpyOrJax:
    """The targets as the user shaped them: n values, or n × t."""
    assert rows.targets is not None
    return rows.targets


def target_matrix(rows: HostBatch) -> NumpyOrJax:
    """The targets as n × t, even if there is one."""
    return targets_of(rows).reshape(len(rows.X), -1)


def with_target_matrix(rows: HostBatch) -> HostBatch:
    """``rows`` with n × t targets, as the passes take them."""
    return rows._replace(targets=target_matrix(rows))


_UNCONSTRAINED = "constrained coefficients have no closed form"
