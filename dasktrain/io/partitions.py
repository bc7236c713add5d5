"""Partition directories, such as ``day=3``, which add a column to a table of any format."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa

from dasktrain.io.cells import NumberFormat, convert_cells, count_cells
from dasktrain.io.files import File, strip_partitions, strip_query
from dasktrain.io.filters import Filters, build_expression
from dasktrain.io.layout import Layout, Types, cast_column

_NULL = "__HIVE_DEFAULT_PARTITION__"


def parse_partitions(files: list[File], types: Types) -> dict[str, pa.Array]:
    """Return the columns that directories give, each with a value for every file."""
    paths = [strip_query(file.path) for file in files]
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    shared_levels = takewhile(lambda names: len(set(names)) == 1, levels)
    root = strip_partitions("/".join(names[0] for names in shared_levels))
    keys = [dict(re.findall(r"/([^/=]+)=([^/]*)(?=/)", path[len(root) :])) for path in paths]
    columns = {}
    for name in dict.fromkeys(name for file_keys in keys for name in file_keys):
        values = [file_keys.get(name, _NULL) for file_keys in keys]
        cells = pa.array([None if v == _NULL else unquote(v) for v in values], pa.string())
        counts = count_cells(cells, NumberFormat())
        if counts.kinds["missing"] == cells.null_count and types.get(name) != pa.string():
            cells = convert_cells(cells, counts.infer_type(), NumberFormat())
        columns[unquote(name)] = cast_column(cells, types.get(name, cells.type), name)
    return columns


def prune_files(files: list[File], columns: dict[str, pa.Array], filters: Filters) -> list[File]:
    """Return the files whose directories can match the filters."""
    expression = build_expression(filters, {name: cells.type for name, cells in columns.items()})
    indices = pa.table(columns | {"": range(len(files))}).filter(expression)[""]
    return [files[index] for index in indices.to_pylist()]


def add_partitions(layout: Layout, files: list[File], columns: dict[str, pa.Array]) -> Layout:
    """Give each part its directories' values. A column that a file stores takes precedence."""
    values = dict(zip([file.path for file in files], pa.table(columns).to_pylist(), strict=False))
    added = {name: cells.type for name, cells in columns.items() if name not in layout.types}
    return replace(
        layout,
        parts=[replace(p, constants=values.get(p.file.path, {})) for p in layout.parts],
        types=layout.types | added,
        nullable=layout.nullable | {name for name, cells in columns.items() if cells.null_count},
        partition_names=list(added),
    )
