"""Weighted sums and products of rows by class: the pass behind every normal model's fit."""

from mvjax._src.ops.class_sums import hopper, xla
from mvjax._src.ops.class_sums.reference import (
    ClassMoments,
    Frame,
    MomentsOf,
    Sums,
    SumsAbout,
    lean_targets,
    moments_from_sums,
    reference,
    scatter_of_steps,
    squares_in,
)
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = [
    "ClassMoments",
    "Frame",
    "MomentsOf",
    "Sums",
    "SumsAbout",
    "class_sums",
    "lean_targets",
    "moments_from_sums",
    "scatter_of_steps",
    "squares_in",
]

class_sums = Pass("class_sums", reference, xla.run, kernels=(hopper.KERNEL,), sums=True)
