"""Rows with missing entries under a normal, at a cost set by each row's own gaps.

With precision P and a row's gaps M, the gaps given the rest have covariance (P_MM)⁻¹ and mean
−(P_MM)⁻¹(Pu)_M, where u is the centred row with zeros in its gaps. So only an |M| × |M| matrix is
factored. Shapes must be static, so rows are sorted by their number of gaps, and each short run of
them takes the smallest power of two of *slots* that holds its worst row.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mvjax import _checks
from mvjax._kernels.blocks import Blocks, blocks, defuse, map_rows, sum_rows
from mvjax._kernels.control import worst_case
from mvjax._kernels.distances import Finish, cast, map_distances, whiten
from mvjax._kernels.groups import outer_sum, rank_in_label
from mvjax._kernels.linalg import diagonal, log_normaliser
from mvjax._kernels.products import divide, matmul, working_dtype

_RUN = Blocks(cpu=512, gpu=16384)


class _Gaps(NamedTuple):
    """The gaps of a run of rows. The row axis is last, so that it fills the vector lanes."""

    mask: Array  # n × d
    slot: Array  # n × d: which slot a gap is in
    column: Array  # slots × n: which column a slot holds, or d if none


def _locate(mask: Bool[Array, "n d"], slots: int) -> _Gaps:
    seen = lax.associative_scan(jnp.add, mask.astype(jnp.int32), axis=1)
    before = seen[None] <= jnp.arange(slots, dtype=jnp.int32)[:, None, None]
    return _Gaps(mask, jnp.maximum(seen - 1, 0), before.sum(2, dtype=jnp.int32))


def _conditional(precision: Array, gaps: _Gaps) -> tuple[Array, Array]:
    """(P_MM)⁻¹ and log|P_MM / 2π| for each row, by sweeping on each slot in turn."""
    slots, used = len(gaps.column), gaps.column < len(precision)
    a = jnp.pad(precision, (0, 1))[gaps.column[:, None], gaps.column[None]]
    a = jnp.where(jnp.eye(slots, dtype=bool)[..., None] & ~used[None], 1, a)

    def sweep(a: Array, j: Array) -> tuple[Array, Array]:
        here = (jnp.arange(slots, dtype=j.dtype) == j)[:, None]
        pivot, line = a[j, j], jnp.where(here, -1, a[j])
        rest = jnp.where(here[:, None] | here[None], 0, a)
        return rest - line[:, None] * (line / pivot[None])[None], pivot

    a, pivots = lax.scan(sweep, a, jnp.arange(slots, dtype=jnp.int32))
    return -a, jnp.where(used, jnp.log(pivots / (2 * jnp.pi)), 0).sum(0)


def _complete(x: Array, mean: Array, precision: Array, covariance: Array, gaps: _Gaps) -> Array:
    """Centred rows, with each gap at its conditional mean."""
    u = jnp.where(gaps.mask, 0, x - mean[None])
    pull = jnp.take_along_axis(matmul(u, precision), gaps.column.T, 1, mode="fill", fill_value=0)
    fill = -(covariance * pull.T[None]).sum(1)
    return jnp.where(gaps.mask, jnp.take_along_axis(fill.T, gaps.slot, 1, mode="clip"), u)


def _by_gap_count(
    visit: Callable[..., Any], function: Callable[..., Any], params: Any, rows: Any, width: int
) -> Any:
    """``visit`` (map or sum) with ``function(params, rows, gaps)``; ``rows[0]`` holds the NaNs."""
    d = rows[0].shape[1]
    sizes = [*(2**p for p in range(1, d.bit_length()) if 2**p < d), d]

    def level(x: Array) -> Array:
        count = jnp.isnan(x).sum(1, dtype=jnp.int32)
        return (count[:, None] > jnp.array(sizes, jnp.int32)[None]).sum(1, dtype=jnp.int32)

    def with_slots(slots: int, params: Any, rows: Any) -> Any:
        def part(params: Any, rows: Any) -> Any:
            return function(params, rows, _locate(jnp.isnan(rows[0]), slots))

        return visit(part, params, rows, blocks(max(slots * d, width)))

    def run(params: Any, rows: Any) -> Any:
        arms = [functools.partial(with_slots, slots) for slots in sizes]
        return lax.switch(worst_case(level(rows[0]).max(initial=0)), arms, params, rows)

    def block(params: Any, rows: Any) -> Any:
        if len(rows[0]) <= _RUN.cpu:
            return run(params, rows)
        levels = level(rows[0])
        counts, rank = rank_in_label(levels, len(sizes))
        place = (jnp.cumsum(counts, dtype=jnp.int32) - counts)[levels] + rank
        order = rank.at[place].set(jnp.arange(len(rank), dtype=jnp.int32), unique_indices=True)
        result = visit(run, params, jax.tree.map(lambda a: a[order], rows), _RUN)
        return result if visit is sum_rows else jax.tree.map(lambda a: a[place], result)

    size = blocks(max(d, width))
    return visit(block, params, rows, Blocks(4 * size.cpu, size.gpu // 4))


def pass_for(missing: str) -> Callable[..., Any]:
    """:func:`map_marginals` or :func:`map_distances`, as the policy for gaps says."""
    _checks.choice("missing", missing, _checks.POLICIES)
    return map_marginals if missing == "marginalize" else map_distances


def map_marginals(finish: Finish, extra: Any, X: Array, means: Array, whiteners: Array) -> Any:
    """``finish`` of squared distances and −½ log|2πΣ|, both over each row's observed features."""
    k, d = means.shape

    def independent(params: Any, x: Array) -> Any:
        (means, scales), x = cast(params[1:], x)
        seen = ~jnp.isnan(x)
        z = jnp.where(seen[:, None], x[:, None] - means[None], 0) * scales[None]
        normalisers = matmul(seen.astype(x.dtype), log_normaliser(scales).T)
        return finish(params[0], (jnp.square(z).sum(2), normalisers))

    def correlated(params: Any, rows: tuple[Array], gaps: _Gaps) -> Any:
        metrics, x = cast(params[1], rows[0])

        def one_metric(metric: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            means, whitener, precision = metric
            covariance, log_det = _conditional(precision, gaps)
            u = jax.vmap(lambda mean: _complete(x, mean, precision, covariance, gaps))(means)
            distances = jnp.square(jax.vmap(whiten, (0, None))(u, whitener)).sum(2)
            return distances, log_normaliser(diagonal(whitener)).sum() - log_det / 2

        distances, normalisers = lax.map(jax.checkpoint(one_metric), metrics)
        return finish(params[0], (distances.reshape(k, -1).T, normalisers.T))

    if whiteners.ndim == 2:
        return map_rows(independent, (extra, means, whiteners), X, blocks(k * d))
    # A dropped column has no precision of its own. This one leaves its gaps costing nothing.
    dropped = jnp.eye(d, dtype=bool)[None] & (whiteners == 0)
    precisions = jnp.where(dropped, 2 * jnp.pi, matmul(whiteners.mT, whiteners))
    metrics = (means.reshape(len(whiteners), -1, d), whiteners, precisions)
    return _by_gap_count(map_rows, correlated, (extra, metrics), (X,), k * d // len(whiteners))


def fill_gaps(X: Array, mean: Float[Array, " d"], precision: Float[Array, "d d"]) -> Array:
    """``X`` with each NaN replaced by its conditional mean."""

    def fill(params: Any, rows: tuple[Array], gaps: _Gaps) -> Array:
        (mean, precision), x = cast(params, rows[0])
        u = _complete(x, mean, precision, _conditional(precision, gaps)[0], gaps)
        return jnp.where(gaps.mask, u + mean[None], x)

    return _by_gap_count(map_rows, fill, (mean, precision), (X,), len(mean))


def expected_sums(
    X: Array, weights: Array | None, mean: Float[Array, " d"], precision: Float[Array, "d d"]
) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """The expectations of Σ w·u and Σ w·uuᵀ given the observed entries, with u = x − mean."""

    def sums(params: Any, rows: Any, gaps: _Gaps) -> tuple[Array, Array]:
        (mean, precision), x = cast(params, defuse(*rows))
        w = jnp.ones_like(x[:, 0]) if rows[1] is None else rows[1].astype(x.dtype)
        covariance, _ = _conditional(precision, gaps)
        u = _complete(x, mean, precision, covariance, gaps)
        where = gaps.column[:, None], gaps.column[None]
        unseen = jnp.zeros_like(precision).at[where].add(w[None, None] * covariance, mode="drop")
        return (w[:, None] * u).sum(0), outer_sum(w[:, None] * u, u) + unseen

    return _by_gap_count(sum_rows, sums, (mean, precision), (X, weights), len(mean))


def observed_moments(
    X: Array, weights: Array | None
) -> tuple[Float[Array, ""], Float[Array, " d"], Float[Array, " d"]]:
    """The rows' weight, and each column's mean and variance over the entries that it has."""

    def sums(centre: Array, rows: Any) -> tuple[Array, ...]:
        centre, x = cast(centre, defuse(*rows))
        w = jnp.ones_like(x[:, :1]) if rows[1] is None else rows[1].astype(x.dtype)[:, None]
        seen, u = (jnp.where(jnp.isnan(x), 0, a) for a in (w, x - centre[None]))
        return w.sum(), seen.sum(0), (seen * u).sum(0), (seen * u * u).sum(0)

    mean = jnp.zeros(X.shape[1], working_dtype(X))
    for _ in range(2):  # the second pass, about the first one's mean, restores the lost digits
        weight, seen, first, second = sum_rows(sums, mean, (X, weights), blocks(X.shape[1]))
        shift = divide(first, seen)
        mean += shift
    return weight, mean, jnp.maximum(divide(second, seen) - shift**2, 0)
