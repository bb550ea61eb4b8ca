"""Quadratic and linear scores as weights for the scoring kernel, in groups of classes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from mvjax._src.core.transforms import varying_like
from mvjax._src.linalg.halves import Equilibrated, equilibrate, split_in_halves
from mvjax._src.ops.runtime.config import GPU
from mvjax._src.ops.runtime.hopper import scoring_kernel as kernel
from mvjax._src.ops.runtime.hopper.scoring import Config
from mvjax._src.ops.runtime.hopper.scoring_kernel import COPY, TILE, Tile, Weights, Written
from mvjax._src.ops.runtime.outputs import Output, from_scores

_STRIP = 16  # features in a patch of a triangular whitener


def quadratic(
    X: Array,
    centre: Float[Array, " d"],
    whiteners: Equilibrated,
    shifts: Float[Array, "k d"],
    offsets: Float[Array, " k"],
    output: Output,
    config: Config,
) -> PyTree:
    """The ``output`` of offsets[k] − ½‖Wₖ(x − centre) + shifts[k]‖², shifts scaled as W."""
    (matrices, feature_scales, class_scales), k = whiteners, len(offsets)
    frame = _pad(jnp.stack([centre, feature_scales]), 1, COPY)
    arrays = _pad(matrices, 1, _STRIP, _STRIP), _pad(shifts, 1, _STRIP), class_scales
    pack = functools.partial(_pack_quadratic, frame)

    def fits(group: int) -> bool:
        one = [jax.ShapeDtypeStruct((group, *a.shape[1:]), a.dtype) for a in arrays]
        return kernel.tiles_that_fit(jax.eval_shape(pack, *one, one[-1])) >= 2

    group = next((g for g in (16, 8) if g <= config.group and g < 2 * k and fits(g)), 4)
    weights = jax.vmap(pack)(*_in_groups(group, *arrays, offsets=offsets))
    depth = arrays[0].shape[2] // _STRIP
    scores = functools.partial(kernel.quadratic_scores, depth=depth, group=group)
    return _score_groups(X, weights, scores, k, group, output, config)


def linear(
    X: Array,
    centre: Float[Array, " d"],
    matrix: Float[Array, "d k"],
    offsets: Float[Array, " k"] | None,
    output: Output,
    config: Config,
) -> PyTree:
    """The ``output`` of the scores (x − centre) @ matrix + offsets."""
    k = matrix.shape[1]
    group = min(config.group, k + -k % 8)
    frame, slopes, scales = _equilibrate_rows(centre, matrix.T)
    offsets = jnp.zeros_like(scales) if offsets is None else offsets
    pack = functools.partial(_pack_dense, frame)
    weights = jax.vmap(pack)(*_in_groups(group, slopes, scales, offsets=offsets))
    scores = functools.partial(kernel.linear_scores, depth=frame.shape[1] // COPY, group=group)
    return _score_groups(X, weights, scores, k, group, output, config)


def to_one_mean(X: Array, mean: Array, whitener: Array, config: Config) -> Float[Array, " n"]:
    """‖W(x − m)‖² for each row."""
    frame, matrix, scales = _equilibrate_rows(mean, _pad(whitener, COPY))
    finish = functools.partial(kernel.squared_norms, depth=len(matrix) // COPY, width=len(matrix))
    weights, number = _pack_dense(frame, matrix, scales), jax.ShapeDtypeStruct((), jnp.float32)
    squared = kernel.launch(_pad_rows(X), weights, finish, number, config)
    return varying_like(squared, (X, weights))[: len(X)]


def _score_groups(
    X: Array,
    groups: Weights,
    scores: Callable[[Tile], Array],
    k: int,
    group: int,
    output: Output,
    config: Config,
) -> PyTree:
    """The ``output`` over ``k`` classes, from a launch for each group in a stack of weights."""
    n, rows = len(X), _pad_rows(X)

    def launch(written: Written, weights: Weights) -> PyTree:
        def finish(tile: Tile) -> PyTree:
            return kernel.reduce_scores(scores(tile), written)

        row_type = kernel.row_type(written, max(group, 8))
        result = kernel.launch(rows, weights, finish, row_type, config)
        return jax.tree.map(
            lambda a: a[:n, : min(k, group)] if a.ndim == 2 else a[:n],
            varying_like(result, (X, weights)),
        )

    def add_group(total: Array, weights: Weights) -> tuple[Array, None]:
        return jnp.logaddexp(total, jax.nn.logsumexp(launch("raw_scores", weights), 1)), None

    if output == "log_total":
        nothing = varying_like(jnp.full(n, -jnp.inf, jnp.float32), (X, groups))
        return from_scores(lax.scan(add_group, nothing, groups)[0][:, None], output, GPU)
    if k <= group:
        return launch(output, jax.tree.map(lambda a: a[0], groups))
    if output not in ("labels", "nearest"):
        # Each group has an array of its own, so that every store fills whole lines of memory.
        stack = lax.map(functools.partial(launch, "raw_scores"), groups)
        return from_scores(lax.collapse(stack.swapaxes(0, 1), 1)[:, :k], output, GPU)

    def challenge(leader: tuple[Array, Array], each: tuple[Array, Weights]) -> PyTree:
        (best, top), (first, weights) = leader, each
        label, score = launch("raw_best", weights)
        return (jnp.where(score > top, first + label, best), jnp.maximum(score, top)), None

    nobody = jnp.zeros(n, jnp.int32), jnp.full(n, -jnp.inf, jnp.float32)
    firsts = jnp.arange(0, k, group, dtype=jnp.int32)
    (best, top), _ = lax.scan(challenge, varying_like(nobody, (X, groups)), (firsts, groups))
    return kernel.from_best(best, top, output)


def _pack_quadratic(
    frame: Array, matrices: Float[Array, "k d d"], shifts: Array, scales: Array, offsets: Array
) -> Weights:
    """One group of classes, laid out for :func:`scoring_kernel.quadratic_scores`."""
    group, d = shifts.shape
    panels = matrices.swapaxes(0, 1).reshape(d // 8, 8 * group, d // _STRIP, _STRIP).swapaxes(1, 2)
    patches = jnp.concatenate([panel[: p // 2 + 1] for p, panel in enumerate(panels)])
    factors, offsets = (
        _pad(-jnp.square(scales) / 2, 8 * group),
        _pad(offsets, 8 * group, fill=-jnp.inf),
    )
    vectors = jnp.concatenate([shifts.T.reshape(-1, 8 * group), factors[None], offsets[None]])
    return Weights(frame, jnp.concatenate(split_in_halves(patches)), vectors)


def _pack_dense(frame: Array, matrix: Float[Array, "r d"], *vectors: Array) -> Weights:
    """A matrix with no zeros to skip, as one patch for each copy of features."""
    patches = matrix.reshape(len(matrix), -1, COPY).swapaxes(0, 1)
    return Weights(frame, jnp.concatenate(split_in_halves(patches)), jnp.stack(vectors))


def _equilibrate_rows(centre: Array, matrix: Float[Array, "r d"]) -> tuple[Array, Array, Array]:
    """The frame, the matrix in float16's range, and the scale of each of its rows."""
    scaled, feature_scales, row_scales = equilibrate(matrix[:, None])
    frame = jnp.stack([centre, feature_scales])
    return _pad(frame, 1, COPY), _pad(scaled[:, 0], 1, COPY), row_scales


def _in_groups(group: int, *arrays: Array, offsets: Array) -> list[Array]:
    """Arrays over classes, and then their offsets, in groups. Empty classes fill the last group."""
    padded = *(_pad(a, group) for a in arrays), _pad(offsets, group, fill=-jnp.inf)
    return [a.reshape(-1, group, *a.shape[1:]) for a in padded]


def _pad(array: Array, *multiples: int, fill: float = 0) -> Array:
    """``array``, with its leading axes filled up to these multiples."""
    widths = [(0, -size % each) for size, each in zip(array.shape, multiples, strict=False)]
    return jnp.pad(array, widths + [(0, 0)] * (array.ndim - len(widths)), constant_values=fill)


def _pad_rows(X: Array) -> Array:
    """At least one tile of rows, aligned to 16 bytes as copies need. Most often it is ``X``."""
    return _pad(X, TILE if len(X) < TILE else 1, 4)
