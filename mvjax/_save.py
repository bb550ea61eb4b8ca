"""Models on disk: one ``.npz`` of plain arrays, and a JSON header that says how they nest."""

import importlib
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from mvjax._core.records import RECORDS, Record, to_device
from mvjax._linalg.structures import Covariances

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

FORMAT = 2
_HEADER = "mvjax"


def save(path: str | os.PathLike[str], model: object) -> None:
    """Write a model, moments, counts or a wrapper to ``path``, whole or not at all.

    Args:
        path: The file to write, in ``.npz`` format. One that exists is replaced.
        model: One of mvjax's records, or a wrapper from ``mvjax.estimators``.

    Returns:
        Nothing. :func:`load` reads the file back.

    >>> mv.save(folder / "model.npz", mv.gaussian.fit(X))
    >>> mv.load(folder / "model.npz").mean.shape
    (4,)
    """
    if not isinstance(model, Record) and not _is_wrapper(model):
        raise TypeError(f"Only mvjax's records and wrappers are saved; got {type(model).__name__}.")
    arrays: dict[str, np.ndarray] = {}
    arrays[_HEADER] = np.array(json.dumps({"format": FORMAT, "model": _encode(model, arrays)}))
    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


# Any: the file decides which record or wrapper comes back.
def load(path: str | os.PathLike[str]) -> Any:
    """Read what :func:`save` wrote, bit for bit. No code in the file is run.

    float64 arrays stay float64; compute with them under ``jax.enable_x64``, as wrappers do.

    Args:
        path: The file to read.

    Returns:
        A record or a wrapper, of the type that was saved.

    >>> mv.save(folder / "moments.npz", mv.moments.compute(X))
    >>> type(mv.load(folder / "moments.npz")).__name__
    'Moments'
    """
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            ValueError,
            RuntimeError,
        ) as error:
            raise ValueError(f"{path} is cut short, damaged, or not an mvjax file.") from error
    if _HEADER not in arrays:
        raise ValueError(f"{path} is not an mvjax file: it has no format header.")
    try:
        header = json.loads(str(arrays[_HEADER]))
        if header["format"] <= FORMAT:
            return _decode(header["model"], arrays)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or from a newer mvjax: {error!r}.") from error
    raise ValueError(
        f"{path} has format {header['format']}, newer than this mvjax's {FORMAT}. Upgrade mvjax."
    )


def _is_wrapper(value: object) -> bool:
    return type(value).__module__.startswith("mvjax.estimators.")


def _encode(value: object, arrays: dict[str, np.ndarray]) -> Json:
    """JSON for ``value``: a scalar as it is, and anything else as ``[kind, content]``."""

    def store(array: object) -> str:
        name = str(len(arrays))
        arrays[name] = np.asarray(array)
        return name

    def fields(values: dict[str, object]) -> dict[str, Json]:
        return {name: _encode(item, arrays) for name, item in values.items()}

    match value:
        case jax.Array():
            return ["jax", store(value)]
        case np.ndarray() if value.dtype.kind in "OT":  # labels and feature names
            return ["objects", [_encode(item, arrays) for item in value.tolist()]]
        case np.generic():
            return ["scalar", store(value)]
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple() | range():
            kind = "list" if isinstance(value, list) else "tuple"
            return [kind, [_encode(item, arrays) for item in value]]
        case dict():
            return ["dict", fields(value)]
        case Record():
            return ["record", [type(value).__name__, fields(vars(value))]]
        case Covariances():
            return ["structure", [type(value).__name__, fields(vars(value))]]
        case _ if _is_wrapper(value):
            return ["wrapper", [type(value).__name__, fields(vars(value))]]
        case _ if hasattr(value, "__array__"):
            array = np.asarray(value)
            return _encode(array, arrays) if array.dtype.kind in "OT" else ["numpy", store(array)]
    raise TypeError(
        f"A {type(value).__name__} cannot be saved without pickle. If it is an argument of a "
        "wrapper, reset it with set_params first: the fitted model does not need it."
    )


# Any: a file may hold anything, and ``load`` reports whatever does not match.
def _decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The value that :func:`_encode` wrote as ``node``."""

    def fields(values: dict[str, Json]) -> dict[str, Any]:
        return {name: _decode(item, arrays) for name, item in values.items()}

    match node:
        case ["jax", name]:
            return to_device(arrays[name])
        case ["numpy", name]:
            return arrays[name]
        case ["scalar", name]:
            return arrays[name][()]
        case ["objects", items]:
            return np.array([_decode(item, arrays) for item in items], dtype=object)
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_decode(item, arrays) for item in items)
        case ["dict", values]:
            return fields(values)
        case ["record", [name, values]]:
            with jax.enable_x64(True):  # a record of format 1 derives fields, in its own type
                return RECORDS[name](**fields(values))
        case ["structure", [name, values]]:
            return {cls.__name__: cls for cls in Covariances.__subclasses__()}[name](
                **fields(values)
            )
        case ["wrapper", [name, values]]:
            estimators = importlib.import_module("mvjax.estimators")
            # Built first, so that arguments newer than the file get their defaults.
            wrapper = {known: getattr(estimators, known) for known in estimators.__all__}[name]()
            vars(wrapper).update(fields(values))
            return wrapper
        case list() | dict():
            raise ValueError(f"unknown entry {node!r:.40}")
    return node
