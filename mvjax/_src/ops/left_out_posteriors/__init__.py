"""Score each row under the model of all the others, by a rank-one update of one fit."""

from mvjax._src.ops.left_out_posteriors import reference, xla
from mvjax._src.ops.left_out_posteriors.reference import FittedClasses
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["FittedClasses", "left_out_posteriors"]

left_out_posteriors = Pass("left_out_posteriors", reference.run, xla.run)
