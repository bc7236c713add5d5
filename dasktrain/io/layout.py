"""What the table formats share: their columns, their types, and the Dask frame that reads them."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dasktrain.io.files import File
from dasktrain.io.filters import Filters, build_expression, is_comparable
from dasktrain.runtime.recovery import run_all

Types = dict[str, pa.DataType]

#: The most columns in delimited text or JSON Lines.
MAX_TABLE_COLUMNS = 100_000


class Source(Protocol):
    def read(self, types: Types) -> dict[str, Any]:
        """Return those of the columns that it stores, with these types."""


@dataclass(frozen=True)
class Request:
    """What to read. ``partition_names`` are the columns that directories give."""

    columns: Sequence[str] | None = None
    types: Types = field(default_factory=dict)
    filters: Filters = field(default_factory=list)
    block_bytes: int | None = None
    partition_names: Sequence[str] = ()

    def select_columns(self, names_by_file: Sequence[tuple[File, Collection[str]]]) -> list[str]:
        """Return the stored columns that the request needs. A file may lack some."""
        first_file, first_names = names_by_file[0]
        names = dict.fromkeys(first_names)
        for file, file_names in names_by_file[1:]:
            added = [name for name in file_names if name not in names]
            absent = {name.casefold() for name in names.keys() - set(file_names)}
            if len(added) == len(file_names) or any(name.casefold() in absent for name in added):
                raise ValueError(
                    f"{file} and {first_file} have different columns: {list(file_names)[:20]} "
                    f"and {list(first_names)[:20]}. Files are matched by their columns' names."
                )
            names |= dict.fromkeys(added)
        required = [*(self.columns or ()), *(c[0] for clause in self.filters for c in clause)]
        known = names | dict.fromkeys(self.partition_names)
        if unknown := [name for name in [*required, *self.types] if name not in known]:
            raise ValueError(
                f"{first_file} has no column {unknown[0]!r}. It has {list(known)[:50]}."
            )
        return [name for name in (names if self.columns is None else required) if name in names]


@dataclass(frozen=True)
class Part:
    """One partition of the frame. ``match_count`` of its rows pass the filters."""

    source: Source
    file: File
    row_count: int
    constants: Mapping[str, Any] = field(default_factory=dict)
    match_count: int = 0
    start: int = 0

    def __dask_tokenize__(self) -> int:
        return self.start

    def read(self, types: Types) -> pa.Table:
        try:
            columns = self.source.read(types)
            if any(len(column) != self.row_count for column in columns.values()):
                raise pa.ArrowInvalid("its rows differ in number")
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self.file} has changed since it was surveyed: {error}") from error
        for name in types.keys() - columns.keys():
            value = cast_column(pa.array([self.constants.get(name)]), types[name], name)[0]
            columns[name] = pa.repeat(value, self.row_count)
        return pa.table({name: columns[name] for name in types})


@dataclass(frozen=True)
class Layout:
    """A survey's result. ``id_types`` has the type of a column if it is read as ids."""

    parts: list[Part]
    types: Types
    nullable: set[str]
    id_types: Types = field(default_factory=dict)
    partition_names: Collection[str] = ()
    filters: Filters = field(default_factory=list)

    def to_frame(self, columns: Sequence[str] | None = None) -> Any:
        """Return a Dask frame of the rows that pass the filters. Its index counts them from 0."""
        import dask.dataframe as dd

        conditions = [condition for clause in self.filters for condition in clause]
        if invalid := [c for c in conditions if not is_comparable(c, self.types[c[0]])]:
            dtype = self.types[invalid[0][0]]
            raise ValueError(f"filters has {invalid[0]!r:.200}, but the column's type is {dtype}.")
        reader = _Reader(
            {name: self.types[name] for name in (self.types if columns is None else columns)},
            self.nullable,
            {name: self.types[name] for name, _, _ in conditions},
            build_expression(self.filters, self.types),
        )
        counts = [part.row_count for part in self.parts]
        if conditions:
            counts = run_all("filter", [(_Reader.count_rows, reader, p) for p in self.parts])
        spans = zip(self.parts, counts, accumulate(counts, initial=0), strict=False)
        parts = [replace(part, match_count=count, start=i) for part, count, i in spans if count]
        meta = reader.to_pandas(pa.schema(reader.types).empty_table(), 0)
        if not parts:
            return dd.from_pandas(meta, npartitions=1)
        divisions = [*(part.start for part in parts), sum(counts) - 1]
        options = {"meta": meta, "divisions": divisions, "enforce_metadata": False}
        return dd.from_map(reader, parts, label="read-table", **options)


@dataclass(frozen=True)
class _Reader:
    types: Types
    nullable: set[str]
    filter_types: Types
    expression: pc.Expression
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, part: Part, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Dask passes the ``columns`` that a computation needs."""
        names = list(self.types if columns is None else columns)
        types = {name: self.types[name] for name in names or list(self.types)[:1]}
        table = part.read(types | self.filter_types)
        table = table.filter(self.expression) if self.filter_types else table
        if len(table) != part.match_count:
            raise ValueError(f"{part.file} has changed since it was surveyed.")
        return self.to_pandas(table.select(names), part.start)

    def count_rows(self, part: Part) -> int:
        return len(part.read(self.filter_types).filter(self.expression))

    def to_pandas(self, table: pa.Table, start: int) -> pd.DataFrame:
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            column = column.cast(pa.string()) if pa.types.is_null(column.type) else column
            dtype = _get_pandas_dtype(column.type, name in self.nullable)
            columns[name] = column.to_pandas(types_mapper={column.type: dtype}.get).array
        return pd.DataFrame(columns, pd.RangeIndex(start, start + len(table)), copy=False)


def _get_pandas_dtype(dtype: pa.DataType, is_nullable: bool) -> Any:
    """None is NumPy's type, which would turn integers with nulls into floats."""
    if is_nullable and (pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)):
        return pd.array(pa.array([], dtype).to_numpy(zero_copy_only=False)).dtype
    if dtype in (pa.string(), pa.large_string()):
        return pd.StringDtype("pyarrow")
    is_date_or_time = pa.types.is_date(dtype) or pa.types.is_time(dtype)
    return None if pa.types.is_primitive(dtype) and not is_date_or_time else pd.ArrowDtype(dtype)


def unify_parts(
    parts: Sequence[tuple[Part, Types, Collection[str]]], names: list[str], types: Types
) -> Layout:
    """Return the layout of parts, each with its stored types and the columns that have nulls."""
    layout = Layout([part for part, _, _ in parts if part.row_count], {}, set())
    layout.nullable.update(*(nullable for _, _, nullable in parts))
    for name in names:
        stored = [(part, schema[name]) for part, schema, _ in parts if name in schema]
        layout.types[name] = types.get(name) or _find_common_type(name, stored)
        # NaN becomes null in an integer column.
        is_absent = any(part.row_count and name not in schema for part, schema, _ in parts)
        if is_absent or any(pa.types.is_floating(dtype) for _, dtype in stored):
            layout.nullable.add(name)
    return layout


def _find_common_type(name: str, stored: list[tuple[Part, pa.DataType]]) -> pa.DataType:
    """Promote the types, or return text. Where that could round an integer, the values decide."""
    try:
        schemas = [pa.schema({name: dtype}) for dtype in {dtype for _, dtype in stored}]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(name).type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return pa.string()
    common = pa.float64() if pa.types.is_decimal(common) else common
    wide = [(part, t) for part, t in stored if t != common and _may_be_long(t)]
    for candidate, checked in ((common, wide), (pa.int64(), stored), (pa.uint64(), stored)):
        if all(run_all("check-cast", [(_is_exact, *pair, name, candidate) for pair in checked])):
            return candidate
    return pa.string()


def _may_be_long(dtype: pa.DataType) -> bool:
    return (
        dtype.precision - dtype.scale > 15 if pa.types.is_decimal(dtype) else "int64" in str(dtype)
    )


def _is_exact(part: Part, stored_type: pa.DataType, name: str, dtype: pa.DataType) -> bool:
    try:
        column = cast_column(part.read({name: stored_type})[name], dtype, name)
    except ValueError:
        return False
    return not pa.types.is_floating(dtype) or (pc.max(pc.abs(column)).as_py() or 0) < 2**53


def cast_column(column: Any, dtype: pa.DataType, name: str) -> Any:
    if pa.types.is_floating(column.type) and not pa.types.is_floating(dtype):
        column = pc.if_else(pc.is_nan(column), None, column)
    if column.type == dtype:
        return column
    try:
        # Arrow's cast gives a list of nothing but nulls offsets past the end of its values.
        if pa.types.is_nested(dtype) and "null" in str(column.type):
            return pa.array(column.to_pylist(), dtype)
        return column.cast(dtype, safe=not pa.types.is_floating(dtype))
    except pa.ArrowException as error:
        raise ValueError(f"Column {name!r} cannot be read as {dtype}: {error}") from None
