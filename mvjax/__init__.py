"""Classical multivariate statistics as pure JAX functions: rows → moments → model → scores."""

from mvjax import (
    discrete,
    discriminant,
    fisher,
    gaussian,
    impute,
    moments,
    regression,
    shrinkage,
    stream,
)
from mvjax._options import options
from mvjax._save import load, save
from mvjax._status import Status, check
from mvjax.moments import correlation, covariance

__all__ = [
    "Status",
    "check",
    "correlation",
    "covariance",
    "discrete",
    "discriminant",
    "fisher",
    "gaussian",
    "impute",
    "load",
    "moments",
    "options",
    "regression",
    "save",
    "shrinkage",
    "stream",
]
