"""Cross-validation without refitting: each fold's moments are taken once, and merged."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from mvjax import _checks, _posterior, _status, _within
from mvjax import moments as _moments
from mvjax._checks import Labels, PerClass, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.blocks import blocks, defuse, sum_rows
from mvjax._kernels.control import differentiate_as, worst_case
from mvjax._kernels.distances import block_distances_on_axes
from mvjax._kernels.products import working_dtype
from mvjax._record import Record
from mvjax._status import Fault, Status
from mvjax.discriminant._model import Discriminant, form_of, from_moments
from mvjax.discriminant._scores import apply, log_priors


class CrossValidation(Record):
    """Held-out scores of every fold and candidate; NaN where a candidate's model has a fault.

    Attributes:
        accuracy: The weighted share of held-out rows predicted correctly.
        log_loss: Their weighted mean of −log P(y | x), which is differentiable.
    """

    accuracy: Float[Array, "folds *grid"]
    log_loss: Float[Array, "folds *grid"]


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

    ``folds`` holds the row numbers of each fold, padded with −1 where they differ in length. No
    row may be in two. ``pooling``, ``shrinkage`` and ``ridge`` broadcast to form the grid.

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
    if not grid[0].size:
        raise ValueError("pooling, shrinkage and ridge must each hold one value or more.")

    def rows_of(fold: Array) -> tuple[Array, Array, Array]:
        w = jnp.ones(len(fold), dtype) if weights is None else weights[fold].astype(dtype)
        w = jnp.where(fold < 0, 0, w)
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

    # Candidates with the same pooling form a family.
    family = np.arange(np.size(pooling)).reshape(np.shape(pooling))
    order = np.argsort(np.broadcast_to(family, grid[0].shape), None, stable=True)
    families = _Candidate(*(a.ravel()[order].reshape(family.size, -1) for a in grid))
    score: Callable[..., Array] = functools.partial(_by_models, kind)
    if kind == "quadratic" and len(order) > 2 * family.size and folds.shape[1] > 16 * X.shape[1]:
        score = differentiate_as(_by_axes, lambda _, *args: _by_models(kind, *args))

    def score_fold(args: Any) -> Array:
        rows, before, after = args
        fold = _Fold(before.merge(after), rows_of(rows), priors, ddof)
        return lax.map(functools.partial(score, fold), families) / fold.held_out[2].sum()

    results = lax.map(score_fold, (folds, before, after)).reshape(len(folds), -1, 2)
    accuracy, loss = jnp.unstack(
        results[:, np.argsort(order)].reshape(len(folds), *grid[0].shape, 2), axis=-1
    )
    fault = _status.first(
        _of_folds(folds, len(X)),
        everything.fault,
        _status.of_options(blends=grid[:2], penalties=grid[2:]),
    )
    accuracy, loss = (_status.spoil(fault, a) for a in (accuracy, loss))
    return CrossValidation(accuracy=accuracy, log_loss=loss, fault=fault)


def _of_folds(folds: Array, n: int) -> Fault:
    """Whether each row number is in range and in one fold alone, so that no test row trains."""
    folds = folds.astype(jnp.int32)
    tested = jnp.zeros(n, bool).at[jnp.where(folds < 0, n, folds)].set(True, mode="drop")
    return _status.flag(tested.sum() != (folds != -1).sum(), Status.BAD_FOLD)


class _Candidate(NamedTuple):
    pooling: Array
    shrinkage: Array
    ridge: Array


class _Fold(NamedTuple):
    training: _moments.Moments
    held_out: tuple[Array, Array, Array]  # rows, labels and weights
    priors: Any
    ddof: Any


def _tally(log_proba: Float[Array, "n k"], y: Array, w: Array) -> Float[Array, " 2"]:
    """The weight predicted correctly, and the weighted log loss."""
    y = y.astype(jnp.int32)
    own = jax.nn.one_hot(y, log_proba.shape[1], dtype=bool) & (w > 0)[:, None]
    right = jnp.where(_posterior.labels(log_proba) == y, w, 0)
    return jnp.stack([right.sum(), -(w * jnp.where(own, log_proba, 0).sum(1)).sum()])


def _tally_model(model: Discriminant, fold: _Fold) -> Float[Array, " 2"]:
    x, y, w = fold.held_out
    return _status.spoil(model.fault, _tally(apply(_posterior.log_proba, model, x, "error"), y, w))


def _each_model(
    use: Callable[[Discriminant], Any], kind: str, fold: _Fold, family: _Candidate
) -> Any:
    def one(candidate: _Candidate) -> Any:
        options = {"priors": fold.priors, "ddof": fold.ddof, **candidate._asdict()}
        return use(from_moments(fold.training, kind=kind, **options))

    # As many candidates at once as fit in the memory of one block.
    together = blocks(fold.held_out[0].size * len(fold.training.weight)).cpu // 8
    return lax.map(jax.checkpoint(one), family, batch_size=together if together > 1 else None)


def _by_models(kind: str, fold: _Fold, family: _Candidate) -> Float[Array, "c 2"]:
    return _each_model(functools.partial(_tally_model, fold=fold), kind, fold, family)


def _by_axes(fold: _Fold, family: _Candidate) -> Float[Array, "c 2"]:
    """:func:`_by_models` for the quadratic kind, at O(d) a row and candidate in place of O(d²).

    Shrinkage and a ridge leave the eigenvectors as they are, so rows are rotated once for all.
    But eigenvectors, unlike Cholesky factors, lose digits when columns differ in scale. A
    candidate that they do not diagonalise is scored by its own model.
    """
    covariances, _ = _within.estimate(
        fold.training, shared=False, ddof=fold.ddof, shrinkage=0.0, pooling=family.pooling[0]
    )
    axes = jnp.linalg.eigh(covariances).eigenvectors

    def describe(model: Discriminant) -> tuple[Array, ...]:
        noise = linalg.noise(linalg.diagonal(model.covariances), model.means)
        precisions, aligned = jax.vmap(linalg.along_axes)(model.whiteners, axes, noise)
        offsets = log_priors(model) + linalg.log_constants(model.whiteners)
        faulty, astray = model.status != 0, ~aligned.all()
        own = lax.cond(
            worst_case(astray & ~faulty),
            lambda: _tally_model(model, fold),
            lambda: jnp.full(2, jnp.nan, offsets.dtype),
        )
        return precisions, offsets, astray | faulty, own

    def block(params: Any, rows: Any) -> Array:
        *geometry, offsets = params
        x, y, w = rows
        scores = offsets[:, None] - block_distances_on_axes(x, *geometry) / 2
        return jax.vmap(lambda s: _tally(_posterior.log_proba(s), y, w))(scores)

    precisions, offsets, apart, own = _each_model(describe, "quadratic", fold, family)
    c, k, d = precisions.shape
    params = fold.training.mean, axes, precisions, offsets
    return jnp.where(
        apart[:, None], own, sum_rows(block, params, fold.held_out, blocks(k * max(c, d)))
    )
