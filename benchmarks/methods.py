"""Batches of small problems, latency, and the methods beyond the main jobs."""

import copy
import functools
import importlib.util
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sklearn.mixture
from sklearn import datasets, linear_model, naive_bayes
from sklearn.model_selection import GridSearchCV

import mvjax as mv
from benchmarks import peers, plain
from benchmarks.harness import (
    TURNS,
    difference,
    measure,
    measure_in_turns,
    ms,
    small,
    speed_up,
    table,
)
from benchmarks.jobs import Case, data
from benchmarks.scale import in_new_process
from mvjax import estimators

HEADER = ["job", "mvjax, ms", "compile, s", "peer", "speed-up", "results differ by"]


def compare_speed(
    job: str,
    ours: Callable[[], Any],
    peer: str,
    theirs: Callable[[], Any],
    compare: Callable[[Any, Any], str] = lambda a, b: small(difference(a, b)),
) -> list[str]:
    """A line of a table: two ways to do a job, timed and compared."""
    a, b = measure_in_turns([ours, theirs])
    return [
        job,
        ms(a.warm),
        f"{a.compile:.1f}",
        peer,
        speed_up(a.warm, b.warm),
        compare(a.result, b.result),
    ]


def small_problems() -> str:
    """Many densities, and many fits, under ``vmap``."""
    rng, rows = np.random.default_rng(0), []

    def batched(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        return functools.partial(jax.jit(jax.vmap(function)), *map(jnp.asarray, args))

    for d in 4, 8:
        roots = rng.standard_normal((100_000, d, 2 * d), np.float32)
        args = roots[..., 0], roots[..., 1], roots @ roots.mT
        ours = batched(lambda x, *g: mv.gaussian.logpdf(mv.gaussian.from_covariance(*g), x), *args)
        theirs = batched(jax.scipy.stats.multivariate_normal.logpdf, *args)
        rows.append(compare_speed(f"100,000 densities, d = {d}", ours, "`jax.scipy`", theirs))

    X, y = (
        rng.standard_normal((10_000, 100, 8), np.float32),
        np.tile(np.arange(100) % 3, (10_000, 1)),
    )
    p = plain.parameters(8, 3)

    def factored(fit: Any) -> Callable[..., Any]:
        def whitener(X: Any, y: Any) -> Any:
            low = jnp.linalg.cholesky(fit(jnp, X, y, p))
            return jax.scipy.linalg.solve_triangular(
                low, jnp.broadcast_to(jnp.eye(8), low.shape), lower=True
            )

        return whitener

    for name, ours, theirs in [
        ("normal", lambda X, y: mv.gaussian.fit(X).whitener, factored(plain.covariance)),
        (
            "linear",
            lambda X, y: mv.discriminant.fit(X, y, 3, kind="linear").whiteners[0],
            factored(plain.linear_fit),
        ),
        (
            "quadratic",
            lambda X, y: mv.discriminant.fit(X, y, 3).whiteners,
            factored(plain.quadratic_fit),
        ),
        (
            "least-squares",
            lambda X, y: mv.regression.fit(X, y).coef,
            lambda X, y: plain.least_squares(jnp, X, y, p),
        ),
    ]:
        job = f"10,000 {name} fits of 100 × 8"
        rows.append(
            compare_speed(job, batched(ours, X, y), "plain JAX, unchecked", batched(theirs, X, y))
        )
    return table(HEADER, rows)


# Each wrapper whose first use is timed, and its arguments.
FIRST_USES: dict[str, dict[str, int]] = {
    "LinearDiscriminantAnalysis": {},
    "QuadraticDiscriminantAnalysis": {},
    "GaussianNB": {},
    "LinearRegression": {},
    "Ridge": {},
    "GaussianDiscriminantCV": {},
    "GaussianMixture": {"n_components": 3, "random_state": 0},
    "GaussianImputer": {},
}


def _first_use(name: str) -> tuple[float, float]:
    """Seconds to fit iris and then score it: on the clock, and of the processor."""
    X, y = datasets.load_iris(return_X_y=True)
    wrapper, method = getattr(estimators, name)(**FIRST_USES[name]), "predict"
    if isinstance(wrapper, estimators.GaussianImputer):
        X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
        method = "transform"
    clock, processor = time.perf_counter(), time.process_time()
    getattr(wrapper.fit(X, y), method)(X)
    return time.perf_counter() - clock, time.process_time() - processor


def latency() -> str:
    """One warm row, and the first use in a new process, on iris."""
    (X, y), warm = datasets.load_iris(return_X_y=True), []
    for theirs in peers.LDA, peers.QDA, naive_bayes.GaussianNB, linear_model.LinearRegression:
        name = theirs.__name__
        fitted = (cls().fit(X, y) for cls in (getattr(estimators, name), theirs))
        a, b = (measure(functools.partial(e.predict, X[:1]), pick=np.median).warm for e in fitted)
        warm.append([name, f"{a * 1e6:.0f}", f"{b * 1e6:.0f}", speed_up(a, b)])
    turns = [[in_new_process(_first_use, name) for name in FIRST_USES] for _ in range(TURNS)]
    first = [
        f"{name} {clock:.1f} s ({processor:.1f})"
        for name, (clock, processor) in zip(FIRST_USES, np.min(turns, axis=0), strict=True)
    ]
    return "\n\n".join(
        [
            table(["wrapper", "one row, µs", "scikit-learn, µs", "speed-up"], warm),
            f"A first fit and predict, with the processor time in brackets: {', '.join(first)}.",
        ]
    )


def methods() -> str:
    """Imputation, discrete features and model selection, on NumPy rows."""
    return table(HEADER, [_imputation(), *_discrete(), *_selection()])


def _imputation() -> list[str]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100_000, 8)) @ rng.standard_normal((8, 32)) + rng.standard_normal(
        (100_000, 32)
    )
    gaps = rng.random(X.shape) < 0.1
    rows = np.where(gaps, np.nan, X)

    def errors(*filled: np.ndarray) -> str:
        return "RMS error " + " against ".join(
            f"{np.sqrt(np.mean((f - X)[gaps] ** 2)):.4f}" for f in filled
        )

    with warnings.catch_warnings(action="ignore"):
        from sklearn.experimental import enable_iterative_imputer  # noqa: F401 (before 1.10)
        from sklearn.impute import IterativeImputer

        ours, theirs = (
            functools.partial(e.fit_transform, rows)
            for e in (estimators.GaussianImputer(), IterativeImputer())
        )
        return compare_speed(
            "impute 100,000 × 32, 10% missing", ours, "`IterativeImputer`", theirs, errors
        )


def _discrete() -> list[list[str]]:
    X, y, _ = jax.tree.map(np.array, data(Case(200_000, 64, 16)))
    lines = []
    for name, rows in (
        ("BernoulliNB", (X > 0).astype(np.float32)),
        ("CategoricalNB", np.digitize(X, np.arange(-3, 4) / 2)),
    ):
        ours, theirs = (
            functools.partial(getattr(m, name)().fit(rows, y).predict, rows)
            for m in (estimators, naive_bayes)
        )
        lines.append(
            compare_speed(f"`{name}.predict`, 200,000 × 64, K = 16", ours, "scikit-learn", theirs)
        )
    return lines


def _selection() -> list[list[str]]:
    X, y, _ = data(Case(50_000, 32, 5))
    rows, labels = np.array(X), np.array(y)
    grid, ridges = np.linspace(0, 0.95, 20), np.logspace(-2, 5, 20)
    ours = estimators.GaussianDiscriminantCV(poolings=[0], shrinkages=grid, cv=5)
    theirs = GridSearchCV(peers.QDA(solver="eigen"), {"shrinkage": grid}, cv=5)
    target = labels.astype(np.float32)
    return [
        compare_speed(
            "5 folds × 20 shrinkages, 50,000 × 32, K = 5",
            lambda: ours.fit(rows, labels).cv_scores_.mean(0).ravel(),
            "`GridSearchCV`",
            lambda: theirs.fit(rows, labels).cv_results_["mean_test_score"],
        ),
        compare_speed(
            "leave-one-out error of 20 ridges",
            lambda: estimators.RidgeCV(ridges).fit(rows, target).best_score_,
            "`RidgeCV`",
            lambda: linear_model.RidgeCV(ridges).fit(rows, target).best_score_,
        ),
        compare_speed(
            "leave-one-out quadratic posteriors",
            lambda: mv.discriminant.leave_one_out(X, y, 5),
            "one mvjax fit and scoring, nothing left out",
            lambda: mv.discriminant.predict_log_proba(mv.discriminant.fit(X, y, 5), X),
            lambda out, within: f"{np.mean(out.argmax(1) != within.argmax(1)):.2%} of labels move",
        ),
    ]


def mixtures() -> str:
    """One step of EM, from the same parameters."""
    case = Case(200_000, 32, 16)
    X, _, p = data(case)
    rows, means, covariances = map(np.array, (X, p.means, p.covariances))
    weights = np.full(case.k, 1 / case.k, np.float32)
    model = mv.mixture.from_parameters(weights, means, covariances)
    step = jax.jit(lambda model, X: mv.mixture.step(model, X, ridge=1e-6, smoothing=0.0)[0].means)
    ours, job = functools.partial(step, model, X), f"one EM step, {case}"

    theirs = sklearn.mixture.GaussianMixture(case.k, means_init=means, weights_init=weights)
    theirs.set_params(precisions_init=np.linalg.inv(covariances))._initialize(rows, None)

    def by_scikit_learn() -> np.ndarray:
        # Its public fit would add a second E step, and so overstate the time of one.
        stepped = copy.copy(theirs)
        stepped._m_step(rows, stepped._e_step(rows)[1])
        return stepped.means_

    lines = [compare_speed(job, ours, "scikit-learn", by_scikit_learn)]
    if importlib.util.find_spec("gmmx"):
        import gmmx

        start, fitter = (
            gmmx.GaussianMixtureModelJax.from_squeezed(means, covariances, weights),
            gmmx.EMFitter(),
        )

        @jax.jit
        def by_gmmx(start: Any, X: jax.Array) -> jax.Array:
            _, log_memberships = fitter.e_step(X, start)
            return fitter.m_step(X, start, log_memberships).means.reshape(means.shape)

        lines.append(compare_speed(job, ours, "gmmx", functools.partial(by_gmmx, start, X)))
    return table(HEADER, lines)
