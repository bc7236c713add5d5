"""Apply the lookup tables of a fitted encoder: lazily to Dask input, eagerly to the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from dask import is_dask_collection

from dasktrain._sizeof import Sized
from dasktrain.features.lookup import Lookup
from dasktrain.inputs.apply import require_worker_memory
from dasktrain.inputs.partitions import are_partitioned_alike, has_fixed_partitions, is_shuffled
from dasktrain.runtime import map_chunks


def apply_lookup(lookup: Lookup, X: Any, empty: pd.DataFrame, y: Any) -> Any:
    """A lazy ``y`` that is partitioned like ``X`` is computed again beside it, to be checked."""
    if not is_dask_collection(X):
        return lookup(X)
    lookup = lookup.packed()
    table_bytes = sum(t.nbytes for t in [*lookup.keys, *lookup.values, *(lookup.codes or ())])
    # Every worker holds the tables, beside those of another encoder and the rows in hand.
    require_worker_memory("an encoder's tables", table_bytes, 4, "raise min_frequency")
    meta = lookup(np.empty((0, X.shape[1]), X.dtype) if isinstance(X, da.Array) else empty)
    inputs = {}
    if (training := lookup.training) is not None and training.period is None:
        if not isinstance(X, da.Array) and not is_shuffled(X):
            training = replace(training, allows_rechunking=not has_fixed_partitions(X))
            lookup = replace(lookup, training=training)
        # The optimizer fuses and renumbers partitions, so their numbers do not identify them.
        if training.allows_rechunking or len(training.offsets_by_head) < len(training.heads):
            inputs["row_range"] = _find_row_ranges(X)
        if training.label_digests is not None and are_partitioned_alike(X, y):
            inputs["y"] = y
    return map_chunks(_ChunkEncoder(lookup, tuple(inputs)), X, *inputs.values(), meta=meta)


@dataclass(frozen=True)
class _ChunkEncoder(Sized):
    lookup: Lookup
    input_names: tuple[str, ...]

    def __call__(self, chunk: Any, *other_chunks: Any) -> Any:
        inputs, first_row = dict(zip(self.input_names, other_chunks, strict=True)), None
        if "row_range" in inputs:
            start, stop = inputs["row_range"].tolist()
            # With partitions selected, Dask may fuse the files behind the ranges but not the chunk.
            first_row = start if start == 0 or stop - start == _count_rows(chunk) else None
        encoded = self.lookup(chunk, first_row, inputs.get("y"))
        pa.default_memory_pool().release_unused()  # Arrow would keep hundreds of megabytes
        return encoded


def _find_row_ranges(X: Any) -> Any:
    """Return a collection with two values per chunk: the index of its first row, and its end."""
    if not isinstance(X, da.Array):
        return map_chunks(_get_local_range, X, meta=pd.Series(dtype=np.int64)).cumsum()
    if not np.isnan(X.shape[0]):
        return da.from_array(np.cumsum([(0, length) for length in X.chunks[0]]), 2)
    ranges = map_chunks(_get_local_range, X, meta=np.empty(0, np.int64))
    return ranges.map_blocks(np.asarray, chunks=(2,), meta=ranges).cumsum(axis=0)


def _get_local_range(chunk: Any) -> pd.Series:
    return pd.Series([0, _count_rows(chunk)])


def _count_rows(chunk: Any) -> int:
    return len(chunk[0] if isinstance(chunk, list) else chunk)
