"""The class-sums pass as a Hopper kernel: how the rows are cut into runs, and the runs added up."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mvjax._src.ops.class_sums.hopper_tiles import GROUP, SIDE, TILE
from mvjax._src.ops.class_sums.reference import Sums, SumsAbout
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.kernel import Kernel

MAX_COLUMNS = 2 * TILE
MAX_CLASSES = 256  # labels are sorted as bytes
MAX_SIDE_TARGETS = 4  # each costs the kernel a load and a selection for every tile


class Config(NamedTuple):
    """How the kernel shares out the rows.

    Attributes:
        stages: The tiles that each worker has in flight from memory.
        workers: The runs that the rows are cut into. Very many rows take a multiple of this.
        interpret: Pallas's interpreter settings, to simulate the kernel on a CPU.
    """

    stages: int = 2
    workers: int = 264
    interpret: object = None


def supports(about: SumsAbout, batch: Batch) -> bool:
    """Whether the kernel serves these shapes and types."""
    n, (k, columns) = batch.X.shape[0], about.centres.shape
    return (
        about.preconditioner is None
        and not (about.diagonal or about.n_targets)
        and not batch.is_soft
        and batch.X.dtype == about.centres.dtype == jnp.float32
        and not jax.export.is_symbolic_dim(n)
        and 1 <= n <= 2**31 - 2**17
        and k <= MAX_CLASSES
        and (batch.X.shape[1] if _targets_stay_apart(about, batch) else columns) <= MAX_COLUMNS
    )


def run(about: SumsAbout, batch: Batch, config: Config) -> Sums:
    """Sum ``batch`` from one read of it, or of a copy sorted by class."""
    from mvjax._src.ops.class_sums.hopper_kernel import run_sums

    if about.preconditioner is not None or about.diagonal:
        raise ValueError("The fitting kernel takes neither a preconditioner nor a diagonal.")
    (n, d), k = batch.X.shape, len(about.centres)
    X, centres, labels = batch.X, about.centres, batch.label_indices(k)
    weights = None if batch.weights is None else batch.weights.astype(jnp.float32)
    roots = None if weights is None else jnp.sqrt(weights)

    targets = None if batch.targets is None else batch.targets.astype(jnp.float32)
    if targets is not None and _targets_stay_apart(about, batch):
        targets, centres = targets - centres[:, d:], centres[:, :d]
        if roots is not None:
            targets = jnp.where(roots[:, None] != 0, roots[:, None] * targets, 0)
    elif targets is not None:
        X, targets = jnp.concatenate([X, targets], 1), None

    looks_up = about.pooled and 1 < k <= SIDE
    if k == 1 or looks_up:
        bounds, owners = jnp.asarray(even_bounds(n, config.workers)), None
        centres = centres if looks_up else jnp.tile(centres, (len(bounds) - 1, 1))
        rows_in_class = (
            jnp.full(1, n) if k == 1 else _sum_by_label(jnp.ones_like(labels), labels, k)
        )
    else:
        order, bounds, owners, rows_in_class = _sort_into_runs(labels, k, config.workers)
        X, roots = jax.tree.map(lambda a: a.at[order].get(mode="promise_in_bounds"), (X, roots))
        centres = centres[owners]

    first, second = run_sums(
        X,
        centres,
        bounds,
        roots=roots,
        labels=labels if looks_up else None,
        targets=targets,
        stages=config.stages,
        interpret=config.interpret,
    )
    first = first.sum(0) if owners is None else _sum_by_label(first[:, 0], owners, k)
    second = (
        second.sum(0)[None] if owners is None or about.pooled else _sum_by_label(second, owners, k)
    )
    second = second / 2 + second.mT / 2
    if targets is not None:
        first, second = _with_targets(first, second[0], targets, roots)

    if weights is None:
        count = rows_in_class.astype(jnp.float32)
        return Sums(count, count, first, second)
    count = _sum_by_label((weights != 0).astype(jnp.int32), labels, k).astype(jnp.float32)
    return Sums(count, _sum_by_label(weights, labels, k), first, second)


def even_bounds(n: int, workers: int) -> np.ndarray:
    """The bounds of runs of whole tiles, none of them empty or long enough to drift."""
    tiles = -(-n // TILE)
    runs = min(tiles, workers * -(-tiles // (workers * GROUP**2)))
    return np.minimum(np.arange(runs + 1) * tiles // runs * TILE, n).astype(np.int32)


def _targets_stay_apart(about: SumsAbout, batch: Batch) -> bool:
    """Whether the kernel reads the targets from their own array, which saves a copy of X."""
    k, columns = about.centres.shape
    return k == 1 and columns - batch.X.shape[1] <= MAX_SIDE_TARGETS


def _sort_into_runs(labels: Int[Array, " n"], k: int, workers: int) -> tuple[Array, ...]:
    """The order that sorts the labels, the bounds and class of each run, and each class's size."""
    n = len(labels)
    ordered, order = lax.sort_key_val(labels.astype(jnp.uint8), jnp.arange(n, dtype=jnp.int32))
    later_classes = jnp.arange(1, k, dtype=jnp.uint8)
    edges = jnp.searchsorted(ordered, later_classes, method="scan_unrolled").astype(jnp.int32)
    even = even_bounds(n, max(workers - (k - 1), workers // 2, 1))
    bounds = jnp.sort(jnp.concatenate([edges, even]))
    owners = ordered[jnp.minimum(bounds[:-1], n - 1)].astype(jnp.int32)
    return order, bounds, owners, jnp.diff(jnp.concatenate([even[:1], edges, even[-1:]]))


def _sum_by_label(values: Array, labels: Int[Array, " n"], k: int) -> Array:
    """The sum of ``values`` for each label. XLA reduces by a tree, where a scatter would drift."""
    members = labels[:, None] == jnp.arange(k, dtype=labels.dtype)[None]
    members = jnp.expand_dims(members, range(2, values.ndim + 1))
    return jnp.where(members, values[:, None], 0).sum(0, dtype=values.dtype)


def _with_targets(
    first: Float[Array, "1+t d"],
    second: Float[Array, "d d"],
    targets: Float[Array, "n t"],
    roots: Float[Array, " n"] | None,
) -> tuple[Array, Array]:
    """One class's first and second sums, with those of the scaled targets after the features'."""
    own_first = (targets if roots is None else roots[:, None] * targets).sum(0, keepdims=True)
    own_second = (targets[:, :, None] * targets[:, None]).sum(0)
    second = jnp.block([[second, first[1:].T], [first[1:], own_second]])
    return jnp.concatenate([first[:1], own_first], 1), second[None]


KERNEL = Kernel(
    name="mosaic",
    needs=(
        "a Hopper GPU, JAX 0.11.2, float32, full covariances, one label a row, "
        f"at most {MAX_COLUMNS} features and at most {MAX_CLASSES} classes"
    ),
    supports=supports,
    runs_on=hopper.runs_on,
    configs=(Config(), Config(3, 264), Config(2, 528)),
    run=run,
)
