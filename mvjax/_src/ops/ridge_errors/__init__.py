"""The squared errors of several ridge solutions: on new rows, or leaving out each of their own."""

from mvjax._src.ops.ridge_errors import reference, xla
from mvjax._src.ops.ridge_errors.reference import RidgeFits
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["RidgeFits", "ridge_errors"]

ridge_errors = Pass("ridge_errors", reference.run, xla.run, sums=True)
