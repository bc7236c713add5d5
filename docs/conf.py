"""Sphinx's settings. `make docs` builds the site, and runs the notebooks to fill their pages."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

import dasktrain

project = "dasktrain"
author = copyright = "The dasktrain developers"
release = dasktrain.__version__

# None of these loads anything from the network, as intersphinx would, or MathJax for a formula.
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["**/.ipynb_checkpoints", "api-unlisted.rst"]
templates_path = ["_templates"]
html_theme = "furo"
html_title = f"dasktrain {release}"
html_static_path = ["_static"]
html_css_files = ["site.css"]

myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 600  # a first run compiles kernels
nb_merge_streams = True

autosummary_generate = ["api.rst", "api-unlisted.rst"]
autodoc_typehints = "none"
autodoc_member_order = "groupwise"
napoleon_google_docstring = False
# Names that share a description stay on one line, and fitted attributes keep their underscore.
napoleon_use_param = napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]


def skip_scikit_learns(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Its own methods are documented there, in docstrings that refer to its guide."""
    inherited = str(getattr(member, "__module__", "")).startswith("sklearn")
    return True if inherited else None


def link_to_the_repository(app: Sphinx, page: nodes.document) -> None:
    """Turn a link to a file outside docs/, which works on a git host, into a copy of that file."""
    for link in list(page.findall(addnodes.pending_xref)):
        if link["reftype"] != "myst" or link.source is None:
            continue
        # A link to a Markdown page has by now lost its ending, and is relative to docs/.
        is_page = link["refdomain"] == "doc"
        name = f"{link['reftarget']}.md" if is_page else link["reftarget"].partition("#")[0]
        file = (Path(app.srcdir if is_page else Path(link.source).parent) / name).resolve()
        if file.is_relative_to(app.srcdir) or not file.exists():
            continue
        if file.is_dir():
            link.replace_self(link.children)
        else:
            target = "/" + Path(os.path.relpath(file, app.srcdir)).as_posix()
            copy = addnodes.download_reference("", "", *link.children, reftarget=target)
            link.replace_self(copy)


def write_unlisted_exports(app: Sphinx, *_: Any) -> None:
    """Write the last section of api.rst, with the exports that none of its other sections lists."""
    listed = (app.srcdir / "api.rst").read_text()
    names = [n for n in dasktrain.__all__ if not re.search(rf"^(\s+|.*:: ){n}$", listed, re.M)]
    header = "More\n----\n\n.. currentmodule:: dasktrain\n\n.. autosummary::\n"
    lines = [":toctree: api", ":signatures: none", "", *names]
    section = header + "".join(f"   {line}\n" for line in lines)
    (app.srcdir / "api-unlisted.rst").write_text(section if names else "")


def setup(app: Sphinx) -> None:
    app.connect("config-inited", write_unlisted_exports)
    app.connect("autodoc-skip-member", skip_scikit_learns)
    app.connect("doctree-read", link_to_the_repository, priority=400)  # before files are collected
