"""The multivariate normal distribution.

>>> g = mv.gaussian.fit(X)
>>> mv.gaussian.logpdf(g, X).shape
(150,)
"""

from mvjax.gaussian._contributions import contributions
from mvjax.gaussian._derived import condition, marginal, project
from mvjax.gaussian._distances import frechet, kl
from mvjax.gaussian._factors import from_cholesky, from_precision
from mvjax.gaussian._model import fit, from_covariance, from_moments
from mvjax.gaussian._record import Gaussian
from mvjax.gaussian._scores import ellipse, logpdf, mahalanobis_sq, sample, tail_probability, whiten

__all__ = [
    "Gaussian",
    "condition",
    "contributions",
    "ellipse",
    "fit",
    "frechet",
    "from_cholesky",
    "from_covariance",
    "from_moments",
    "from_precision",
    "kl",
    "logpdf",
    "mahalanobis_sq",
    "marginal",
    "project",
    "sample",
    "tail_probability",
    "whiten",
]
