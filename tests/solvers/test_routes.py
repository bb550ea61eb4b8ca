"""Every route, on awkward float32 problems, gives float64's answer or says that it cannot.

``MVJAX_SEEDS=500`` makes a long run. Shapes are fixed, so each seed costs no compilation.
"""

import contextlib
import functools
import os
import warnings
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy import linalg, special

import mvjax as mv
from mvjax import discriminant, gaussian, moments
from mvjax._src.core.options import Choice, pinned
from mvjax._src.native.library import instruction_sets
from mvjax.estimators import GaussianDiscriminant

HARD_SEEDS = [86, 92, 114, 117, 145, 337, 380]  # each combines three or more of the features
SEEDS = sorted({*range(int(os.environ.get("MVJAX_SEEDS", "40"))), *HARD_SEEDS})
SHAPES = {"tall": (120, 6), "wide": (18, 64)}
EPS = float(np.finfo(np.float32).eps)
NATIVE_PASSES = "class_moments", "distances", "linear_decisions", "affine"
SETTINGS = {
    "refine=False": functools.partial(mv.options, refine=False),
    "xla": functools.partial(mv.options, kernels="xla"),
} | {
    build: functools.partial(pinned, *(Choice(name, "native", build) for name in NATIVE_PASSES))
    for build in instruction_sets()[1:]  # the first is the default
    if jax.default_backend() == "cpu"
}


class Problem(NamedTuple):
    """The rows are ``base @ columns``, exactly: that may repeat a column, and shuffles them."""

    base: np.ndarray
    queries: np.ndarray
    columns: np.ndarray
    ridge: float

    @property
    def y(self):
        return np.arange(len(self.base)) % 3

    def single(self, rows):
        return (rows @ self.columns).astype(np.float32)

    def rounded_otherwise(self, rng):
        """The problem with its rows, and the means that queries are measured from, moved an ulp."""
        means = np.array([self.base[self.y == c].mean(0) for c in range(3)])
        size = np.abs(self.queries) + np.abs(means[self.y])
        return self._replace(
            base=self.base * (1 + EPS * rng.standard_normal(self.base.shape)),
            queries=self.queries + EPS * size * rng.standard_normal(size.shape),
        )


def draw(seed, n, d):
    """Any of: a fill row, a far class, far units, a redundant column, a tiny ridge."""
    rng = np.random.default_rng(seed)
    fill, far, units, redundant, ridged = rng.random(5) < [0.3, 0.3, 0.3, 0.4, 0.5]
    columns, y = np.eye(d - redundant, d), np.arange(n) % 3
    columns[0, -1] += redundant * 2.0 ** rng.integers(-3, 4)
    means = (
        rng.standard_normal((3, len(columns))) + far * 10 ** rng.uniform(1, 5) * np.eye(3)[:, :1]
    )
    base, queries = rng.standard_normal((2, n, len(columns))) + means[y]
    queries[::2] = base[::2]
    base[rng.integers(n)] -= fill * 10 ** rng.uniform(2, 7)
    scales = 10 ** (units * rng.uniform(-4, 4, len(columns)))
    base, queries = ((a * scales).astype(np.float32).astype(float) for a in (base, queries))
    ridge = float(np.float32(10 ** rng.uniform(-7, -1))) * (ridged or n < d)
    return Problem(base, queries, columns[:, rng.permutation(d)], ridge)


class Normal(NamedTuple):
    """Σ = RᵀR, in the coordinates ``base @ into``; ``out`` takes those to the problem's columns."""

    triangle: np.ndarray
    into: np.ndarray
    out: np.ndarray

    @classmethod
    def of(cls, problem, residuals, diagonal=False):
        same, d = problem.ridge or diagonal, problem.columns.shape[1]
        into, out = (
            (problem.columns, np.eye(d))
            if same
            else (np.eye(len(problem.columns)), problem.columns)
        )
        rows = residuals @ into / np.sqrt(len(residuals))
        rows = np.diag(np.linalg.norm(rows, axis=0)) if diagonal else rows
        return cls(
            np.linalg.qr(np.r_[rows, np.sqrt(problem.ridge) * np.eye(len(out))], "r"), into, out
        )

    def distances(self, steps):
        whitened = linalg.solve_triangular(self.triangle, (steps @ self.into).T, trans="T")
        return np.square(whitened).sum(0)

    @property
    def log_det(self):
        stretch = np.linalg.slogdet(self.out @ self.out.T)[1]
        return 2 * np.log(np.abs(np.diag(self.triangle))).sum() + stretch

    def log_density(self, steps):
        return -(self.distances(steps) + self.log_det + len(self.out) * np.log(2 * np.pi)) / 2


def exact_classifier(problem, kind):
    X, y = problem.base, problem.y
    means = np.array([X[y == c].mean(0) for c in range(3)])
    rows = [slice(None) if kind == "linear" else y == c for c in range(3)]
    normals = [Normal.of(problem, (X - means[y])[own], kind == "naive_bayes") for own in rows]
    pairs = [(g, problem.queries - mean) for g, mean in zip(normals, means, strict=True)]
    joint = np.transpose([g.log_density(steps) for g, steps in pairs]) - np.log(3)
    return {
        "rank": len(normals[0].out),
        "distances": np.transpose([g.distances(steps) for g, steps in pairs]),
        "log_det": np.array([g.log_det for g in normals]),
        "densities": joint,
        "posteriors": special.log_softmax(joint, axis=1),
    }


def exact_normals(problem):
    """The normal of all rows, and how far it is from that of all but the last three."""
    sets = problem.base, problem.base[:-3]
    a, b = (Normal.of(problem, X - X.mean(0)) for X in sets)
    step, steps = sets[0].mean(0) - sets[1].mean(0), problem.queries - sets[0].mean(0)
    spread = np.square(linalg.solve_triangular(b.triangle, a.triangle.T, trans="T")).sum()
    roots = a.triangle @ a.out, b.triangle @ b.out
    left, _, right = np.linalg.svd(roots[0] @ roots[1].T)
    apart = np.r_[roots[0] - left @ right @ roots[1], [step @ problem.columns]]
    return {
        "rank": len(a.out),
        "distances": a.distances(steps),
        "whiten": a.distances(steps),
        "densities": a.log_density(steps),
        "kl": (spread + b.distances(step[None])[0] - len(a.out) + b.log_det - a.log_det) / 2,
        "frechet": np.linalg.norm(apart) / np.linalg.norm(roots[0]),
    }


def summarised(route, summarise, *arrays):
    if route == "moments":
        return summarise(*arrays)
    parts = (summarise(*(np.split(a, 3)[i] for a in arrays)) for i in range(3))
    return functools.reduce(moments.merge, parts)


def classifier(problem, kind, route):
    """The outputs of a classifier, or None if it reports a fault or warns."""
    X, y, queries = problem.single(problem.base), problem.y, problem.single(problem.queries)
    if route == "wrapper":
        with warnings.catch_warnings(action="error", category=UserWarning):
            try:
                model = GaussianDiscriminant(kind, ridge=problem.ridge).fit(X, y).model_
            except (UserWarning, ValueError):
                return None
    elif route in ("moments", "streamed"):
        summary = summarised(route, functools.partial(moments.by_class, n_classes=3), X, y)
        model = discriminant.from_moments(summary, kind=kind, ridge=problem.ridge)
    else:
        model = discriminant.fit(X, y, 3, kind=kind, ridge=problem.ridge)
    posteriors = discriminant.predict_log_proba(model, queries)
    if model.status:
        assert np.isnan(posteriors).all()
        return None
    return {
        "rank": model.rank,
        "distances": discriminant.mahalanobis_sq(model, queries),
        "log_det": model.structure.log_det,
        "densities": discriminant.log_joint(model, queries),
        "posteriors": posteriors,
    }


def normals(problem, route):
    """The outputs of two normals, or None if either reports a fault."""
    X, queries = problem.single(problem.base), problem.single(problem.queries)
    options = {"ridge": problem.ridge, "allow_singular": not problem.ridge}

    def fit(weights):
        if route not in ("moments", "streamed"):
            return gaussian.fit(X, weights=weights, **options)
        summary = summarised(route, lambda X, w: moments.compute(X, weights=w), X, weights)
        return gaussian.from_moments(summary, **options)

    a, b = (fit(np.float32(np.arange(len(X)) < len(X) - cut)) for cut in (0, 3))
    if a.status or b.status:
        assert np.isnan(gaussian.kl(a, b))
        return None
    return {
        "rank": min(a.rank, b.rank),
        "distances": gaussian.mahalanobis_sq(a, queries),
        "whiten": np.square(np.asarray(gaussian.whiten(a, queries), float)).sum(1),
        "densities": gaussian.logpdf(a, queries),
        "kl": gaussian.kl(a, b),
        "frechet": np.sqrt(gaussian.frechet(a, b) / np.trace(a.covariance)),
    }


@functools.cache
def exact_answers(shape, model, seed):
    """A problem's outputs in float64, then those of three other roundings of it."""
    rng, problem = np.random.default_rng(0), draw(seed, *SHAPES[shape])
    problems = [problem, *(problem.rounded_otherwise(rng) for _ in range(3))]
    return [exact_normals(p) if model == "normal" else exact_classifier(p, model) for p in problems]


def wrong_outputs(found, expected, others, tolerance):
    """The outputs that err by more than ``tolerance``, and more than rounding the rows explains."""
    wrong = {}
    for name, value in expected.items():
        moved = np.max([np.abs(other[name] - value) for other in others], 0)
        scale = np.abs(value) + (1e-3 if name == "frechet" else 1)
        if name == "densities":  # its terms may cancel
            scale += expected["distances"]
        excess = np.max(np.abs(np.asarray(found[name]) - value) / (tolerance * scale + 10 * moved))
        if not excess < 1:
            wrong[name] = float(excess)
    return wrong


@pytest.mark.rounding
@pytest.mark.parametrize("route", ["rows", "moments", "streamed", "wrapper", *SETTINGS])
@pytest.mark.parametrize("model", ["quadratic", "linear", "naive_bayes", "normal"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_route_is_right_or_says_that_it_is_not(shape, model, route):
    if (model, route) == ("normal", "wrapper"):
        pytest.skip("the covariance wrappers take no ridge")
    fit = normals if model == "normal" else functools.partial(classifier, kind=model)
    one_pass, answered, failures = route in ("refine=False", "moments", "streamed"), 0, {}
    for seed in SEEDS:
        problem = draw(seed, *SHAPES[shape])
        with SETTINGS.get(route, contextlib.nullcontext)():
            found = fit(problem, route=route)
        if found is None:
            continue
        expected, *others = exact_answers(shape, model, seed)
        answered += 1
        if wrong := wrong_outputs(found, expected, others, 0.1 if one_pass else 0.02):
            failures[seed] = wrong
    assert failures == {}
    assert answered >= len(SEEDS) / 10


@pytest.mark.rounding
@pytest.mark.usefixtures("_each_form")
@pytest.mark.parametrize("copies", [1, 10_000])
@pytest.mark.parametrize("far", [40, 4000])
def test_a_steep_shared_whitener_keeps_the_distances_near_a_far_class(far, copies):
    rng, y = np.random.default_rng(0), np.arange(600) % 6
    base = (rng.standard_normal((600, 5)) + far * (y == 0)[:, None]).astype(np.float32)
    X, ridge = np.c_[base, base[:, 0]], (far * 4 * EPS) ** 2
    model = discriminant.fit(X, y, 6, kind="linear", ridge=ridge)
    steps = X[:12, None].astype(float) - np.asarray(model.means, float)
    expected = np.square(steps @ np.asarray(model.structure.whiteners[0], float).T).sum(2)
    found = discriminant.mahalanobis_sq(model, np.tile(X[:12], (copies, 1)))[:12]
    np.testing.assert_allclose(found, expected, rtol=3e-3)
