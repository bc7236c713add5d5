"""A fitted model's weights, stored by non-zero feature where that is much smaller."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xxhash

from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet
from dasktrain.matrix import Matrix
from dasktrain.sums import pick_rows, spread_rows

# Below this size, a dense table is not worth the index lookup that each prediction would need.
_MIN_DENSE_BYTES = 2**17


@dataclass(frozen=True)
class Coefficients(Sized):
    """A table of shape (n_features, n_outputs).

    If ``columns`` is None, ``weights`` is that table. Otherwise it has a row for each member of
    ``columns``, then a row of zeros that all other features share.
    """

    weights: np.ndarray
    columns: IndexSet | None = None

    @classmethod
    def from_rows(cls, columns: np.ndarray, weights: np.ndarray, n_features: int) -> Coefficients:
        """Build the table that has ``weights`` in the increasing ``columns``, and else zeros."""
        rows = _find_rows_to_store(weights, n_features)
        if rows is None:
            return cls(spread_rows(weights, columns, n_features))
        return cls._from_selection(columns[rows], weights, rows, n_features)

    @classmethod
    def from_arrays(cls, columns: np.ndarray, weights: np.ndarray, n_features: int) -> Coefficients:
        """Invert ``to_arrays``. Raise ``ValueError`` for arrays that it cannot have returned."""
        bounds = np.concatenate([[-1], columns, [n_features]])
        if len(columns) != len(weights) or (np.diff(bounds) <= 0).any():
            raise ValueError("its coefficients' column indices are out of order or of range")
        rows = np.arange(len(columns), dtype=np.int32)
        return cls._from_selection(columns, weights, rows, n_features)

    @classmethod
    def _from_selection(
        cls, columns: np.ndarray, weights: np.ndarray, rows: np.ndarray, n_features: int
    ) -> Coefficients:
        members = IndexSet.from_sorted(columns.astype(np.int32, copy=False), n_features)
        return cls(pick_rows(weights, np.append(rows, np.int32(-1))), members)

    @property
    def shape(self) -> tuple[int, int]:
        n_features = len(self.weights) if self.columns is None else self.columns.size
        return n_features, self.weights.shape[1]

    def compress(self) -> Coefficients:
        """Return the same table without its zero rows, if that is much smaller."""
        n_features = self.shape[0]
        if self.columns is not None or self.weights.dtype not in (np.float32, np.float64):
            return self
        rows = _find_rows_to_store(self.weights, n_features)
        return self if rows is None else self._from_selection(rows, self.weights, rows, n_features)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the stored ``columns`` and their ``weights``. The table must be compressed."""
        assert self.columns is not None
        return {"columns": self.columns.members(), "weights": self.weights[:-1]}

    def to_dense(self) -> np.ndarray:
        if self.columns is None:
            return self.weights
        return spread_rows(self.weights[:-1], self.columns.members(), self.columns.size)

    def get_rows(self, features: np.ndarray) -> np.ndarray:
        """Return a copy of the weights of some int32 ``features``."""
        return self.weights[features if self.columns is None else self.columns.locate(features)]

    def get_features(self, rows: np.ndarray) -> np.ndarray:
        """Return the feature index of some ``rows`` of ``weights``."""
        return rows if self.columns is None else self.columns.members()[rows]

    def reindex_columns(self, X: Matrix) -> Matrix:
        """Return ``X`` with column indices that are rows of ``weights``."""
        if self.columns is None:
            return X
        X = X.to_sparse()
        assert X.indices is not None
        rows = self.columns.locate(X.indices)
        rows[rows < 0] = self.columns.count
        return Matrix(X.indptr, rows, X.data, len(self.weights))

    def compute_checksum(self) -> int:
        """Hash the values. The result does not depend on whether they are compressed."""
        compressed = self.compress()
        arrays = [compressed.weights, *([compressed.columns.packed] if compressed.columns else [])]
        return xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for array in arrays))


def _find_rows_to_store(weights: np.ndarray, n_features: int) -> np.ndarray | None:
    """Return the non-zero rows of ``weights``, or None if the model should be dense."""
    if n_features * weights.shape[1] * weights.itemsize < _MIN_DENSE_BYTES:
        return None
    is_nonzero = weights.any(axis=1) if weights.shape[1] > 1 else weights[:, 0] != 0
    if 2 * np.count_nonzero(is_nonzero) > n_features:
        return None
    return np.flatnonzero(is_nonzero).astype(np.int32)
