"""What the GPU report runs, most important first. Each variant returns its line of the report."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mvjax as mv
from benchmarks import harness, plain
from benchmarks.jobs import JOBS, Case, data
from mvjax._core.options import Choice, pinned
from mvjax._passes import mosaic
from mvjax._passes.dispatch import target_chip
from mvjax._passes.distances import hopper
from mvjax._rows.config import GPU

FUSED = "quadratic_scores", "log_density"
SCORING = *FUSED, "linear_predict", "naive_bayes_predict"
FITTING = "covariance", "quadratic_fit", "linear_fit", "naive_bayes_fit", "least_squares"
SWEPT_PASSES = "distances", "linear_decisions", "class_sums"
ENDS = 2048  # rows checked at each end of the input


class Variant(NamedTuple):
    """One line of the report, and the call that fills it in."""

    job: str
    by: str
    function: Callable[..., dict[str, Any]]
    args: tuple[Any, ...] = ()


def variants(small: bool) -> Iterator[Variant]:
    """Every variant. The rehearsal keeps one or two of each sort."""
    case = Case(3000, 8, 3) if small else Case(4_194_304, 64, 16)
    huge = case._replace(n=3001 if small else 2**33 // 1000 + 3)  # an odd count, past 2 GiB
    jobs, tuned = (
        (SCORING + FITTING),
        ("linear_predict",) if small else (*SCORING[:3], "covariance"),
    )

    def ours(job: str, by: str, case: Case = case, **options: Any) -> Variant:
        label = job if case is not huge else f"{job}, {case.n * case.d * 4 / 2**30:.2f} GiB"
        return Variant(label, f"mvjax, {by}", functools.partial(by_mvjax, **options), (job, case))

    yield Variant("device", "", device, (small,))
    for job in jobs:
        yield ours(job, "XLA")
    for job in FUSED:
        yield ours(job, "fused", fused=True)
    for job in jobs:
        yield Variant(job, "plain JAX", by_array_library, (job, case, "jax.numpy"))
    for job in FUSED[: 1 if small else 2]:
        yield ours(job, "XLA", huge)
        yield ours(job, "fused", huge, fused=True)
    for name, dtype, precision in (
        ("float32", "float32", "highest"),
        ("tf32", "float32", "high"),
        ("bf16", "bfloat16", None),
    ):
        yield Variant("ceilings", name, ceilings, (64 if small else 8192, dtype, precision))
    for library in "jax.numpy", "torch", "cupy":
        formula = "quadratic_scores_at_once"
        yield Variant(
            FUSED[0],
            f"{library}, one product",
            by_array_library,
            (FUSED[0], case, library, formula),
        )
    for library in "torch", "cupy":
        yield from (Variant(job, library, by_array_library, (job, case, library)) for job in jobs)
    for job in "covariance", "least_squares", "naive_bayes_fit":
        yield Variant(job, "cuML", by_cuml, (job, case))
    if jax.__version_info__ >= mosaic.MIN_JAX:
        from mvjax._passes.mosaic.scoring import TILINGS

        for tiling in TILINGS[1 : 2 if small else None]:
            yield from (ours(job, f"fused, {tiling}", fused=True, tiling=tiling) for job in FUSED)
    for job in tuned:
        if job != "covariance":
            yield ours(job, "XLA, tf32", products="tf32")
            yield ours(job, "XLA, bf16x6", products="bf16x6")
        for power in 22, 24, 28:
            yield ours(job, f"XLA, blocks of 2^{power}", entries=2**power)


def device(small: bool) -> dict[str, Any]:
    if not small and jax.devices()[0].platform != "gpu":
        raise RuntimeError("JAX sees no GPU. Install mvjax[cuda13], or rehearse with --small.")
    return {"note": harness.environment() + "; a rehearsal, not a measurement" * small}


def ceilings(size: int, dtype: str, precision: str | None) -> dict[str, Any]:
    rates = harness.ceilings(size, dtype, precision=precision)
    note = f"product {rates['product'] / 1e12:.3g} TFLOP/s, copy {rates['copy'] / 1e12:.3g} TB/s"
    return rates | {"note": note}


def by_mvjax(
    job: str, case: Case, *, tiling: Any = None, entries: int | None = None, **options: Any
) -> dict[str, Any]:
    if options.get("fused") and not mosaic.runs_on(target_chip()):
        return {"skipped": f"needs a Hopper GPU and JAX {mosaic.MIN_JAX}"}
    choices = []
    if tiling:
        choices = [Choice("distances", "mosaic", hopper.Config(tiling))]
    elif entries:
        choices = [
            Choice(name, "xla", GPU._replace(block_entries=entries)) for name in SWEPT_PASSES
        ]
    with pinned(*choices), mv.options(**options):
        return _timed(job, case, JOBS[job].bind(case), JOBS[job].answer)


def by_array_library(
    job: str, case: Case, library: str, formula: str | None = None
) -> dict[str, Any]:
    if not importlib.util.find_spec(library):
        return {"skipped": "not installed"}
    xp = importlib.import_module(library)
    function = functools.partial(getattr(plain, formula or job), xp)
    if xp is jnp:
        with jax.default_matmul_precision("highest"):
            return _timed(job, case, functools.partial(jax.jit(function), *data(case)))
    args = jax.tree.map(xp.from_dlpack, data(case))

    def run() -> Any:
        result = function(*args)
        result[(0,) * result.ndim].item()  # waits for the device
        return result

    line = _timed(
        job, case, run, lambda result: result.cpu().numpy() if library == "torch" else result.get()
    )
    (xp.cuda.empty_cache if library == "torch" else xp.get_default_memory_pool().free_all_blocks)()
    return line


def by_cuml(job: str, case: Case) -> dict[str, Any]:
    if not importlib.util.find_spec("cuml"):
        return {"skipped": "not installed"}
    import cupy

    module, name, attribute = {
        "covariance": ("covariance", "EmpiricalCovariance", "covariance_"),
        "least_squares": ("linear_model", "LinearRegression", "coef_"),
        "naive_bayes_fit": ("naive_bayes", "GaussianNB", "sigma_"),
    }[job]
    estimator = getattr(importlib.import_module(f"cuml.{module}"), name)
    X, y = map(cupy.from_dlpack, data(case)[:2])
    y = y.astype(X.dtype) if job == "least_squares" else y
    return _timed(job, case, lambda: cupy.asnumpy(getattr(estimator().fit(X, y), attribute)))


def _ends(rows: Any) -> np.ndarray:
    return np.concatenate([rows[:ENDS], rows[-ENDS:]])


@functools.cache
def _expected(job: str, case: Case) -> np.ndarray:
    """The answer in float64: on the host for the rows at each end, on the device for a fit."""
    X, y, p = data(case)
    if job in SCORING:
        return getattr(plain, job)(
            np, _ends(X).astype(float), None, plain.parameters(case.d, case.k)
        )
    with jax.enable_x64(True):
        return np.asarray(getattr(plain, job)(jnp, X.astype(float), y, p))


def _timed(
    job: str, case: Case, run: Callable[[], Any], answer: Callable[[Any], Any] = lambda a: a
) -> dict[str, Any]:
    timing = harness.measure(run, budget=min(0.3, case.n / 1e6), pick=np.median)
    result, expected = answer(timing.result), _expected(job, case)
    error = harness.difference(_ends(result) if job in SCORING else result, expected)
    accurate = error < (1e-5 if expected.dtype.kind == "f" else 1e-3)  # labels flip at near ties
    return {"seconds": timing.warm, "compile": timing.compile, "error": error, "accurate": accurate}
