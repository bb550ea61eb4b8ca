"""Growth with the rows, the price of gradients, streaming, a service, and the largest problems."""

import functools
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mvjax as mv
from mvjax.bench.jobs import JOBS
from mvjax.bench.samples import STANDARD, Case, draw
from mvjax.bench.text import ms, table, times
from mvjax.bench.timing import measure


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``, with nothing compiled or allocated beforehand."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def growth() -> str:
    """Time and memory at 1× and 10× the standard rows."""
    names = "quadratic-fit", "quadratic-predict", "linear-fit", "linear-predict", "least-squares"
    sample, lines = draw(STANDARD), []
    for name in names:
        runs, megabytes = [], []
        for repeats in 1, 10:
            args = JOBS[name].arguments(sample.on_device(repeats))
            program = jax.jit(functools.partial(JOBS[name].call, STANDARD.k)).lower(*args).compile()
            runs.append(functools.partial(program, *args))
            megabytes.append(f"{program.memory_analysis().temp_size_in_bytes / 1e6:.0f}")
        one, ten = (timing.best for timing in measure(runs))
        lines.append([name, ms(one), ms(ten), times(ten / one), *megabytes])
    return table(["job", "1×, ms", "10×, ms", "ratio", "1×, MB", "10×, MB"], lines)


def gradients() -> str:
    """Value and gradient against the value alone, for a loss that fits and then scores."""
    (X, y, *_), k = draw(STANDARD).on_device(), STANDARD.k

    def classifier(kind: str, X: Any, y: Any, weights: Any, ridge: Any) -> Any:
        model = mv.discriminant.fit(X, y, k, kind=kind, weights=weights, ridge=ridge)
        return -jax.numpy.take_along_axis(
            mv.discriminant.predict_log_proba(model, X), y[:, None], 1
        ).mean()

    def least_squares(X: Any, y: Any, weights: Any, ridge: Any) -> Any:
        model = mv.regression.fit(X, y, weights=weights, ridge=ridge)
        return ((mv.regression.predict(model, X) - y) ** 2).mean()

    losses = {
        kind.replace("_", " "): functools.partial(classifier, kind)
        for kind in ("quadratic", "linear", "naive_bayes")
    }
    losses |= {
        "log density": lambda X, y, w, r: mv.gaussian.logpdf(
            mv.gaussian.fit(X, weights=w, ridge=r), X
        ).mean(),
        "fisher": lambda X, y, w, r: mv.fisher.fit(X, y, k, weights=w, ridge=r).eigenvalues.sum(),
        "least squares": least_squares,
    }
    args, rows = (X, y, jax.numpy.ones(len(X)), 0.01), []
    for name, loss in losses.items():
        functions = loss, *(jax.value_and_grad(loss, argument) for argument in (3, 2, 0))
        runs = [functools.partial(jax.jit(f), *args) for f in functions]
        value, *others = (timing.best for timing in measure(runs))
        rows.append([name, ms(value), *(times(seconds / value) for seconds in others)])
    return table(["loss", "value, ms", "with ∂ ridge", "with ∂ weights", "with ∂ rows"], rows)


def _stream(n: int, d: int, k: int, size: int) -> tuple[float, float, float]:
    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(0)
        for _ in range(n // size):
            y = rng.integers(0, k, size, np.int32)
            X = rng.random((size, d), np.float32)
            X[:, 0] += y
            yield X, y

    start = time.perf_counter()
    model = mv.discriminant.from_moments(
        mv.stream.reduce(mv.moments.by_class, batches(), n_classes=k)
    )
    error = float(np.abs(12 * np.asarray(model.covariances) - np.eye(d)).max())
    return time.perf_counter() - start, _peak_bytes(), error


def _peak_bytes() -> int:
    # The kernel's high-water mark; unlike getrusage's, it does not carry over from the parent.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak) * 1024


def streaming() -> str:
    """A quadratic fit to far more rows than are ever held."""
    n, d, k = 100_000_000, 32, 16
    seconds, peak, error = in_new_process(_stream, n, d, k, 500_000)
    return (
        f"A quadratic fit to {n:,} × {d} generated float32 rows of {k} classes "
        f"({4 * n * d / 1e9:.1f} GB) took {seconds:.0f} s, generation included, with "
        f"{peak / 1e9:.2f} GB resident at its peak. "
        f"The covariances are within {error:.1%} of the true ones."
    )


def _serve(counts: list[int]) -> list[int]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((counts[-1], 16), np.float32)
    wrapper = mv.estimators.QuadraticDiscriminantAnalysis().fit(X, np.arange(len(X)) % 4)
    peaks = []
    for lengths in np.split(1 + rng.permutation(len(X)), counts[:-1]):
        for n in lengths:
            wrapper.predict(X[:n])
            wrapper.predict(jax.device_put(X[:n]))
        peaks.append(_peak_bytes())
    return peaks


def service() -> str:
    """The memory of a process that scores batches of ever new lengths."""
    counts = [100, 1000, 5000]
    peaks = [f"{peak / 1e6:.0f}" for peak in in_new_process(_serve, counts)]
    return table(["lengths so far", *(f"{n:,}" for n in counts)], [["peak resident MB", *peaks]])


def largest() -> str:
    """The sizes that the manual promises, fitted and scored through the wrappers."""
    rng, rows = np.random.default_rng(0), []
    for wrapper, n, d, k in [
        (mv.estimators.LinearDiscriminantAnalysis(), 12_000, 4096, 4),
        (mv.estimators.QuadraticDiscriminantAnalysis(), 12_000, 4096, 2),
        (mv.estimators.QuadraticDiscriminantAnalysis(), 400_000, 256, 1000),
        (mv.estimators.GaussianNB(), 100, 20_000, 2),
    ]:
        y = np.arange(n) % k
        X = rng.standard_normal((n, d), np.float32) + rng.standard_normal((k, d), np.float32)[y]
        start = time.perf_counter()
        accuracy = wrapper.fit(X, y).score(X[:1000], y[:1000])
        seconds = f"{time.perf_counter() - start:.0f}"
        rows.append([type(wrapper).__name__, Case(n, d, k), seconds, f"{accuracy:.2f}"])
    return table(["wrapper", "rows", "compile, fit and score 1,000 rows, s", "accuracy"], rows)
