"""Out-of-sample error without refitting: leave-one-out by rank-one updates, folds by merging."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from mvjax import _checks, _posterior, _status
from mvjax import moments as _moments
from mvjax._checks import Labels, PerClass, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.blocks import blocks, defuse, map_rows
from mvjax._kernels.distances import block_distances, distance_blocks
from mvjax._kernels.products import divide, log, working_dtype
from mvjax._record import Record
from mvjax.discriminant._model import form_of, from_moments
from mvjax.discriminant._scores import apply


class CrossValidation(Record):
    """Held-out scores of every fold and candidate; NaN where a candidate's model has a fault.

    Attributes:
        accuracy: The weighted share of held-out rows predicted correctly.
        log_loss: Their weighted mean of −log P(y | x), which is differentiable.
    """

    accuracy: Float[Array, "folds *grid"]
    log_loss: Float[Array, "folds *grid"]


@compiled("n_classes", "kind")
def leave_one_out(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    kind: str = "quadratic",
    weights: Weights = None,
    priors: PerClass | None = None,
    ddof: ArrayLike = 0,
) -> Float[Array, "n k"]:
    """Each row's log posteriors under the model fitted to the others, for one fit and one scoring.

    Priors stay at the full data's. A weight counts copies, so one copy is left out, or the whole
    row if its weight is under 1. A row gives NaN if the covariance is singular without it.
    """
    _checks.choice("kind", kind, ("quadratic", "linear"))
    shared = kind == "linear"
    moments = _moments.by_class(X, y, n_classes, weights=weights, pooled=shared)
    model = from_moments(moments, kind=kind, priors=priors, ddof=ddof)
    (ddof,) = _checks.scalars(moments.mean, ddof=ddof)
    # A leverage is known only as well as the covariance is, in its noisiest direction.
    size = jnp.abs(model.means).max(0, keepdims=True) if shared else model.means
    noise = linalg.noise(linalg.diagonal(model.covariances), size)
    blur = linalg.noise_share(model.whiteners, noise).max(1)

    def block(params: Any, rows: Any) -> Array:
        model, weight, ddof, blur, apart = params
        x, y, w = rows
        y = jnp.clip(y.astype(jnp.int32), 0, n_classes - 1)
        distance = block_distances(defuse(x, w), model.means, model.whiteners)
        own = jax.nn.one_hot(y, n_classes, dtype=bool)
        to_own = jnp.where(own, distance, 0).sum(1, keepdims=True)

        # Removing weight a moves the mean, so that x − m grows by `stretch`, and takes
        # a·stretch·(x − m)(x − m)ᵀ from the scatter: a share `leverage` of it in that direction.
        removed = (
            jnp.ones_like(to_own) if w is None else jnp.minimum(w, 1).astype(weight.dtype)[:, None]
        )
        left = weight[y][:, None] - removed
        stretch = divide(weight[y][:, None], left)
        freedoms = jnp.where(weight > 0, weight - ddof, 0)
        freedom = freedoms.sum() if shared else freedoms[y][:, None]
        ratio = divide(freedom - removed + jnp.where(left > 0, 0, ddof), freedom)
        gain = divide(removed * stretch, freedom)
        slack = 1 - gain * to_own
        definite = (slack > (blur[0] if shared else blur[y][:, None])) & (ratio > 0)
        usable = definite | (not shared) & (left <= 0)
        slack, ratio = (jnp.where(a > 0, a, 1) for a in (slack, ratio))

        new_own = ratio * stretch**2 * to_own / slack
        if shared:
            inner = (distance + to_own - apart[y]) / 2
            distance = jnp.where(own, new_own, ratio * (distance + gain * inner**2 / slack))
        else:
            rank = (linalg.diagonal(model.whiteners[0]) != 0).sum().astype(ratio.dtype)
            distance = jnp.where(own, new_own + jnp.log(slack) - rank * jnp.log(ratio), distance)
        scores = (log(model.priors) + linalg.log_constants(model.whiteners))[None] - distance / 2
        scores = jnp.where(own & (left <= 0), -jnp.inf, scores)
        usable &= jnp.isfinite(x).all(1, keepdims=True)
        return _status.spoil(model.fault, jnp.where(usable, _posterior.log_proba(scores), jnp.nan))

    apart = block_distances(model.means, model.means, model.whiteners) if shared else None
    params = model, moments.weight, ddof, blur, apart
    return map_rows(block, params, (X, y, weights), distance_blocks(model.means, model.whiteners))


@compiled("n_classes", "kind")
def cross_validate(
    X: Rows,
    y: Labels,
    n_classes: int,
    folds: Int[ArrayLike, "folds m"],
    *,
    kind: str = "quadratic",
    weights: Weights = None,
    priors: PerClass | None = None,
    pooling: Real[ArrayLike, "*grid"] = 0.0,
    shrinkage: Real[ArrayLike, "*grid"] = 0.0,
    ridge: Real[ArrayLike, "*grid"] = 0.0,
    ddof: ArrayLike = 0,
) -> CrossValidation:
    """Score a grid of candidates on each fold, with a model merged from the other folds' moments.

    ``folds`` holds the row numbers of each fold, padded with −1 where they differ in length.
    ``pooling``, ``shrinkage`` and ``ridge`` broadcast against each other to form the grid.

    >>> folds = jnp.arange(150).reshape(-1, 5).T
    >>> result = mv.discriminant.cross_validate(X, y, 3, folds, pooling=[0.0, 0.5, 1.0])
    >>> result.accuracy.shape
    (5, 3)
    """
    X, folds = _checks.rows(X), jnp.asarray(folds)
    y, weights = _checks.per_row("y", y, X), _checks.weights(weights, X)
    if folds.ndim != 2 or len(folds) < 2 or not jnp.issubdtype(folds.dtype, jnp.integer):
        raise ValueError(
            "folds must hold row numbers, one line for each of two folds or more; "
            f"got {folds.dtype} of shape {folds.shape}."
        )
    dtype, form = working_dtype(X), form_of(kind)
    grid = jnp.broadcast_arrays(*(jnp.asarray(a, dtype) for a in (pooling, shrinkage, ridge)))

    def rows_of(fold: Array) -> tuple[Array, Array, Array]:
        w = jnp.ones(len(fold), dtype) if weights is None else weights[fold].astype(dtype)
        w = jnp.where(fold < 0, 0, jnp.where(fold < len(X), w, jnp.nan))
        return defuse(X[fold], w), y[fold], w

    def summarise(fold: Array) -> _moments.Moments:
        x, labels, w = rows_of(fold)
        return _moments.by_class(x, labels, n_classes, weights=w, **form._asdict())

    parts = lax.map(summarise, folds)
    nothing = jax.tree.map(lambda a: jnp.zeros_like(a[0]), parts)
    running = functools.partial(
        lax.scan, lambda so_far, part: (so_far.merge(part), so_far), nothing
    )
    (everything, before), (_, after) = running(parts), running(parts, reverse=True)

    def score_fold(args: Any) -> tuple[Array, Array]:
        fold, before, after = args
        training, (x, labels, w) = before.merge(after), rows_of(fold)
        own = jax.nn.one_hot(labels.astype(jnp.int32), n_classes, dtype=bool) & (w > 0)[:, None]

        def score(candidate: Any) -> tuple[Array, Array]:
            options = dict(zip(("pooling", "shrinkage", "ridge"), candidate, strict=True))
            model = from_moments(training, kind=kind, priors=priors, ddof=ddof, **options)
            log_proba = apply(_posterior.log_proba, model, x, "error")
            right = _posterior.labels(log_proba) == labels.astype(jnp.int32)
            values = right.astype(dtype), -jnp.where(own, log_proba, 0).sum(1)
            accuracy, loss = (_status.spoil(model.fault, (w * v).sum() / w.sum()) for v in values)
            return accuracy, loss

        # As many candidates at once as fit in the memory of one block.
        together = blocks(x.size * n_classes).cpu // 8
        candidates = [a.ravel() for a in grid]
        return lax.map(
            jax.checkpoint(score), candidates, batch_size=together if together > 1 else None
        )

    accuracy, loss = (
        a.reshape(len(folds), *grid[0].shape) for a in lax.map(score_fold, (folds, before, after))
    )
    fault = _status.first(everything.fault, _status.of_options(blends=grid[:2], penalties=grid[2:]))
    accuracy, loss = (_status.spoil(fault, a) for a in (accuracy, loss))
    return CrossValidation(accuracy=accuracy, log_loss=loss, fault=fault)
