"""What models may use of the runtime."""

import ast
from pathlib import Path

import pytest

from dasktrain import runtime

PACKAGE = Path(runtime.__file__).parent.parent
FAMILIES = ("linear", "boosting", "embedding", "recommend", "graph", "features")


@pytest.fixture(scope="module")
def model_nodes():
    paths = [path for family in FAMILIES for path in (PACKAGE / family).rglob("*.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_models_import_at_most_twenty_names_from_the_runtime(model_nodes):
    imported = {
        ".".join(filter(None, [getattr(node, "module", None), alias.name]))
        for node in model_nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    names = {name for name in imported if name.startswith("dasktrain.runtime")}
    assert names <= {f"dasktrain.runtime.{name}" for name in runtime.__all__}
    assert 0 < len(names) <= 20


def test_no_model_asks_for_its_executor_or_the_location_of_its_shards(model_nodes):
    attributes = {node.attr for node in model_nodes if isinstance(node, ast.Attribute)}
    assert not attributes & {"executor", "addresses", "locations", "choose_level", "DISK"}
