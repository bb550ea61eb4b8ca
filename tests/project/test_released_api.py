"""Every name, argument, field and method in a released reference is still there.

``released-api.txt`` is what this file printed when run against the first release, and
``released-api-2.txt`` the lines that the second added. Never take a public name out of them.
"""

import dataclasses
import functools
import inspect
from inspect import Parameter

import pytest
from support import TESTS

import mvjax as mv
from mvjax._src.core.records import public_fields

SCALED_BY_DEFAULT = (
    *(
        f"{module}.{fit}"
        for module in ("discriminant", "fisher")
        for fit in ("fit", "from_moments")
    ),
    "discriminant.cross_validate",
    "estimators.GaussianDiscriminant",
    "estimators.GaussianDiscriminantCV",
)
CHANGED_DEFAULTS = {
    ("estimators.GaussianNB", "var_smoothing"),
    *((name, "target") for name in SCALED_BY_DEFAULT),
}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def arguments(item):
    return [p for p in inspect.signature(item).parameters.values() if p.name != "self"]


def spelled(argument):
    """An argument as it is written in a signature, with no annotation."""
    return str(argument.replace(annotation=Parameter.empty))


def signature(item):
    """The arguments that may be given by position, then those that may not."""
    given = arguments(item)
    by_position = [spelled(p) for p in given if p.kind in POSITIONAL]
    return by_position, [spelled(p) for p in given if p.kind not in POSITIONAL]


def describe(name, item):
    """Lines of tab-separated columns: a name, what it is, and what it takes or has."""
    if not callable(item):
        yield name, "value"
    elif dataclasses.is_dataclass(item):
        yield name, "record", "fault", *public_fields(item)
    elif item is mv.Status:
        yield name, "enum", *(f"{member.name}={member.value}" for member in item)
    else:
        by_position, others = signature(item)
        yield name, "call", *by_position, "*", *others
    for member, value in inspect.getmembers(item) if inspect.isclass(item) else ():
        function = value.fget if isinstance(value, property) else value
        if member[0] != "_" and str(getattr(function, "__module__", "")).startswith("mvjax"):
            if isinstance(value, property):
                yield f"{name}.{member}", "value"
            elif inspect.isfunction(value):
                yield from describe(f"{name}.{member}", value)


def listing():
    members = [getattr(mv, name) for name in mv.__all__]
    for module in dict.fromkeys([mv, *filter(inspect.ismodule, members), mv.estimators, mv.plot]):
        for name in module.__all__:
            path = f"{module.__name__}.{name}".removeprefix("mvjax.")
            yield from describe(path, getattr(module, name))


def released(kind):
    files = sorted(TESTS.glob("released-api*.txt"))
    lines = (line for file in files for line in file.read_text("utf-8").splitlines())
    rows = (line.split("\t") for line in lines)
    return [pytest.param(name, rest, id=name) for name, what, *rest in rows if what == kind]


def find(name):
    return functools.reduce(getattr, name.split("."), mv)


def pytest_generate_tests(metafunc):
    kinds = {"calls": "call", "records": "record", "statuses": "enum", "values": "value"}
    metafunc.parametrize(("name", "was"), released(kinds[metafunc.function.__name__.split("_")[1]]))


def test_calls_take_what_they_took(name, was):
    def comparable(texts):
        bare = (text.partition("=")[0] for text in texts)
        return [b if (name, b) in CHANGED_DEFAULTS else t for b, t in zip(bare, texts, strict=True)]

    by_position, others = map(comparable, signature(find(name)))
    was, n = comparable(was), was.index("*")
    assert by_position[:n] == was[:n]
    assert set(was[n + 1 :]) <= {*by_position, *others}
    known = {text.partition("=")[0] for text in was}
    added = [p for p in arguments(find(name)) if p.name not in known and p.kind not in VARIADIC]
    assert [p.name for p in added if p.default is Parameter.empty] == []


def test_records_have_their_fields(name, was):
    record = mv.load(min(TESTS.glob(f"format-[12]/{find(name).__name__}.npz")))
    assert repr(record.replace(**{field: getattr(record, field) for field in was})) == repr(record)


def test_statuses_keep_their_codes(name, was):
    assert set(was) <= {f"{member.name}={member.value}" for member in find(name)}


def test_values_and_properties_exist(name, was):
    find(name)


if __name__ == "__main__":
    print(*map("\t".join, listing()), sep="\n")
