"""Small formulas that turn mvjax's inputs and results into those that scikit-learn defines."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.models.discriminant.kinds import moments_needed
from mvjax.discriminant import Discriminant
from mvjax.moments import Moments, total

Norm = Literal["frobenius", "spectral"]


@compiled()
def binarize(X: NumpyOrJax, threshold: float | None) -> NumpyOrJax:
    """1 above ``threshold`` and 0 elsewhere. Values that are not finite stay, to be reported."""
    if threshold is None:
        return X
    X = X.astype(working_dtype(X))
    return jnp.where(jnp.isfinite(X), (jnp.asarray(threshold, X.dtype) < X).astype(X.dtype), X)


def matrix_norm(matrix: np.ndarray, norm: Norm, *, scaled: bool, squared: bool) -> float:
    """The norm of a d × d matrix. If ``scaled``, its square is divided by d."""
    size = np.linalg.norm(matrix, 2 if norm == "spectral" else "fro") / len(matrix) ** (scaled / 2)
    return float(size**2 if squared else size)


def with_covariances(moments: Moments, covariances: list[np.ndarray]) -> Moments:
    """The class ``moments``, changed so that their covariances are those given."""
    stack = jnp.array(covariances, moments.mean.dtype)
    return moments.replace(scatter=moments.weight[:, None, None] * stack)


@jax.jit
def smoothed(moments: Moments, share: float | None) -> tuple[Moments, jax.Array]:
    """Diagonal class ``moments`` with naive Bayes's ε added to each variance, and ε by column.

    ε is ``share`` of the largest overall variance. With None it is 1e-9 of that, but at most 1e-4
    of the column's own, so that a column in large units cannot drown the others.
    """
    variances = total(moments).variance()
    if share is None:
        added = jnp.minimum(1e-9 * variances.max(), 1e-4 * variances)
    else:
        added = jnp.full_like(variances, jnp.asarray(share, variances.dtype) * variances.max())
    return moments.replace(scatter=moments.scatter + moments.weight[:, None] * added[None]), added


def principal_variances(model: Discriminant) -> list[jax.Array]:
    """The eigenvalues of each class's covariance, largest first."""
    return list(jnp.linalg.eigvalsh(model.covariances)[:, ::-1])


def class_eigenvectors(model: Discriminant) -> list[jax.Array]:
    """The eigenvectors of each class's covariance, as columns, largest eigenvalue first."""
    return list(jnp.linalg.eigh(model.covariances)[1][..., ::-1])


def quadratic_score_shift(model: Discriminant) -> float:
    """(d/2)·log 2π, with d the rank: the constant that scikit-learn's quadratic scores omit."""
    return int(model.structure.rank[0]) * math.log(2 * math.pi) / 2


def centroid_score_shift(priors: np.ndarray) -> float:
    """log Σ P(k)²: what scikit-learn's centroid scores gain by not normalising squared priors."""
    return np.log(np.square(priors).sum())


def precisions(model: Discriminant) -> jax.Array:
    """The inverse of each covariance: matrices, or their diagonals for the diagonal kinds."""
    whiteners = model.whiteners
    return whiteners**2 if moments_needed(model.kind).diagonal else matmul(whiteners.mT, whiteners)


def precision_factors(model: Discriminant) -> jax.Array:
    """The upper triangles U, or the diagonals, with U Uᵀ each covariance's inverse."""
    return model.whiteners if moments_needed(model.kind).diagonal else model.whiteners.mT


def are_precisions(precisions: NumbersLike, *, matrices: bool) -> bool:
    """Whether these are symmetric positive-definite ``matrices``, or else positive numbers."""
    given = np.asarray(precisions, float)
    if not matrices:
        return bool((given > 0).all())
    try:
        scales = np.linalg.norm(np.linalg.cholesky(given), axis=-1)
    except np.linalg.LinAlgError:
        return False
    return bool((abs(given - given.mT) <= 1e-3 * scales[..., None] * scales[..., None, :]).all())


def mixture_covariances(precisions: NumbersLike, covariance_type: str, d: int) -> np.ndarray:
    """The covariances for a mixture's ``precisions_init``, with d variances for a spherical one."""
    given = np.asarray(precisions, float)
    if covariance_type in ("full", "tied"):
        return np.linalg.inv(given)
    return 1 / given if covariance_type == "diag" else np.outer(1 / given, np.ones(d))
