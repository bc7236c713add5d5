"""Parquet files, whose columns and types may differ from one to the next."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from dasktrain.io.files import File
from dasktrain.io.filters import OPERATORS, build_expression
from dasktrain.io.layout import Layout, Part, Request, Types, cast_column, unify_parts
from dasktrain.runtime.recovery import run_all

_PART_BYTES = 32 * 2**20
# Statistics omit NaN and nulls, which a negated condition may match.
_PRUNING_OPERATORS = set(OPERATORS) - {"!=", "not in"}


def _open_parquet(stream: IO[bytes], **options: Any) -> pq.ParquetFile:
    # As nanoseconds, Spark's INT96 timestamps would wrap around after the year 2262.
    return pq.ParquetFile(stream, coerce_int96_timestamp_unit="us", **options)


@dataclass(frozen=True)
class RowGroups:
    file: File
    indices: list[int]

    def read(self, types: Types) -> dict[str, Any]:
        with self.file.open() as stream:
            parquet = _open_parquet(stream)
            names = [name for name in parquet.schema_arrow.names if name in types]
            table = parquet.read_row_groups(self.indices, names, use_threads=False)
        return {name: cast_column(table[name], types[name], name) for name in names}


def _read_footer(file: File, request: Request) -> list[tuple[Part, Types, set[str]]]:
    """Return at least one part, each with the file's types and its columns that have nulls."""
    try:
        with file.open() as stream:
            parquet = _open_parquet(stream, buffer_size=2**16, pre_buffer=False)
            indices, row_bytes = list(range(parquet.num_row_groups)), 0.0
            schema = parquet.schema_arrow
            if request.filters:
                stored = {f.name: f.type for f in schema if f.name not in request.types}
                expression = build_expression(request.filters, stored, _PRUNING_OPERATORS)
                fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(stream)
                indices = [group.id for group in fragment.subset(filter=expression).row_groups]
            if len(indices) > 1:
                row_bytes = _estimate_row_bytes(parquet, indices[len(indices) // 2])
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(f"{file} cannot be read as Parquet: {error}") from None
    is_index = re.compile(r"__index_level_\d+__|__null_dask_index__").fullmatch
    types = {field.name: _simplify_type(field.type) for field in schema if not is_index(field.name)}
    groups = {index: parquet.metadata.row_group(index) for index in indices}
    chunks = (group.column(i) for group in groups.values() for i in range(group.num_columns))
    nullable = {c.path_in_schema for c in chunks if getattr(c.statistics, "null_count", 1) != 0}
    sizes = [max(group.total_byte_size, group.num_rows * row_bytes) for group in groups.values()]
    step = max(1, int((request.block_bytes or _PART_BYTES) // max([1, *sizes])))
    batches = [indices[start : start + step] for start in range(0, max(1, len(indices)), step)]
    parts = [Part(RowGroups(file, b), file, sum(groups[i].num_rows for i in b)) for b in batches]
    return [(part, types, nullable) for part in parts]


def _estimate_row_bytes(parquet: pq.ParquetFile, index: int) -> float:
    """Decode a few rows. The footer has only the size of dictionary or run-length codes."""
    for batch in parquet.iter_batches(256, [index], use_threads=False):
        columns = [c.dictionary_decode() if hasattr(c, "dictionary") else c for c in batch.columns]
        return sum(column.nbytes for column in columns) / max(1, len(batch))
    return 0


def _simplify_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(dtype):  # its codes differ from one file to the next
        return _simplify_type(dtype.value_type)
    if pa.types.is_decimal(dtype) and not dtype.scale:  # often long ids
        return pa.int64() if dtype.precision <= 18 else pa.string()
    return pa.large_string() if pa.types.is_string(dtype) else dtype


def survey_files(files: list[File], request: Request) -> Layout:
    """Read the files' footers in parallel, and skip the row groups that the filters exclude."""
    files = [file for file in files if file.size != 0] or files
    footers = run_all("survey", [(_read_footer, file, request) for file in files])
    names = request.select_columns([(part.file, types) for (part, types, _), *_ in footers])
    return unify_parts([part for parts in footers for part in parts], names, request.types)
