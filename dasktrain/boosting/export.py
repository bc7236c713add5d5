"""Write a forest in LightGBM's text format, which several other runtimes also read."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dasktrain.boosting.forest import NODE, Forest
from dasktrain.inputs.schema import ColumnType

# The format sets a bit for each value of a column of numbers, and lists every column.
_LARGEST_CATEGORY, _MOST_COLUMNS = 2**20, 2**24
_CATEGORICAL, _MISSING_LEFT, _NAN_IS_MISSING = 1, 2, 8
_TYPES: dict[str, Any] = {
    "int": int,
    "float": float,
    "float32": lambda text: float(np.float32(text)),
    "bool": lambda text: text == "1",
    "str": str,
}


def to_lightgbm(
    forest: Forest,
    link: str,
    n_columns: int,
    names: Sequence[Any] | None,
    categories: Mapping[int, np.ndarray],
    column_types: Mapping[int, ColumnType],
) -> str:
    """``link`` is "classes", or a regressor's loss."""
    if n_columns > _MOST_COLUMNS:
        raise ValueError(
            f"An exported model can have {_MOST_COLUMNS:,} columns, not {n_columns:,}."
        )
    n_outputs, names = len(forest.baseline), _names(names, n_columns)
    objective = "poisson" if link == "poisson" else "regression"
    if link == "classes":
        objective = "binary sigmoid:1" if n_outputs == 1 else f"multiclass num_class:{n_outputs}"
    header = {
        "version": "v4",
        "num_class": n_outputs,
        "num_tree_per_iteration": n_outputs,
        "label_index": 0,
        "max_feature_idx": n_columns - 1,
        "objective": objective,
        "feature_names": " ".join(names),
        "feature_infos": " ".join(["[-inf:inf]"] * n_columns),
    }
    codes, pandas_categorical = {}, []
    for index, texts in categories.items():
        if column_types[index].value_type == "number":
            codes[index] = _get_number_codes(texts, names[index])
        else:
            values, codes[index] = _list_values(texts, column_types[index], names[index])
            pandas_categorical.append(values)
    sections = ["tree\n" + _lines(header)]
    for t, tree in enumerate(forest.trees() or [np.zeros(1, NODE)] * n_outputs):
        shift = forest.baseline[t] if t < n_outputs else 0.0  # the format has no baseline
        sections.append(_lines({"Tree": t, **_describe(tree, shift, codes)}) + "\n")
    footer = f"pandas_categorical:{json.dumps(pandas_categorical)}\n"
    return "\n".join([*sections, "end of trees\n", footer])


def _names(names: Sequence[Any] | None, n_columns: int) -> list[str]:
    """Return names that the format can hold: distinct, with no space or punctuation of JSON."""
    safe = [re.sub(r'[\s",:=\[\]{}\x00-\x1f]', "_", str(name)) for name in names or ()]
    usable = len(set(filter(None, safe))) == n_columns
    return safe if usable else [f"Column_{i}" for i in range(n_columns)]


def _list_values(
    texts: np.ndarray, column_type: ColumnType, name: str
) -> tuple[list[Any], list[list[int]]]:
    """Return the values for LightGBM to match, and the indices of each category's among them.

    LightGBM compares strings exactly, so the other spellings of each category follow the canonical
    ones, which keep their indices.
    """
    from dasktrain.inputs.spelling import list_equivalent_spellings

    if column_type.value_type == "other":
        raise ValueError(
            f"Column {name!r} has categories that are not text, numbers or booleans, which "
            "LightGBM could not match. Fit with it as text, by astype(str), and write any dates "
            "as 2024-01-31."
        )
    values = [_TYPES[column_type.value_type](text) for text in texts]
    codes = [[index] for index in range(len(texts))]
    for index, text in enumerate(texts if column_type.value_type == "str" else ()):
        is_midnight = column_type.kind == "date" and " " not in text
        for spelling in [f"{text} 00:00:00"] if is_midnight else list_equivalent_spellings(text):
            codes[index].append(len(values))
            values.append(spelling)
    return values, codes


def _get_number_codes(texts: np.ndarray, name: str) -> list[list[int]]:
    """Return each category of a column of plain numbers as itself."""
    for text in texts:
        if not (text.isascii() and text.isdigit() and int(text) < _LARGEST_CATEGORY):
            raise ValueError(
                f"Column {name!r} has the category {text}, and LightGBM takes only whole numbers "
                f"from 0 to {_LARGEST_CATEGORY:,} as they are. Fit with it as a 'category' column."
            )
    return [[int(text)] for text in texts]


def _describe(
    tree: np.ndarray, shift: float, codes: Mapping[int, list[list[int]]]
) -> dict[str, Any]:
    is_leaf = tree["left"] == np.arange(len(tree))
    # Splits count up from 0, and leaves down from -1.
    numbers = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    splits, leaves = tree[~is_leaf], tree[is_leaf]
    thresholds = splits["threshold"].tolist()
    sets: list[np.ndarray] = []
    for at in np.flatnonzero(splits["categorical"]):
        members = np.flatnonzero(np.unpackbits(splits["categories"][at], bitorder="little"))
        members = np.concatenate([codes[splits["feature"][at]][member] for member in members])
        bits = np.zeros(members.max() // 32 * 32 + 32, bool)
        bits[members] = True
        thresholds[at] = len(sets)
        sets.append(np.packbits(bits, bitorder="little").view("<u4"))
    decisions = _CATEGORICAL * splits["categorical"] + _MISSING_LEFT * splits["missing_left"]
    lists = {
        "split_feature": splits["feature"],
        "split_gain": 2 * splits["gain"],
        "threshold": thresholds,
        "decision_type": decisions + _NAN_IS_MISSING,
        "left_child": numbers[splits["left"]],
        "right_child": numbers[splits["left"] + 1],
        "leaf_value": leaves["value"] + shift,
        "leaf_weight": leaves["hessian"],
        "leaf_count": leaves["count"].clip(max=2**31 - 1),
        "internal_value": splits["value"] + shift,
        "internal_weight": splits["hessian"],
        "internal_count": splits["count"].clip(max=2**31 - 1),
    }
    if sets:
        lists["cat_boundaries"] = np.cumsum([0, *map(len, sets)])
        lists["cat_threshold"] = np.concatenate(sets)
    counts = {"num_leaves": len(leaves), "num_cat": len(sets)}
    return {**counts, **{k: _words(v) for k, v in lists.items()}, "is_linear": 0, "shrinkage": 1}


def _words(values: Iterable[Any]) -> str:
    return " ".join(map(repr, values.tolist() if isinstance(values, np.ndarray) else values))


def _lines(entries: Mapping[str, Any]) -> str:
    return "".join(f"{name}={value}\n" for name, value in entries.items())
