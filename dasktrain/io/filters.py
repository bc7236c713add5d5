"""Row filters in the form that pandas and pyarrow take: alternatives, each a list of conditions."""

from __future__ import annotations

import math
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pandas.api.types import is_iterator, is_list_like

Condition = tuple[str, str, Any]
Filters = list[list[Condition]]

OPERATORS = ("=", "==", "!=", "<", "<=", ">", ">=", "in", "not in")


def normalize_filters(filters: Any) -> Filters:
    """Check ``filters``, and return them as a list of lists."""
    try:
        clauses = [filters] if filters and isinstance(filters[0][0], str) else filters or []
        normalized = [[(name, op, value) for name, op, value in clause] for clause in clauses]
        is_valid = all(normalized) and all(
            op in OPERATORS and ("in" in op) == is_list_like(value) and not is_iterator(value)
            for clause in normalized
            for _, op, value in clause
        )
    except (TypeError, ValueError, LookupError):
        is_valid = False
    if not is_valid:
        raise ValueError(
            "filters must be a list of (column, operator, value), or a list of such lists, with "
            f"operators from {OPERATORS} and a list after 'in'; got {filters!r:.200}."
        )
    return normalized


def is_comparable(condition: Condition, dtype: pa.DataType) -> bool:
    """Check each type of value, since ``in`` would silently convert 1 to "1"."""
    _, op, value = condition
    try:
        for operand in {type(v): v for v in (value if "in" in op else [value])}.values():
            pc.equal(pa.array([], dtype), operand)
    except (pa.ArrowException, TypeError, OverflowError):
        return False
    return True


def _to_exact(value: Any) -> Any:
    """Arrow would compare integers with a float as floats, and refuse the large ones."""
    if is_list_like(value):
        return [int(item) for item in value if pd.notna(item) and item % 1 == 0]
    return (
        Decimal(repr(float(value))) if isinstance(value, float) and math.isfinite(value) else value
    )


def build_expression(
    filters: Filters, types: dict[str, pa.DataType], operators: Collection[str] = OPERATORS
) -> pc.Expression:
    """Conditions that cannot be evaluated on ``types`` count as true, so this may prune."""
    clauses = [
        [
            (name, op, _to_exact(value) if pa.types.is_integer(types[name]) else value)
            for name, op, value in clause
            if name in types and op in operators and is_comparable((name, op, value), types[name])
        ]
        for clause in filters
    ]
    return pq.filters_to_expression(clauses) if clauses and all(clauses) else pc.scalar(True)
