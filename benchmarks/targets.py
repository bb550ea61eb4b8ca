"""Ridge regression with many targets, beside scikit-learn and himalaya."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import linear_model

from benchmarks.races import Race, agreement
from mvjax import estimators
from mvjax.bench.timing import Run

ALPHAS = np.geomspace(1, 1e5, 10)


def many_targets() -> Iterator[Race]:
    """Each wrapper's ``fit`` to NumPy rows, at 8,000 targets and at ten times as many."""
    for t in 8_000, 80_000:
        rng = np.random.default_rng(0)
        X = rng.standard_normal((2000, 300), np.float32)
        strength = np.geomspace(0.003, 0.1, t, dtype=np.float32)
        Y = X @ (rng.standard_normal((300, t), np.float32) * strength)
        Y += rng.standard_normal(Y.shape, np.float32)
        for job, fits in _jobs(X, Y).items():
            yield Race(f"{job}, {t:,} targets", fits.pop("mvjax"), fits, _compare)


def _jobs(X: np.ndarray, Y: np.ndarray) -> dict[str, dict[str, Run]]:
    """Ways to fit. Each returns the slopes as d × t."""
    import himalaya.ridge  # only this section needs it

    def by_rows(estimator: Any, Y: np.ndarray = Y) -> Run:
        return lambda: estimator.fit(X, Y).coef_.T

    def by_columns(estimator: Any) -> Run:
        return lambda: estimator.fit(X, Y).coef_

    awkward = Y + np.float32(1000)
    awkward[:, 0] = 1
    each, folds = {"alpha_per_target": True}, {"cv": 5, "scoring": "neg_mean_squared_error"}
    return {
        "`Ridge`": {
            "mvjax": by_rows(estimators.Ridge()),
            "scikit-learn": by_rows(linear_model.Ridge()),
            "himalaya": by_columns(himalaya.ridge.Ridge(fit_intercept=True)),
        },
        "`Ridge`, far and constant targets": {
            "mvjax": by_rows(estimators.Ridge(), awkward),
            "scikit-learn": by_rows(linear_model.Ridge(), awkward),
        },
        "`RidgeCV`, leaving one out": {
            "mvjax": by_rows(estimators.RidgeCV(ALPHAS, **each)),
            "scikit-learn": by_rows(linear_model.RidgeCV(ALPHAS, **each)),
        },
        "`RidgeCV`, 5 folds": {
            "mvjax": by_rows(estimators.RidgeCV(ALPHAS, **each, **folds)),
            "himalaya": by_columns(himalaya.ridge.RidgeCV(ALPHAS, fit_intercept=True, cv=5)),
        },
    }


def _compare(ours: np.ndarray, theirs: np.ndarray) -> str:
    """How the slopes differ. A target whose best alphas tie may take either."""
    alike = np.linalg.norm(ours - theirs, axis=0) <= 1e-3 * np.linalg.norm(theirs, axis=0)
    if alike.mean() < 0.9:
        raise RuntimeError(f"Only {alike.mean():.0%} of the targets have the peer's slopes.")
    text = agreement(ours[:, alike], theirs[:, alike])
    return text if alike.all() else f"{text}; another alpha for {np.sum(~alike)}"
