"""What leaving out each feature does to a distance or to log-odds, for normals of any rank."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mvjax._src.core import checks, faults
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.status import Fault
from mvjax._src.linalg.structures import Covariances
from mvjax._src.models.gaussian.support import (
    Support,
    broken_constants,
    far_if_off,
    redundant_columns,
)
from mvjax._src.ops.feature_effects import Normals, feature_effects


def normals_of(means: Array, structure: Covariances, present: Array, fault: Fault) -> Normals:
    """The classes as the pass takes them. After a fault, its values and derivatives are NaN."""
    scales = structure.map_classes(
        lambda one, _: one.conditional_scales(), jnp.arange(len(structure))
    )
    scales = faults.nan_if_faulty(fault, scales)
    return Normals(means=means, covariances=structure, scales=scales, present=present)


def fall_in_distance(
    normals: Normals, support: Support | None, X: Array, labels: ArrayLike
) -> Float[Array, "*n d"]:
    """The effects on each point's distance to its class. ``support`` is None at full rank."""
    effects = _at_points(normals, X, labels=labels)
    if support is None:
        return effects
    effects = jnp.where(redundant_columns(support, X), 0 * effects, effects)
    marked = far_if_off(effects, jnp.nan, support, X, "error")  # ∞ − ∞
    is_off = jnp.isnan(marked) & ~jnp.isnan(effects)
    return jnp.where(is_off & broken_constants(support, X), jnp.inf, marked)


def fall_in_log_odds(
    normals: Normals, support: Support | None, X: Array, a: ArrayLike, b: ArrayLike
) -> Float[Array, "*n d"]:
    """The effects on each point's log-odds of a over b. ``support`` is None at full rank."""
    effects = _at_points(normals, X, a=a, b=b)
    if support is None:
        return effects
    if_redundant = far_if_off(0 * effects, jnp.nan, support, X, "error")
    return jnp.where(redundant_columns(support, X), if_redundant, effects)


def _at_points(normals: Normals, X: Array, **classes: ArrayLike) -> Float[Array, "*n d"]:
    """Run the pass. Each of ``classes`` is one class, or one for each point."""
    labels = []
    for name, given in classes.items():
        if given is None or isinstance(given, str):
            raise TypeError(f"{name} must hold classes' numbers, from 0; got {given!r}.")
        given = given if jnp.ndim(given) else jnp.full(X.shape[:-1], given)
        labels.append(checks.per_row(name, given, X).ravel())
    rows = X.reshape(-1, X.shape[-1])
    if rows.shape[0] == 0:
        return X.astype(working_dtype(X, normals))
    return feature_effects(normals, (rows, *labels)).reshape(X.shape)
