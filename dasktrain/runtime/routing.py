"""Which rows of some state each block of data needs, kept beside that state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet
from dasktrain.row_ranges import fill_ranges, within
from dasktrain.runtime.scope import Scope
from dasktrain.runtime.sharded import Placement, ShardedData, StorageLevel, group_by_worker
from dasktrain.runtime.shuffle import Source, all_to_all

_CACHE_LINE_BYTES = 64
# A smaller table is copied faster by one thread than by a task for each message.
_PARALLEL_COPY_BYTES = 2**20

#: Arrays with the same number of rows.
Table = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class RoutingTable(Sized):
    """For each receiver, the rows that it needs of one shard's state. None is all of them."""

    rows: list[np.ndarray | None]

    def pick(self, values: np.ndarray, block: int) -> np.ndarray:
        return values if (rows := self.rows[block]) is None else values.take(rows, axis=0)

    @staticmethod
    def build(
        scope: Scope,
        blocks: ShardedData,
        get_rows: Callable[[Any], np.ndarray],
        starts: np.ndarray,
        placement: Placement,
    ) -> ShardedData:
        """Persist a table for each shard of state, which has the rows from its start to the next.

        ``get_rows(block)`` is the increasing rows that a block needs, so its messages concatenate
        in that order. The tables have the storage level of the blocks.
        """
        source = (partial(_request_block_rows, get_rows, starts), blocks)
        n_bytes = _get_expected_bytes(scope, blocks)
        return all_to_all(scope, _keep, placement, [source], expected_bytes=n_bytes).outputs[0]

    @staticmethod
    def assign_groups(scope: Scope, placement: Placement, state_bytes: int) -> np.ndarray:
        """Return each block's group. The blocks of a group share one table of the state's rows.

        A worker's blocks are one group if the whole state fits in its memory. Otherwise a group is
        those that run at the same time.
        """
        fits = 3 * state_bytes * scope.worker_count <= scope.memory_budget_bytes
        groups, group_count = np.empty(len(placement), np.int32), 0
        for address, indices in group_by_worker(placement).items():
            size = len(indices) if fits else scope.executor.get_thread_count(address)
            groups[indices] = group_count + np.arange(len(indices)) // size
            group_count = groups[indices[-1]] + 1
        return groups

    @staticmethod
    def build_shared(
        scope: Scope,
        blocks: ShardedData,
        get_rows: Callable[[Any], np.ndarray],
        starts: np.ndarray,
        groups: np.ndarray,
    ) -> SharedRoutes:
        """As ``build``, for ``groups`` of blocks. The state has the placement of the blocks."""
        is_member = groups[:, None] == np.arange(groups.max() + 1)
        leaders = is_member.argmax(axis=0)
        request_links = np.zeros((len(groups),) * 2, bool)
        request_links[leaders] = True
        source = Source(
            partial(_pack_row_set, get_rows, starts),
            [blocks],
            groups,
            is_member,
            partial(_unite_row_sets, starts),
        )
        expected_bytes = _get_expected_bytes(scope, blocks)
        built = all_to_all(
            scope,
            partial(_locate_rows, get_rows, leaders),
            blocks,
            [source],
            [blocks],
            reply=(partial(_request_group_rows, starts), partial(_keep_shared, starts)),
            reply_links=request_links,
            reply_bytes=expected_bytes,
            output_count=2,
            expected_bytes=expected_bytes,
        )
        row_counts = np.array([counts for _, counts in sorted(built.total)])
        tables, positions = built.outputs
        return SharedRoutes(tables, positions, groups, row_counts)

    @staticmethod
    def build_complete(scope: Scope, blocks: ShardedData, starts: np.ndarray) -> SharedRoutes:
        """Return routes that give every block all the rows."""
        count = len(blocks)
        tables, positions = (
            scope.scatter([value] * count, blocks, recomputable=False)
            for value in (RoutingTable([None] * count), RoutingTable([None]))
        )
        row_counts = np.diff(starts)[:, None].repeat(count, axis=1)
        return SharedRoutes(tables, positions, np.arange(count), row_counts)


@dataclass(frozen=True)
class SharedRoutes:
    """Sends a row of state once to each group of blocks that needs it.

    ``tables`` has a ``RoutingTable`` by group for each shard of state. ``positions`` has one for
    each block, whose only entry is the block's rows in the table that its group receives.
    ``row_counts[shard, group]`` is the length of a message.
    """

    tables: ShardedData
    positions: ShardedData
    groups: np.ndarray
    row_counts: np.ndarray

    @property
    def row_count(self) -> int:
        """The rows that all the groups receive in one step."""
        return int(self.row_counts.sum())

    def gather(
        self,
        select: Callable[..., Any],
        state: ShardedData,
        unpack: Callable[[Any], Table] = tuple,
    ) -> Source:
        """Return a source for ``all_to_all``, whose inbox is the ``Table`` of a block's group.

        ``select(value, pick)`` makes a message from a shard of ``state``, where ``pick(array)``
        takes the rows that the group needs. ``unpack(message)`` is that part of the table.
        """
        links = self.row_counts > 0
        links[0] |= ~links.any(axis=0)  # an empty table takes its dtypes from a message
        pack, combine = partial(_pack_rows, select), partial(_concatenate, unpack)
        return Source(pack, [state, self.tables], self.groups, links, combine)


def _get_expected_bytes(scope: Scope, blocks: ShardedData) -> float:
    return scope.requested_bytes if blocks.level is StorageLevel.DISK else 0


def _request_rows(rows: np.ndarray, starts: np.ndarray, shard: int) -> np.ndarray | None:
    local_rows = rows[within(rows, starts, shard)]
    is_complete = len(local_rows) == starts[shard + 1] - starts[shard]
    return None if is_complete else local_rows - int(starts[shard])


def _request_block_rows(get_rows: Any, starts: np.ndarray, block: Any, shard: int) -> Any:
    return _request_rows(get_rows(block), starts, shard)


def _keep(_: int, requests: list[np.ndarray | None]) -> tuple[RoutingTable, None]:
    return RoutingTable(requests), None


def _pack_row_set(get_rows: Any, starts: np.ndarray, block: Any, _: list[int]) -> list[IndexSet]:
    return [IndexSet.from_sorted(get_rows(block), int(starts[-1]))]


def _unite_row_sets(starts: np.ndarray, row_sets: list[IndexSet], _: Any) -> Any:
    rows = fill_ranges(IndexSet.union(row_sets).members(), starts)
    return rows, IndexSet.from_sorted(rows, int(starts[-1]))


def _locate_rows(get_rows: Any, leaders: np.ndarray, shard: int, union: Any, block: Any) -> Any:
    """Return the group's rows, if this block is the one to request them, and its positions."""
    (group_rows, row_set), rows = union, get_rows(block)
    positions = None if len(rows) == len(group_rows) else row_set.locate(rows)
    return group_rows if shard in leaders else None, RoutingTable([positions])


def _request_group_rows(starts: np.ndarray, located: Any, shard: int) -> np.ndarray | None:
    return _request_rows(located[0], starts, shard)


def _keep_shared(starts: np.ndarray, shard: int, requests: list[Any], located: Any, _: Any) -> Any:
    row_count = int(starts[shard + 1] - starts[shard])
    row_counts = [row_count if rows is None else len(rows) for rows in requests]
    return RoutingTable(requests), located[1], [(shard, row_counts)]


def _pack_rows(select: Any, value: Any, table: RoutingTable, groups: list[int]) -> list[Any]:
    """The groups that need every row share one message."""
    keys = [None if table.rows[group] is None else group for group in groups]
    messages = {
        key: select(value, partial(table.pick, block=group))
        for key, group in dict(zip(keys, groups, strict=True)).items()
    }
    return [messages[key] for key in keys]


def _concatenate(unpack: Any, messages: Sequence[Any], map_on_threads: Any) -> Table:
    parts = list(map(unpack, messages) if unpack is tuple else map_on_threads(unpack, messages))
    offsets = np.cumsum([0, *(len(part[0]) for part in parts)]).tolist()
    table = tuple(
        _allocate_aligned((offsets[-1], *arrays[0].shape[1:]), np.result_type(*arrays))
        for arrays in zip(*parts, strict=True)
    )

    def copy_parts(indices: Sequence[int]) -> None:
        for index in indices:
            for column, array in zip(table, parts[index], strict=True):
                column[offsets[index] : offsets[index + 1]] = array

    task_count = min(len(parts), 1 + table[0].nbytes // _PARALLEL_COPY_BYTES)
    map_on_threads(copy_parts, np.array_split(np.arange(len(parts)), task_count))
    return table


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array that starts on a cache line, so that no vector load straddles two."""
    n_bytes = int(np.prod(shape)) * dtype.itemsize
    buffer = np.empty(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + n_bytes].view(dtype).reshape(shape)
