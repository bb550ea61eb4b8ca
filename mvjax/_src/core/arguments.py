"""What users pass, in a form that `jit` takes."""

from typing import Any

import jax
import numpy as np

from mvjax._src.core.records import Struct
from mvjax._src.io.arrays import as_numbers

_READY = (Struct, jax.Array)


@jax.tree_util.register_static
class _StaticString(str):
    """A string that passes through ``jit``, so that one argument can be a number or "auto"."""


# Any: it takes whatever a user passes, and returns unchanged what it does not recognise.
def as_jit_argument(value: Any) -> Any:
    """``value`` in a form that ``jit`` takes, with nothing lost on the way."""
    if type(value) is np.ndarray and value.dtype.char in "fd" and value.dtype.isnative:
        return value
    if value is None or isinstance(value, _READY):
        return value
    if isinstance(value, str):
        return _StaticString(value)
    if hasattr(value, "get_params"):
        raise TypeError(
            f"{type(value).__name__} is a wrapper: pass its model_, or use its methods."
        )
    return as_numbers(value)
