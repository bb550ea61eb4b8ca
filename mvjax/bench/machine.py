"""The machine: what it is, what it holds, and the most that it can do."""

import ctypes
import importlib.metadata
import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import joblib
import numpy as np

from mvjax._src.native import library
from mvjax.bench.jobs import Job
from mvjax.bench.samples import Case
from mvjax.bench.timing import measure

_PACKAGES = re.compile(
    r"mvjax|jax|numpy|scipy|scikit.learn(.intelex)?|himalaya|pandas|torch|(cupy|cuml)(-cu.*)?"
)


class Machine(NamedTuple):
    """The hardware, the build of the CPU kernels that it runs, and the packages' versions."""

    processor: str
    cores: int
    platform: str
    device: str
    kernels: str | None
    versions: dict[str, str]

    def __str__(self) -> str:
        chip = f"{self.kernels or 'no'} kernels, no GPU" if self.device == "cpu" else self.device
        versions = ", ".join(map(" ".join, self.versions.items()))
        return f"{self.processor}, {self.cores} cores, {chip}; {versions}"


def describe() -> Machine:
    """This machine."""
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    installed = sorted((str(d.name), d.version) for d in importlib.metadata.distributions())
    versions = {name: version for name, version in installed if _PACKAGES.fullmatch(name)}
    return Machine(
        processor=models[0] if models else platform.machine(),
        cores=joblib.cpu_count(),
        platform=jax.default_backend(),
        device=jax.devices()[0].device_kind,
        kernels=next(iter(library.instruction_sets()), None),
        versions={"Python": platform.python_version()} | versions,
    )


def require_memory(what: str, *, on_device: int, on_host: int = 0) -> None:
    """Raise a ``MemoryError`` if this many bytes cannot fit."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [("machine", on_host + on_device, host)]
    if stats := jax.devices()[0].memory_stats():  # a CPU has none
        limits = [("machine", on_host, host), ("device", on_device, stats["bytes_limit"])]
    for where, needed, limit in limits:
        if needed > limit:
            raise MemoryError(
                f"{what} needs about {needed / 1e9:,.1f} GB of memory, and this {where} has "
                f"{limit / 1e9:,.1f} GB. Take fewer rows, features or classes."
            )


class Ceiling(NamedTuple):
    """The device's rate of arithmetic, and that of reading its memory."""

    flops_per_second: float
    bytes_per_second: float

    def __str__(self) -> str:
        flops, read = (rate / 1e9 for rate in self)
        return f"{flops:,.0f} GFLOP/s, and {read:,.0f} GB/s reading"

    def seconds(self, job: Job, case: Case) -> float:
        """The longer of the time for the job's multiply-adds, and that for one read of the rows."""
        arithmetic = job.flops_a_row(case.d, case.k) / self.flops_per_second
        reading = case.d * np.dtype(case.dtype).itemsize / self.bytes_per_second
        return case.n * max(arithmetic, reading)


def ceiling(dtype: str = "float32", seconds: float = 1.0) -> Ceiling:
    """Measure it: on the vector units where the CPU kernels run, and otherwise by a product."""
    on_cpu = jax.default_backend() == "cpu"
    long = jnp.ones(2**25 if on_cpu else 2**27, dtype)
    read = long.nbytes / measure([long.sum], seconds)[0].best
    if on_cpu and library.instruction_sets():
        return Ceiling(_vector_rate(seconds) * 4 / long.itemsize, read)
    return Ceiling(product_rate(2048 if on_cpu else 8192, dtype, "highest", seconds), read)


def product_rate(size: int, dtype: Any, precision: str | None, seconds: float = 1.0) -> float:
    """The flop/s that the device reaches in a square product."""
    a = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return 2 * size**3 / measure([lambda: jnp.matmul(a, a, precision=precision)], seconds)[0].best


def _vector_rate(seconds: float) -> float:
    """The float32 flop/s of every core's vector units, in multiply-adds that touch no memory."""
    multiply_adds = library.load(library.instruction_sets()[0]).multiply_adds
    cores, count = joblib.cpu_count(), 2**31

    def on_one_core(_: int) -> None:
        multiply_adds(ctypes.c_int64(count), ctypes.c_float(0.5))

    with ThreadPoolExecutor(cores) as pool:
        (timing,) = measure([lambda: list(pool.map(on_one_core, range(cores)))], seconds)
    return 2 * count * cores / timing.best
