"""Weight, mean and centred scatter: all that a normal model needs to know about its rows.

Moments merge exactly, so batches, devices and hosts can each summarise their own rows:

>>> whole = mv.moments.merge(mv.moments.compute(X[:40]), mv.moments.compute(X[40:]))
>>> bool(jnp.allclose(whole.covariance(), mv.covariance(X), atol=1e-5))
True
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax import _checks, _status
from mvjax._checks import Labels, Points, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.products import add_exactly, add_pairs, divide, einsum, sqrt, working_dtype
from mvjax._kernels.scatter import Layout, centred_sums
from mvjax._kernels.shards import on_shards
from mvjax._record import Record, static
from mvjax._status import Status

__all__ = ["Moments", "by_class", "compute", "merge", "total"]


class Moments(Record):
    """The moments of a set of rows, or of each class along a leading axis.

    Attributes:
        count: How many rows have a weight other than zero.
        weight: The sum of the weights.
        mean: The weighted mean; zero if there is no weight.
        scatter: Σ w (x − mean)(x − mean)ᵀ.
        diagonal: Whether ``scatter`` holds its diagonal alone.
        pooled: Whether ``scatter`` is summed over the classes, leaving a class axis of 1.
    """

    count: Float[Array, "*k"]
    weight: Float[Array, "*k"]
    mean: Float[Array, "*k d"]
    scatter: Float[Array, "*k d d"] | Float[Array, "*k d"]
    # What rounding took from each of the four. It lets float32 go on counting past 2²⁴.
    _lost: tuple[Array, Array, Array, Array]
    diagonal: bool = static()
    pooled: bool = static()

    def covariance(self, ddof: ArrayLike = 0) -> Float[Array, "..."]:
        """The scatter over ``weight − ddof``, or NaN where that is not positive."""
        (ddof,) = _checks.scalars(self.weight, ddof=ddof)
        freedom = jnp.where(self.weight > 0, self.weight - ddof, 0)
        freedom = freedom.sum(-1, keepdims=True) if self.pooled else freedom
        freedom = freedom.reshape(freedom.shape + (1,) * (self.scatter.ndim - freedom.ndim))
        covariance = jnp.where(freedom > 0, divide(self.scatter, freedom), jnp.nan)
        return _status.spoil(self.fault, covariance)

    def correlation(self) -> Float[Array, "*k d d"]:
        """Pearson's correlations; NaN for a constant column."""
        if self.diagonal:
            raise ValueError("Diagonal moments hold no correlations: use diagonal=False.")
        scale = divide(1.0, sqrt(linalg.diagonal(self.scatter)))
        across, down = scale[..., None, :], scale[..., None]
        values = jnp.clip(self.scatter * across * down, -1, 1)
        values = jnp.where(linalg.from_diagonal(scale) != 0, 1, values)
        return _status.spoil(self.fault, jnp.where((across == 0) | (down == 0), jnp.nan, values))

    def variance(self, ddof: ArrayLike = 0) -> Float[Array, "*k d"]:
        """The diagonal of :meth:`covariance`."""
        return diagonal_of(self).covariance(ddof)

    def merge(self, other: "Moments") -> "Moments":
        """The same as :func:`merge`."""
        return merge(self, other)


@compiled("diagonal")
def compute(X: Points, *, weights: Weights = None, diagonal: bool = False) -> Moments:
    """The moments of the rows of ``X``, in one pass. Leading axes are a batch of problems.

    ``diagonal=True`` keeps the variances alone, at O(d) a row.
    """
    X = _checks.real("X", X)
    if X.ndim > 2:
        shared = weights is None or jnp.ndim(weights) == 1
        each = jax.vmap(
            lambda X, w: compute(X, weights=w, diagonal=diagonal), (0, None if shared else 0)
        )
        return each(X, weights if shared else _checks.weights(weights, X))
    X = _checks.rows(X)
    return of_features(_as_given, None, X, _checks.weights(weights, X), diagonal=diagonal)


@compiled("n_classes", "diagonal", "pooled")
def by_class(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    weights: Weights = None,
    diagonal: bool = False,
    pooled: bool = False,
) -> Moments:
    """The moments of each class, in one pass that costs O(n d²) however many classes there are.

    ``pooled=True`` keeps only the summed within-class scatter, which is quicker, and is all that
    the linear classifier and Fisher's projection need.

    >>> mv.moments.by_class(X, y, 3).weight.tolist()
    [50.0, 50.0, 50.0]
    """
    _checks.whole("n_classes", n_classes, 1)
    X = _checks.rows(X)
    rows = X, _checks.per_row("y", y, X), _checks.weights(weights, X)
    return _gather(_as_given, None, rows, n_classes, diagonal, pooled)


@compiled()
def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two sets of rows together, by Chan's update in doubled precision."""
    if (a.scatter.shape, a.mean.shape, a.diagonal, a.pooled) != (
        (b.scatter.shape, b.mean.shape, b.diagonal, b.pooled)
    ):
        raise ValueError(f"Only moments of one shape and form merge; got {a} and {b}.")
    dtype = working_dtype(a.mean, b.mean)
    (count_a, weight_a, mean_a, scatter_a), (count_b, weight_b, mean_b, scatter_b) = (
        jax.tree.map(
            lambda x: x.astype(dtype),
            list(zip((m.count, m.weight, m.mean, m.scatter), m._lost, strict=True)),
        )
        for m in (a, b)
    )
    count, weight = add_pairs(count_a, count_b), add_pairs(weight_a, weight_b)
    step = (mean_b[0] - mean_a[0]) + (mean_b[1] - mean_a[1])
    # Step from the heavier side: the step is then short, and nothing if the other is empty.
    from_a = weight_a[0] >= weight_b[0]
    start = jax.tree.map(functools.partial(jnp.where, from_a[..., None]), mean_a, mean_b)
    share = divide(jnp.where(from_a, weight_b[0], -weight_a[0]), weight[0])
    mean = add_pairs(start, (share[..., None] * step, 0))
    between = _spread(weight_a[0] * divide(weight_b[0], weight[0]), step, a.diagonal, a.pooled)
    scatter = add_pairs(scatter_a, (scatter_b[0] + between, scatter_b[1]))
    return _record(
        [count, weight, mean, scatter], _status.first(a.fault, b.fault), a.diagonal, a.pooled
    )


@compiled()
def total(moments: Moments) -> Moments:
    """The moments of all rows, from those of their classes."""
    require(moments, classes=True, full=False)
    weight = moments.weight.sum()
    start = moments.mean[moments.weight.argmax()]
    offsets = moments.mean - start[None] + moments._lost[2]
    shift = divide((moments.weight[:, None] * offsets).sum(0), weight)
    between = _spread(moments.weight, offsets - shift[None], moments.diagonal, pooled=True)
    sums = moments.count.sum(), weight, moments.scatter.sum(0) + between[0]
    count, weights, scatter = ((x, jnp.zeros_like(x)) for x in sums)
    pairs = [count, weights, add_exactly(start, shift), scatter]
    return _record(pairs, moments.fault, moments.diagonal, pooled=False)


def covariance(
    X: Points, *, weights: Weights = None, ddof: ArrayLike = 0
) -> Float[Array, "*batch d d"]:
    """The d × d covariance of the rows of ``X``. Leading axes are a batch of problems.

    >>> mv.covariance(jnp.array([[1.0], [3.0]])).tolist()
    [[1.0]]
    """
    return _covariance(compute(X, weights=weights), ddof)


def correlation(X: Points, *, weights: Weights = None) -> Float[Array, "*batch d d"]:
    """The d × d correlations of the columns of ``X``; NaN for a constant one."""
    return _correlation(compute(X, weights=weights))


_covariance, _correlation = jax.jit(Moments.covariance), jax.jit(Moments.correlation)


def of_features(
    features: Callable[[Any, Any], tuple[Array, ...]],
    params: Any,
    data: Any,
    weights: Array | None,
    *,
    diagonal: bool = False,
) -> Moments:
    """The moments of the columns ``features(params, data)``, formed a block at a time."""
    one_class = _gather(features, params, (data, None, weights), 1, diagonal, False)
    return jax.tree.map(lambda a: a[0], one_class).replace(fault=one_class.fault)


def diagonal_of(moments: Moments) -> Moments:
    """The same moments, in the diagonal form."""
    if moments.diagonal:
        return moments
    lost = (*moments._lost[:3], linalg.diagonal(moments._lost[3]))
    return moments.replace(scatter=linalg.diagonal(moments.scatter), _lost=lost, diagonal=True)


@compiled()
def about_origin(moments: Moments) -> Moments:
    """The moments that the rows would have if their mean were known to be zero."""
    moved = _spread(moments.weight, moments.mean, moments.diagonal, moments.pooled)
    return moments.replace(mean=jnp.zeros_like(moments.mean), scatter=moments.scatter + moved)


def require(moments: Moments, *, classes: bool, full: bool) -> None:
    """Refuse moments of a form that the caller cannot use."""
    _checks.single(moments)
    if moments.weight.ndim != classes:
        source = "moments.by_class" if classes else "moments.compute or moments.total"
        raise ValueError(f"Expected the result of {source}; got {moments}.")
    if full and moments.diagonal:
        raise ValueError("This model needs full moments: compute them with diagonal=False.")


def _as_given(_: None, x: Array) -> tuple[Array]:
    return (x.astype(working_dtype(x)),)


def _gather(
    features: Callable[..., Any], params: Any, rows: Any, k: int, diagonal: bool, pooled: bool
) -> Moments:
    made = jax.eval_shape(features, params, rows[0])
    d, dtype = sum(group.shape[1] for group in made), made[0].dtype
    shape = (k, d) if diagonal else (1 if pooled else k, d, d)
    _checks.room("The scatter", shape, dtype, "Use fewer features, or a diagonal form")
    _checks.room("The class means", (k, d), dtype, "Use fewer classes")

    def of_shard(params: Any, rows: Any) -> Moments:
        _, y, weights = rows
        centres, sums = centred_sums(Layout(features, k, d, diagonal, pooled), params, rows)
        shift = divide(sums.first, sums.weight)
        scatter = sums.second - _spread(sums.weight, shift, diagonal, pooled)
        scatter = scatter if diagonal else scatter / 2 + scatter.mT / 2
        squares = sums.second if diagonal else linalg.diagonal(sums.second)
        fault = _status.first(
            _status.of_weights(weights) if y is None else _status.of_labels(y, k, weights),
            _status.flag_column(~jnp.isfinite(squares), Status.NOT_FINITE),
        )
        mean = add_exactly(jnp.where(sums.weight[:, None] == 0, 0, centres), shift)
        count, weight, scatters = ((x, jnp.zeros_like(x)) for x in (*sums[:2], scatter))
        return _record([count, weight, mean, scatters], fault, diagonal, pooled)

    return on_shards(of_shard, params, rows, merge)


def _spread(weight: Array, step: Array, diagonal: bool, pooled: bool) -> Array:
    """``weight · step stepᵀ``, in the form of a scatter."""
    weighted = weight[..., None] * step
    if diagonal:
        return (weighted * step).sum(-2, keepdims=True) if pooled else weighted * step
    if pooled:
        product = einsum("...kd,...ke->...de", weighted, step)[..., None, :, :]
    else:
        product = weighted[..., :, None] * step[..., None, :]
    return product / 2 + product.mT / 2


def _record(
    pairs: list[tuple[Array, Array]], fault: Array, diagonal: bool, pooled: bool
) -> Moments:
    (count, weight, mean, scatter), lost = zip(*pairs, strict=True)
    return Moments(
        count=count,
        weight=weight,
        mean=mean,
        scatter=scatter,
        _lost=lost,
        diagonal=diagonal,
        pooled=pooled,
        fault=fault,
    )
