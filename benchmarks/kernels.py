"""The CPU kernels: beside XLA and the ceiling, on one core and on all, and in wrappers."""

import json
import os
import subprocess
import sys

import jax
import numpy as np

import mvjax as mv
from benchmarks import peers
from benchmarks.harness import device_limits, measure_in_turns, ms, speed_up, table, times
from benchmarks.jobs import JOBS, STANDARD, TIMED, Case, data

CASES = [Case(400_003, 64, 16), Case(1_500_001, 16, 4), Case(50_001, 256, 8)]


def seconds_by_job(case: Case) -> list[float]:
    """The warm time of each job."""
    return [timing.warm for timing in measure_in_turns([JOBS[j].bind(case) for j in TIMED], 0.6)]


def _on_one_core(case: Case) -> list[float]:
    """:func:`seconds_by_job` in a new process, since XLA counts the cores as it starts."""
    script = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]);"
        f"from benchmarks.kernels import *; print(seconds_by_job({case!r}))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


def kernels() -> str:
    """Milliseconds, speed-up over XLA, share of the ceiling, and gain from the cores."""
    limits, columns = device_limits(), []
    for case in CASES:
        ours, alone = seconds_by_job(case), _on_one_core(case)
        with mv.options(kernels="xla"):
            by_xla = seconds_by_job(case)
        floors = (JOBS[name].least_seconds(case, limits) for name in TIMED)
        columns.append(
            [
                f"{ms(t)}; {speed_up(t, xla)}; {floor / t:.0%}; {times(one / t)}"
                for t, xla, floor, one in zip(ours, by_xla, floors, alone, strict=True)
            ]
        )
    labels = [name.replace("_", " ") for name in TIMED]
    return table(["job", *map(str, CASES)], zip(labels, *columns, strict=True))


def wrappers() -> str:
    """A wrapper's time on NumPy rows, over its function's on rows that are on the device."""
    cases, columns = [STANDARD, STANDARD._replace(dtype="float64")], []
    for case in cases:
        with jax.enable_x64(case.dtype == "float64"):
            rows, column = jax.tree.map(np.array, data(case)), []
            for name in TIMED:
                run = JOBS[name].bind(case)
                wrapper = peers.contenders(name, *rows, run.args[0])[peers.WRAPPER]
                bare, wrapped = measure_in_turns([run, wrapper.run], 0.6)
                column.append(f"{wrapped.warm / bare.warm:.2f} ({ms(wrapped.warm)})")
        columns.append(column)
    labels = [name.replace("_", " ") for name in TIMED]
    return table(["job", *(case.dtype for case in cases)], zip(labels, *columns, strict=True))
