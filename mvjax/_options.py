"""Choices that change how a result is computed, and not what it means."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax


class Options(NamedTuple):
    products: str = "float32"
    fused: bool = False
    max_entries: int = 2**29


# Part of every jit cache key, so a function compiled under other options is never reused.
_current = jax.make_user_context(Options())


def current() -> Options:
    """The options in force."""
    return _current.value


@contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Set options for the calls made, or traced, inside a ``with`` block on this thread.

    Args:
        products: How a GPU multiplies float32 rows when scoring. ``"float32"`` (the default) is
            exact to float32. ``"bf16x6"`` reaches about the same accuracy on the matrix units of
            Ampere and later. ``"tf32"`` keeps three digits. Fits always use float32.
        fused: Score full covariances with the fused Hopper kernel where it applies.
        max_entries: The largest table or feature expansion that mvjax agrees to allocate.

    >>> with mv.options(products="tf32"):
    ...     labels = mv.discriminant.predict(mv.discriminant.fit(X, y, 3), X)
    """
    chosen = Options(**(current()._asdict() | changes))
    if chosen.products not in ("float32", "bf16x6", "tf32"):
        raise ValueError(
            f"products must be 'float32', 'bf16x6' or 'tf32'; got {chosen.products!r}."
        )
    with _current(chosen):
        yield
