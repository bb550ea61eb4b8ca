"""Score each row on the features that it has."""

from mvjax._src.ops.marginals import reference, xla
from mvjax._src.ops.marginals.reference import Marginals
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Marginals", "marginals"]

marginals = Pass("marginals", reference.run, xla.run)
