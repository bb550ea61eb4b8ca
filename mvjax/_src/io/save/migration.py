"""Low-rank covariances of older formats.

Format 2's are factored again in a basis, and those of formats 2 to 4 lose their training rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mvjax._src.core import faults, options
from mvjax._src.core.records import Record, Struct
from mvjax._src.core.status import Fault
from mvjax._src.linalg import low_rank
from mvjax._src.linalg.structures import Covariances
from mvjax._src.solvers import wide


class LowRankOfFormat2(Struct):
    """Σ = diag(floors) + FᵀF, with F the rows times their scales. The other fields follow."""

    rows: Float[Array, "r d"]
    row_scales: Float[Array, "#k r"]
    floors: Float[Array, "#k d"]
    scales: Float[Array, "#k d"]
    inner: Float[Array, "#k r r"]
    diagonals: Float[Array, "#k d"]
    log_dets: Float[Array, "#k"]


# Any: a file may hold anything.
def migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a normal or a classifier, or of a stack of them, as this release holds them."""
    old, given = fields["structure"], fields["fault"]
    means = fields["means"] if "means" in fields else fields["mean"][..., None, :]
    factor = functools.partial(_factor, in_proportion=_are_in_proportion(old))
    for _ in old.rows.shape[:-2]:
        factor = jax.vmap(factor)  # type: ignore[assignment]
    with options.options(refine=True):
        structure, fault = factor(old, means, given.astype(np.int32))
    return fields | {
        "structure": structure,
        "fault": jnp.where(given[..., :1] == 0, fault.astype(given.dtype), given),
    }


def without_rows(model: object) -> object:
    """A record or a wrapper, with any low-rank covariances as they would now be saved."""
    if isinstance(model, Record):
        return low_rank.without_rows(model)
    if "model_" in (state := vars(model)):
        state["model_"] = low_rank.without_rows(state["model_"])
    return model


def _are_in_proportion(old: LowRankOfFormat2) -> bool:
    """Whether the classes' floors differ by a factor alone, and so can share a basis."""
    scales = np.asarray(old.scales, float)
    shapes = scales / np.maximum(scales.max(-1, keepdims=True), np.finfo(float).tiny)
    tolerance = 8 * float(jnp.finfo(old.scales.dtype).eps)
    return np.allclose(shapes, shapes[..., :1, :], rtol=tolerance, atol=0)


def _factor(
    old: LowRankOfFormat2, means: Array, fault: Fault, in_proportion: bool
) -> tuple[Covariances, Fault]:
    scales = old.scales[:1] if in_proportion else old.scales
    levels = (old.floors * jnp.square(scales)).max(1)
    unfactored = wide.in_span(old.rows, jnp.square(old.row_scales), levels, scales, means)
    (structure, fault, *_), _ = wide.whitened(unfactored, fault)
    return structure.replace(log_dets=faults.nan_if_faulty(fault, structure.log_det)), fault
