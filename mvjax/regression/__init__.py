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
