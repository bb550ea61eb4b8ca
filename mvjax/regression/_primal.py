"""The normal equations, and the one step that both refines them and turns them into QR.

Forming XᵀX squares the condition number. But its Cholesky factor is good enough to whiten the
rows, roughly, and the moments of the whitened rows and the residuals are well conditioned. Solving
again from those corrects the first solution. One such pass is iterative refinement; two are the
shifted Cholesky QR factorisation of Fukaya et al. (2020), as accurate as Householder's. Every pass
yields moments, so each is blocked, sharded, streamed and differentiated like any other.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from mvjax._core import checks
from mvjax._core.compiled import compiled
from mvjax._core.transforms import worst_case
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, from_diagonal, matmul, safe_divide
from mvjax._linalg.cholesky import solve, whitener_of
from mvjax._passes.class_sums import Frame
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, summarise, totals_of
from mvjax.regression._model import Regression, fault_of


class Stage(NamedTuple):
    """A solution so far, and what the next pass needs to improve it."""

    model: Regression
    basis: Float[Array, "d d"]  # whitens the rows, roughly, and drops no column
    rounding: Float[Array, " d"]  # the deviation that rounding puts in each column's values
    units: Float[Array, " d"]  # the scales in which redundant columns share a coefficient
    doubtful: Bool[Array, ""]  # whether another pass could add digits
    unresolved: Bool[Array, ""]  # whether this pass's equations were too ill-conditioned to trust


@compiled("n_targets", "intercept")
def first_stage(moments: Moments, n_targets: int, ridge: ArrayLike, intercept: bool) -> Stage:
    """Solve from the moments of the rows with their targets appended."""
    d = len(moments.mean) - n_targets
    (ridge,) = checks.scalars(moments.mean, ridge=ridge)
    second = second_moments(moments, intercept)
    mean = moments.mean if intercept else jnp.zeros_like(moments.mean)
    gram = second[:d, :d] + safe_divide(ridge, moments.weight) * jnp.eye(d, dtype=mean.dtype)
    variance, total = diagonal(gram), diagonal(second)[d:]
    noise = rank.rounding_noise(variance, mean[:d])
    varying = variance > noise
    start = Regression(
        coef=jnp.zeros_like(second[:d, d:]),
        intercept=mean[d:],
        centre=mean[:d],
        level=mean[d:],
        whitener=None,
        rank=jnp.int32(0),
        condition=jnp.ones_like(ridge),
        count=moments.count,
        weight=moments.weight,
        residual_ss=moments.weight * total,
        total_ss=moments.weight * total,
        ridge=ridge,
        has_intercept=intercept,
        fault=fault_of(moments, ridge),
    )
    eps = float(jnp.finfo(mean.dtype).eps)
    rounding = lax.stop_gradient(eps * jnp.hypot(mean[:d], jnp.sqrt(16 * d * jnp.abs(variance))))
    units = jnp.sqrt(jnp.where(varying, variance, noise / eps**2))
    shift = totals_of(moments).mean.error if intercept else mean
    stage = _solve(start, None, second, shift, gram, second[:d, d:], noise, rounding, units)
    model = stage.model
    doubtful = (
        (model.condition > 100)
        | (model.rank < varying.sum(dtype=jnp.int32))
        | (model.residual_ss < 1e-4 * model.total_ss).any()  # it came from a difference
    )
    return stage._replace(doubtful=doubtful & (model.status == 0))


def residual_moments(stage: Stage, rows: Batch | HostBatch) -> Moments:
    """The moments of the rows in the stage's basis, with its residuals appended."""
    # The next stage's result does not depend on these three, so derivatives may hold them fixed.
    basis, coef, level = lax.stop_gradient((stage.basis, stage.model.coef, stage.model.level))
    frame = Frame(origins=stage.model.centre[None], bases=basis[None], coef=coef, level=level)
    return summarise(rows, frame=frame)


@compiled()
def next_stage(stage: Stage, moments: Moments) -> Stage:
    """Correct ``stage`` from its :func:`residual_moments`."""
    basis, coef, level = lax.stop_gradient((stage.basis, stage.model.coef, stage.model.level))
    model, d = stage.model.replace(coef=coef, level=level), len(basis)
    second = second_moments(moments, model.has_intercept)
    penalised = safe_divide(model.ridge, moments.weight) * basis
    gram = second[:d, :d] + matmul(penalised, basis.T)
    blur = basis * stage.rounding[None]
    noise = from_diagonal(rank.rounding_noise(diagonal(gram), 0 * stage.rounding))
    noise += matmul(blur, blur.T)
    shift = moments.mean if model.has_intercept else jnp.zeros_like(moments.mean)
    target = second[:d, d:] - matmul(penalised, coef)
    return _solve(model, basis, second, shift, gram, target, noise, stage.rounding, stage.units)


def second_moments(moments: Moments, intercept: bool) -> Array:
    """Mean products: about the mean if there is an intercept, and else about the origin."""
    covariance = safe_divide(moments.scatter, moments.weight)
    return covariance if intercept else covariance + moments.mean[:, None] * moments.mean[None]


def _solve(
    model: Regression,
    basis: Array | None,
    second: Array,
    shift: Array,
    gram: Array,
    target: Array,
    noise: Array,
    rounding: Array,
    units: Array,
) -> Stage:
    """Add the solution of ``gram @ step = target``, which is posed in ``basis``, to ``model``."""
    d = len(gram)

    def to_columns(functionals: Array) -> Array:
        return functionals if basis is None else matmul(functionals, basis)

    kept, probe = rank.independent_columns(gram, noise)
    whitener = whitener_of(gram, kept)
    step = solve(whitener, target)
    explained = (step * (2 * second[:d, d:] - matmul(second[:d, :d], step))).sum(0)
    target_variance = diagonal(second)[d:]

    def share(coef: Array, columns: Array) -> tuple[Array, Array]:
        null = jnp.eye(d, dtype=gram.dtype) - solve(whitener, gram).T
        both = _least_norm(jnp.concatenate([coef, columns.T], 1), to_columns(null), kept, units)
        return both[:, :-d], both[:, -d:].T

    solution = model.coef + to_columns(step.T).T, to_columns(whitener)
    coef, columns = lax.cond(worst_case(~kept.all()), share, lambda *same: same, *solution)
    level = model.level + shift[d:] - matmul(shift[:d], step)

    # A column dropped for want of precision, and not for being redundant, leaves its own equation
    # unsatisfied.
    variance, blur = jnp.abs(diagonal(gram)), rank.resolution(d, gram.dtype)
    condition = lax.stop_gradient(rank.noise_share(whitener, variance).max())
    unmet = jnp.square(matmul(probe, target - matmul(gram, step)))
    unmet *= rank.noise_share(probe, variance)[:, None]
    unresolved = (~kept[:, None] & (unmet > target_variance[None])).any()
    unresolved |= ~(blur / 8 * condition <= float(jnp.finfo(gram.dtype).eps) ** (1 / 3))
    unresolved |= ~jnp.isfinite(probe).all()
    model = model.replace(
        coef=coef,
        intercept=level - matmul(model.centre, coef),
        level=level,
        whitener=columns,
        rank=kept.sum(dtype=jnp.int32),
        condition=jnp.maximum(model.condition, condition),
        residual_ss=model.weight * jnp.maximum(target_variance - explained, 0),
    )
    return Stage(model, to_columns(probe), rounding, units, jnp.array(False), unresolved)


def _least_norm(vectors: Array, null: Array, kept: Array, units: Array) -> Array:
    """``vectors`` less their parts along the dropped rows of ``null``, measured in ``units``."""
    null = null * units[None]
    null = jnp.where(kept[:, None], 0, safe_divide(null, lax.stop_gradient(jnp.abs(null).max(1))))
    null = matmul(whitener_of(matmul(null, null.T), ~kept), null)
    return vectors - matmul(null.T, matmul(null, vectors * units[:, None])) / units[:, None]
