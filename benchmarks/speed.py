"""Measure the manual's figures of speed, on whatever device is present.

    python -m benchmarks.speed [--publish] [section ...]

For the main jobs at a size of your own, there is ``python -m mvjax.bench``.
"""

import os
import sys
from collections.abc import Callable

import mvjax as mv
from benchmarks import batches, methods, races, scale, sections, shapes, targets, training
from mvjax.bench import comparison
from mvjax.bench.contenders import MVJAX, PLAIN_JAX, WRAPPER
from mvjax.bench.jobs import JOBS
from mvjax.bench.report import Report
from mvjax.bench.samples import STANDARD, Case, draw
from mvjax.bench.text import ms, small, speed_up, table, times

GRID = [
    Case(10_000, 64, 16),
    Case(10_001, 4, 2),
    Case(1_000_003, 4, 2),
    Case(100_003, 64, 16, uneven=True),
    Case(400_003, 64, 16, uneven=True),
    Case(100_003, 64, 16, "float64"),
    Case(10_000, 1024, 2),
    Case(50_000, 16, 1000),
]
KERNEL_CASES = [Case(400_003, 64, 16), Case(1_500_001, 16, 4), Case(50_001, 256, 8)]


def compared(case: Case, *only: str) -> Report:
    """Every job by all contenders, or ``only`` some. It raises if any fails or disagrees."""
    report = comparison.run([*JOBS], case, draw(case), 0.6, not only, *only)
    if faults := [row for row in report.rows if row.share_of_ceiling is None]:
        raise RuntimeError(f"These failed or disagree: {faults}")
    return report


def standard() -> str:
    """The report of ``python -m mvjax.bench``, in a line for each job; and its chart."""
    report, lines = compared(STANDARD), []
    for name in JOBS:
        ours, _, *peers = rows = [row for row in report.rows if row.job == name]
        by_hand = [row.speed_up for row in peers if row.by.startswith(PLAIN_JAX)]
        peer = min((r for r in peers if not r.by.startswith(PLAIN_JAX)), key=lambda r: r.speed_up)
        ratios = [speed_up(peer.speed_up), speed_up(peer.wrapper_speed_up)]
        ratios += [speed_up(min(by_hand)) if by_hand else "none"]
        costs = f"{ours.share_of_ceiling:.0%}", f"{ours.first_seconds - ours.best_seconds:.1f}"
        differs = small(max(row.difference for row in rows[1:]))
        lines.append([name, ms(ours.best_seconds), peer.by, *ratios, *costs, differs])
    if "--publish" in sys.argv:
        report.chart().savefig(sections.DOCS / "performance.png")
    header = ["job", "mvjax, ms", "fastest library", "speed-up", "through the wrapper"]
    header += ["over plain JAX", "share of ceiling", "compile, s", "results differ by"]
    return f"{report.caption()}\n\n{table(header, lines)}"


def by_case(cases: list[Case], column: Callable[[Case], list[str]]) -> Callable[[], str]:
    """The section with a line for each job, and a column for each case."""
    return lambda: table(["job", *map(str, cases)], zip(JOBS, *map(column, cases), strict=True))


def over_the_library(case: Case) -> list[str]:
    """Speed-ups over scikit-learn, or SciPy."""
    rows = compared(case, MVJAX, "scikit-learn", "SciPy").rows
    return [speed_up(row.speed_up) for row in rows if row.by != MVJAX]


def wrapper_over_function(case: Case) -> list[str]:
    """A wrapper's time on NumPy rows, over its function's on rows that are on the device."""
    seconds = [row.best_seconds for row in compared(case, MVJAX, WRAPPER).rows]
    pairs = zip(seconds[::2], seconds[1::2], strict=True)
    return [f"{wrapped / direct:.2f} ({ms(wrapped)})" for direct, wrapped in pairs]


def kernels(case: Case) -> list[str]:
    """Milliseconds, speed-up over XLA, share of the ceiling, and gain from the cores."""
    ours, cores = compared(case, MVJAX), os.sched_getaffinity(0)
    with mv.options(kernels="xla"):
        by_xla = compared(case, MVJAX)
    os.sched_setaffinity(0, [min(cores)])  # a new process inherits it, and XLA counts as it starts
    alone = scale.in_new_process(compared, case, MVJAX)
    os.sched_setaffinity(0, cores)
    return [
        f"{ms(t := row.best_seconds)}; {speed_up(xla.best_seconds / t)}; "
        f"{row.share_of_ceiling:.0%}; {times(one.best_seconds / t)}"
        for row, xla, one in zip(ours.rows, by_xla.rows, alone.rows, strict=True)
    ]


SECTIONS = {
    "standard": standard,
    "kernels": by_case(KERNEL_CASES, kernels),
    "wrappers": by_case([STANDARD, STANDARD._replace(dtype="float64")], wrapper_over_function),
    "training": training.training,
    "grid": by_case(GRID, over_the_library),
    "shapes": shapes.shapes,
    "small": races.section(methods.small_problems),
    "latency": methods.latency,
    "methods": races.section(methods.methods),
    "targets": races.section(targets.many_targets),
    "groups": batches.groups,
    "windows": races.section(batches.windows),
    "rankings": races.section(batches.rankings),
    "mixtures": races.section(methods.mixtures),
    "growth": scale.growth,
    "gradients": scale.gradients,
    "stream": scale.streaming,
    "service": scale.service,
    "largest": scale.largest,
}

if __name__ == "__main__":
    sections.main(__doc__, SECTIONS)
