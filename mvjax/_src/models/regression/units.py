"""Targets so small that their squares underflow are fitted in units of their own size."""

import jax
import numpy as np

from mvjax._src.core.dtypes import working_dtype
from mvjax._src.io.staging import HostBatch
from mvjax._src.ops.runtime.batch import Batch


def target_scales(rows: Batch | HostBatch) -> np.ndarray:
    """For each target, a power of two near its size if that is tiny, and otherwise 1."""
    targets, weights = jax.device_get((rows.targets, rows.weights))
    dtype = working_dtype(rows.X, rows.targets)
    counted = targets if weights is None or np.all(weights) else targets[weights != 0]
    sizes = np.maximum(
        counted.max(0, initial=0).astype(dtype), -counted.min(0, initial=0).astype(dtype)
    )
    is_tiny = (sizes >= np.finfo(dtype).tiny) & (sizes < np.finfo(dtype).tiny ** 0.25)
    return np.ldexp(dtype.type(1), np.where(is_tiny, np.frexp(sizes)[1], 0))
