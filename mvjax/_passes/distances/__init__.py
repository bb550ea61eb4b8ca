"""Score rows by their distances to class means, each in its class's own metric."""

from mvjax._passes.dispatch import Pass
from mvjax._passes.distances import hopper, xla
from mvjax._passes.distances.definition import Classes, reference

__all__ = ["Classes", "distances"]

distances = Pass("distances", reference, xla.run, kernels=(hopper.KERNEL,))
