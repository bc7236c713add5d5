"""What the commands write, such as predictions as lines of CSV. Some of it runs on workers."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dasktrain.inputs.chunks import as_labels, distinct_labels

_HEADINGS = {
    "number": "Numbers",
    "count": "Counts",
    "category": "Categories",
    "text": "Text",
    "encoded": "Encoded",
    "flag": "Flags",
    "time": "Times",
}
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![0-9.]+\Z)")


def split_columns(parts: Iterable[Any]) -> Iterator[Any]:
    """Yield the columns of some vectors and tables, each with its own dtype."""
    for part in parts:
        if part.ndim == 1:
            yield part
        elif hasattr(part, "iloc"):
            yield from (column for _, column in part.items())
        else:
            yield from part.T


def format_rows(*parts: Any, separator: str = ",") -> bytes:
    """Write some vectors and tables side by side."""
    columns = [
        column.to_numpy(object, na_value=None) if hasattr(column, "iloc") else column
        for column in split_columns(parts)
    ]
    rows = zip(*(map(_cell, column.tolist()) for column in columns), strict=True)
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def format_vectors(*parts: Any, separator: str = ",") -> bytes:
    """As ``format_rows``. The last part is float32, which nine digits reproduce."""
    *id_parts, vectors = parts
    np.savetxt(text := io.BytesIO(), vectors, "%.9g", separator)
    if not id_parts:
        return text.getvalue()
    rounded = np.array(text.getvalue().replace(separator.encode(), b" ").split(), float)
    return format_rows(*id_parts, rounded.reshape(vectors.shape), separator=separator)


def distinct(labels: Any) -> np.ndarray:
    return distinct_labels(as_labels(labels, "y"))


def describe_roles(roles: Mapping[str, str]) -> str:
    """Say what each of a table's columns was taken for, so that a wrong guess shows."""
    lines = []
    for role, heading in _HEADINGS.items():
        if names := [name for name, own in roles.items() if own == role]:
            listed = ", ".join(map(repr, names[:30])) + f" and {len(names) - 30} more" * (
                len(names) > 30
            )
            lines.append(f"{heading:<14}{listed}\n")
    return "".join(lines)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value  # or a spreadsheet would run it
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e15
        else value
    )
