"""How to tell, from what a function gave, which rows it could not score."""

from collections.abc import Callable
from types import ModuleType

from jaxtyping import PyTree

from mvjax._src.io.host_types import NumpyOrJax

FailureTest = Callable[[ModuleType, PyTree], NumpyOrJax]
"""Given ``numpy`` or ``jax.numpy`` and some results, marks those of rows that were not scored."""


def not_finite(xp: ModuleType, result: PyTree) -> NumpyOrJax:
    """Failed rows of an affine result, in which one bad value reaches every column."""
    return ~xp.isfinite(_first_column(result))


def is_nan(xp: ModuleType, result: PyTree) -> NumpyOrJax:
    """Failed rows of a distance or a log-density, which is infinite off a model's subspace."""
    return xp.isnan(_first_column(result))


def has_no_label(xp: ModuleType, result: PyTree) -> NumpyOrJax:
    """Failed rows of a result that starts with their labels, or with a ranking of those."""
    return _first_column(result) < 0


def _first_column(result: PyTree) -> NumpyOrJax:
    first = result[0] if isinstance(result, tuple) else result
    return first if first.ndim == 1 else first[:, 0]
