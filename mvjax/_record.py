"""The base of every model and summary: a frozen dataclass that is a pytree."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import numpy as np
from jaxtyping import Array, Int

from mvjax._status import Fault, Status

RECORDS: dict[str, type["Record"]] = {}
"""mvjax's records by name, which is how saved files refer to them."""


def static() -> Any:
    """Declare a field that shapes the computation, and is not traced."""
    return dataclasses.field(metadata={"static": True})


def to_device(array: np.ndarray) -> Array:
    """Transfer with the type kept, whether or not x64 is on."""
    with jax.enable_x64(True):
        return jax.numpy.array(array)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)(cls)
        jax.tree_util.register_dataclass(cls)


class Record(_Frozen):
    """Arrays with a name each, and the fault, if any, met while computing them."""

    fault: Fault

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        RECORDS.setdefault(cls.__name__, cls)

    @property
    def status(self) -> Int[Array, "*batch"]:
        """A :class:`mvjax.Status` code, zero when all is well."""
        return self.fault[..., 0]

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        shown = [
            f"{name}={_brief(value)}"
            for name, value in vars(self).items()
            if name != "fault" and not name.startswith("_") and value is not None
        ]
        if _concrete(self.fault) and self.fault.shape == (3,) and self.fault.dtype == np.int32:
            shown.append(f"status={Status(np.asarray(self.fault)[0]).name}")
        return f"{type(self).__name__}({', '.join(shown)})"

    # JAX's own unpickling rounds float64 to float32 unless x64 is on.
    def __getstate__(self) -> dict[str, Any]:
        return jax.device_get(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            jax.tree.map(lambda x: to_device(x) if isinstance(x, np.ndarray) else x, state)
        )


def _concrete(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)


def _brief(value: Any) -> str:
    if isinstance(value, tuple) and len(value) > 8:
        return f"({len(value)} values)"
    if not hasattr(value, "dtype"):
        return repr(value)
    if _concrete(value) and value.ndim <= 1 and value.size <= 4:
        return np.array2string(np.asarray(value), precision=4)
    return f"{value.dtype}{list(value.shape)}"
