"""Fill each row's gaps with their conditional means under a normal."""

from mvjax._src.ops.fill_gaps import reference, xla
from mvjax._src.ops.fill_gaps.reference import Normal
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Normal", "fill_gaps"]

fill_gaps = Pass("fill_gaps", reference.run, xla.run)
