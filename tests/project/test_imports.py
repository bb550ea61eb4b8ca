"""The layers of the package, checked by reading its source."""

import ast
import tomllib

import pytest
from support import ROOT

import mvjax as mv

pytestmark = pytest.mark.quick

MODELS = {
    "gaussian",
    "discriminant",
    "fisher",
    "regression",
    "shrinkage",
    "impute",
    "discrete",
    "mixture",
}
HOST = {"stream", "_save", "plot", "estimators", "bench", "tune"}
LAYERS = [
    {"_core"},
    {"_linalg", "_native"},
    {"_rows"},
    {"_passes"},
    {"moments"},
    {"_estimation"},
    MODELS,
    HOST,
    {"__init__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}

SOURCES = {path.relative_to(ROOT): path.read_text("utf-8") for path in ROOT.glob("mvjax/**/*.py")}


def part_of(path):
    """The subpackage, or top-level module, that a file belongs to."""
    return path.parts[1].removesuffix(".py")


def imported_by(path):
    """The full dotted name of everything that a file imports, split at its dots."""
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.parts[: -node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*package, *module, alias.name] for alias in node.names)


IMPORTS = [(path, name) for path in sorted(SOURCES) for name in imported_by(path)]


def imports_where(condition):
    """The imports for which ``condition(importing part, imported name)`` holds."""
    return [f"{path}: {'.'.join(name)}" for path, name in IMPORTS if condition(part_of(path), name)]


def imported_part(name):
    """The part of mvjax that a name comes from, or None if it is another library's."""
    if name[0] != "mvjax":
        return None
    return name[1] if name[1:] and name[1] in LEVEL else "__init__"


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


def test_every_part_has_a_layer():
    assert set(map(part_of, SOURCES)) == LEVEL.keys()


def test_no_layer_imports_a_higher_one():
    def points_up(part, name):
        return name[0] == "mvjax" and LEVEL[imported_part(name)] > LEVEL[part]

    assert imports_where(points_up) == []


def in_cycles(uses):
    """What is left of a graph once all that leads into no cycle is taken away."""
    while settled := {node for node, used in uses.items() if not used}:
        uses = {node: used - settled for node, used in uses.items() if node not in settled}
    return uses


def test_no_files_import_each_other_but_kernels_and_their_passes():
    modules = {path.with_suffix("").parts: path for path in SOURCES}
    modules = {name[:-1] if "__init__" in name else name: path for name, path in modules.items()}
    uses = {path: set() for path in SOURCES}
    for path, name in IMPORTS:
        module = modules.get(tuple(name), modules.get(tuple(name[:-1])))
        if module and "mosaic" not in path.parts:
            uses[path].add(module)
    assert in_cycles(uses) == {}


def test_public_packages_show_only_their_public_names():
    for package in mv.discriminant, mv.fisher, mv.gaussian, mv.mixture, mv.moments, mv.regression:
        assert {name for name in vars(package) if name[0] != "_"} == set(package.__all__)


def test_the_version_is_the_projects():
    assert (
        mv.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )


def test_parts_of_one_layer_do_not_import_each_other_in_a_cycle():
    uses = {part: set() for part in LEVEL}
    for path, name in IMPORTS:
        uses[part_of(path)] |= {imported_part(name)} - {None, part_of(path)}
    assert in_cycles(uses) == {}


def test_only_the_estimators_and_the_benchmark_import_scikit_learn():
    allowed = "estimators", "bench"
    assert imports_where(lambda part, name: name[0] == "sklearn" and part not in allowed) == []


def test_nothing_imports_the_private_names_of_another_part():
    def trespasses(part, name):
        words = name[3:] if name[2:3] == ["_internal"] else name[2:]
        return imported_part(name) not in (None, part) and any(map(is_private, words))

    assert imports_where(trespasses) == []


def test_nothing_imports_the_private_names_of_another_library():
    assert imports_where(lambda _, name: name[0] != "mvjax" and any(map(is_private, name))) == []


def test_nothing_above_the_passes_knows_a_platform_or_a_block_size():
    def is_above(part):
        return LEVEL[part] > LEVEL["_passes"]

    tuning = (["mvjax", "_rows", "blocks"], ["mvjax", "_rows", "config"])
    assert imports_where(lambda part, name: is_above(part) and name[:3] in tuning) == []
    branching = [path for path, source in SOURCES.items() if "platform_dependent" in source]
    assert [path for path in branching if is_above(part_of(path))] == []
