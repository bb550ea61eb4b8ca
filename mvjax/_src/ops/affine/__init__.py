"""Multiply centred rows by a matrix: projections, predictions and linear scores."""

from mvjax._src.ops.affine import cpu, hopper, reference, xla
from mvjax._src.ops.affine.reference import Affine
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Affine", "affine"]

affine = Pass("affine", reference.run, xla.run, kernels=(cpu.KERNEL, hopper.KERNEL))
