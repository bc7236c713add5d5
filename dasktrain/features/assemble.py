"""From features' hashes and values to sorted sparse rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dasktrain._jit import kernel, unsigned
from dasktrain.matrix import Matrix

# So many features are sorted at a time, which keeps them in the cache.
_BATCH = 2**16
_SLOT_BITS = 31


class Hashed(NamedTuple):
    """Features in row order. With no ``indptr`` each row has one; with no ``values`` all are 1."""

    hashes: np.ndarray
    values: np.ndarray | None = None
    indptr: np.ndarray | None = None


def assemble(
    sources: Sequence[Hashed], n_rows: int, n_features: int, alternate_sign: bool, dtype: Any
) -> Matrix:
    """Give each feature the column ``abs(hash) % n_features``, and add up those that share one."""
    ones = np.arange(n_rows + 1, dtype=np.int64)
    bounds = [ones if source.indptr is None else source.indptr for source in sources]
    totals = sum(bounds, np.zeros(n_rows + 1, np.int64))
    indptr = np.zeros(n_rows + 1, np.int64)
    indices, data = np.empty(totals[-1], np.int32), np.empty(totals[-1], dtype)
    even = all(source.indptr is None for source in sources)
    first = 0
    while first < n_rows:
        last = int(np.searchsorted(totals, totals[first] + _BATCH, "right")) - 1
        last = max(last, first + 1)
        starts = totals[first : last + 1] - totals[first]
        keys, values = np.empty(starts[-1], np.uint64), np.empty(starts[-1])
        cursor = starts[:-1].copy()
        for source, edges in zip(sources, bounds, strict=True):
            own = (edges[first : last + 1], source.hashes, source.values)
            _place(*own, n_features, alternate_sign, cursor, keys, values)
        # NumPy sorts with vector instructions, several times quicker than a kernel's loop.
        if even:
            keys.reshape(last - first, -1).sort()
        else:
            for start, stop in zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True):
                keys[start:stop].sort()
        _merge(starts, keys, values, indptr[first : last + 1], indices, data)
        first = last
    size = indptr[-1]
    if size < 0.9 * len(data):  # a view would hold more memory than Dask counts
        return Matrix(indptr, indices[:size].copy(), data[:size].copy(), n_features)
    return Matrix(indptr, indices[:size], data[:size], n_features)


@kernel("cursor", "keys", "values")
def _place(
    edges: np.ndarray,
    hashes: np.ndarray,
    given: Any,
    n_features: int,
    alternate_sign: bool,
    cursor: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    """Append each row's features. A key is a column, above the slot of its value."""
    for row in range(len(cursor)):
        for at in range(edges[row], edges[row + 1]):
            signed, slot = np.int64(np.int32(hashes[unsigned(at)])), unsigned(cursor[row])
            column = np.uint32(abs(signed)) % np.uint32(n_features)
            value = 1.0 if given is None else given[unsigned(at)]
            keys[slot] = unsigned(column) << unsigned(_SLOT_BITS) | slot
            values[slot] = value * (1 - 2 * (alternate_sign & (signed < 0)))
            cursor[row] += 1


@kernel("indptr", "indices", "data")
def _merge(
    starts: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
) -> None:
    filled, bits = indptr[0], unsigned(_SLOT_BITS)
    for row in range(len(starts) - 1):
        total, stop = 0.0, starts[row + 1]
        for at in range(starts[row], stop):
            key = keys[unsigned(at)]
            total += values[key & unsigned(2**_SLOT_BITS - 1)]
            if at + 1 == stop or keys[unsigned(at + 1)] >> bits != key >> bits:
                indices[unsigned(filled)], data[unsigned(filled)] = key >> bits, total
                filled += total != 0
                total = 0.0
        indptr[row + 1] = filled
