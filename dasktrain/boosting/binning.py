"""Find each column's bins from a sample of the rows, and turn rows into bins."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dasktrain._jit import exact_helper, kernel, unsigned
from dasktrain._sizeof import Sized
from dasktrain.boosting.forest import MAX_CATEGORIES, count_below, position_of
from dasktrain.matrix import Matrix

MAX_BINS = 255
_ROWS = 256


class ColumnLayout(NamedTuple):
    """``Bins`` as kernels take them. ``features`` has each column's index in X."""

    features: np.ndarray
    offsets: np.ndarray
    edges: np.ndarray
    zeros: np.ndarray
    categorical: np.ndarray
    monotone: np.ndarray
    is_sparse: bool


class BinnedRows(NamedTuple):
    """``Binned`` as kernels take it: a dense ``table``, or sparse rows. The others are empty."""

    table: np.ndarray
    indptr: np.ndarray
    slots: np.ndarray


def _view_read_only(array: Any) -> np.ndarray:
    """Dask delivers some arrays read-only, and Numba would compile a kernel for each mixture."""
    view = array.view()
    view.setflags(write=False)
    return view


_EMPTY_ROWS = BinnedRows(
    *map(_view_read_only, (np.empty((0, 0), np.uint8), np.empty(0, np.int64), np.empty(0, "u4")))
)


@dataclass(frozen=True)
class Bins(Sized):
    """The bins of the ``columns`` that can be split, one after another.

    Column ``columns[j]`` has the slots ``offsets[j]`` to ``offsets[j + 1]``, and the last of them
    is for missing values. A slot takes the values up to its edge. ``zeros`` is the slot of zero.
    """

    columns: np.ndarray
    offsets: np.ndarray
    edges: np.ndarray
    zeros: np.ndarray
    categorical: np.ndarray

    @classmethod
    def of(cls, sample: Matrix, categorical: Collection[int], max_bins: int, least: int) -> Bins:
        """Columns in which under ``least`` rows of the sample are not zero are left out."""
        columns, starts, values = _sorted_columns(sample, least)
        is_category = np.isin(columns, list(categorical))
        limits = np.where(is_category, MAX_CATEGORIES, max_bins)
        edges = np.empty(
            (np.minimum(limits, np.diff(starts) + 1) + 1).sum() + MAX_CATEGORIES * len(categorical)
        )
        sizes, zeros = np.zeros((2, len(columns)), np.int64)
        _find_edges(starts, values, len(sample), limits, is_category, least, edges, sizes, zeros)
        kept = sizes > 0
        offsets = np.append(0, sizes[kept].cumsum())
        zeros = offsets[:-1] + zeros[kept]
        return cls(columns[kept], offsets, edges[: offsets[-1]].copy(), zeros, is_category[kept])

    def create_layout(self, is_sparse: bool, signs: Mapping[int, int]) -> ColumnLayout:
        """``signs`` has the monotonic constraint of some columns of X."""
        monotone = np.zeros(len(self.columns), np.int8)
        for feature, sign in signs.items():
            monotone[self.columns == feature] = sign
        features = self.columns.astype(np.int32, copy=False)
        arrays = (features, self.offsets, self.edges, self.zeros, self.categorical, monotone)
        return ColumnLayout._make([*map(_view_read_only, arrays), is_sparse])

    def apply(self, X: Matrix, sparse: bool) -> Binned:
        if not sparse:
            table = np.empty((len(X), len(self.columns)), np.uint8)
            rows = X.data.reshape(len(X), X.n_columns)
            _bin_dense(rows, self.columns, self.offsets, self.edges, table)
            return Binned(None, table)
        X = X.to_sparse()
        indptr, slots = np.zeros(len(X) + 1, np.int64), np.empty(len(X.data), np.uint32)
        bins = (self.columns, self.offsets, self.edges, self.zeros)
        _bin_sparse(X.indptr, X.indices, X.data, *bins, indptr, slots)
        return Binned(indptr, slots[: indptr[-1]].copy())


@dataclass(frozen=True)
class Binned(Sized):
    """Dense rows have a byte for each column: the bin. Sparse rows list all slots but zero's.

    ``start`` has the margins that an earlier model gives the rows, if it is being continued.
    """

    indptr: np.ndarray | None
    values: np.ndarray
    start: np.ndarray | None = None

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> Binned:
        if len(parts) == 1:
            return parts[0]
        indptr = start = None
        if parts[0].indptr is not None:
            indptr = np.concatenate([[0], *(np.diff(part.indptr) for part in parts)]).cumsum()
        if parts[0].start is not None:
            start = np.concatenate([part.start for part in parts])
        return cls(indptr, np.concatenate([part.values for part in parts]), start)

    def __len__(self) -> int:
        return len(self.values) if self.indptr is None else len(self.indptr) - 1

    def __getitem__(self, rows: slice) -> Binned:
        start = None if self.start is None else self.start[rows]
        if self.indptr is None:
            return Binned(None, self.values[rows], start)
        indptr = self.indptr[rows.start : rows.stop + 1]
        return Binned(indptr - indptr[0], self.values[indptr[0] : indptr[-1]], start)

    def view_rows(self) -> BinnedRows:
        values = _view_read_only(self.values)
        if self.indptr is None:
            return BinnedRows(values, _EMPTY_ROWS.indptr, _EMPTY_ROWS.slots)
        return BinnedRows(_EMPTY_ROWS.table, _view_read_only(self.indptr), values)

    def copy(self) -> Binned:
        start = None if self.start is None else self.start.copy()
        return Binned(self.indptr, self.values.copy(), start)


def _sorted_columns(sample: Matrix, least: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return some columns' numbers, where each starts, and their stored values, with NaN last."""
    if sample.indices is None:
        values = sample.data.reshape(len(sample), sample.n_columns).T.copy()
        values.sort()
        starts = np.arange(sample.n_columns + 1) * len(sample)
        return np.arange(sample.n_columns, dtype=np.int32), starts, values.reshape(-1)
    sample, columns = sample.compact()
    assert sample.indices is not None
    counts = np.bincount(sample.indices, minlength=len(columns))
    kept = (counts >= least)[sample.indices]
    values, indices = sample.data[kept], sample.indices[kept]
    order = values.argsort()
    # With a row for each value, in their order, transposing is a stable sort by column.
    buffers = values[order], indices[order], np.arange(len(order) + 1)
    values = scipy.sparse.csr_array(buffers, shape=(len(order), len(columns))).tocsc().data
    return columns[counts >= least], np.append(0, counts[counts >= least].cumsum()), values


@exact_helper
def _tally(values: np.ndarray, n_zeros: int, distinct: np.ndarray, counts: np.ndarray) -> int:
    """Count the distinct ones among some sorted values, and ``n_zeros`` more zeros."""
    n_distinct = at = 0
    while n_zeros or (at < len(values) and values[at] == values[at]):
        if n_zeros and not (at < len(values) and values[at] < 0):
            value, count, n_zeros = 0.0, n_zeros, 0
        else:
            value, count = np.float64(values[at]), 1
            at += 1
        if n_distinct == 0 or value != distinct[n_distinct - 1]:
            distinct[n_distinct], counts[n_distinct] = value, 0
            n_distinct += 1
        counts[n_distinct - 1] += count
    return n_distinct


@exact_helper
def _cut(distinct: np.ndarray, counts: np.ndarray, max_bins: int, edges: np.ndarray) -> int:
    """Give each heavy value its own bin, and share the other rows evenly among the bins left."""
    total = 0
    for count in counts:
        total += count
    heavy = total / max_bins if len(counts) > max_bins else 0.0
    n_rows, n_bins = total, max_bins
    for count in counts:
        n_rows -= count * (count >= heavy)
        n_bins -= count >= heavy
    n_edges = filled = 0
    for at in range(len(counts) - 1):
        filled += counts[at] * (counts[at] < heavy)
        share = n_rows / max(1, n_bins)
        ends = counts[at] >= heavy or filled >= share * (0.5 if counts[at + 1] >= heavy else 1)
        if ends and n_edges < max_bins - 1:
            middle = distinct[at] / 2 + distinct[at + 1] / 2
            edges[n_edges] = middle if distinct[at] <= middle < distinct[at + 1] else distinct[at]
            n_edges += 1
            n_rows, n_bins, filled = n_rows - filled, n_bins - (counts[at] < heavy), 0
    return n_edges


@kernel("edges", "sizes", "zeros", exact=True)
def _find_edges(
    starts: np.ndarray,
    values: np.ndarray,
    n_rows: int,
    limits: np.ndarray,
    categorical: np.ndarray,
    least: int,
    edges: np.ndarray,
    sizes: np.ndarray,
    zeros: np.ndarray,
) -> None:
    distinct, counts, filled = np.empty(n_rows), np.empty(n_rows, np.int64), 0
    for j in range(len(sizes)):
        own = values[starts[j] : starts[j + 1]]
        n_distinct = _tally(own, n_rows - len(own), distinct, counts)
        n_zeros = 0
        for at in range(n_distinct):
            n_zeros += counts[at] * (distinct[at] == 0)
        if n_distinct == 0 or counts[0] == n_rows or n_rows - n_zeros < least:
            continue
        if categorical[j]:
            n_edges = int(distinct[n_distinct - 1])
            for code in range(n_edges):
                edges[filled + code] = code
        else:
            n_edges = _cut(distinct[:n_distinct], counts[:n_distinct], limits[j], edges[filled:])
        # The last category's edge is its code, so that any later one counts as missing.
        edges[filled + n_edges] = n_edges if categorical[j] else np.inf
        edges[filled + n_edges + 1] = np.nan
        sizes[j], zeros[j] = n_edges + 2, count_below(edges, filled, n_edges + 1, 0.0)
        filled += sizes[j]


@exact_helper
def _bin_of(edges: np.ndarray, start: int, size: int, value: float) -> int:
    found = count_below(edges, start, size, value)
    return found if value == value else size - 1


@kernel("table", exact=True)
def _bin_dense(
    rows: np.ndarray, columns: np.ndarray, offsets: np.ndarray, edges: np.ndarray, table: np.ndarray
) -> None:
    # As a heap, the edges are searched in eight steps of arithmetic. A halving loop compiles to
    # branches, and takes six times as long.
    heaps = np.full((len(columns), 256), np.inf)
    for j in range(len(columns)):
        for level in range(8):
            for i in range(1 << level):
                slot = offsets[j] + ((2 * i + 1) << (7 - level)) - 1
                if slot < offsets[j + 1] - 1:
                    heaps[j, (1 << level) + i] = edges[slot]
    for first in range(0, len(rows), _ROWS):
        some, out = rows[first : first + _ROWS], table[first : first + _ROWS]
        for j in range(len(columns)):
            heap, column = heaps[j], unsigned(columns[j])
            missing = unsigned(offsets[j + 1] - offsets[j] - 1)
            for row in range(len(some)):
                value, at = np.float64(some[row, column]), unsigned(1)
                for _ in range(8):
                    at += at + unsigned(heap[at] < value)
                out[row, j] = at - unsigned(256) if value == value else missing


@kernel("new_indptr", "slots", exact=True)
def _bin_sparse(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    columns: np.ndarray,
    offsets: np.ndarray,
    edges: np.ndarray,
    zeros: np.ndarray,
    new_indptr: np.ndarray,
    slots: np.ndarray,
) -> None:
    filled = 0
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            j = position_of(columns, indices[at])
            if j >= 0:
                start = offsets[j]
                slots[filled] = start + _bin_of(edges, start, offsets[j + 1] - start, data[at])
                filled += slots[filled] != zeros[j]
        new_indptr[row + 1] = filled
