"""Classical multivariate statistics as pure JAX functions: rows → moments → model → scores."""

import importlib.metadata
from typing import Any

from mvjax import (
    discrete,
    discriminant,
    fisher,
    gaussian,
    impute,
    mixture,
    moments,
    regression,
    shrinkage,
    stream,
)
from mvjax._src.core.options import options
from mvjax._src.core.plans import explain
from mvjax._src.core.status import Status, check
from mvjax._src.io.save import load, save
from mvjax._src.moments.rows import correlation, covariance
from mvjax._src.ops.runtime.per_group import per_group

__all__ = [
    "Status",
    "check",
    "correlation",
    "covariance",
    "discrete",
    "discriminant",
    "explain",
    "fisher",
    "gaussian",
    "impute",
    "load",
    "mixture",
    "moments",
    "options",
    "per_group",
    "regression",
    "save",
    "shrinkage",
    "stream",
]


def __getattr__(name: str) -> Any:
    """Read the version, and import what needs scikit-learn or Matplotlib, only when it is used."""
    if name == "__version__":
        return importlib.metadata.version("mvjax")
    if name not in ("bench", "estimators", "plot"):
        raise AttributeError(f"module 'mvjax' has no attribute {name!r}")
    return importlib.import_module(f"mvjax.{name}")
