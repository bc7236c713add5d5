"""Categories as 64-bit keys, and finding those in sorted tables.

A key is a hash of the category's spelling. Keys are part of saved models, and must never change.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dasktrain._jit import helper, kernel, unsigned
from dasktrain._random import mix
from dasktrain.inputs.conversion import convert_to_categories
from dasktrain.inputs.schema import ColumnType
from dasktrain.inputs.spelling import text_buffers


def keys_of(column: pd.Series, column_type: ColumnType) -> np.ndarray:
    texts, codes = convert_to_categories(column, column_type)
    keys = np.empty(len(texts), np.uint64)
    _hash(*text_buffers(texts), keys)
    return keys if codes is None else keys.take(codes)


def key_table(frame: pd.DataFrame, column_types: Mapping[Any, ColumnType]) -> np.ndarray:
    """Return the keys of some columns, side by side, with each column contiguous."""
    return np.array([keys_of(frame[label], column_types[label]) for label in column_types]).T


def find(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return each key's position in a sorted table, or ``len(table)`` if it is not there."""
    positions = np.zeros(len(keys), np.int64)
    if len(table):
        _find(table, np.ascontiguousarray(keys), positions)
    return positions


@kernel()
def pair(keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return one key for each category and group."""
    pairs = np.empty(len(keys), np.uint64)
    for i in range(len(keys)):
        pairs[i] = mix(keys[i], groups[i])
    return pairs


@kernel("keys")
def _hash(offsets: np.ndarray, data: np.ndarray, keys: np.ndarray) -> None:
    # The libraries' 64-bit hashes need a Python object for each text, which takes ten times longer.
    for i in range(len(keys)):
        key = mix(0, offsets[i + 1] - offsets[i])
        for start in range(offsets[i], offsets[i + 1], 8):
            word = unsigned(0)
            for at in range(start, min(start + 8, offsets[i + 1])):
                word = word << unsigned(8) | unsigned(data[unsigned(at)])
            key = mix(key ^ word, 0)
        keys[i] = key


@helper
def _guess(table: np.ndarray, key: Any) -> int:
    """Keys are spread evenly, so a few steps in proportion come close."""
    density, last = len(table) / 2.0**64, len(table) - 1
    at = min(last, int(np.float64(key) * density))
    for _ in range(3):
        at = min(last, max(0, at + int((np.float64(key) - np.float64(table[at])) * density)))
    return at


@kernel("positions")
def _find(table: np.ndarray, keys: np.ndarray, positions: np.ndarray) -> None:
    for i in range(len(keys)):  # apart, so that the loads of several guesses overlap
        positions[i] = _guess(table, keys[i])
    for i in range(len(keys)):
        at = positions[i]
        while at > 0 and table[at] > keys[i]:
            at -= 1
        while at < len(table) - 1 and table[at] < keys[i]:
            at += 1
        positions[i] = at if table[at] == keys[i] else len(table)
