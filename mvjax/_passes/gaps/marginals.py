"""Score each row on the features that it has."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._core.dtypes import epsilon, promote
from mvjax._core.records import Struct, static
from mvjax._linalg.arithmetic import diagonal, from_diagonal, matmul
from mvjax._linalg.structures import Covariances, Diagonal, Full
from mvjax._passes.dispatch import Pass
from mvjax._passes.distances import Classes
from mvjax._passes.gaps.conditioning import Gaps, complete, condition, visit_by_gap_count
from mvjax._passes.outputs import from_scores
from mvjax._rows.batch import Batch
from mvjax._rows.blocks import map_blocks
from mvjax._rows.config import XlaConfig


class Marginals(Struct):
    """Classes to score as the distances pass does, over each row's observed features alone.

    Attributes:
        normalised: Whether to add −½ log|2πΣ| of those features, which differs from row to row.
        null_space: The directions in which singular covariances have no variance, as rows. A gap
            is filled so as to keep the row near zero along them: from its twin, for example.
    """

    classes: Classes
    null_space: Float[Array, "d d"] | None = None
    normalised: bool = static()


def reference(marginals: Marginals, X: Float[Array, "n d"]) -> Array:
    """The output of every row's scores, for covariances of full rank."""
    classes, covariances = marginals.classes, marginals.classes.covariances
    is_full = isinstance(covariances, Full)
    matrices = covariances.matrices if is_full else from_diagonal(covariances.variances)  # type: ignore[attr-defined]

    def score(x: Array, mean: Array, covariance: Array) -> Array:
        seen = ~jnp.isnan(x)
        u, unit = jnp.where(seen, x - mean, 0), jnp.eye(len(x), dtype=x.dtype) / (2 * jnp.pi)
        covariance = jnp.where(seen[:, None] & seen[None], covariance, unit)
        log_det = jnp.linalg.slogdet(2 * jnp.pi * covariance)[1] if marginals.normalised else 0
        return -(matmul(u, jnp.linalg.solve(covariance, u)) + log_det) / 2

    matrices = jnp.broadcast_to(matrices, (len(classes.means), *matrices.shape[1:]))
    scores = jax.vmap(jax.vmap(score, (None, 0, 0)), (0, None, None))(X, classes.means, matrices)
    return from_scores(classes.offsets[None] + scores, classes.output)


def run_xla(marginals: Marginals, X: Array, config: XlaConfig) -> Array:
    """Score ``X`` a block at a time."""
    entries, covariances = marginals.classes.means.size, marginals.classes.covariances
    if isinstance(covariances, Diagonal):
        score = functools.partial(_score_independent, config=config)
        return map_blocks(score, marginals, X, config.block_rows(entries))
    precisions = covariances.map_classes(lambda one, _: one.precision(), None, len(covariances))
    null_precision = jnp.zeros_like(precisions[0])
    if (null := marginals.null_space) is not None:
        null_precision = matmul(null.T, null) / _null_variance(null)
    precisions += null_precision[None]
    # A column that is left out has no precision of its own. This one lets its gaps cost nothing.
    precisions += from_diagonal(2 * jnp.pi * (diagonal(precisions) == 0).astype(precisions.dtype))
    return visit_by_gap_count(
        functools.partial(_score_correlated, config=config),
        _Precisions(marginals, precisions, null_precision),
        Batch(X),
        config,
        width=entries // len(covariances),
        sums=False,
    )


class _Precisions(NamedTuple):
    """Each covariance's precision, and the part of it that stands in for null directions."""

    marginals: Marginals
    whole: Float[Array, "#k d d"]
    null: Float[Array, "d d"]


def _null_variance(like: Array) -> float:
    """The variance lent to null directions, which balances its bias against rounding."""
    return epsilon(like) ** 0.5


def _score_independent(marginals: Marginals, x: Array, config: XlaConfig) -> Array:
    classes, x = promote(marginals.classes, x)
    assert isinstance(classes.covariances, Diagonal)
    seen = ~jnp.isnan(x)
    u = jnp.where(seen[:, None], x[:, None] - classes.means[None], 0)
    scores = classes.offsets[None] - jnp.square(u * classes.covariances.scales[None]).sum(2) / 2
    if marginals.normalised:
        scores += matmul(seen.astype(x.dtype), classes.covariances.log_normaliser_by_column().T)
    return from_scores(scores, classes.output, config)


def _score_correlated(operands: _Precisions, batch: Batch, gaps: Gaps, config: XlaConfig) -> Array:
    null_variance = _null_variance(operands.null)
    (marginals, precisions, null_precision), x = promote(operands, batch.X)
    classes = marginals.classes

    def under(covariance: Covariances, own: tuple[Array, Array]) -> Float[Array, "classes n"]:
        """The scores of the classes that have this covariance."""
        means, precision = own
        given = condition(precision, gaps)
        whitened = jax.vmap(lambda m: covariance.whiten(complete(x, m, precision, given, gaps)))
        scores = -jnp.square(whitened(means)).sum(2) / 2
        if marginals.normalised:
            # A null direction that a gap takes up is no part of the density: undo its term.
            taken_up = jnp.round((given.covariance * gaps.block_of(null_precision)).sum((0, 1)))
            log_det = given.log_det + taken_up * math.log(2 * math.pi * null_variance)
            scores += (covariance.log_normaliser - log_det / 2)[None]
        return scores

    means = classes.means.reshape(len(precisions), -1, x.shape[1])
    scores = classes.covariances.map_classes(under, (means, precisions))
    scores = scores.reshape(len(classes.means), -1).T
    return from_scores(classes.offsets[None] + scores, classes.output, config)


marginals = Pass("marginals", reference, run_xla)
