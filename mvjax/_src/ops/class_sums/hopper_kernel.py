"""The fitting kernel: sums and products of centred rows from one read, on Hopper's matrix units.

Each worker takes one run of consecutive rows, a tile at a time, with a warpgroup for each strip of
64 columns. It centres the rows, scales them by the roots of their weights, and splits them into
three bfloat16 pieces, which need no scaling. Symmetry leaves four products of the usual six.

The matrix unit truncates as it sums, so it sums one tile only. Tiles are added in registers, and
groups of tiles in memory, so that no sum is long enough to drift.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mvjax._src.ops.class_sums.hopper_tiles import GROUP, SIDE, SQUARE_AND_CROSS, TILE, split

COPY = 32  # columns in one copy: 128 bytes, the widest swizzle
COPIES = TILE // COPY
LAYOUT = plgpu.Layout.WGMMA
OPERAND = plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128)

Ref = Any


def run_sums(
    X: Array,
    centres: Array,
    bounds: Array,
    *,
    roots: Array | None,
    labels: Array | None,
    targets: Array | None,
    stages: int,
    interpret: Any,
) -> tuple[Array, Array]:
    """Sums over each run of rows, where run i is rows ``bounds[i]`` to ``bounds[i + 1]``.

    Args:
        X: n × d rows, with d at most 128. They are copied unless d is a multiple of 4.
        centres: One for each run; or, with ``labels``, one for each of at most ``SIDE`` classes.
        roots: The square roots of the weights w.
        labels: Each row's class.
        targets: n × t further columns, already centred and scaled by ``roots``, with t under
            ``SIDE``. They cannot go with ``labels``.

    Returns:
        With u a row less its centre: Σ w·u, then Σ w·u·y for each target y, or else Σ w·u for each
        class, of shape (runs, m, d); and a (runs, d, d) array whose symmetric part is Σ w·uuᵀ.
    """
    (n, d), runs = X.shape, len(bounds) - 1
    strips = pl.cdiv(d, TILE)
    t = 0 if targets is None else targets.shape[1]
    m = 1 + t if labels is None else len(centres)
    has_side = labels is not None or t > 0 or strips > 1  # a side takes fewer registers
    splits_side = has_side and (roots is not None or labels is None)
    widths = [SIDE if has_side else TILE] + [TILE] * strips

    centres = jnp.pad(centres, ((0, 0), (0, strips * TILE - d)))
    if labels is not None:
        # Truncated pieces share a sign, so the matrix unit adds them up exactly.
        pieces = split(jnp.pad(centres, ((0, SIDE - m), (0, 0))), rounded=False)
        centres = jnp.concatenate([*pieces[::-1], jnp.zeros_like(pieces[0])])
        centres = jnp.stack(jnp.split(centres, strips, 1))
    # The values that come one to a row: roots first, and labels or targets last.
    vectors = [a.astype(jnp.float32) for a in (roots, labels) if a is not None]
    vectors += [] if targets is None else list(targets.T)
    per_row = jnp.pad(jnp.stack(vectors), ((0, 0), (0, -n % TILE))) if vectors else centres

    def kernel(x_gmem: Ref, c_gmem: Ref, v_gmem: Ref, b_gmem: Ref, *outs: Ref, **smem: Ref) -> None:
        worker, strip = lax.axis_index("worker"), lax.axis_index("strip")
        start, stop = b_gmem[worker], b_gmem[worker + 1]
        origin = start & np.int32(-TILE)  # copies of vectors must be aligned
        steps = lax.div(stop - origin + (TILE - 1), np.int32(TILE))
        own_columns = pl.ds(strip * TILE, TILE)
        pieces, ready = smem["pieces"], smem["ready"]

        def fetch(
            step: Array | int, slot: Array | int
        ) -> None:  # what lies beyond X arrives as zeros
            rows = pl.ds(origin + step * TILE, TILE)
            for c in range(COPIES):
                source = x_gmem.at[rows, pl.ds(strip * TILE + c * COPY, COPY)]
                plgpu.copy_gmem_to_smem(source, smem["x"].at[slot, c], ready.at[slot])
            if vectors:
                plgpu.copy_gmem_to_smem(v_gmem.at[:, rows], smem["v"].at[slot], ready.at[slot])

        def meet_other_strip() -> None:
            plgpu.barrier_arrive(smem["meeting"])
            plgpu.barrier_wait(smem["meeting"])

        for stage in range(stages):
            pl.when(stage < steps)(functools.partial(fetch, stage, strip * stages + stage))
        if labels is None:
            own = c_gmem.at[worker, own_columns]
            centre = _load(own, LAYOUT.reduce(0))
        else:
            smem["table"][strip] = _load(c_gmem.at[strip])

        def add_tile(step: Array, sums: list[Array]) -> list[Array]:
            slot = strip * stages + lax.rem(step, np.int32(stages))
            plgpu.barrier_wait(ready.at[slot])

            def vector(i: int, width: int) -> Array:
                values = _load(smem["v"].at[slot, i], LAYOUT.reduce(1))
                return lax.broadcast_in_dim(values, (TILE, width), (0,))

            # The side is a few more columns, whose products with the rows give the first sums.
            if has_side:
                side_smem, column = smem["side"].at[strip], _iota(SIDE, 1)
                label = 0 if labels is None else vector(len(vectors) - 1, SIDE).astype(jnp.int32)
                side = jnp.where(column == label, np.float32(1), np.float32(0))
            if labels is None:
                offsets = lax.broadcast_in_dim(centre, (TILE, TILE), (1,))
            else:
                side_smem[...] = _side_by_side(*[side.astype(jnp.bfloat16)] * 3)
                plgpu.commit_smem()
                offsets = _sum_of_products([(side_smem, smem["table"].at[strip])])

            parts = [plgpu.layout_cast(smem["x"][slot, c], LAYOUT) for c in range(COPIES)]
            u = jnp.concatenate(parts, 1) - offsets
            row, top = _iota(TILE, 0), origin + step * TILE
            counts = (row >= start - top) & (row < stop - top)
            if roots is not None:
                root = vector(0, TILE)
                u, counts = u * root, counts & (root != 0)
            u = jnp.where(counts, u, np.float32(0))
            for i, piece in enumerate(split(u)):
                pieces[strip, i] = piece
            if not has_side:
                first = sums[0] + (u if roots is None else u * root)
            elif splits_side:
                side = side if roots is None else side * vector(0, SIDE)
                for j in range(t):
                    side = jnp.where(column == 1 + j, vector(len(vectors) - t + j, SIDE), side)
                side_smem[...] = _side_by_side(*split(side))
            plgpu.commit_smem()
            pl.when(step + stages < steps)(lambda: fetch(step + stages, slot))

            left = [pieces.at[strip, i].transpose((1, 0)) for i in range(3)]
            if has_side:
                product = _sum_of_products([(piece, side_smem) for piece in left[::-1]])
                high, middle, low = (product[:, i * SIDE : (i + 1) * SIDE] for i in range(3))
                first = sums[0] + (low + middle + high if splits_side else high)

            def add_block(s: Array | int, second: list[Array]) -> list[Array]:
                return [*second[1:], second[0] + _gram(left, pieces.at[s])]

            if strips == 1:
                return [first, *add_block(0, sums[1:])]
            meet_other_strip()
            # A loop, since the assembler would keep two unrolled blocks live at once, and spill.
            second = lax.fori_loop(np.int32(0), np.int32(strips), add_block, sums[1:])
            meet_other_strip()
            return [first, *second]

        totals = [outs[0].at[worker, strip], *(outs[1].at[worker, strip, s] for s in range(strips))]
        for total, width in zip(totals, widths, strict=True):
            total[...] = _zeros(width, jnp.float32)

        @pl.loop(np.int32(0), lax.div(steps + (GROUP - 1), np.int32(GROUP)))
        def _(group: Array) -> None:
            zeros = [_zeros(width, jnp.float32) for width in widths]
            end = jnp.minimum((group + 1) * GROUP, steps)
            sums = lax.fori_loop(group * GROUP, end, add_tile, zeros)
            for total, part in zip(totals, sums, strict=True):
                total[...] = _load(total) + part

    operands: Callable[..., Any] = functools.partial(plgpu.SMEM, transforms=OPERAND)
    slots, swizzle = strips * stages, (plgpu.SwizzleTransform(128),)
    scratch = {
        "x": plgpu.SMEM((slots, COPIES, TILE, COPY), jnp.float32, transforms=swizzle),
        "pieces": operands((strips, 3, TILE, TILE), jnp.bfloat16),
        "ready": plgpu.Barrier(num_arrivals=COPIES + bool(vectors), num_barriers=slots),
    }
    if has_side:
        scratch["side"] = operands((strips, TILE, TILE), jnp.bfloat16)
    if labels is not None:
        scratch["table"] = operands((strips, TILE, TILE), jnp.bfloat16)
    if vectors:
        scratch["v"] = plgpu.SMEM((slots, len(vectors), TILE), jnp.float32)
    if strips > 1:
        scratch["meeting"] = plgpu.Barrier(num_arrivals=strips)
    first, second = plgpu.kernel(
        kernel,
        out_type=[
            jax.ShapeDtypeStruct((runs, strips, TILE, widths[0]), jnp.float32),
            jax.ShapeDtypeStruct((runs, strips, strips, TILE, TILE), jnp.float32),
        ],
        scratch_types=scratch,
        grid=(runs,),
        grid_names=("worker",),
        num_threads=strips,
        thread_name="strip",
        interpret=interpret,
    )(jnp.pad(X, ((0, 0), (0, -d % 4))), centres, per_row, bounds)

    first = first.reshape(runs, -1, SIDE)[..., :m].mT if has_side else first.sum(2)
    return first[..., :d], second.swapaxes(2, 3).reshape(runs, strips * TILE, -1)[:, :d, :d]


def _gram(left: list[Ref], right: Ref) -> Array:
    """A block of a matrix whose symmetric part is the tile's Gram matrix."""

    def multiply(*accumulators: Ref) -> Array:
        for which, i, j in SQUARE_AND_CROSS:
            plgpu.wgmma(accumulators[which], left[i], right.at[j])
        square, cross = accumulators
        return square[...] + 2 * cross[...]

    return pl.run_scoped(multiply, *[plgpu.ACC((TILE, TILE), jnp.float32)] * 2)


def _sum_of_products(pairs: list[tuple[Ref, Ref]]) -> Array:
    def multiply(accumulator: Ref) -> Array:
        for left, right in pairs:
            plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))


def _side_by_side(*pieces: Array) -> Array:
    """Three pieces of the side, as one operand of the matrix unit."""
    return jnp.concatenate([*pieces, _zeros(TILE - 3 * SIDE, jnp.bfloat16)], 1)


def _load(ref: Ref, layout: Any = LAYOUT) -> Array:
    load: Callable[..., Array] = plgpu.load  # its signature differs in JAX too old for the kernel
    return load(ref, layout=layout, optimized=False)


def _iota(width: int, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE, width), axis, layout=LAYOUT)


def _zeros(width: int, dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.zeros((TILE, width), dtype), LAYOUT)
