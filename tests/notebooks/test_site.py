"""The site, whose build runs the notebooks; and the docstrings of its API reference."""

import ast
import builtins
import doctest
import inspect
import re
import sys
from pathlib import Path

import nbformat
import pytest

import dasktrain as dt
from tests.test_project import check

DOCS = Path(__file__).parents[2] / "docs"
NOTEBOOKS = sorted(DOCS.glob("notebooks/*.ipynb"))
# What a browser fetches unasked, which leaves out the links that a reader may follow.
FETCHED = re.compile(
    r"""(?:\bsrc=|<link\b[^>]*\bhref=|@import\s*|\burl\()["']?(?:https?:)?//[^\s"')]+"""
)


@pytest.mark.timeout(900)  # with no kernel compiled yet, the notebooks need those of every family
def test_the_site_builds_and_its_notebooks_run(tmp_path):
    site = tmp_path / "site"
    check(sys.executable, "-m", "sphinx", "--fail-on-warning", "--quiet", DOCS, site)

    assert len(NOTEBOOKS) == 5
    for notebook in NOTEBOOKS:
        page = (site / "notebooks" / f"{notebook.stem}.html").read_text()
        assert "<progress" in page, notebook
        assert 'class="dasktrain ' in page, notebook

    reference = "".join(page.read_text() for page in [site / "api.html", *site.glob("api/*.html")])
    missing = [name for name in dt.__all__ if f'id="dasktrain.{name}"' not in reference]
    assert not missing
    assert "<strong>coef_</strong>" in reference

    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert [url for file in files for url in FETCHED.findall(file.read_text())] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.parametrize("name", [name for name in dt.__all__ if callable(getattr(dt, name))])
def test_a_public_name_has_an_example_that_stands_alone(name):
    """pytest runs the examples, but lends them their module's names, which a reader lacks."""
    _, _, section = inspect.cleandoc(getattr(dt, name).__doc__).partition("Examples\n--------\n")
    code = "".join(example.source for example in doctest.DocTestParser().get_examples(section))
    assert code
    known, used = {name, *dir(builtins)}, set()
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Name(id=word, ctx=ast.Load()):
                used.add(word)
            case ast.Name(id=word) | ast.arg(arg=word) | ast.FunctionDef(name=word):
                known.add(word)
            case ast.alias():
                known.add(node.asname or node.name.partition(".")[0])
    assert used <= known
