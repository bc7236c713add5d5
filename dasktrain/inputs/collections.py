"""Dask arrays made from our own tasks, and what their names say of where they came from."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from dasktrain._threads import count_local_threads
from dasktrain.inputs.text import one_column
from dasktrain.matrix import Matrix
from dasktrain.runtime.dask_compat import get_unoptimized_graph, layered, split_into_blocks
from dasktrain.runtime.model_node import make_delayed_model as make_delayed_model

# A LIBSVM reader puts this in its array's name, which outlasts persisting and derived arrays.
_BASE_TAG = re.compile(r"svmlight_(guessed|given)_base([01])")
AMBIGUOUS_TAG = "_ambiguous_base"


def index_base_tag(base: int, guessed: bool) -> str:
    return f"svmlight_{'guessed' if guessed else 'given'}_base{base}"


def find_index_base(X: Any) -> tuple[int, bool] | None:
    """Return the index base of the LIBSVM file behind ``X``, and whether it was a guess."""
    if not isinstance(X, da.Array):
        return None
    matches = (_BASE_TAG.search(str(name)) for name in X.dask.layers)
    found = {(int(match[2]), match[1] == "guessed") for match in matches if match}
    return found.pop() if len(found) == 1 else None


def has_ambiguous_base(X: Any) -> bool:
    """Say whether the LIBSVM file behind ``X`` was taken for 1-based, and fits 0-based too."""
    return isinstance(X, da.Array) and any(AMBIGUOUS_TAG in str(name) for name in X.dask.layers)


def row_blocks(data: Any) -> tuple[list[Any], list[int]]:
    """Return a Dask array's or frame's blocks of whole rows, as Delayed, and their lengths.

    Lengths that Dask does not know are computed.
    """
    blocks = delayed_blocks(data)
    lengths: Any = data.chunks[0] if isinstance(data, da.Array) else (math.nan,)
    if any(map(math.isnan, lengths)):
        lengths = dask.compute(*map(dask.delayed(count_rows), blocks))
    return blocks, list(lengths)


def delayed_blocks(data: Any) -> list[Any]:
    """Return blocks of whole rows. Their graph is not optimised, so that siblings share tasks."""
    if not isinstance(data, da.Array):
        graph, keys = get_unoptimized_graph(data)
        return [Delayed(key, graph, layer=list(graph.layers)[-1]) for key in keys]
    whole_rows = data.rechunk(dict.fromkeys(range(1, data.ndim), -1)) if data.ndim > 1 else data
    return list(whole_rows.to_delayed(optimize_graph=False).ravel())


def as_array(data: Any) -> Any:
    """Return a Dask frame or Series as an array that still shares its siblings' tasks."""
    if data is None or isinstance(data, da.Array):
        return data
    shape = (math.nan, *((len(data.columns),) if data.ndim > 1 else ()))
    parts = (dask.delayed(np.asarray)(block) for block in delayed_blocks(data))
    return da.concatenate([da.from_delayed(part, shape, float) for part in parts])


def count_rows(chunk: Any) -> int:
    return int(chunk.shape[0]) if hasattr(chunk, "shape") else len(chunk)


def sparse_meta(dtype: Any, n_columns: int = 0) -> Any:
    """Return what tells a Dask array that its chunks are sparse rows."""
    buffers = np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, dtype)
    return Matrix(*buffers, n_columns).to_gcxs()


def labelled_arrays(
    name: str,
    make: Callable[..., tuple[Any, np.ndarray]],
    calls: Sequence[tuple[Any, ...]],
    lengths: Iterable[int],
    n_features: int,
    meta: Any,
) -> tuple[da.Array, da.Array]:
    """Return lazy ``X`` and float64 ``y``, whose chunks come in pairs from ``make(*call)``."""
    pairs = {(name, i): Task((name, i), make, *call) for i, call in enumerate(calls)}
    rows = tuple(map(int, lengths))

    def half(prefix: str, slot: int, tail: tuple[int, ...]) -> dict[Any, Task]:
        keys = [(f"{prefix}-{name}", i, *tail) for i in range(len(calls))]
        picks = {k: Task(k, operator.getitem, TaskRef((name, k[1])), slot) for k in keys}
        return {**pairs, **picks}

    X = da.Array(half("X", 0, (0,)), f"X-{name}", (rows, (n_features,)), meta=meta)
    return X, da.Array(half("y", 1, ()), f"y-{name}", (rows,), meta=np.empty(0))


def compute_in_order(blocks: Sequence[Any], *, local: bool = False) -> Iterator[Any]:
    """Yield the values of Delayed blocks, computing a few at a time so that few are in memory."""
    wave = 2 * count_local_threads()
    for start in range(0, len(blocks), wave):
        yield from dask.compute(
            *blocks[start : start + wave], scheduler="threads" if local else None
        )


def lazy_chunks(data: Any) -> tuple[list[Any], HighLevelGraph]:
    """Return references to the chunks of a Dask collection of documents, and their graph."""
    if isinstance(data, da.Array) and data.ndim > 1:
        data = data.rechunk({1: -1})
    chunks = split_into_blocks(one_column(data))
    chunks = list(chunks.ravel()) if isinstance(chunks, np.ndarray) else chunks
    return [TaskRef(chunk.key) for chunk in chunks], layered(chunks[0].dask)
