"""Student's t distribution, differentiable in its degrees of freedom too.

With u = ν/2 · safe_log(1 + t²/ν), the two tails beyond ±t hold I(u) / I(0), where
I(u) = ∫ᵤ^∞ e⁻ˢ / √(1 − e^(−2s/ν)) ds. A fixed double-exponential rule gives that to working
precision for every ν. The incomplete beta function has no derivative in ν, and fails for large ν
in float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_STEP = 1 / 16
_GRID = np.arange(-4.5, 4, _STEP)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_GRID)) * np.exp(-_NODES)


def _log_tails(u: Array, freedom: Array) -> Array:
    needed = (float(jnp.finfo(u.dtype).eps) / 10) ** 2 < _NODES
    nodes, weights = (a[needed].astype(u.dtype) for a in (_NODES, _WEIGHTS))

    def integral(u: Array) -> Array:
        return (weights * lax.rsqrt(-freedom * jnp.expm1(-2 * (u + nodes) / freedom))).sum()

    return jnp.log(integral(u) / integral(jnp.zeros_like(u))) - u


def two_sided_p(t: Array, freedom: Array) -> Array:
    """P(|T| > |t|) for each ``t``."""
    u = freedom / 2 * jnp.log1p(t * t / freedom)
    return jnp.exp(jax.vmap(_log_tails, (0, None))(u.ravel(), freedom)).reshape(t.shape)


def critical_value(level: Array, freedom: Array) -> Array:
    """The t with P(|T| < t) = ``level``."""

    def newton(root: Array, _: None) -> tuple[Array, None]:
        # In √u the log-tail is close to a parabola, and the start lies beyond the solution.
        value, slope = jax.value_and_grad(lambda root: _log_tails(root * root, freedom))(root)
        return root - (value - jnp.log1p(-level)) / slope, None

    root, _ = lax.scan(newton, jnp.sqrt(-jnp.log1p(-level)), length=8)
    return jnp.sqrt(freedom * jnp.expm1(2 * root * root / freedom))
