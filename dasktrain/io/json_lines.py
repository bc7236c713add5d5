"""JSON Lines: an object on each line. Nested objects become columns such as ``user.age``."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dasktrain.io import json_shape
from dasktrain.io.files import Block, File, cut_blocks
from dasktrain.io.layout import Layout, Part, Request, Types, cast_column, unify_parts
from dasktrain.io.lines import LineError, decode, survey_blocks


@dataclass(frozen=True)
class Objects:
    block: Block

    def read(self, types: Types) -> dict[str, Any]:
        columns = _parse_block(text := self.read_text())[1]
        names = columns.keys() & types.keys()
        # Text keeps a value as JSON writes it, whatever the others in its own block are.
        as_json = [n for n in names if types[n] == pa.string() and _casts_badly(columns[n].type)]
        values = _parse_values(text) if as_json else {}
        columns |= {name: _to_text(values[name]) for name in as_json}
        return {name: cast_column(columns[name], types[name], name) for name in names}

    def read_text(self) -> str:
        text = decode(self.block.read(), self.block.file, self.block.start)
        return re.sub("\r\n?", "\n", text) if "\r" in text else text


def _casts_badly(dtype: pa.DataType) -> bool:
    return pa.types.is_floating(dtype) or pa.types.is_nested(dtype)


def _parse_block(text: str) -> tuple[int, dict[str, Any]]:
    """Return the number of rows, and the columns."""
    row_count, line_index, problem = json_shape.check_lines(data := text.encode())
    if line_index is not None and not problem:
        line = data.split(b"\n", line_index + 1)[line_index].decode()
        _parse_line(line_index, line[: 2**20])  # whose error is the more precise
        problem = f"each line must be one JSON object: {line!r:.100}"
    if problem:
        raise LineError(line_index, problem)
    if (table := _parse_with_arrow(data)) is not None:
        return row_count, dict(zip(table.column_names, table.columns, strict=True))
    return row_count, {name: _to_column(values) for name, values in _parse_values(text).items()}


def _parse_with_arrow(data: bytes) -> pa.Table | None:
    """Arrow is ten times faster, but refuses mixed types, and alters long ids and dates."""
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
        if dates := [f.name for f in table.schema if pa.types.is_timestamp(f.type)]:
            as_text = pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(dates, pa.string())))
            reread = pyarrow.json.read_json(pa.BufferReader(data), options, as_text)
            table = reread.select(table.column_names)
        table.validate(full=True)
    except (pa.ArrowInvalid, UnicodeError):
        return None
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    repeats = len(set(table.column_names)) < table.num_columns
    return None if repeats or any(map(_is_altered, table.columns)) else table


def _is_altered(column: pa.ChunkedArray) -> bool:
    if pa.types.is_list(column.type):
        return _is_altered(pc.list_flatten(column))
    if pa.types.is_struct(column.type):
        return any(map(_is_altered, column.flatten()))
    if pa.types.is_floating(column.type):
        return (pc.max(pc.abs(column)).as_py() or 0) >= 2**53
    return pa.types.is_timestamp(column.type)


def _parse_values(text: str) -> dict[str, list[Any]]:
    lines = enumerate(text.split("\n"))
    rows = [_flatten_row(_parse_line(index, line), "", {}) for index, line in lines if line.strip()]
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(rows))
    for index, row in enumerate(rows):
        for name, value in row.items():
            columns[name][index] = value
    return columns


def _parse_line(index: int, line: str) -> Any:
    try:
        row = json.loads(line)
        if "\\u" in line:  # half of a surrogate pair is JSON, but is not text
            json.dumps(row, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise LineError(index, f"{getattr(error, 'msg', error)}: {line!r:.100}") from None
    return row


def _flatten_row(row: dict[str, Any], prefix: str, flat: dict[str, Any]) -> dict[str, Any]:
    """A key with a dot in it can have the name of a nested one. The last with a value counts."""
    for key, value in row.items():
        if isinstance(value, dict):
            _flatten_row(value, f"{prefix}{key}.", flat)
        elif value is not None or prefix + key not in flat:
            flat[prefix + key] = value
    return flat


def _to_column(values: list[Any]) -> pa.Array:
    if _are_alike(values):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
        with suppress(pa.ArrowException, OverflowError):  # long ids, beside others written as 7.0
            integers = [int(v) if isinstance(v, float) and not v % 1 else v for v in values]
            return pa.array(integers, from_pandas=True)
    return _to_text(values)


def _are_alike(values: list[Any]) -> bool:
    """Arrow would take true for 1.0 among numbers, and a string for a list among lists."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {list}:
        return _are_alike([item for value in values for item in value or ()])
    if kinds == {dict}:
        fields = defaultdict(list)
        for key, item in (pair for value in filter(None, values) for pair in value.items()):
            fields[key].append(item)
        return all("\0" not in key and _are_alike(items) for key, items in fields.items())
    return len(kinds) <= 1 or kinds == {int, float}


def _to_text(values: list[Any]) -> pa.Array:
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pa.array(texts, pa.string())


def _describe_block(objects: Objects) -> tuple[Part, Types, set[str]]:
    row_count, columns = _parse_block(objects.read_text())
    nullable = {name for name, column in columns.items() if column.null_count}
    types = {name: column.type for name, column in columns.items()}
    return Part(objects, objects.block.file, row_count), types, nullable


def survey_files(files: list[File], request: Request) -> Layout:
    """Check every line of the files, in parallel."""
    parts = survey_blocks(
        _describe_block, list(map(Objects, cut_blocks(files, request.block_bytes)))
    )
    keys = dict.fromkeys(name for _, types, _ in parts for name in types)
    filled = {name for _, types, _ in parts for name in types if types[name] != pa.null()}
    if not filled:
        raise ValueError(f"{files[0]} has no rows, or none with a value.")
    # A null instead of an object makes no column, whichever block it is in.
    depths = range(1, json_shape.MAX_DEPTH + 1)
    parents = {name.rsplit(".", depth)[0] for name in keys if "." in name for depth in depths}
    names = request.select_columns(
        [(files[0], [n for n in keys if n in filled or n not in parents])]
    )
    cell_count = len(names) * max(part.row_count for part, _, _ in parts)
    if problem := json_shape.check_size(len(keys), cell_count):
        raise ValueError(f"{files[0]}: {problem}")
    return unify_parts(parts, names, request.types)
