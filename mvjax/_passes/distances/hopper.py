"""The distances pass as a Hopper kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mvjax._linalg.structures import Full
from mvjax._passes import mosaic
from mvjax._passes.dispatch import Kernel
from mvjax._passes.distances.definition import Classes
from mvjax._passes.outputs import from_scores
from mvjax._rows.config import GPU


class Config(NamedTuple):
    """The kernel's ``Tiling``, and Pallas's interpreter settings to simulate it on a CPU."""

    tiling: tuple[int, ...] = ()
    interpret: object = None


def supports(classes: Classes, X: Array) -> bool:
    """Whether the kernel serves these shapes and types."""
    n, d = X.shape
    return (
        isinstance(classes.covariances, Full)
        and not classes.share_a_covariance
        and X.dtype == classes.means.dtype == jnp.float32
        and not jax.export.is_symbolic_dim(n)
        and 1 <= n <= 2**31 - 2**16
        and d <= 128
    )


def run(classes: Classes, X: Array, config: Config) -> Array:
    """Score ``X`` from one read of it."""
    from mvjax._passes.mosaic import scoring

    assert isinstance(classes.covariances, Full)
    squared = scoring.squared_distances(
        X,
        classes.means,
        classes.covariances.whiteners,
        tiling=scoring.Tiling(*config.tiling),
        interpret=config.interpret,
    )
    return from_scores(classes.offsets[None] - squared / 2, classes.output, GPU)


KERNEL = Kernel(
    name="mosaic",
    needs="a Hopper GPU, JAX 0.11.2, float32, a full covariance a class and at most 128 features",
    supports=supports,
    runs_on=mosaic.runs_on,
    configs=(Config(),),
    run=run,
)
