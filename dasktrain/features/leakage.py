"""Refuse to make features of the label itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask import is_dask_collection

from dasktrain.inputs.collections import delayed_blocks
from dasktrain.inputs.containers import to_pandas
from dasktrain.inputs.features import is_frame, is_series

# Fewer rows than this can equal their labels by chance.
_MIN_EQUAL_ROWS = 30


def get_target_name(y: Any) -> str | None:
    """Return the name of a Series, or of a frame's only column."""
    y = to_pandas(y)
    name = y.name if is_series(y) else y.columns[0] if is_frame(y) and len(y.columns) else None
    return None if name is None else str(name)


def require_no_label(frame: Any, labels: Sequence[Any], y: Any, remedy: str) -> None:
    """Raise if one of the columns ``labels`` has the name of ``y`` or, in a table, its values.

    Of Dask input, the first partitions are compared.
    """
    # A default integer name says nothing about where y came from.
    name = get_target_name(y) if any(isinstance(label, str) for label in labels) else None
    if name in set(map(str, labels)):
        raise ValueError(
            f"y is named {name!r}, and so is a column of X, whose features would give the label "
            f"away. {remedy} If that column is not the label, rename y."
        )
    if y is None or len(frame.columns) < 2 or name in set(map(str, frame.columns)):
        return
    if is_dask_collection(frame) or is_dask_collection(y):
        blocks = (
            delayed_blocks(data)[0] if is_dask_collection(data) else data for data in (frame, y)
        )
        (label,) = dask.compute(dask.delayed(_find_equal_column)(*blocks, list(labels)))
    else:
        label = _find_equal_column(frame, y, labels)
    if label is not None:
        raise ValueError(
            f"Column {label!r} of X has the same values as y, so its features would give the "
            f"label away. {remedy}"
        )


def _find_equal_column(frame: pd.DataFrame, y: Any, labels: Sequence[Any]) -> Any:
    values = np.asarray(to_pandas(y))
    row_count = min(
        len(frame), len(values) if values.shape[1:] in ((), (1,)) and values.ndim else 0
    )
    if row_count < _MIN_EQUAL_ROWS:
        return None
    values = values.reshape(-1)[:row_count]
    for label in labels:
        column = frame[label].iloc[:row_count]
        # The first rows rule out nearly every column, without converting all of it.
        if all(_are_equal(column.iloc[:n], values[:n]) for n in (_MIN_EQUAL_ROWS, row_count)):
            return label if column.nunique() > 1 else None
    return None


def _are_equal(column: pd.Series, values: np.ndarray) -> bool:
    is_flag = column.dtype.kind == "b" and values.dtype.kind != "b"  # a feature, however good
    if is_flag or column.isna().any() or isinstance(column.iloc[0], list | np.ndarray):
        return False
    return np.array_equal(column.to_numpy(), values)
