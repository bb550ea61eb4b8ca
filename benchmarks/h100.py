"""Compile the main jobs and the training steps for an H100, and print what XLA plans.

    python -m benchmarks.h100 [plans] [steps]

It needs Python 3.12 and ``jax[cuda13]==0.11.2``, but no GPU. It runs nothing, so it says nothing
about speed or rounding.
"""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jaxtyping import PyTree

from benchmarks import hlo, plain
from benchmarks.harness import table
from benchmarks.jobs import JOBS, Case
from benchmarks.losses import STEPS, WAYS

CASE = Case(4_194_304, 64, 16)
COMPILER = f"Compiled for an H100 by JAX {jax.__version__}, with autotuning off."


def start_without_a_card() -> None:
    """Start JAX on the CPU, with the CUDA plugin registered so that it can compile."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()


def compile_for(
    card: Literal["H100", "T4"], function: Callable[..., PyTree], *args: PyTree
) -> jax.stages.Compiled:
    """Compile ``function`` for the shapes and types of ``args``. Autotuning needs a card."""
    chip = Path(__file__).with_name("h100.txtpb").read_text()
    if card == "T4":  # its compute capability and its shared memory
        chip = re.sub("232448|233472", "65536", chip.replace("major: 9", "major: 7 minor: 5"))
    topology = topologies.get_topology_desc(card, "cuda", target_config=chip, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    device = jax.sharding.AbstractDevice(f"NVIDIA {card}", None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        lowered = jax.jit(function).lower(*shapes)
    return lowered.compile(compiler_options={"xla_gpu_autotune_level": 0})


def plan(name: str) -> list[str]:
    """One job's line of the table."""
    job = JOBS[name]
    parameters = jax.tree.map(jnp.float32, plain.parameters(CASE.d, CASE.k))
    compiled = compile_for(
        "H100",
        lambda model, X, y: job.run(model, X, y, CASE.k),
        jax.eval_shape(job.model, parameters),
        jax.ShapeDtypeStruct((CASE.n, CASE.d), jnp.float32),
        jax.ShapeDtypeStruct((CASE.n,), jnp.int32),
    )
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    lengths = set(map(int, hlo.TRIP_COUNT.findall(compiled.as_text())))
    loops = ", ".join(map(str, sorted(lengths))) or "none"
    return [name.replace("_", " "), f"{temporaries / 1e9:.2f}", loops]


def plans() -> str:
    """The main jobs' memory and loops."""
    lines = table(["job", "temporaries, GB", "loop lengths"], map(plan, JOBS))
    return f"{COMPILER} Rows: {CASE}, float32.\n\n{lines}"


def launches(name: str) -> list[str]:
    """One training step's line of the table."""
    step, task = STEPS[name], STEPS[name].task()
    counts = [hlo.launches(compile_for("H100", step.function(way), task).as_text()) for way in WAYS]
    kernels = (
        f"{c.kernels} + {c.looped_kernels:,} in loops" if c.looped_kernels else str(c.kernels)
        for c in counts
    )
    return [name, *(str(c.branches) for c in counts), *kernels]


def steps() -> str:
    """The training steps' branches and kernels."""
    ways = "by hand", "default", "`refine=False`"
    header = ["step", *(f"{what}, {way}" for what in ("branches", "kernels") for way in ways)]
    return (
        f"{COMPILER} Branches are the outermost branches and loops on a value. Kernels are the "
        "fusions, custom calls and copies outside them, so a step with a branch launches more than "
        "it shows, and a library call that launches several counts as one.\n\n"
        + table(header, map(launches, STEPS))
    )


def main() -> None:
    sections = {"plans": plans, "steps": steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(sections)}")
    start_without_a_card()
    for name in arguments.sections or sections:
        print(f"\n## {name}\n\n{sections[name]()}", flush=True)


if __name__ == "__main__":
    main()
