"""Choose a column's categories, and turn its values into their codes. This runs on the workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from dasktrain.boosting.forest import MAX_CATEGORIES
from dasktrain.inputs.chunks import as_matrix
from dasktrain.inputs.conversion import convert_to_categories
from dasktrain.inputs.schema import ColumnType
from dasktrain.inputs.spelling import TEXT, spelling, text_buffers
from dasktrain.matrix import Matrix


@dataclass(frozen=True)
class Column:
    """Spelt values, empty where missing. Each entry has its own text unless there are ``codes``.

    A sparse column has entries for its ``rows`` alone, and the others are zero.
    """

    texts: pa.Array
    codes: np.ndarray | None = None
    rows: np.ndarray | None = None

    @classmethod
    def of_series(cls, values: pd.Series, column_type: ColumnType) -> Column:
        return cls(*convert_to_categories(values, column_type))

    @classmethod
    def of_numbers(cls, values: np.ndarray, index: int, rows: np.ndarray | None = None) -> Column:
        return cls(*spelling(pa.array(values, from_pandas=True), index), rows)

    @classmethod
    def of_buffers(cls, offsets: np.ndarray, data: np.ndarray) -> Column:
        buffers = map(pa.py_buffer, (offsets, data))
        return cls(pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers))

    def spelt_out(self, n_rows: int) -> pa.Array:
        texts = self.texts if self.codes is None else self.texts.take(self.codes)
        if self.rows is None:
            return texts
        entries = np.full(n_rows, len(texts))
        entries[self.rows] = np.arange(len(texts))
        return pa.concat_arrays([texts, pa.array(["0"], TEXT)]).take(entries)

    def find_categories(self, n_rows: int, known: np.ndarray) -> np.ndarray:
        """Return the ``known`` categories, followed by the most frequent others."""
        texts = self.texts if self.codes is None else self.texts.take(self.codes)
        table = pa.Table.from_struct_array(texts.value_counts())
        table = table.sort_by([("counts", "descending"), ("values", "ascending")])
        counts = Counter(
            dict(zip(*table[: 2 * MAX_CATEGORIES + 1].to_pydict().values(), strict=True))
        )
        counts += Counter({"0": n_rows - len(texts)})
        common = sorted(filter(None, counts), key=lambda text: (-counts[text], text))
        return np.array(list(dict.fromkeys([*known.tolist(), *common]))[:MAX_CATEGORIES], object)

    def find_codes(self, known: np.ndarray) -> np.ndarray:
        """Return each entry's index in ``known``, or NaN."""
        codes = pc.index_in(self.texts, pa.array(known, TEXT)).to_numpy(zero_copy_only=False)
        return codes if self.codes is None else codes.take(self.codes)


def to_buffers(parts: Sequence[pa.Array]) -> tuple[np.ndarray, np.ndarray]:
    offsets, data = text_buffers(parts[0] if len(parts) == 1 else pa.concat_arrays(parts))
    return offsets - offsets[0], data[offsets[0] : offsets[-1]]


def columns_of(matrix: Matrix, positions: Sequence[int]) -> list[Column]:
    if matrix.indices is None:
        return [Column.of_numbers(matrix.data[i :: matrix.n_columns], i) for i in positions]
    rows, at = _entries_in(matrix, positions)
    at = at[np.argsort(matrix.indices[at], kind="stable")]
    groups = np.split(at, np.searchsorted(matrix.indices[at], positions[1:]))
    return [
        Column.of_numbers(matrix.data[entries], index, rows[entries])
        for index, entries in zip(positions, groups, strict=True)
    ]


def encode(
    numbers: Matrix, columns: Sequence[Column], categories: Mapping[int, np.ndarray]
) -> Matrix:
    """Return ``numbers`` with each of the columns replaced by its codes."""
    pairs = list(zip(categories.items(), columns, strict=True))
    if numbers.indices is None:
        table = numbers.data.reshape(len(numbers), numbers.n_columns).copy()
        for (position, known), column in pairs:
            table[:, position] = column.find_codes(known)
        return Matrix.from_dense(table)
    rows, at = _entries_in(numbers, list(categories))
    entries = [tuple(np.delete(each, at) for each in (numbers.data, rows, numbers.indices))]
    for (position, known), column in pairs:
        codes, own = column.find_codes(known), column.rows
        # Zero has the code 0, and stays absent, if it is the column's most frequent value.
        if own is None or known[:1].tolist() != ["0"]:
            codes, own = (
                Column(column.spelt_out(len(numbers))).find_codes(known),
                np.arange(len(numbers)),
            )
        entries.append((codes, own, np.full(len(own), position)))
    values, *places = map(np.concatenate, zip(*entries, strict=True))
    coded = scipy.sparse.coo_array((values, places), shape=(len(numbers), numbers.n_columns))
    return as_matrix(coded, numbers.n_columns, finite=False)


def _entries_in(matrix: Matrix, positions: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of every stored value, and which of them are in some columns."""
    assert matrix.indices is not None
    rows = np.repeat(np.arange(len(matrix)), np.diff(matrix.indptr))
    return rows, np.flatnonzero(np.isin(matrix.indices, positions))
