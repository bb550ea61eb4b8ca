"""Models as JSON nodes that say how their arrays nest."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from mvjax._src.core.records import RECORDS, Record, to_device
from mvjax._src.io.save import wrappers
from mvjax._src.io.save.archive import Arrays
from mvjax._src.io.save.migration import LowRankOfFormat2
from mvjax._src.io.save.shapes import build_record
from mvjax._src.linalg.low_rank import without_rows
from mvjax._src.linalg.structures import Covariances
from mvjax._src.solvers.wide import WideScatter

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"


def encode(value: object, arrays: Arrays) -> Json:
    """JSON for ``value``: a scalar as it is, and anything else as ``[kind, content]``."""

    def store(array: object) -> str:
        name = str(len(arrays))
        arrays[name] = np.asarray(array)
        if arrays[name].dtype.kind == "V" and not arrays[name].dtype.names:
            raise TypeError(f"An .npz cannot hold {arrays[name].dtype}: cast it to float32.")
        if arrays[name].dtype.hasobject:
            raise TypeError(
                "An array that holds objects in its fields cannot be saved without pickle."
            )
        return name

    def fields(values: dict[str, object]) -> dict[str, Json]:
        return {name: encode(item, arrays) for name, item in values.items()}

    match value:
        case jax.Array():
            return ["jax", store(value)]
        case np.ndarray() if value.dtype.kind in "OT":  # labels and feature names
            return ["objects", [encode(item, arrays) for item in value.tolist()]]
        case np.generic():
            return ["scalar", store(value)]
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple() | range():
            kind = "list" if isinstance(value, list) else "tuple"
            return [kind, [encode(item, arrays) for item in value]]
        case dict():
            return ["dict", fields(value)]
        case Record():
            if RECORDS[type(value).__name__] is not type(value):
                raise TypeError(f"This {type(value).__name__} would load as another of that name.")
            build_record(type(value), vars(value))  # so that nothing is written that would not open
            return ["record", [type(value).__name__, fields(vars(without_rows(value)))]]
        case WideScatter():
            return ["structure", [type(value).__name__, fields(vars(value.without_rows()))]]
        case Covariances():
            return ["structure", [type(value).__name__, fields(vars(value))]]
        case _ if name := wrappers.name_of(value):
            return ["wrapper", [name, fields(wrappers.state_of(value))]]
        case _ if hasattr(value, "__array__"):
            array = np.asarray(value)
            return encode(array, arrays) if array.dtype.kind in "OT" else ["numpy", store(array)]
    raise TypeError(
        f"A {type(value).__name__} cannot be saved without pickle. If it is an argument of a "
        "wrapper, reset it with set_params first: the fitted model does not need it."
    )


# Any: a file may hold anything, and ``load`` reports whatever does not match.
def decode(node: Any, arrays: Arrays) -> Any:
    """The value that :func:`encode` wrote as ``node``. Takes its arrays out of ``arrays``."""

    def fields(values: dict[str, Json]) -> dict[str, Any]:
        return {name: decode(item, arrays) for name, item in values.items()}

    match node:
        case ["jax", name]:
            return to_device(arrays.pop(name))
        case ["numpy", name]:
            return arrays.pop(name)
        case ["scalar", name]:
            return arrays.pop(name)[()]
        case ["objects", items]:
            return np.array([decode(item, arrays) for item in items], dtype=object)
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(decode(item, arrays) for item in items)
        case ["dict", values]:
            return fields(values)
        case ["record", [name, values]]:
            if name not in RECORDS:
                raise ValueError(f"no record named {name!r:.40} has been imported")
            return build_record(RECORDS[name], fields(values))
        case ["structure", ["LowRank", {"row_scales": _} as values]]:
            return LowRankOfFormat2(**fields(values))
        case ["structure", ["WideScatter", values]]:
            return WideScatter(**fields(values))
        case ["structure", [name, values]]:
            return {cls.__name__: cls for cls in Covariances.__subclasses__()}[name](
                **fields(values)
            )
        case ["wrapper", [name, values]]:
            return wrappers.restore(name, fields(values))
        case list() | dict():
            raise ValueError(f"unknown entry {node!r:.40}")
    return node
