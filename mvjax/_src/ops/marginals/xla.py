"""The marginals pass in plain JAX, for every device."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax._src.core import checks
from mvjax._src.core.dtypes import epsilon, promote
from mvjax._src.core.transforms import varying_like, with_tangent_of
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import gram, matmul, safe_divide
from mvjax._src.linalg.cholesky import inverse_cholesky
from mvjax._src.linalg.structures import Covariances, Diagonal, moving_null
from mvjax._src.ops.marginals.reference import Marginals
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import map_blocks
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.gaps import Gaps, visit_by_gap_count
from mvjax._src.ops.runtime.outputs import from_scores, is_decision


def run(marginals: Marginals, X: Array, config: XlaConfig) -> Any:
    """Score ``X`` a block at a time."""
    entries, covariances = marginals.classes.means.size, marginals.classes.covariances
    if isinstance(covariances, Diagonal):
        score = functools.partial(_score_independent, config=config)
        return map_blocks(score, marginals, X, config.block_rows(entries))
    d, dtype = X.shape[1], covariances.log_det.dtype
    checks.size_limit("The whiteners", (len(covariances), d, d), dtype, "Use fewer features")
    eye = jnp.eye(d, dtype=dtype)
    roots = covariances.map_classes(lambda one, _: one.whiten(eye), None, len(covariances))
    is_null, log_variance = jnp.zeros(roots.shape[2], bool), jnp.zeros((), dtype)
    if (null := marginals.null_space) is not None:
        is_density = marginals.normalised and not is_decision(marginals.classes.output)
        null, variances = lax.stop_gradient((null, covariances.variances.max(0)))
        varies = (roots[0] != 0).any(1)
        lent, log_variance = _lend_variance(null, jnp.where(varies, variances, 0), is_density)
        lent = with_tangent_of(lent, _kept_null(lent, covariances.first(), is_density))
        roots, is_null = roots + lent.T[None], (null != 0).any(1)
    return visit_by_gap_count(
        functools.partial(_score_correlated, config=config),
        _Roots(marginals, roots, is_null, log_variance),
        Batch(X),
        config,
        width=entries // len(covariances),
        sums=False,
    )


class _Roots(NamedTuple):
    """Each feature's whitened unit vector, once the null directions are lent a little variance.

    Attributes:
        is_null: Which of the whitened coordinates stand for null directions.
        log_variance: The log of the variance that those were lent.
    """

    marginals: Marginals
    roots: Float[Array, "#k d e"]
    is_null: Bool[Array, " e"]
    log_variance: Float[Array, ""]


def _lend_variance(null: Array, variances: Array, is_density: bool) -> tuple[Array, Array]:
    """Rows that whiten the null directions at a small variance, and the log of that variance.

    Densities are per unit of volume, so for them the rows are orthonormal in the given units.
    """
    variance = jnp.asarray(epsilon(null) ** (2 / 3), null.dtype)  # as much bias as rounding
    varies, used = variances[None] > 0, (null != 0).any(1)
    if not is_density:
        return jnp.where(varies, null, 0) / jnp.sqrt(variance), jnp.log(variance)
    # A column that takes no part has only rounding error there, which its unit could magnify.
    parts = jnp.linalg.norm(null, axis=0) * jnp.sqrt(variances)
    involved = (parts > epsilon(null) ** 0.5 * parts.max())[None]
    size = jnp.square(jnp.where(involved, null, 0)).sum()
    size = jnp.where(size > 0, size, 1)
    balanced = jnp.where(involved, null / jnp.sqrt(size), jnp.where(varies, 0, null))
    order = jnp.argsort(~used, stable=True)
    (rows,) = rank.orthonormalise(balanced[order], used[order], jnp.ones_like(null[:1]))
    rows = jnp.where(involved, rows[jnp.argsort(order)], 0)
    return rows * jnp.sqrt(size / variance), jnp.log(variance / size)


def _kept_null(rows: Array, covariance: Covariances, is_density: bool) -> Array:
    """Null directions as a function of the covariance; for densities, of lengths that stay."""
    moving = moving_null(rows, covariance)
    if not is_density:
        return moving
    change = safe_divide(gram(moving) - gram(rows), jnp.square(rows).sum(1).max())
    return matmul(inverse_cholesky(jnp.eye(len(rows), dtype=rows.dtype) + change), moving)


def _score_independent(marginals: Marginals, x: Array, config: XlaConfig) -> Any:
    classes, x = promote(marginals.classes, x)
    assert isinstance(classes.covariances, Diagonal)
    seen = ~jnp.isnan(x)
    u = jnp.where(seen[:, None], x[:, None] - classes.means[None], 0)
    scores = classes.offsets[None] - jnp.square(u * classes.covariances.scales[None]).sum(2) / 2
    if marginals.normalised:
        scores += matmul(seen.astype(x.dtype), classes.covariances.log_normaliser_by_column().T)
    result = from_scores(scores, classes.output, config)
    ranks = (seen & (classes.covariances.scales[:1] != 0)).sum(1, dtype=jnp.int32)
    return (result, ranks) if marginals.with_ranks else result


def _score_correlated(operands: _Roots, batch: Batch, gaps: Gaps, config: XlaConfig) -> Any:
    """A row's marginal distance is what is left of it, whitened, after the best filling.

    The gaps' whitened unit vectors are made orthonormal in turn, and projected out. Unlike
    inverting a block of the precision, that keeps its digits when two of them are near twins.
    """
    (marginals, roots, is_null, log_variance), x = promote(operands, batch.X)
    classes = marginals.classes

    def project_out(state: tuple[Array, Array], slot: Array) -> tuple[tuple[Array, Array], Array]:
        vector = state[0][slot]
        squared = jnp.square(vector).sum(1)  # zero for an unused slot, or a column that is left out
        unit = vector * lax.rsqrt(jnp.where(squared > 0, squared, 1))[:, None]
        vectors, z = (a - (a * unit[None]).sum(2, keepdims=True) * unit[None] for a in state)
        log_volume = jnp.log(jnp.where(squared > 0, squared / (2 * math.pi), 1))
        return (vectors, z), jnp.stack(
            [log_volume, jnp.where(is_null[None], unit * unit, 0).sum(1)]
        )

    def under(covariance: Covariances, own: tuple[Array, Array]) -> tuple[Array, Array]:
        """The scores of the classes that have this covariance, and the null directions in gaps."""
        means, root = own
        z = matmul(jnp.where(gaps.mask[None], 0, x[None] - means[:, None]), root)
        vectors = jnp.pad(root, ((0, 1), (0, 0)))[gaps.column]
        slots = jnp.arange(len(vectors), dtype=jnp.int32)
        (_, z), terms = lax.scan(
            project_out, varying_like((vectors, z), z + vectors[0][None]), slots
        )
        scores = -jnp.where(is_null[None, None], 0, z * z).sum(2) / 2
        log_det, taken_up = terms.sum(0)
        if marginals.normalised:
            # A null direction that a gap takes up is no part of the density: undo its term.
            log_det += jnp.round(taken_up) * (math.log(2 * math.pi) + log_variance)
            scores += (covariance.log_normaliser - log_det / 2)[None]
        return scores, jnp.round(taken_up).astype(jnp.int32)

    means = classes.means.reshape(len(roots), -1, x.shape[1])
    scores, taken_up = classes.covariances.map_classes(under, (means, roots))
    scores = scores.reshape(len(classes.means), -1).T
    result = from_scores(classes.offsets[None] + scores, classes.output, config)
    if not marginals.with_ranks:
        return result
    # Each gap in a column that varies costs a direction, unless it takes up a null one.
    lost = (gaps.mask & (roots[0] != 0).any(1)[None]).sum(1, dtype=jnp.int32) - taken_up[0]
    return result, classes.covariances.rank[0] - lost
