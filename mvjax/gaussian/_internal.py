"""What the rest of mvjax takes from this package, beyond its public names."""

from mvjax.gaussian._model import fit_on_host
from mvjax.gaussian._record import with_nan_if_faulty
from mvjax.gaussian._scores import precision, projected_mahalanobis_sq

__all__ = [
    "fit_on_host",
    "precision",
    "projected_mahalanobis_sq",
    "with_nan_if_faulty",
]
