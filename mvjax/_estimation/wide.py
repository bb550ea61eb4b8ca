"""Fewer rows than features: the rows themselves stand in for their d × d scatter."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mvjax._core import checks, options, status
from mvjax._core.compiled import compiled
from mvjax._core.dtypes import working_dtype
from mvjax._core.records import Struct
from mvjax._core.status import Status
from mvjax._estimation.factoring import Factored, varying_columns
from mvjax._estimation.layout import Layout
from mvjax._estimation.regularisation import Blend
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import matmul, safe_sqrt
from mvjax._linalg.low_rank import LowRank
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, summarise, totals_of


class WideScatter(Struct):
    """Class k's scatter is Σ uuᵀ over its rows u of ``centred``, plus diag(extra[k]).

    Attributes:
        moments: The diagonal moments of the classes.
        centred: Each row less its class's mean, times the square root of its weight.
    """

    moments: Moments
    centred: Float[Array, "n d"]
    labels: Int[Array, " n"]
    extra: Float[Array, "#k d"] | None = None


def is_wide(rows: Batch | HostBatch) -> bool:
    """Whether a low-rank form costs less than a full one, or is the only one that fits.

    Soft labels have none: each row would enter it once for every class.
    """
    if rows.is_soft:
        return False
    n, d = rows.X.shape
    return (2 * n <= d and d >= 64) or (n < d and d * d > options.current().max_entries)


@compiled("n_classes", "pooled")
def wide_scatter(rows: Batch, n_classes: int, pooled: bool) -> WideScatter:
    """The class scatters of ``rows``, or their sum if ``pooled``."""
    n, dtype = len(rows.X), working_dtype(rows.X)
    shape = (1 if pooled else n_classes, n, n)
    checks.size_limit("The rows' Gram matrices", shape, dtype, "Use fewer rows")
    moments = summarise(rows, n_classes, diagonal=True, pooled=pooled)
    labels, mean = rows.label_indices(n_classes), totals_of(moments).mean
    centred = (
        rows.zero_unweighted_extremes().X.astype(dtype) - mean.value[labels] - mean.error[labels]
    )
    if rows.weights is not None:
        centred *= safe_sqrt(rows.weights.astype(dtype))[:, None]
    return WideScatter(moments=moments, centred=centred, labels=labels)


def factor_wide(wide: WideScatter, blend: Blend, layout: Layout) -> Factored:
    """The blend's covariances, as diagonal plus low rank. What it adds must make them definite."""
    shares = jnp.broadcast_to(blend.pooled[:, None], (len(blend.pooled), len(wide.labels)))
    if blend.own is not None:
        members = jax.nn.one_hot(wide.labels, len(blend.own), dtype=shares.dtype, axis=0)
        shares += blend.own[:, None] * members
    floors = blend.added if wide.extra is None else blend.variances(wide.extra)
    count = max(len(shares), len(floors))
    shares, floors = (jnp.broadcast_to(a, (count, a.shape[1])) for a in (shares, floors))

    variances = lax.stop_gradient(floors + matmul(shares, jnp.square(wide.centred)))
    varies, fault = varying_columns(variances, layout)
    padded = floors > rank.rounding_noise(*layout.class_columns(variances), passes=2)
    structure = LowRank.factor(wide.centred, safe_sqrt(shares), floors, varies[None] & padded)
    singular = (varies[None] & ~padded).any(1) | ~jnp.isfinite(structure.log_det)
    if count > 1:
        unpadded = status.flag(singular, Status.SINGULAR_CLASS, label=status.first_index(singular))
    else:
        unpadded = status.flag(
            singular, Status.ZERO_VARIANCE if len(layout.means) > 1 else Status.SINGULAR
        )
    return Factored(structure, None, status.first(fault, unpadded), jnp.array(False))
