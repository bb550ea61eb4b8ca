"""Mixtures of normals, fitted by EM.

>>> model = mv.mixture.fit(jax.random.key(0), X, 3)
>>> mv.mixture.predict_proba(model, X).shape
(150, 3)
"""

from mvjax.mixture._em import fit, step
from mvjax.mixture._model import Mixture, from_parameters
from mvjax.mixture._scores import (
    aic,
    bic,
    logpdf,
    predict,
    predict_log_proba,
    predict_proba,
    sample,
)
from mvjax.mixture._start import init

__all__ = [
    "Mixture",
    "aic",
    "bic",
    "fit",
    "from_parameters",
    "init",
    "logpdf",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "sample",
    "step",
]

# isort: split
# For the rest of mvjax, and not for users.
from mvjax.mixture._em import Job as Job
from mvjax.mixture._em import Run as Run
from mvjax.mixture._em import likeliest_run as likeliest_run
from mvjax.mixture._model import count_parameters as count_parameters
from mvjax.mixture._model import of_moments as of_moments
