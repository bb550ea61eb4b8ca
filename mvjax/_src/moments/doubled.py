"""Moments that hold all that their float32 rows did, for rows that can be read only once.

An ill-conditioned fit reads the rows again. A stream cannot, so if its first rows are
nearly collinear, or too few to show that they are not, it sums them in float64 and keeps each sum
as a pair of float32. Such *doubled* moments stand in for the rows in a second pass.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mvjax._src.core import faults, status, validators
from mvjax._src.core.dtypes import cast_floats
from mvjax._src.core.transforms import is_traced, with_jvp
from mvjax._src.linalg import rank
from mvjax._src.linalg.arithmetic import Compensated, congruence
from mvjax._src.moments import float_range
from mvjax._src.moments.record import Moments, as_doubled, sums_about, totals_of, widened
from mvjax._src.ops.class_sums import Sums, SumsAbout, squares_in

Summary = TypeVar("Summary")

_FEW_COLUMNS = 128
_MOST_COLUMNS = 1024  # past this, a chunk has too few rows to show that it needs no doubling

Reader = Callable[[Callable[..., Summary]], Iterator[tuple[int, Summary]]]
"""Given a function of a chunk of rows, yields each chunk's length and what the function gives."""


def parts_after(
    total: Summary | None, read: Reader[Summary], summarise: Callable[..., Summary]
) -> Iterator[tuple[int, Summary]]:
    """``read(summarise)``: summaries to merge into ``total``, doubled if they need to be."""

    def doubled(X: Any, *arrays: Any, **options: Any) -> Any:
        with jax.enable_x64(True):
            return _checked_as_doubled(summarise(X.astype(np.float64), *arrays, **options))

    if isinstance(total, Moments) and total._is_doubled:
        # To ask costs a factorisation, which only a small scatter can afford for every batch.
        is_known = total.mean.shape[-1] > _FEW_COLUMNS and _rows_a_column(total) > 8
        return read(doubled if is_known or _may_hide(total) else summarise)
    parts = read(summarise)
    first = list(itertools.islice(parts, 1 if total is None else 0))
    return read(doubled) if first and _may_hide(first[0][1]) else itertools.chain(first, parts)


def is_doubled(summary: object) -> bool:
    """Whether ``summary`` is doubled moments."""
    return isinstance(summary, Moments) and summary._is_doubled


def _rows_a_column(moments: Moments) -> float:
    spare = np.maximum(jax.device_get(moments.count) - 1, 0).sum()
    return float(spare / moments.mean.shape[-1])


def _may_hide(moments: object) -> bool:
    """Whether these are float32 moments whose noise may be a twentieth of some variance."""
    if not isinstance(moments, Moments) or moments.diagonal or moments.n_targets:
        return False
    if moments.mean.dtype != jnp.float32 or moments.fault.ndim > 1 or is_traced(moments):
        return False
    if (d := moments.mean.shape[-1]) > _MOST_COLUMNS:
        return False
    if _rows_a_column(moments) < 2:
        return True
    scatter = jax.device_get(moments.scatter).reshape(-1, d, d).sum(0).astype(float)
    squares = np.diag(scatter)
    if not np.isfinite(scatter).all():
        return False
    noise = np.where(squares > 0, 20 * rank.resolution(moments.mean) * squares, -1)
    try:
        np.linalg.cholesky(scatter - np.diag(noise))
    except np.linalg.LinAlgError:
        return True
    return False


@jax.jit
def _checked_as_doubled(wide: Moments) -> Moments:
    """Float64 moments as doubled ones, with the faults of float32's range."""
    moments = as_doubled(wide)
    count, weight, squares = moments.count, moments.weight, squares_in(moments.scatter)
    spread = float_range.Spread.of(count, weight, totals_of(moments).mean, squares)
    deviations = jnp.sqrt(squares_in(wide.scatter) / wide.weight.sum()).astype(weight.dtype)
    fault = faults.first(
        moments.fault,
        float_range.of_large_weights(weight),
        validators.of_sums(moments.mean, squares),
        faults.flag(float_range.are_small(weight.sum(), count.max()), status.Status.SMALL_WEIGHTS),
        float_range.of_columns(spread, jnp.atleast_2d(deviations)),
    )
    return moments.replace(fault=fault)


@jax.jit
def sums_of_doubled(about: SumsAbout, moments: Moments) -> Sums:
    """What a pass over the rows would give, from their doubled class ``moments``."""

    def in_float64(about: SumsAbout, moments: Moments) -> Sums:
        with jax.enable_x64(True):
            return cast_floats(
                _sums(cast_floats(about, jnp.float64), widened(moments)), jnp.float32
            )

    return with_jvp(in_float64, lambda _, *args: _sums(*args))(about, moments)


def _sums(about: SumsAbout, moments: Moments) -> Sums:
    first, second = sums_about(Compensated.exactly(about.centres), moments)
    second = second.sum(0, keepdims=True) if about.pooled else second
    if (preconditioner := about.preconditioner) is not None:
        turn: Array = preconditioner.bases
        if t := second.shape[-1] - turn.shape[-1]:
            eye = jnp.eye(t, dtype=turn.dtype)
            coef = (
                jnp.zeros_like(turn, shape=(turn.shape[-1], t))
                if preconditioner.coef is None
                else preconditioner.coef
            )
            turn = jnp.block([[turn[0], jnp.zeros_like(coef)], [-coef.T, eye]])[None]
        second = congruence(turn, second)
    return Sums(moments.count, moments.weight, first, second)
