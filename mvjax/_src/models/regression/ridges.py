"""Checking penalties, and giving each target its own ridge.

One factorisation, at the least ridge, serves every target whose own is not so much greater that
digits would be lost. That is all of them, unless the ridges span many powers of ten and the columns
are nearly dependent. The others are then fitted again, from the least of their own.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from mvjax._src.core import checks, faults, options, validators
from mvjax._src.core.branching import worst_case
from mvjax._src.core.records import is_concrete
from mvjax._src.core.status import Status
from mvjax._src.models.regression.model import Regression, finished

_MOST_FITS = 8  # each serves ridges up to 40,000 times its own at the least


class Fit(NamedTuple):
    """A regression, whether it read its rows again, and for which targets it is not good enough."""

    model: Regression
    reread: Bool[Array, ""] | bool
    needs_refit: Bool[Array, " t"] | None


def checked_ridge(ridge: ArrayLike, t: int) -> ArrayLike:
    """``ridge`` as one number, or one for each of ``t`` targets if there are several."""
    if ridge is None or isinstance(ridge, str) or np.shape(ridge) not in ((), (t,)):
        shown = f"shape {np.shape(ridge)}" if np.ndim(ridge) else repr(ridge)
        raise ValueError(f"ridge must be one number, or one for each of {t} targets; got {shown}.")
    return ridge[0] if np.shape(ridge) == (1,) else ridge  # type: ignore[index]


def checked_factors(factors: ArrayLike | None, d: int, dtype: DTypeLike) -> Array | None:
    """``penalty_factor`` as one number for each of ``d`` features, or None."""
    if factors is None:
        return None
    if isinstance(factors, str) or np.shape(factors) != (d,):
        raise ValueError(
            f"penalty_factor must hold one number for each of {d} features; "
            f"got shape {np.shape(factors)}."
        )
    return checks.real("penalty_factor", factors).astype(dtype)


class _Progress(NamedTuple):
    model: Regression
    reread: Bool[Array, ""]
    waiting: Bool[Array, " t"]


def fit_own_ridges(fit: Callable[[Array, Array], Fit], ridges: Float[Array, " t"]) -> Fit:
    """Call ``fit(least, extra)``, which gives target j the ridge least + extra[j], as needed."""

    def advance(so_far: _Progress | None) -> _Progress:
        waiting = None if so_far is None else so_far.waiting
        return _take(so_far, fit(*_above_least(ridges, waiting)), ridges)

    def advance_if_needed(so_far: _Progress, _: None) -> tuple[_Progress, None]:
        needed = worst_case(so_far.waiting.any())
        return lax.cond(needed, jax.checkpoint(advance), lambda same: same, so_far), None

    refine, progress = options.current().refine, advance(None)
    if refine and is_concrete(progress.waiting):
        for _ in range(_MOST_FITS - 1):
            progress = advance(progress) if jax.device_get(progress.waiting).any() else progress
    elif refine:  # the loop makes the first fit too, so that only one is compiled
        start = jax.tree.map(jnp.zeros_like, progress)
        start = start._replace(waiting=~start.waiting)
        progress, _ = lax.scan(advance_if_needed, start, length=_MOST_FITS)
    return Fit(_finish(progress, ridges, refine), progress.reread, None)


@jax.jit
def _above_least(ridges: Array, waiting: Array | None) -> tuple[Array, Array]:
    waiting = jnp.ones_like(ridges, bool) if waiting is None else waiting
    least = lax.stop_gradient(jnp.where(waiting, ridges, jnp.inf).min())
    least = jnp.where(waiting.any(), least, lax.stop_gradient(ridges.max()))
    return least, jnp.where(waiting, ridges - least, 0)


@jax.jit
def _take(so_far: _Progress | None, fit: Fit, ridges: Array) -> _Progress:
    """The new fit's results for the targets that were waiting, and which of them still are."""
    model = fit.model.replace(whitener=None, null_space=None, variances=None)
    reread = jnp.asarray(fit.reread)
    assert fit.needs_refit is not None
    # With no ridge, slopes that are not unique are chosen by another rule.
    unlike = (model.ridge == 0) & (ridges > 0) & (model.rank < len(model.centre))
    waiting = (fit.needs_refit | unlike) & (model.status == 0)
    if so_far is None:
        return _Progress(model, reread, waiting)
    names = "coef", "intercept", "level", "residual_ss"
    own = {
        name: jnp.where(
            lax.expand_dims(so_far.waiting, range(getattr(model, name).ndim - 1)),
            getattr(model, name),
            getattr(so_far.model, name),
        )
        for name in names
    }
    # What all targets share comes from the first fit.
    is_first = so_far.waiting.all()
    shared = jax.tree.map(lambda a, b: jnp.where(is_first, a, b), model, so_far.model)
    fault = jnp.where(so_far.waiting.any() & (shared.status == 0), model.fault, shared.fault)
    return _Progress(
        shared.replace(**own, fault=fault), so_far.reread | reread, so_far.waiting & waiting
    )


@functools.partial(jax.jit, static_argnames="refine")
def _finish(progress: _Progress, ridges: Array, refine: bool) -> Regression:
    fault = faults.first(
        validators.of_options(penalties=[ridges]),
        progress.model.fault,
        faults.flag(progress.waiting, Status.ILL_CONDITIONED if refine else Status.UNRESOLVED),
    )
    return finished(progress.model.replace(ridge=ridges, fault=fault), None, vector=False)
