"""Exact leave-one-out posteriors, by rank-one updates of one fit."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax import _checks, _posterior, _status
from mvjax import moments as _moments
from mvjax._checks import Labels, PerClass, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import linalg
from mvjax._kernels.blocks import defuse, map_rows
from mvjax._kernels.distances import block_distances, distance_blocks
from mvjax._kernels.products import divide, log
from mvjax.discriminant._model import from_moments
from mvjax.moments._algebra import freedom_of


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
        model, weight, freedoms, ddof, blur, apart = params
        x, y, w = rows
        y = jnp.clip(y.astype(jnp.int32), 0, n_classes - 1)
        tame = defuse(x, w)
        distance = block_distances(tame, model.means, model.whiteners)
        own = jax.nn.one_hot(y, n_classes, dtype=bool)
        to_own = jnp.where(own, distance, 0).sum(1, keepdims=True)

        # Removing weight a moves the mean, so that x − m grows by `stretch`, and takes
        # a·stretch·(x − m)(x − m)ᵀ from the scatter: a share `leverage` of it in that direction.
        removed = (
            jnp.ones_like(to_own) if w is None else jnp.minimum(w, 1).astype(weight.dtype)[:, None]
        )
        left = weight[y][:, None] - removed
        stretch = divide(weight[y][:, None], left)
        freedom = freedoms.sum() if shared else freedoms[y][:, None]
        ratio = divide(freedom - removed + jnp.where((left <= 0) & (removed > 0), ddof, 0), freedom)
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
        usable &= (tame == x).all(1, keepdims=True)
        return _status.spoil(model.fault, jnp.where(usable, _posterior.log_proba(scores), jnp.nan))

    apart = block_distances(model.means, model.means, model.whiteners) if shared else None
    params = model, moments.weight, freedom_of(moments, ddof), ddof, blur, apart
    return map_rows(block, params, (X, y, weights), distance_blocks(model.means, model.whiteners))
