"""What every classifier shares: priors going in, and decisions coming out of a block of scores."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mvjax import _checks, _status
from mvjax._checks import PerClass
from mvjax._kernels import tiny
from mvjax._kernels.products import divide, unfused
from mvjax._status import Fault, Status

Scores = Float[Array, "n k"]


def priors_of(
    weight: Float[Array, " k"], given: PerClass | None
) -> tuple[Float[Array, " k"], Fault]:
    """Priors that sum to 1 over the classes that have rows; by default, shares of the weight."""
    priors = weight
    if given is not None:
        priors = _checks.per_class("priors", given, len(weight), weight.dtype)
    present = jnp.where(weight > 0, priors, 0)
    usable = ((priors >= 0) & (priors < jnp.inf)).all() & (present.sum() > 0)
    fault = _status.first(
        _status.flag(~(weight > 0).any(), Status.TOO_FEW_ROWS),
        _status.flag(~usable, Status.BAD_PRIORS),
    )
    return divide(present, present.sum()), fault


def scores(block: Scores) -> Scores:
    """The scores, with NaN throughout a row that has no finite best."""
    return jnp.where(jnp.isfinite(block.max(1, keepdims=True)), block, jnp.nan)


def labels(block: Scores) -> Int[Array, " n"]:
    """The best class, or −1 for a row that has no finite best."""
    k = block.shape[1]

    def by_argmax(block: Scores) -> tuple[Array, Array]:
        best = lax.argmax(block, 1, jnp.int32)  # a NaN wins
        return best, jnp.take_along_axis(block, best[:, None], 1, mode="promise_in_bounds")[:, 0]

    def by_matching(block: Scores) -> tuple[Array, Array]:
        # A CPU vectorises plain reductions and not argmax. Both must read the same stored bits.
        block = unfused(block)
        top, column = block.max(1), jnp.arange(k, dtype=jnp.int32)[None]
        others = jnp.where(jnp.isnan(block), jnp.int32(-1), k)
        return jnp.where(block == top[:, None], column, others).min(1), top

    if k <= tiny.MAX_FEATURES:
        best, top = tiny.best(block)
    else:
        on_cpu = by_matching if k > 16 else by_argmax
        best, top = lax.platform_dependent(block, cpu=on_cpu, default=by_argmax)
    return jnp.where(jnp.isfinite(top), best, -1)


def log_proba(block: Scores) -> Scores:
    """Log posteriors, which stay finite long after the posteriors underflow."""
    return jax.nn.log_softmax(block, axis=1)


def proba(block: Scores) -> Scores:
    """Posteriors."""
    return jax.nn.softmax(block, axis=1)
