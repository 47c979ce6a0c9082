"""What keeps the source readable."""

import ast
import collections
import pathlib

PACKAGE = pathlib.Path(__file__).parents[1] / "jaxops"
MODULES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_every_file_says_what_it_is_for():
    assert [path for path, module in MODULES.items() if not ast.get_docstring(module)] == []


def test_no_two_classes_share_a_name():
    """Linen's modules have the names of NNX's, as in Flax."""
    names = collections.Counter(
        node.name.lstrip("_")
        for path, module in MODULES.items()
        for node in ast.walk(module)
        if isinstance(node, ast.ClassDef) and path.parent.name != "linen"
    )
    assert [name for name, count in names.items() if count > 1] == []
