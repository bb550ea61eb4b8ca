"""Compile the main jobs for an H100, on a machine that has no GPU, and print what XLA plans.

    python -m benchmarks.h100 [--publish]

It needs Python 3.12 and ``jax[cuda13]==0.11.2``. It runs nothing, so it says nothing about speed
or rounding. ``--publish`` rewrites the table of docs/gpu.md.
"""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jaxtyping import PyTree

from benchmarks import plain
from benchmarks.harness import publish, table
from benchmarks.jobs import JOBS, Case

CASE = Case(4_194_304, 64, 16)


def compile_for_h100(function: Callable[..., PyTree], *args: PyTree) -> jax.stages.Compiled:
    """Compile ``function`` for the shapes and types of ``args``. Autotuning needs a card."""
    chip = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=chip, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(function).lower(*shapes).compile(compiler_options={"xla_gpu_autotune_level": 0})


def plan(name: str) -> list[str]:
    """One job's line of the table."""
    job = JOBS[name]
    parameters = jax.tree.map(jnp.float32, plain.parameters(CASE.d, CASE.k))
    compiled = compile_for_h100(
        lambda model, X, y: job.run(model, X, y, CASE.k),
        jax.eval_shape(job.model, parameters),
        jax.ShapeDtypeStruct((CASE.n, CASE.d), jnp.float32),
        jax.ShapeDtypeStruct((CASE.n,), jnp.int32),
    )
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    steps = set(map(int, re.findall(r'"known_trip_count":\{"n":"(\d+)"', compiled.as_text())))
    loops = ", ".join(map(str, sorted(steps))) or "none"
    return [name.replace("_", " "), f"{temporaries / 1e9:.2f}", loops]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # registers the CUDA plugin
    text = (
        f"Compiled for an H100 by JAX {jax.__version__}, with autotuning off. "
        f"Rows: {CASE}, float32.\n\n"
        + table(["job", "temporaries, GB", "loop lengths"], map(plan, JOBS))
    )
    print(text)
    if arguments.publish:
        publish("gpu.md", "plans", text)


if __name__ == "__main__":
    main()
