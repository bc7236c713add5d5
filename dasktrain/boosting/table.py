"""Users' rows as trees take them: numbers, missing values, and categories matched by value.

This runs on the workers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.inputs.chunks import as_matrix, is_from
from dasktrain.inputs.schema import NUMBER, ColumnType
from dasktrain.matrix import Matrix

if TYPE_CHECKING:
    from dasktrain.boosting.categories import Column

#: The texts of each categorical column, where a category's code is its position.
Categories = Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Table(Sized):
    """``numbers`` has every column. A frame's ``categorical`` ones count only in ``texts``.

    A text is a pair of Arrow's buffers.
    """

    numbers: Matrix
    categorical: tuple[int, ...]
    texts: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    @classmethod
    def concatenate(cls, parts: Sequence[Table]) -> Table:
        texts = []
        if any(part.texts for part in parts):
            spelt = [[c.spelt_out(len(part)) for c in part.columns()] for part in parts]
            texts = list(map(_categories().to_buffers, zip(*spelt, strict=True)))
        numbers = Matrix.concatenate([part.numbers for part in parts])
        return cls(numbers, parts[0].categorical, tuple(texts))

    def columns(self) -> list[Column]:
        if self.texts or not self.categorical:
            return [_categories().Column.of_buffers(*buffers) for buffers in self.texts]
        return _categories().columns_of(self.numbers, self.categorical)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> Table:
        columns = [column.texts for column in self.columns()] if self.texts else []
        taken = [c[rows] if isinstance(rows, slice) else c.take(rows) for c in columns]
        texts = tuple(_categories().to_buffers([column]) for column in taken)
        return Table(self.numbers[rows], self.categorical, texts)

    def form(self) -> tuple[bool, int]:
        """Say whether the rows are dense, and how many values are not zero."""
        data, step = self.numbers.data, 2**18  # NumPy counts booleans many times faster than floats
        counts = [np.count_nonzero(data[at : at + step] != 0) for at in range(0, len(data), step)]
        return self.numbers.indices is None, int(sum(counts)) + len(self) * len(self.texts)

    def encoded(self, categories: Categories) -> Matrix:
        return _encode(self.numbers, self.columns(), categories)

    def find_categories(self, known: Categories) -> Categories:
        """Return the ``known`` categories, followed by these rows' most frequent others."""
        return {
            position: column.find_categories(len(self), old)
            for (position, old), column in zip(known.items(), self.columns(), strict=True)
        }


@dataclass(frozen=True)
class Layout:
    """The columns that a model takes. ``names`` are a frame's, and ``categorical`` positions."""

    n_columns: int
    names: Sequence[Any] | None
    categorical: tuple[int, ...]
    column_types: Mapping[int, ColumnType]

    def to_table(self, chunk: Any) -> Table:
        numbers, columns = self._separate(chunk)
        texts = tuple(_categories().to_buffers([c.spelt_out(len(numbers))]) for c in columns)
        return Table(numbers, self.categorical, texts)

    def to_matrix(self, categories: Categories, chunk: Any) -> Matrix:
        """Return rows with a code for each category, or NaN if it has none."""
        numbers, columns = self._separate(chunk)
        return _encode(numbers, columns or Table(numbers, self.categorical).columns(), categories)

    def _separate(self, chunk: Any) -> tuple[Matrix, list[Column]]:
        parts = chunk if isinstance(chunk, list) else [chunk]
        kind = parts[0].dtype.kind if isinstance(parts[0], np.ndarray) else "f"
        # As floats, large ids would merge.
        if (self.categorical and kind in "iu") or (self.column_types and kind in "OUTM"):
            return self._separate_frame(import_module("pandas").DataFrame(np.hstack(parts)))
        is_frame = is_from(chunk, "pandas", "DataFrame")
        if is_frame and (self.column_types or any(t.kind not in "biuf" for t in chunk.dtypes)):
            return self._separate_frame(chunk if self.names is None else chunk[list(self.names)])
        try:
            return as_matrix(chunk, self.n_columns, self.names, finite=False), []
        except ValueError as error:
            if kind not in "OUT":
                raise
            raise ValueError(f"{error} Name any categories in categorical_features.") from None

    def _separate_frame(self, frame: Any) -> tuple[Matrix, list[Column]]:
        from dasktrain.inputs.conversion import convert_to_numbers

        columns = [column for _, column in frame.items()]
        plain = {i: column for i, column in enumerate(columns) if i not in self.categorical}
        narrow = all(column.dtype == np.float32 for column in plain.values())
        numbers = np.zeros((self.n_columns, len(frame)), np.float32 if narrow else np.float64)
        for position, column in plain.items():
            numbers[position] = convert_to_numbers(column, self.column_types.get(position, NUMBER))
        spelt = [
            _categories().Column.of_series(columns[i], self.column_types[i])
            for i in self.categorical
        ]
        return Matrix.from_dense(numbers.T), spelt


def _categories() -> Any:
    """Arrays of numbers need neither pandas nor Arrow, which would take a worker's memory."""
    return import_module("dasktrain.boosting.categories")


def _encode(numbers: Matrix, columns: Sequence[Column], categories: Categories) -> Matrix:
    return _categories().encode(numbers, columns, categories) if categories else numbers
