"""Write a command's result in the format that its file's suffix names, a few blocks at a time.

The encoding functions run on workers.
"""

from __future__ import annotations

import itertools
import json
import math
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import dask
import numpy as np

from dasktrain.atomic import atomic_file, open_compressed, split_compression
from dasktrain.cli.output import format_rows, split_columns
from dasktrain.inputs.collections import compute_in_order, delayed_blocks

_FORMATS = {
    "parquet": "parquet",
    "parq": "parquet",
    "pq": "parquet",
    "feather": "arrow",
    "arrow": "arrow",
    "tsv": "tsv",
    "tab": "tsv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
}


@dataclass(frozen=True)
class LazyTable:
    """Each of the ``blocks`` is a tuple of Delayed vectors or tables, whose columns are ``names``.

    ``has_header`` and ``format_text`` apply to CSV and TSV. ``row_number`` names a first column
    that counts the rows from 0.
    """

    names: Sequence[Any]
    blocks: Sequence[tuple[Any, ...]]
    has_header: bool = True
    format_text: Callable[..., bytes] = format_rows
    row_number: str | None = None

    @classmethod
    def from_collections(cls, names: Sequence[Any], *collections: Any, **options: Any) -> LazyTable:
        """Put Dask collections with the same partitions side by side."""
        return cls(names, list(zip(*map(delayed_blocks, collections), strict=True)), **options)

    def add_row_number(self, name: str) -> LazyTable:
        if name in self.names:
            raise ValueError(f"--row-number is {name!r}, which is another column of the output.")
        return replace(self, names=[name, *self.names], has_header=True, row_number=name)


def write_frame(output: str | None, frame: Any) -> None:
    """Write a Dask frame as one file. It is computed once, as its partitions may share tasks."""
    names = list(frame.columns)
    if dask.config.get("scheduler", None) is not None:  # a cluster's workers spill by themselves
        write_table(output, LazyTable.from_collections(names, frame.persist()))
        return
    with tempfile.TemporaryFile(dir=dask.config.get("temporary-directory", None)) as file:
        write_table(output, LazyTable(names, _spill_blocks(delayed_blocks(frame), file)))


def _spill_blocks(blocks: Sequence[Any], file: IO[bytes]) -> list[tuple[Any]]:
    """Compute ``blocks`` into ``file`` on threads, and return blocks that read them back."""
    lock = threading.Lock()

    def store_block(block: Any) -> int:
        with lock:
            offset = file.tell()
            pickle.dump(block, file, pickle.HIGHEST_PROTOCOL)
        return offset

    def load_block(offset: int) -> Any:
        with lock:
            file.seek(offset)
            return pickle.load(file)

    offsets = dask.compute(*map(dask.delayed(store_block), blocks))
    return [(dask.delayed(load_block)(offset),) for offset in offsets]


def write_table(output: str | None, table: LazyTable) -> None:
    """Replace ``output`` atomically. Standard output, and an unknown suffix, get CSV."""
    stem, compression = split_compression(output or "")
    file_format = _FORMATS.get(stem.rpartition(".")[2].lower() if "." in stem else "", "csv")
    codec = "snappy"
    if file_format == "parquet" and compression in ("gzip", "zstd", "lz4"):
        codec, compression = compression, None  # readers need its footer uncompressed
    with (
        nullcontext(sys.stdout.buffer) if output is None else atomic_file(output) as file,
        open_compressed(file, compression) as stream,
    ):
        if file_format in ("csv", "tsv"):
            _write_delimited(stream, table, "," if file_format == "csv" else "\t")
        elif file_format in ("jsonl", "json"):
            _write_json(stream, table, as_array=file_format == "json")
        else:
            _write_arrow(stream, table, codec if file_format == "parquet" else None)
        stream.flush()


def _encode_blocks(table: LazyTable, encode: Callable[..., Any]) -> Iterator[Any]:
    if table.row_number is None:
        yield from compute_in_order([dask.delayed(encode)(*block) for block in table.blocks])
        return
    start = 0  # a block's first row number is known only once the earlier blocks are computed
    for parts in compute_in_order(table.blocks):
        stop = start + len(parts[0])
        yield encode(np.arange(start, stop), *parts)
        start = stop


def _write_delimited(stream: IO[bytes], table: LazyTable, separator: str) -> None:
    if table.has_header:
        stream.write(format_rows(np.array([table.names], object), separator=separator))
    for text in _encode_blocks(table, partial(table.format_text, separator=separator)):
        stream.write(text)


def _write_json(stream: IO[bytes], table: LazyTable, *, as_array: bool) -> None:
    opening, separator, closing = (b"[", b",\n", b"]\n") if as_array else (b"", b"\n", b"\n")
    stream.write(opening)
    texts = _encode_blocks(table, partial(_format_records, _get_field_names(table), separator))
    block_count = 0
    for block_count, text in enumerate(filter(None, texts), 1):
        stream.write(text if block_count == 1 else separator + text)
    if block_count or as_array:
        stream.write(closing)


def _format_records(names: list[str], separator: bytes, *parts: Any) -> bytes:
    encode = json.JSONEncoder(ensure_ascii=False, default=_convert_to_text).encode
    records = _convert_to_arrow(names, *parts).to_pylist()
    return separator.join(encode(_replace_non_finite(record)).encode() for record in records)


def _replace_non_finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity or NaN, so they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _convert_to_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.hex()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _write_arrow(stream: IO[bytes], table: LazyTable, parquet_codec: str | None) -> None:
    """Write Parquet or, with no ``parquet_codec``, Arrow's own file format."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    blocks = _encode_blocks(table, partial(_convert_to_arrow, _get_field_names(table)))
    schema, blocks = _infer_schema(blocks)
    with (
        pq.ParquetWriter(stream, schema, compression=parquet_codec)
        if parquet_codec
        else pa.ipc.new_file(stream, schema)
    ) as writer:
        for block in blocks:
            if len(block):
                writer.write_table(block.cast(schema))


def _infer_schema(blocks: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """Return the schema, and all the blocks. An object column has no type until it has a value."""
    import pyarrow as pa

    blocks, leading_blocks = iter(blocks), []
    for block in blocks:
        leading_blocks.append(block)
        if not any(map(pa.types.is_null, block.schema.types)):
            break
    schemas = [block.schema for block in reversed(leading_blocks)]
    return pa.unify_schemas(schemas), itertools.chain(leading_blocks, blocks)


def _convert_to_arrow(names: list[str], *parts: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    # Through pandas, whose metadata brings an integer column with nulls back as integers.
    columns = (getattr(column, "array", column) for column in split_columns(parts))
    frame = pd.DataFrame(dict(zip(names, columns, strict=True)))
    return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)


def _get_field_names(table: LazyTable) -> list[str]:
    """Return distinct strings. A score's name may be an id's too, as with class 0 and column 0."""
    field_names: dict[str, None] = {}
    for name in table.names:
        text = str(int(name) if isinstance(name, float) and name.is_integer() else name)
        while text in field_names:
            text = f"predicted_{text}"
        field_names[text] = None
    return list(field_names)
