"""Number the distinct ids of sharded rows in increasing order, by a sample sort.

Each shard encodes its own ids. Splitters from a sample give each shard a range of ids to merge, and
it answers the other shards with the numbers of theirs. No worker holds all the ids.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasktrain._jit import kernel, unsigned
from dasktrain._sizeof import Sized
from dasktrain.buckets import take_rows
from dasktrain.inputs import ids
from dasktrain.inputs.ids import Ids
from dasktrain.runtime import Scope, ShardedData, all_to_all, tree_reduce

_SAMPLE_SIZE = 256
# Integer ids are their own codes if their span is at most this many times their count.
_MAX_SPAN_RATIO = 4


@dataclass(frozen=True)
class EncodedIds(Sized):
    """Columns of one kind of id. ``counts[column]`` has the rows of each of the increasing ``ids``.

    A row's code is the index of its id or, with an ``offset``, the id minus that. ``ids`` is a
    NumPy vector for ids that int64 holds, and otherwise Arrow.
    """

    ids: Any
    counts: np.ndarray
    codes: Sequence[np.ndarray]
    offset: int | None = None

    @classmethod
    def encode(cls, columns: Sequence[Ids]) -> EncodedIds:
        distinct, codes, offset = _factorize(columns)
        counts = np.zeros((len(codes), _count_codes(distinct, offset)), np.uint32)
        for column_codes, column_counts in zip(codes, counts, strict=True):
            _add_counts(column_codes, None, column_counts)
        return cls(distinct, _select_counts(counts, distinct, offset), codes, offset)

    def decode(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Return each column's numbers, given the number of each of ``ids``."""
        if self.offset is not None:
            table = np.empty(_count_codes(self.ids, self.offset), np.int32)
            table[self.ids - self.offset] = numbers
            numbers = table
        return [take_rows(numbers, codes) for codes in self.codes]

    def select_range(self, splitters: Sequence[Any], index: int) -> tuple[Any, np.ndarray]:
        """Return the ids from splitter ``index - 1`` up to splitter ``index``, and their counts."""
        start = self._search(splitters[index - 1]) if index else 0
        stop = self._search(splitters[index]) if index < len(splitters) else len(self.ids)
        selected = self.ids[start:stop]
        if isinstance(selected, pa.Array):  # a slice would be pickled with its whole buffer
            selected = pa.concat_arrays([selected])
        return selected, np.ascontiguousarray(self.counts[:, start:stop])

    def _search(self, splitter: Any) -> int:
        key = int if isinstance(self.ids, np.ndarray) else lambda scalar: scalar.as_py()
        return bisect.bisect_left(self.ids, splitter, key=key)


@dataclass(frozen=True)
class EncodedRows(Sized):
    """A shard's columns of ids, by kind, and a value for each row, if there are any."""

    kinds: Sequence[EncodedIds]
    values: np.ndarray | None


@dataclass(frozen=True)
class IdDictionary(Sized):
    """The increasing ``ids`` of one kind, and each column's count of them.

    ``numbers`` has the number of each id, or is None if that is its index.
    """

    ids: Any
    counts: np.ndarray
    numbers: np.ndarray | None


@dataclass(frozen=True)
class _NumberingConfig:
    splitters: Sequence[Sequence[Any]]
    extra_ids: EncodedIds | None
    permute: Callable[[np.ndarray], np.ndarray] | None
    build: Callable[..., tuple[Any, Any]]


def number_ids(
    scope: Scope,
    rows: ShardedData,
    build: Callable[[list[np.ndarray], np.ndarray | None], tuple[Any, Any]],
    expected_bytes: float,
    *,
    extra_ids: Ids | None = None,
    permute: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[ShardedData, list[IdDictionary], Any]:
    """Replace shards of ``EncodedRows`` by the first result of ``build(columns, values)``.

    The columns then have numbers. Also return each kind's dictionary, and the sum of the second
    results. ``extra_ids`` of the first kind are numbered too. ``permute(counts)`` gives the numbers
    of a range of ids, from 0, if they are not to be in increasing order.
    """
    samples = tree_reduce(scope, _sample_ids, rows)
    splitters = [_choose_splitters(sample, len(rows)) for sample in samples]
    extra = EncodedIds.encode([extra_ids]) if extra_ids else None
    numbered = all_to_all(
        scope,
        _merge_range,
        rows,
        [(partial(_pack_range, splitters), rows)],
        [rows],
        (_NumberingConfig(splitters, extra, permute, build),),
        reply=(_pack_numbers, _number_rows),
        reply_bytes=expected_bytes,
        output_count=2,
        expected_bytes=(expected_bytes, 0),
    )
    shards, ranges = numbered.outputs
    scope.release(rows)
    gathered = scope.gather(ranges)
    scope.release(ranges)
    return shards, list(map(_join_ranges, zip(*gathered, strict=True))), numbered.total


def _sample_ids(rows: EncodedRows) -> tuple[list[Any], ...]:
    """Shards often have the same ids, so each seeds its sample with a value of its own."""
    samples = []
    for kind in rows.kinds:
        generator = np.random.default_rng(kind.codes[0][:16])
        sample = kind.ids.take(generator.integers(len(kind.ids), size=_SAMPLE_SIZE))
        samples.append(ids.to_numpy(sample).tolist())
    return tuple(samples)


def _choose_splitters(sample: list[Any], range_count: int) -> list[Any]:
    sample = sorted(sample)
    return [sample[index * len(sample) // range_count] for index in range(1, range_count)]


def _pack_range(splitters: Sequence[Any], rows: EncodedRows, shard: int) -> list[Any]:
    return [kind.select_range(s, shard) for kind, s in zip(rows.kinds, splitters, strict=True)]


def _merge_range(
    shard: int, messages: list[Any], _: EncodedRows, config: _NumberingConfig
) -> list[tuple[IdDictionary, list[np.ndarray]]]:
    """Return, for each kind, this range's dictionary and the numbers of each sender's ids."""
    merged = []
    for index, requests in enumerate(zip(*messages, strict=True)):
        columns = [requested_ids for requested_ids, _ in requests]
        if index == 0 and config.extra_ids is not None:
            columns.append(config.extra_ids.select_range(config.splitters[0], shard)[0])
        distinct, codes, offset = _factorize(list(map(_as_column, columns)))
        counts = np.zeros((len(requests[0][1]), _count_codes(distinct, offset)), np.int64)
        for (_, weights), sender_codes in zip(requests, codes, strict=False):
            for column_weights, column_counts in zip(weights, counts, strict=True):
                _add_counts(sender_codes, column_weights.astype(np.int64), column_counts)
        encoded = EncodedIds(distinct, _select_counts(counts, distinct, offset), codes, offset)
        numbers = config.permute and config.permute(encoded.counts)
        replies = encoded.decode(
            np.arange(len(distinct), dtype="i4") if numbers is None else numbers
        )
        merged.append((IdDictionary(distinct, encoded.counts, numbers), replies))
    return merged


def _pack_numbers(merged: list[Any], shard: int) -> list[tuple[np.ndarray, int]]:
    return [(replies[shard], len(dictionary.ids)) for dictionary, replies in merged]


def _number_rows(
    _: int, messages: list[Any], merged: list[Any], rows: EncodedRows, config: _NumberingConfig
) -> tuple[Any, list[IdDictionary], Any]:
    columns = []
    for kind, replies in zip(rows.kinds, zip(*messages, strict=True), strict=True):
        columns += kind.decode(_join_numbers(*zip(*replies, strict=True)))
    shard, partial_sum = config.build(columns, rows.values)
    return shard, [dictionary for dictionary, _ in merged], partial_sum


def _join_numbers(numbers: Sequence[Any], range_lengths: Sequence[int]) -> np.ndarray:
    """Concatenate numbers that start from 0 in each range."""
    ids.require_few_enough(sum(range_lengths), "distinct ids")
    starts = np.cumsum([0, *range_lengths[:-1]], dtype=np.int32)
    joined = starts.repeat(list(map(len, numbers)))
    joined += np.concatenate(numbers)
    return joined


def _join_ranges(ranges: Sequence[IdDictionary]) -> IdDictionary:
    parts = [part.ids for part in ranges if len(part.ids)]
    is_int64 = all(isinstance(part, np.ndarray) for part in parts)
    distinct = np.concatenate(parts) if is_int64 else ids.unite(list(map(pa.array, parts)))
    numbers = None
    if ranges[0].numbers is not None:
        numbers = _join_numbers([r.numbers for r in ranges], [len(r.ids) for r in ranges])
    return IdDictionary(distinct, np.concatenate([r.counts for r in ranges], axis=1), numbers)


def _as_column(distinct: Any) -> Ids:
    if isinstance(distinct, np.ndarray):
        return Ids(distinct)
    return Ids(distinct, np.arange(len(distinct), dtype=np.int32))


def _factorize(columns: Sequence[Ids]) -> tuple[Any, list[np.ndarray], int | None]:
    """Return the ``ids``, ``codes`` and ``offset`` of an ``EncodedIds``."""
    lengths = list(map(len, columns))
    if not sum(lengths):
        return np.empty(0, np.int64), [np.empty(0, np.int32)] * len(columns), None
    if is_int64 := all(column.codes is None for column in columns):
        offset = min(int(column.values.min()) for column in columns if len(column))
        span = max(int(column.values.max()) for column in columns if len(column)) - offset + 1
        if span <= min(_MAX_SPAN_RATIO * sum(lengths), ids.MAX_IDS):
            codes, is_present = [np.empty(n, np.int32) for n in lengths], np.zeros(span, bool)
            for column, column_codes in zip(columns, codes, strict=True):
                _subtract(np.ascontiguousarray(column.values), offset, column_codes, is_present)
            return np.flatnonzero(is_present) + offset, codes, offset
    joined = Ids.concatenate([column for column in columns if len(column)])
    encoded = pa.array(joined.values).dictionary_encode()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    ranks = take_rows(ranks, encoded.indices.to_numpy())
    ranks = ranks if joined.codes is None else take_rows(ranks, joined.codes)
    distinct = encoded.dictionary.take(order)
    del encoded
    pa.default_memory_pool().release_unused()  # Arrow would keep hundreds of megabytes
    codes = np.split(ranks, np.cumsum(lengths[:-1], dtype=int))
    return distinct.to_numpy() if is_int64 else distinct, codes, None


def _count_codes(distinct: Any, offset: int | None) -> int:
    return len(distinct) if offset is None else int(distinct[-1]) - offset + 1


def _select_counts(counts: np.ndarray, distinct: Any, offset: int | None) -> np.ndarray:
    """Turn counts by code into counts by id, in the smallest dtype, as they are sent."""
    counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
    return counts if offset is None else counts.take(distinct - offset, axis=1)


@kernel("codes", "is_present")
def _subtract(values: np.ndarray, offset: int, codes: np.ndarray, is_present: np.ndarray) -> None:
    for i in range(len(values)):
        codes[i] = values[i] - offset
        is_present[unsigned(values[i] - offset)] = True


@kernel("counts")
def _add_counts(codes: np.ndarray, weights: np.ndarray | None, counts: np.ndarray) -> None:
    for i in range(len(codes)):
        counts[unsigned(codes[i])] += 1 if weights is None else weights[i]
