"""Who does a job: mvjax's function and its wrapper, array libraries, and libraries of models."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats
from sklearn import covariance, linear_model, naive_bayes
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis as QDA

from mvjax import estimators, gaussian, stream
from mvjax._src.core.status import check
from mvjax.bench import machine, plain
from mvjax.bench.jobs import Job
from mvjax.bench.samples import Sample
from mvjax.bench.timing import Run

MVJAX, WRAPPER, PLAIN_JAX = "mvjax", "mvjax wrapper", "plain JAX"


class Contender(NamedTuple):
    """What to time, and how to get from its result the array to compare."""

    run: Run
    answer: Callable[[Any], Any] = np.asarray


Entry = Callable[[Sample], Contender]
"""Sets a contender up for a sample of NumPy's arrays. This is not timed."""


def entries(job: Job, repeats: int = 1) -> dict[str, Entry]:
    """Every installed contender, mvjax first. With ``repeats``, only those on the device."""
    found: dict[str, Callable[..., Contender]] = {MVJAX: _by_function}
    on_gpu = jax.default_backend() == "gpu"
    libraries = {PLAIN_JAX: "jax", "PyTorch": "torch"} | ({"CuPy": "cupy"} if on_gpu else {})
    for name, library in libraries.items():
        if importlib.util.find_spec(library):
            for suffix, formula in plain.FORMULAS.get(job, {}).items():
                found[name + suffix] = functools.partial(_by_formula, library, formula)
    if on_gpu and job.is_fit and job.kind in _CUML and importlib.util.find_spec("cuml"):
        found["cuML"] = _by_cuml
    bound: dict[str, Entry] = {n: functools.partial(f, job, repeats) for n, f in found.items()}
    if repeats > 1:
        return bound
    return {MVJAX: bound[MVJAX]} | (_fits(job) if job.is_fit else _scorers(job)) | bound


def jitted(function: Callable[..., Any], *args: Any) -> Run:
    """``function(*args)``. The first call compiles it, and raises if it would not fit in memory."""

    @functools.cache
    def program() -> jax.stages.Compiled:
        compiled = jax.jit(function).lower(*args).compile()
        planned: Any = compiled.memory_analysis()
        needed = planned.argument_size_in_bytes + planned.temp_size_in_bytes
        machine.require_memory("The program", on_device=needed + planned.output_size_in_bytes)
        return compiled

    return lambda: program()(*args)


def _by_function(job: Job, repeats: int, sample: Sample) -> Contender:
    arguments = job.arguments(sample.on_device(repeats))
    if not job.is_fit:
        check(arguments[0])
    run = jitted(functools.partial(job.call, len(sample.means)), *jax.block_until_ready(arguments))
    return Contender(run, job.answer)


@dataclasses.dataclass
class _Pending:
    """A result of PyTorch or CuPy, which ``jax.block_until_ready`` can wait for."""

    array: Any
    block_until_ready: Callable[[], None]


def _by_formula(
    library: str, formula: Callable[..., Any], job: Job, repeats: int, sample: Sample
) -> Contender:
    rows, small = sample.on_device(repeats), plain.arguments(job, sample)[-1]
    leading = job.arguments(rows)[:2] if job.is_fit else (rows.X,)
    args = jax.block_until_ready((*leading, jax.device_put(small)))

    def in_full_precision(*args: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return jax.numpy_dtype_promotion("standard")(formula)(jax.numpy, *args)

    if library == "jax":
        return Contender(jitted(in_full_precision, *args))
    xp = importlib.import_module(library)
    args = jax.tree.map(xp.from_dlpack, args)
    if jax.default_backend() == "cpu":
        return Contender(lambda: formula(xp, *args))
    wait = xp.cuda.synchronize if library == "torch" else xp.cuda.Device().synchronize
    return Contender(
        lambda: _Pending(formula(xp, *args), wait),
        lambda result: np.asarray(jax.numpy.from_dlpack(result.array)),
    )


_CUML = {
    "normal": ("covariance", "EmpiricalCovariance", "covariance_"),
    "least_squares": ("linear_model", "LinearRegression", "coef_"),
    "naive_bayes": ("naive_bayes", "GaussianNB", "sigma_"),
}


def _by_cuml(job: Job, repeats: int, sample: Sample) -> Contender:
    cupy, (module, name, attribute) = importlib.import_module("cupy"), _CUML[job.kind]
    estimator = getattr(importlib.import_module(f"cuml.{module}"), name)
    X, y = map(cupy.from_dlpack, job.arguments(sample.on_device(repeats))[:2])
    return Contender(lambda: cupy.asnumpy(getattr(estimator().fit(X, y), attribute)))


def _fits(job: Job) -> dict[str, Entry]:
    """mvjax's wrapper and the other libraries' estimators, each with its fastest solver."""
    attribute, ours, theirs = {
        "quadratic": (
            "covariance_",
            estimators.QuadraticDiscriminantAnalysis(),
            QDA(solver="eigen", store_covariance=True),
        ),
        "linear": ("covariance_", estimators.LinearDiscriminantAnalysis(), LDA(solver="lsqr")),
        "fisher": (
            "explained_variance_ratio_",
            estimators.LinearDiscriminantAnalysis(),
            LDA(solver="eigen"),
        ),
        "naive_bayes": ("var_", estimators.GaussianNB(), naive_bayes.GaussianNB()),
        "normal": (
            "covariance_",
            estimators.EmpiricalCovariance(),
            covariance.EmpiricalCovariance(store_precision=False),
        ),
        "least_squares": ("coef_", estimators.LinearRegression(), linear_model.Ridge(1e-9)),
    }[job.kind]

    def fit(estimator: Any, sample: Sample) -> Contender:
        run = functools.partial(estimator.fit, *job.arguments(sample)[:2])
        return Contender(run, lambda fitted: np.array(getattr(fitted, attribute)))

    def by_intelex(sample: Sample) -> Contender:
        from sklearnex.linear_model import LinearRegression
        from sklearnex.preview.covariance import EmpiricalCovariance

        if job.kind == "normal":
            return fit(EmpiricalCovariance(store_precision=False), sample)
        return fit(LinearRegression(), sample)

    found: dict[str, Entry] = {
        WRAPPER: functools.partial(fit, ours),
        "scikit-learn": functools.partial(fit, theirs),
    }
    if job.kind in ("normal", "least_squares") and importlib.util.find_spec("sklearnex"):
        found["intelex"] = by_intelex
    return found


def _scorers(job: Job) -> dict[str, Entry]:
    """mvjax's wrapper and the other library, given the parameters that the function has."""

    def predict(estimator: Any, sample: Sample, **fitted: Any) -> Contender:
        k, d = sample.means.shape
        vars(estimator).update(fitted, classes_=np.arange(k), n_features_in_=d)
        return Contender(functools.partial(estimator.predict, sample.X))

    def by_wrapper(sample: Sample) -> Contender:
        model, X = job.arguments(sample)
        if job.kind == "normal":
            return Contender(functools.partial(stream.apply, gaussian.logpdf, model, X))
        double = X.dtype == np.float64
        return predict(estimators.GaussianDiscriminant(), sample, model_=model, _double_=double)

    def by_peer(sample: Sample) -> Contender:
        X, p = sample.X, plain.normals(sample)
        priors = np.full(len(p.means), 1 / len(p.means), X.dtype)
        if job.kind == "normal":
            normal = stats.multivariate_normal(p.means[0], sample.covariances[0])
            return Contender(functools.partial(normal.logpdf, X))
        if job.kind == "quadratic":
            values, axes = (a.astype(X.dtype) for a in np.linalg.eigh(sample.covariances))
            fitted = {"scalings_": values, "rotations_": axes, "priors_": priors}
            return predict(QDA(), sample, means_=p.means, **fitted)
        if job.kind == "naive_bayes":
            fitted = {"theta_": p.means, "var_": p.variances, "class_prior_": priors}
            return predict(naive_bayes.GaussianNB(), sample, **fitted)
        plane = p.slopes, -(p.slopes * p.means).sum(1) / 2
        coef, intercept = (a[1:] - a[:1] if len(a) == 2 else a for a in plane)
        return predict(LDA(), sample, coef_=coef, intercept_=intercept)

    return {WRAPPER: by_wrapper, "SciPy" if job.kind == "normal" else "scikit-learn": by_peer}
