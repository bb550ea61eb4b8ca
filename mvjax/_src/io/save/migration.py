"""What the records and wrappers of older formats need, to become those of the present one.

Format 1 holds covariances and whiteners as plain arrays. Format 2's low-rank covariances have no
basis. Formats 2 to 4 hold the training rows of a low-rank fit. Up to format 4, a normal or a
classifier has no ``noise`` or ``is_plain``, moments have no ``_residue``, and the records in a
wrapper have no feature names.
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
from mvjax._src.linalg.structures import Covariances, Full
from mvjax._src.models.discriminant import record as discriminant
from mvjax._src.models.fisher import Fisher
from mvjax._src.models.gaussian import record as gaussian
from mvjax._src.models.gaussian.support import noise_after
from mvjax._src.moments.record import Moments
from mvjax._src.ops.runtime.batch import Batch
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
def record_fields(cls: type[Record], fields: dict[str, Any]) -> dict[str, Any]:
    """The present fields of a record, or of a stack of them, given those of any format."""
    if isinstance(fields.get("structure"), LowRankOfFormat2):
        fields = _with_basis(fields)
    if cls is Fisher and "within_rank" not in fields:  # format 1 zeroed each column that it dropped
        kept = (fields["directions"] != 0).any(-1)
        return fields | {"within_rank": kept.sum(-1, dtype=jnp.int32)}
    if cls is Moments and "_residue" not in fields:
        return fields | {"_residue": jnp.zeros_like(fields["mean"])}
    if cls is gaussian.Gaussian:
        return _of_normal(dict(fields))
    return _of_classifier(dict(fields)) if cls is discriminant.Discriminant else fields


def _of_normal(fields: dict[str, Any]) -> dict[str, Any]:
    mean = fields["mean"]
    if "structure" not in fields:
        pair = fields.pop("covariance"), fields.pop("whitener")
        fields |= gaussian.fields_for(mean, *pair, fields["fault"])
    if "noise" not in fields:
        fields["noise"] = noise_after(1, mean[..., None, :], fields["structure"])
    if "is_plain" not in fields:
        is_full = isinstance(fields["structure"], Full)
        fields["is_plain"] = jnp.full(jnp.shape(mean)[:-1], is_full, jnp.int32)
    return fields


def _of_classifier(fields: dict[str, Any]) -> dict[str, Any]:
    if "structure" not in fields:
        pair = fields.pop("covariances"), fields.pop("whiteners")
        fields |= discriminant.fields_for(fields["kind"], fields["means"], *pair)
    if "noise" not in fields:
        fields["noise"] = noise_after(1, fields["means"], fields["structure"])
    if "is_plain" not in fields:
        is_own = fields["kind"] == "quadratic" and isinstance(fields["structure"], Full)
        fields["is_plain"] = jnp.full(jnp.shape(fields["priors"]), is_own, jnp.int32)
    return fields


def wrapper_state(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """The present attributes of the wrapper of this ``name``, given those of any format."""
    if name in ("GaussianDiscriminant", "GaussianDiscriminantCV"):
        state = {"target": "spherical"} | state  # the only one, before there was a choice
    if (rows := state.pop("_wide_rows_", None)) is not None:
        # Only scikit-learn's "auto" does not pool the classes of a linear model.
        by_class = "solver" in state and isinstance(state["shrinkage"], str)
        pooled = state["model_"].kind == "linear" and not by_class
        with jax.enable_x64(state["_double_"]):
            scatter = wide.wide_scatter(Batch._make(rows), len(state["classes_"]), pooled)
        state["_wide_scatter_"] = scatter.without_rows()
        state.pop("moments_", None)
    return state


def _with_basis(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a normal or a classifier, with format 2's covariances factored in a basis."""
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
