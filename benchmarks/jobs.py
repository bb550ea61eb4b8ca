"""The main jobs as mvjax does them, on rows drawn from :func:`benchmarks.plain.parameters`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mvjax as mv
from benchmarks import plain


class Case(NamedTuple):
    """A problem's size."""

    n: int
    d: int
    k: int
    dtype: str = "float32"
    uneven: bool = False

    def __str__(self) -> str:
        notes = ", float64" * (self.dtype == "float64") + ", uneven" * self.uneven
        return f"{self.n:,} × {self.d:,}, K = {self.k:,}{notes}"


STANDARD = Case(524_288, 64, 16)


@functools.lru_cache(maxsize=1)
def data(case: Case) -> tuple[jax.Array, jax.Array, plain.Parameters]:
    """Rows, labels and the parameters of their classes, on the device."""
    p = plain.Parameters(*(jnp.asarray(a, case.dtype) for a in plain.parameters(case.d, case.k)))
    shares = np.geomspace(1, 0.002 if case.uneven else 1, case.k)
    y = jnp.asarray(
        np.random.default_rng(0).choice(case.k, case.n, p=shares / shares.sum()), "int32"
    )

    @jax.jit
    def draw(y: jax.Array, p: plain.Parameters) -> jax.Array:
        z = jax.random.normal(jax.random.key(0), (case.n, case.d), case.dtype)
        return p.means[y] + z @ jnp.linalg.cholesky(p.covariances[0]).T

    return draw(y, p), y, p


class Job(NamedTuple):
    """``run(model, X, y)``, the part of its result to compare, and the least work it can be."""

    run: Callable[..., Any]
    flops_a_row: Callable[[int, int], float]
    model: Callable[[plain.Parameters], Any] = lambda p: None
    answer: Callable[[Any], Any] = lambda result: result

    def bind(self, case: Case) -> functools.partial[Any]:
        """The job, compiled afresh and ready to time."""
        X, y, p = data(case)
        run = jax.jit(lambda model, X, y: self.run(model, X, y, case.k))
        return functools.partial(run, self.model(p), X, y)

    def least_seconds(self, case: Case, limits: dict[str, float]) -> float:
        """The longer of the time for the job's multiply-adds, and that for one read of the rows."""
        a_row = self.flops_a_row(case.d, case.k) / limits["product"], 4 * case.d / limits["read"]
        return case.n * max(a_row)


def _scoring(score: Any, kind: str, spread: Callable[[Any], Any], flops: Any) -> Job:
    def model(p: plain.Parameters) -> Any:
        return mv.discriminant.from_parameters(p.means, spread(p), kind=kind)

    return Job(lambda model, X, y, k: score(model, X), flops, model)


def _fitting(kind: str, flops: Any) -> Job:
    def fit(_: None, X: jax.Array, y: jax.Array, k: int) -> Any:
        return mv.discriminant.fit(X, y, k, kind=kind)

    return Job(fit, flops, answer=lambda m: m.covariances[0] if kind == "linear" else m.covariances)


def _triangle(d: int, k: int) -> int:
    return d * (d + 1)


_predict = mv.discriminant.predict
JOBS = {
    "quadratic_scores": _scoring(
        mv.discriminant.scores, "quadratic", lambda p: p.covariances, lambda d, k: k * d * (d + 1)
    ),
    "quadratic_predict": _scoring(
        _predict, "quadratic", lambda p: p.covariances, lambda d, k: k * d * (d + 1)
    ),
    "quadratic_fit": _fitting("quadratic", _triangle),
    "linear_predict": _scoring(
        _predict, "linear", lambda p: p.covariances[0], lambda d, k: 2 * k * d
    ),
    "linear_fit": _fitting("linear", _triangle),
    "fisher_fit": Job(
        lambda _, X, y, k: mv.fisher.fit(X, y, k),
        _triangle,
        answer=lambda m: m.explained_variance_ratio,
    ),
    "naive_bayes_predict": _scoring(
        _predict, "naive_bayes", lambda p: p.variances, lambda d, k: 4 * k * d
    ),
    "naive_bayes_fit": _fitting("naive_bayes", lambda d, k: 4 * d),
    "log_density": Job(
        lambda g, X, y, k: mv.gaussian.logpdf(g, X),
        _triangle,
        lambda p: mv.gaussian.from_covariance(p.means[0], p.covariances[0]),
    ),
    "covariance": Job(lambda _, X, y, k: mv.covariance(X), _triangle),
    "least_squares": Job(
        lambda _, X, y, k: mv.regression.fit(X, y), _triangle, answer=lambda m: m.coef
    ),
}
TIMED = [name for name in JOBS if name != "quadratic_scores"]  # that one is for the GPU report
