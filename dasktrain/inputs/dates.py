"""Parse dates and times from text, in the usual formats. This runs on the workers.

pandas either needs the one format of a column, or parses value by value and swaps day and month
silently wherever only the other order is valid.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasktrain.inputs.schema import DATE_SEPARATORS

TIMESTAMP = pa.timestamp("us")
_NAT = np.datetime64("NaT", "us")
_MONTHS = pa.array("jan feb mar apr may jun jul aug sep oct nov dec".split())  # noqa: SIM905
_MONTH = rf"({'|'.join(_MONTHS.to_pylist())})(?:r?uary|ch|il|e|y|ust|t|t?ember|o?ber)?\.?"
_DAY = r"(\d\d?)(?:st|nd|rd|th|\.)?"
# Each rewrite brings a date nearer to year-month-day. RE2 has no lookahead.
_REWRITES = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +", ""),
    (r"^([a-z]{3} +\d\d?) (\d\d?:.*) (\d{4})$", r"\1 \3 \2"),  # as C's ctime writes them
    (rf"^{_DAY}[ /-]*{_MONTH}[ ,/-]*(\d{{4}}|\d\d)", r"\3-\2-\1"),
    (rf"^{_MONTH}[ /-]+{_DAY}[ ,/-]+(\d{{4}}|\d\d)($|[^:\d]|:\d\d:\d\d:)", r"\3-\1-\2\4"),
    (r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)", r"\1-\2-\3t\4:\5:\6"),
)
_PATTERN = (
    r"^(?P<first>\d{4}|\d\d?)(?P<separator>[-/.]) ?(?P<middle>\d\d?|[a-z]{3})"
    r"(?P<second_separator>[-/.]) ?(?P<last>\d{4}|\d\d?)"
    r"(?:(?:t|:|,? +)(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)"
    r"(?:[.,](?P<fraction>\d{1,6})\d*)?)?)? ?(?P<meridiem>[ap]m)? ?"
    r"(?P<zone>z|utc|gmt|(?:utc|gmt)?(?P<sign>[-+])(?P<zone_hour>\d\d?)"
    r"(?::?(?P<zone_minute>\d\d))?(?: [a-z]{3,4})?)?)?$"
)
_ADVICE = (
    "Convert the column with to_datetime(format=...), or set the estimator's dayfirst parameter "
    "to True or False: on the command line, --dayfirst or --monthfirst."
)


@dataclass(frozen=True)
class ParsedDates:
    """Each text's time under either order of day and month, or NaT where that order is invalid.

    Times that state a zone are in UTC. ``separators`` is empty where the order is not in question.
    ``short_dates`` has the first and the last number of a text such as 24/01/31, which could also
    start with its year, and -1 for any other.
    """

    texts: pa.Array
    month_first: np.ndarray
    day_first: np.ndarray
    has_zone: np.ndarray
    separators: np.ndarray
    short_dates: np.ndarray

    def is_date(self) -> np.ndarray:
        return ~(np.isnat(self.month_first) & np.isnat(self.day_first))

    def find_formats(self, is_year_last: bool = False) -> dict[str, str]:
        """Return an example of each format that occurs: "d/m", "m/d" or, if unclear, "?/?"."""
        by_month, by_day = ~np.isnat(self.month_first), ~np.isnat(self.day_first)
        ambiguous = by_month & by_day & (self.month_first != self.day_first)
        if not is_year_last:
            may_be_year_first = (self.short_dates[0] >= 0) & (by_month | by_day)
            ambiguous |= may_be_year_first
            by_month, by_day = by_month & ~may_be_year_first, by_day & ~may_be_year_first
        masks = {"md": by_month & ~by_day, "dm": by_day & ~by_month, "??": ambiguous}
        return {
            separator.join(order): self.texts[rows[0]].as_py()
            for order, mask in masks.items()
            if mask.any()
            for separator in DATE_SEPARATORS
            if len(rows := np.flatnonzero(mask & (self.separators == separator)))
        }

    def select_times(self, date_formats: Sequence[str]) -> np.ndarray:
        separators = [date_format[1] for date_format in date_formats if date_format[0] == "d"]
        return np.where(np.isin(self.separators, separators), self.day_first, self.month_first)


def resolve_formats(
    examples: Mapping[str, str], known: Sequence[str], name: Any
) -> tuple[str, ...]:
    """Return the ``known`` formats with those of ``examples``, one for each separator."""
    formats = {date_format[1]: date_format for date_format in known}
    for date_format, example in sorted(examples.items(), reverse=True):  # "?" comes last
        separator = date_format[1]
        if date_format[0] == "?" and separator not in formats:
            raise ValueError(
                f"Column {name!r} has dates such as {example!r}, whose day, month and year cannot "
                f"be told apart. {_ADVICE}"
            )
        if date_format[0] != "?" and formats.setdefault(separator, date_format) != date_format:
            expected = "day" if formats[separator][0] == "d" else "month"
            raise ValueError(
                f"Column {name!r} has dates with the {expected} first, but {example!r} is not "
                f"one. {_ADVICE}"
            )
    return tuple(sorted(formats.values()))


def parse_iso_dates(texts: pa.Array) -> pa.Array | None:
    """Return timestamps if all the strings are ISO 8601, which Arrow parses many times faster."""
    for timestamp_type in (TIMESTAMP, pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            texts[:100].cast(timestamp_type)  # a cast that fails still visits every row
            return texts.cast(timestamp_type)
    return None


def parse_dates(texts: pa.Array) -> ParsedDates:
    """Parse trimmed strings. A null, or a text that is no date, is NaT in both orders."""
    if (timestamps := parse_iso_dates(texts)) is not None:
        times = timestamps.to_numpy(zero_copy_only=False)
        has_zone = np.full(len(texts), timestamps.type.tz is not None)
        separators, short_dates = np.zeros(len(texts), "U1"), np.broadcast_to(-1, (2, len(texts)))
        return ParsedDates(texts, times, times, has_zone, separators, short_dates)
    normalized = pc.ascii_lower(texts).cast(pa.large_string())
    if pc.match_substring_regex(normalized, r"[a-z]{3}|^\d{8}t").true_count:
        for pattern, replacement in _REWRITES:
            normalized = pc.replace_substring_regex(normalized, pattern, replacement)
    match = pc.extract_regex(normalized, _PATTERN)
    fields = {f.name: v.fill_null("") for f, v in zip(match.type, match.flatten(), strict=True)}
    time_of_day = _compute_time_of_day(fields)
    month_first, day_first, separators, short_dates = _compute_days(fields)
    zone_lengths = _get_lengths(fields["zone"])
    return ParsedDates(
        texts,
        month_first + time_of_day,
        day_first + time_of_day,
        zone_lengths > 0,
        separators,
        short_dates,
    )


def _compute_days(fields: dict[str, pa.Array]) -> tuple[np.ndarray, ...]:
    first_length, middle_length, last_length = (
        _get_lengths(fields[name]) for name in ("first", "middle", "last")
    )
    separators = fields["separator"].to_numpy(zero_copy_only=False).astype("U1")
    has_name = middle_length == 3
    year_first = ((first_length == 4) | (has_name & (first_length == 2))) & (last_length <= 2)
    # With two digits for the year, 1.2.10 is a version.
    short_year = (separators == "/") | (first_length + middle_length == 4)
    year_last = (first_length <= 2) & ~has_name
    year_last &= (last_length == 4) | ((last_length == 2) & short_year)
    valid = (year_first | year_last) & _is_equal(fields["separator"], fields["second_separator"])
    first, last = _to_integers(fields["first"]), _to_integers(fields["last"])
    middle = _to_integers(pc.if_else(has_name, "", fields["middle"]))
    middle = middle + pc.index_in(fields["middle"], _MONTHS).fill_null(-1).to_numpy() + 1
    year = np.where(year_first, first, last)
    is_short = np.where(year_first, first_length, last_length) == 2
    year += is_short * np.where(year < 69, 2000, 1900)  # the POSIX convention

    def to_days(month: np.ndarray, day: np.ndarray) -> np.ndarray:
        months = (12 * (year - 1970) + month - 1).astype("M8[M]")
        days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
        exists = valid & (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
        return np.where(exists, days, _NAT)

    iso_days = to_days(middle, last)
    return (
        np.where(year_first, iso_days, to_days(first, middle)),
        np.where(year_first, iso_days, to_days(middle, first)),
        np.where(year_last, separators, ""),
        np.where(
            year_last & is_short & (first_length == 2) & (middle <= 12) & (last <= 31),
            [first, last],
            -1,
        ),
    )


def _compute_time_of_day(fields: dict[str, pa.Array]) -> np.ndarray:
    """Return the time since midnight, less the zone's offset, or NaT where it is out of range."""
    hour, minute, second, zone_hour, zone_minute = (
        _to_integers(fields[name])
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    has_meridiem = _get_lengths(fields["meridiem"]) > 0
    valid = (hour < np.where(has_meridiem, 13, 24)) & (minute < 60) & (second < 60)
    hour = np.where(has_meridiem, hour % 12 + 12 * _is_equal(fields["meridiem"], "pm"), hour)
    offset = (60 * zone_hour + zone_minute) * np.where(_is_equal(fields["sign"], "-"), -1, 1)
    seconds = 60 * (60 * hour + minute - offset) + second
    microseconds = 10**6 * seconds + _to_integers(pc.ascii_rpad(fields["fraction"], 6, "0"))
    return np.where(valid, microseconds.astype("m8[us]"), np.timedelta64("NaT", "us"))


def _to_integers(digits: pa.Array) -> np.ndarray:
    return pc.ascii_lpad(digits, 1, "0").cast(pa.int64()).to_numpy()


def _get_lengths(texts: pa.Array) -> np.ndarray:
    return pc.binary_length(texts).to_numpy()


def _is_equal(texts: pa.Array, other: Any) -> np.ndarray:
    return pc.equal(texts, other).to_numpy(zero_copy_only=False)
