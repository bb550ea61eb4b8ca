"""Score rows by their distances to class means, each in its class's own metric."""

from mvjax._passes.dispatch import Pass
from mvjax._passes.distances import native, xla
from mvjax._passes.distances.definition import Classes, reference
from mvjax._passes.mosaic import scoring
from mvjax._passes.split import split_form

__all__ = ["Classes", "distances"]

distances = Pass(
    "distances",
    reference,
    xla.run,
    kernels=(native.KERNEL, scoring.DISTANCES, split_form(xla.run)),
    linearise=xla.linearise,
)
