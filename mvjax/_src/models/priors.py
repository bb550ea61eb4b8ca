"""Class priors."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mvjax._src.core import checks, faults
from mvjax._src.core.checks import PerClass
from mvjax._src.core.faults import Checks
from mvjax._src.core.status import Status
from mvjax._src.core.transforms import no_derivative_where
from mvjax._src.linalg.arithmetic import safe_divide


def priors_of(
    weight: Float[Array, " k"], given: PerClass | None
) -> tuple[Float[Array, " k"], Checks]:
    """Priors that sum to 1 over the classes that have rows; by default, shares of the weight."""
    empty = faults.flag(~(weight.sum() > 0), Status.TOO_FEW_ROWS)
    if given is None:
        return safe_divide(weight, weight.sum()), empty
    priors = checks.per_class("priors", given, len(weight), weight.dtype)
    priors = jnp.broadcast_to(priors, weight.shape)
    # Scores hold a prior's logarithm. At −∞ that has lost the density of the class, which is what
    # the derivative of a posterior depends on.
    present = jnp.where(weight > 0, no_derivative_where((priors == 0) & (weight > 0), priors), 0)
    usable = (
        (priors >= 0).all()
        & (priors.sum() < 1 / jnp.finfo(priors.dtype).tiny)
        & (present.sum() > 0)
    )
    return safe_divide(present, present.sum()), [empty, faults.flag(~usable, Status.BAD_PRIORS)]
