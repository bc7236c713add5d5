"""Work out, from the settings, which of a user's columns are categorical or constrained."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from dasktrain.inputs.features import Features, is_frame, is_series
from dasktrain.inputs.schema import ColumnType


def find_named(features: Features, named: Any) -> set[int]:
    """Return the positions of the columns that ``categorical_features`` names."""
    values = [] if named is None or isinstance(named, str) else list(named)
    if values and all(isinstance(each, bool | np.bool_) for each in values):
        _require_one_each(values, features, "categorical_features")
        if not is_series(named):
            return set(np.flatnonzero(values).tolist())
        values = named.index[values]
    return {_position(each, features, "categorical_features") for each in values}


def find_column_types(
    features: Features, named: set[int], dayfirst: bool | None
) -> tuple[dict[int, ColumnType], list[int]]:
    """Return the types of the columns that are not plain numbers, and the categorical columns.

    Those are the ``named`` ones, those of dtype ``category``, and text that is not dates.
    """
    X = features.data
    is_object_array = isinstance(X, np.ndarray) and X.dtype.kind in "OUT" and bool(named)
    if not is_frame(X) and not is_object_array:
        return dict.fromkeys(sorted(named), ColumnType("category", "number")), sorted(named)
    import pandas as pd

    from dasktrain.inputs.inference import infer_column_types

    frame = pd.DataFrame(X) if is_object_array else X
    labels, dtypes = frame.columns.tolist(), frame.dtypes.tolist()
    pandas_categories = {i for i, dtype in enumerate(dtypes) if dtype == "category"}
    categorical = named | pandas_categories
    indices = [i for i, dtype in enumerate(dtypes) if dtype.kind not in "biuf" or i in named]
    inferred = infer_column_types(
        frame,
        [labels[index] for index in indices],
        categorical={labels[index] for index in categorical},
        dayfirst=dayfirst,
        ordered_dates=True,
    )
    column_types = {}
    for index, column_type in zip(indices, inferred.values(), strict=True):
        if column_type.kind in ("category", "list"):
            categorical.add(index)
        if column_type.value_type in ("int", "float", "bool") and index not in pandas_categories:
            column_type = column_type._replace(value_type="number")
        if column_type.kind != "number":
            column_types[index] = column_type
    return column_types, sorted(categorical)


def find_monotone(features: Features, constraints: Any, categorical: Any) -> dict[int, int]:
    """Return the sign of each constrained column."""
    if isinstance(constraints, Mapping):
        signs = {_position(k, features, "monotonic_cst"): v for k, v in constraints.items()}
    else:
        signs = dict(enumerate(() if constraints is None else constraints))
        if constraints is not None:
            _require_one_each(signs, features, "monotonic_cst")
    signs = {position: int(sign) for position, sign in signs.items() if sign}
    if both := sorted(signs.keys() & set(categorical)):
        name = both[0] if features.columns is None else features.columns[both[0]]
        raise ValueError(f"Column {name!r} is categorical, so it has no order to be monotonic in.")
    return signs


def _require_one_each(values: Any, features: Features, parameter: str) -> None:
    if len(values) != features.n_columns:
        raise ValueError(
            f"{parameter} has {len(values)} entries, but X has {features.n_columns} columns."
        )


def _position(column: Any, features: Features, parameter: str) -> int:
    """A frame's own label comes first. Any other whole number is a position."""
    if features.columns is not None and column in features.columns:
        return features.columns.index(column)
    if isinstance(column, Integral) and 0 <= int(column) < features.n_columns:
        return int(column)
    known = f"0 to {features.n_columns - 1}" if features.columns is None else features.columns[:50]
    raise ValueError(f"{parameter} names the column {column!r}, but the columns of X are {known}.")
