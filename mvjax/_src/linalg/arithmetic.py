"""Products that state their precision, and arithmetic that stays finite or exact at the edges."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

# A GPU multiplies float32 as TF32 unless each product says otherwise.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def diagonal(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d"]:
    """The diagonal of each matrix."""
    d = matrix.shape[-1]
    return lax.slice_in_dim(lax.collapse(matrix, matrix.ndim - 2), 0, None, d + 1, axis=-1)


def from_diagonal(values: Float[Array, "*batch d"]) -> Float[Array, "*batch d d"]:
    """A diagonal matrix for each vector."""
    eye = jnp.eye(values.shape[-1], dtype=bool)
    return jnp.where(lax.expand_dims(eye, range(values.ndim - 1)), values[..., None], 0)


def symmetrised(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """The mean of each matrix and its transpose."""
    return matrix / 2 + matrix.mT / 2


def row_products(a: Float[Array, "*#batch n d"], b: Float[Array, "*#batch m d"]) -> Array:
    """``a bᵀ``. XLA would compile a written transpose as a program of its own."""
    return einsum("...nd,...md->...nm", a, b)


def congruence(directions: Array, covariance: Array) -> Array:
    """AΣAᵀ: the covariance of A @ x, if x has the covariance Σ."""
    return row_products(matmul(directions, covariance), directions)


def diagonal_congruence(directions: Array, variances: Array) -> Array:
    """:func:`congruence`, if x has independent entries with these ``variances``."""
    return row_products(directions * variances[..., None, :], directions)


@jax.custom_jvp
def gram(a: Float[Array, "*batch n d"]) -> Float[Array, "*batch n n"]:
    """``a aᵀ``. Its change is symmetric, so it takes one product and not two."""
    return matmul(a, a.mT)


@gram.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = row_products(*tangents, *primals)  # reverse mode stores no transpose
    return gram(*primals), half + half.mT


def row_gram(a: Float[Array, "*batch n d"]) -> Float[Array, "*batch n n"]:
    """``a aᵀ`` for wide rows, summed in panels of columns, since one long sum would drift."""
    d, panel = a.shape[-1], max(512, a.shape[-2])
    if d <= panel:
        return matmul(a, a.mT)
    body = d // panel * panel
    panels, rest = a[..., :body].reshape(*a.shape[:-1], -1, panel), a[..., body:]
    return einsum("...npd,...mpd->...pnm", panels, panels).sum(-3) + matmul(rest, rest.mT)


def saturated(values: Array) -> Array:
    """``values``, with the largest number for any that is not finite: zero times that is zero."""
    largest = lax.full_like(values, jnp.finfo(values.dtype).max)
    return lax.select(lax.is_finite(values), values, largest)


@functools.partial(jax.jit, inline=True)
def safe_divide(a: Array | float, b: Array) -> Array:
    """``a / b``, and 0 with a finite gradient where ``b`` is 0. ``b`` matches leading axes."""
    b = lax.expand_dims(b, range(b.ndim, jnp.ndim(a)))
    ratio = a / lax.select(b == 0, lax.full_like(b, 1), b)
    return lax.select(jnp.broadcast_to(b == 0, ratio.shape), lax.full_like(ratio, 0), ratio)


def safe_log(x: Array) -> Array:
    """``log x``, with a finite gradient where it is −∞."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def safe_sqrt(x: Array) -> Array:
    """``√x``, and 0 with a finite gradient where ``x`` is 0 or has rounded below it."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


class Compensated(NamedTuple):
    """A number in doubled precision: its rounded value, and the error of that rounding."""

    value: Array
    error: Array

    @classmethod
    def exactly(cls, value: Array) -> "Compensated":
        """``value``, with no error."""
        return cls(value, jnp.zeros_like(value))

    def plus(self, other: "Compensated") -> "Compensated":
        """The sum of the two, in doubled precision."""
        total = two_sum(self.value, other.value)
        return two_sum(total.value, total.error + self.error + other.error)

    def minus(self, other: "Compensated") -> "Compensated":
        """The difference of the two, in doubled precision."""
        return self.plus(Compensated(-other.value, -other.error))


def two_sum(a: Array, b: Array) -> Compensated:
    """``a + b`` rounded, and what the rounding lost, by Knuth's method."""
    total = a + b
    from_b = total - a
    return Compensated(total, lax.stop_gradient((a - (total - from_b)) + (b - from_b)))
