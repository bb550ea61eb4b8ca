"""Measure float32 error against the condition number and the offset.

python -m benchmarks.accuracy [--publish]
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats
from sklearn import covariance, discriminant_analysis, linear_model

import mvjax as mv
from benchmarks import sections
from mvjax.bench.text import small, table

N, D = 100_000, 16


def problem(condition: float, offset: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two overlapping classes and a target. Columns have about unit variance."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, N)
    z = rng.standard_normal((N, D)) + 0.3 * y[:, None]
    scales = np.geomspace(1, condition**-0.5, D)
    X = z * scales / np.sqrt(np.mean(scales**2)) @ np.linalg.qr(rng.standard_normal((D, D)))[0]
    target = X @ rng.standard_normal(D) + rng.standard_normal(N) / 10
    return (X + offset).astype(np.float32), y, target.astype(np.float32)


def by_formula(
    xp: Any, logpdf: Any, softmax: Any, X: Any, y: Any, target: Any
) -> list[Callable[[], Any]]:
    """The four results, as one would write them."""

    def density(rows: Any) -> Any:
        return logpdf(X, rows.mean(0), xp.cov(rows.T, ddof=0))

    return [
        lambda: xp.cov(X.T, ddof=0),
        lambda: density(X),
        lambda: softmax(
            xp.stack([density(X[y == k]) + np.log(np.mean(y == k)) for k in (0, 1)], 1), axis=1
        ),
        lambda: xp.linalg.lstsq(X - X.mean(0), target - target.mean())[0],
    ]


def errors(condition: float, offset: float) -> list[str]:
    """For each result, the errors of mvjax, scikit-learn and plain JAX."""
    X, y, target = problem(condition, offset)
    exact = by_formula(
        np,
        stats.multivariate_normal.logpdf,
        special.softmax,
        X.astype(float),
        y,
        target.astype(float),
    )

    def their_density() -> Any:
        fit = covariance.EmpiricalCovariance().fit(X)
        return -(fit.mahalanobis(X) + np.linalg.slogdet(2 * np.pi * fit.covariance_)[1]) / 2

    ours = [
        lambda: mv.covariance(X),
        lambda: mv.gaussian.logpdf(mv.gaussian.fit(X), X),
        lambda: mv.discriminant.predict_proba(mv.discriminant.fit(X, y, 2), X),
        lambda: mv.estimators.LinearRegression().fit(X, target).coef_,
    ]
    theirs = [
        lambda: covariance.empirical_covariance(X),
        their_density,
        lambda: (
            discriminant_analysis.QuadraticDiscriminantAnalysis(tol=0).fit(X, y).predict_proba(X)
        ),
        lambda: linear_model.LinearRegression().fit(X, target).coef_,
    ]
    plain = by_formula(
        jnp,
        jax.scipy.stats.multivariate_normal.logpdf,
        jax.nn.softmax,
        jnp.asarray(X),
        y,
        jnp.asarray(target),
    )

    def error(result: Any, expected: np.ndarray) -> str:
        return small(np.abs(np.asarray(result, float) - expected).max() / np.abs(expected).max())

    cells = []
    for reference, *contenders in zip(exact, ours, theirs, plain, strict=True):
        expected = reference()
        cells.append(" / ".join(error(contender(), expected) for contender in contenders))
    return cells


def streamed() -> str:
    """Correlations of 50 million distinct rows, 1,000 deviations from the origin."""
    d, size, count = 8, 1_000_000, 50
    mixing, sums = (
        (np.tri(d).T / np.sqrt(np.arange(1, d + 1))).astype(np.float32),
        np.zeros((d + 1, d + 1)),
    )

    def batches() -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)
        for _ in range(count):
            X = rng.standard_normal((size, d), np.float32) @ mixing + np.float32(1000)
            exact = np.c_[np.ones(size), X.astype(float) - 1000]
            sums[:] += exact.T @ exact
            yield X

    result = np.asarray(mv.stream.reduce(mv.moments.compute, batches()).correlation())
    scatter = sums[1:, 1:] - np.outer(sums[0, 1:], sums[0, 1:]) / sums[0, 0]
    error = np.abs(
        result - scatter / np.sqrt(np.outer(scatter.diagonal(), scatter.diagonal()))
    ).max()
    return (
        f"Streaming {size * count:,} float32 rows at an offset of 1,000 deviations, the "
        f"correlations are within {small(error)} of float64's on the same rows."
    )


def by_condition_and_offset() -> str:
    """The table, and a line on streaming."""
    cases = [(c, o) for c in (1e1, 1e3, 1e5) for o in (0, 1e2, 1e4)] + [(1e7, 0)]
    with warnings.catch_warnings(action="ignore"):
        rows = [[f"{c:,.0f}", f"{o:,.0f}", *errors(c, o)] for c, o in cases]
    header = [
        "condition",
        "offset",
        "covariance",
        "log-density",
        "quadratic posterior",
        "coefficients",
    ]
    return f"Rows: {N:,} × {D}.\n\n{table(header, rows)}\n\n{streamed()}"


if __name__ == "__main__":
    sections.main(__doc__, {"errors": by_condition_and_offset})
