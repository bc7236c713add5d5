"""Ratings in blocks of whole rows, where a row is a user or an item."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dasktrain._jit import kernel, unsigned
from dasktrain._sizeof import Sized
from dasktrain.buckets import Buckets
from dasktrain.index_set import IndexSet

ENTRY = np.dtype([("row", np.int32), ("column", np.int32), ("value", np.float32)])
#: A row costs about as much as this many entries, beyond its own.
ROW_WORK = 16


@dataclass(frozen=True)
class Block(Sized):
    """Sparse rows. A column's number is its index in ``used``, which lists those that occur."""

    indptr: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    used: np.ndarray


def make_entries(rows: np.ndarray, columns: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Return the entries whose row and column are both known, which -1 is not."""
    entries = np.empty(len(rows), ENTRY)
    entries["row"], entries["column"], entries["value"] = rows, columns, values
    known = (rows | columns) >= 0
    return entries if known.all() else entries[known]


def sort_by_row(entries: np.ndarray, first_row: int, n_rows: int, n_columns: int) -> Buckets:
    """Return each row's entries, in order of column."""
    entries = Buckets.sort(entries, entries["column"], n_columns).rows
    return Buckets.sort(entries, entries["row"] - first_row, n_rows)


def build(parts: Sequence[np.ndarray], span: range, n_columns: int, add_repeats: bool) -> Block:
    """Return the block of a ``span`` of rows, from arrays of its entries."""
    # NumPy copies records field by field, and bytes at once.
    entries = np.concatenate([part.view(np.uint8) for part in parts]).view(ENTRY)
    columns = np.ascontiguousarray(entries["column"])
    used = IndexSet.of(columns, n_columns)
    entries["column"] = used.locate(columns)
    rows = sort_by_row(entries, span.start, len(span), used.count)
    indptr, values = np.zeros(len(span) + 1, np.int64), np.empty(len(entries), np.float32)
    columns = np.empty(len(entries), np.int32)
    del entries
    _compress(rows.rows, rows.edges, add_repeats, indptr, columns, values)
    del rows
    return Block(indptr, columns[: indptr[-1]].copy(), values[: indptr[-1]].copy(), used.members())


def get_used_columns(block: Block) -> np.ndarray:
    return block.used


@kernel("indptr", "columns", "values")
def _compress(
    entries: np.ndarray,
    edges: np.ndarray,
    add_repeats: bool,
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    n = 0
    for row in range(len(edges) - 1):
        last, total = -1, 0.0
        for at in range(edges[row], edges[row + 1]):
            entry = entries[unsigned(at)]
            if not (add_repeats and entry.column == last):
                n, last, total = n + 1, entry.column, 0.0
            total += entry.value
            columns[unsigned(n - 1)], values[unsigned(n - 1)] = last, total
        indptr[row + 1] = n
