"""Training steps through a fit and its scores, beside the same steps written by hand."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.losses import STEPS, WAYS, Task
from benchmarks.races import agreement
from mvjax.bench.text import ms, speed_up, table
from mvjax.bench.timing import TURNS, measure


class Compilation(NamedTuple):
    """The processor seconds that tracing and compiling took, and the program."""

    seconds: float
    program: jax.stages.Compiled


def compile_afresh(function: Callable[[Task], Any], task: Task) -> Compilation:
    """Trace and compile ``function``, with nothing left in JAX's caches from earlier programs."""
    jax.clear_caches()
    start = time.process_time()
    program = jax.jit(function).lower(task).compile()
    return Compilation(time.process_time() - start, program)


def _loss_and_gradient(result: tuple[jax.Array, tuple[jax.Array, ...]]) -> list[np.ndarray]:
    """A step's result, with its gradients joined, since Fisher's in the queries is zero."""
    loss, gradients = jax.device_get(result)
    return [loss, np.concatenate(gradients, axis=None)]


def race(name: str) -> list[str]:
    """One step's line in the table."""
    step, task = STEPS[name], jax.block_until_ready(STEPS[name].task())
    turns = [[compile_afresh(step.function(way), task) for way in WAYS] for _ in range(TURNS)]
    seconds = np.min([[c.seconds for c in turn] for turn in turns], axis=0)

    # Products as exact as mvjax's would slow the peer on a GPU, so only the check asks for them.
    with jax.default_matmul_precision("highest"):
        expected = _loss_and_gradient(jax.jit(step.function("by hand"))(task))
    by_hand, *timings = measure([functools.partial(c.program, task) for c in turns[-1]])
    running = [f"{speed_up(by_hand.best / t.best)} ({ms(t.best)})" for t in timings]
    results = [_loss_and_gradient(timing.result) for timing in timings]
    differs = max((agreement(r[i], expected[i]) for r in results for i in (0, 1)), key=float)
    return [f"{name}, {step}", *running, " / ".join(f"{s:.1f}" for s in seconds), differs]


def training() -> str:
    """Every step's time to compile and to run: by hand, by default and with ``refine=False``."""
    first = STEPS["normal"]
    compile_afresh(first.function("by hand"), first.task())  # starts the compiler
    header = ["step", "speed-up (ms)", "with `refine=False`", "compile, s", "results differ by"]
    return table(header, map(race, STEPS))
