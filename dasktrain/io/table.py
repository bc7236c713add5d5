"""``read_table``."""

from __future__ import annotations

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from dasktrain.io import delimited, json_lines, parquet
from dasktrain.io.dialect import CsvOptions, Dialect, detect_dialects
from dasktrain.io.files import File, Paths, find_files, parse_blocksize, strip_query
from dasktrain.io.filters import normalize_filters
from dasktrain.io.layout import Layout, Request, Types
from dasktrain.io.partitions import add_partitions, parse_partitions, prune_files

FORMATS = ("csv", "tsv", "jsonl", "parquet")
_CSV_OPTIONS = "sep header names skip_rows na_values decimal thousands escaped_quotes"
_TYPES = {"O": pa.string(), "U": pa.string(), "i": pa.int64(), "f": pa.float64(), "b": pa.bool_()}


def read_table(
    path: Paths,
    *,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    dtype: Mapping[str, Any] | None = None,
    filters: Sequence[Any] | None = None,
    sep: str | None = None,
    header: bool | None = None,
    names: Sequence[str] | None = None,
    skip_rows: int = 0,
    na_values: Sequence[str] = (),
    decimal: str | None = None,
    thousands: str | None = None,
    escaped_quotes: bool = False,
    encoding: str = "utf-8",
    blocksize: int | str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Read CSV, TSV, JSON Lines or Parquet files as a lazy Dask DataFrame.

    The files are surveyed at once, in parallel. So a malformed line is reported here, and each
    column gets one type that keeps all its values: ids with leading zeros or past 64 bits are text.

    Parameters
    ----------
    path : str, path or a list of them
        A file, glob, directory or fsspec URL. Names ending in gz, bz2 or xz are decompressed.
    format : {"csv", "jsonl", "parquet"}, optional
        By default the first bytes decide. "csv" is any delimited text, and so is "tsv".
    columns : list of str, optional
        The columns to keep.
    dtype : dict, optional
        ``str``, ``int``, ``float`` or ``bool`` for some columns, by name.
    filters : list of tuples, optional
        Keep the rows that meet every condition, as in ``[("day", ">=", 3), ("tag", "in", ["a"])]``,
        or any of a list of such lists. Partitions and row groups with no such row are not read.
    sep : str, optional
        By default a tab, comma, semicolon, ``|``, ``::`` or whitespace, as the first rows show.
    header : bool, optional
        Whether a row names the columns. By default the rows show it, or an error asks for it.
    names : list of str, optional
        The columns' names. With no header they are otherwise "0", "1" and so on.
    skip_rows : int
        Lines to skip first. A title above a header is skipped by default.
    na_values : list of str
        More ways of writing a missing value. Empty cells always are, and among numbers so are
        ``?``, ``NA``, ``null`` and the like.
    decimal, thousands : str, optional
        The marks in numbers. Decimal commas are recognised in files separated by semicolons.
    escaped_quotes : bool
        Inside quotes, a quote follows a backslash, as Spark writes it, and is not doubled.
    encoding : str
    blocksize : int or str, optional
        The data in each partition, in bytes or as in "16 MiB".
    storage_options : dict, optional
        Passed to the fsspec filesystem.

    Returns
    -------
    dask.dataframe.DataFrame
        Its index counts the rows from 0.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "people.csv")
    ...     _ = path.write_text("id;height\\n007;1,83\\n7;\\n")
    ...     read_table(path).compute().to_dict("list")
    {'id': ['007', '7'], 'height': [1.83, nan]}
    """
    return survey_table(**locals()).to_frame(columns)


def survey_table(
    path: Paths,
    *,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    dtype: Mapping[str, Any] | None = None,
    filters: Sequence[Any] | None = None,
    encoding: str = "utf-8",
    blocksize: int | str | None = None,
    storage_options: dict[str, Any] | None = None,
    **csv_options: Any,
) -> Layout:
    """Check the files of ``read_table``, whose options these are, and return what they hold."""
    if format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {FORMATS}, not {format!r}.")
    for name, value in {"columns": columns, **csv_options}.items():
        is_list = name in ("columns", "names", "na_values") and value is not None
        if is_list and (isinstance(value, str) or not all(isinstance(v, str) for v in value)):
            raise ValueError(f"{name} must be a list of strings, not {value!r}.")
    types, clauses = _to_types(dtype), normalize_filters(filters)
    listed = find_files(path, storage_options)
    partitions = parse_partitions(listed, types)
    # If every file is pruned, one still gives the columns.
    files = set_encoding(prune_files(listed, partitions, clauses) or listed[:1], encoding)
    request = Request(columns, types, clauses, parse_blocksize(blocksize), list(partitions))
    options, format = CsvOptions(**csv_options), format or find_format(files)
    if format in ("csv", "tsv"):
        names = {*options.expected_names, *(columns or ()), *types} - partitions.keys()
        layout = delimited.survey_files(
            files, request, replace(options, expected_names=tuple(names))
        )
    else:
        values = csv_options | {"header": options.header is not None}
        if unused := [name for name in _CSV_OPTIONS.split() if values.get(name)]:
            raise ValueError(f"{unused[0]} is for delimited text, but {files[0]} is {format}.")
        layout = (json_lines if format == "jsonl" else parquet).survey_files(files, request)
    return replace(add_partitions(layout, listed, partitions), filters=clauses)


def find_dialect(
    path: Paths,
    format: str | None = None,
    encoding: str = "utf-8",
    storage_options: dict[str, Any] | None = None,
    **csv_options: Any,
) -> Dialect | None:
    """Return the first delimited file's dialect, with the names of all the table's columns."""
    files = set_encoding(find_files(path, storage_options), encoding)
    if not (dialects := detect_dialects(files, CsvOptions(**csv_options))):
        return None
    names = [
        *(name for dialect in dialects for name in dialect.names),
        *parse_partitions(files, {}),
    ]
    return replace(dialects[0], names=tuple(dict.fromkeys(names)))


def set_encoding(files: list[File], encoding: str) -> list[File]:
    try:
        is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    except LookupError:
        raise ValueError(f"{encoding!r} is not a known encoding.") from None
    return files if is_utf8 else [replace(file, encoding=encoding) for file in files]


def read_first_bytes(files: list[File]) -> tuple[File, bytes]:
    """Return the first file that is not empty, as Spark's parts may be, and its start."""
    starts = ((file, file.read_start(4096)) for file in files if file.size != 0)
    return next(((f, s.removeprefix(codecs.BOM_UTF8)) for f, s in starts if s), (files[0], b""))


def find_format(files: list[File]) -> str:
    file, start = read_first_bytes(files)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{file} is a workbook or an archive. Save the table as CSV.")
    name = strip_query(file.path).lower()
    if start.startswith(b"PAR1") and (name.endswith(".parquet") or b"\0" in start):
        return "parquet"
    is_json = re.match(rb'\s*(\{\s*["}]|\[\s*\{\s*")', start)
    return "jsonl" if is_json or re.search(r"\.(jsonl|ndjson)(\.\w+)?$", name) else "csv"


def _to_types(dtype: Any) -> Types:
    if not isinstance(dtype, Mapping | None):
        raise ValueError(f"dtype must be a dict from columns to types, not {dtype!r}.")
    types = {}
    for name, value in (dtype or {}).items():
        try:
            pandas_type = pd.api.types.pandas_dtype(value)
            types[name] = _TYPES[pandas_type.kind] if pandas_type != "float32" else pa.float32()
        except (TypeError, KeyError):
            raise ValueError(f"dtype must give str, int, float or bool, not {value!r}.") from None
    return types
