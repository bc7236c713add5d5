"""Fix the row chunks of Dask collections, so that a row position means one row in every compute."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dasktrain.runtime.chunk_map import add_layer
from dasktrain.runtime.dask_compat import build_joint_graph

_CHANGED_INPUT = (
    "A chunk of the input has other rows than when it was first computed. Seed whatever is random "
    "in the input, or store it in files and read those."
)

#: Returns a digest of the rows of a chunk, which depends on their order.
DigestFunction = Callable[[Any], str]


@dataclass(frozen=True)
class FixedChunks:
    """For each row chunk of one collection: its length, and what gives it to a task of ``graph``.

    That task raises a ``ValueError`` if the chunk has changed since it was measured.
    """

    graph: HighLevelGraph
    refs: list[Any]
    lengths: list[int]


def fix_chunks(collections: Sequence[Any], get_digest: DigestFunction) -> list[FixedChunks]:
    """Return each collection's chunks, all in one graph. Unknown lengths are computed.

    Input that differs between two computes is persisted. Any other input stays lazy.
    """
    graph, refs = build_joint_graph(list(map(_merge_column_chunks, collections)))
    unsized = [index for index, data in enumerate(collections) if not _has_lengths(data)]
    summaries = _summarize_chunks(graph, {index: refs[index] for index in unsized}, get_digest)
    longest = {index: chunks.index(max(chunks)) for index, chunks in summaries.items()}
    repeated = _summarize_chunks(graph, {i: [refs[i][longest[i]]] for i in unsized}, get_digest)
    if any(repeated[index] != [summaries[index][longest[index]]] for index in unsized):
        graph, refs = _persist(graph, refs)
        summaries = _summarize_chunks(graph, {index: refs[index] for index in unsized}, get_digest)
    fixed = []
    for index, data in enumerate(collections):
        expected: Sequence[tuple[int, str | None]]
        expected = summaries.get(index) or [(length, None) for length in data.chunks[0]]
        pairs = zip(refs[index], expected, strict=True)
        checked = [Task(None, _check_chunk, ref, get_digest, *summary) for ref, summary in pairs]
        fixed.append(FixedChunks(graph, checked, [length for length, _ in expected]))
    return fixed


def _has_lengths(data: Any) -> bool:
    return isinstance(data, da.Array) and not np.isnan(data.shape[0])


def _merge_column_chunks(data: Any) -> Any:
    if not isinstance(data, da.Array) or data.ndim == 1:
        return data
    return data.rechunk(dict.fromkeys(range(1, data.ndim), -1))


def _summarize_chunks(
    graph: HighLevelGraph, refs: dict[int, list[Any]], get_digest: DigestFunction
) -> dict[int, list[tuple[int, str]]]:
    """Compute the length and the digest of each chunk, all in one graph."""
    if not refs:
        return {}
    name = f"dasktrain-summary-{uuid.uuid4().hex}"
    tasks: dict[Any, Any] = {
        (name, i, j): Task((name, i, j), _summarize_chunk, ref, get_digest)
        for i, chunk_refs in refs.items()
        for j, ref in enumerate(chunk_refs)
    }
    rows = (
        List(*(TaskRef((name, i, j)) for j in range(len(chunk_refs))))
        for i, chunk_refs in refs.items()
    )
    tasks[name] = Task(name, list, List(*rows))
    return dict(zip(refs, Delayed(name, add_layer(graph, name, tasks)).compute(), strict=True))


def _summarize_chunk(chunk: Any, get_digest: DigestFunction) -> tuple[int, str]:
    return int(chunk.shape[0]), get_digest(chunk)


def _check_chunk(chunk: Any, get_digest: DigestFunction, length: int, digest: str | None) -> Any:
    if chunk.shape[0] != length or (digest is not None and get_digest(chunk) != digest):
        raise ValueError(_CHANGED_INPUT)
    return chunk


def _persist(graph: HighLevelGraph, refs: list[list[Any]]) -> tuple[HighLevelGraph, list[Any]]:
    name = f"dasktrain-input-{uuid.uuid4().hex}"
    keys = [[(name, i, j) for j in range(len(chunk_refs))] for i, chunk_refs in enumerate(refs)]
    tasks = {
        key: Task(key, _get_chunk, refs[key[1]][key[2]])
        for chunk_keys in keys
        for key in chunk_keys
    }
    graph = add_layer(graph, name, tasks)
    chunks = dask.persist(*(Delayed(key, graph, layer=name) for key in tasks))
    values = {chunk.key: chunk.dask[chunk.key] for chunk in chunks}
    return HighLevelGraph.from_collections(name, values), [list(map(TaskRef, k)) for k in keys]


def _get_chunk(chunk: Any) -> Any:
    return chunk
