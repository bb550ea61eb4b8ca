"""Moments from rows."""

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
from mvjax._kernels.products import add_exactly, divide, working_dtype
from mvjax._kernels.scatter import Layout, centred_sums
from mvjax._kernels.shards import on_shards
from mvjax._status import Status
from mvjax.moments._algebra import Moments, from_pairs, merge, spread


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
        scatter = sums.second - spread(sums.weight, shift, diagonal, pooled)
        scatter = scatter if diagonal else scatter / 2 + scatter.mT / 2
        squares = sums.second if diagonal else linalg.diagonal(sums.second)
        fault = _status.first(
            _status.of_weights(weights) if y is None else _status.of_labels(y, k, weights),
            _status.flag_column(~jnp.isfinite(squares), Status.NOT_FINITE),
        )
        mean = add_exactly(jnp.where(sums.weight[:, None] == 0, 0, centres), shift)
        count, weight, scatters = ((x, jnp.zeros_like(x)) for x in (*sums[:2], scatter))
        return from_pairs([count, weight, mean, scatters], fault, diagonal, pooled)

    return on_shards(of_shard, params, rows, merge)
