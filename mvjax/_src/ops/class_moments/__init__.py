"""The weight, mean and scatter of each class.

It gives values only, of one device's rows. Derivatives are those of class sums about the means.
"""

from mvjax._src.ops.class_moments import cpu, reference, xla
from mvjax._src.ops.class_moments.reference import (
    ClassMoments,
    MomentsOf,
    moments_from_sums,
    scatter_of_steps,
)
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["ClassMoments", "MomentsOf", "class_moments", "moments_from_sums", "scatter_of_steps"]

class_moments = Pass("class_moments", reference.run, xla.run, kernels=(cpu.KERNEL,))
