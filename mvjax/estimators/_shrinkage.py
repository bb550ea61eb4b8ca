"""Ledoit and Wolf's second pass, over rows that may be on the host."""

from typing import Any

import jax

from mvjax._kernels.staging import Stager
from mvjax.estimators._base import refuse, warn
from mvjax.moments import Moments
from mvjax.shrinkage import _intensity


def ledoit_wolf_intensity(
    moments: Moments, rows: tuple[Any, Any, Any], *, final: bool
) -> jax.Array:
    """The intensity for each of the moments' scatters. ``rows`` is ``(X, y, weights)``."""
    return _intensity.intensity(moments, *_second_pass(moments, rows, final, standardise=False))


def toward_diagonal(moments: Moments, rows: tuple[Any, Any, Any], *, final: bool) -> Moments:
    """What ``shrinkage="auto"`` means in scikit-learn's classifiers."""
    return _intensity.toward_diagonal(
        moments, *_second_pass(moments, rows, final, standardise=True)
    )


def mind_weights(moments: Moments) -> None:
    """Warn of weights that sum to 1, which an intensity takes for a single row."""
    if moments.weight.sum() < 2 <= moments.count.sum():
        warn(
            "A weight counts copies of its row, and these sum to less than two rows, so the "
            "shrinkage is too strong. Scale them to sum to the number of rows."
        )


def _second_pass(
    moments: Moments, rows: tuple[Any, Any, Any], final: bool, *, standardise: bool
) -> tuple[jax.Array, Any]:
    if moments.diagonal:
        refuse("shrinkage", "auto", "it needs kind 'quadratic' or 'linear'")
    if not final:
        refuse("shrinkage", "auto", "it reads all rows twice, which partial_fit cannot")
    mind_weights(moments)
    scales, stager = _intensity.unit_scales(moments, standardise=standardise), Stager()
    return scales, sum(
        stager.launched(_intensity.fourth_sums(moments, scales, *chunk))
        for _, chunk in stager.chunks(rows[:2], rows[2], mask=True)
    )
