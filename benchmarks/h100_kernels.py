"""Compile every config of every kernel for an H100, on a machine that has no GPU.

    make kernel-check
    python -m benchmarks.h100_kernels [words that a line's name must contain]

It fails if the assembler spills a register or serialises the matrix unit's instructions, or if a
compilation takes 10 s of processor time. It needs Python 3.12 and ``jax[cuda13]==0.11.2``. It runs
nothing, so it says nothing about speed or rounding.
"""

import argparse
import contextlib
import functools
import gc
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from benchmarks.hlo import compile_for, start_without_a_card
from mvjax._src.linalg.structures import Full
from mvjax._src.ops.affine import Affine
from mvjax._src.ops.class_sums import SumsAbout
from mvjax._src.ops.distances import Classes
from mvjax._src.ops.linear_decisions import LinearClasses
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.kernel import Kernel
from mvjax._src.ops.runtime.outputs import Output
from mvjax.tune.workloads import PASSES

ROWS, CLASSES, WIDTHS = 2**22, 16, (64, 128)
MAX_SECONDS = 10.0

Problem = tuple[PyTree, PyTree]


def problems(d: int) -> dict[str, dict[str, Problem]]:
    """For each pass, operands and rows with ``d`` features that take a kernel down each branch."""
    n, k = ROWS, CLASSES
    X, labels, weights = jnp.zeros((n, d)), jnp.zeros(n, jnp.int32), jnp.ones(n)

    def classes(output: Output, k: int = k, shared: bool = False) -> Classes:
        matrices = jnp.zeros((1 if shared else k, d, d))
        covariances = Full.from_whiteners(matrices, matrices)
        return Classes(means=X[:k], covariances=covariances, offsets=weights[:k], output=output)

    def linear(output: Output) -> LinearClasses:
        return LinearClasses(classes=classes(output, shared=True), centre=X[0], slopes=X[:k])

    def sums(k: int, t: int = 0, pooled: bool = False) -> Problem:
        about = SumsAbout(centres=jnp.zeros((k, d + t)), pooled=pooled)
        return about, Batch(X, labels if k > 1 else None, None, X[:, :t] if t else None)

    fits = {
        "covariance": sums(1),
        "one target": sums(1, t=1),
        "four targets": sums(1, t=4),
        "pooled": sums(k, pooled=True),
        "by class": sums(k),
    }
    weighted = {
        f"{name}, weighted": (about, batch._replace(weights=weights))
        for name, (about, batch) in fits.items()
    }
    decisions: tuple[Output, ...] = "labels", "log_proba"
    outputs: tuple[Output, ...] = "scores", "log_total", *decisions
    planes = Affine(centre=X[0], matrix=X[:k].T, offsets=weights[:k], output="scores")
    return {
        "class_sums": fits | weighted,
        "distances": {output: (classes(output), X) for output in outputs}
        | {"one normal": (classes("scores", k=1), X)},
        "linear_decisions": {output: (linear(output), X) for output in decisions},
        "affine": {"scores": (planes, X)},
    }


def every_kernel() -> list[tuple[str, Kernel]]:
    """Each GPU kernel in the package, with the name of its pass."""
    kernels = [(name, kernel) for name in sorted(PASSES) for kernel in PASSES[name].kernels]
    return [(name, kernel) for name, kernel in kernels if kernel.name != "native"]


def serves(kernel: Kernel, problem: Problem) -> bool:
    """Whether the kernel supports the problem. It is asked while tracing, as in a call."""
    answers = []
    jax.eval_shape(lambda *args: answers.append(kernel.supports(*args)), *problem)
    return answers[0]


def faults(report: str, seconds: float, *, is_assembled: bool) -> list[str]:
    """What is wrong with a compilation, given its time and what the assembler printed."""
    checks = {
        "spills registers": re.search(r"\b[1-9]\d* bytes spill", report),
        "serialises wgmma": re.search(r"wgmma.*serialized", report),
        "has no report from the assembler": is_assembled and "bytes spill" not in report,
        f"takes {MAX_SECONDS:.0f} s or more": seconds >= MAX_SECONDS,
    }
    return [fault for fault, found in checks.items() if found]


@contextlib.contextmanager
def _output_to(file: IO[str]) -> Iterator[None]:
    """Redirect the process's own streams, since the assembler's report bypasses Python's."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        for stream in saved:
            os.dup2(file.fileno(), stream)
        yield
    finally:
        sys.stdout.flush()
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)


def _processor_seconds() -> float:
    """The time used by this process and its children, which a busy machine does not inflate."""
    return sum(os.times()[:4])


def check(name: str, kernel: Kernel, config: Any, problem: Problem, *, alone: bool) -> bool:
    """Compile one config for one problem, print a line about it, and say whether it passed."""
    jax.clear_caches()  # a kernel that is still loaded would not be assembled again
    gc.collect()
    with tempfile.TemporaryFile("w+") as file:
        start = _processor_seconds()
        with _output_to(file):
            compile_for("H100", lambda *args: kernel.run(*args, config), *problem)
        seconds = _processor_seconds() - start
        file.seek(0)
        report = file.read()
    if kernel.needs_cuda and "bytes spill" not in report and not alone:
        # Some releases keep a kernel loaded whatever is cleared. A new process has none.
        command = [sys.executable, "-m", __spec__.name, "--alone", name]
        return not subprocess.run(command + ["--x64"] * jax.config.jax_enable_x64).returncode
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)), default="-")
    found = faults(report, seconds, is_assembled=kernel.needs_cuda)
    verdict = "FAILS: it " + " and ".join(found) if found else "ok"
    print(f"{name:<72}{seconds:5.1f} s {registers:>4} registers  {verdict}", flush=True)
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--x64", action="store_true", help="compile with JAX's 64-bit mode on")
    parser.add_argument("--alone", help="compile only the one of exactly this name")
    arguments = parser.parse_args()
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    jax.config.update("jax_enable_compilation_cache", False)
    start_without_a_card()
    shapes = {d: jax.eval_shape(functools.partial(problems, d)) for d in WIDTHS}
    jax.config.update("jax_enable_x64", arguments.x64)

    passed = []
    for pass_name, kernel in every_kernel():
        for d in WIDTHS:
            served = {job: p for job, p in shapes[d][pass_name].items() if serves(kernel, p)}
            if not served:
                sys.exit(f"No problem with d={d} suits the {kernel.name} kernel of {pass_name}.")
            for job, problem in served.items():
                for config in kernel.configs:
                    tiling = [value for value in cast(tuple, config) if value is not None]
                    name = f"{pass_name} {kernel.name} {tiling} d={d} {job}"
                    if name == arguments.alone:
                        sys.exit(not check(name, kernel, config, problem, alone=True))
                    if not arguments.alone and all(word in name for word in arguments.words):
                        passed.append(check(name, kernel, config, problem, alone=False))
    print(f"{sum(passed)} of {len(passed)} compilations pass, with JAX {jax.__version__}.")
    sys.exit(not (passed and all(passed)))


if __name__ == "__main__":
    main()
