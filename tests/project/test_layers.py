import ast

import pytest

from tests.helpers.processes import REPOSITORY

LAYERS = ["cli", "datamodules", "loading", "transforms", "sources", "storage", "parallel", "order", "sample"]
PACKAGE = REPOSITORY / "wdsmodule"


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(layer):
    paths = [path for path in PACKAGE.rglob("*.py") if layer_of(path) == layer]
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_module_is_in_a_layer():
    assert {layer_of(path) for path in PACKAGE.rglob("*.py")} == {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    assert {name[1] for name in imports(layer) if name[0] == "wdsmodule"} <= set(LAYERS[LAYERS.index(layer) :])


def test_only_the_datamodules_import_lightning():
    assert [layer for layer in LAYERS if any("lightning" in name[0] for name in imports(layer))] == ["datamodules"]


def test_the_order_needs_only_numpy():
    assert {name[0] for name in imports("order")} == {"__future__", "enum", "functools", "numpy"}
