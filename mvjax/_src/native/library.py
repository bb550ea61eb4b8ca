"""Finding the builds of the kernels that this machine can run, and registering them with XLA."""

import ctypes
import functools
import importlib.util

import jax

_VECTOR_BITS = {"avx512": 512, "avx2": 256, "portable": 128}


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The builds that this processor can run, the fastest first; none if no compiler made them."""
    built = [name for name in _VECTOR_BITS if _path(name)]
    widest = load("portable").widest_vectors() if built else 0
    return tuple(name for name in built if _VECTOR_BITS[name] <= widest)


@functools.cache
def load(instruction_set: str) -> ctypes.CDLL:
    """The build for one of :func:`instruction_sets`."""
    return ctypes.CDLL(_path(instruction_set))


@functools.cache
def ffi_target(kernel: str, instruction_set: str) -> str:
    """The name by which XLA calls this build of a kernel."""
    name = f"mvjax_{kernel}_{instruction_set}"
    handler = jax.ffi.pycapsule(getattr(load(instruction_set), kernel))
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return name


def _path(instruction_set: str) -> str | None:
    spec = importlib.util.find_spec(f"_mvjax_{instruction_set}")
    return spec.origin if spec else None
