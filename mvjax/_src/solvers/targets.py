"""What covariances are shrunk toward."""

from typing import Literal

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax._src.core import checks, faults
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.linalg.arithmetic import diagonal, from_diagonal, safe_divide
from mvjax._src.linalg.cholesky import is_symmetric

Target = Literal["scaled", "spherical", "diagonal"] | Real[ArrayLike, "d d"]

SPHERICAL: Target = as_jit_argument("spherical")
"""The default target of all but classifiers, in a form that ``jit`` takes."""


def target_matrix(target: Target, like: Float[Array, "*k d"]) -> Float[Array, "d d"] | None:
    """``target``, checked, in the type of ``like``; or None if it is named."""
    if isinstance(target, str):
        checks.choice("A named target", target, ["scaled", "spherical", "diagonal"])
        return None
    d = like.shape[-1]
    if target is None or jnp.shape(target) != (d, d):
        got = None if target is None else f"shape {jnp.shape(target)}"
        raise ValueError(
            f"target must be 'scaled', 'spherical', 'diagonal' or {d} × {d}; got {got}."
        )
    return checks.real("target", target).astype(like.dtype)


def is_diagonal_target(target: Target) -> bool:
    """Whether each covariance is shrunk toward its own diagonal."""
    return isinstance(target, str) and target == "diagonal"


def is_scaled_target(target: Target) -> bool:
    """Whether the target is spherical once the columns have a pooled variance of 1."""
    return isinstance(target, str) and target == "scaled"


def target_variances(
    target: Target, variances: Float[Array, "*k d"], units: Float[Array, " d"] | None = None
) -> Float[Array, "*k #d"]:
    """The diagonal of the target for these ``variances``; one entry, if it is spherical.

    The scaled target is in proportion to ``units``, and columns where those are 0 take no part.
    Without them each covariance is a pool of its own, so that target is its diagonal.
    """
    if (matrix := target_matrix(target, variances)) is not None:
        return jnp.broadcast_to(diagonal(matrix), variances.shape)
    if units is not None:
        shares = safe_divide(1.0, units * (units > 0).sum(dtype=units.dtype))
        return (variances * shares[None]).sum(1, keepdims=True) * units[None]
    if is_diagonal_target(target) or is_scaled_target(target):
        return variances
    return variances.mean(-1, keepdims=True)


def target_for(target: Target, covariance: Float[Array, "*k d d"]) -> Float[Array, "*k d d"]:
    """The matrix that each covariance is shrunk toward."""
    if (matrix := target_matrix(target, covariance)) is not None:
        return jnp.broadcast_to(matrix, covariance.shape)
    variances = diagonal(covariance)
    return from_diagonal(jnp.broadcast_to(target_variances(target, variances), variances.shape))


def target_checks(target: Target, like: Float[Array, "*k d"]) -> Checks:
    """If ``target`` is a matrix, check that it is symmetric and has no negative variance."""
    if (matrix := target_matrix(target, like)) is None:
        return []
    return [
        faults.flag(~is_symmetric(matrix), Status.BAD_COVARIANCE),
        faults.flag_column(diagonal(matrix) < 0, Status.INDEFINITE),
    ]


def shrink_toward(
    target: Target, covariance: Float[Array, "*k d d"], shrinkage: Float[Array, "*k"]
) -> Float[Array, "*k d d"]:
    """(1 − shrinkage)·S + shrinkage·T, with T the target for S."""
    share = shrinkage[..., None, None]
    return (1 - share) * covariance + share * target_for(target, covariance)
