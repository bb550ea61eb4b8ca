"""The distances pass on a CPU's vector units."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core.dtypes import cast_floats, epsilon, working_dtype
from mvjax._src.linalg.structures import Diagonal, Full
from mvjax._src.native.calls import Model
from mvjax._src.ops.distances.reference import Classes
from mvjax._src.ops.distances.shared import CANCELLATION, robust_centre
from mvjax._src.ops.runtime import cpu_kernels


def run(classes: Classes, X: Array, config: str) -> Array:
    """Subtract each mean from each row; or under a shared covariance, use the classes' slopes."""
    classes = cast_floats(classes, working_dtype(classes, X))
    if not classes.share_a_covariance:
        return cpu_kernels.score(config, X, Model(*_arrays_of(classes)), classes.output)
    centre = robust_centre(classes.means)
    slopes = classes.covariances.first().solve(classes.means - centre[None])
    return score_by_slopes(classes, centre, slopes, X, config)


def score_by_slopes(
    classes: Classes, centre: Float[Array, " d"], slopes: Float[Array, "k d"], X: Array, config: str
) -> Array:
    """Score classes that share a covariance Σ, given Σ⁻¹(mₖ − centre) for each.

    Near mₖ, a linear score has a rounding error of about eps times the mean's squared distance from
    the centre. For a far class that matters beside a small lead, so it gets a margin: a row whose
    best class leads by less is scored again, by subtraction and in float64.
    """
    terms = slopes * (classes.means - centre[None])
    squared_norms = terms.sum(1)
    sizes = jnp.maximum(squared_norms, jnp.abs(terms).sum(1) / CANCELLATION)
    share = 128 * epsilon(sizes) if classes.output in ("labels", "nearest") else 1 / CANCELLATION
    margins = jnp.where(sizes <= CANCELLATION * max(len(centre), 8), 0, share * sizes)
    intercepts = classes.offsets - squared_norms / 2
    model = Model(*_arrays_of(classes), centre, slopes, intercepts, margins)
    return cpu_kernels.score(config, X, model, classes.output)


def supports(classes: Classes, X: Array) -> bool:
    """Whether the kernel serves these classes and rows."""
    is_dense = isinstance(classes.covariances, Full | Diagonal)
    return is_dense and cpu_kernels.can_read(X) and cpu_kernels.can_give(classes.output)


def _arrays_of(classes: Classes) -> tuple[Array, Array, Array]:
    return classes.means, classes.covariances.whitener_arrays(), classes.offsets


NEEDS = f"full or diagonal covariances, and at most {cpu_kernels.MAX_TOP_K} ranks"
KERNEL = cpu_kernels.cpu_kernel(run, supports, NEEDS)
