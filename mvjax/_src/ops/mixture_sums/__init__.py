"""One step of EM in one visit: score a block, and sum it by its posteriors."""

from mvjax._src.ops.mixture_sums import cpu, reference, xla
from mvjax._src.ops.mixture_sums.reference import Components, MixtureSums
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Components", "MixtureSums", "mixture_sums"]

mixture_sums = Pass("mixture_sums", reference.run, xla.run, kernels=(cpu.KERNEL,), sums=True)
