"""Mixtures of normals, fitted by EM.

>>> model = mv.mixture.fit(jax.random.key(0), X, 3)
>>> mv.mixture.predict_proba(model, X).shape
(150, 3)
"""

from mvjax._src.models.mixture.em import fit, step
from mvjax._src.models.mixture.model import Mixture, from_parameters
from mvjax._src.models.mixture.scores import (
    aic,
    bic,
    logpdf,
    predict,
    predict_log_proba,
    predict_proba,
    sample,
)
from mvjax._src.models.mixture.start import init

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
