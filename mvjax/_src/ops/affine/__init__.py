"""Multiply centred rows by a matrix: projections, predictions and linear scores."""

from mvjax._src.ops.affine import cpu
from mvjax._src.ops.affine.reference import Affine, reference
from mvjax._src.ops.affine.xla import map_block
from mvjax._src.ops.affine.xla import run as run_xla
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.runtime.hopper import scoring

__all__ = ["Affine", "affine", "map_block"]

affine = Pass("affine", reference, run_xla, kernels=(cpu.KERNEL, scoring.AFFINE))
