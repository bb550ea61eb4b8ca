"""Counting, in the text of a compiled program, what it asks of a GPU and of its host."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_CALLEE = re.compile(r"\b(?:body|to_apply|calls)=%([\w.-]+)")
_FALSE_ARM = re.compile(r"(?:branch_computations=\{|false_computation=)%([\w.-]+)")
_SHAPE = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_KERNELS = "fusion", "custom-call", "copy", "copy-start", "sort"
TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Launches(NamedTuple):
    """What a program asks of the host, outside its branches and loops on a value.

    Attributes:
        branches: The outermost branches and loops on a value. The host waits at each.
        kernels: The fusions, custom calls and copies that are in no loop.
        looped_kernels: Those in loops of a known length, counted once for each step.
    """

    branches: int = 0
    kernels: int = 0
    looped_kernels: int = 0


def launches(text: str) -> Launches:
    """Count them in the result of ``Compiled.as_text()``."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def of_instruction(_: str, operation: str, rest: str) -> Launches:
        if operation in _KERNELS:
            return Launches(kernels=1)
        if operation in ("call", "async-start"):
            return of_computation(_CALLEE.findall(rest)[0])
        if operation == "while" and (known := TRIP_COUNT.search(rest)):
            body = of_computation(_CALLEE.findall(rest)[0])
            return Launches(body.branches, 0, int(known[1]) * (body.kernels + body.looped_kernels))
        return Launches(branches=int(operation in ("while", "conditional")))

    def of_computation(name: str) -> Launches:
        counts = [of_instruction(*found) for found in _INSTRUCTION.findall(bodies[name])]
        return Launches(*map(sum, zip(*counts, strict=True)))

    (entry,) = (name for is_entry, name, _ in computations if is_entry)
    return of_computation(entry)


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
                steps = math.prod(map(int, TRIP_COUNT.findall(rest)))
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
