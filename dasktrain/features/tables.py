"""Build an encoder's tables on the workers, a column and a range of keys at a time.

Each shard owns a slice of the range. Its thread merges every shard's tally of that slice and
finishes it, so the client receives only the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dasktrain.features import tallies
from dasktrain.features.tallies import Rows, Tally, Target
from dasktrain.runtime import Communicator
from dasktrain.sums import Greatest

KEY_COUNT = 2**64

#: Keys, and a row of values for each.
Table = tuple[np.ndarray, np.ndarray]
#: Turns a tally, which has all the rows of its categories, into one or more tables.
Finish = Callable[[Tally], tuple[Table, ...]]


class KeyRange(NamedTuple):
    """A column's keys from ``start``, for ``width`` keys or up to the last."""

    column: int
    start: int
    width: int


@dataclass(frozen=True)
class TableConfig:
    """``max_entries`` bounds a thread's tally. ``first_width`` meets it for any keys."""

    column_count: int
    target: Target | None
    finish: Finish
    max_entries: int
    first_width: int


def build_tables(
    communicator: Communicator, shards: Mapping[int, Rows], config: TableConfig, key_range: KeyRange
) -> tuple[list[Any], list[KeyRange]]:
    """Finish ranges from ``key_range`` on, until a worker's results fill its threads' budgets.

    A shard's output is pairs of a column and its tables. The partial result has the next range.
    """
    outputs: list[list[Any]] = [[] for _ in shards]
    worker_entries, result_count, fill = config.max_entries * communicator.thread_count, 0, 0.0
    while key_range.column < config.column_count and fill < 1:
        column, start, width = key_range
        local = _tally_slices(communicator, shards, config.target, key_range, worker_entries)
        messages: list[list[Tally]] = [[] for _ in range(communicator.size)]
        for rank, tally in zip(communicator.shard_ranks[0], local, strict=True):
            messages[rank].append(tally)
        received = list(zip(*communicator.all_to_all(messages), strict=True))
        finished = communicator.map(functools.partial(_finish_slice, config.finish), received)
        for output, tables in zip(outputs, finished, strict=True):
            output.append((column, tables))
            result_count += sum(len(keys) for keys, _ in tables)
        entry_count = max(_count_entries([local]), _count_entries(received))
        fractions = Greatest(np.array([entry_count, result_count]) / worker_entries)
        load, fill = communicator.all_reduce(fractions).values
        if start + width < KEY_COUNT:  # keys spread evenly, so each range sizes the next
            key_range = KeyRange(column, start + width, max(1, int(width / (load + 0.01))))
        else:
            key_range = KeyRange(column + 1, 0, config.first_width)
    return outputs, [key_range] * (communicator.rank == 0)


def merge_tables(tables: Sequence[Table]) -> Table:
    """Return the union of sorted tables, sorted."""
    keys, values = map(np.concatenate, zip(*tables, strict=True))
    if (keys[1:] >= keys[:-1]).all():
        return keys, np.ascontiguousarray(values)
    order = np.argsort(keys, kind="stable")  # which merges the sorted runs
    return keys[order], values.take(order, axis=0)


def sum_by_category(tally: Tally, min_frequency: int) -> Table:
    """Return the categories that have ``min_frequency`` rows or more, and their sums."""
    total = Tally.of(tally.keys, np.zeros(len(tally.keys), np.int32), tally.sums)
    is_kept = total.sums[0] >= min_frequency
    return total.keys[is_kept], total.sums.T[is_kept]


def _tally_slices(
    communicator: Communicator,
    shards: Mapping[int, Rows],
    target: Target | None,
    key_range: KeyRange,
    max_entries: int,
) -> list[Tally]:
    """Return this worker's tally of each shard's slice of a range."""
    column, start, width = key_range
    last, slice_count = min(KEY_COUNT, start + width) - 1, len(communicator.shard_ranks[0])
    slice_width = min(KEY_COUNT - 1, (last - start) // slice_count + 1)

    def tally_shard(index: int) -> list[Tally]:
        tally = tallies.tally(shards[index], column, start, last, target)
        slices = np.minimum((tally.keys - np.uint64(start)) // slice_width, slice_count - 1)
        # NumPy sorts 16-bit integers by radix.
        order = np.argsort(slices.astype(np.min_scalar_type(slice_count)), kind="stable")
        keys, groups, sums = tally.keys[order], tally.groups[order], tally.sums.take(order, axis=1)
        bounds = np.searchsorted(slices[order], np.arange(slice_count + 1, dtype=np.uint64))
        return [Tally(keys[a:b], groups[a:b], sums[:, a:b]) for a, b in pairwise(bounds.tolist())]

    indices, pending = list(shards), []
    for first in range(0, len(indices), communicator.thread_count):
        batch = indices[first : first + communicator.thread_count]
        pending += communicator.map(tally_shard, batch)
        if batch[-1] == indices[-1] or _count_entries(pending) > 2 * max_entries:
            pending = [communicator.map(tallies.merge, zip(*pending, strict=True))]
    return pending[0]


def _finish_slice(finish: Finish, parts: Sequence[Tally]) -> tuple[Table, ...]:
    tables = finish(tallies.merge(parts))
    orders = [np.argsort(keys) for keys, _ in tables]
    return tuple((keys[o], values[o]) for (keys, values), o in zip(tables, orders, strict=True))


def _count_entries(groups: Sequence[Sequence[Tally]]) -> int:
    return sum(len(tally.keys) for group in groups for tally in group)


def count_categories(min_frequency: int, tally: Tally) -> tuple[Table]:
    """The ``Finish`` of ``CountEncoder``."""
    return (sum_by_category(tally, min_frequency),)
