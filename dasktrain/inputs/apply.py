"""Apply a fitted model to rows: lazily to Dask input, and on local threads to the rest."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask import is_dask_collection

from dasktrain._sizeof import Sized
from dasktrain._threads import count_local_threads
from dasktrain.inputs.chunks import is_from
from dasktrain.matrix import Matrix
from dasktrain.runtime import map_chunks
from dasktrain.runtime.placement import require_memory

Predictor = Callable[[Matrix], np.ndarray]
_Converter = Callable[[Any], Matrix]

_SMALL_MODEL_BYTES = 2**24
_VALUES_PER_THREAD = 500_000


def apply_rows(
    predict: Predictor,
    X: Any,
    convert: _Converter,
    n_columns: int,
    *,
    columns: Sequence[Any] | None = None,
    indexed: bool = False,
    work_per_row: int = 0,
) -> Any:
    """Return ``predict`` of the rows of ``X``, in order and in a container to match.

    A Dask frame gives a Series, or a frame with ``columns``. A pandas frame gives a Series if
    ``indexed``; otherwise it gives an array, which scikit-learn's scorers rely on. A row
    costs ``work_per_row`` steps beyond reading its values, which decides when threads pay.
    """
    if not is_dask_collection(X):
        result = _in_memory(predict, convert(X), work_per_row)
        if indexed and is_from(X, "pandas", "DataFrame"):
            return with_index(result, X.index, None)
        return result
    empty = predict(Matrix(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0), n_columns))
    return apply_lazily(predict, X, convert, empty, columns)


def apply_lazily(
    predict: Callable[[Any], np.ndarray],
    X: Any,
    convert: Callable[[Any], Any],
    empty: np.ndarray,
    columns: Sequence[Any] | None = None,
) -> Any:
    """As ``apply_rows``, for Dask input of any kind. ``empty`` is the result for no rows."""
    if isinstance(X, da.Array):
        return map_chunks(_ChunkPredictor(predict, convert), X, meta=empty)
    from dask.dataframe.utils import make_meta

    meta = with_index(empty, make_meta(X).index, columns)
    return map_chunks(_ChunkPredictor(predict, convert, True, columns), X, meta=meta)


@dataclass(frozen=True)
class _ChunkPredictor(Sized):
    predict: Callable[[Any], np.ndarray]
    convert: Callable[[Any], Any]
    indexed: bool = False
    columns: Sequence[Any] | None = None

    def __call__(self, chunk: Any) -> Any:
        result = self.predict(self.convert(chunk))
        return with_index(result, chunk.index, self.columns) if self.indexed else result


def _in_memory(predict: Predictor, matrix: Matrix, work_per_row: int) -> np.ndarray:
    if (work := len(matrix.data) + work_per_row * len(matrix)) < 2 * _VALUES_PER_THREAD:
        return predict(matrix)
    n_threads = min(count_local_threads(), work // _VALUES_PER_THREAD, len(matrix))
    edges = np.linspace(0, len(matrix), n_threads + 1).astype(int)
    with ThreadPoolExecutor(n_threads) as pool:
        return np.concatenate(list(pool.map(predict, (matrix[a:b] for a, b in pairwise(edges)))))


def with_index(values: np.ndarray, index: Any, columns: Sequence[Any] | None) -> Any:
    import pandas as pd

    if values.ndim == 1:
        return pd.Series(values, index, name="prediction")
    return pd.DataFrame(values, index, None if columns is None else list(columns))


def require_worker_memory(description: str, n_bytes: int, copy_count: int, remedy: str) -> None:
    """Refuse a model that the active client's workers could not hold, without waiting for any."""
    if n_bytes > _SMALL_MODEL_BYTES and "distributed" in sys.modules:
        from dasktrain.runtime.connecting import find_workers

        require_memory(find_workers(), description, n_bytes, copy_count, remedy)
