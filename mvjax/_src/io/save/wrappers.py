"""A wrapper as the name of one of mvjax's own classes, and its attributes as plain data."""

import importlib
import inspect
from typing import Any

from mvjax._src.core.records import Record
from mvjax._src.io.save.migration import wrapper_state
from mvjax._src.io.save.shapes import check_record, check_struct

_REQUESTS = "_metadata_request"  # where scikit-learn keeps what ``set_fit_request`` sets
_HARMLESS = {
    "__init__",
    "__repr__",
    "__str__",
    "__annotations__",
    "__annotate_func__",
    "__annotations_cache__",
    "__dict__",
    "__firstlineno__",
    "__slotnames__",
    "__static_attributes__",
    "__weakref__",
}


def name_of(value: object) -> str | None:
    """The wrapper that ``value`` is, or derives from, if any."""
    own = (c.__name__ for c in type(value).__mro__ if c.__module__.startswith("mvjax.estimators."))
    return next((name for name in own if name in _classes()), None)


def state_of(wrapper: object) -> dict[str, Any]:
    """A wrapper's attributes, with its metadata requests as ``{method: {argument: alias}}``."""
    if overridden := _overridden(wrapper):
        name = name_of(wrapper)
        raise TypeError(
            f"{type(wrapper).__name__} overrides {', '.join(overridden)}. A file holds no code, so "
            f"it would load as a {name} that behaves otherwise. To keep its state, save "
            f"plain = {name}() after vars(plain).update(vars(yours)), and bring it back with "
            "vars(yours).update(vars(mvjax.load(path)))."
        )
    state = dict(vars(wrapper))
    if _REQUESTS in state:
        methods = vars(state[_REQUESTS]).items()
        state[_REQUESTS] = {name: m.requests for name, m in methods if hasattr(m, "requests")}
    return state


def restore(name: str, state: dict[str, Any]) -> object:
    """The wrapper for which :func:`name_of` and :func:`state_of` gave these."""
    wrapper = _classes()[name]()  # built first, so arguments newer than the file get their defaults
    if _REQUESTS in state:
        requests = wrapper._get_metadata_request()
        for method, aliases in state[_REQUESTS].items():
            for argument, alias in aliases.items():
                vars(requests)[method].add_request(param=argument, alias=alias)
        state[_REQUESTS] = requests
    if "model_" in state:
        _check_fitted(state)
    vars(wrapper).update(wrapper_state(name, state))
    wrapper._name_records(wrapper._feature_names())
    return wrapper


def _overridden(wrapper: object) -> list[str]:
    """The methods and attributes that a subclass has in place of those of its wrapper."""
    own, base = type(wrapper), _classes()[str(name_of(wrapper))]
    if own is base:
        return []
    # What Python and scikit-learn give every subclass, and what has no bearing on its answers.
    harmless = {*vars(type("Bare", (base,), {})), *_HARMLESS}

    def differs(name: str) -> bool:
        theirs, ours = (inspect.getattr_static(cls, name, None) for cls in (own, base))
        return theirs is not ours and (
            name not in vars(wrapper) or inspect.isdatadescriptor(theirs)
        )

    return sorted(filter(differs, {*dir(base), *vars(wrapper)} - harmless))


def _check_fitted(state: dict[str, Any]) -> None:
    """Raise unless the model has as many features and classes as the wrapper names."""
    d = state["n_features_in_"]
    if not isinstance(state["model_"], Record) or not isinstance(state["_double_"], bool):
        raise ValueError("model_ is not a record, or its precision is not stated")
    if len(state.get("feature_names_in_", range(d))) != d:
        raise ValueError(f"there are not {d} feature names")
    classes = {"k": len(state["classes_"])} if "classes_" in state else {}
    check_record(state["model_"], d=d, **classes)
    if "_wide_scatter_" in state:
        check_struct(state["_wide_scatter_"], d=d)


def _classes() -> dict[str, Any]:
    estimators = importlib.import_module("mvjax.estimators")  # late: it imports scikit-learn
    return {name: getattr(estimators, name) for name in estimators.__all__}
