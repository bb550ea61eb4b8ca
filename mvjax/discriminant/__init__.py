"""Gaussian classifiers, from one full covariance a class down to the nearest mean.

>>> model = mv.discriminant.fit(X, y, 3, kind="linear")
>>> mv.discriminant.predict(model, X[::50]).tolist()
[0, 1, 2]
"""

from mvjax.discriminant._component import component
from mvjax.discriminant._folds import CrossValidation, cross_validate
from mvjax.discriminant._kinds import KINDS
from mvjax.discriminant._leave_one_out import leave_one_out
from mvjax.discriminant._model import (
    fit,
    from_moments,
    from_parameters,
    n_parameters,
)
from mvjax.discriminant._record import Discriminant
from mvjax.discriminant._scores import (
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
    "cross_validate",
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

# isort: split
# For the rest of mvjax, and not for users.
from mvjax._estimation.targets import Target as Target
from mvjax.discriminant._centroids import shrunken_centroids as shrunken_centroids
from mvjax.discriminant._host_fit import fit_on_host as fit_on_host
from mvjax.discriminant._kinds import Kind as Kind
from mvjax.discriminant._kinds import form_of as form_of
from mvjax.discriminant._kinds import task_of as task_of
from mvjax.discriminant._model import check_classes as check_classes
from mvjax.discriminant._model import of_estimate as of_estimate
from mvjax.discriminant._scores import centred_plane as centred_plane
from mvjax.discriminant._scores import centred_scores as centred_scores
from mvjax.discriminant._scores import joint_densities as joint_densities
