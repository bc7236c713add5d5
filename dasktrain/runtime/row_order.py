"""Refuse to match inputs by position where Dask gives their rows no common order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask

from dasktrain.runtime import dask_compat
from dasktrain.runtime.chunk_map import FrameArray, is_dask_frame

_ADVICE = (
    "Dask orders the rows of a merge, a shuffle or a sort differently in each query, so they "
    "cannot be matched by position. Pass columns of the one Dask DataFrame, with no .values, "
    ".compute() or .persist(); or persist the DataFrame before you take the inputs from it."
)


def require_same_row_order(inputs: Sequence[Any], chunk_lengths: Sequence[Sequence[int]]) -> None:
    """Raise unless row ``i`` can be the same row in all ``inputs``, which have as many rows."""
    sources = [data.source if isinstance(data, FrameArray) else data for data in inputs]
    lazy = [i for i, data in enumerate(inputs) if dask.is_dask_collection(data)]
    shuffled = [i for i in lazy if dask_compat.has_shuffled_order(sources[i])]
    is_chunked_alike = len({tuple(chunk_lengths[i]) for i in lazy}) <= 1
    if len(inputs) < 2 or (not shuffled and is_chunked_alike):
        return
    plans = {i: frozenset(dask_compat.find_shuffle_names(inputs[i])) for i in lazy}
    if shuffled and not all(plans.get(i) for i in range(len(inputs))):
        problem, suspects = "One input is shuffled, and another is in memory or is not.", shuffled
    elif not is_chunked_alike and len(set(filter(None, plans.values()))) > 1:
        problem, suspects = (
            "The inputs come from different shuffles.",
            list(filter(plans.get, lazy)),
        )
    else:
        return
    frames = [sources[i] for i in suspects]
    if not all(is_dask_frame(f) and dask_compat.is_sorted_by_unique_key(f) for f in frames):
        raise ValueError(f"{problem} {_ADVICE}")
