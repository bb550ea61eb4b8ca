"""Multiply centred rows by a matrix: projections, predictions and linear scores."""

from mvjax._passes.affine import native
from mvjax._passes.affine.definition import Affine, reference
from mvjax._passes.affine.xla import map_block
from mvjax._passes.affine.xla import run as run_xla
from mvjax._passes.dispatch import Pass
from mvjax._passes.mosaic import scoring

__all__ = ["Affine", "affine", "map_block"]

affine = Pass("affine", reference, run_xla, kernels=(native.KERNEL, scoring.AFFINE))
