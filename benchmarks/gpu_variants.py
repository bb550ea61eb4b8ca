"""What the GPU report runs, most important first. Each variant returns its line of the report."""

import functools
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mvjax as mv
from benchmarks import harness, jobs, plain
from benchmarks.jobs import JOBS, Case
from mvjax._src.core.options import Choice, marking_plans, pinned, plans_in
from mvjax._src.ops.runtime.dispatch import target_chip
from mvjax.tune.jobs import PASSES
from mvjax.tune.timing import time_calls

SCORING = {
    "quadratic_scores": "distances",
    "linear_predict": "linear_decisions",
    "log_density": "distances",
    "naive_bayes_predict": "distances",
}
FITTING = "covariance", "quadratic_fit", "linear_fit", "naive_bayes_fit", "least_squares"
PASS_OF = SCORING | dict.fromkeys(FITTING, "class_sums")
PEERS = {"torch": "PyTorch", "cupy": "CuPy", "jax.numpy": "plain JAX"}
MANY_CLASSES = 100  # from this many, the classes share one covariance
ENDS = 2048  # rows checked at each end of the input


class Variant(NamedTuple):
    """One line of the report, and the call that fills it in."""

    job: str
    by: str
    function: Callable[..., dict[str, Any]]
    args: tuple[Any, ...] = ()


class Problem(NamedTuple):
    """A job at one size, and its name in the report."""

    label: str
    job: str
    case: Case


def variants(small: bool) -> Iterator[Variant]:
    """Every variant. The rehearsal keeps one or two of each sort."""
    case = Case(1000, 8, 3) if small else Case(4_194_304, 64, 16)
    standard = [Problem(job, job, case) for job in PASS_OF]
    wide_case = Case(300, 24, 2) if small else Case(524_288, 512, 16)
    many_case = Case(300, 24, MANY_CLASSES) if small else Case(524_288, 768, 1000)
    wide = [
        Problem(f"{job}, {size}", job, size)
        for job, size in [
            ("linear_predict", many_case),
            ("quadratic_scores", wide_case),
            ("covariance", wide_case),
        ][: 1 if small else None]
    ]
    huge_case = case._replace(n=1001 if small else 2**33 // 1000 + 3)  # an odd count, past 2 GiB
    huge = [
        Problem(f"{job}, {huge_case.n * case.d * 4 / 2**30:.2f} GiB", job, huge_case)
        for job in ("log_density", "quadratic_scores", "covariance")[: 1 if small else None]
    ]

    yield Variant("device", "", device, (small,))
    for problem in standard + wide:
        if not small or problem == standard[1]:
            yield _by_default(problem)
        for library, by in PEERS.items():
            yield _peer(problem, library, by)
            if problem == standard[0]:
                yield _peer(problem, library, f"{by}, one product", "quadratic_scores_at_once")
    for problem in standard + wide:
        yield _in_form(problem, PASSES[PASS_OF[problem.job]].choices()[0])
    yield from map(_by_default, huge)
    for name, dtype, precision in (
        ("float32", "float32", "highest"),
        ("tf32", "float32", "high"),
        ("bf16", "bfloat16", None),
    )[: 1 if small else None]:
        yield Variant("ceilings", name, ceilings, (64 if small else 8192, dtype, precision))
    for job in "covariance", "least_squares", "naive_bayes_fit":
        yield Variant(job, "cuML", by_cuml, (job, case))
    for problem in standard + wide + huge:
        choices = PASSES[PASS_OF[problem.job]].choices()[1:]
        yield from (_in_form(problem, choice) for choice in choices if not _config_number(choice))
    for label, job, size in standard[1:2] if small else standard + wide:
        for products in ("tf32", "bf16x6") if job in SCORING else ():
            by_products = functools.partial(by_mvjax, kernels="xla", products=products)
            yield Variant(label, f"mvjax, xla, {products}", by_products, (job, size))
    for problem in standard[1:2] if small else standard + wide:
        choices = PASSES[PASS_OF[problem.job]].choices()
        yield from (_in_form(problem, choice) for choice in choices if _config_number(choice))


def _by_default(problem: Problem) -> Variant:
    """The call with no options, and so with any tuning record in force."""
    return Variant(problem.label, "mvjax, auto", by_mvjax, (problem.job, problem.case))


def _in_form(problem: Problem, choice: Choice) -> Variant:
    number = _config_number(choice)
    by = f"mvjax, {choice.form}" + f" config {number}" * (number > 0)
    return Variant(problem.label, by, by_mvjax, (problem.job, problem.case, choice))


def _config_number(choice: Choice) -> int:
    """The config's place among those of its form, where 0 is the default."""
    choices = PASSES[choice.pass_name].choices()
    return [each for each in choices if each.form == choice.form].index(choice)


def _peer(problem: Problem, library: str, by: str, formula: str | None = None) -> Variant:
    arguments = problem.job, problem.case, library, formula
    return Variant(problem.label, by, by_array_library, arguments)


@functools.cache
def parameters(case: Case) -> plain.Parameters:
    """The classes of a case, in float64."""
    if case.k < MANY_CLASSES:
        return plain.parameters(case.d, case.k)
    one = plain.parameters(case.d, 1)
    means = np.random.default_rng(0).standard_normal((case.k, case.d)) * 2 / np.sqrt(case.d)
    return one._replace(means=means, slopes=means @ np.linalg.inv(one.covariances[0]))


@functools.lru_cache(maxsize=1)
def data(case: Case) -> tuple[jax.Array, jax.Array, plain.Parameters]:
    """Rows, labels and the parameters of their classes, on the device."""
    if case.k < MANY_CLASSES:
        return jobs.data(case)
    X, _, one = jobs.data(case._replace(k=1))
    p = jax.tree.map(jnp.float32, parameters(case))
    y = jnp.asarray(np.random.default_rng(0).integers(case.k, size=case.n), "int32")
    return X - one.means + p.means[y], y, p


def device(small: bool) -> dict[str, Any]:
    if not small and jax.devices()[0].platform != "gpu":
        raise RuntimeError("JAX sees no GPU. Install mvjax[cuda13], or rehearse with --small.")
    return {"note": harness.environment() + "; a rehearsal, not a measurement" * small}


def ceilings(size: int, dtype: str, precision: str | None) -> dict[str, Any]:
    rates = harness.ceilings(size, dtype, precision=precision)
    note = f"product {rates['product'] / 1e12:.3g} TFLOP/s, copy {rates['copy'] / 1e12:.3g} TB/s"
    return rates | {"note": note}


def by_mvjax(job: str, case: Case, choice: Choice | None = None, **options: Any) -> dict[str, Any]:
    kernel = PASSES[choice.pass_name].kernel(choice.form) if choice else None
    if kernel and not kernel.runs_on(target_chip()):
        return {"skipped": f"needs {kernel.needs}"}
    X, y, p = data(case)
    model = JOBS[job].model(p)
    run = jax.jit(lambda model, X, y: JOBS[job].run(model, X, y, case.k))
    with pinned(*[choice] if choice else []), mv.options(**options), marking_plans():
        start = time.perf_counter()
        traced = run.trace(model, X, y)
        plan = next(plan for plan in plans_in(traced.jaxpr) if plan.pass_name == PASS_OF[job])
        if kernel and plan.form != kernel.name:
            return {"skipped": f"needs {kernel.needs}"}
        program = traced.lower().compile()
        compile_seconds = time.perf_counter() - start
        line = _timed(job, case, lambda: program(model, X, y), JOBS[job].answer)
    return line | {"compile": compile_seconds, "form": plan.form, "config": repr(plan.config)}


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

    def wait(results: list[Any]) -> None:
        results[-1][(0,) * results[-1].ndim].item()  # one stream runs its calls in order

    def to_host(result: Any) -> np.ndarray:
        return result.cpu().numpy() if library == "torch" else result.get()

    line = _timed(job, case, lambda: function(*args), to_host, wait)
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
        return getattr(plain, job)(np, _ends(X).astype(float), None, parameters(case))
    formula = functools.partial(getattr(plain, job), jnp)
    untuned = jax.jit(formula, compiler_options={"xla_gpu_autotune_level": 0})  # compiles sooner
    with jax.enable_x64(True):
        return np.asarray(untuned(X.astype(float), y, p))


def _timed(
    job: str,
    case: Case,
    run: Callable[[], Any],
    answer: Callable[[Any], Any] = lambda a: a,
    wait: Callable[[list[Any]], object] = jax.block_until_ready,
) -> dict[str, Any]:
    start = time.perf_counter()
    first = [run()]
    wait(first)
    cold = time.perf_counter() - start
    times = time_calls(run, min(0.3, case.n / 1e6), wait)
    result, expected = answer(first[0]), _expected(job, case)
    error = harness.difference(_ends(result) if job in SCORING else result, expected)
    accurate = error < (1e-5 if expected.dtype.kind == "f" else 1e-3)  # labels flip at near ties
    compiling = max(cold - times.alone, 0)
    return times._asdict() | {"compile": compiling, "error": error, "accurate": accurate}
