"""The timer: a first call, and then warm calls that take turns with those of other contenders."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

TURNS = 3  # a shared machine has slow spells of several seconds, which one turn could fall in
LONG_CALL = 5.0  # seconds from which a call gets only one turn
IN_FLIGHT = 10  # calls to queue on a GPU, so that the host's share of each is hidden

Run = Callable[[], Any]  # Any: each library has its own type of result


class Timing(NamedTuple):
    """The seconds of the first call, its result, and the seconds of each warm call."""

    first: float
    result: Any
    calls: list[float]

    @property
    def best(self) -> float:
        return min(self.calls)

    @property
    def compile(self) -> float:
        """What the first call took beyond a warm one."""
        return max(self.first - self.best, 0)


def first_call(run: Run) -> Timing:
    """Time one call of ``run``, and keep its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return Timing(time.perf_counter() - start, result, [])


def warm_calls(run: Run, seconds: float, in_flight: int = 1) -> list[float]:
    """Seconds a call, in each round of ``in_flight`` calls, for about ``seconds`` in all."""
    calls: list[float] = []
    end = time.perf_counter() + seconds
    while not calls or (time.perf_counter() < end and len(calls) < 200):
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(in_flight)])
        calls.append((time.perf_counter() - start) / in_flight)
    return calls


def measure(
    runs: Sequence[Run], seconds: float = 1.5, started: Sequence[Timing] = ()
) -> list[Timing]:
    """Time each run for about ``seconds``, in turns. ``started`` gives first calls already made."""
    timings = list(started or map(first_call, runs))
    for _ in range(TURNS):
        for run, timing in zip(runs, timings, strict=True):
            if not timing.calls or timing.best < LONG_CALL:
                time.sleep(seconds / TURNS / 8)  # the last contender's BLAS threads spin a while
                timing.calls.extend(warm_calls(run, seconds / TURNS))
    return timings
