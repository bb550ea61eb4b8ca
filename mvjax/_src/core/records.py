"""Frozen dataclasses that are pytrees: the base of every model, summary and pass's operands."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, Self, dataclass_transform

import jax
import numpy as np
from jaxtyping import Array, Int

from mvjax._src.core.status import Fault, Status

RECORDS: dict[str, type["Record"]] = {}
"""mvjax's records by name, which is how saved files refer to them."""

Names = tuple[str | int | None, ...]
"""A name for each column, in order. None stands for a target that came with no name."""


def as_names(labels: Iterable[Hashable]) -> Names:
    """A frame's column labels as plain data: any but a whole number or None becomes a string."""
    names = tuple(labels)
    return names if set(map(type, names)) <= {str, int} else tuple(map(_as_name, names))  # type: ignore[return-value]


def _as_name(label: Hashable) -> str | int | None:
    if isinstance(label, int | np.integer):
        return int(label)
    return None if label is None else str(label)


def static(*, default: object = dataclasses.MISSING) -> Any:
    """Declare a field that shapes the computation, and so is not traced."""
    return dataclasses.field(default=default, metadata={"static": True})


def internal(*, default: object = dataclasses.MISSING) -> Any:
    """Declare a field that the rest of mvjax reads, but that is not shown or promised to users."""
    return dataclasses.field(default=default, repr=False)


def to_device(array: np.ndarray) -> Array:
    """Copy ``array`` to the device with its type kept, whether or not x64 is on."""
    with jax.enable_x64(True):
        return jax.numpy.array(array)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static, internal))
class Struct:
    """Named arrays, and static settings, that pass through ``jit``, ``vmap`` and ``grad``."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)(cls)
        jax.tree_util.register_dataclass(cls)

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self._shown_fields())})"

    def _shown_fields(self) -> list[str]:
        return [
            f"{name}={_abbreviate(value)}"
            for name in public_fields(type(self))
            if (value := getattr(self, name)) is not None
        ]

    # JAX's own unpickling rounds float64 to float32 unless x64 is on.
    def __getstate__(self) -> dict[str, object]:
        return jax.device_get(vars(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(
            jax.tree.map(lambda x: to_device(x) if isinstance(x, np.ndarray) else x, state)
        )


class Record(Struct):
    """A result that users hold and save, with the fault, if any, met while computing it.

    Attributes:
        feature_names: The columns of the frame that it was made from, or None. Any frame or record
            that it later meets must have the same, in the same order.
    """

    fault: Fault
    feature_names: Names | None = static(default=None)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        RECORDS.setdefault(cls.__name__, cls)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if "feature_names" not in changes:
            return super().replace(**changes)
        names = changes.pop("feature_names")
        return super().replace(**changes)._with_names(None if names is None else as_names(names))

    def _with_names(self, names: Names | None) -> Self:
        """A copy in which it, and any record that it holds, has these ``feature_names``."""
        copy = object.__new__(type(self))  # several times quicker than ``replace``
        fields = vars(copy)
        fields.update(vars(self), feature_names=names)
        for field, value in fields.items():
            if isinstance(value, Record):
                fields[field] = value._with_names(names)
        return copy

    @property
    def status(self) -> Int[Array, "*batch"]:
        """A :class:`mvjax.Status` code, zero when all is well."""
        return self.fault[..., 0]

    def _shown_fields(self) -> list[str]:
        shown = super()._shown_fields()
        if is_concrete(self.fault) and self.fault.shape == (3,) and self.fault.dtype == np.int32:
            shown.append(f"status={Status(np.asarray(self.fault)[0]).name}")
        return shown


def public_fields(cls: type) -> list[str]:
    """The names of the fields that users may read, but for the fault."""
    names = (field.name for field in dataclasses.fields(cls) if field.repr)
    return [name for name in names if name != "fault" and not name.startswith("_")]


def is_concrete(value: object) -> bool:
    """Whether ``value`` is an array whose entries can be read now, as a traced one's cannot."""
    return isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)


def _abbreviate(value: object) -> str:
    if isinstance(value, tuple) and len(value) > 8:
        return f"({len(value)} values)"
    if not isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return repr(value)
    if is_concrete(value) and value.ndim <= 1 and value.size <= 4:
        return np.array2string(np.asarray(value), precision=4)
    return f"{value.dtype}{list(value.shape)}"
