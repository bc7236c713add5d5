"""Convert a column by the ``ColumnType`` that a model recorded. This runs on the workers.

The result for a value depends on the record, and not on its container or on the other rows.
A value that does not convert raises a ``ValueError`` that names it.
"""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dasktrain.inputs.dates import TIMESTAMP, parse_dates, parse_iso_dates, resolve_formats
from dasktrain.inputs.markers import mask_missing_markers
from dasktrain.inputs.schema import NUMBER, ColumnType
from dasktrain.inputs.spelling import TEXT, spelling, spelt_out, to_arrow

_REAL = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\w.+-]*+|None|null|nan|True|False"""
_ITEMS = rf"(?:(?:{_ITEM})[\s,]*+)*+"
#: A list as Python, NumPy or JSON prints it: in a CSV file, or after Dask's ``convert-string``.
PRINTED_LIST = re.compile(rf"\[\s*+{_ITEMS}\]|\((?:(?:{_ITEM}), ?{_ITEMS})?\)")


def convert_column(column: pd.Series, column_type: ColumnType) -> pa.Array:
    """Return float64 numbers, timestamps in UTC, durations, lists, or the values as they are."""
    if column_type.kind == "number":
        return pa.array(convert_to_numbers(column))
    if column_type.kind == "date":
        return _convert_dates(column, column_type)
    if column_type.kind == "duration":
        return _convert_durations(column)
    values = to_arrow(column)
    if pa.types.is_fixed_size_list(values.type):
        values = values.cast(pa.large_list(values.type.value_type))
    item_type = values.type.value_type if is_list(values) else values.type
    if pa.types.is_nested(item_type):
        raise ValueError(f"Column {column.name!r} has nested values. Flatten it, or drop it.")
    is_numeric = column_type.kind == "category" and column_type.value_type in ("float", "number")
    if is_numeric and column.dtype.kind not in "biuf" and not is_list(values):
        # As a decimal or as text, 1.50 is the category 1.5.
        texts = spelt_out(values, column.name)
        return pc.replace_substring_regex(texts, r"^(-?\d+)(?:(\.\d*[1-9])|\.)0+$", r"\1\2")
    if column_type.kind == "list" and not is_list(values):
        texts = spelt_out(values, column.name).to_pylist()
        return pa.array([_parse_list(text, column.name) for text in texts], pa.large_list(TEXT))
    return values


def convert_to_categories(
    column: pd.Series, column_type: ColumnType
) -> tuple[pa.Array, np.ndarray | None]:
    """Return canonical strings as ``spelling`` does, for a column with one category in each row."""
    if is_list(values := convert_column(column, column_type)):
        raise ValueError(f"Column {column.name!r} has lists. Flatten it, or drop it.")
    return spelling(values, column.name)


def convert_to_numbers(column: pd.Series, column_type: ColumnType = NUMBER) -> np.ndarray:
    """Return float64 values, NaN where missing. Durations, and dates since 1970, are in seconds."""
    expected = "numbers or dates" if column_type.kind == "ordered" else "numbers"
    if column_type.kind == "ordered":
        column_type = _infer_ordered_type(column, column_type)
    if column_type.kind in ("date", "duration"):
        microseconds = convert_column(column, column_type).cast(pa.int64())
        return microseconds.to_numpy(zero_copy_only=False) / 1e6
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    texts = to_strings(column)
    try:
        numbers = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        texts = spelt_out(texts, column.name)  # which writes booleans as 0 and 1
        texts = pc.if_else(pc.equal(texts, ""), None, texts)
        _require_valid(texts, pc.match_substring_regex(texts, _REAL), column.name, expected)
        numbers = pc.ascii_ltrim(texts, "+").cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class OrderedColumn:
    """A column of numbers or dates with none missing. ``role``, such as "time", is for errors."""

    label: Any
    role: str
    column_type: ColumnType

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        """Return numbers in the order of the column's values."""
        column, column_type = frame[self.label], self.column_type
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
            column, column_type = column.cat.codes.where(column.notna()), NUMBER
        if column.isna().any() or np.isnan(values := convert_to_numbers(column, column_type)).any():
            raise ValueError(
                f"The {self.role} column {self.label!r} has missing values. Drop those rows."
            )
        return values


def require_no_infinity(values: np.ndarray, name: Any) -> np.ndarray:
    if np.isinf(values).any():
        raise ValueError(f"Column {name!r} contains infinity. Make it missing, or clip it.")
    return values


def is_list(values: pa.Array) -> bool:
    return isinstance(values, pa.ListArray | pa.LargeListArray)


def to_strings(column: pd.Series) -> pa.Array:
    """Return each value as ``str`` writes it, trimmed, with missing values and markers as null."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    texts = pa.array(column.astype(pd.StringDtype("pyarrow")), TEXT)
    chunked = isinstance(texts, pa.ChunkedArray)
    return mask_missing_markers(texts.combine_chunks() if chunked else texts)


def _infer_ordered_type(column: pd.Series, column_type: ColumnType) -> ColumnType:
    """Choose between numbers, dates and durations by the dtype or else the first value."""
    kind = {"M": "date", "m": "duration"}.get(column.dtype.kind, "number")
    if kind == "number" and column.dtype.kind not in "biuf":
        first_value = str(to_strings(column).drop_null()[:1].to_pylist())
        kind = "date" if re.search(r"\d[-/]\w|\d\.\d+\.|\d,? \d|\d \w", first_value) else kind
    return column_type._replace(kind=kind)


def _convert_dates(column: pd.Series, column_type: ColumnType) -> pa.Array:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    values = to_arrow(column) if column.dtype.kind == "M" else None
    if isinstance(column.dtype, pd.StringDtype):
        values = parse_iso_dates(to_arrow(column))
    if values is not None:
        has_zone = np.full(len(values), getattr(values.type, "tz", None) is not None)
        times = values.to_numpy(zero_copy_only=False).astype("M8[us]")
    else:
        encoded = to_strings(column).dictionary_encode(null_encoding="encode")
        # 20240131 and 2024-01 do not show that a column holds dates, but they are dates in one.
        texts = encoded.dictionary
        if pc.less_equal(pc.binary_length(texts), 10).true_count:
            texts = pc.replace_substring_regex(texts, r"^(\d{4}-\d\d)$", r"\1-01")
            texts = pc.replace_substring_regex(texts, r"^(\d{4})(\d\d)(\d\d)(\.0)?$", r"\1-\2-\3")
        parsed = parse_dates(texts)
        _require_valid(encoded.dictionary, pa.array(parsed.is_date()), column.name, "dates")
        formats = resolve_formats(parsed.find_formats(), column_type.date_formats, column.name)
        codes = encoded.indices.to_numpy()
        times, has_zone = parsed.select_times(formats)[codes], parsed.has_zone[codes]
    if column_type.time_zone is not None and not has_zone.all():
        # A time that a change of the clocks repeats is the earlier one.
        local_times = pd.DatetimeIndex(times).tz_localize(
            column_type.time_zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward"
        )
        times = np.where(has_zone, times, local_times.tz_convert(None).to_numpy())
    return pa.array(times, TIMESTAMP, from_pandas=True)


def _convert_durations(column: pd.Series) -> pa.Array:
    durations = column
    if column.dtype.kind != "m":
        texts = to_strings(column)
        durations = pd.to_timedelta(texts.to_pandas(), errors="coerce")
        has_unit = pc.invert(pc.match_substring_regex(texts, _REAL))
        _require_valid(
            texts, pc.and_(has_unit, durations.notna().to_numpy()), column.name, "durations"
        )
    return to_arrow(durations).cast(pa.duration("us"), safe=False)


def _parse_list(text: str, name: Any) -> list[str | None] | None:
    if PRINTED_LIST.fullmatch(text):
        with suppress(SyntaxError, ValueError):
            return [_parse_item(item) for item in re.findall(_ITEM, text)]
    elif not text.startswith("["):
        return [text] if text else None
    raise ValueError(f"Column {name!r} must hold lists, but has {text!r:.80}.")


def _parse_item(item: str) -> str | None:
    if item[0] not in "'\"":
        return None if item in ("None", "null", "nan") else item
    if "\\" not in item:
        return item[1:-1]
    # JSON escapes a character outside the basic plane as two surrogates.
    return ast.literal_eval(item).encode("utf-16", "surrogatepass").decode("utf-16")


def _require_valid(texts: pa.Array, is_valid: pa.Array, name: Any, expected: str) -> None:
    if len(invalid := texts.filter(pc.invert(is_valid)).drop_null()):
        raise ValueError(
            f"Column {name!r} must hold {expected}, but has {invalid[0].as_py()!r:.80}. Correct "
            "that value or, if the column holds categories, fit with it as categorical."
        )
