"""What the kernels for Hopper GPUs share. A module that imports Pallas is imported only to run."""

import jax

# Pallas Mosaic GPU's interface is unstable, and earlier releases cannot build the kernels.
MIN_JAX = (0, 11, 2)

NEWEST_CHECKED_JAX = (0, 12)
"""The newest series of JAX under which the kernels are known to compile."""


def is_known_to_build() -> bool:
    """Whether this JAX is one of those under which the kernels have been compiled."""
    return jax.__version_info__ >= MIN_JAX and jax.__version_info__[:2] <= NEWEST_CHECKED_JAX


def runs_on(chip: str) -> bool:
    """Whether this JAX can build the kernels, and the chip of this name has their instructions."""
    hopper = any(name in chip for name in ("H100", "H200", "H800"))
    return hopper and jax.__version_info__ >= MIN_JAX
