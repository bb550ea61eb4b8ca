"""Whitened squared distances in one Hopper kernel, written in Pallas Mosaic GPU.

A thread block is one warpgroup. It copies its rows to shared memory once, and streams the classes'
whiteners past them through a ring of buffers. For each class and each tile of 64 rows it subtracts
the class's own mean in registers, splits the differences into bfloat16, multiplies on the matrix
unit, and writes only the sums of squares. Blocks share nothing; those that share a multiprocessor
overlap one's arithmetic and copies with another's products.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, Float32

from mvjax._passes.mosaic.split import CORRECTIONS, PIECES, split

_Ref = Any  # Pallas has no public type that covers references, their views and barriers.
_Wgmma = Callable[[_Ref, Array, _Ref], None]

_TILE = 64  # Rows in one product of the matrix unit.
_STRIP = 32  # Features in one copy: 128 bytes, the widest that the copy engine swizzles.
_MAX_FEATURES = 128  # Beyond this, a tile's pieces and accumulators overflow the registers.
_SHARED_BYTES = 220 * 1024  # Of Hopper's 227 KiB a block; the rest is for barriers and Pallas.

_ROW_SWIZZLE = (plgpu.SwizzleTransform(128),)
_OPERAND_SWIZZLE = (plgpu.TilingTransform((8, _STRIP)), plgpu.SwizzleTransform(64))


class Tiling(NamedTuple):
    """The kernel's tuning knobs. Each is an upper limit, lowered where a shape needs less.

    Attributes:
        rows: Rows a block holds, a multiple of 64. More rows mean less traffic in whiteners, and
            fewer blocks on a multiprocessor.
        panel: Whitened coordinates a product yields: 32 or 64. Narrow panels skip more of the
            whitener's zero triangle, but use smaller instructions, and spill registers if d > 96.
        stages: Whiteners held in shared memory, the one in use included.
    """

    rows: int = 192
    panel: int = 64
    stages: int = 2


TILINGS = (
    Tiling(),
    Tiling(rows=128),
    Tiling(rows=192, stages=1),
    Tiling(rows=64, stages=1),
    Tiling(rows=256, panel=32),
    Tiling(rows=128, panel=32),
    Tiling(rows=128, panel=32, stages=1),
)


def supports(n: int, d: int, k: int) -> bool:
    """Whether `squared_distances` serves `n` rows of `d` features and `k` classes."""
    # Row numbers, those that pad the last block included, are 32-bit. Addresses are 64-bit.
    return 1 <= n <= 2**31 - 2**16 and 1 <= d <= _MAX_FEATURES and k >= 1


@functools.partial(jax.jit, static_argnames=("tiling", "interpret"))
def squared_distances(
    X: Float32[Array, "n d"],
    means: Float32[Array, "k d"],
    whiteners: Float32[Array, "k d d"],
    *,
    tiling: Tiling = Tiling(),  # noqa: B008 (immutable)
    interpret: Any = None,
) -> Float32[Array, "n k"]:
    """`|whiteners[k] @ (X[n] - means[k])|²` for every row and class, to float32 accuracy.

    Only the whiteners' lower triangles are used. A row that is not finite gives NaN. `X` is read in
    place if `d` is a multiple of 4, and otherwise padded first.

    Args:
        X: The rows.
        means: The classes' means.
        whiteners: The classes' lower-triangular whiteners.
        tiling: Affects speed, and nothing else beyond rounding.
        interpret: Pallas's `InterpretGPUParams`, to simulate the kernel on a CPU.
    """
    (n, d), k = X.shape, len(means)
    if not supports(n, d, k):
        raise ValueError(f"Expected no empty axis and d <= {_MAX_FEATURES}; got {n=}, {d=}, {k=}.")

    strips = pl.cdiv(d, _STRIP)
    width = strips * _STRIP
    rows, panel, stages = _fit(tiling, n, width, k)
    blocks, tiles = pl.cdiv(n, rows), rows // _TILE

    # The copy engine needs rows aligned to 16 bytes, and fills what lies beyond `X` with zeros.
    X = jnp.pad(X, ((0, 0), (0, -d % 4)))
    means = jnp.pad(means, ((0, 0), (0, width - d)))
    packed = _pack(jnp.pad(jnp.tril(whiteners), ((0, 0), (0, width - d), (0, width - d))), panel)

    distances = plgpu.kernel(
        functools.partial(_kernel, wgmma=_staged_wgmma if interpret else plgpu.wgmma),
        out_type=jax.ShapeDtypeStruct((k, blocks * rows), jnp.float32),
        scratch_types=[
            plgpu.SMEM((tiles, strips, _TILE, _STRIP), jnp.float32, transforms=_ROW_SWIZZLE),
            plgpu.SMEM((stages, *packed.shape[1:]), jnp.bfloat16, transforms=_OPERAND_SWIZZLE),
            plgpu.Barrier(num_arrivals=strips, num_barriers=tiles),
            plgpu.Barrier(num_barriers=stages),
        ],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="squared_distances",
        interpret=interpret,
    )(X, means, packed)
    # Class-major, the kernel's stores are contiguous. XLA can fuse this into whatever reads it.
    return distances[:, :n].T


def _fit(tiling: Tiling, n: int, width: int, k: int) -> Tiling:
    """Lower `tiling` to what the problem can use and shared memory can hold."""
    rows, panel, stages = tiling
    if rows < _TILE or rows % _TILE or panel not in (32, 64) or stages < 1:
        raise ValueError(
            f"Expected rows in multiples of {_TILE}, a panel of 32 or 64, and at least one "
            f"stage; got {tiling}."
        )
    panel = math.gcd(panel, width)
    tile_bytes = _TILE * width * 4
    stage_bytes = PIECES * len(_triangle(width, panel)) * panel * _STRIP * 2
    stages = min(stages, k, (_SHARED_BYTES - tile_bytes) // stage_bytes)
    room = (_SHARED_BYTES - stages * stage_bytes) // tile_bytes
    return Tiling(_TILE * min(rows // _TILE, pl.cdiv(n, _TILE), room), panel, stages)


def _triangle(width: int, panel: int) -> list[tuple[int, int]]:
    """The (panel, strip) positions of a lower-triangular matrix's nonzero patches."""
    return [(p, s) for p in range(width // panel) for s in range((p + 1) * panel // _STRIP)]


def _pack(whiteners: Float32[Array, "k d d"], panel: int) -> BFloat16[Array, "k patch panel strip"]:
    """Each whitener's nonzero patches, piece after piece, so that one copy fetches a class."""
    patches = [
        whiteners[:, p * panel : (p + 1) * panel, s * _STRIP : (s + 1) * _STRIP]
        for p, s in _triangle(whiteners.shape[-1], panel)
    ]
    return jnp.concatenate(split(jnp.stack(patches, axis=1)), axis=1)


def _kernel(
    x_gmem: _Ref,
    means_gmem: _Ref,
    w_gmem: _Ref,
    out_gmem: _Ref,
    x_smem: _Ref,
    w_smem: _Ref,
    x_ready: _Ref,
    w_ready: _Ref,
    *,
    wgmma: _Wgmma,
) -> None:
    """One block's rows against every class. Each copy started here is awaited exactly once."""
    tiles, strips = x_smem.shape[:2]
    k, stages = w_gmem.shape[0], w_smem.shape[0]
    first_row = lax.axis_index("block") * (tiles * _TILE)
    # Traced starts, because Pallas rejects a static slice that overhangs the last feature.
    features = [pl.ds(jnp.int32(s) * _STRIP, _STRIP) for s in range(strips)]

    def rows(tile: int | Array) -> Any:
        return pl.ds(first_row + tile * _TILE, _TILE)

    for stage in range(stages):
        plgpu.copy_gmem_to_smem(w_gmem.at[stage], w_smem.at[stage], w_ready.at[stage])
    for tile in range(tiles):
        for s in range(strips):
            source = x_gmem.at[rows(tile), features[s]]
            plgpu.copy_gmem_to_smem(source, x_smem.at[tile, s], x_ready.at[tile])

    @pl.loop(np.int32(0), np.int32(k))
    def _(c: Array) -> None:
        stage = lax.rem(c, np.int32(stages))
        mean = [_load_columns(means_gmem.at[c, f]) for f in features]
        plgpu.barrier_wait(w_ready.at[stage])

        @pl.loop(np.int32(0), np.int32(tiles))
        def _(tile: Array) -> None:
            pl.when(c == 0)(lambda: plgpu.barrier_wait(x_ready.at[tile]))

            def centred(s: int) -> Array:
                x = plgpu.layout_cast(x_smem[tile, s], plgpu.Layout.WGMMA)
                return x - lax.broadcast_in_dim(mean[s], x.shape, (1,))

            out_gmem[c, rows(tile)] = _squared_norms(centred, strips, w_smem.at[stage], wgmma)

        # Every product that read this stage has been awaited, and Pallas synchronises the
        # warpgroup before it starts a copy.
        @pl.when(c + stages < k)
        def _() -> None:
            plgpu.copy_gmem_to_smem(w_gmem.at[c + stages], w_smem.at[stage], w_ready.at[stage])


def _load_columns(vector: _Ref) -> Array:
    """A vector from global memory, each entry in the threads that hold that column of a tile."""
    layout = plgpu.Layout.WGMMA.reduce(0)
    return plgpu.load(vector, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def _squared_norms(
    load_strip: Callable[[int], Array], strips: int, whitener: _Ref, wgmma: _Wgmma
) -> Float32[Array, " tile"]:
    """The squared norms of a tile's rows after whitening."""
    width, panel = strips * _STRIP, whitener.shape[1]
    triangle = _triangle(width, panel)

    def whiten(*accumulators: _Ref) -> list[Array]:
        def multiply(left: Array, strip: int, piece: int) -> None:
            for patch, (p, s) in enumerate(triangle, start=piece * len(triangle)):
                if s == strip:
                    wgmma(accumulators[p], left, whitener.at[patch].transpose((1, 0)))

        leading = []
        for s in range(strips):
            pieces = split(load_strip(s))
            leading.append(pieces[0])
            if strips > 2 and s > 0:
                # Products in flight hold their operands' registers; many more would spill.
                plgpu.wgmma_wait(0)
            for i, j in CORRECTIONS:
                multiply(pieces[i], s, j)
        # The large products come last: the matrix unit truncates each sum to the total's precision.
        for s in range(strips):
            multiply(leading[s], s, 0)
        return [accumulator[...] for accumulator in accumulators]  # Reading awaits the products.

    panels = pl.run_scoped(whiten, *[plgpu.ACC((_TILE, panel), jnp.float32)] * (width // panel))
    return functools.reduce(jnp.add, [z * z for z in panels]).sum(axis=1)


def _staged_wgmma(accumulator: _Ref, left: Array, right: _Ref) -> None:
    """`wgmma` for the interpreter, which in JAX 0.11 takes no operand from registers."""

    def multiply(buffer: _Ref) -> None:
        buffer[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, buffer, right)

    pl.run_scoped(multiply, plgpu.SMEM(left.shape, left.dtype, transforms=_OPERAND_SWIZZLE))
