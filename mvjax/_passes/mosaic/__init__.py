"""Kernels for Hopper GPUs. Their modules import Pallas, so they are imported only when run."""

import jax

# Pallas Mosaic GPU's interface is unstable, and earlier releases cannot build the kernels.
MIN_JAX = (0, 11, 2)


def runs_on(chip: str) -> bool:
    """Whether this JAX can build the kernels, and the chip of this name has their instructions."""
    hopper = any(name in chip for name in ("H100", "H200", "H800"))
    return hopper and jax.__version_info__ >= MIN_JAX
