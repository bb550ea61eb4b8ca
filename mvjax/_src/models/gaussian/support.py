"""The subspace on which singular normals have all their mass. A row off it is infinitely far.

Rounding moves rows off that subspace in three ways. A null direction may hide variance up to its
noise. The row is itself rounded. And the direction is tilted a little, which shows in rows that lie
far along the subspace.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core import options
from mvjax._src.core.branching import worst_case
from mvjax._src.core.checks import Policy
from mvjax._src.core.dtypes import epsilon, promote
from mvjax._src.core.records import is_concrete
from mvjax._src.core.transforms import with_tangent_of
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import matmul, safe_sqrt
from mvjax._src.linalg.structures import Covariances, Full
from mvjax._src.ops.departures import Redundancy, Subspace, departures
from mvjax._src.solvers.problem import Estimate

_DEVIATIONS = 8  # of the noise, by which a row on the subspace may stray


class Support(NamedTuple):
    """Normals that leave out the same directions, if any.

    Attributes:
        noise: The variance that rounding may hide in each column.
    """

    means: Float[Array, "k d"]
    structure: Covariances
    null_space: Float[Array, "d d"] | None
    noise: Float[Array, " d"]


def noise_of(found: Estimate) -> Float[Array, " d"]:
    """The noise below which an estimate took a direction for null."""
    (_, centroids, blend, *_), (structure, _, _, products, *_) = found.problem, found.factors
    one_pass = noise_after(1, centroids.means, structure)
    if products is None or products.basis is None or blend.target is not None:
        return one_pass
    # Only redundant columns are sure to have been read again, whether traced or not.
    varying = centroids.columns(structure.variances).varies.sum(dtype=jnp.int32)
    return jnp.where(
        structure.rank[0] < varying, noise_after(2, centroids.means, structure), one_pass
    )


def noise_after(passes: int, means: Float[Array, "*batch k d"], structure: Covariances) -> Array:
    """The most noise that so many passes leave in any class's variance of each column."""
    return rank.rounding_noise(structure.variances.max(-2), jnp.abs(means).max(-2), passes)


def may_be_singular(structure: Covariances, noise: Array | None) -> bool:
    """Whether rows must be checked. Outside ``jit``, models of full rank compile no check."""
    if noise is None:
        return False
    is_full = isinstance(structure, Full)
    kept = structure.ranks if is_full else structure.scales  # type: ignore[attr-defined]
    if not is_concrete(kept):
        return True
    with jax.transfer_guard_device_to_host("allow"):  # an array keeps its copy for the next call
        kept = np.asarray(kept)
    return bool(kept.item(0) < noise.shape[-1] if is_full else not kept.all())


def far_if_off(values: Array, far: float, support: Support, X: Array, missing: Policy) -> Array:
    """Each point's ``values``, or ``far`` if it is off the subspace. A NaN stays as it is."""
    if isinstance(support.structure, Full) and support.null_space is None:
        return values  # a model of format 1 dropped columns, and is of the others alone
    fixed, support, X = lax.stop_gradient((values, support, X))

    def marked() -> Array:
        subspace = _subspace(support, X, has_gaps=missing == "marginalize")
        on = departures.at_points(subspace, X) <= 1
        on = lax.expand_dims(on, range(on.ndim, fixed.ndim))
        return jnp.where(on | jnp.isnan(fixed), fixed, far)

    if not options.current().refine:
        return with_tangent_of(marked(), values)
    is_singular = worst_case(support.structure.rank[0] < X.shape[-1])
    return with_tangent_of(lax.cond(is_singular, marked, lambda: fixed), values)


def broken_constants(support: Support, X: Array) -> Bool[Array, "*n d"]:
    """Where points stray from a constant column by more than rounding."""
    subspace, x = promote(_subspace(lax.stop_gradient(support), X, has_gaps=False), X)
    origin, scales = (jnp.broadcast_to(a, X.shape) for a in (subspace.origin, subspace.scales))
    return jnp.abs(x - origin) * scales > 1


def redundant_columns(support: Support, X: Array) -> Bool[Array, "*n d"]:
    """The columns that the others determine: those along which a step leaves the subspace."""
    redundancy = _subspace(lax.stop_gradient(support), X, has_gaps=False).redundancy
    if redundancy is None:
        return jnp.zeros(X.shape, bool)
    units = safe_sqrt(support.structure.variances.max(0))[None]  # so that no square overflows
    off, along = (jnp.square(a * units).sum(0) for a in (redundancy.null, redundancy.whitener))
    return jnp.broadcast_to(off > redundancy.tilt * along, X.shape)


def _subspace(support: Support, X: Array, has_gaps: bool) -> Subspace:
    means, structure, null_space, noise = support
    # A tight class would take rows of the others for far along the subspace, and excuse too much.
    widest = structure.log_det.argmax() if len(structure) > 1 else 0
    origin, variances = means[widest], structure.variances[widest]
    row_eps = max(epsilon(a) for a in (X, noise) if jnp.issubdtype(a.dtype, jnp.floating))
    storing = jnp.square(row_eps * origin) + row_eps**2 * jnp.abs(variances)
    whitener = structure.whiteners[widest] if isinstance(structure, Full) else None
    kept = structure.scales[0] != 0 if whitener is None else (whitener != 0).any(0)  # type: ignore[attr-defined]
    most = jnp.maximum(_DEVIATIONS**2 * noise + 4 * storing, jnp.finfo(noise.dtype).tiny)
    scales = jnp.where(kept, 0, lax.rsqrt(most))
    subspace = Subspace(origin=origin, scales=scales, has_gaps=has_gaps)
    if whitener is None or null_space is None:
        return subspace

    null = _among_varying(null_space, kept)
    hidden = (jnp.square(null) * (noise + storing)[None]).sum(1, keepdims=True)
    null = jnp.where(hidden > 0, null * lax.rsqrt(hidden), 0)
    n_kept = structure.rank[0].astype(noise.dtype)
    n_null = len(noise) - n_kept
    # The sums tilt the subspace as a whole, and the rounding of the rows tilts each direction.
    base, tilt = _DEVIATIONS**2 + 2 * n_null, 2 + n_null / jnp.maximum(n_kept, 1)
    if has_gaps and len(means) > 1:  # a filling that reaches another class must cost little
        reach = jnp.square(matmul(means - origin[None], whitener.T)).sum(1).max()
        share = jnp.maximum(base / (base + 4 * reach), 1e-4)
        whitener, tilt = whitener * jnp.sqrt(share), tilt / share
    return subspace.replace(
        redundancy=Redundancy(null=null, whitener=whitener, base=base, tilt=tilt)
    )


def _among_varying(null_space: Array, varies: Bool[Array, " d"]) -> Float[Array, "d d"]:
    """The null directions' parts in columns that vary, unless those are only rounding error."""
    in_constants = jnp.square(jnp.where(varies[None], 0, null_space)).sum(1)  # whose unit is 1
    return jnp.where(varies[None] & (in_constants < 0.9)[:, None], null_space, 0)
