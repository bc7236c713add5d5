"""Bring each user's rows of some tables together on one shard, and sum a function of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dask import is_dask_collection

from dasktrain.buckets import Buckets
from dasktrain.inputs.pairs import Pairs, pair_field, require_same_kinds
from dasktrain.runtime import Field, Loader, Scope, all_to_all, run_in_scope

#: ``user`` and ``item`` are the ids' hashes.
ROW = np.dtype([("user", np.uint64), ("item", np.uint64), ("key", np.float64)])

#: A table's name, the table, and what gives a chunk's keys, if it has any.
Table = tuple[str, Any, Callable[[Any], np.ndarray] | None]


def as_rows(pairs: Pairs, keys: np.ndarray | float) -> np.ndarray:
    rows = np.empty(len(pairs), ROW)
    rows["user"], rows["item"], rows["key"] = pairs.users.hashes(), pairs.items.hashes(), keys
    return rows


def sum_by_user(tables: Sequence[Table], function: Callable[..., Any], *args: Any) -> Any:
    """Add up ``function(*rows, *args)`` over the shards. A user's rows keep their order."""
    local = not any(is_dask_collection(table) for _, table, _ in tables)
    loaders = [
        Loader([pair_field(name, table), *([Field("key", table, keys)] if keys else [])])
        for name, table, keys in tables
    ]

    def shuffle_and_sum(scope: Scope) -> Any:
        notes = [each.read(scope)[t[0]] for each, t in zip(loaders, tables, strict=True)]
        require_same_kinds([note for own in notes for note in own])
        shard_count = scope.count_shards(2 * ROW.itemsize * sum(each.n_rows for each in loaders))
        loaded = [each.build(scope, _address, shard_count, room_share=0.2) for each in loaders]
        sources = [(Buckets.take, shards.parts) for shards in loaded]
        placement = scope.assign_workers(shard_count)
        options: dict[str, Any] = {"output_count": 0, "message_bytes": math.inf}
        return all_to_all(
            scope, _apply, placement, sources, (), ((function, args),), **options
        ).total

    return run_in_scope(shuffle_and_sum, local=local)


def _address(_: int, values: dict[str, Any], n_shards: int) -> Buckets:
    pairs = next(value for value in values.values() if isinstance(value, Pairs))
    rows = as_rows(pairs, values.get("key", 0.0))
    return Buckets.sort(rows, rows["user"] % np.uint64(n_shards), n_shards)


def _apply(_: int, *given: Any) -> tuple[Any]:
    *inboxes, (function, args) = given
    return (function(*map(np.concatenate, inboxes), *args),)


def run_starts(*columns: np.ndarray) -> np.ndarray:
    """Say which rows differ from the row before, in any of some columns."""
    starts = np.ones(len(columns[0]), bool)
    starts[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return starts


def ranks_in_runs(starts: np.ndarray) -> np.ndarray:
    """Return each row's place in its run, from 0."""
    places = np.arange(len(starts))
    return places - np.maximum.accumulate(places * starts)
