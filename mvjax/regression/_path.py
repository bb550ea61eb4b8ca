"""Ridge regression for many penalties at once, with exact leave-one-out error."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree, Real

from mvjax._core import status
from mvjax._core.checks import Rows, Weights
from mvjax._core.compiled import compiled
from mvjax._core.dtypes import working_dtype
from mvjax._core.records import Record
from mvjax._core.status import Status
from mvjax._core.transforms import differentiate_as
from mvjax._linalg import rank
from mvjax._linalg.arithmetic import diagonal, einsum, matmul, safe_divide
from mvjax._linalg.cholesky import inverse_cholesky
from mvjax._passes.leave_one_out import RidgeFits, left_out_errors
from mvjax._rows.batch import Batch
from mvjax.moments import Moments, summarise
from mvjax.regression._dual import filled_gram, unweighted
from mvjax.regression._model import Targets, checked_batch
from mvjax.regression._primal import second_moments


class RidgePath(Record):
    """A solution for each ridge. One too small to resolve at this precision has NaNs.

    Attributes:
        loo_error: The weighted mean squared error of predicting each row from the others. A weight
            counts copies, so one copy is left out, or the whole row if its weight is under 1.
    """

    ridges: Float[Array, " r"]
    coef: Float[Array, "r d *t"]
    intercept: Float[Array, "r *t"]
    loo_error: Float[Array, "r *t"]


@compiled("intercept")
def ridge_path(
    X: Rows,
    y: Targets,
    ridges: Real[ArrayLike, " r"],
    *,
    weights: Weights = None,
    intercept: bool = True,
) -> RidgePath:
    """Fit every one of the positive ``ridges``, from one factorisation and two passes.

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
    dtype = working_dtype(rows.X, rows.targets)
    ridges = jnp.asarray(ridges, dtype)
    if ridges.ndim != 1 or ridges.size == 0:
        raise ValueError(f"ridges must be a vector of one or more; got shape {ridges.shape}.")
    n, d = rows.X.shape
    moments, coef, errors = (_dual if n < d else _primal)(rows, ridges, intercept)
    mean = moments.mean * float(intercept)
    fault = status.first(
        moments.fault,
        status.flag(moments.count < 2, Status.TOO_FEW_ROWS),
        status.flag(~((ridges > 0) & (ridges < jnp.inf)), Status.BAD_PENALTY),
        status.flag(jnp.isnan(errors).all(), Status.ILL_CONDITIONED),
    )
    coef, offset, errors = (
        status.nan_if_faulty(fault, a[..., 0] if jnp.ndim(y) == 1 else a)
        for a in (coef, mean[None, d:] - einsum("d,rdt->rt", mean[:d], coef), errors)
    )
    return RidgePath(ridges=ridges, coef=coef, intercept=offset, loo_error=errors, fault=fault)


def _primal(rows: Batch, ridges: Array, intercept: bool) -> tuple[Moments, Array, Array]:
    d, moments = rows.X.shape[1], summarise(rows)
    second, mean = second_moments(moments, intercept), moments.mean * float(intercept)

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


def _along(
    evaluate: Callable[..., PyTree], matrix: Array, penalties: Array, problem: PyTree
) -> PyTree:
    """``evaluate(basis, gains, ...)``, where (matrix + penalty·I)⁻¹ = basisᵀ diag(gains) basis."""

    def whitener(matrix: Array, penalty: Array) -> Array:
        return inverse_cholesky(matrix + penalty * jnp.eye(len(matrix), dtype=matrix.dtype))

    def together(matrix: Array, penalties: Array, problem: PyTree) -> PyTree:
        # Whitening at a middle penalty first keeps the eigenvalues accurate whatever the units.
        middle = jnp.sqrt(penalties.min()) * jnp.sqrt(penalties.max())
        rough = whitener(matrix, middle)
        values, axes = jnp.linalg.eigh(matmul(rough, rough.T))
        basis = matmul(axes.T, rough)
        gains = 1 / (1 + (penalties - middle)[:, None] * values[None])
        variance = diagonal(matrix) + middle
        blur = gains * rank.noise_share(basis, rank.rounding_noise(variance, 0 * variance))[None]
        usable = ((gains > 0) & (blur < 0.1)).all(1, keepdims=True)
        return evaluate(basis, jnp.where(usable, gains, jnp.nan), penalties, problem)

    def one_by_one(_: PyTree, matrix: Array, penalties: Array, problem: PyTree) -> PyTree:
        # Eigenvectors have no derivative where eigenvalues tie, but each solution does.
        def one(penalty: Array) -> PyTree:
            gains = jnp.ones_like(matrix[:1])
            result = evaluate(whitener(matrix, penalty), gains, penalty[None], problem)
            return jax.tree.map(lambda a: a[0], result)

        return lax.map(jax.checkpoint(one), penalties)

    return differentiate_as(together, one_by_one)(matrix, penalties, problem)
