"""The moments of many groups at once, by one product for each tile of a group's rows.

Rows of different groups never meet in a product, not even times zero, so NaN stays in its own.
"""

from mvjax._src.ops.class_moments import cpu
from mvjax._src.ops.group_moments import reference, xla
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["group_moments"]

group_moments = Pass("group_moments", reference.run, xla.run, kernels=(cpu.KERNEL,))
