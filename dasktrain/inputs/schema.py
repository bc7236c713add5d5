"""What a fitted model records of each column, to convert later input in the same way.

``inference`` makes these records and ``conversion`` applies them. This module imports neither
pandas nor Arrow, which workers that see only numeric arrays never load.
"""

from __future__ import annotations

from typing import NamedTuple

#: A column of the kind "ordered" takes numbers, dates and durations alike. Trees stored in format
#: version 1 have it, as that format does not say which of the three a column held.
KINDS = ("number", "category", "date", "duration", "text", "list", "ordered")
VALUE_TYPES = ("number", "int", "float", "float32", "bool", "str", "other")
DATE_SEPARATORS = "/.-"


class ColumnType(NamedTuple):
    """The record of one column.

    Attributes
    ----------
    kind : str
        One of ``KINDS``.
    value_type : str
        The type of the training values, one of ``VALUE_TYPES``. For dates, "str" means ISO 8601
        text with no time zone. Trees use "number" for categories that were not of dtype
        ``category``, which LightGBM takes as they are.
    date_formats : tuple of str
        The order of day and month for each separator where it is known, as in "d.m" or "m/d".
    time_zone : str or None
        The zone of times that state none. None means UTC.
    """

    kind: str
    value_type: str = "other"
    date_formats: tuple[str, ...] = ()
    time_zone: str | None = None

    def with_date_order(self, dayfirst: bool | None) -> ColumnType:
        """Return the record with the order that a ``dayfirst`` parameter sets, unless None."""
        if dayfirst is None:
            return self
        formats = tuple(separator.join("dm" if dayfirst else "md") for separator in DATE_SEPARATORS)
        return self._replace(date_formats=formats)


NUMBER = ColumnType("number")
