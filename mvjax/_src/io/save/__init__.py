"""Models on disk: one ``.npz`` of plain arrays, and a JSON header that says how they nest."""

import contextlib
import io
import json
import os
from typing import Any

import numpy as np

from mvjax._src.core.records import Record
from mvjax._src.io.save import archive, nodes, wrappers
from mvjax._src.io.save.archive import Arrays, File
from mvjax._src.io.save.migration import without_rows

FORMAT = 5
_HEADER = "mvjax"


def save(path: File, model: object) -> None:
    """Write a model, moments, counts or a wrapper to ``path``, whole or not at all.

    Args:
        path: The file to write, in ``.npz`` format. One that exists is replaced, and keeps its
            mode and the symbolic links to it. An open binary file is written to directly.
        model: One of mvjax's records, or a wrapper from ``mvjax.estimators``. A subclass of a
            wrapper is saved as that wrapper, and so is refused if it overrides any of it.

    Returns:
        Nothing. :func:`load` reads the file back.

    >>> mv.save(folder / "model.npz", mv.gaussian.fit(X))
    >>> mv.load(folder / "model.npz").mean.shape
    (4,)
    """
    if not _is_model(model):
        raise TypeError(f"Only mvjax's records and wrappers are saved; got {type(model).__name__}.")
    arrays: Arrays = {}
    arrays[_HEADER] = np.array(json.dumps({"format": FORMAT, "model": nodes.encode(model, arrays)}))
    archive.write(path, arrays)


# Any: the file decides which record or wrapper comes back.
def load(path: File) -> Any:
    """Read what :func:`save` wrote, bit for bit. No code in the file is run.

    A low-rank model is saved without its training rows, so its answers move by rounding.

    float64 arrays stay float64; compute with them under ``jax.enable_x64``, as wrappers do.

    Args:
        path: The file to read, or an open binary file. A damaged one raises a ``ValueError``.

    Returns:
        A record or a wrapper, of the type that was saved.

    >>> mv.save(folder / "moments.npz", mv.moments.compute(X))
    >>> type(mv.load(folder / "moments.npz")).__name__
    'Moments'
    """
    if isinstance(path, io.TextIOBase):
        raise TypeError("The file is open as text: open it with mode 'rb'.")
    is_path = isinstance(path, str | bytes | os.PathLike)
    name = os.fsdecode(path) if is_path else "The file"  # type: ignore[arg-type]
    with open(path, "rb") if is_path else contextlib.nullcontext(path) as file:  # type: ignore[arg-type]
        try:
            arrays = archive.read(file)  # type: ignore[arg-type]
        except archive.NotAloneError:
            raise ValueError(
                f"{name} holds something before its last model, as when two were saved to one "
                "open file. Save each to a file of its own."
            ) from None
        except archive.DAMAGE as error:
            raise ValueError(f"{name} is cut short, damaged, or not an mvjax file.") from error
    arrays.pop("allow_pickle", None)  # NumPy before 2.2 took this keyword for an array
    if _HEADER not in arrays:
        raise ValueError(f"{name} is not an mvjax file: it has no format header.")
    try:
        header = json.loads(arrays.pop(_HEADER).item())
        if header["format"] <= FORMAT:
            model = _model(header["model"], arrays)
            return without_rows(model) if header["format"] < 5 else model
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{name} is damaged, or from a newer mvjax: {error!r}.") from error
    raise ValueError(
        f"{name} has format {header['format']}, newer than this mvjax's {FORMAT}. Upgrade mvjax."
    )


def _model(node: nodes.Json, arrays: Arrays) -> object:
    model = nodes.decode(node, arrays)
    if arrays or not _is_model(model):
        raise ValueError("it holds something other than one model")
    return model


def _is_model(value: object) -> bool:
    return isinstance(value, Record) or wrappers.name_of(value) is not None
