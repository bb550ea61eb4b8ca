"""The layout and the layers of the package, checked by reading its source."""

import ast
import tomllib

import pytest
from support import ROOT

import mvjax as mv

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "mvjax"

# Lowest first. A module belongs to the longest of these that its name starts with.
LAYERS = [
    ["_src.io.arrays", "_src.io.host_types"],
    ["_src.core"],
    ["_src.linalg", "_src.native"],
    ["_src.ops.runtime", "_src.io.staging"],
    ["_src.ops"],
    ["_src.moments", "moments"],
    ["_src.solvers"],
    ["_src.models", *(path.stem for path in (PACKAGE / "_src" / "models").glob("[a-z]*"))],
    ["_src.io", "_src", "stream", "plot", "estimators", "bench", "tune"],
]
LEVEL = {f"mvjax.{part}": level for level, parts in enumerate(LAYERS) for part in parts}
LEVEL["mvjax"] = len(LAYERS)

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
TREES = {module: ast.parse(path.read_text("utf-8")) for module, path in SOURCES.items()}


def longest_prefix(name, among):
    return max((each for each in among if f"{name}.".startswith(f"{each}.")), key=len, default=None)


def level_of(name):
    return LEVEL[longest_prefix(name, LEVEL)]


def imported_by(module):
    """The full dotted name of everything that a module imports."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = [(module, name) for module in SOURCES for name in imported_by(module)]
OWN_IMPORTS = [(module, name) for module, name in IMPORTS if name.split(".")[0] == "mvjax"]


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


def test_every_module_has_a_layer():
    assert [module for module in SOURCES if level_of(module) == len(LAYERS)] == ["mvjax"]


def test_no_layer_imports_a_higher_one():
    assert [(a, b) for a, b in OWN_IMPORTS if level_of(b) > level_of(a)] == []


def test_no_files_import_each_other():
    uses = {module: set() for module in SOURCES}
    for module, name in OWN_IMPORTS:
        uses[module] |= {longest_prefix(name, SOURCES)} - {module}
    while settled := {module for module, used in uses.items() if not used}:
        uses = {module: used - settled for module, used in uses.items() if module not in settled}
    assert uses == {}


@pytest.mark.parametrize("name", [path.stem for path in sorted(PACKAGE.glob("[a-z]*.py"))])
def test_a_public_module_only_lists_names(name):
    module = getattr(mv, name)
    assert {name for name in vars(module) if name[0] != "_"} == set(module.__all__)
    assert {type(node) for node in TREES[module.__name__].body[1:-1]} == {ast.ImportFrom}


def test_no_file_within_src_has_a_private_name():
    assert [module for module in SOURCES if any(map(is_private, module.split(".")[2:]))] == [
        module for module in SOURCES if module.startswith("mvjax.estimators.")
    ]


def test_the_version_is_the_projects():
    assert (
        mv.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )


def test_only_the_wrappers_and_the_benchmark_import_scikit_learn():
    users = {module.split(".")[1] for module, name in IMPORTS if name.split(".")[0] == "sklearn"}
    assert users <= {"estimators", "bench"}


def test_nothing_imports_the_private_names_of_another_file():
    assert [
        (a, b) for a, b in OWN_IMPORTS if b not in SOURCES and is_private(b.split(".")[-1])
    ] == []


def test_nothing_imports_the_private_names_of_another_library():
    foreign = set(IMPORTS) - set(OWN_IMPORTS)
    assert [(a, b) for a, b in foreign if any(map(is_private, b.split(".")))] == []


def test_nothing_above_the_passes_knows_a_platform_or_a_block_size():
    above = {module for module in SOURCES if level_of(module) > LEVEL["mvjax._src.ops"]}
    tuning = "mvjax._src.ops.runtime.blocks", "mvjax._src.ops.runtime.config"
    assert [(a, b) for a, b in OWN_IMPORTS if a in above and longest_prefix(b, tuning)] == []
    assert [a for a in above if "platform_dependent" in SOURCES[a].read_text("utf-8")] == []


def test_every_pass_is_a_folder_with_a_reference_and_an_xla_implementation():
    ops = PACKAGE / "_src" / "ops"
    folders = {path.parent for path in ops.glob("*/*.py")} - {ops / "runtime"}
    assert [path.name for path in ops.glob("*.py")] == ["__init__.py"]
    for name in "reference.py", "xla.py":
        assert {path.parent for path in ops.glob(f"*/{name}")} == folders
