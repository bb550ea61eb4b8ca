"""Sum each column's observed entries, from which imputation starts."""

from mvjax._src.ops.observed_sums import reference, xla
from mvjax._src.ops.observed_sums.reference import ObservedSums
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["ObservedSums", "observed_sums"]

observed_sums = Pass("observed_sums", reference.run, xla.run, sums=True)
