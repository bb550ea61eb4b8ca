"""Rows to check and time on. A short sample is repeated, so that float64 answers cost little."""

import functools
from typing import Literal, NamedTuple

import numpy as np

Hardship = Literal["none", "offset", "far class"]


class Shape(NamedTuple):
    """A problem of ``period`` × ``repeats`` rows. A prime period lines up with no block or tile."""

    d: int
    k: int
    repeats: int
    period: int = 2039

    def odd(self) -> "Shape":
        """A small problem of the same kind, whose sizes fill no tile."""
        d, k = (self.d * 5 // 8 - 3) | 1, (self.k * 2 // 3) | 1
        return Shape(d, k, min(self.repeats, 17), self.period)


class Sample(NamedTuple):
    """One period of rows, and normals to score them under. Every real array is float32."""

    X: np.ndarray
    labels: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None
    means: np.ndarray
    covariances: np.ndarray


@functools.lru_cache(maxsize=4)
def draw(shape: Shape, hardship: Hardship, shared: bool) -> Sample:
    """Overlapping classes, with one covariance each or one in all.

    Any hardship adds uneven units, an offset of 100 deviations, weights, and rows that are not
    finite and have no weight. ``"far class"`` also moves one class 3,000 deviations away.
    """
    (d, k, _, n), rng = shape, np.random.default_rng(0)
    means = rng.standard_normal((k, d)) * 2 / np.sqrt(d)
    roots = np.eye(d) + rng.standard_normal((1 if shared else k, d, d)) / (4 * np.sqrt(d))
    units, weights, labels = np.ones(d), None, rng.permutation(n) % k
    if hardship != "none":
        means, units = means + 100, 10 ** rng.uniform(-3, 3, d)
        weights = rng.uniform(0.1, 3, n).astype(np.float32)
    if hardship == "far class":
        means[-1] += 3000 / np.sqrt(d)
    noise = rng.standard_normal((n, d)) @ roots[0].T
    X, roots = (means[labels] + noise) * units, units[:, None] * roots
    if weights is not None:
        X[1, 0], X[n // 2, d // 2], X[-1, -1] = np.nan, np.inf, -np.inf
        weights[[1, 2, n // 2, -1]] = 0
    return Sample(
        X=X.astype(np.float32),
        labels=labels.astype(np.int32),
        targets=(noise[:, 0] + rng.standard_normal(n)).astype(np.float32),
        weights=weights,
        means=(means * units).astype(np.float32),
        covariances=(roots @ roots.mT).astype(np.float32),
    )
