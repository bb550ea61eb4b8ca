"""The moments of each class, on a CPU's vector units. The kernel needs no centres to start from."""

from mvjax._src.core import checks
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.linalg.arithmetic import Compensated
from mvjax._src.native import calls
from mvjax._src.ops.class_moments.reference import ClassMoments, MomentsOf
from mvjax._src.ops.runtime import cpu_kernels
from mvjax._src.ops.runtime.batch import Batch

_MOST_SOFT_POOLED = 8


def run(wanted: MomentsOf, batch: Batch, config: str) -> ClassMoments:
    """One pass over ``batch``."""
    if batch.labels is not None and batch.is_soft:
        checks.memberships(batch.labels, wanted.n_classes)
    count, weight, mean, error, scatter = calls.class_moments(
        config,
        *batch,
        k=wanted.n_classes,
        dtype=working_dtype(batch.X, batch.targets),
        diagonal=wanted.diagonal,
        pooled=wanted.pooled,
    )
    return ClassMoments(count, weight, Compensated(mean, error), scatter)


def supports(wanted: MomentsOf, batch: Batch) -> bool:
    """Whether the kernel serves these moments and rows."""
    if wanted.n_targets or (batch.is_soft and not serves_soft_labels(wanted)):
        return False
    return all(cpu_kernels.can_read(a) for a in (batch.X, batch.targets) if a is not None)


def serves_soft_labels(wanted: MomentsOf) -> bool:
    """Whether the kernel is the faster for them. It takes a product a class even if they pool."""
    return wanted.diagonal or not wanted.pooled or wanted.n_classes <= _MOST_SOFT_POOLED


SOFT_LIMIT = f"at most {_MOST_SOFT_POOLED} classes if soft labels are pooled"
KERNEL = cpu_kernels.cpu_kernel(run, supports, f"few targets, and {SOFT_LIMIT}")
