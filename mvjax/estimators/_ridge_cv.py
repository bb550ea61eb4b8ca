"""scikit-learn's ridge regression that chooses its own penalty."""

from collections.abc import Callable
from typing import Literal, Self

import jax
import numpy as np
from sklearn import get_config
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from mvjax._src.core import checks
from mvjax._src.io.host_types import NumbersLike, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.regression.errors import fold_errors
from mvjax._src.models.regression.path import path_errors
from mvjax._src.models.regression.units import target_scales
from mvjax._src.ops.runtime.batch import Batch
from mvjax.estimators._base import Folds, atomic, raise_unsupported
from mvjax.estimators._regression import (
    Penalised,
    Ridge,
    target_matrix,
    targets_of,
    with_target_matrix,
)
from mvjax.estimators._warnings import warn


class RidgeCV(Penalised):
    """Ridge regression, with ``alpha_`` chosen by exact leave-one-out error, or by ``cv``.

    Args:
        alphas: The penalties to try.
        fit_intercept: Whether to fit a constant term.
        scoring: With ``cv``, any of scikit-learn's scorers; without, only squared error.
        cv: Folds, as in scikit-learn; by default each row is left out in turn.
        gcv_mode: Has no effect.
        store_cv_results: Only False is supported; see ``loo_error_``.
        alpha_per_target: Whether each target gets its own penalty. With ``cv``, it is the one that
            a fit to that target alone would choose, and ``scoring`` must be R² or squared error.

    Attributes:
        best_score_: The mean score of ``alpha_``; without ``cv``, minus its mean squared error.
        loo_error_: Without ``cv``, that error for each of ``alphas`` and each target.
    """

    def __init__(
        self,
        alphas: NumbersLike = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: str | Callable[..., float] | None = None,
        cv: Folds = None,
        gcv_mode: Literal["auto", "svd", "eigen"] | None = None,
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

    @atomic
    def fit(
        self,
        X: RowsLike,
        y: NumbersLike,
        sample_weight: NumbersLike | None = None,
        **params: object,
    ) -> Self:
        """Choose ``alpha_``, and fit. Routing takes ``params`` to ``cv`` and ``scoring``."""
        if params and not _routes_metadata():
            raise ValueError(
                f"Passing {sorted(params)} to RidgeCV.fit is only supported if "
                "enable_metadata_routing=True, which sklearn.set_config sets."
            )
        return self._fit_rows(self._regression_batch(X, y, sample_weight), final=True, **params)

    def get_metadata_routing(self) -> MetadataRouter:
        """Where ``fit`` sends metadata: to this estimator, its scorer and its splitter."""
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(
                scorer=self._scorer(),
                method_mapping=MethodMapping().add(caller="fit", callee="score"),
            )
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        )

    def _scorer(self) -> Callable[..., float] | None:
        """``scoring`` as a scorer. Under metadata routing, the default asks for the weights."""
        if self.scoring is None and _routes_metadata():
            return get_scorer("r2").set_score_request(sample_weight=True)
        return get_scorer(self.scoring)

    def _choose_ridges(self, rows: HostBatch, **params: object) -> NumbersLike:
        checks.choice("gcv_mode", self.gcv_mode, (None, "auto", "svd", "eigen"))
        for i, alpha in enumerate(np.ravel(self.alphas)):
            if isinstance(alpha, np.number) and (alpha <= 0 if self.cv is None else alpha < 0):
                raise ValueError(f"alphas[{i}] == {alpha}, must be > 0.0, or exactly 0 with cv.")
        if self.store_cv_results:
            raise_unsupported(
                "store_cv_results", True, "errors are summed a block at a time; see loo_error_"
            )
        each = self.alpha_per_target and target_matrix(rows).shape[1] > 1
        if self.cv is not None and not each:
            return self._grid_search(rows, params)
        alphas = np.ravel(self.alphas).astype(float)
        if alphas.size == 0:
            raise ValueError("alphas must hold one penalty or more.")
        rows = with_target_matrix(rows)
        if ((units := target_scales(rows)) != 1).any():
            rows = rows._replace(targets=targets_of(rows) / units[None])
        batch = Batch._make(jax.device_put(tuple(rows)))
        score = self._left_out_scores if self.cv is None else self._fold_scores
        scores = score(batch, units, alphas, params)
        scores = scores if each else scores.mean(1)
        self.alpha_, self.best_score_ = alphas[np.argmax(scores, 0)], np.max(scores, 0)
        return self.alpha_

    def _left_out_scores(
        self, rows: Batch, units: np.ndarray, alphas: np.ndarray, params: dict[str, object]
    ) -> np.ndarray:
        """Minus the mean squared error of each alpha and target, which is given in ``units``."""
        if params:
            raise_unsupported("cv", None, f"leaving one row out cannot use {sorted(params)}")
        checks.choice("Without cv, scoring", self.scoring, (None, "neg_mean_squared_error"))
        if len(rows.X) < 2:
            raise ValueError("Leaving one row out needs two or more; got 1 sample.")
        rescaled = (units != 1).any()
        known = None if rescaled else vars(self).get("moments_")
        path = path_errors(rows, alphas, self.fit_intercept, moments=known)
        self._raise_if_faulty(path)
        errors = np.array(path.loo_error)
        self.loo_error_ = errors * np.square(units, dtype=float) if rescaled else errors
        return -self.loo_error_

    def _fold_scores(
        self, rows: Batch, units: np.ndarray, alphas: np.ndarray, params: dict[str, object]
    ) -> np.ndarray:
        """The mean score over the folds, of each alpha and target."""
        allowed = None, "r2", "neg_mean_squared_error"
        checks.choice("With cv and alpha_per_target, scoring", self.scoring, allowed)
        routed = process_routing(self, "fit", **params).splitter.split if params else {}
        folds, scores = list(check_cv(self.cv).split(rows.X, rows.targets, **routed)), []
        if not folds or not all(len(test) for _, test in folds):
            raise ValueError("cv must give one fold or more, each with rows to test.")
        by_r2 = self.scoring != allowed[-1]
        if by_r2 and any(len(test) < 2 for _, test in folds):
            warn(
                "R^2 is not defined on a fold of one row, so every score is NaN and the first "
                "alpha is taken. Use scoring='neg_mean_squared_error', or cv=None.",
                UndefinedMetricWarning,
            )
            return np.full((len(alphas), len(units)), np.nan)
        for path, of_targets in fold_errors(rows, alphas, self.fit_intercept, folds):
            self._raise_if_faulty(path)
            errors, variances = np.array(path.loo_error, float), np.array(of_targets, float)
            # As in scikit-learn, a constant target has an R² of 1 if it is met, and otherwise 0.
            unexplained = np.divide(errors, variances, np.sign(errors), where=variances > 0)
            scores.append(1 - unexplained if by_r2 else -errors * np.square(units, dtype=float))
        return np.mean(scores, 0)

    def _grid_search(self, rows: HostBatch, params: dict[str, object]) -> float:
        ridge, grid = Ridge(fit_intercept=self.fit_intercept), {"alpha": np.ravel(self.alphas)}
        if _routes_metadata():
            ridge.set_fit_request(sample_weight=True)
        search = GridSearchCV(
            ridge, grid, scoring=self._scorer(), cv=self.cv, refit=False, error_score="raise"
        )
        weighting = {} if rows.weights is None else {"sample_weight": rows.weights}
        search.fit(rows.X, targets_of(rows), **weighting, **params)
        self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_
        return self.alpha_


def _routes_metadata() -> bool:
    return get_config()["enable_metadata_routing"]
