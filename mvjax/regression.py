"""Least squares and ridge regression, with their inference.

>>> model = mv.regression.fit(X[:, :3], X[:, 3])
>>> mv.regression.predict(model, X[:, :3]).shape
(150,)
"""

from mvjax._src.models.regression.errors import mean_squared_error
from mvjax._src.models.regression.features import basis_features, polynomial_features
from mvjax._src.models.regression.fitting import fit, from_moments, joint_moments
from mvjax._src.models.regression.inference import Interval, Summary, interval, leverage, summary
from mvjax._src.models.regression.model import Regression, predict
from mvjax._src.models.regression.path import RidgePath, ridge_path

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
