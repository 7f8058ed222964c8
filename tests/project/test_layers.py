"""The package's rooms import downwards only, and its files form no cycle, not even for type checking."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from tests.helpers.processes import REPOSITORY

ROOMS = [
    *(
        "cli",
        "tools",
        "lightning",
        "writing",
        "loading",
        "dataset",
        "schema",
        "kinds",
        "transforms",
        "formats",
        "storage",
    ),
    *("sampling", "config", "seeding", "parallel", "children", "forking", "hashing", "ids", "sample", "text"),
    "doubts",
    "errors",
]
PACKAGE = REPOSITORY / "wdsmodule"


def modules_in(folder):
    return {".".join(path.relative_to(REPOSITORY).with_suffix("").parts): path for path in folder.rglob("*.py")}


FILES = modules_in(PACKAGE)
TEST_FILES = modules_in(REPOSITORY / "tests")


def room_of(module):
    return module.split(".")[1]


def imports(module, files=FILES):
    """Yield what a file imports, inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(files[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in files else node.module


def imports_of_room(room):
    return {name for module in FILES if room_of(module) == room for name in imports(module)}


def libraries_of(room):
    return {name.partition(".")[0] for name in imports_of_room(room)} - {"wdsmodule", *sys.stdlib_module_names}


def test_every_file_is_in_a_room():
    assert set(map(room_of, FILES)) == {*ROOMS, "__init__", "__main__"}


@pytest.mark.parametrize("room", ROOMS)
def test_imports_point_down(room):
    used = {room_of(name) for name in imports_of_room(room) if name.startswith("wdsmodule")}

    assert used <= set(ROOMS[ROOMS.index(room) :])


def test_no_files_import_each_other():
    graph = {module: set(imports(module)) & FILES.keys() for module in FILES}

    assert set(TopologicalSorter(graph).static_order()) == FILES.keys()  # a cycle raises, and is named


def test_only_one_room_imports_lightning():
    assert [room for room in ROOMS if libraries_of(room) & {"lightning", "pytorch_lightning"}] == ["lightning"]


def test_sampling_needs_only_numpy():
    assert libraries_of("sampling") == {"numpy"}


def test_sampling_loads_no_room_of_data():
    modules = [module for module in FILES if room_of(module) == "sampling"]
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert {room_of(name) for name in loaded if name.startswith("wdsmodule.")} <= set(ROOMS[ROOMS.index("sampling") :])


def imports_among_tests():
    pairs = [(module, name) for module in TEST_FILES for name in imports(module, TEST_FILES)]
    return [(module, name) for module, name in pairs if name.startswith("tests.")]


def test_no_test_module_is_imported():
    """What several of them need belongs in tests/helpers."""
    assert [(module, name) for module, name in imports_among_tests() if ".test_" in name] == []


def test_only_the_truth_tests_import_their_modules():
    importers = {module for module, name in imports_among_tests() if room_of(name) == "truth"}

    assert [module for module in importers if room_of(module) != "truth"] == []
