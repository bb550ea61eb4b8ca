"""Files that are read while tracing, and so belong in every ``jit`` cache key."""

import os
from pathlib import Path

import jax

_stamps: dict[Path, int] = {}
_changes = jax.make_user_context(0)


def watch(path: Path) -> int:
    """When the file was last written, or 0. From now on, :func:`notice_changes` looks at it."""
    return _stamps.setdefault(path, _written_at(path))


def notice_changes() -> None:
    """Have every function traced again if a watched file has been written or deleted."""
    for path, stamp in tuple(_stamps.items()):
        if (now := _written_at(path)) != stamp:
            _stamps[path] = now
            _changes.set_global(_changes.value + 1)


def _written_at(path: Path) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
