"""Losses that fit a head to embeddings and score it on queries: by hand, and through mvjax.

Those by hand are the textbook's formulas. They check nothing, and guard against no rounding.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

import mvjax as mv

RIDGE = 0.1

Way = Literal["by hand", "default", "refine=False"]
WAYS: tuple[Way, ...] = get_args(Way)


class Task(NamedTuple):
    """Labelled rows to fit, in classes that follow each other, and labelled queries to score."""

    X: jax.Array
    y: jax.Array
    queries: jax.Array
    answers: jax.Array


Loss = Callable[[Task, int], jax.Array]
"""A loss, given a task and its number of classes."""


class Classes(NamedTuple):
    """Each row's one-hot class, each class's count and mean, and each row less its mean."""

    members: jax.Array
    counts: jax.Array
    means: jax.Array
    residuals: jax.Array


def _classes(task: Task, k: int) -> Classes:
    members = jax.nn.one_hot(task.y, k, dtype=task.X.dtype)
    counts = members.sum(0)
    means = members.T @ task.X / counts[:, None]
    return Classes(members, counts, means, task.X - members @ means)


def _ridged_cholesky(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.cholesky(matrix + RIDGE * jnp.eye(matrix.shape[-1]))


def _covariance_factor(residuals: jax.Array) -> jax.Array:
    return _ridged_cholesky(residuals.T @ residuals / len(residuals))


def _log_density(mean: jax.Array, factor: jax.Array, points: jax.Array) -> jax.Array:
    whitened = solve_triangular(factor, (points - mean).T, lower=True)
    constant = jnp.log(jnp.diag(factor)).sum() + len(mean) * np.log(2 * np.pi) / 2
    return -(whitened * whitened).sum(0) / 2 - constant


def _surprise(log_posteriors: jax.Array, task: Task) -> jax.Array:
    """The cross-entropy of the queries' answers."""
    return -jnp.take_along_axis(log_posteriors, task.answers[:, None], 1).mean()


def _linear_scores(means: jax.Array, slopes: jax.Array, task: Task) -> jax.Array:
    return task.queries @ slopes - (means.T * slopes).sum(0) / 2


def linear_by_hand(task: Task, k: int) -> jax.Array:
    """The cross-entropy of normals that share a covariance."""
    _, counts, means, residuals = _classes(task, k)
    slopes = cho_solve((_covariance_factor(residuals), True), means.T)
    scores = _linear_scores(means, slopes, task) + jnp.log(counts)
    return _surprise(jax.nn.log_softmax(scores), task)


def quadratic_by_hand(task: Task, k: int) -> jax.Array:
    """The cross-entropy of normals that each have their own covariance."""
    members, counts, means, residuals = _classes(task, k)
    scatters = jnp.einsum("nk,ni,nj->kij", members, residuals, residuals)
    factors = _ridged_cholesky(scatters / counts[:, None, None])
    densities = jax.vmap(_log_density, (0, 0, None), 1)(means, factors, task.queries)
    return _surprise(jax.nn.log_softmax(densities + jnp.log(counts)), task)


def normal_by_hand(task: Task, k: int) -> jax.Array:
    """The queries' negative log-likelihood under one normal."""
    mean = task.X.mean(0)
    return -_log_density(mean, _covariance_factor(task.X - mean), task.queries).mean()


def fisher_by_hand(task: Task, k: int) -> jax.Array:
    """The negative mean logarithm of Fisher's k − 1 eigenvalues."""
    _, counts, means, residuals = _classes(task, k)
    between = (means - task.X.mean(0)) * jnp.sqrt(counts / len(task.X))[:, None]
    whitened = solve_triangular(_covariance_factor(residuals), between.T, lower=True)
    return -jnp.log(jnp.linalg.eigvalsh(whitened.T @ whitened)[1:]).mean()


def ridge_by_hand(task: Task, k: int) -> jax.Array:
    """The cross-entropy of a ridge regression on one-hot labels, with its predictions as logits."""
    mean, targets = task.X.mean(0), jax.nn.one_hot(task.y, k)
    centred = task.X - mean
    slopes = cho_solve((_ridged_cholesky(centred.T @ centred), True), centred.T @ targets)
    return _surprise(jax.nn.log_softmax((task.queries - mean) @ slopes + targets.mean(0)), task)


def wide_linear_by_hand(task: Task, k: int) -> jax.Array:
    """:func:`linear_by_hand` for classes of one size, factoring n × n by Woodbury's identity."""
    _, _, means, residuals = _classes(task, k)
    root = residuals / np.sqrt(len(residuals))
    in_span = root.T @ cho_solve((_ridged_cholesky(root @ root.T), True), root @ means.T)
    scores = _linear_scores(means, (means.T - in_span) / RIDGE, task)
    return _surprise(jax.nn.log_softmax(scores), task)


def wide_quadratic_by_hand(task: Task, k: int) -> jax.Array:
    """:func:`quadratic_by_hand` likewise. It leaves out the terms that all classes share."""
    by_class = task.X.reshape(k, -1, task.X.shape[1])
    means = by_class.mean(1)
    roots = (by_class - means[:, None]) / np.sqrt(by_class.shape[1])
    factors = _ridged_cholesky(roots @ roots.mT)
    overlaps = roots @ task.queries.T - roots @ means[..., None]
    in_span = jnp.square(solve_triangular(factors, overlaps, lower=True)).sum(1).T
    distances = (jnp.square(means).sum(1) - 2 * task.queries @ means.T - in_span) / RIDGE
    half_log_dets = jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(1)
    return _surprise(jax.nn.log_softmax(-distances / 2 - half_log_dets), task)


def _discriminant(kind: str, task: Task, k: int) -> jax.Array:
    model = mv.discriminant.fit(task.X, task.y, k, kind=kind, ridge=RIDGE)
    return _surprise(mv.discriminant.predict_log_proba(model, task.queries), task)


linear = functools.partial(_discriminant, "linear")
quadratic = functools.partial(_discriminant, "quadratic")


def normal(task: Task, k: int) -> jax.Array:
    """:func:`normal_by_hand` through mvjax."""
    return -mv.gaussian.logpdf(mv.gaussian.fit(task.X, ridge=RIDGE), task.queries).mean()


def fisher(task: Task, k: int) -> jax.Array:
    """:func:`fisher_by_hand` through mvjax."""
    return -jnp.log(mv.fisher.fit(task.X, task.y, k, ridge=RIDGE).eigenvalues).mean()


def ridge(task: Task, k: int) -> jax.Array:
    """:func:`ridge_by_hand` through mvjax."""
    model = mv.regression.fit(task.X, jax.nn.one_hot(task.y, k), ridge=RIDGE)
    return _surprise(jax.nn.log_softmax(mv.regression.predict(model, task.queries)), task)


class Step(NamedTuple):
    """One loss in two spellings, and the size of its task. Several ``tasks`` run under ``vmap``."""

    by_hand: Loss
    by_mvjax: Loss
    n: int = 2048
    queries: int = 512
    d: int = 64
    k: int = 10
    tasks: int | None = None

    def loss(self, way: Way) -> Callable[[Task], jax.Array]:
        """From a task to its loss, or to the mean of several tasks' losses."""
        loss = functools.partial(self.by_hand if way == "by hand" else self.by_mvjax, k=self.k)

        def mean_loss(task: Task) -> jax.Array:
            with mv.options(refine=way != "refine=False"):
                if self.tasks is None:
                    return loss(task)
                return jax.vmap(loss, [Task(X=0, y=None, queries=0, answers=None)])(task).mean()

        return mean_loss

    def function(self, way: Way) -> Callable[[Task], tuple[jax.Array, tuple[jax.Array, ...]]]:
        """The step, not yet compiled: from a task to the loss and its gradient in both rows."""

        def loss(X: jax.Array, queries: jax.Array, task: Task) -> jax.Array:
            return self.loss(way)(task._replace(X=X, queries=queries))

        return lambda task: jax.value_and_grad(loss, (0, 1))(task.X, task.queries, task)

    def task(self) -> Task:
        """Float32 rows of unit variance, about class means that are some one deviation apart."""
        rng, batch = np.random.default_rng(0), () if self.tasks is None else (self.tasks,)
        means = rng.standard_normal((*batch, self.k, self.d)) / np.sqrt(self.d)

        def labelled(labels: np.ndarray) -> tuple[jax.Array, jax.Array]:
            rows = rng.normal(means[..., labels, :])
            return jnp.asarray(rows, jnp.float32), jnp.asarray(labels, jnp.int32)

        y, answers = np.arange(self.n) * self.k // self.n, np.arange(self.queries) % self.k
        return Task(*labelled(y), *labelled(answers))

    def __str__(self) -> str:
        tasks = "" if self.tasks is None else f"{self.tasks:,} of "
        return f"{tasks}{self.n:,} × {self.d}, K = {self.k}, {self.queries} queries"


_EPISODES = {"n": 25, "queries": 75, "d": 512, "k": 5, "tasks": 64}
STEPS = {
    "linear": Step(linear_by_hand, linear),
    "quadratic": Step(quadratic_by_hand, quadratic),
    "normal": Step(normal_by_hand, normal),
    "fisher": Step(fisher_by_hand, fisher),
    "ridge": Step(ridge_by_hand, ridge),
    "small linear heads": Step(linear_by_hand, linear, n=100, queries=20, d=8, k=2, tasks=2000),
    "linear episodes": Step(wide_linear_by_hand, linear, **_EPISODES),
    "quadratic episodes": Step(wide_quadratic_by_hand, quadratic, **_EPISODES),
}
