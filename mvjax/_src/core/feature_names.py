"""Column names: read from frames, checked where they meet, and passed on to new records.

Names are taken off a function's arguments and put on its result. So no compiled code depends on
them, and no model handles them, unless it changes the columns and gives a rule for that.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from mvjax._src.core.records import Names, Record, as_names
from mvjax._src.io.arrays import column_names, entry_names

P = ParamSpec("P")
R = TypeVar("R")

Rule = Callable[[Names, Any, Mapping[str, Any]], Names | None]
"""The names for a result, from those of the arguments, the result, and the arguments by name."""

_BY_FEATURE = frozenset(
    {"X", "mean", "means", "cov", "covariance", "covariances", "precision", "target"}
)
"""The arguments whose last axis runs over the features."""

_ENTRY_BY_FEATURE = frozenset({"W", "penalty_factor"})
"""The arguments whose first axis runs over the features, so that a pandas index names them."""

_NAMED_ARGUMENTS = _BY_FEATURE | _ENTRY_BY_FEATURE
_UNNAMED = np.ndarray, jax.Array


class NamedColumns(NamedTuple):
    """The names of some columns, and what an error should call their owner."""

    names: Names
    owner: str
    record_type: type | None = None


# Any: it takes whatever a user passes.
def columns_of(value: Any, owner: str) -> NamedColumns | None:
    """The columns of a record, a frame, a row of one or a list of those, if they have names."""
    if isinstance(value, Record):
        if (names := value.feature_names) is None:
            return None
        # Joint moments, and a normal made of them, may end with targets that have no names.
        width = value.mean.shape[-1] if hasattr(value, "mean") else len(names)
        return NamedColumns(names + (None,) * (width - len(names)), owner, type(value))
    if type(value) in (list, tuple) and value and columns_of(value[0], owner):
        return agreed(columns_of(item, f"{owner}[{i}]") for i, item in enumerate(value))
    found = column_names(value) or entry_names(value)
    return NamedColumns(as_names(found), owner) if found else None


# Any: it takes whatever a user passes.
def _index_of(value: Any, owner: str) -> NamedColumns | None:
    """The columns that a pandas series or frame has one entry for, if its index holds strings."""
    found = entry_names(
        value.iloc[:, 0] if hasattr(value, "iloc") and column_names(value) else value
    )
    return NamedColumns(as_names(found), owner, type(value)) if found else None


def columns_in(models: object, owner: str) -> NamedColumns | None:
    """The columns that all the records in a pytree have."""
    parts = jax.tree.leaves(models, is_leaf=lambda part: isinstance(part, Record))
    return agreed(columns_of(part, owner) for part in parts if isinstance(part, Record))


def agreed(given: Iterable[NamedColumns | None]) -> NamedColumns | None:
    """The columns that all of these have. Any that disagree raise a ``ValueError``."""
    known = None
    for other in filter(None, given):
        known = other if known is None else _united(known, other)
    return known


def agreed_names(by_owner: Mapping[str, Names]) -> Names:
    """:func:`agreed` for plain names, of which an owner may have none."""
    columns = agreed(NamedColumns(names, owner) for owner, names in by_owner.items() if names)
    return () if columns is None else columns.names


def _united(a: NamedColumns, b: NamedColumns) -> NamedColumns:
    if a.names == b.names:
        return a
    pairs = list(itertools.zip_longest(a.names, b.names))
    # Records of two types may differ in width: a regression meets moments that hold its targets.
    same_width = None in (a.record_type, b.record_type) or a.record_type is b.record_type
    for column, (first, second) in enumerate(pairs):
        is_missing = same_width and column >= min(len(a.names), len(b.names))
        if is_missing or (first != second and None not in (first, second)):
            expected, found = ("missing" if n is None else repr(n) for n in (first, second))
            raise ValueError(
                f"Column {column} is {found} in {b.owner}, but {expected} in {a.owner}: they have "
                f"{_listed(b.names)} and {_listed(a.names)}. Select the same columns, in the same "
                "order. An array, or a record with feature_names=None, is read by position."
            )
    return a._replace(names=tuple(second if first is None else first for first, second in pairs))


def _listed(names: Names) -> str:
    return f"[{', '.join(map(repr, names[:12]))}{', ...' * (len(names) > 12)}]"


# Any: the result is of the type that was given.
def named(result: Any, names: Names | None) -> Any:
    """``result`` with these names, if it is a record; or with its records so, if it is a tuple."""
    if type(result) is tuple:
        return tuple(named(part, names) for part in result)
    if not isinstance(result, Record):
        return result
    while names and names[-1] is None:
        names = names[:-1]
    return result._with_names(names or None) if names or result.feature_names else result


def keeps_names(function: Callable[P, R], rule: Rule | None = None) -> Callable[P, R]:
    """Check that the frames and records given to ``function`` agree, and name what it returns."""
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        columns = None
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if isinstance(value, Record):
                if value.feature_names is None:
                    continue
            elif name not in _NAMED_ARGUMENTS or isinstance(value, _UNNAMED):
                continue
            read = _index_of if name in _ENTRY_BY_FEATURE else columns_of
            columns = agreed([columns, read(value, name)])
        if columns is None:
            return function(*args, **kwargs)
        result = function(*map(_unnamed, args), **{n: _unnamed(v) for n, v in kwargs.items()})  # type: ignore[arg-type]
        if rule is None:
            return named(result, columns.names)
        arguments = dict(zip(parameters, args, strict=False), **kwargs)
        return named(result, rule(columns.names, result, arguments))

    return call


def _unnamed(value: object) -> object:
    return value._with_names(None) if isinstance(value, Record) else value


def dropped(names: Names, result: object, arguments: Mapping[str, Any]) -> None:
    """The rule for a result whose columns are new ones."""


def picked(argument: str) -> Rule:
    """The rule for a result with the columns at these positions. Traced ones leave no names."""

    def rule(names: Names, result: object, arguments: Mapping[str, Any]) -> Names | None:
        positions = arguments[argument]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(positions)):
            return None
        return tuple(names[position] for position in np.ravel(positions))

    return rule


def without_known(names: Names, result: object, arguments: Mapping[str, Any]) -> Names:
    """The rule for a result without the ``features`` whose ``values`` are given, in that order."""
    positions = np.ravel(arguments["features"])
    known = NamedColumns(tuple(names[position] for position in positions), "features")
    agreed([known, columns_of(arguments["values"], "values")])
    return tuple(np.delete(np.array(names, object), positions))


def with_targets(names: Names, result: object, arguments: Mapping[str, Any]) -> Names:
    """The rule for a result whose last columns are ``y``, which has names if it is a frame."""
    return names + as_names(column_names(arguments["y"]) or ())


def without_targets(names: Names, result: Any, arguments: Mapping[str, Any]) -> Names:
    """The rule for a regression made of joint moments."""
    return names[: result.centre.shape[-1]]
