"""Ridge regression with many targets, beside scikit-learn and himalaya."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import linear_model

from benchmarks.harness import difference, measure_in_turns, ms, small, speed_up, table
from mvjax import estimators

ALPHAS = np.geomspace(1, 1e5, 10)


def many_targets() -> str:
    """Each wrapper's ``fit`` to NumPy rows, at 8,000 targets and at ten times as many."""
    lines = []
    for t in 8_000, 80_000:
        rng = np.random.default_rng(0)
        X = rng.standard_normal((2000, 300), np.float32)
        strength = np.geomspace(0.003, 0.1, t, dtype=np.float32)
        Y = X @ (rng.standard_normal((300, t), np.float32) * strength)
        Y += rng.standard_normal(Y.shape, np.float32)
        for job, fits in _jobs(X, Y).items():
            ours, *others = measure_in_turns(list(fits.values()))
            for peer, theirs in zip(list(fits)[1:], others, strict=True):
                times = [ms(ours.warm), peer, speed_up(ours.warm, theirs.warm)]
                lines.append([job, f"{t:,}", *times, _compare(ours.result, theirs.result)])
    return table(["fit", "targets", "mvjax, ms", "peer", "speed-up", "slopes differ by"], lines)


def _jobs(X: np.ndarray, Y: np.ndarray) -> dict[str, dict[str, Callable[[], Any]]]:
    """Ways to fit, with mvjax's first. Each returns the slopes as d × t."""
    import himalaya.ridge  # only this section needs it

    def by_rows(estimator: Any, Y: np.ndarray = Y) -> Callable[[], Any]:
        return lambda: estimator.fit(X, Y).coef_.T

    def by_columns(estimator: Any) -> Callable[[], Any]:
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
    text = small(difference(ours[:, alike], theirs[:, alike]))
    return text if alike.all() else f"{text}; another alpha for {np.sum(~alike)}"
