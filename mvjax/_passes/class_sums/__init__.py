"""Weighted sums and products of rows by class: the pass behind every normal model's fit."""

from mvjax._passes.class_sums import xla
from mvjax._passes.class_sums.definition import (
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
from mvjax._passes.dispatch import Pass
from mvjax._passes.mosaic import fitting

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

class_sums = Pass("class_sums", reference, xla.run, kernels=(fitting.KERNEL,), sums=True)
