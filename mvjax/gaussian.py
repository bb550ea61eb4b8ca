"""The multivariate normal distribution.

>>> g = mv.gaussian.fit(X)
>>> mv.gaussian.logpdf(g, X).shape
(150,)
"""

from mvjax._src.models.gaussian.contributions import contributions
from mvjax._src.models.gaussian.derived import condition, marginal, project
from mvjax._src.models.gaussian.divergences import frechet, kl
from mvjax._src.models.gaussian.draws import ellipse, sample
from mvjax._src.models.gaussian.factors import from_cholesky, from_precision
from mvjax._src.models.gaussian.fitting import fit, from_covariance, from_moments
from mvjax._src.models.gaussian.record import Gaussian
from mvjax._src.models.gaussian.scores import (
    logpdf,
    mahalanobis_sq,
    tail_probability,
    whiten,
)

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
