"""The one form in which kernels see a user's features, and its products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import kernel, prefetch, unsigned
from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet

#: Column numbers are 32-bit. Offsets into the values are 64-bit, so those have no such limit.
MAX_COLUMNS = 2**31 - 1

# How many values ahead a kernel asks for the weight that it will need. The products wait on
# memory, not on arithmetic.
_AHEAD = 64


@dataclass(frozen=True)
class Matrix(Sized):
    """Rows of float32 or float64 values: CSR, or dense where ``indices`` is None.

    ``indptr`` is int64 and starts at 0. ``indices`` is int32, increasing within each row.
    ``data`` is flat in both forms.
    """

    indptr: np.ndarray
    indices: np.ndarray | None
    data: np.ndarray
    n_columns: int

    @classmethod
    def from_dense(cls, array: np.ndarray) -> Matrix:
        n_rows, n_columns = array.shape
        indptr = np.arange(n_rows + 1, dtype=np.int64) * n_columns
        return cls(indptr, None, np.ascontiguousarray(array).reshape(-1), n_columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Matrix]) -> Matrix:
        if len(parts) == 1:
            return parts[0]
        indices = None
        if any(part.indices is not None for part in parts):
            parts = [part.to_sparse() for part in parts]
            indices = np.concatenate([part.indices for part in parts if part.indices is not None])
        lengths = [np.zeros(1, np.int64), *(np.diff(part.indptr) for part in parts)]
        data = np.concatenate([part.data for part in parts])
        return cls(np.concatenate(lengths).cumsum(), indices, data, parts[0].n_columns)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> Matrix:
        """Select rows: a range shares this matrix's memory, and row numbers copy."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            first, last = self.indptr[start], self.indptr[stop]
            indices = None if self.indices is None else self.indices[first:last]
            indptr = self.indptr[start : stop + 1] - first
            return Matrix(indptr, indices, self.data[first:last], self.n_columns)
        indptr = self._indptr_of(rows)
        indices = None if self.indices is None else self._gather(self.indices, rows, indptr)
        return Matrix(indptr, indices, self._gather(self.data, rows, indptr), self.n_columns)

    def form(self) -> tuple[bool, bool]:
        """Say whether the values are float32, and whether the rows are dense."""
        return self.data.dtype == np.float32, self.indices is None

    def copy(self) -> Matrix:
        indices = None if self.indices is None else self.indices.copy()
        return Matrix(self.indptr.copy(), indices, self.data.copy(), self.n_columns)

    def _indptr_of(self, rows: np.ndarray) -> np.ndarray:
        indptr = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(self.indptr[rows + 1] - self.indptr[rows], out=indptr[1:])
        return indptr

    def _gather(self, values: np.ndarray, rows: np.ndarray, indptr: np.ndarray) -> np.ndarray:
        gathered = np.empty(indptr[-1], values.dtype)
        _copy_runs(values, self.indptr[rows], indptr, gathered)
        return gathered

    def to_sparse(self) -> Matrix:
        if self.indices is not None:
            return self
        kept = np.flatnonzero(self.data)
        indptr = np.searchsorted(kept, self.indptr).astype(np.int64)
        indices = (kept % self.n_columns).astype(np.int32)
        return Matrix(indptr, indices, self.data[kept], self.n_columns)

    def to_gcxs(self) -> Any:
        """Wrap the buffers of a sparse matrix in a pydata-sparse array, without copying them."""
        import sparse

        buffers = (self.data, self.indices, self.indptr)
        return sparse.GCXS(buffers, shape=(len(self), self.n_columns), compressed_axes=(0,))

    def used_columns(self, rows: np.ndarray | None = None) -> IndexSet:
        """Return the columns in which the given rows, or all rows, store a value."""
        if self.indices is None:
            return IndexSet.from_sorted(np.arange(self.n_columns, dtype=np.int32), self.n_columns)
        if rows is None:
            return IndexSet.of(self.indices, self.n_columns)
        return IndexSet.of(self._gather(self.indices, rows, self._indptr_of(rows)), self.n_columns)

    def compact(self) -> tuple[Matrix, np.ndarray]:
        """Drop the empty columns. Return the narrower matrix, and its columns' old numbers."""
        used = self.used_columns()
        if self.indices is None or used.count == self.n_columns:
            return self, used.members()
        return Matrix(self.indptr, used.locate(self.indices), self.data, used.count), used.members()

    def dot(self, weights: np.ndarray) -> np.ndarray:
        """Return ``X @ weights`` in float64, for weights of shape (n_columns, n_outputs)."""
        if len(weights) != self.n_columns:
            raise ValueError(f"{len(weights)} weights cannot multiply {self.n_columns} columns.")
        product = np.zeros((len(self), weights.shape[1]))
        multiply = _dot_vector if weights.shape[1] == 1 else _dot_table
        multiply(self.indptr, self.indices, self.data, np.ascontiguousarray(weights), product)
        return product

    def transpose_dot(self, factors: np.ndarray) -> np.ndarray:
        """Return ``X.T @ factors`` in float64, for factors of shape (n_rows, n_outputs)."""
        product = np.zeros((self.n_columns, factors.shape[1]))
        multiply = _transpose_dot_vector if factors.shape[1] == 1 else _transpose_dot_table
        multiply(self.indptr, self.indices, self.data, np.ascontiguousarray(factors), product)
        return product

    def moments(self, weight: np.ndarray, *, with_sums: bool = False) -> np.ndarray:
        """Return each column's weighted count of non-zeros, sum of squares and, if asked, sum."""
        if self.indices is None:
            rows = np.zeros((3, self.n_columns))
            _add_dense_moments(self.data.reshape(len(self), -1), weight, *rows)
            return np.ascontiguousarray(rows[: 2 + with_sums].T)
        moments = np.zeros((self.n_columns, 2 + with_sums))
        _add_moments(self.indptr, self.indices, self.data, weight, moments)
        return moments

    def sums_of_squares(self, weight: np.ndarray) -> np.ndarray:
        """Return each column's weighted sum of squares."""
        return self.moments(weight)[:, 1]

    def column_sums(self, columns: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the weighted sum, and sum of squares, of a few columns. Number -1 is all zeros."""
        present = np.flatnonzero(columns >= 0)
        # A bitmap, which stays in the cache, screens out the other columns.
        wanted = np.zeros(-(-self.n_columns // 8), np.uint8)
        np.bitwise_or.at(wanted, columns[present] // 8, 1 << (columns[present] % 8).astype("u1"))
        slots = np.empty(self.n_columns, np.int32)
        slots[columns[present]] = present
        sums = np.zeros((len(columns), 2))
        _add_column_sums(self.indptr, self.indices, self.data, weight, wanted, slots, sums)
        return sums


@kernel("gathered")
def _copy_runs(
    values: np.ndarray, starts: np.ndarray, indptr: np.ndarray, gathered: np.ndarray
) -> None:
    for i in range(len(starts)):
        ahead = starts[min(i + 8, len(starts) - 1)]
        prefetch(values, ahead)
        prefetch(values, ahead + 16)
        for j in range(indptr[i + 1] - indptr[i]):
            gathered[unsigned(indptr[i] + j)] = values[unsigned(starts[i] + j)]


@kernel("product")
def _dot_vector(
    indptr: np.ndarray, indices: Any, data: np.ndarray, weights: np.ndarray, product: np.ndarray
) -> None:
    flat, last = weights.reshape(-1), len(data) - 1
    for row in range(len(indptr) - 1):
        start, total = indptr[row], 0.0
        for at in range(start, indptr[row + 1]):
            if indices is None:
                column = at - start
            else:
                prefetch(flat, indices[unsigned(min(at + _AHEAD, last))])
                column = indices[unsigned(at)]
            total += np.float64(data[unsigned(at)]) * flat[unsigned(column)]
        product[row, 0] = total


@kernel("product")
def _dot_table(
    indptr: np.ndarray, indices: Any, data: np.ndarray, weights: np.ndarray, product: np.ndarray
) -> None:
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            column = at - indptr[row] if indices is None else indices[unsigned(at)]
            value = np.float64(data[unsigned(at)])
            for k in range(weights.shape[1]):
                product[row, k] += value * weights[unsigned(column), k]


@kernel("product")
def _transpose_dot_vector(
    indptr: np.ndarray, indices: Any, data: np.ndarray, factors: np.ndarray, product: np.ndarray
) -> None:
    flat, last = product.reshape(-1), len(data) - 1
    for row in range(len(indptr) - 1):
        start, factor = indptr[row], factors[row, 0]
        for at in range(start, indptr[row + 1]):
            if indices is None:
                column = at - start
            else:
                prefetch(flat, indices[unsigned(min(at + _AHEAD, last))])
                column = indices[unsigned(at)]
            flat[unsigned(column)] += factor * data[unsigned(at)]


@kernel("product")
def _transpose_dot_table(
    indptr: np.ndarray, indices: Any, data: np.ndarray, factors: np.ndarray, product: np.ndarray
) -> None:
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            column = at - indptr[row] if indices is None else indices[unsigned(at)]
            value = data[unsigned(at)]
            for k in range(factors.shape[1]):
                product[unsigned(column), k] += value * factors[row, k]


@kernel("moments")
def _add_moments(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    weight: np.ndarray,
    moments: np.ndarray,
) -> None:
    flat, stride, last = moments.reshape(-1), moments.shape[1], len(data) - 1
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            prefetch(flat, stride * np.int64(indices[unsigned(min(at + _AHEAD, last))]))
            slot, value = stride * np.int64(indices[unsigned(at)]), np.float64(data[unsigned(at)])
            flat[unsigned(slot)] += weight[row] * (value != 0)
            flat[unsigned(slot + 1)] += weight[row] * value * value
            if stride > 2:
                flat[unsigned(slot + 2)] += weight[row] * value


@kernel("counts", "squares", "sums")
def _add_dense_moments(
    rows: np.ndarray, weight: np.ndarray, counts: np.ndarray, squares: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(rows)):
        times = weight[row]
        for column in range(rows.shape[1]):
            value = np.float64(rows[row, column])
            counts[column] += times if value != 0 else 0.0
            squares[column] += times * value * value
            sums[column] += times * value


@kernel("sums")
def _add_column_sums(
    indptr: np.ndarray,
    indices: Any,
    data: np.ndarray,
    weight: np.ndarray,
    wanted: np.ndarray,
    slots: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            column = at - indptr[row] if indices is None else indices[unsigned(at)]
            if wanted[unsigned(column >> 3)] >> (column & 7) & 1:
                slot, value = slots[unsigned(column)], np.float64(data[unsigned(at)])
                sums[slot, 0] += weight[row] * value
                sums[slot, 1] += weight[row] * value * value
