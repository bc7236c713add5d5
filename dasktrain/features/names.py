"""Parameters that name columns, and finding those columns in a table."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import pandas as pd

from dasktrain import base
from dasktrain.inputs.names import match_names

NAME = base.Rule("a column's name", lambda value: isinstance(value, str | Integral))
NAMES = base.Rule(
    "a list of column names",
    lambda value: isinstance(value, list | tuple | pd.Index) and all(map(NAME.accepts, value)),
)


def match_columns(names: Iterable[str], frame: Any) -> dict[str, Any]:
    """Return each name's label in the frame."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()].tolist()
        raise ValueError(f"X has repeated column names: {repeated[:10]}.")
    return match_names(names, list(frame.columns))
