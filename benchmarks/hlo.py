"""Compiling for a GPU that is not there, and counting in the program's text what it asks of one."""

import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import jax
from jax.experimental import topologies
from jaxtyping import PyTree

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_CALLEE = re.compile(r"\b(?:body|to_apply|calls)=%([\w.-]+)")
_FALSE_ARM = re.compile(r"(?:branch_computations=\{|false_computation=)%([\w.-]+)")
_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_KERNELS = "fusion", "custom-call", "copy", "copy-start", "sort"
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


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


class Kernel(NamedTuple):
    """A launch: what it calls, the bytes of its results, and how many times it runs."""

    name: str
    written: int
    times: int


def usual_kernels(text: str) -> list[Kernel]:
    """The kernels that run if every branch is false, and every loop on a value takes one step."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def of_computation(name: str, times: int) -> Iterator[Kernel]:
        for shapes, operation, rest in _INSTRUCTION.findall(bodies[name]):
            if operation in _KERNELS:
                called = re.findall(r'(?:calls=%|custom_call_target=")([\w.-]+)', rest)
                yield Kernel("".join(called) or operation, _bytes(shapes), times)
            elif operation == "conditional":
                yield from of_computation(_FALSE_ARM.findall(rest)[0], times)
            elif operation in ("call", "async-start", "while"):
                steps = math.prod(map(int, _TRIP_COUNT.findall(rest)))
                yield from of_computation(_CALLEE.findall(rest)[0], times * steps)

    (entry,) = (name for is_entry, name, _ in computations if is_entry)
    return list(of_computation(entry, 1))


def products(text: str) -> set[str]:
    """The shapes of the products in every branch, each of which a card autotunes."""
    shape_of = dict(re.findall(r"%(\S+) = (\S+)", text))
    return {
        " ".join(
            [shapes, *(shape_of.get(name, "") for name in re.findall(r"%([\w.-]+)", rest)[:2])]
        )
        for shapes, operation, rest in _INSTRUCTION.findall(text)
        if operation == "dot" or re.search(r'custom_call_target="[^"]*(gemm|matmul)', rest)
    }


def _bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes)))
        for bits, sizes in _SHAPE.findall(shapes)
    )
