"""Embeddings, episodes, wide rows and thousands of normals, beside the best code by hand."""

import functools
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import discriminant_analysis

import mvjax as mv
from benchmarks import losses
from benchmarks.races import HEADER, Race
from mvjax.bench.contenders import jitted
from mvjax.bench.text import table


def embeddings(scale: int) -> Iterator[Race]:
    """Rows of 768 features, and 1,000 classes that share a covariance."""
    n, d, k, rng = 8192 * scale, 768, 1000, np.random.default_rng(0)
    root = np.float32(np.eye(d) + rng.standard_normal((d, d)) / (3 * np.sqrt(d)))
    directions = rng.standard_normal((k, d), np.float32) / np.float32(np.sqrt(d))
    noise, y = rng.standard_normal((n, d), np.float32), rng.integers(k, size=n)
    size = f"{n:,} × {d}, K = {k:,}"
    for deviations in 20, 170:
        means = deviations * directions @ root.T
        X = means[y] + noise @ root.T
        model = mv.discriminant.from_parameters(means, root @ root.T)
        whitener, slopes = np.array(model.whiteners[0]), np.array(model.slopes)
        centres = means @ whitener.T
        intercepts = -(slopes * (means + np.array(model.centre))).sum(1) / 2

        def least(X: np.ndarray, whitener: np.ndarray, centres: np.ndarray) -> np.ndarray:
            z = X @ whitener.T
            scores = z @ centres.T
            scores -= (centres**2).sum(1) / 2
            return np.einsum("nd,nd->n", z, z) - 2 * scores.max(1)

        def best(X: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
            scores = X @ slopes.T
            scores += intercepts
            return scores.argmax(1)

        theirs = discriminant_analysis.LinearDiscriminantAnalysis()
        vars(theirs).update(coef_=slopes, intercept_=intercepts, classes_=np.arange(k))
        args, note = (model, jnp.asarray(X)), f"{size}, means {deviations} deviations out"
        yield Race(
            f"least distance, {note}",
            jitted(lambda model, X: mv.discriminant.nearest(model, X).distance_sq, *args),
            {"NumPy, two products": functools.partial(least, X, whitener, centres)},
        )
        peers = {
            "NumPy, one product": functools.partial(best, X, slopes, intercepts),
            "scikit-learn": functools.partial(theirs.predict, X),
        }
        yield Race(f"linear predict, {note}", jitted(mv.discriminant.predict, *args), peers)


def episodes(scale: int) -> Iterator[Race]:
    """Few-shot tasks of 5 classes × 5 rows of 512 features, with 75 queries each."""
    step = losses.STEPS["linear episodes"]._replace(tasks=64 * scale)
    ours, by_hand = (jitted(step.loss(way), step.task()) for way in ("default", "by hand"))
    yield Race(f"the loss of linear episodes, {step}", ours, {"low-rank JAX": by_hand})


def separate_normals(scale: int) -> Iterator[Race]:
    """A normal for each patch of an image, each scoring its own row."""
    count, d, rng = 3136 * scale, 100, np.random.default_rng(0)
    roots = jnp.eye(d) + jax.random.normal(jax.random.key(0), (3136, d, d)) / 30
    covariances = jnp.tile(roots @ roots.mT, (scale, 1, 1))
    means, X = rng.standard_normal((2, count, d), np.float32)
    normals = jax.vmap(mv.gaussian.from_covariance)(means, covariances)
    whiteners = np.array(normals.whitener)

    def by_hand(whiteners: jax.Array, means: jax.Array, X: jax.Array) -> jax.Array:
        return ((whiteners @ (X - means)[..., None]) ** 2).sum((1, 2))

    arrays = whiteners, means, X
    peers = {
        "NumPy": functools.partial(by_hand, *arrays),
        "plain JAX": jitted(by_hand, *map(jnp.asarray, arrays)),
    }
    job = f"{count:,} normals of {d} features, one row each"
    yield Race(job, jitted(jax.vmap(mv.gaussian.mahalanobis_sq), normals, jnp.asarray(X)), peers)


def wide_rows(scale: int) -> Iterator[Race]:
    """60 rows of many features: fit, then project them on Fisher's directions."""
    d, rng, y = 30_000 * scale, np.random.default_rng(0), np.arange(60) % 3
    X = rng.standard_normal((60, d), np.float32) + rng.standard_normal((3, d), np.float32)[y]
    X += 20 * np.float32(y[:, None] + rng.standard_normal((60, 1)) / 20)  # or scikit-learn errs

    def ours(X: jax.Array) -> jax.Array:
        model = mv.discriminant.fit(X, y, 3, kind="linear", shrinkage=0.1)
        return mv.discriminant.predict(model, X)

    def through(module: object) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            wrapper = module.LinearDiscriminantAnalysis().fit(X, y)
        wrapper.transform(X)
        return wrapper.predict(X)

    peers = {"scikit-learn": functools.partial(through, discriminant_analysis)}
    yield Race(f"shrunk linear fit and predict, 60 × {d:,}", jitted(ours, jnp.asarray(X)), peers)
    job = f"`LinearDiscriminantAnalysis`: fit, transform, predict, 60 × {d:,}"
    yield Race(job, functools.partial(through, mv.estimators), peers)


def shapes() -> str:
    """Every job, and the same with ten times the rows, episodes, normals or features."""
    groups = embeddings, episodes, separate_normals, wide_rows
    usual, tenfold = (
        [line for group in groups for race in group(scale) for line in race.lines()]
        for scale in (1, 10)
    )
    lines = ([*one, ten[1], ten[4]] for one, ten in zip(usual, tenfold, strict=True))
    return table([*HEADER, "tenfold, ms", "speed-up"], lines)
