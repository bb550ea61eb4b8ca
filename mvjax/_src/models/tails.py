"""The tails of Student's t and of the F distribution, differentiable in their degrees of freedom.

With u = ν/2 · log(1 + t²/ν), the two tails beyond ±t hold I(u) / I(0), where
I(u) = ∫ᵤ^∞ e⁻ˢ / √(1 − e^(−2s/ν)) ds. A fixed double-exponential rule gives that to working
precision for every ν. The incomplete beta function has no derivative in ν, and fails for large ν
in float32.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mvjax._src.linalg.arithmetic import Compensated

_STEP = 1 / 16
_GRID = np.arange(-4.5, 4, _STEP)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_GRID)) * np.exp(-_NODES)


def _integral(u: Array, freedom: Array) -> Array:
    """eᵘ I(u) / √ν, for each ``u``."""
    lines = np.stack([_NODES, _WEIGHTS]).reshape(2, -1, 8).swapaxes(0, 1)  # eight terms a step
    needed = (float(jnp.finfo(u.dtype).eps) / 10) ** 2 < lines[:, 0, -1]
    each = freedom[..., None] if jnp.ndim(freedom) else freedom

    def add_terms(total: Compensated, line: Array) -> tuple[Compensated, None]:
        nodes, weights = lax.expand_dims(line, range(1, u.ndim + 1))
        terms = weights * lax.rsqrt(-each * jnp.expm1(-2 * (u[..., None] + nodes) / each))
        return total.plus(Compensated.exactly(terms.sum(-1))), None

    nothing = Compensated.exactly(jnp.zeros_like(u + freedom))
    return lax.scan(add_terms, nothing, jnp.asarray(lines[needed], u.dtype))[0].value


def _log_tails(u: Array, freedom: Array) -> Array:
    return jnp.log(_integral(u, freedom) / _integral(jnp.zeros_like(freedom), freedom)) - u


def two_sided_p(t: Array, freedom: Array) -> Array:
    """P(|T| > |t|) for each ``t``."""
    u = freedom / 2 * jnp.log1p(t * t / freedom)
    return jnp.exp(_log_tails(u, freedom))


def beyond_ratio(ratio: Array, p: Array, freedom: Array, most: int) -> Array:
    """P(χ²(p) / χ²(``freedom``) > ``ratio``), an F tail, for a whole number p of at ``most``.

    Each two more degrees in p add one positive term to the tail of p = 0, or to that of p = 1,
    which is Student's. p and ``freedom`` are scalars, or have the shape of ``ratio``.
    """
    a, half = freedom / 2, p % 2 / 2
    u, log_y = a * jnp.log1p(ratio), jnp.log(a * ratio / (1 + ratio))
    steps = lax.expand_dims(jnp.arange(max(most // 2, 1), dtype=ratio.dtype), range(1, p.ndim + 1))
    powers = half[None] + steps
    growth = jnp.log((1 + powers[:-1] / a[None]) / powers[1:])
    first = 2 * half * jnp.log(math.sqrt(2) / _integral(jnp.zeros_like(freedom), freedom))
    factors = first[None] + jnp.cumulative_sum(growth, axis=0, include_initial=True)

    def add_term(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        power, log_factor = term
        return total + jnp.exp(log_factor + power * log_y - u), None

    terms = powers, jnp.where(2 * powers < p[None] - 1, factors, -jnp.inf)
    return lax.scan(add_term, 2 * half * jnp.exp(_log_tails(u, freedom)), terms)[0]


def critical_value(level: Array, freedom: Array) -> Array:
    """The t with P(|T| < t) = ``level``."""

    def newton(root: Array, _: None) -> tuple[Array, None]:
        # In √u the log-tail is close to a parabola, and the start lies beyond the solution.
        value, slope = jax.value_and_grad(lambda root: _log_tails(root * root, freedom))(root)
        return root - (value - jnp.log1p(-level)) / slope, None

    root, _ = lax.scan(newton, jnp.sqrt(-jnp.log1p(-level)), length=8)
    return jnp.sqrt(freedom * jnp.expm1(2 * root * root / freedom))
