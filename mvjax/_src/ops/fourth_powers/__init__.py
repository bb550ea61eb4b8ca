"""Sum the fourth powers of rows' distances to their class means, for Ledoit and Wolf's formula."""

from mvjax._src.ops.fourth_powers import reference, xla
from mvjax._src.ops.fourth_powers.reference import ScaledMeans
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["ScaledMeans", "fourth_powers"]

fourth_powers = Pass("fourth_powers", reference.run, xla.run, sums=True)
