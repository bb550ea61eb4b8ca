"""Ridge regression for many penalties at once, with exact leave-one-out error."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree, Real

from mvjax._core import checks, options, status
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import refine_if, staged
from mvjax._core.dtypes import epsilon, working_dtype
from mvjax._core.records import Record, Struct, static
from mvjax._core.status import Fault, Status
from mvjax._core.transforms import differentiate_as
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, einsum, matmul, safe_divide
from mvjax._linalg.cholesky import inverse_cholesky
from mvjax._linalg.lapack import finite_or_zero
from mvjax._passes.leave_one_out import RidgeFits, left_out_errors
from mvjax._rows.batch import Batch
from mvjax.moments import Moments, about_origin, summarise
from mvjax.regression._dual import filled_gram, unweighted
from mvjax.regression._fit import solve
from mvjax.regression._model import Targets, checked_batch


class RidgePath(Record):
    """A solution for each ridge.

    Attributes:
        loo_error: The weighted mean squared error of predicting each row from the others. A weight
            counts copies, so one copy is left out, or the whole row if its weight is under 1.
    """

    ridges: Float[Array, " r"]
    coef: Float[Array, "r d *t"]
    intercept: Float[Array, "r *t"]
    loo_error: Float[Array, "r *t"]


@staged("intercept")
def ridge_path(
    X: Rows,
    y: Targets,
    ridges: Real[ArrayLike, " r"],
    *,
    weights: Weights = None,
    intercept: bool = True,
) -> RidgePath:
    """Fit every one of the positive ``ridges``, from one factorisation and two passes.

    Ridges too small for that, beside nearly dependent columns, take more of each.

    Args:
        X, y, weights, intercept: As in :func:`fit`.
        ridges: A vector of positive penalties.

    Returns:
        The coefficients and the leave-one-out error of each.

    >>> path = mv.regression.ridge_path(X[:, :3], X[:, 3], [0.1, 10.0, 1000.0])
    >>> int(path.loo_error.argmin())
    0
    """
    rows = checked_batch(X, y, weights)
    if np.ndim(ridges) != 1 or np.size(ridges) == 0:
        raise ValueError(f"ridges must be a vector of one or more; got shape {np.shape(ridges)}.")
    shape = np.size(ridges), rows.X.shape[1], np.size(y) // len(rows.X)
    checks.size_limit("The coefficients", shape, working_dtype(rows.X), "Use fewer ridges")
    problem = _Problem(rows=rows, ridges=jnp.asarray(ridges), intercept=intercept)
    solutions, doubtful = _solve(problem)
    if options.current().refine:
        solutions = refine_if(doubtful, _solve_again, solutions, problem)
    return _finish(solutions, problem, np.ndim(y) == 1)


class _Problem(Struct):
    rows: Batch
    ridges: Float[Array, " r"]
    intercept: bool = static()

    @property
    def is_dual(self) -> bool:
        n, d = self.rows.X.shape
        return n < d

    @property
    def float_ridges(self) -> Float[Array, " r"]:
        return self.ridges.astype(working_dtype(self.rows.X, self.rows.targets))


class _Solutions(NamedTuple):
    moments: Moments
    coef: Float[Array, "r d t"]
    errors: Float[Array, "r t"]
    fault: Fault


@jax.jit
def _solve(problem: _Problem) -> tuple[_Solutions, Bool[Array, ""]]:
    """All solutions from one eigendecomposition, and whether any ridge is too small for it."""
    ridges = problem.float_ridges
    moments, coef, errors = (_dual if problem.is_dual else _primal)(
        problem.rows, ridges, problem.intercept
    )
    fault = status.first(
        moments.fault,
        status.flag(moments.count < 2, Status.TOO_FEW_ROWS),
        status.flag(~((ridges > 0) & (ridges < jnp.inf)), Status.BAD_PENALTY),
    )
    return _Solutions(moments, coef, errors, fault), jnp.isnan(errors).any() & (fault[0] == 0)


@jax.jit
def _solve_again(first: _Solutions, problem: _Problem) -> _Solutions:
    """Each solution as :func:`fit` would find it, with no digit lost to squaring the rows."""
    if problem.is_dual:
        coef, errors = _dual_by_svd(problem.rows, problem.float_ridges, problem.intercept)
        return first._replace(coef=coef, errors=errors)

    def one(ridge: Array) -> tuple[Array, Array, Fault]:
        t = first.errors.shape[1]
        model, _ = solve(first.moments, problem.rows, t, ridge, problem.intercept)
        assert model.whitener is not None
        fits = RidgeFits(
            basis=model.whitener,
            gains=jnp.ones_like(model.centre)[None],
            coef=model.coef[None],
            centre=model.centre,
            level=model.level,
            intercept_leverage=jnp.full_like(model.weight, problem.intercept),
            weight=model.weight,
        )
        return model.coef, left_out_errors(fits, problem.rows)[0], model.fault

    coef, errors, faults = lax.map(jax.checkpoint(one), problem.float_ridges)
    return _Solutions(
        first.moments, coef, errors, status.first(first.fault, faults[faults[:, 0].argmax()])
    )


@functools.partial(jax.jit, static_argnames="vector")
def _finish(solutions: _Solutions, problem: _Problem, vector: bool) -> RidgePath:
    d, mean = solutions.coef.shape[1], solutions.moments.mean * float(problem.intercept)
    cause = Status.ILL_CONDITIONED if options.current().refine else Status.UNRESOLVED
    lost = status.flag(jnp.isnan(solutions.errors), cause)
    fault = status.first(solutions.fault, lost)
    intercept = mean[None, d:] - einsum("d,rdt->rt", mean[:d], solutions.coef)
    coef, intercept, errors = (
        status.nan_if_faulty(fault, a[..., 0] if vector else a)
        for a in (solutions.coef, intercept, solutions.errors)
    )
    return RidgePath(
        ridges=problem.float_ridges, coef=coef, intercept=intercept, loo_error=errors, fault=fault
    )


def _primal(rows: Batch, ridges: Array, intercept: bool) -> tuple[Moments, Array, Array]:
    d, moments = rows.X.shape[1], summarise(rows)
    about = moments if intercept else about_origin(moments)
    second, mean = safe_divide(about.scatter, about.weight), about.mean

    def evaluate(basis: Array, gains: Array, _: Array, problem: PyTree) -> tuple[Array, Array]:
        cross, mean, weight, rows = problem
        coef = einsum("ed,re,et->rdt", basis, gains, matmul(basis, cross))
        fits = RidgeFits(
            basis=basis,
            gains=gains,
            coef=coef,
            centre=mean[:d],
            level=mean[d:],
            intercept_leverage=jnp.full_like(weight, intercept),
            weight=weight,
        )
        return coef, left_out_errors(fits, rows)

    problem = second[:d, d:], mean, moments.weight, rows
    coef, errors = _along(evaluate, second[:d, :d], safe_divide(ridges, moments.weight), problem)
    return moments, coef, errors


def _dual(rows: Batch, ridges: Array, intercept: bool) -> tuple[Moments, Array, Array]:
    moments, _, root, A, B, ones = unweighted(rows, intercept)
    gram, size = filled_gram(A, root, ones)

    def evaluate(basis: Array, gains: Array, ridges: Array, problem: PyTree) -> tuple[Array, Array]:
        # With G the inverse, residuals are ridge·GB, and 1 − leverage is ridge·diag G: no
        # difference is taken, though the fit all but interpolates.
        A, B, ones, size, copies, weight = problem
        dual = einsum("en,re,et->rnt", basis, gains, matmul(basis, B))
        inverse = matmul(gains, jnp.square(basis)) - jnp.outer(1 / (size + ridges), ones**2)
        kept = (copies - 1)[None] + ridges[:, None] * inverse
        left_out = dual * safe_divide(jnp.outer(ridges, copies), kept)[..., None]
        return einsum("nd,rnt->rdt", A, dual), jnp.square(left_out).sum(1) / weight

    problem = A, B, ones, size, jnp.where(root > 1, root**2, 1), moments.weight
    coef, errors = _along(evaluate, gram, ridges, problem)
    return moments, coef, errors


def _dual_by_svd(rows: Batch, ridges: Array, intercept: bool) -> tuple[Array, Array]:
    """The coefficients and errors of :func:`_dual`, from the singular values of the rows."""
    moments, _, root, A, B, ones = unweighted(rows, intercept)
    left, values, right = jnp.linalg.svd(finite_or_zero(A), full_matrices=False)
    values = jnp.where(values > rank.resolution(A) / 2 * values[0], values, 0)
    gains, turned = 1 / (values[None] ** 2 + ridges[:, None]), matmul(left.T, B)
    coef = einsum("ed,re,et->rdt", right, values[None] * gains, turned)
    # Centring took a direction out of the rows, which is no part of their residuals.
    left -= jnp.outer(ones, matmul(ones, left))
    unfitted, copies = ridges[:, None] * gains, jnp.where(root > 1, root**2, 1)
    residuals = einsum("ne,re,et->rnt", left, unfitted, matmul(left.T, B))
    kept = (copies - 1)[None] + matmul(unfitted, jnp.square(left).T)
    left_out = residuals * safe_divide(jnp.broadcast_to(copies[None], kept.shape), kept)[..., None]
    return coef, jnp.square(jnp.where(root[None, :, None] > 0, left_out, 0)).sum(1) / moments.weight


def _along(
    evaluate: Callable[..., PyTree], matrix: Array, penalties: Array, problem: PyTree
) -> PyTree:
    """``evaluate(basis, gains, ...)``, where (matrix + penalty·I)⁻¹ = basisᵀ diag(gains) basis."""

    def whitener(matrix: Array, penalty: Array) -> Array:
        result = inverse_cholesky(matrix + penalty * jnp.eye(len(matrix), dtype=matrix.dtype))
        return jnp.where(jnp.isfinite(result).all(), result, 0)

    def together(matrix: Array, penalties: Array, problem: PyTree) -> PyTree:
        # Whitening at a middle penalty first keeps the eigenvalues accurate whatever the units.
        middle = jnp.sqrt(penalties.min()) * jnp.sqrt(penalties.max())
        rough = whitener(matrix, middle)
        values, axes = jnp.linalg.eigh(matmul(rough, rough.T))
        basis = matmul(axes.T, rough)
        gains = 1 / (1 + (penalties - middle)[:, None] * values[None])
        variance = diagonal(matrix) + middle
        blur = gains * rank.noise_share(basis, rank.rounding_noise(variance, 0 * variance))[None]
        # The eigenvalues are good to eps of the largest, which tells most far from the middle.
        blur += gains * (epsilon(values) * (1 + jnp.abs(penalties - middle) * values[-1]))[:, None]
        usable = ((gains > 0) & (values[-1] > 0) & (blur < rank.tolerable_share(blur))).all(
            1, keepdims=True
        )
        coef, errors = evaluate(basis, jnp.where(usable, gains, 0), penalties, problem)
        return coef, jnp.where(usable, errors, jnp.nan)

    def one_by_one(_: PyTree, matrix: Array, penalties: Array, problem: PyTree) -> PyTree:
        # Eigenvectors have no derivative where eigenvalues tie, but each solution does.
        def one(penalty: Array) -> PyTree:
            gains = jnp.ones_like(matrix[:1])
            result = evaluate(whitener(matrix, penalty), gains, penalty[None], problem)
            return jax.tree.map(lambda a: a[0], result)

        return lax.map(jax.checkpoint(one), penalties)

    return differentiate_as(together, one_by_one)(matrix, penalties, problem)
