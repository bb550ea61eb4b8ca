"""Score rows by their distances to class means, each in its class's own metric."""

from mvjax._src.ops.distances import cpu, hopper, reference, xla
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.runtime.split import split_kernel

__all__ = ["Classes", "distances"]

distances = Pass(
    "distances",
    reference.run,
    xla.run,
    kernels=(cpu.KERNEL, hopper.KERNEL, split_kernel(xla.run)),
    linearise=xla.linearise,
)
