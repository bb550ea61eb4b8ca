"""What the feature_effects pass takes, and what it computes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.structures import Covariances

LabelledRows = tuple[Array, ...]
"""``(X, a)`` for the fall in the distance to class a; ``(X, a, b)`` for that in the log-odds."""


class Normals(Struct):
    """The classes that rows are explained by. A row of no class, or that is not finite, gets NaN.

    Attributes:
        scales: √Pⱼⱼ for each covariance; 0 for a column that is left out.
        present: Whether each class can be asked for.
        inner_product: Whether class k scores a row as mₖᵀx, and not by its density.
    """

    means: Float[Array, "k d"]
    covariances: Covariances
    scales: Float[Array, "#k d"]
    present: Bool[Array, " k"]
    inner_product: bool = static(default=False)


def run(normals: Normals, rows: LabelledRows) -> Float[Array, "n d"]:
    """The effects for finite rows of classes that are present, under covariances of full rank."""

    def of_class(x: Array, label: Array) -> tuple[Array, Array]:
        own = label % len(normals.covariances)
        solved = normals.covariances.of_class(own).solve((x - normals.means[label])[None])[0]
        return jnp.square(solved / normals.scales[own]), jnp.log(normals.scales[own])

    X, *labels = rows
    each = [jax.vmap(of_class)(X, label) for label in labels]
    if len(each) == 1:
        return each[0][0]
    if normals.inner_product:
        return (normals.means[labels[0]] - normals.means[labels[1]]) * X
    return jnp.subtract(*(log_scale - squared / 2 for squared, log_scale in each))
