"""Moments from rows."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from mvjax._src.core import checks, faults, status, validators
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.buffers import borrows_arrays
from mvjax._src.core.checks import Labels, Points, Rows, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.faults import Checks
from mvjax._src.core.transforms import with_jvp
from mvjax._src.io.staging import HostBatch, reduce_rows
from mvjax._src.linalg.arithmetic import Compensated
from mvjax._src.moments import float_range
from mvjax._src.moments.doubled import parts_after
from mvjax._src.moments.record import (
    Moments,
    ScatterSettings,
    Totals,
    from_totals,
    merge,
    with_tangents_of_sums,
    without_class_axis,
)
from mvjax._src.ops.class_moments import ClassMoments, MomentsOf, class_moments, moments_from_sums
from mvjax._src.ops.class_sums import Sums, SumsAbout, class_sums, squares_in
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.shards import on_shards


@compiled("diagonal")
def compute(X: Points, *, weights: Weights = None, diagonal: bool = False) -> Moments:
    """The weight, mean and scatter of some rows, in one pass.

    Args:
        X: n × d rows. Any further leading axes are a batch of problems.
        weights: How many copies of each row there are; by default one.
        diagonal: Keep the variances alone, at O(d) a row.

    Returns:
        Moments with a mean of shape (d,), and a scatter of shape (d, d), or (d,) if diagonal.

    >>> mv.moments.compute(X).covariance().shape
    (4, 4)
    """
    X = checks.real("X", X)
    if X.ndim > 2:
        shape = (*X.shape[:-2], *X.shape[-1:] * (1 if diagonal else 2))
        checks.size_limit("The scatters", shape, working_dtype(X), "Take fewer problems at a time")
        shared = weights is None or jnp.ndim(weights) == 1
        each = jax.vmap(
            lambda X, w: compute(X, weights=w, diagonal=diagonal), (0, None if shared else 0)
        )
        return each(X, weights if shared else checks.weights(weights, X))
    return summarise(Batch.checked(X, weights=weights), diagonal=diagonal)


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

    Args:
        X: n × d rows.
        y: Each row's class, from 0; or n × k memberships, with which row i counts in class k
            with weight ``weights[i] * y[i, k]``. They need not sum to 1. They cost O(n k d²), or
            O(n d² + n k d) if pooled, and a row adds to the ``count`` of each class that it is in.
        n_classes: How many classes there are, those with no rows included.
        weights: How many copies of each row there are; by default one.
        diagonal: Keep the variances alone, at O(d) a row.
        pooled: Keep only the sum of the classes' scatters. That is quicker, and is all that the
            linear classifier and Fisher's projection need.

    Returns:
        Moments with a leading class axis.

    >>> mv.moments.by_class(X, y, 3).weight.tolist()
    [50.0, 50.0, 50.0]
    """
    checks.whole_number("n_classes", n_classes, 1)
    return summarise(Batch.checked(X, y, weights), n_classes, diagonal=diagonal, pooled=pooled)


def empty(
    d: int,
    *,
    n_classes: int | None = None,
    diagonal: bool = False,
    pooled: bool = False,
    dtype: DTypeLike = float,
    feature_names: Collection[Hashable] | None = None,
) -> Moments:
    """The moments of no rows, from which running statistics start. Merging them changes nothing.

    Args:
        d: How many features there are.
        n_classes: As for :func:`by_class`; by default there is no class axis.
        diagonal: Keep the variances alone.
        pooled: Keep only the sum of the classes' scatters.
        dtype: The type of the rows to come. Half precision gives moments in float32.
        feature_names: The columns of the frames to come, if the rows come in frames.

    Returns:
        Zeros with the pytree structure, shapes and types that :func:`compute` or :func:`by_class`
        gives for such rows, so that they can be the first carry of ``lax.scan``.

    >>> def step(seen, rows):
    ...     return mv.moments.scale(seen, 0.5).merge(mv.moments.compute(rows)), None
    >>> jax.lax.scan(step, mv.moments.empty(4), X.reshape(3, 50, 4))[0].weight.tolist()
    87.5
    """
    checks.whole_number("d", d, 1)
    if n_classes is not None:
        checks.whole_number("n_classes", n_classes, 1)
    elif pooled:
        raise ValueError("Only the moments of classes are pooled: give n_classes.")
    if feature_names is not None and len(feature_names) != d:
        raise ValueError(f"feature_names must name {d} columns; got {len(feature_names)}.")
    classes = () if n_classes is None else (n_classes,)
    scatter = (*((1,) if pooled else classes), *(d,) * (1 if diagonal else 2))
    dtype = working_dtype(checks.real("dtype", jnp.zeros((), dtype)))
    checks.size_limit("The scatter", scatter, dtype, "Use fewer features, or diagonal=True")
    checks.size_limit("The class means", (*classes, d), dtype, "Use fewer classes")
    shapes = classes, classes, (*classes, d), scatter
    totals = Totals(*(Compensated.exactly(jnp.zeros(shape, dtype)) for shape in shapes))
    moments = from_totals(totals, faults.first(), diagonal=diagonal, pooled=pooled)
    return moments.replace(feature_names=feature_names)


def covariance(
    X: Points, *, weights: Weights = None, ddof: ArrayLike = 0
) -> Float[Array, "*batch d d"]:
    """The covariance of some rows.

    Args:
        X: n × d rows. Any further leading axes are a batch of problems.
        weights: How many copies of each row there are; by default one.
        ddof: What to take from the sum of the weights before dividing by it.

    Returns:
        A d × d matrix for each problem; NaN if the rows or weights are unusable.

    >>> mv.covariance(jnp.array([[1.0], [3.0]])).tolist()
    [[1.0]]
    """
    weights, ddof = _rescaled(weights, ddof)
    return _covariance(compute(X, weights=weights), ddof)


def correlation(X: Points, *, weights: Weights = None) -> Float[Array, "*batch d d"]:
    """Pearson's correlations between the columns of some rows.

    Args:
        X: n × d rows. Any further leading axes are a batch of problems.
        weights: How many copies of each row there are; by default one.

    Returns:
        A d × d matrix for each problem, with NaN for a constant column.

    >>> round(float(mv.correlation(X)[2, 3]), 2)
    0.96
    """
    return _correlation(compute(X, weights=_rescaled(weights, 0)[0]))


def _rescaled(weights: Weights, ddof: ArrayLike) -> tuple[Weights, ArrayLike]:
    if weights is None:
        return None, ddof
    return borrows_arrays(float_range.rescale_weights)(
        as_jit_argument(weights), as_jit_argument(ddof)
    )


_covariance, _correlation = jax.jit(Moments.covariance), jax.jit(Moments.correlation)


def summarise(
    rows: Batch | HostBatch,
    n_classes: int | None = None,
    *,
    diagonal: bool = False,
    pooled: bool = False,
    n_targets: int = 0,
) -> Moments:
    """The moments of rows and any targets, by class if ``n_classes`` is given, in this form."""
    return reduce_rows(_of_batch, rows, n_classes, diagonal, pooled, n_targets)


def summarise_after(
    total: Moments | None, rows: HostBatch, n_classes: int | None = None, **form: Any
) -> Moments:
    """:func:`summarise`, for rows that will be merged into ``total`` and never be read again."""
    settings = ScatterSettings(diagonal=False, pooled=False, n_targets=0) | form

    def of_chunk(X: Array, *others: Array) -> Moments:
        return _of_batch(Batch(X, *others), n_classes, **settings)

    def read(function: Callable[..., Moments]) -> Iterator[tuple[int, Moments]]:
        yield len(rows.X), reduce_rows(lambda batch: function(*batch), rows)

    ((_, part),) = parts_after(total, read, of_chunk)
    return part


@functools.partial(jax.jit, static_argnames=("n_classes", "diagonal", "pooled", "n_targets"))
def _of_batch(
    batch: Batch, n_classes: int | None, diagonal: bool, pooled: bool, n_targets: int
) -> Moments:
    k, dtype = n_classes or 1, working_dtype(batch.X, batch.targets)
    t = 0 if batch.targets is None else batch.targets.shape[1]
    d, form = (
        batch.X.shape[1] + t,
        ScatterSettings(diagonal=diagonal, pooled=pooled, n_targets=n_targets),
    )
    shape = (k, d) if diagonal else (1 if pooled else k, d - max(n_targets - 1, 0), d)
    remedy = "Use fewer features, a diagonal form, or with few rows a ridge or shrinkage"
    if 2 * t > d:
        remedy = "Fit fewer targets at a time" if n_targets else "Use between_targets=False"
    checks.size_limit("The scatter", shape, dtype, remedy)
    checks.size_limit("The class means", (k, d), dtype, "Use fewer classes")

    def of_shard(_: None, batch: Batch) -> Moments:
        return _of_shard(batch, k, form)

    def about_its_means(found: Moments, batch: Batch) -> Moments:
        sums = class_sums(SumsAbout(centres=found.mean, **form), batch)
        return with_tangents_of_sums(found, sums, mergeable=True)

    moments = with_jvp(lambda batch: on_shards(of_shard, None, batch, merge), about_its_means)(
        batch
    )
    return moments if n_classes else without_class_axis(moments)


def _of_shard(batch: Batch, k: int, form: ScatterSettings) -> Moments:
    found = class_moments(MomentsOf(n_classes=k, **form), batch)
    causes: list[Checks] = [batch.value_checks(k)]
    if batch.weights is not None:
        causes.append(float_range.of_large_weights(found.weight))
    count, weight, mean, scatter = found
    squares = scatter if form["diagonal"] else squares_in(scatter)
    lost = [float_range.of_integers(batch, weight, mean.value, squares)]
    if batch.weights is not None:
        # A class may rightly have next to no share in every row.
        small = float_range.are_small(
            *((weight.sum(), count.max()) if batch.is_soft else (weight, count))
        )
        lost.append(faults.flag(small, status.Status.SMALL_WEIGHTS))
    steps = float_range.steps_to_first_row(batch, mean.value)
    lost.append(float_range.of_columns(float_range.Spread(count, weight, mean, squares), steps))
    return _checked(found, causes, form, lost)


def from_sums(
    centres: Array, sums: Sums, causes: Checks, *, diagonal: bool, pooled: bool
) -> Moments:
    """Class moments, from the sums of their rows about ``centres``."""
    form = ScatterSettings(diagonal=diagonal, pooled=pooled, n_targets=0)
    return _checked(moments_from_sums(SumsAbout(centres=centres, **form), sums), causes, form)


def _checked(
    found: ClassMoments, causes: Checks, form: ScatterSettings, lost: Checks = ()
) -> Moments:
    """The record of ``found``, with the first fault among ``causes``, its values and ``lost``."""
    count, weight, mean, scatter = found
    exactly, squares = Compensated.exactly, scatter if form["diagonal"] else squares_in(scatter)
    totals = Totals(exactly(count), exactly(weight), mean, exactly(scatter))
    fault = faults.first(causes, validators.of_sums(mean.value, squares), lost)
    return from_totals(totals, fault, **form)
