"""The workers' half of TF-IDF."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dasktrain._jit import kernel
from dasktrain._sizeof import Sized
from dasktrain.matrix import Matrix
from dasktrain.sums import SparseSum


def count_documents(convert: Callable[[Any], Matrix], chunk: Any) -> tuple[int, SparseSum]:
    """Return a chunk's rows, and how many of them use each column."""
    matrix = convert(chunk).to_sparse()
    narrow, columns = matrix.compact()
    assert narrow.indices is not None
    counts = np.bincount(narrow.indices, minlength=len(columns)).astype(np.float64)
    return len(matrix), SparseSum.of(columns, counts[:, None], matrix.n_columns)


@dataclass(frozen=True)
class Weighting(Sized):
    """Called with a chunk of counts, returns it weighted. ``power`` is the norm's, or else 0."""

    convert: Callable[[Any], Matrix]
    idf: np.ndarray | None
    sublinear: bool
    power: int
    dtype: Any

    def __call__(self, chunk: Any) -> Matrix:
        matrix = self.convert(chunk).to_sparse()
        values = matrix.data.astype(np.float64)
        if self.sublinear:  # by size, since hashing gives half of the counts a negative sign
            values = np.sign(values) * (1 + np.log(np.abs(values)))
        if self.idf is not None:
            values *= self.idf.take(matrix.indices)  # type: ignore[arg-type]
        if self.power:
            _normalise(matrix.indptr, self.power, values)
        return replace(matrix, data=values.astype(self.dtype, copy=False))


@kernel("values")
def _normalise(indptr: np.ndarray, power: int, values: np.ndarray) -> None:
    for row in range(len(indptr) - 1):
        total = 0.0
        for at in range(indptr[row], indptr[row + 1]):
            total += values[at] * values[at] if power == 2 else abs(values[at])
        length = np.sqrt(total) if power == 2 else total
        for at in range(indptr[row], indptr[row + 1] if length > 0 else 0):
            values[at] /= length
