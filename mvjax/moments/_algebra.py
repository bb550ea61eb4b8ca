"""The record, and what can be done with it without reading a row."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax import _checks, _status
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.products import add_exactly, add_pairs, divide, einsum, sqrt, working_dtype
from mvjax._record import Record, static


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
        freedom = freedom_of(self, ddof)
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
    between = spread(weight_a[0] * divide(weight_b[0], weight[0]), step, a.diagonal, a.pooled)
    scatter = add_pairs(scatter_a, (scatter_b[0] + between, scatter_b[1]))
    return from_pairs(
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
    between = spread(moments.weight, offsets - shift[None], moments.diagonal, pooled=True)
    sums = moments.count.sum(), weight, moments.scatter.sum(0) + between[0]
    count, weights, scatter = ((x, jnp.zeros_like(x)) for x in sums)
    pairs = [count, weights, add_exactly(start, shift), scatter]
    return from_pairs(pairs, moments.fault, moments.diagonal, pooled=False)


def freedom_of(moments: Moments, ddof: ArrayLike) -> Float[Array, "*k"]:
    """Each class's divisor. One with no rows gives up no degree of freedom."""
    (ddof,) = _checks.scalars(moments.weight, ddof=ddof)
    return jnp.where(moments.weight > 0, moments.weight - ddof, 0)


def diagonal_of(moments: Moments) -> Moments:
    """The same moments, in the diagonal form."""
    if moments.diagonal:
        return moments
    lost = (*moments._lost[:3], linalg.diagonal(moments._lost[3]))
    return moments.replace(scatter=linalg.diagonal(moments.scatter), _lost=lost, diagonal=True)


@compiled()
def about_origin(moments: Moments) -> Moments:
    """The moments that the rows would have if their mean were known to be zero."""
    moved = spread(moments.weight, moments.mean, moments.diagonal, moments.pooled)
    return moments.replace(mean=jnp.zeros_like(moments.mean), scatter=moments.scatter + moved)


def require(moments: Moments, *, classes: bool, full: bool) -> None:
    """Refuse moments of a form that the caller cannot use."""
    _checks.single(moments)
    if moments.weight.ndim != classes:
        source = "moments.by_class" if classes else "moments.compute or moments.total"
        raise ValueError(f"Expected the result of {source}; got {moments}.")
    if full and moments.diagonal:
        raise ValueError("This model needs full moments: compute them with diagonal=False.")


def spread(weight: Array, step: Array, diagonal: bool, pooled: bool) -> Array:
    """``weight · step stepᵀ``, in the form of a scatter."""
    weighted = weight[..., None] * step
    if diagonal:
        return (weighted * step).sum(-2, keepdims=True) if pooled else weighted * step
    if pooled:
        product = einsum("...kd,...ke->...de", weighted, step)[..., None, :, :]
    else:
        product = weighted[..., :, None] * step[..., None, :]
    return product / 2 + product.mT / 2


def from_pairs(
    pairs: list[tuple[Array, Array]], fault: Array, diagonal: bool, pooled: bool
) -> Moments:
    """Moments from a count, weight, mean and scatter, each paired with what rounding lost."""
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
