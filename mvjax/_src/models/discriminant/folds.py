"""Cross-validation without refitting: each fold's moments are taken once, and merged."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Real

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.branching import refine_if, worst_case
from mvjax._src.core.checks import Labels, PerClass, Rows, Weights
from mvjax._src.core.compiled import staged
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.faults import Checks
from mvjax._src.core.options import current, options
from mvjax._src.core.records import Record, Struct, static
from mvjax._src.core.status import Status
from mvjax._src.core.transforms import with_jvp
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import from_diagonal, safe_divide
from mvjax._src.linalg.lapack import finite_or_zero
from mvjax._src.models.discriminant.fitting import of_estimate
from mvjax._src.models.discriminant.kinds import Kind, moments_needed, task_of
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.discriminant.scores import log_priors, predict_log_proba
from mvjax._src.moments.record import Moments, diagonal_of
from mvjax._src.moments.rows import summarise
from mvjax._src.ops.held_out_scores import CandidatesOnAxes, HeldOutScores, held_out_scores, tally
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.estimator import estimate
from mvjax._src.solvers.regularisation import Regularisation, blend_of, target_units
from mvjax._src.solvers.targets import Target, target_checks

Result = TypeVar("Result")


class CrossValidation(Record):
    """Held-out scores of every fold and candidate; NaN where a candidate's model has a fault.

    Attributes:
        accuracy: The weighted share of held-out rows predicted correctly.
        log_loss: Their weighted mean of −log P(y | x), which is differentiable.
    """

    accuracy: Float[Array, "folds *grid"]
    log_loss: Float[Array, "folds *grid"]


@staged("n_classes", "kind")
def cross_validate(
    X: Rows,
    y: Labels,
    n_classes: int,
    folds: Int[ArrayLike, "folds m"],
    *,
    kind: Kind = "quadratic",
    weights: Weights = None,
    priors: PerClass | None = None,
    pooling: Real[ArrayLike, "*grid"] = 0.0,
    shrinkage: Real[ArrayLike, "*grid"] = 0.0,
    target: Target = "scaled",
    ridge: Real[ArrayLike, "*grid"] = 0.0,
    smoothing: Real[ArrayLike, "*grid"] = 0.0,
    ddof: ArrayLike = 0,
) -> CrossValidation:
    """Score a grid of candidates on each fold, with a model merged from the other folds' moments.

    Args:
        X, y, n_classes, kind, weights, priors, target, ddof: As in :func:`fit`. With soft labels,
            a held-out row is scored against every class, weighted by its membership.
        folds: The row numbers of each fold, padded with −1 where they differ in length. No row
            may be in two.
        pooling, shrinkage, ridge, smoothing: Arrays of values, which broadcast to form the grid.

    Returns:
        The accuracy and the log loss, each of shape folds × grid.

    >>> folds = jnp.arange(150).reshape(-1, 5).T
    >>> result = mv.discriminant.cross_validate(X, y, 3, folds, pooling=[0.0, 0.5, 1.0])
    >>> result.accuracy.shape
    (5, 3)
    """
    rows, folds = Batch.checked(X, y, weights), jnp.asarray(folds)
    if folds.ndim != 2 or len(folds) < 2 or not jnp.issubdtype(folds.dtype, jnp.integer):
        raise ValueError(
            "folds must hold row numbers, one line for each of two folds or more; "
            f"got {folds.dtype} of shape {folds.shape}."
        )
    candidates = np.broadcast_shapes(*map(np.shape, (pooling, shrinkage, ridge, smoothing)))
    d, dtype = rows.X.shape[1], working_dtype(rows.X)
    checks.size_limit("The scores", (len(folds), *candidates), dtype, "Use a smaller grid")
    scatters = (
        1 if moments_needed(kind).pooled else n_classes,
        d,
        1 if moments_needed(kind).diagonal else d,
    )
    checks.size_limit("The folds' scatters", (len(folds), *scatters), dtype, "Use fewer folds")
    grid = Regularisation.given(
        ddof=ddof, pooling=pooling, shrinkage=shrinkage, target=target, ridge=ridge
    )
    if np.ndim(smoothing) or Regularisation(smoothing=smoothing).may_add_variance:
        grid = grid.replace(smoothing=smoothing)
    search = _Search(
        rows=rows, folds=folds, priors=priors, grid=grid, kind=kind, n_classes=n_classes
    )
    result, ill_conditioned = _run(search, refine=False)
    if moments_needed(kind).diagonal or not current().refine:
        return result
    return refine_if(ill_conditioned, _run_with_refinement, result, search)


class _Search(Struct):
    rows: Batch
    folds: Int[Array, "folds m"]
    priors: PerClass | None
    grid: Regularisation
    kind: Kind = static()
    n_classes: int = static()


def _run_with_refinement(_: CrossValidation, search: _Search) -> CrossValidation:
    result, _ = _run(search, refine=True)
    return result


@functools.partial(jax.jit, static_argnames="refine")
def _run(search: _Search, *, refine: bool) -> tuple[CrossValidation, Bool[Array, ""]]:
    """The scores, and whether some model was near singular. With ``refine``, it is refined."""
    rows, folds, kind, pooling = search.rows, search.folds, search.kind, search.grid.pooling
    (n, d), dtype = rows.X.shape, working_dtype(rows.X)
    values = _Candidate._make(getattr(search.grid, name) for name in _Candidate._fields)
    shape = np.broadcast_shapes(*map(np.shape, jax.tree.leaves(values)))
    grid = jax.tree.map(lambda a: jnp.broadcast_to(a.astype(dtype), shape), values)
    if 0 in shape:
        raise ValueError("pooling, shrinkage, ridge and smoothing must each hold a value.")

    def rows_of(fold: Array) -> Batch:
        chosen = jax.tree.map(lambda a: a[fold], rows)
        weights = jnp.where(fold < 0, 0, chosen.weights_or_ones(dtype))
        return chosen._replace(weights=weights).zero_unweighted_extremes()

    form = moments_needed(kind)._asdict()
    parts = lax.map(lambda fold: summarise(rows_of(fold), search.n_classes, **form), folds)
    everything, trainings = _merge_all_but_each(parts)

    # Candidates with the same pooling form a family.
    family = np.arange(np.size(pooling)).reshape(np.shape(pooling))
    order = np.argsort(np.broadcast_to(family, shape), None, stable=True)
    families = jax.tree.map(lambda a: a.ravel()[order].reshape(family.size, -1), grid)
    score: Callable[..., _Scores] = functools.partial(_tally_by_models, kind)
    worth_axes = len(order) > 2 * family.size and folds.shape[1] > 16 * d
    target = search.grid.target
    keeps_axes = isinstance(target, str) and target in ("scaled", "spherical")
    keeps_axes &= grid.smoothing is None
    if kind == "quadratic" and keeps_axes and worth_axes and not refine and current().refine:
        score = with_jvp(_tally_by_axes, lambda _, *args: _tally_by_models(kind, *args))

    def rows_outside(fold: Array) -> Batch:
        trains = _is_listed(folds, n) & ~_is_listed(fold, n)
        return rows._replace(weights=jnp.where(trains, rows.weights_or_ones(dtype), 0))

    def score_fold(each: tuple[Array, Moments]) -> _Scores:
        numbers, training = each
        training_rows = rows_outside(numbers) if refine else None
        fold = _Fold(
            training,
            training_rows,
            rows_of(numbers),
            search.priors,
            search.grid.target,
            search.grid.ddof,
        )
        scores = lax.map(functools.partial(score, fold), families)
        weight = fold.held_out.total_weight(search.n_classes, dtype)
        return scores._replace(tally=jax.tree.map(lambda a: a / weight, scores.tally))

    scores = lax.map(score_fold, (folds, trainings))
    fault = faults.first(
        _of_folds(folds, n),
        everything.fault,
        validators.of_options(
            blends=[grid.pooling, grid.shrinkage],
            penalties=jax.tree.leaves([grid.ridge, grid.smoothing]),
        ),
        target_checks(search.grid.target, everything.mean),
    )
    accuracy, loss = (
        faults.nan_if_faulty(
            fault, a.reshape(len(folds), -1)[:, np.argsort(order)].reshape(-1, *shape)
        )
        for a in scores.tally
    )
    return CrossValidation(
        accuracy=accuracy, log_loss=loss, fault=fault
    ), scores.ill_conditioned.any()


def _merge_all_but_each(parts: Moments) -> tuple[Moments, Moments]:
    """From a stack of moments, the whole, and the stack of all but one. Nothing is subtracted."""
    nothing = jax.tree.map(lambda a: jnp.zeros_like(a[0]), parts)
    running = functools.partial(
        lax.scan, lambda so_far, part: (so_far.merge(part), so_far), nothing
    )
    (everything, before), (_, after) = running(parts), running(parts, reverse=True)
    return everything, before.merge(after)


def _of_folds(folds: Array, n: int) -> Checks:
    """Whether each row number is in range and in one fold alone, so that no test row trains."""
    return faults.flag(
        _is_listed(folds, n).sum() != (folds.astype(jnp.int32) != -1).sum(), Status.BAD_FOLD
    )


def _is_listed(numbers: Array, n: int) -> Bool[Array, " n"]:
    numbers = numbers.astype(jnp.int32)
    return jnp.zeros(n, bool).at[jnp.where(numbers < 0, n, numbers)].set(True, mode="drop")


class _Candidate(NamedTuple):
    pooling: Array
    shrinkage: Array
    ridge: Array
    smoothing: Array | None


class _Fold(NamedTuple):
    training: Moments
    training_rows: Batch | None  # given if models may read them again
    held_out: Batch
    priors: PerClass | None
    target: Target
    ddof: ArrayLike


class _Scores(NamedTuple):
    tally: HeldOutScores
    ill_conditioned: Bool[Array, "*candidates"]


def _each_model(
    use: Callable[[Discriminant], Result], kind: Kind, fold: _Fold, family: _Candidate
) -> tuple[Result, Bool[Array, " candidates"]]:
    """``use`` of each candidate's model, and whether that is too near singular to be trusted."""

    task = task_of(kind, len(fold.training.weight))

    def one(candidate: _Candidate) -> tuple[Result, Array]:
        chosen = Regularisation(ddof=fold.ddof, target=fold.target, **candidate._asdict())
        with options(refine=fold.training_rows is not None):
            found = estimate(task, chosen, fold.training_rows, fold.training)
        # No refinement mends a class with a constant column, though it might name another cause.
        mendable = found.factors.fault[0] != Status.SINGULAR_CLASS.value
        return use(of_estimate(found, kind, fold.priors)), found.ill_conditioned & mendable

    return lax.map(jax.checkpoint(one), family)


def _tally_model(model: Discriminant, fold: _Fold) -> HeldOutScores:
    result = tally(predict_log_proba(model, fold.held_out.X), fold.held_out)
    return jax.tree.map(functools.partial(faults.nan_if_faulty, model.fault), result)


def _tally_by_models(kind: Kind, fold: _Fold, family: _Candidate) -> _Scores:
    return _Scores(*_each_model(functools.partial(_tally_model, fold=fold), kind, fold, family))


class _OnAxes(NamedTuple):
    """A candidate on its family's axes; or, if they do not serve it, its tally."""

    precisions: Float[Array, "k d"]
    offsets: Float[Array, " k"]
    served: Bool[Array, ""]
    own_tally: HeldOutScores


def _shared_axes(fold: _Fold, family: _Candidate) -> tuple[Array, Array]:
    """Each class's principal axes, as columns; and the matrix that takes rows to those axes.

    They are found in the units in which the target is spherical, or with no shrinkage the ridge.
    """
    moments = diagonal_of(fold.training)
    blend, _ = blend_of(moments, Regularisation(ddof=fold.ddof, pooling=family.pooling[0]))
    covariances = finite_or_zero(blend.covariances(fold.training.scatter))
    if (units := target_units(fold.target, moments)) is None:
        return (jnp.linalg.eigh(covariances).eigenvectors,) * 2
    deviations = jnp.where((family.shrinkage > 0).any(), jnp.sqrt(units), 1)
    scales = safe_divide(1.0, deviations)
    # A constant column gains no variance, so it must not mix with the directions that do.
    set_apart = from_diagonal((deviations == 0).astype(scales.dtype))
    standardised = covariances * scales[None, :, None] * scales[None, None] - set_apart[None]
    axes = jnp.linalg.eigh(finite_or_zero(standardised)).eigenvectors
    takes_part = jnp.arange(len(units)) >= (deviations == 0).sum()
    axes = jnp.where(takes_part[None, None], axes, 0)
    return axes * deviations[None, :, None], axes * scales[None, :, None]


def _tally_by_axes(fold: _Fold, family: _Candidate) -> _Scores:
    """:func:`_tally_by_models` for the quadratic kind, with the rows turned once for all.

    Adding a multiple of the identity leaves the eigenvectors as they are. But eigenvectors, unlike
    Cholesky factors, lose digits when columns differ in scale. A candidate that they do not
    diagonalise is scored by its own model.
    """
    axes, to_coordinates = _shared_axes(fold, family)

    def on_axes(model: Discriminant) -> _OnAxes:
        noise = rank.rounding_noise(model.structure.variances, model.means)
        precisions, aligned = jax.vmap(rank.precisions_on_axes)(
            model.structure.whitener_arrays(), axes, noise
        )
        offsets = log_priors(model) + model.structure.log_normaliser
        sound, nan = model.status == 0, jnp.full_like(offsets[0], jnp.nan)
        own_tally = lax.cond(
            worst_case(sound & ~aligned.all()),
            lambda: _tally_model(model, fold),
            lambda: HeldOutScores(nan, nan),
        )
        return _OnAxes(precisions, offsets, sound & aligned.all(), own_tally)

    each, ill_conditioned = _each_model(on_axes, "quadratic", fold, family)
    candidates = CandidatesOnAxes(
        means=fold.training.mean,
        axes=to_coordinates,
        precisions=each.precisions,
        offsets=each.offsets,
    )
    together = held_out_scores(candidates, fold.held_out)
    where_served = functools.partial(jnp.where, each.served)
    return _Scores(jax.tree.map(where_served, together, each.own_tally), ill_conditioned)
