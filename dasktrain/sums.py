"""Partial sums that stay sparse until dense is smaller."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import kernel, unless_one, unsigned
from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet


@dataclass(frozen=True)
class SparseSum(Sized):
    """A table with a row for each member of ``support``, and zeros elsewhere.

    With no ``support`` it is dense: ``values`` has every row.
    """

    support: IndexSet | None
    values: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, values: np.ndarray, size: int) -> SparseSum:
        """Place ``values`` at the increasing ``rows`` of a table of ``size`` rows."""
        if len(rows) == size:
            return cls(None, values)
        total = cls(IndexSet.from_sorted(rows, size), values)
        return cls(None, total.dense()) if _dense_is_smaller(total.support, values) else total

    @classmethod
    def add(cls, parts: Sequence[SparseSum]) -> SparseSum:
        like = parts[0].values
        supports = [part.support for part in parts if part.support is not None]
        support = IndexSet.union(supports) if len(supports) == len(parts) else None
        if _dense_is_smaller(support, like):
            support = None
        n_rows = parts[0].size if support is None else support.count
        total = np.zeros((n_rows, like.shape[1]), like.dtype)
        for part in parts:
            if part.support is None:
                total += part.values
            else:
                rows = part.support.members()
                add_rows(part.values, rows if support is None else support.locate(rows), total)
        return cls(support, total)

    @property
    def size(self) -> int:
        return len(self.values) if self.support is None else self.support.size

    def dense(self) -> np.ndarray:
        if self.support is None:
            return self.values
        return self.copy_dense(self.size)

    def copy_dense(self, row_count: int) -> np.ndarray:
        """Return a new table, padded with zeros to ``row_count`` rows."""
        if self.support is not None:
            return spread_rows(self.values, self.support.members(), row_count)
        table = np.empty((row_count, self.values.shape[1]), self.values.dtype)
        table[: self.size], table[self.size :] = self.values, 0
        return table


def add(parts: Sequence[Any]) -> Any:
    """Combine partial results of one shape: numbers and arrays add, lists and sets unite.

    Tuples, named or not, combine field by field. None is the identity.
    """
    parts = [part for part in parts if part is not None]
    if len(parts) <= 1:
        return parts[0] if parts else None
    first = parts[0]
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(add, zip(*parts, strict=True)))
    if isinstance(first, SparseSum):
        return SparseSum.add(parts)
    if isinstance(first, IndexSet):
        return IndexSet.union(parts)
    return sum(parts[1:], first)


def spread_rows(values: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """Return a table of ``size`` rows, with ``values`` at ``rows`` and zeros elsewhere."""
    table = np.zeros((size, values.shape[1]), values.dtype)
    add_rows(values, rows, table)
    return table


def pick_rows(table: np.ndarray, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return ``table[rows]``, with zeros where a row number is -1."""
    picked = np.empty((len(rows), table.shape[1]), table.dtype) if out is None else out
    _copy_rows(table, unless_one(table.shape[1]), rows, picked)
    return picked


def _dense_is_smaller(support: IndexSet | None, like: np.ndarray) -> bool:
    if support is None:
        return True
    return (support.size - support.count) * like.shape[1] * like.itemsize <= support.packed.nbytes


def add_rows(values: np.ndarray, rows: np.ndarray, total: np.ndarray) -> None:
    """Add ``values`` to ``total[rows]``, in place."""
    _add(values, unless_one(total.shape[1]), rows, total)


@kernel("total")
def _add(values: np.ndarray, width: int | None, rows: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(rows)):
        for k in range(1 if width is None else width):
            total[unsigned(rows[i]), k] += values[i, k]


@kernel("picked")
def _copy_rows(table: np.ndarray, width: int | None, rows: np.ndarray, picked: np.ndarray) -> None:
    for i in range(len(rows)):
        for k in range(1 if width is None else width):
            picked[i, k] = table[unsigned(rows[i]), k] if rows[i] >= 0 else 0


@dataclass(frozen=True)
class Greatest(Sized):
    """Partial results that ``add`` combines by taking the greater of each element."""

    values: np.ndarray

    def __add__(self, other: Greatest) -> Greatest:
        return Greatest(np.maximum(self.values, other.values))
