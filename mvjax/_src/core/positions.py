"""Positions of classes and columns, which may be known now or traced."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from mvjax._src.core import faults
from mvjax._src.core.faults import Check
from mvjax._src.core.records import is_concrete
from mvjax._src.core.status import Status


def check_positions(name: str, positions: ArrayLike, size: int, *, ndim: int) -> None:
    """Refuse all but one integer, or a list of them; and any that is known to be out of range."""
    array = positions if isinstance(positions, Array) else np.asarray(positions)
    valid = array.dtype.kind in "iu" and array.ndim == ndim and array.size > 0
    if valid and is_concrete(array):
        valid = -size <= int(np.asarray(array).min()) and int(np.asarray(array).max()) < size
    if not valid:
        wanted = "a list of positions" if ndim else "one position"
        raise ValueError(f"{name} must be {wanted} among {size}; got {positions}.")


def from_start(positions: ArrayLike, size: int) -> tuple[Array, Check]:
    """``positions``, with negative ones counted from the end; at fault if one is out of range."""
    positions = jnp.asarray(positions).astype(jnp.int32)
    outside = (positions < -size) | (positions >= size)
    return positions % size, faults.flag(outside, Status.BAD_POSITION)
