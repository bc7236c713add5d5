"""Infer the ``ColumnType`` of a training table's columns, whatever its partitions."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask import is_dask_collection

from dasktrain.inputs.conversion import PRINTED_LIST, OrderedColumn, to_strings
from dasktrain.inputs.dates import parse_dates, resolve_formats
from dasktrain.inputs.markers import MISSING_MARKERS
from dasktrain.inputs.schema import ColumnType

#: A column whose dtype does not show its kind is judged by so many of its first values.
SAMPLE_SIZE = 200
_ISO_DATE = r"^\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?$"
_MAY_BE_DATE = re.compile(
    r"\d[-/.] ?\d+[-/.]|\d{8}T|\d.{0,3}[A-Za-z]{3}.{0,9}\d\d|[a-z]\W+\d.{1,5}\d\d"
)
_TRAILING_TIME = re.compile(r"[T ,]+\d\d?:\d\d.*?(?=( \d{4})?$)")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]\d+)?")
_NUMBER_TYPES = {"b": "bool", "i": "int", "u": "int", "f": "float", "c": "other"}


def infer_column_types(
    frame: Any,
    labels: Sequence[Any],
    *,
    categorical: Collection[Any] = (),
    dayfirst: bool | None = None,
    ordered_dates: bool = False,
    split_strings: bool = False,
    text: Collection[Any] = (),
) -> dict[Any, ColumnType]:
    """Return the type of the columns ``labels`` of a pandas or Dask DataFrame.

    Numbers and text in ``categorical`` columns, or in those of dtype ``category``, are categories.
    With ``ordered_dates``, any other column of mostly dates has the kind "date", so that the rest
    of its values are errors. Otherwise one value that is no date makes it a category. Strings are
    taken for text or for printed lists only with ``split_strings``. The columns in ``text`` are
    text unless they hold lists.
    """
    dtypes = frame.dtypes.to_dict()
    column_types = {label: _infer_from_dtype(dtypes[label]) for label in labels}
    samples = _sample_values(frame, [label for label in labels if column_types[label] is None])
    result: dict[Any, ColumnType] = {}
    for label in labels:
        column_type = column_types[label] or _infer_from_values(samples[label], split_strings)
        if isinstance(dtypes[label], pd.CategoricalDtype):
            categorical = {*categorical, label}
            if dtypes[label].categories.dtype == np.float32:
                column_type = ColumnType("number", "float32")
        if label in categorical and column_type.kind in ("number", "text"):
            column_type = column_type._replace(kind="category")
        if label in text and column_type.kind != "list":
            column_type = ColumnType("text", "str")
        result[label] = column_type
    date_labels = [
        label for label in samples if label not in text and _has_mostly_dates(samples[label])
    ]
    summaries = map_partitions(_summarize_dates, frame, date_labels) if date_labels else []
    for label in date_labels:
        column_summaries = [summary[label] for summary in summaries]
        if label in categorical or not ordered_dates:
            # A category such as 10.11.12 may be a version.
            is_short = (
                label in categorical and dayfirst is None and _has_short_years(samples[label])
            )
            if is_short or any(summary.has_other_values for summary in column_summaries):
                continue
        result[label] = _resolve_date_type(column_summaries, dayfirst, label)
    return result


class _DateSummary(NamedTuple):
    """One partition of a column. The sets have the outer numbers of dates such as 24/01/31."""

    formats: dict[str, str]
    year_last_formats: dict[str, str]
    first_numbers: set[int]
    last_numbers: set[int]
    has_other_values: bool
    is_iso: bool


def _resolve_date_type(
    summaries: list[_DateSummary], dayfirst: bool | None, label: Any
) -> ColumnType:
    # A year takes fewer values than a day.
    first_numbers = set().union(*(summary.first_numbers for summary in summaries))
    is_year_last = len(first_numbers) > len(set().union(*(s.last_numbers for s in summaries)))
    examples: dict[str, str] = {}
    for summary in reversed(summaries):
        examples |= summary.year_last_formats if is_year_last else summary.formats
    date_type = ColumnType("date", "str" if all(s.is_iso for s in summaries) else "other")
    known = date_type.with_date_order(dayfirst).date_formats
    return date_type._replace(date_formats=resolve_formats(examples, known, label))


def _has_short_years(values: list[Any]) -> bool:
    return any(re.fullmatch(r"\d\d?[-/.]\d\d?[-/.]\d\d", str(value)) for value in values)


def infer_ordered_column(
    frame: Any, label: Any, role: str, dayfirst: bool | None = None
) -> OrderedColumn:
    """Return what converts a column of numbers or dates. All its rows decide the date format."""
    column_types = infer_column_types(frame, [label], dayfirst=dayfirst, ordered_dates=True)
    is_date = column_types[label].kind == "date"
    return OrderedColumn(label, role, column_types[label] if is_date else ColumnType("ordered"))


def map_partitions(function: Callable[[Any], Any], frame: Any, labels: list[Any]) -> list[Any]:
    """Return ``function`` of each partition of the columns ``labels``."""
    if not is_dask_collection(frame):
        return [function(frame[labels])]
    return list(dask.compute(*map(dask.delayed(function), frame[labels].to_delayed())))


def _infer_from_dtype(dtype: Any) -> ColumnType | None:
    if dtype.kind in _NUMBER_TYPES:
        return ColumnType("number", _NUMBER_TYPES[dtype.kind])
    if dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype):
        zone = getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)
        return ColumnType("date", time_zone=zone and pa.scalar(pd.Timestamp(0, tz=zone)).type.tz)
    return ColumnType("duration") if dtype.kind == "m" else None


def _infer_from_values(values: list[Any], split_strings: bool) -> ColumnType:
    if any(isinstance(value, list | np.ndarray) for value in values):
        return ColumnType("list")
    if all(isinstance(value, str) for value in values):
        if split_strings and values and all(map(PRINTED_LIST.fullmatch, values)):
            return ColumnType("list", "str")
        if _are_measurements(_drop_markers(values)):
            return ColumnType("number", "str")
        return ColumnType("text" if split_strings and _is_text(values) else "category", "str")
    values = _drop_markers(values)
    if all(isinstance(value, bool | np.bool_) for value in values):
        return ColumnType("number", "bool")
    if all(isinstance(value, Real | Decimal) for value in values):
        is_integer = all(isinstance(value, Integral) or _is_integer(value) for value in values)
        is_long_id = is_integer and max(map(abs, values)) >= 2**63
        return ColumnType("category" if is_long_id else "number", "int" if is_integer else "float")
    if all(isinstance(value, datetime.timedelta) for value in values):
        return ColumnType("duration")
    if all(isinstance(value, datetime.date | np.datetime64 | pd.Period) for value in values):
        return ColumnType("date")
    return ColumnType("category")


def _are_measurements(texts: list[str]) -> bool:
    """Say whether strings are fractions, too varied for codes: what Dask makes of decimals."""
    is_numeric = len(set(texts)) > SAMPLE_SIZE / 4 and all(map(_NUMBER.fullmatch, texts))
    return is_numeric and any(float(text) % 1 for text in texts)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Decimal) and value.as_tuple().exponent == 0


def _drop_markers(values: list[Any]) -> list[Any]:
    markers = {"", *MISSING_MARKERS}
    return [v for v in values if not (isinstance(v, str) and v.strip().lower() in markers)]


def _is_text(values: list[str]) -> bool:
    """Text has four words or more on average or, where few values repeat, two."""
    word_count = sum(len(value.split(maxsplit=20)) for value in values) / max(1, len(values))
    has_letters = sum(any(map(str.isalpha, value[:200])) for value in values) > len(values) / 2
    is_varied = len(set(values)) > len(values) / 2
    return has_letters and (word_count >= 4 or (word_count >= 2 and is_varied))


def _has_mostly_dates(values: list[Any]) -> bool:
    if not any(isinstance(value, str) for value in values):
        return False
    # Without their times, so that one in an unknown format does not hide that these are dates.
    texts = [_TRAILING_TIME.sub("", str(value)[:80]) for value in _drop_markers(values)]
    if 2 * sum(_MAY_BE_DATE.search(text) is not None for text in texts) <= len(texts):
        return False
    return 2 * parse_dates(to_strings(pd.Series(texts))).is_date().sum() > len(texts)


def _summarize_dates(frame: pd.DataFrame) -> dict[Any, _DateSummary]:
    summaries = {}
    for label, column in frame.items():
        texts = to_strings(column).drop_null().unique()
        parsed = parse_dates(texts)
        first_numbers, last_numbers = (set(np.unique(n).tolist()) for n in parsed.short_dates)
        is_iso = not pc.match_substring_regex(texts, _ISO_DATE).false_count
        summaries[label] = _DateSummary(
            parsed.find_formats(),
            parsed.find_formats(is_year_last=True),
            first_numbers,
            last_numbers,
            not parsed.is_date().all(),
            is_iso,
        )
    return summaries


def _sample_values(frame: Any, labels: list[Any]) -> dict[Any, list[Any]]:
    """Return each column's first values that are not missing."""
    if not labels:
        return {}
    first = frame[labels].partitions[0] if is_dask_collection(frame) else frame
    (samples,) = map_partitions(_take_first_values, first, labels)
    short = [label for label in labels if len(samples[label]) < SAMPLE_SIZE]
    if short and is_dask_collection(frame) and frame.npartitions > 1:
        # Dask may fuse partitions differently for other columns, so this starts from the first.
        parts = map_partitions(_take_first_values, frame, short)
        for label in short:
            samples[label] = [value for part in parts for value in part[label]][:SAMPLE_SIZE]
    return samples


def _take_first_values(frame: pd.DataFrame) -> dict[Any, list[Any]]:
    samples = {}
    for label, column in frame.items():
        if len(present := column.iloc[: 10 * SAMPLE_SIZE].dropna()) < SAMPLE_SIZE:
            present = column.dropna()
        samples[label] = [_truncate_value(value) for value in present.iloc[:SAMPLE_SIZE].tolist()]
    return samples


def _truncate_value(value: Any) -> Any:
    """Bound the size of a sampled value, and keep what shows its kind."""
    if isinstance(value, str) and len(value) > 1000:
        return "[]" if PRINTED_LIST.fullmatch(value) else value[:1000]
    return [] if isinstance(value, list | tuple | np.ndarray) else value
