"""Weighted sums and products of rows by class: the pass behind every normal model's fit."""

from mvjax._src.ops.class_sums import hopper, reference, xla
from mvjax._src.ops.class_sums.reference import (
    Preconditioner,
    Sums,
    SumsAbout,
    squares_in,
    targets_kept_apart,
)
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Preconditioner", "Sums", "SumsAbout", "class_sums", "squares_in", "targets_kept_apart"]

class_sums = Pass("class_sums", reference.run, xla.run, kernels=(hopper.KERNEL,), sums=True)
