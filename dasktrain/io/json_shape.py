"""Measure JSON Lines before Arrow sees them.

Arrow's parser recurses without a limit, gives every row a cell for every key, and takes objects
that share a line or span several. One quick pass over the bytes shows whether any of that matters.
"""

from __future__ import annotations

import numpy as np

from dasktrain._jit import helper, kernel, unsigned
from dasktrain.io.layout import MAX_TABLE_COLUMNS

#: The deepest nesting of objects and lists, counting the line's own object.
MAX_DEPTH = 32
#: The most rows times columns in a block. A key inside a list has a cell for each item.
MAX_CELLS = 2**27
_QUOTE, _BACKSLASH, _NEWLINE, _SPACE, _COLON, _COMMA, _OBJECT, _END_OBJECT, _LIST, _END_LIST = (
    b'"\\\n :,{}[]'
)


def check_lines(data: bytes) -> tuple[int, int | None, str | None]:
    """Return the row count, the index of any line that is not one object, and any limit passed."""
    text = np.frombuffer(data + b"\n", np.uint8)
    line_index, is_too_deep, row_count, key_count, cell_count = _measure(text, MAX_TABLE_COLUMNS)
    if line_index >= 0:
        problem = f"it is nested over {MAX_DEPTH} deep, the limit" if is_too_deep else None
        return row_count, line_index, problem
    return row_count, None, check_size(key_count, cell_count)


def check_size(key_count: int, cell_count: int) -> str | None:
    if key_count > MAX_TABLE_COLUMNS:
        return f"it has over {MAX_TABLE_COLUMNS:,} keys, the limit"
    if cell_count > MAX_CELLS:
        return (
            f"its rows have so many different keys that a partition would have over {MAX_CELLS:,} "
            "cells, the limit. Pass a smaller blocksize, or write keys that vary as a list's values"
        )
    return None


@helper
def _find_string_end(data: np.ndarray, index: int) -> int:
    """Return where a string's closing quote is or, if it has none, the end of its line."""
    while (data[unsigned(index)] != _QUOTE) & (data[unsigned(index)] != _NEWLINE):
        if data[unsigned(index)] == _BACKSLASH and data[index + 1] != _NEWLINE:
            index += 1
        index += 1
    return index


@helper
def _hash(data: np.ndarray, start: int, stop: int, seed: int) -> int:
    for index in range(start, stop):
        seed = (seed ^ (seed >> 29) ^ data[unsigned(index)]) * 0x100000001B3
    return seed


@kernel()
def _measure(data: np.ndarray, max_keys: int) -> tuple[int, bool, int, int, int]:
    """``data`` ends in a newline. A key is known by a hash of the keys that lead to it."""
    paths, is_list = np.zeros(MAX_DEPTH + 2, np.int64), np.zeros(MAX_DEPTH + 2, np.bool_)
    keys = {0}
    index = line = depth = n_lists = n_rows = n_items = n_listed_keys = key = start = stop = 0
    is_invalid = has_object = False
    while index < len(data) and not is_invalid and len(keys) - 1 <= max_keys:
        byte = data[unsigned(index)]
        if byte == _NEWLINE:
            is_invalid, has_object = depth > 0, False
            line += not is_invalid
        elif depth == 0 and byte > _SPACE and (has_object or byte != _OBJECT):
            is_invalid = True
        elif byte == _QUOTE:
            start, stop = index, _find_string_end(data, index + 1)
            index = stop
            is_invalid = data[index] == _NEWLINE
        elif byte == _COLON:
            key, start = _hash(data, start, stop, paths[depth] * 31 + depth), stop
            if key not in keys:
                keys.add(key)
                n_listed_keys += n_lists > 0
        elif (byte == _OBJECT) | (byte == _LIST):
            paths[depth + 1] = 0 if depth == 0 else paths[depth] if is_list[depth] else key
            depth, n_rows, has_object = depth + 1, n_rows + (depth == 0), True
            is_list[depth], is_invalid = byte == _LIST, depth > MAX_DEPTH
            n_lists, n_items = n_lists + is_list[depth], n_items + is_list[depth]
        elif (byte == _END_OBJECT) | (byte == _END_LIST):
            n_lists, depth = n_lists - is_list[depth], depth - 1
        elif byte == _COMMA:
            n_items += is_list[depth]
        index += 1
    n_cells = n_rows * (len(keys) - 1 - n_listed_keys) + n_items * n_listed_keys
    return line if is_invalid else -1, depth > MAX_DEPTH, n_rows, len(keys) - 1, n_cells
