"""Hold the default GPU programs to their budgets, on a machine that has no GPU.

    make kernel-check
    python -m benchmarks.h100_budgets [words that a job's name must contain]

Each job is compiled for an H100, and for a T4, which has no bfloat16. The budgets guard what XLA
fuses, which the lowered program does not show. Nothing runs, so none of this is a speed.
"""

import argparse
import functools
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

import mvjax as mv
from benchmarks import hlo
from benchmarks.hlo import compile_for, start_without_a_card
from benchmarks.losses import STEPS
from mvjax import discriminant

MOST_TEMPORARIES = 1.5e9
_SLOW = re.compile(r"sort|orgqr|gesvd")  # whole sorts, and solvers that jaxlib loops over a batch


class Budget(NamedTuple):
    """The gigabytes that a call's kernels write, their number, and the distinct products."""

    written: float
    launches: int
    products: int


BUDGETS = {
    "quadratic": Budget(19.0, 140, 2),
    "linear": Budget(0.35, 8, 5),
    "naive Bayes": Budget(0.4, 22, 0),
    "wide labels": Budget(4.3, 18, 6),
    "wide nearest": Budget(11.0, 180, 4),
    "wide top 5": Budget(8.8, 48, 6),
    "covariance": Budget(1.1, 24, 1),
    "least squares": Budget(1.15, 62, 11),
    "per group": Budget(0.65, 38, 1),
    "running": Budget(2.0, 225, 2),
    "linear episodes": Budget(0.16, 130, 21),
    "quadratic episodes": Budget(0.19, 120, 21),
}


def jobs() -> dict[str, tuple[Callable[..., PyTree], tuple[PyTree, ...]]]:
    """Each job's function and arguments."""

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def classifier(kind: str, k: int, *covariances: int) -> PyTree:
        make = functools.partial(discriminant.from_parameters, kind=kind)
        return jax.eval_shape(make, floats(k, covariances[-1]), floats(*covariances))

    n, predict, top_5 = 2**22, discriminant.predict, functools.partial(discriminant.top_k, k=5)
    X, embeddings = floats(n, 64), (classifier("linear", 1000, 768, 768), floats(n // 4, 768))
    stack = jax.vmap(mv.gaussian.from_covariance)
    normals = jax.eval_shape(stack, floats(4000, 16), floats(4000, 16, 16))
    grouped = normals, floats(n, 16), jax.ShapeDtypeStruct((n,), jnp.int32)
    linear, quadratic = (STEPS[f"{kind} episodes"] for kind in ("linear", "quadratic"))
    return {
        "quadratic": (predict, (classifier("quadratic", 16, 16, 64, 64), X)),
        "linear": (predict, (classifier("linear", 16, 64, 64), X)),
        "naive Bayes": (predict, (classifier("naive_bayes", 16, 16, 64), X)),
        "wide labels": (predict, embeddings),
        "wide nearest": (discriminant.nearest, embeddings),
        "wide top 5": (top_5, embeddings),
        "covariance": (mv.covariance, (X,)),
        "least squares": (mv.regression.fit, (X, floats(n))),
        "per group": (functools.partial(mv.per_group, mv.gaussian.logpdf), grouped),
        "running": (mv.moments.running, (floats(100_000, 32),)),
        "linear episodes": (linear.function("default"), (linear.task(),)),
        "quadratic episodes": (quadratic.function("default"), (quadratic.task(),)),
    }


def check(name: str, function: Callable[..., PyTree], args: PyTree) -> bool:
    """Compile one job, print a line about it, and say whether it passed."""
    compile_for("T4", function, *args)
    compiled = compile_for("H100", function, *args)
    kernels = hlo.usual_kernels(text := compiled.as_text())
    used = Budget(
        round(sum(kernel.times * kernel.written for kernel in kernels) / 1e9, 2),
        sum(kernel.times for kernel in kernels),
        len(hlo.products(text)),
    )
    limits = zip(used._fields, used, BUDGETS[name], strict=True)
    faults = [what for what, amount, most in limits if amount > most]
    faults += {kernel.name for kernel in kernels if _SLOW.search(kernel.name)}
    if (temporaries := compiled.memory_analysis().temp_size_in_bytes) > MOST_TEMPORARIES:
        faults.append("temporaries")
    verdict = "FAILS: " + ", ".join(faults) if faults else "ok"
    print(f"{name:<20}{used!s:<54}{temporaries / 1e9:.2f} GB of temporaries  {verdict}", flush=True)
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words
    start_without_a_card()
    chosen = {name: job for name, job in jobs().items() if all(word in name for word in words)}
    passed = [check(name, *job) for name, job in chosen.items()]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
