"""Time a call on a device."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

IN_FLIGHT = 10


class Times(NamedTuple):
    """Seconds a call: the mean of ten in flight, and one that is waited for."""

    queued: float
    alone: float


def time_calls(
    run: Callable[[], object],
    budget: float = 0.2,
    wait: Callable[[list[Any]], object] = jax.block_until_ready,
) -> Times:
    """The median times of ``run``, which must be warm, over about ``budget`` seconds of rounds.

    ``wait`` takes a list of results, and returns once the device has finished them.
    """

    def mean_seconds(calls: int) -> float:
        start = time.perf_counter()
        wait([run() for _ in range(calls)])
        return (time.perf_counter() - start) / calls

    rounds: list[Times] = []
    end = time.perf_counter() + budget
    while not rounds or time.perf_counter() < end:
        rounds.append(Times(queued=mean_seconds(IN_FLIGHT), alone=mean_seconds(1)))
    return Times(*map(statistics.median, zip(*rounds, strict=True)))
