"""Gaussian classifiers, from one full covariance a class down to the nearest mean.

>>> model = mv.discriminant.fit(X, y, 3, kind="linear")
>>> mv.discriminant.predict(model, X[::50]).tolist()
[0, 1, 2]
"""

from mvjax._src.models.discriminant.component import component
from mvjax._src.models.discriminant.explanations import contributions, evidence
from mvjax._src.models.discriminant.fitting import fit, from_moments, from_parameters, n_parameters
from mvjax._src.models.discriminant.folds import CrossValidation, cross_validate
from mvjax._src.models.discriminant.kinds import KINDS
from mvjax._src.models.discriminant.leave_one_out import leave_one_out
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.discriminant.scores import (
    Coefficients,
    coefficients,
    log_joint,
    mahalanobis_sq,
    nearest,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
    top_k,
)

__all__ = [
    "KINDS",
    "Coefficients",
    "CrossValidation",
    "Discriminant",
    "coefficients",
    "component",
    "contributions",
    "cross_validate",
    "evidence",
    "fit",
    "from_moments",
    "from_parameters",
    "leave_one_out",
    "log_joint",
    "mahalanobis_sq",
    "n_parameters",
    "nearest",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "scores",
    "top_k",
]
