"""Write a category as text, in one way whatever type it was read as. This runs on the workers.

The spellings are part of saved models, and must never change.
"""

from __future__ import annotations

import datetime
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
_BOOLEANS = pa.array(["true", "True", "TRUE", "false", "False", "FALSE"], TEXT)
_DIGITS = pa.array(list("111000"), TEXT)


def to_arrow(series: pd.Series) -> pa.Array:
    """Convert a column, with NaN as null. One that mixes types becomes text."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        values, missing = series.astype(object), series.isna()
        texts = [None if gap else _spell(value) for value, gap in zip(values, missing, strict=True)]
        return pa.array(texts, TEXT)
    if isinstance(column.type, pa.BaseExtensionType):  # periods, intervals and UUIDs
        return to_arrow(series.astype(str).where(series.notna()))
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _spell(value: Any) -> str:
    """Write a value so that it is one category whatever type it was read as: 7, 7.0 or "7"."""
    if isinstance(value, bool | np.bool_):
        return "1" if value else "0"
    if isinstance(value, float | np.floating):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")  # as pandas writes dates
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _respelt(texts: pa.Array) -> pa.Array:
    """Write the whole numbers and booleans among some texts as ``_spell`` does."""
    if pc.ends_with(texts, ".0").true_count:
        texts = pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0$", r"\1")
    which = pc.index_in(texts, _BOOLEANS)
    return pc.coalesce(_DIGITS.take(which), texts) if which.null_count < len(which) else texts


def spelling(column: pa.Array, name: Any) -> tuple[pa.Array, np.ndarray | None]:
    """Return texts, empty where missing, and which of them each row has unless it has its own.

    ``name`` is the column's, for errors.
    """
    kind = column.type
    if kind in (pa.string(), TEXT, pa.string_view()):
        return _respelt(column.cast(TEXT).fill_null("")), None
    if kind == pa.null() or pa.types.is_integer(kind):
        return column.cast(TEXT).fill_null(""), None
    encoded = column if pa.types.is_dictionary(kind) else column.dictionary_encode()
    values = encoded.dictionary
    if pa.types.is_floating(values.type):
        _require_exact_integers(values.to_numpy(zero_copy_only=False), name)
    if values.type == pa.timestamp("us"):  # as _spell writes them, without a Python object for each
        values = values.cast(TEXT)
        for suffix in (" 00:00:00.000000", ".000000"):
            values = pc.replace_substring(values, suffix, "")
    if pa.types.is_string(values.type) or values.type == TEXT:
        texts = pa.concat_arrays([spelling(values, name)[0], pa.array([""], TEXT)])
    else:
        plain = values.to_numpy() if values.type == pa.float32() else values.to_pylist()
        texts = pa.array([*map(_spell, plain), ""], TEXT)
    return texts, encoded.indices.cast(pa.int32()).fill_null(len(values)).to_numpy()


def _require_exact_integers(values: np.ndarray, name: Any) -> None:
    is_rounded = np.isfinite(values) & (np.abs(values) >= 2 / np.finfo(values.dtype).eps)
    if is_rounded.any():
        raise ValueError(
            f"Column {name!r} has the category {values[is_rounded][0]:.0f} as a {values.dtype}, "
            "which cannot tell such ids apart. Read the column as integers ('Int64' takes missing "
            "values) or as strings."
        )


def spelt_out(column: pa.Array, name: Any) -> pa.Array:
    texts, codes = spelling(column, name)
    return texts if codes is None else texts.take(codes)


def list_equivalent_spellings(text: str) -> list[str]:
    """Return the other strings that are the same category as a canonical ``text``."""
    booleans = _BOOLEANS.filter(pc.equal(_DIGITS, text)).to_pylist()
    return booleans + [f"{text}.0"] * bool(re.fullmatch(r"-?[0-9]+", text))


def text_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return where each text starts, and the last ends, in some bytes; and those bytes."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets or bytes(8), np.int64)[texts.offset :][: len(texts) + 1]
    return edges, np.frombuffer(data or b"", np.uint8)
