"""What every classifier shares: priors going in, and decisions coming out of a block of scores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mvjax import _checks, _status
from mvjax._checks import PerClass
from mvjax._kernels import tiny
from mvjax._kernels.products import divide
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
    if block.shape[1] <= tiny.MAX_FEATURES:
        best, top = tiny.best(block)
    else:
        best = jax.lax.argmax(block, 1, jnp.int32)  # a NaN wins
        top = jnp.take_along_axis(block, best[:, None], 1, mode="promise_in_bounds")[:, 0]
    return jnp.where(jnp.isfinite(top), best, -1)


def log_proba(block: Scores) -> Scores:
    """Log posteriors, which stay finite long after the posteriors underflow."""
    return jax.nn.log_softmax(block, axis=1)


def proba(block: Scores) -> Scores:
    """Posteriors."""
    return jax.nn.softmax(block, axis=1)
