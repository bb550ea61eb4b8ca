"""What the window-moments pass takes, and what it computes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Real

from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import Compensated, einsum, safe_divide
from mvjax._src.ops.class_moments.empty import with_first_sum_times
from mvjax._src.ops.runtime.batch import is_safe_to_square

TileRows = Float[Array, "m e d"]
TileWeights = Float[Array, "m e"]


class WindowMoments(NamedTuple):
    """The weight, mean and scatter of each set of rows. A set with no weight has zeros."""

    weight: Float[Array, " m"]
    mean: Compensated
    scatter: Float[Array, "m d d"] | Float[Array, "m d"]

    def times(self, factor: Array | None) -> "WindowMoments":
        """The moments with their rows' weights times any ``factor``, which matches leading axes."""
        if factor is None:
            return self
        weight, scatter = (
            lax.expand_dims(factor, range(factor.ndim, a.ndim)) * a
            for a in (self.weight, self.scatter)
        )
        return WindowMoments(weight, with_first_sum_times(factor, self.mean), scatter)


class Series(Struct):
    """The rows that windows are made of, and the ``cores``: runs of them, already summarised."""

    X: Real[Array, "n d"]
    cores: WindowMoments | None
    diagonal: bool = static()


class Windows(NamedTuple):
    """Each window's rows: a few that are listed with their weights, and one core times a factor."""

    members: Int[Array, "m e"]
    weights: TileWeights
    core: Int[Array, " m"] | None = None
    factor: Float[Array, " m"] | None = None


def run(series: Series, windows: Windows) -> WindowMoments:
    """The moments of each window. Its core counts as one more row, with a scatter of its own."""
    x, w = gather(series.X, windows.members, windows.weights), windows.weights
    if series.cores is None:
        return _plain_moments(x, w, series.diagonal)
    core = core_of(series, windows)
    x = jnp.concatenate([x, (core.mean.value + core.mean.error)[:, None]], 1)
    found = _plain_moments(x, jnp.column_stack([w, core.weight]), series.diagonal)
    return found._replace(scatter=found.scatter + core.scatter)


def _plain_moments(x: TileRows, w: TileWeights, diagonal: bool) -> WindowMoments:
    mean = safe_divide((w[..., None] * x).sum(1), w.sum(1))
    scatter = plain_products(x - mean[:, None], w, diagonal)
    return WindowMoments(w.sum(1), Compensated.exactly(mean), scatter)


def core_of(series: Series, windows: Windows) -> WindowMoments:
    """Each window's core, with its weights times the window's factor."""
    return jax.tree.map(lambda a: a[windows.core], series.cores).times(windows.factor)


def gather(X: Array, members: Int[Array, "m e"], w: TileWeights) -> TileRows:
    """The rows of each tile, less what a zero weight would not remove: NaN, and huge values."""
    x = X.at[members].get(mode="clip").astype(w.dtype)
    return jnp.where((w[..., None] != 0) | is_safe_to_square(x), x, 0)


def plain_products(u: TileRows, w: TileWeights, diagonal: bool) -> Array:
    weighted = w[..., None] * u
    return (weighted * u).sum(1) if diagonal else einsum("med,mef->mdf", weighted, u)
