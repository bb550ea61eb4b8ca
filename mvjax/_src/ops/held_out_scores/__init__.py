"""Sum how well candidate classifiers predict labelled rows, for cross-validation."""

from mvjax._src.ops.held_out_scores import reference, xla
from mvjax._src.ops.held_out_scores.reference import CandidatesOnAxes, HeldOutScores, tally
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["CandidatesOnAxes", "HeldOutScores", "held_out_scores", "tally"]

held_out_scores = Pass("held_out_scores", reference.run, xla.run, sums=True)
