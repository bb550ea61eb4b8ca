"""Rows to time and check on, generated or the user's own, with normals to score them under."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

Hardship = Literal["none", "offset", "far class"]


class Case(NamedTuple):
    """A problem's size and type.

    Attributes:
        uneven: Whether the classes differ 500-fold in size.
        shared: Whether to make one covariance, rather than one for each class.
        repeats: How many times the same rows recur, so that a float64 answer costs little.
    """

    n: int
    d: int
    k: int
    dtype: str = "float32"
    uneven: bool = False
    shared: bool = False
    repeats: int = 1

    def __str__(self) -> str:
        notes = ", float64" * (self.dtype == "float64") + ", uneven" * self.uneven
        return f"{self.n:,} × {self.d:,}, K = {self.k:,}{notes}"


STANDARD = Case(524_288, 64, 16)


class Sample(NamedTuple):
    """Rows with their labels, targets and any weights; k means, and k covariances or one."""

    # Any: the arrays are NumPy's or JAX's.
    X: Any
    y: Any
    targets: Any
    weights: Any
    means: Any
    covariances: Any

    def on_device(self, repeats: int = 1) -> "Sample":
        """The sample as JAX's arrays, with its rows repeated."""
        sample = jax.device_put(self)
        if repeats == 1:
            return sample
        rows = jax.tree.map(lambda a: jax.numpy.tile(a, (repeats, 1)[: a.ndim]), sample[:4])
        return Sample._make([*rows, sample.means, sample.covariances])


def periodic(repeats: int, d: int, k: int, period: int = 2039) -> Case:
    """A case of ``repeats`` copies of ``period`` rows. A prime lines up with no tile."""
    return Case(repeats * period, d, k, repeats=repeats)


def draw(case: Case, hardship: Hardship = "none") -> Sample:
    """One period of rows from overlapping classes, in NumPy.

    Any hardship adds uneven units, an offset of 100 deviations, weights, and rows that are not
    finite and have no weight. ``"far class"`` also moves one class 3,000 deviations away.
    """
    n, d, k, rng = case.n // case.repeats, case.d, case.k, np.random.default_rng(0)
    cast = functools.partial(np.asarray, dtype=case.dtype)
    means = rng.standard_normal((k, d)) * 2 / np.sqrt(d)
    roots = np.eye(d) + rng.standard_normal((1 if case.shared else k, d, d)) / (4 * np.sqrt(d))
    shares = np.geomspace(1, 0.002 if case.uneven else 1, k)
    y = np.searchsorted(shares.cumsum() / shares.sum(), (rng.permutation(n) + 0.5) / n)
    X = rng.standard_normal((n, d), np.dtype(case.dtype)) @ cast(roots[0].T)
    targets, weights = cast(X[:, 0] + rng.standard_normal(n)), None
    if hardship != "none":
        means, units = means + 100, 10 ** rng.uniform(-3, 3, d)
        means[-1] += (hardship == "far class") * 3000 / np.sqrt(d)
        X, means, roots = cast(X * units), means * units, units[:, None] * roots
        X[1, 0], X[n // 2, d // 2], X[-1, -1] = np.nan, np.inf, -np.inf
        weights = cast(rng.uniform(0.1, 3, n))
        weights[[1, 2, n // 2, -1]] = 0
    X += cast(means)[y]
    return Sample(X, y.astype(np.int32), targets, weights, cast(means), cast(roots @ roots.mT))


def of_rows(case: Case, X: np.ndarray, y: np.ndarray, targets: np.ndarray) -> Sample:
    """Given rows, with their classes' normals.

    The covariances are shrunk by a tenth toward the columns' variances, so that every library can
    score under them, whatever the rows' rank.
    """
    cast = functools.partial(np.asarray, dtype=case.dtype)
    members = np.split(np.argsort(y), np.bincount(y).cumsum()[:-1])
    means = [X[rows].mean(0, dtype=float) for rows in members]
    target = np.diag(np.where(X.max(0) > X.min(0), X.var(0, dtype=float), 1))
    scored = members[:1] if case.shared else members
    covariances = [0.9 * np.cov(X[rows].T, ddof=0) + 0.1 * target for rows in scored]
    X = np.ascontiguousarray(X, case.dtype)
    return Sample(X, y.astype(np.int32), cast(targets), None, cast(means), cast(covariances))
