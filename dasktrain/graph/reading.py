"""``read_edges``."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from dasktrain import base
from dasktrain.graph.graph import Graph
from dasktrain.io.dialect import CsvOptions
from dasktrain.io.edges import survey_edges
from dasktrain.io.files import Paths
from dasktrain.io.text import names_files
from dasktrain.urls import redact_text

_TEXT = base.Rule("a string", lambda value: isinstance(value, str))


def read_edges(
    path: Paths,
    directed: bool = True,
    *,
    vertices: Paths | None = None,
    source: str | int | None = None,
    target: str | int | None = None,
    weight: str | int | bool | None = None,
    sep: str | None = None,
    header: bool | None = None,
    vertices_header: bool | None = None,
    skip_rows: int = 0,
    decimal: str | None = None,
    encoding: str = "utf-8",
    comments: str = "#%",
    text_ids: bool = False,
    n_shards: int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Graph:
    """Load a :class:`Graph` from edge lists: SNAP's text, CSV, Parquet or JSON Lines.

    Ids are integers if that keeps them all as written, and otherwise strings.

    Parameters
    ----------
    path : str, path or a list of them
        A file, glob, directory or fsspec URL. Names ending in gz, bz2 or xz are decompressed.
    directed : bool
    vertices : optional
        Files with an id on each row, for vertices that may have no edge.
    source, target : optional
        Columns, by name or, with no header, by number from 0. By default those with the usual
        names, or else the first two.
    weight : optional
        The same, or False for none. With no header, a third column is the weight by default.
    sep : str, optional
        By default the first lines show it. A space stands for any run of spaces and tabs.
    header, vertices_header : bool, optional
        Whether a row names the columns. By default the rows show it, or an error asks for it.
        ``header`` also applies to ``vertices``, unless ``vertices_header`` is given.
    skip_rows, decimal, encoding : optional
        As for :func:`read_table`.
    comments : str
        Lines that start with one of these characters are skipped.
    text_ids : bool
        Read every id as a string. Otherwise, a word among numbers is taken for a mistake.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "roads.txt")
    ...     _ = path.write_text("# from to km\\n1 2 0.5\\n2 3 4\\n")
    ...     read_edges(path, directed=False)
    <Graph of 3 vertices and 2 edges, undirected, weighted>
    """
    rules = {"comments": _TEXT, "vertices_header": base.NONE | base.BOOLEAN}
    base.check_arguments("read_edges", rules, comments=comments, vertices_header=vertices_header)
    options = CsvOptions(
        sep or None, header, skip_rows=skip_rows, decimal=decimal, min_columns=2, comments=comments
    )
    survey = partial(
        survey_edges, text_ids=bool(text_ids), encoding=encoding, storage_options=storage_options
    )
    edges = survey(path, {"source": source, "target": target, "weight": weight}, options)
    as_text, vertex_ids = edges.has_text_ids, None
    if vertices is not None:
        paths: Any = vertices
        if not names_files(paths) and not all(isinstance(item, str) for item in paths):
            raise ValueError("vertices must be files. For ids in memory, use Graph.from_edges.")
        header = header if vertices_header is None else vertices_header
        options = replace(options, header=header, skip_rows=0, min_columns=1)
        try:
            listed = survey(vertices, {"vertex": None}, options)
        except ValueError as error:
            if (message := str(error).replace("Pass header", "Pass vertices_header")) == str(error):
                raise
            raise ValueError(message) from None
        as_text = as_text or listed.has_text_ids
        vertex_ids = listed.to_frame(as_text)["vertex"]
    elif not edges.layout.parts:
        raise ValueError(f"{redact_text(str(path))} has no rows.")
    table = edges.to_frame(as_text)
    weights = table["weight"] if "weight" in edges.columns else None
    return Graph.from_edges(
        table["source"], table["target"], weights, directed, vertices=vertex_ids, n_shards=n_shards
    )
