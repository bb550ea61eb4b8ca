"""Measure how far rows leave the subspace of singular normals, against what rounding explains."""

from mvjax._src.ops.departures import reference, xla
from mvjax._src.ops.departures.reference import Redundancy, Subspace
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Redundancy", "Subspace", "departures"]

departures = Pass("departures", reference.run, xla.run)
