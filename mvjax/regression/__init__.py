"""Least squares and ridge regression, with their inference.

>>> model = mv.regression.fit(X[:, :3], X[:, 3])
>>> mv.regression.predict(model, X[:, :3]).shape
(150,)
"""

from mvjax.regression._errors import mean_squared_error
from mvjax.regression._features import basis_features, polynomial_features
from mvjax.regression._fit import fit, from_moments, joint_moments
from mvjax.regression._inference import Interval, Summary, interval, leverage, summary
from mvjax.regression._model import Regression, predict
from mvjax.regression._path import RidgePath, ridge_path

__all__ = [
    "Interval",
    "Regression",
    "RidgePath",
    "Summary",
    "basis_features",
    "fit",
    "from_moments",
    "interval",
    "joint_moments",
    "leverage",
    "mean_squared_error",
    "polynomial_features",
    "predict",
    "ridge_path",
    "summary",
]

# isort: split
# For the rest of mvjax, and not for users.
from mvjax.regression._dual import singular_values as singular_values
from mvjax.regression._dual import singular_values_of_moments as singular_values_of_moments
from mvjax.regression._errors import fold_errors as fold_errors
from mvjax.regression._fit import fit_on_host as fit_on_host
from mvjax.regression._fit import solves_dual as solves_dual
from mvjax.regression._inference import Weighting as Weighting
from mvjax.regression._path import path_errors as path_errors
