"""Find which rows of one partitioning fall in the ranges of another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def overlaps(
    lengths: Sequence[int], spans: Iterable[tuple[int, int]]
) -> Iterator[list[tuple[int, slice]]]:
    """Yield, for each span of rows, the non-empty pieces that it overlaps and its rows in each."""
    edges = np.cumsum([0, *lengths])
    starts, stops = edges[:-1], edges[1:]
    for start, stop in spans:
        found = np.flatnonzero((starts < stop) & (stops > start) & (stops > starts)).tolist()
        yield [(i, slice(max(0, start - int(edges[i])), stop - int(edges[i]))) for i in found]


def within(rows: np.ndarray, starts: np.ndarray, shard: int) -> slice:
    """Return which of some increasing rows are a shard's."""
    return slice(*np.searchsorted(rows, starts[shard : shard + 2].astype(rows.dtype)))


def fill_ranges(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the increasing ``rows``, plus the rest of each range that they cover for over half.

    Sending a whole range of state is faster than selecting most of its rows.
    """
    offsets = np.searchsorted(rows, starts.astype(rows.dtype))
    counts, lengths = np.diff(offsets), np.diff(starts)
    incomplete = np.flatnonzero((2 * counts > lengths) & (counts < lengths))
    if not len(incomplete):
        return rows
    runs = np.split(rows, offsets[1:-1])
    for index in incomplete:
        runs[index] = np.arange(starts[index], starts[index + 1], dtype=rows.dtype)
    return np.concatenate(runs)
