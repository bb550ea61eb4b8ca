"""Batches of small problems, latency, and the methods beyond the main jobs."""

import copy
import functools
import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sklearn.mixture
from sklearn import datasets, discriminant_analysis, linear_model, naive_bayes
from sklearn.model_selection import GridSearchCV

import mvjax as mv
from benchmarks.races import Race
from benchmarks.scale import in_new_process
from mvjax import estimators
from mvjax.bench import plain
from mvjax.bench.contenders import jitted
from mvjax.bench.jobs import JOBS
from mvjax.bench.samples import Case, draw
from mvjax.bench.text import speed_up, table
from mvjax.bench.timing import TURNS, Run, measure

LDA = discriminant_analysis.LinearDiscriminantAnalysis
QDA = discriminant_analysis.QuadraticDiscriminantAnalysis


def small_problems() -> Iterator[Race]:
    """Many densities, and many fits, under ``vmap``."""
    rng = np.random.default_rng(0)

    def batched(function: Callable[..., Any], *args: Any) -> Run:
        return jitted(jax.vmap(function), *map(jnp.asarray, args))

    for d in 4, 8:
        roots = rng.standard_normal((100_000, d, 2 * d), np.float32)
        args = roots[..., 0], roots[..., 1], roots @ roots.mT
        ours = batched(lambda x, *g: mv.gaussian.logpdf(mv.gaussian.from_covariance(*g), x), *args)
        theirs = batched(jax.scipy.stats.multivariate_normal.logpdf, *args)
        yield Race(f"100,000 densities, d = {d}", ours, {"`jax.scipy`": theirs})

    def by_hand(name: str, X: jax.Array, y: jax.Array) -> jax.Array:
        found = plain.FORMULAS[JOBS[name]][""](jnp, X, y, jnp.arange(3))
        if name == "least-squares":
            return found
        identity = jnp.broadcast_to(jnp.eye(8), found.shape)
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(found), identity, lower=True)

    X = rng.standard_normal((10_000, 100, 8), np.float32)
    y = np.tile(np.arange(100) % 3, (10_000, 1))
    for name, fit in {
        "covariance": lambda X, y: mv.gaussian.fit(X).whitener,
        "linear-fit": lambda X, y: mv.discriminant.fit(X, y, 3, kind="linear").whiteners[0],
        "quadratic-fit": lambda X, y: mv.discriminant.fit(X, y, 3).whiteners,
        "least-squares": lambda X, y: mv.regression.fit(X, y).coef,
    }.items():
        peers = {"plain JAX, unchecked": batched(functools.partial(by_hand, name), X, y)}
        yield Race(f"{name}, 10,000 of 100 × 8", batched(fit, X, y), peers)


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
    for theirs in LDA, QDA, naive_bayes.GaussianNB, linear_model.LinearRegression:
        name = theirs.__name__
        fitted = (cls().fit(X, y) for cls in (getattr(estimators, name), theirs))
        runs = [functools.partial(e.predict, X[:1]) for e in fitted]
        a, b = (np.median(timing.calls) for timing in measure(runs))
        warm.append([name, f"{a * 1e6:.0f}", f"{b * 1e6:.0f}", speed_up(b / a)])
    turns = [[in_new_process(_first_use, name) for name in FIRST_USES] for _ in range(TURNS)]
    first = [
        f"{name} {clock:.1f} s ({processor:.1f})"
        for name, (clock, processor) in zip(FIRST_USES, np.min(turns, axis=0), strict=True)
    ]
    return (
        f"{table(['wrapper', 'one row, µs', 'scikit-learn, µs', 'speed-up'], warm)}\n\n"
        f"A first fit and predict, with the processor time in brackets: {', '.join(first)}."
    )


def methods() -> Iterator[Race]:
    """Imputation, discrete features and model selection, on NumPy rows."""
    for races in _imputation, _discrete, _selection:
        yield from races()


def _imputation() -> Iterator[Race]:
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401 (before 1.10)
    from sklearn.impute import IterativeImputer

    rng = np.random.default_rng(0)
    X = rng.standard_normal((100_000, 8)) @ rng.standard_normal((8, 32))
    X += rng.standard_normal(X.shape)
    gaps = rng.random(X.shape) < 0.1
    rows = np.where(gaps, np.nan, X)

    def errors(*filled: np.ndarray) -> str:
        ours, theirs = (np.sqrt(np.mean((f - X)[gaps] ** 2)) for f in filled)
        return f"RMS error {ours:.4f} against {theirs:.4f}"

    imputers = estimators.GaussianImputer(), IterativeImputer()
    ours, theirs = (functools.partial(e.fit_transform, rows) for e in imputers)
    with warnings.catch_warnings(action="ignore"):
        yield Race("impute 100,000 × 32, 10% missing", ours, {"`IterativeImputer`": theirs}, errors)


def _discrete() -> Iterator[Race]:
    X, y, *_ = draw(case := Case(200_000, 64, 16))
    for name, rows in (
        ("BernoulliNB", (X > 0).astype(np.float32)),
        ("CategoricalNB", np.digitize(X, np.arange(-3, 4) / 2)),
    ):
        fitted = (getattr(module, name)().fit(rows, y) for module in (estimators, naive_bayes))
        ours, theirs = (functools.partial(e.predict, rows) for e in fitted)
        yield Race(f"`{name}.predict`, {case}", ours, {"scikit-learn": theirs})


def _selection() -> Iterator[Race]:
    rows, labels, targets, *_ = draw(case := Case(50_000, 32, 5))
    grid, ridges = np.linspace(0, 0.95, 20), np.logspace(-2, 5, 20)
    ours = estimators.GaussianDiscriminantCV(poolings=[0], shrinkages=grid, target="spherical")
    theirs = GridSearchCV(QDA(solver="eigen"), {"shrinkage": grid}, cv=5)
    yield Race(
        f"5 folds × 20 shrinkages, {case}",
        lambda: ours.fit(rows, labels).cv_scores_.mean(0).ravel(),
        {"`GridSearchCV`": lambda: theirs.fit(rows, labels).cv_results_["mean_test_score"]},
    )
    yield Race(
        "leave-one-out error of 20 ridges",
        lambda: estimators.RidgeCV(ridges).fit(rows, targets).best_score_,
        {"`RidgeCV`": lambda: linear_model.RidgeCV(ridges).fit(rows, targets).best_score_},
    )
    X, y = jax.device_put((rows, labels))

    def within() -> jax.Array:
        return mv.discriminant.predict_log_proba(mv.discriminant.fit(X, y, 5), X)

    yield Race(
        "leave-one-out quadratic posteriors",
        lambda: mv.discriminant.leave_one_out(X, y, 5),
        {"one mvjax fit and scoring, nothing left out": within},
        lambda out, within: f"{np.mean(out.argmax(1) != within.argmax(1)):.2%} of labels move",
    )


def mixtures() -> Iterator[Race]:
    """One step of EM, from the same parameters."""
    rows, *_, means, covariances = draw(case := Case(200_000, 32, 16))
    X = jnp.asarray(rows)
    weights = np.full(case.k, 1 / case.k, np.float32)
    model = mv.mixture.from_parameters(weights, means, covariances)
    ours = jitted(lambda *a: mv.mixture.step(*a, ridge=1e-6, smoothing=0.0)[0].means, model, X)

    theirs = sklearn.mixture.GaussianMixture(case.k, means_init=means, weights_init=weights)
    theirs.set_params(precisions_init=np.linalg.inv(covariances))._initialize(rows, None)

    def by_scikit_learn() -> np.ndarray:
        # Its public fit would add a second E step, and so overstate the time of one.
        stepped = copy.copy(theirs)
        stepped._m_step(rows, stepped._e_step(rows)[1])
        return stepped.means_

    peers = {"scikit-learn": by_scikit_learn}
    if importlib.util.find_spec("gmmx"):
        import gmmx

        start = gmmx.GaussianMixtureModelJax.from_squeezed(means, covariances, weights)
        fitter = gmmx.EMFitter()

        def by_gmmx(start: Any, X: jax.Array) -> jax.Array:
            _, log_memberships = fitter.e_step(X, start)
            return fitter.m_step(X, start, log_memberships).means.reshape(means.shape)

        peers["gmmx"] = jitted(by_gmmx, start, X)
    yield Race(f"one EM step, {case}", ours, peers)
