"""Decide among classes that share a covariance, by one product with their slopes.

Under a shared covariance, the quadratic term of a distance is the same for every class, and so
changes no label or posterior. What is left is linear in the row.
"""

from mvjax._src.ops.linear_decisions import cpu, hopper, reference, xla
from mvjax._src.ops.linear_decisions.reference import LinearClasses
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.runtime.split import split_kernel

__all__ = ["LinearClasses", "linear_decisions"]

linear_decisions = Pass(
    "linear_decisions",
    reference.run,
    xla.run,
    kernels=(cpu.KERNEL, hopper.KERNEL, split_kernel(xla.run)),
    linearise=xla.linearise,
)
