"""Runs the manual's python blocks and the docstrings' examples."""

import doctest
import importlib
import pathlib
import re
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import jaxops

pytestmark = pytest.mark.as_shipped

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A block that opens with "```python notest" does not match.
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each block's source, placed so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    for match in BLOCK.finditer(text):
        source = re.sub(f"(?m)^{match[1]}", "", match[2])
        yield "\n" * text.count("\n", 0, match.start(2)) + source


def modules_with_examples():
    for path in sorted(ROOT.glob("jaxops/**/*.py")):
        if ">>> " in path.read_text():
            yield ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page))], ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch, capsys):
    # Dataclasses, and so Flax's modules, look up the module in which they are defined.
    namespace = types.ModuleType("documentation_page")
    monkeypatch.setitem(sys.modules, namespace.__name__, namespace)
    monkeypatch.chdir(tmp_path)
    for source in blocks(page):
        exec(compile(source, page, "exec"), vars(namespace))
    if page.name == "rewriting.md":
        shown = re.findall(r"^```(?:text|diff)\n(.*?)^```", page.read_text(), re.M | re.S)
        assert "\n".join(shown) == capsys.readouterr().out


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in _anchors(target)), (
                page,
                file,
                anchor,
            )


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_docstrings(name):
    results = doctest.testmod(
        importlib.import_module(name),
        extraglobs={"jax": jax, "jnp": jnp, "jaxops": jaxops},
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
    )
    assert results.attempted
    assert not results.failed
