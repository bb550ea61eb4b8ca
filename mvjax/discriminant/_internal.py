"""What the rest of mvjax takes from this package, beyond its public names."""

from mvjax._estimation.targets import Target
from mvjax._estimation.wide import WideScatter, full_moments, wide_scatter
from mvjax.discriminant._centroids import shrunken_centroids
from mvjax.discriminant._host_fit import fit_on_host
from mvjax.discriminant._kinds import Kind, form_of, task_of
from mvjax.discriminant._model import check_classes, of_estimate
from mvjax.discriminant._scores import centred_plane, centred_scores, joint_densities

__all__ = [
    "Kind",
    "Target",
    "WideScatter",
    "centred_plane",
    "centred_scores",
    "check_classes",
    "fit_on_host",
    "form_of",
    "full_moments",
    "joint_densities",
    "of_estimate",
    "shrunken_centroids",
    "task_of",
    "wide_scatter",
]
