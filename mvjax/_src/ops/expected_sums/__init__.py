"""Sum rows with gaps as a normal expects them to be: the E-step of imputation."""

from mvjax._src.ops.expected_sums import reference, xla
from mvjax._src.ops.expected_sums.reference import ExpectedSums
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["ExpectedSums", "expected_sums"]

expected_sums = Pass("expected_sums", reference.run, xla.run, sums=True)
