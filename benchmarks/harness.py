"""Timing, comparing and publishing."""

import ctypes
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mvjax._src.native import library

DOCS = Path(__file__).parents[1] / "docs"
TURNS = 3  # a shared machine has slow spells of several seconds, which one turn could fall in


class Timing(NamedTuple):
    """Seconds for a warm call, what the first call took beyond that, and the result."""

    warm: float
    compile: float
    result: Any


def measure(
    run: Callable[[], Any], *, budget: float = 1.5, pick: Callable[[list[float]], Any] = min
) -> Timing:
    """Time ``run`` once cold, then warm for about ``budget`` seconds."""
    time.sleep(budget / 8)  # the last contender's BLAS threads spin for a while
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < budget and len(times) < 200):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    warm = float(pick(times[1:]))
    return Timing(warm, max(times[0] - warm, 0), result)


def measure_in_turns(runs: Sequence[Callable[[], Any]], budget: float = 1.5) -> list[Timing]:
    """:func:`measure` of each of ``runs``, which take turns. Very long ones get only one turn."""
    timings = [measure(run, budget=budget / TURNS) for run in runs]
    for _ in range(TURNS - 1):
        for i, (run, best) in enumerate(zip(runs, timings, strict=True)):
            if best.warm < 5:
                again = measure(run, budget=budget / TURNS)
                timings[i] = best._replace(warm=min(best.warm, again.warm))
    return timings


def difference(actual: Any, expected: Any) -> float:
    """The share of labels that differ, or the relative error in norm."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    return float(np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected))


def product_rate(size: int, dtype: Any = np.float32, **options: Any) -> float:
    """The flop/s that this device reaches in a square product."""
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = jax.jit(lambda a: jax.numpy.matmul(a, a, **options))
    return 2 * size**3 / measure(lambda: product(square), budget=size / 4096).warm


def ceilings(size: int, dtype: Any = np.float32, **options: Any) -> dict[str, float]:
    """What this device reaches: flop/s in a square product, and bytes/s reading and copying."""
    long = jax.random.normal(jax.random.key(1), (2 * size * size,), dtype)
    read, copy = jax.jit(jax.numpy.sum), jax.jit(lambda a: a + 1)
    return {
        "product": product_rate(size, dtype, **options),
        "read": long.nbytes / measure(lambda: read(long), budget=size / 8192).warm,
        "copy": 2 * long.nbytes / measure(lambda: copy(long), budget=size / 8192).warm,
    }


def vector_rate() -> float:
    """The float32 flop/s of every core's vector units, in multiply-adds that touch no memory."""
    multiply_adds = library.load(library.instruction_sets()[0]).multiply_adds
    cores, count = getattr(os, "process_cpu_count", os.cpu_count)(), 2**31

    def on_one_core(_: int) -> None:
        multiply_adds(ctypes.c_int64(count), ctypes.c_float(0.5))

    with ThreadPoolExecutor(cores) as pool:
        return 2 * count * cores / measure(lambda: list(pool.map(on_one_core, range(cores)))).warm


def device_limits() -> dict[str, float]:
    """The most that this device can do: float32 flop/s as "product", and bytes/s as "read"."""
    limits = ceilings(4096, precision="highest")
    if jax.default_backend() == "cpu" and library.instruction_sets():
        limits["product"] = vector_rate()
    return limits


def environment() -> str:
    """The hardware and versions, in a line."""
    device, cpuinfo = jax.devices()[0], Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    host = f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores"
    wanted = (
        "jax",
        "numpy",
        "scipy",
        "scikit-learn",
        "scikit-learn-intelex",
        "himalaya",
        "pandas",
        "torch",
        "cupy",
        "cuml",
    )
    installed = {
        re.sub(r"-cu(da)?\d+x?$", "", d.name.replace("_", "-")): d.version
        for d in importlib.metadata.distributions()
    }
    versions = ", ".join(f"{name} {installed[name]}" for name in wanted if name in installed)
    build = "".join(f"{name} kernels" for name in library.instruction_sets()[:1]) or "no kernels"
    chip = f"{build}, no GPU" if device.platform == "cpu" else device.device_kind
    return f"{host}, {chip}; Python {platform.python_version()}, {versions}"


def ms(seconds: float) -> str:
    """Milliseconds, to about three digits."""
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def small(error: float) -> str:
    """An error, to one digit."""
    if np.isnan(error):
        return "NaN"
    digit, exponent = f"{error:.0e}".split("e")
    return f"{digit}e{int(exponent)}" if int(exponent) else digit


def times(ratio: float) -> str:
    """A ratio, such as "4.3×"."""
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.{2 if ratio < 1 else 1}f}×"


def speed_up(ours: float, theirs: float) -> str:
    """The peer's seconds over mvjax's, in bold if mvjax is the slower."""
    text = times(theirs / ours)
    return f"**{text}**" if theirs < ours else text


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(section: str, text: str) -> None:
    """Replace what stands between a section's two markers, in the page of the manual with them."""
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    (path,) = (page for page in DOCS.glob("*.md") if start in page.read_text())
    before, _, rest = path.read_text().partition(start)
    path.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}")
