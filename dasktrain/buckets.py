"""Rows grouped by a small integer, in linear time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dasktrain._jit import kernel, unsigned
from dasktrain._sizeof import Sized

_CELL_BITS = 12


@dataclass(frozen=True)
class Buckets(Sized):
    """Bucket ``b`` is ``rows[edges[b]:edges[b + 1]]``."""

    rows: np.ndarray
    edges: np.ndarray

    @classmethod
    def sort(cls, rows: np.ndarray, keys: np.ndarray, n_buckets: int) -> Buckets:
        """Put each row in the bucket that its key names. Within a bucket, rows keep their order."""
        rows, keys = np.ascontiguousarray(rows), np.ascontiguousarray(keys, np.int32)
        edges, sorted_rows = np.zeros(n_buckets + 1, np.int64), np.empty_like(rows)
        _sort(rows, keys, edges, sorted_rows)
        return cls(sorted_rows, edges)

    def take(self, bucket: int) -> np.ndarray:
        return self.rows[self.edges[bucket] : self.edges[bucket + 1]]


@kernel("edges", "sorted_rows")
def _sort(rows: np.ndarray, keys: np.ndarray, edges: np.ndarray, sorted_rows: np.ndarray) -> None:
    for i in range(len(keys)):
        edges[unsigned(keys[i] + 1)] += 1
    start = 0
    for bucket in range(1, len(edges)):  # each entry is the start of the bucket before, for now
        start, edges[bucket] = start + edges[bucket], start
    for i in range(len(keys)):
        slot = unsigned(keys[i] + 1)
        sorted_rows[unsigned(edges[slot])] = rows[i]
        edges[slot] += 1


def cut_evenly(work: np.ndarray, n_runs: int) -> np.ndarray:
    """Return where runs of rows with equal ``work`` start, and where the last stops."""
    ends = np.cumsum(work)
    return np.searchsorted(
        ends - work / 2, np.linspace(0, ends[-1] if len(ends) else 0, n_runs + 1)
    )


def find_ranges(starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the index of the range that has each row. ``starts`` ends with the row count."""
    shift = max(0, int(starts[-1]).bit_length() - _CELL_BITS)
    # A table of each cell's first range avoids the mispredicted branches of a binary search.
    first_ranges = np.searchsorted(starts, np.arange(0, starts[-1], 1 << shift), "right") - 1
    ranges = np.empty(len(rows), np.int32)
    _find_ranges(starts, first_ranges, shift, np.ascontiguousarray(rows), ranges)
    return ranges


@kernel("ranges")
def _find_ranges(
    starts: np.ndarray, first_ranges: np.ndarray, shift: int, rows: np.ndarray, ranges: np.ndarray
) -> None:
    for i in range(len(rows)):
        index = first_ranges[unsigned(rows[i] >> shift)]
        while starts[unsigned(index + 1)] <= rows[i]:
            index += 1
        ranges[i] = index


def take_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``values[rows]`` for a vector. NumPy would first copy int32 ``rows`` to int64."""
    taken = np.empty(len(rows), values.dtype)
    _take_rows(values, rows, taken)
    return taken


@kernel("taken")
def _take_rows(values: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> None:
    for i in range(len(rows)):
        taken[i] = values[unsigned(rows[i])]
