"""Whether a lazy input has the same partitions, in the same order, each time it is computed."""

from __future__ import annotations

from typing import Any

import dask.array as da

from dasktrain.runtime import dask_compat
from dasktrain.runtime.chunk_map import is_dask_frame


def is_shuffled(X: Any) -> bool:
    return bool(is_dask_frame(X) and dask_compat.count_shuffles(X))


def has_fixed_partitions(frame: Any) -> bool:
    return dask_compat.is_blockwise_on_source(frame)


def pin_training_rows(X: Any) -> Any:
    """Return ``X`` with the same row order in the fit and in the lazy result, as folds need."""
    return dask_compat.pin_partitions(X) if is_shuffled(X) else X


def are_partitioned_alike(X: Any, y: Any) -> bool:
    if isinstance(X, da.Array):
        return isinstance(y, da.Array)
    return is_dask_frame(y) and dask_compat.are_co_aligned(X, y)
