"""The layers of the package, checked by reading its source."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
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
HOST = {"stream", "_save", "plot", "estimators", "tune"}
LAYERS = [
    {"_core"},
    {"_linalg"},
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


def test_parts_of_one_layer_do_not_import_each_other_in_a_cycle():
    uses = {part: set() for part in LEVEL}
    for path, name in IMPORTS:
        uses[part_of(path)] |= {imported_part(name)} - {None, part_of(path)}
    while settled := {part for part, used in uses.items() if not used}:
        uses = {part: used - settled for part, used in uses.items() if part not in settled}
    assert uses == {}


def test_only_the_estimators_import_scikit_learn():
    assert imports_where(lambda part, name: name[0] == "sklearn" and part != "estimators") == []


def test_nothing_imports_the_private_names_of_another_part():
    def trespasses(part, name):
        return imported_part(name) not in (None, part) and any(map(is_private, name[2:]))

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
