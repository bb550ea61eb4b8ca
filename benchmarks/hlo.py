"""Counting, in the text of a compiled program, what keeps a GPU waiting for its host."""

import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_CALLEE = re.compile(r"\b(?:body|to_apply|calls)=%([\w.-]+)")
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

    def of_instruction(operation: str, rest: str) -> Launches:
        if operation in ("fusion", "custom-call", "copy", "copy-start"):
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
