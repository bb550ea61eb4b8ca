"""Choices that change how a result is computed, and not what it means."""

import numbers
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple, TypedDict, Unpack, get_args

import jax

Products = Literal["auto", "float32", "bf16x6", "tf32"]
Kernels = Literal["auto", "xla", "native", "mosaic", "split"]


class Choice(NamedTuple):
    """One way to run a pass over rows: the pass, an implementation's name, and a config."""

    pass_name: str
    form: str
    config: Hashable


class Options(NamedTuple):
    """The settings of :func:`options`, :func:`pinned` and `plans.marking_plans`."""

    products: Products = "auto"
    kernels: Kernels = "auto"
    fused: bool = False
    refine: bool = True
    max_entries: int = 2**29
    pinned: tuple[Choice, ...] = ()
    marks_plans: bool = False


class _Changes(TypedDict, total=False):
    products: Products
    kernels: Kernels
    fused: bool
    refine: bool
    max_entries: int


# Part of every jit cache key, so a function compiled under other options is never reused.
_current = jax.make_user_context(Options())


def current() -> Options:
    """The options in force on this thread."""
    return _current.value


@contextmanager
def options(**changes: Unpack[_Changes]) -> Iterator[None]:
    """Set options for the calls made, or traced, inside a ``with`` block on this thread.

    Args:
        refine: Whether a fit of nearly singular data may read the rows again; by default it may.
            With False, fits and scores make no branch or loop on a value, so they compile sooner
            and the host never waits for a GPU. A fit is then as accurate as one from moments, and
            has ``Status.UNRESOLVED`` if one factorisation cannot resolve the data. Only the EM of
            ``impute.fit`` still loops until it converges.
        kernels: Which code visits the rows. With ``"auto"`` (the default), a CPU runs the native
            kernels wherever they are the faster, and a GPU runs the XLA implementation unless
            tuning has found another right and faster on its kind of card. ``"xla"`` is the XLA
            implementation, always. ``"native"`` is like ``"auto"`` on a CPU, but raises a
            ``ValueError`` if the kernels were not built. ``"mosaic"`` demands the Hopper kernels,
            and ``"split"`` the float16 split product: a call that has such an implementation, and
            that it cannot serve, raises a ``ValueError`` with the reason. But ``top_k``, and a
            fit's rare second pass, take the XLA implementation.
        products: How a GPU multiplies float32 rows when scoring in the XLA implementation.
            ``"float32"`` is one plain product. ``"bf16x6"`` is six on the matrix units of Ampere
            and later, and as accurate. ``"auto"`` (the default) takes those for wide products on
            the cards where they pay. ``"tf32"`` keeps three digits. Fits use float32, since their
            rank depends on it. With any value but the default, scoring ignores a tuning record.
        fused: Score with a Hopper kernel wherever it can serve, tuned or not. Fits are unaffected.
        max_entries: The largest table or feature expansion that mvjax agrees to allocate.

    Returns:
        A context manager. The previous options come back when its block ends.

    >>> with mv.options(products="tf32"):
    ...     labels = mv.discriminant.predict(mv.discriminant.fit(X, y, 3), X)
    """
    if unknown := changes.keys() - _Changes.__annotations__.keys():
        known = ", ".join(_Changes.__annotations__)
        raise TypeError(f"There is no option {min(unknown)!r}. The options are {known}.")
    chosen = current()._replace(**changes)
    for name, allowed in [
        ("products", get_args(Products)),
        ("kernels", get_args(Kernels)),
        ("fused", (False, True)),
        ("refine", (False, True)),
    ]:
        if (value := getattr(chosen, name)) not in allowed:
            raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}; got {value!r}.")
    if not isinstance(chosen.max_entries, numbers.Real) or not chosen.max_entries >= 1:
        raise ValueError(f"max_entries must be a number of at least 1; got {chosen.max_entries!r}.")
    with _current(chosen):
        yield


@contextmanager
def pinned(*choices: Choice) -> Iterator[None]:
    """Run some passes by a given implementation and config on any device, for tuning and tests.

    A kernel gives way to the XLA implementation on operands that it does not support. Passes that
    are not pinned take no native kernel, since it might stand in for one that is.
    """
    with _current(current()._replace(pinned=choices + current().pinned)):
        yield


def restored(earlier: Options) -> AbstractContextManager[None]:
    """Put back, inside a ``with`` block, options that :func:`current` gave."""
    return _current(earlier)


def target_chip() -> str:
    """The name of the chip that code is being traced for, such as "NVIDIA H100 80GB HBM3"."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    if device is None or isinstance(device, str):  # the default device may be a platform's name
        device = jax.devices(device)[0]
    return device.device_kind
