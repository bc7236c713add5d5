"""Count the words of a corpus. Each worker totals the words that hash to its buckets."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.task_spec import List, Task

from dasktrain._jit import kernel, unsigned
from dasktrain._random import mix
from dasktrain._sizeof import Sized
from dasktrain.inputs.ids import add_tallies
from dasktrain.runtime import Communicator, Scope, ShardedData

_FAN_IN = 8
_MAX_BUCKETS_PER_WORKER = 8


@dataclass(frozen=True)
class Vocabulary(Sized):
    """``table`` has the selected words and their counts. The other fields cover all words."""

    table: pa.Table
    token_count: int
    max_count: int


def build_vocabulary(
    scope: Scope,
    count_words: Callable[[Any], pa.Table],
    pieces: ShardedData,
    min_count: int,
    max_size: int | None,
) -> Vocabulary:
    """Total ``count_words(piece)`` over the pieces, and return the words in order of frequency."""
    with scope.open_child_scope():
        counts = _count_by_thread(scope, count_words, pieces)
        _, buckets = Communicator.run(scope, _count_buckets, counts, args=(min_count, max_size))
    table = _take_most_frequent(pa.concat_tables(bucket.table for bucket in buckets), max_size)
    token_count = sum(bucket.token_count for bucket in buckets)
    max_count = max(bucket.max_count for bucket in buckets)
    if not token_count:
        raise ValueError("The corpus is empty: it has no words.")
    if not len(table):
        advice = " A list of strings is read as sentences; to list files, use TextFiles."
        raise ValueError(
            f"min_count={min_count} leaves the vocabulary empty: no word occurs more "
            f"than {max_count} times. Lower it.{advice * (max_count == 1)}"
        )
    return Vocabulary(table, token_count, max_count)


def _count_by_thread(
    scope: Scope, count_words: Callable[[Any], pa.Table], pieces: ShardedData
) -> ShardedData:
    """Persist the counts of a run of pieces for each thread.

    Each piece has its own task, so that only its counts travel and few pieces are in memory.
    """
    name, refs = scope.name("count"), scope.refs(pieces)
    tasks: list[Task] = []

    def add_task(indices: np.ndarray) -> Any:
        tasks.append(Task((name, int(indices[0]), len(indices)), *make_call(indices)))
        return tasks[-1].ref()

    def make_call(indices: np.ndarray) -> tuple[Any, ...]:
        if len(indices) == 1:
            return count_words, refs[indices[0]]
        children = np.array_split(indices, min(len(indices), _FAN_IN))
        return add_tallies, List(*map(add_task, children))

    runs = np.array_split(np.arange(len(refs)), min(len(refs), scope.n_threads))
    calls = list(map(make_call, runs))
    return scope.persist("counts", calls, scope.assign_workers(len(calls)), helpers=tasks)


def _count_buckets(
    communicator: Communicator, counts: Mapping[int, pa.Table], min_count: int, max_size: int | None
) -> list[Vocabulary]:
    size = communicator.size
    local_count = min(_MAX_BUCKETS_PER_WORKER, math.ceil(len(communicator.shard_ranks[0]) / size))
    partitions = communicator.map(
        lambda table: _partition_by_hash(table, size * local_count), counts.values()
    )
    received = communicator.all_to_all(
        [[buckets[rank::size] for buckets in partitions] for rank in range(size)]
    )

    def select_words(tables: Sequence[pa.Table]) -> Vocabulary:
        total = add_tallies(tables)
        totals = total["count"].to_numpy()
        selected = total.filter(pa.array(totals >= min_count))
        if max_size is not None:
            selected = _take_most_frequent(selected, max_size)
        return Vocabulary(selected, int(totals.sum()), int(totals.max(initial=0)))

    sources = [buckets for message in received for buckets in message]
    return communicator.map(select_words, zip(*sources, strict=True))


def _take_most_frequent(table: pa.Table, max_size: int | None) -> pa.Table:
    order = pc.sort_indices(table, [("count", "descending"), ("word", "ascending")])
    return table.take(order[:max_size])


def _partition_by_hash(table: pa.Table, bucket_count: int) -> list[pa.Table]:
    """Return a copy of each bucket's rows, since pickling a slice would send the whole table."""
    if bucket_count == 1:
        return [table]
    buckets = _hash_words(*get_buffers(table["word"].combine_chunks()), bucket_count)
    stops = np.cumsum(np.bincount(buckets, minlength=bucket_count))
    return [table.take(rows) for rows in np.split(np.argsort(buckets, kind="stable"), stops[:-1])]


def get_buffers(words: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of each word and of the last one's end, and the bytes up to that."""
    if not len(words):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offset_buffer, data = words.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(words) + 1, 8 * words.offset)
    return offsets, np.frombuffer(data, np.uint8, offsets[-1])


@kernel()
def _hash_words(offsets: np.ndarray, data: np.ndarray, bucket_count: int) -> np.ndarray:
    buckets = np.empty(len(offsets) - 1, np.uint16)
    for word in range(len(buckets)):
        value = unsigned(0)
        for i in range(offsets[word], offsets[word + 1]):
            value = value * unsigned(257) + data[i]
        buckets[word] = (mix(value, 0) >> unsigned(32)) * unsigned(bucket_count) >> unsigned(32)
    return buckets
