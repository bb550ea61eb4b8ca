"""Whether a record's fields have the types and shapes that their annotations declare."""

import contextlib
import dataclasses
import types
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import AbstractArray, Array, Float, Int, Real, Shaped, jaxtyped

from mvjax._src.core.records import Record, Struct
from mvjax._src.io.save.migration import record_fields
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.linalg.structures import Diagonal, Full
from mvjax._src.models.discrete import Counts, Discrete
from mvjax._src.models.discriminant.kinds import moments_needed
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.gaussian.record import Gaussian
from mvjax._src.models.regression.inference import Summary
from mvjax._src.moments.record import Moments

Shape = tuple[int, ...]
Tree = TypeVar("Tree")


# Any: a file may hold anything.
def build_record(cls: type[Record], fields: dict[str, Any]) -> Record:
    """The record with these fields, checked. A stack's axis may be the first or the last."""

    def with_batch_axis(axis: int) -> Record:
        leading = _move_axis(fields, axis, 0)
        for part in leading.values():  # a migration may compute with these
            if isinstance(part, Struct) and not isinstance(part, Record):
                check_struct(part, np.shape(leading["fault"])[:-1])
        record = cls(**record_fields(cls, leading))
        check_record(record)
        return _move_axis(record, 0, axis)

    with jax.enable_x64(True):  # a record of an earlier format derives fields, in its own type
        try:
            return with_batch_axis(0)
        except (TypeError, ValueError):
            with contextlib.suppress(TypeError, ValueError):
                return with_batch_axis(-1)
            raise


def _move_axis(tree: Tree, source: int, destination: int) -> Tree:
    def move(leaf: object) -> object:
        if source == destination or not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        return (jnp if isinstance(leaf, jax.Array) else np).moveaxis(leaf, source, destination)

    return jax.tree.map(move, tree)


def check_record(record: Record, **lengths: int) -> None:
    """Raise a ``ValueError`` unless the fields agree, and the named axes have these ``lengths``.

    A stack of records, as from ``vmap``, has its fault's leading axes on every array.
    """
    if np.ndim(record.fault) == 0:  # a class taken with jax.tree.map, which slices the fault too
        record = record.replace(fault=np.broadcast_to(record.fault, 3))
    with jaxtyped("context"):  # type: ignore[call-overload]
        _bind(**lengths)
        _check_fields(record, np.shape(record.fault)[:-1])


def check_struct(struct: Struct, batch: Shape = (), **lengths: int) -> None:
    """:func:`check_record` for a part, which has no fault to show its leading ``batch`` axes."""
    with jaxtyped("context"):  # type: ignore[call-overload]
        _bind(**lengths)
        _check_fields(struct, batch)


def _check_fields(struct: Struct, batch: Shape) -> None:
    fields: Any = dataclasses.fields(struct)  # type: ignore[arg-type]
    for field in fields:
        if field.metadata.get("static"):  # these first, since the rest depends on them
            _require(struct, field.name, field.type, batch)
    narrowed = _narrowed(struct, batch)
    for field in fields:
        _require(struct, field.name, narrowed.get(field.name, field.type), batch)


def _require(struct: Struct, name: str, annotation: object, batch: Shape) -> None:
    if not _matches(getattr(struct, name), annotation, batch):
        raise ValueError(
            f"{type(struct).__name__}.{name} has the wrong type, or a shape that disagrees with "
            "the other fields"
        )


# Any: annotations are taken apart at run time.
def _narrowed(struct: Struct, batch: Shape) -> dict[str, Any]:
    """Fix the axes, and narrow the annotations, that a record's settings decide."""
    match struct:
        case Moments():
            classes, features = "1" if struct.pooled else "*k", "d" if struct.diagonal else "d d"
            if struct.n_targets:
                _bind(rows=np.shape(struct.mean)[-1] - struct.n_targets + 1)
                features = "rows d"
            scatter = Float[Array, f"{classes} {features}"]
            each, mean = Float[Array, "*k"], Float[Array, "*k d"]
            return {"scatter": scatter, "_lost": tuple[each, each, mean, scatter]}  # type: ignore[valid-type]
        case Counts():
            _bind(categories=sum(struct.n_categories))
            return {"_lost": tuple[Float[Array, " k"], Float[Array, "k categories"]]}
        case Discrete():
            _bind(categories=sum(struct.n_categories))
        case Summary():
            _bind(p=len(struct.names))
        case Gaussian():
            _bind(stack=1)
        case Discriminant():
            form, (k,) = moments_needed(struct.kind), np.shape(struct.priors)[len(batch) :]
            _bind(stack=1 if form.pooled or struct.slopes is not None else k)
            return {"structure": Diagonal if form.diagonal else Full | LowRank}
    return {}


def _bind(**lengths: int) -> None:
    for axis, length in lengths.items():
        annotation: Any = Shaped[Any, axis]
        if not isinstance(jax.ShapeDtypeStruct((length,), bool), annotation):
            raise ValueError(f"axis {axis} cannot have length {length}")


def _matches(value: Any, annotation: Any, batch: Shape) -> bool:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return any(_matches(value, part, batch) for part in parts)
    if origin is Literal:
        return isinstance(value, str) and value in parts
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(parts) == len(value) and all(
            _matches(item, part, batch) for item, part in zip(value, parts, strict=True)
        )
    if issubclass(annotation, AbstractArray):
        return _is_array(value, annotation, batch)
    if annotation in (bool, int):  # a flag may have been given as 1, and either as NumPy's
        return isinstance(value, int | np.integer | np.bool_)
    if isinstance(value, Struct) and isinstance(value, annotation):
        _check_fields(value, batch)
    return isinstance(value, annotation)


def _is_array(value: object, annotation: Any, batch: Shape) -> bool:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        return False
    shape, dtype = np.shape(value), getattr(value, "dtype", type(value))
    one = jax.ShapeDtypeStruct(shape[len(batch) :], dtype)
    # All of a structure's arrays hold as many covariances: one, or one for each class.
    axes = annotation.dim_str.replace("#k", "stack")
    # Casting a whole record with jax.tree.map makes floats of its integers too, and it still works.
    kind = Real if annotation.dtype is Int else annotation.dtype
    return shape[: len(batch)] == batch and isinstance(one, kind[Any, axes])
