"""The Hopper kernel that scores rows in one read, written in Pallas Mosaic GPU.

Rows are centred, scaled into float16's range and split into two halves once, in registers. Three
products of halves then keep about 22 bits. The weights stay in shared memory, and each warpgroup
walks its own tiles of 64 rows. What becomes of the products is left to a ``finish`` function.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float16, PyTree

from mvjax._src.linalg.halves import power_of_two_below, split_in_halves
from mvjax._src.ops.runtime.hopper.scoring import PRODUCTS, Config
from mvjax._src.ops.runtime.outputs import Nearest, Output

TILE = 64  # rows in one product of the matrix unit
COPY = 32  # features in one copy: 128 bytes, the widest swizzle
SHARED_BYTES = 224 * 1024  # of Hopper's 227 KiB a block; the rest is for barriers and Pallas

_Ref = Any  # Pallas has no public type that covers references, their views and barriers.
Index = int | Array
Written = Output | Literal["raw_scores", "raw_best"]
"""An output; or, for one group of classes among several, its scores or best class and score."""


class Weights(NamedTuple):
    """All that one launch keeps in shared memory.

    Attributes:
        frame: The centre of the rows, and each feature's scale.
        patches: Pieces of the matrices, a strip of features wide: high halves, then low halves.
        vectors: Whatever ``finish`` adds to products, or multiplies them by.
    """

    frame: Float[Array, "2 d"]
    patches: Float16[Array, "patches width strip"]
    vectors: Float[Array, "vectors width"]


class Tile(NamedTuple):
    """What ``finish`` can do with 64 rows.

    Attributes:
        product: ``product(first, depth)`` multiplies the rows' first ``depth`` strips by as many
            patches, from ``first`` on.
        vector: ``vector(index, size)`` repeats the start of one of the vectors for each row.
    """

    product: Callable[[Index, int], Array]
    vector: Callable[[Index, int], Array]


def tiles_that_fit(weights: Weights) -> int:
    """How many tiles of rows shared memory can hold beside ``weights``."""
    used = sum(a.size * a.dtype.itemsize for a in weights)
    return (SHARED_BYTES - used) // (TILE * weights.frame.shape[1] * 4)


def launch(
    X: Float[Array, "n d"],
    weights: Weights,
    finish: Callable[[Tile], PyTree],
    row_type: PyTree,
    config: Config,
) -> PyTree:
    """What ``finish`` gives for each tile of ``X``, whose rows have the shapes of ``row_type``.

    ``X`` needs 64 rows or more, and a multiple of 4 features. The weights need a multiple of 32.
    """
    n, d, (count, width, strip) = len(X), weights.frame.shape[1], weights.patches.shape
    room, tiles, copies = tiles_that_fit(weights), n // TILE, d // COPY
    # Only two warpgroups can each have the registers that wide rows need.
    warpgroups = min(config.warpgroups, room, 2 if d > 64 else 4)
    stages = min(config.stages, room // warpgroups)
    blocks = min(config.blocks, pl.cdiv(tiles, warpgroups))
    workers = blocks * warpgroups
    operand = plgpu.TilingTransform((8, strip)), plgpu.SwizzleTransform(2 * strip)
    row_types, tree = jax.tree.flatten(row_type)

    def kernel(x_gmem: _Ref, c_gmem: _Ref, w_gmem: _Ref, v_gmem: _Ref, *refs: _Ref) -> None:
        outs = refs[: len(row_types)]
        x_smem, c_smem, w_smem, v_smem, x_ready, w_ready, *staging = refs[len(row_types) :]
        me = lax.axis_index("warpgroup")
        worker = lax.axis_index("block") * warpgroups + me
        steps = lax.div(np.int32(tiles + workers - 1) - worker, np.int32(workers))
        if n % TILE:  # A last tile overlaps the one before it, so the same worker takes both.
            steps = jnp.where(worker == (tiles - 1) % workers, steps + 1, steps)

        def wgmma(accumulator: _Ref, left: Array, right: _Ref) -> None:
            if config.interpret:  # which takes no operand from registers
                staging[0][me] = left
                plgpu.commit_smem()
                plgpu.wgmma(accumulator, staging[0].at[me], right)
                plgpu.wgmma_wait(0)
            else:
                plgpu.wgmma(accumulator, left, right)

        def rows(step: Index) -> pl.Slice:
            return pl.Slice(jnp.minimum((step * workers + worker) * TILE, n - TILE), TILE)

        def fetch(step: Index, slot: Array) -> None:
            for c in range(copies):
                # Copies fill features beyond the last with zeros, if their start is traced.
                source = x_gmem.at[rows(step), pl.ds(jnp.int32(c) * COPY, COPY)]
                plgpu.copy_gmem_to_smem(source, x_smem.at[slot, c], x_ready.at[slot])

        @pl.when(me == 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(w_gmem, w_smem, w_ready)
            plgpu.copy_gmem_to_smem(v_gmem, v_smem, w_ready)
            plgpu.copy_gmem_to_smem(c_gmem, c_smem, w_ready)

        for stage in range(stages):
            pl.when(stage < steps)(functools.partial(fetch, stage, me * stages + stage))
        plgpu.barrier_wait(w_ready)

        @pl.loop(np.int32(0), steps)
        def _(step: Array) -> None:
            slot = me * stages + lax.rem(step, np.int32(stages))
            plgpu.barrier_wait(x_ready.at[slot])
            parts = []
            for c in range(copies):
                x = plgpu.layout_cast(x_smem[slot, c], plgpu.Layout.WGMMA)
                centre, scale = (_each_row(c_smem.at[i, pl.ds(c * COPY, COPY)]) for i in (0, 1))
                parts.append((x - centre) * scale)
            largest = functools.reduce(jnp.maximum, map(jnp.abs, parts)).max(axis=1)
            plgpu.commit_smem()  # orders these reads before the copy that overwrites them
            pl.when(step + stages < steps)(lambda: fetch(step + stages, slot))
            up, down = power_of_two_below(14, largest)
            parts = [u * _each_column(up, u) for u in parts]
            halves = [
                split_in_halves(u if strip == COPY else u[:, s : s + strip])
                for u in parts
                for s in range(0, COPY, strip)
            ]

            def product(first: Index, depth: int) -> Array:
                def accumulate(accumulator: _Ref) -> Array:
                    for left, right in PRODUCTS:
                        for s in range(depth):
                            patch = w_smem.at[right * (count // 2) + first + s]
                            wgmma(accumulator, halves[s][left], patch.transpose((1, 0)))
                    return accumulator[...]

                z = pl.run_scoped(accumulate, plgpu.ACC((TILE, width), jnp.float32))
                return z * _each_column(down, z)

            tile = Tile(product, lambda index, size: _each_row(v_smem.at[index, pl.ds(0, size)]))
            for out, value in zip(outs, jax.tree.leaves(finish(tile)), strict=True):
                out[rows(step)] = value

    swizzled = (plgpu.SwizzleTransform(128),)
    scratch: list[Any] = [
        plgpu.SMEM((warpgroups * stages, copies, TILE, COPY), jnp.float32, transforms=swizzled),
        plgpu.SMEM(weights.frame.shape, jnp.float32),
        plgpu.SMEM(weights.patches.shape, jnp.float16, transforms=operand),
        plgpu.SMEM(weights.vectors.shape, jnp.float32),
        plgpu.Barrier(num_arrivals=copies, num_barriers=warpgroups * stages),
        plgpu.Barrier(num_arrivals=3),
    ]
    if config.interpret:
        scratch.append(plgpu.SMEM((warpgroups, TILE, strip), jnp.float16, transforms=operand))
    results = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((n, *row.shape), row.dtype) for row in row_types],
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name="score_rows",
        interpret=config.interpret,
    )(X, *weights)
    return jax.tree.unflatten(tree, results)


def linear_scores(tile: Tile, *, depth: int, group: int) -> Array:
    """One product, times vector 0, plus vector 1."""
    return tile.product(0, depth) * tile.vector(0, group) + tile.vector(1, group)


def squared_norms(tile: Tile, *, depth: int, width: int) -> Array:
    """The squared length of each row of one product times vector 0."""
    z = tile.product(0, depth) * tile.vector(0, width)
    return (z * z).sum(axis=1)


def quadratic_scores(tile: Tile, *, depth: int, group: int) -> Array:
    """Each class's sum of squared whitened coordinates, times one vector and plus another.

    A panel holds 8 coordinates of every class, interleaved, so that its sum needs no shuffle.
    Panels 2p and 2p + 1 have p + 1 patches each: the whiteners' zero triangles are skipped.
    """
    size = max(group, 8)  # a register holds columns from a span of 8
    total = plgpu.layout_cast(jnp.zeros((TILE, size), jnp.float32), plgpu.Layout.WGMMA)
    for p in range(depth):

        def add_panel(half: Array, total: Array, p: int = p) -> Array:
            z = tile.product((p + half) * (p + 1), p + 1) + tile.vector(2 * p + half, 8 * group)
            z = z * z
            while z.shape[1] > size:
                z = z[:, : z.shape[1] // 2] + z[:, z.shape[1] // 2 :]
            return total + z

        # A loop, since ptxas would keep two unrolled panels live at once, and spill.
        total = lax.fori_loop(np.int32(0), np.int32(2), add_panel, total)
    if group < size:  # each class still has several columns
        owner = _column_numbers(total) & np.int32(group - 1)
        for c in range(group):
            own = jnp.where(owner == c, total, np.float32(0)).sum(axis=1)
            total = jnp.where(owner == c, _each_column(own, total), total)
    return total * tile.vector(2 * depth, size) + tile.vector(2 * depth + 1, size)


def row_type(written: Written, columns: int) -> PyTree:
    """The shapes and types that :func:`reduce_scores` gives for one row."""
    label, number = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct((), jnp.float32)
    pair = label, number
    best: dict[Written, PyTree] = {
        "labels": label,
        "nearest": Nearest._make(pair),
        "raw_best": pair,
    }
    return best.get(written, jax.ShapeDtypeStruct((columns,), jnp.float32))


def reduce_scores(scores: Array, written: Written) -> PyTree:
    """What is to be written for a tile's scores, worked out in registers."""
    if written == "raw_scores":
        return scores
    nan, inf = np.float32(np.nan), np.float32(np.inf)
    scores = jnp.where(scores == scores, scores, inf)  # a NaN wins, and is not finite
    top = scores.max(axis=1)
    tops = _each_column(top, scores)
    if written in ("labels", "nearest", "raw_best"):
        best = jnp.where(scores == tops, _column_numbers(scores), np.int32(2**30)).min(axis=1)
        return (best, top) if written == "raw_best" else from_best(best, top, written)
    if written in ("scores", "distances"):
        scores = scores if written == "scores" else 0 - 2 * scores
        return jnp.where(jnp.abs(tops) < inf, scores, nan)
    shifted = scores - tops  # NaN somewhere in a row with no finite best, and so in its total
    powers = jnp.exp(shifted)
    total = powers.sum(axis=1)
    if written == "proba":
        return powers * _each_column(1 / total, powers)
    return shifted - _each_column(jnp.log(total), shifted)


def from_best(best: Array, top: Array, output: Written) -> Array | Nearest:
    """The labels or nearest classes, given each row's best class and score."""
    finite = jnp.abs(top) < np.float32(np.inf)
    label = jnp.where(finite, best, np.int32(-1))
    if output == "labels":
        return label
    return Nearest(label, jnp.where(finite, 0 - 2 * top, np.float32(np.nan)))


def _each_row(vector: _Ref) -> Array:
    """A vector in shared memory, as every row of a tile."""
    layout = plgpu.Layout.WGMMA.reduce(0)
    loaded = plgpu.load(vector, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]
    return lax.broadcast_in_dim(loaded, (TILE, len(loaded)), (1,))


def _each_column(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, (0,))


def _column_numbers(like: Array) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, like.shape, 1, layout=plgpu.Layout.WGMMA)
