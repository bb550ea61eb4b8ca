"""Check and time every path on a GPU, in one run of under 8 minutes and with no network.

    python -m benchmarks.gpu [--out FOLDER] [--seconds LIMIT] [--small]

Writes gpu.json and gpu.md. Variants run in a worker process, so one that fails, crashes or hangs
costs only its own line. ``--small`` rehearses at a small size, on any device.
"Queued" is the mean of ten calls in flight, and "alone" waits for each call.
"""

import argparse
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jax
import numpy as np

import mvjax as mv
from mvjax._src.core.options import Choice, pinned, target_chip
from mvjax.bench import jobs, machine, plain, samples
from mvjax.bench.comparison import difference
from mvjax.bench.contenders import MVJAX, PLAIN_JAX, entries
from mvjax.bench.samples import Case, periodic
from mvjax.bench.text import ms, table
from mvjax.bench.timing import IN_FLIGHT, first_call, warm_calls
from mvjax.tune.worker import CallFailedError, OutOfTimeError, Worker
from mvjax.tune.workloads import PASSES

SECONDS = 450
SECONDS_A_VARIANT = 60
JOBS = {"quadratic-scores": jobs.Job("quadratic", "scores")} | {
    name: job for name, job in jobs.JOBS.items() if name not in ("quadratic-predict", "fisher-fit")
}
Line = dict[str, Any]

draw = functools.lru_cache(maxsize=4)(samples.draw)


class Variant(NamedTuple):
    """One line of the report, and the call that fills it in."""

    job: str
    by: str
    function: Callable[..., Line]
    args: tuple[Any, ...] = ()


def variants(small: bool) -> Iterator[Variant]:
    """Every variant, most important first. The rehearsal keeps one or two of each sort."""
    case = periodic(2, 8, 3, period=500) if small else periodic(2057, 64, 16)
    many = periodic(2, 24, 100, period=150) if small else periodic(257, 768, 1000)
    wide, huge = periodic(257, 512, 16), periodic(4213, 64, 16)  # an odd count of rows, past 2 GiB
    usual = [(name, case) for name in JOBS] + [("linear-predict", many._replace(shared=True))]
    usual += [(name, wide) for name in ("quadratic-scores", "covariance") if not small]
    long = [(name, huge) for name in ("log-density", "quadratic-scores", "covariance") if not small]
    few = usual[:1] if small else usual

    def variant(name: str, size: Case, by: str, function: Any, *args: Any) -> Variant:
        label = name if size == case else f"{name}, {size}"
        return Variant(label, by, function, (name, size, *args))

    def implementations(name: str, size: Case) -> list[Variant]:
        """Each implementation with its default config, XLA's first."""
        firsts: dict[str, Choice] = {}
        for choice in PASSES[JOBS[name].pass_name].planner.choices():
            firsts.setdefault(choice.form, choice)
        return [variant(name, size, f"mvjax, {c.form}", by_mvjax, c) for c in firsts.values()]

    yield Variant("device", "", device, (small,))
    for name, size in usual:
        if (name, size) in few:
            yield variant(name, size, "mvjax, auto", by_mvjax)  # with any tuning record in force
        for library in PLAIN_JAX, "PyTorch", "CuPy":
            for by in (library + suffix for suffix in plain.FORMULAS[JOBS[name]]):
                yield variant(name, size, by, timed, by)
    yield from (implementations(*problem)[0] for problem in usual)
    yield from (variant(*problem, "mvjax, auto", by_mvjax) for problem in long)
    yield Variant("ceilings", "", ceilings, (64 if small else 8192,))
    for name in "covariance", "least-squares", "naive-bayes-fit":
        yield variant(name, case, "cuML", timed, "cuML")
    yield from (each for problem in usual + long for each in implementations(*problem)[1:])
    for name, size in few:
        for products in () if JOBS[name].is_fit else ("tf32", "bf16x6"):
            by_products = functools.partial(by_mvjax, kernels="xla", products=products)
            yield variant(name, size, f"mvjax, xla, {products}", by_products)


def device(small: bool) -> Line:
    if not small and jax.devices()[0].platform != "gpu":
        raise RuntimeError("JAX sees no GPU. Install mvjax[cuda13], or rehearse with --small.")
    return {"note": f"{machine.describe()}{'; a rehearsal, not a measurement' * small}"}


def ceilings(size: int) -> Line:
    tf32, bf16 = (machine.product_rate(size, t, "high") / 1e12 for t in ("float32", "bfloat16"))
    return {"note": f"{machine.ceiling()}; TF32 {tf32:.3g} and bfloat16 {bf16:.3g} TFLOP/s"}


def by_mvjax(name: str, case: Case, choice: Choice | None = None, **options: Any) -> Line:
    job = JOBS[name]
    kernel = PASSES[job.pass_name].planner.kernel(choice.form) if choice else None
    if kernel and not kernel.runs_on(target_chip()):
        return {"skipped": f"needs {kernel.needs}"}
    # The model is made first, so that no choice or option reaches its factorisation.
    contender = entries(job, case.repeats)[MVJAX](draw(case))
    arguments = job.arguments(draw(case).on_device(case.repeats))
    with pinned(*[choice] if choice else []), mv.options(**options):
        plans = mv.explain(functools.partial(job.call, case.k), *arguments)
        plan = next(plan for plan in plans if plan.pass_name == job.pass_name)
        if kernel and plan.form != kernel.name:
            return {"skipped": f"needs {kernel.needs}"}
        return _measured(name, case, *contender) | {"form": plan.form, "config": repr(plan.config)}


def timed(name: str, case: Case, peer: str) -> Line:
    entry = entries(JOBS[name], case.repeats).get(peer)
    return _measured(name, case, *entry(draw(case))) if entry else {"skipped": "not installed"}


@functools.cache
def _expected(name: str, case: Case) -> np.ndarray:
    """The answer in float64 for one period of the rows, which for a fit is that for them all."""
    sample = jax.tree.map(lambda a: a.astype(float) if a.dtype.kind == "f" else a, draw(case))
    return plain.FORMULAS[JOBS[name]][""](np, *plain.arguments(JOBS[name], sample))


def _measured(name: str, case: Case, run: Callable[[], Any], answer: Callable[[Any], Any]) -> Line:
    first, expected = first_call(run), _expected(name, case)
    queued, alone = (median(warm_calls(run, min(0.15, case.n / 1e6), n)) for n in (IN_FLIGHT, 1))
    result = np.asarray(answer(first.result))
    ends = [result] if JOBS[name].is_fit else [result[: len(expected)], result[-len(expected) :]]
    error = float(np.max([difference(end, expected) for end in ends]))
    accurate = error < (1e-5 if expected.dtype.kind == "f" else 1e-3)  # labels flip at near ties
    times = {"queued": queued, "alone": alone, "compile": max(first.first - alone, 0)}
    return times | {"error": error, "accurate": accurate}


def run_all(
    variants: Iterable[Variant], patience: float = SECONDS_A_VARIANT, seconds: float = SECONDS
) -> Iterator[Line]:
    """Each variant's line of the report."""
    with Worker(seconds, patience) as worker:
        for variant in variants:
            line = {"job": variant.job, "by": variant.by}
            try:
                yield line | worker.call(variant.function, *variant.args)
            except CallFailedError as failure:
                yield line | {"failed": str(failure)}
            except OutOfTimeError:
                yield line | {"skipped": "out of time"}


def report(lines: list[Line]) -> str:
    """The table. Speed-ups are queued, over the fastest peer that has float32's accuracy."""
    rows = []
    for line in sorted(
        lines, key=lambda line: [other["job"] for other in lines].index(line["job"])
    ):
        peers = [
            other["queued"]
            for other in lines
            if other["job"] == line["job"] and other.get("accurate") and "mvjax" not in other["by"]
        ]
        cells = [*[""] * 5, line.get("failed") or line.get("skipped") or line.get("note", "")]
        if "queued" in line:
            speed_up = f"{min(peers) / line['queued']:.2f}×" if peers else ""
            cells = [
                ms(line["queued"]),
                ms(line["alone"]),
                speed_up,
                f"{line['error']:.0e}",
                f"{line['compile']:.1f}",
                line.get("form", "") if line["accurate"] else "NOT float32-accurate",
            ]
        rows.append([line["job"], line["by"], *cells])
    times = ["queued, ms", "alone, ms", "over best peer"]
    return table(["job", "by", *times, "error", "compile, s", "note"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers need memory too
    lines = []
    for line in run_all(variants(arguments.small), seconds=arguments.seconds):
        if line["job"] == "device" and "failed" in line:
            raise SystemExit(line["failed"])
        lines.append(line)
        (arguments.out / "gpu.json").write_text(json.dumps(lines, indent=1))
        (arguments.out / "gpu.md").write_text(report(lines) + "\n")
    print(report(lines))


if __name__ == "__main__":
    main()
