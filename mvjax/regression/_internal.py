"""What the rest of mvjax takes from this package, beyond its public names."""

from mvjax.regression._dual import singular_values, singular_values_of_moments
from mvjax.regression._errors import fold_errors
from mvjax.regression._fit import fit_on_host, solves_dual
from mvjax.regression._inference import Weighting
from mvjax.regression._path import path_errors
from mvjax.regression._units import target_units

__all__ = [
    "Weighting",
    "fit_on_host",
    "fold_errors",
    "path_errors",
    "singular_values",
    "singular_values_of_moments",
    "solves_dual",
    "target_units",
]
