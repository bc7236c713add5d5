"""Derive the ``_column_types`` that a model file of version 1 lacks, so that it predicts as it did.

Each function also updates ``fitted``, the file's attributes, to the current format.
"""

from __future__ import annotations

from typing import Any

from dasktrain.inputs.schema import ColumnType


def migrate_trees(fitted: dict[str, Any]) -> dict[int, ColumnType]:
    """Version 1 records the columns that were categories or text, and no others."""
    names = fitted.get("feature_names_in_", fitted.get("_columns", ()))
    column_types = dict.fromkeys(range(len(names)), ColumnType("ordered"))
    for index, old_kind in fitted.pop("_kinds").items():
        value_type = {"plain": "number", "text": "str"}.get(old_kind, old_kind)
        kind = "category" if index in fitted["categories_"] else "date"
        if value_type == "number" and any(
            "." in t and t[-1] == "0" for t in fitted["categories_"][index]
        ):
            value_type = "other"  # decimals, which version 1 matches with their trailing zeros
        column_types[index] = ColumnType(kind, value_type)
    return column_types


def migrate_hasher(fitted: dict[str, Any]) -> dict[int, ColumnType]:
    """Version 1 hashes a date as it is spelled, so its date columns stay categories."""
    strings, roles = set(fitted.pop("_strings")), fitted["roles_"]
    fitted["_recipe"] = {**fitted["_recipe"], "fill_values": {}, "scales": {}}
    return {
        index: ColumnType(
            "number" if roles[name] == "count" else roles[name],
            "str" if name in strings else "other",
        )
        for index, name in enumerate(fitted.get("feature_names_in_", ()))
        if name in roles
    }


def migrate_encoder(fitted: dict[str, Any]) -> dict[int, ColumnType]:
    names = fitted.get("feature_names_in_", fitted.get("_columns"))
    labels = fitted["columns_"]
    indices = labels if names is None else map(names.tolist().index, labels)
    return dict.fromkeys(indices, ColumnType("category"))
