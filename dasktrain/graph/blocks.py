"""Partition the vertices into shards, and the edges into blocks.

Vertices are numbered by *slot*, and a shard has a range of slots. In one dimension, a shard's block
has the edges into its vertices. In two, the workers form a grid: an edge is in the row of its
target's worker and the column of its source's, so a worker talks only to its row and its column.
A *hub* has too many edges for one row, and they are distributed over all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.buckets import Buckets, cut_evenly, find_ranges, take_rows
from dasktrain.index_set import IndexSet
from dasktrain.row_ranges import fill_ranges

SOURCE, TARGET = 0, 1
#: A vertex costs about as much as this many edges.
_VERTEX_WORK = 4
#: A hub has this fraction of a block's edges, and at least this many.
_HUB_FRACTION, _HUB_EDGES = 0.25, 10_000
#: Slots are ordered by degree within windows of this many ids.
_WINDOW_SIZE = 2**14
#: The largest block of a grid may have this many times the edges that it has in one dimension.
_MAX_GRID_IMBALANCE = 1.25


def assign_slots(directed: bool, counts: np.ndarray) -> np.ndarray:
    """Return the slots of a range of vertices, from their ``counts`` of edges out and in.

    The vertices that send most come first in each window, and so share cache lines. The windows
    keep the graph's own locality.
    """
    degrees = counts[SOURCE] if directed else counts.sum(axis=0)
    indices, slots = np.arange(len(degrees), dtype=np.int32), np.empty(len(degrees), np.int32)
    keys = indices // _WINDOW_SIZE * 64 + 63 - np.frexp(degrees.astype(np.float32))[1]
    slots[Buckets.sort(indices, keys, 64 * (len(keys) // _WINDOW_SIZE + 1)).rows] = indices
    return slots


def make_edges(ends: list[np.ndarray], weights: np.ndarray | None, directed: bool) -> np.ndarray:
    """Return records of ``source``, ``target`` and any ``weight``, both ways unless directed."""
    fields = [("source", "i4"), ("target", "i4"), *[("weight", "f8")] * (weights is not None)]
    edges = np.empty(len(ends[SOURCE]), fields)
    edges["source"], edges["target"] = ends
    if weights is not None:
        edges["weight"] = weights
    if directed:
        return edges
    reverse = edges[ends[SOURCE] != ends[TARGET]]  # a loop is still one edge
    reverse["source"], reverse["target"] = reverse["target"].copy(), reverse["source"].copy()
    return np.concatenate([edges, reverse])


@dataclass(frozen=True)
class EdgePartitioner(Sized):
    """Shard ``p`` starts at slot ``starts[p]``, and ``hubs`` are increasing slots.

    The grid has ``column_count`` columns, and each of its cells has ``group_size`` blocks.
    """

    starts: np.ndarray
    hubs: np.ndarray
    column_count: int = 1
    group_size: int = 1

    @classmethod
    def balance(cls, slots: np.ndarray, in_degrees: np.ndarray, n_shards: int) -> EdgePartitioner:
        """Return the one-dimensional partitioner, for each vertex's slot and in-degree."""
        work = np.empty(len(slots), np.int64)
        work[slots] = in_degrees
        threshold = max(_HUB_EDGES, int(_HUB_FRACTION * work.sum() / n_shards))
        hubs = np.flatnonzero(work > threshold).astype(np.int32)[: len(slots) * (n_shards > 1)]
        work[hubs] = 0
        work += _VERTEX_WORK
        return cls(cut_evenly(work, n_shards), hubs)

    def choose_grid(self, groups: np.ndarray, sample: np.ndarray, n_edges: int) -> EdgePartitioner:
        """Return the grid with the least traffic, unless it balances a ``sample`` of edges badly.

        That happens where most sources are in a few shards, as in a bipartite graph.
        """
        group_count = int(groups.max()) + 1
        group_size, degree = len(groups) // group_count, n_edges / self.starts[-1]
        if not np.array_equal(groups, np.arange(group_count).repeat(group_size)):
            return self

        def estimate_traffic(column_count: int) -> float:
            shape = (group_count // column_count, column_count)
            return sum((n - 1) * -math.expm1(-degree / n) for n in shape)

        divisors = [n for n in range(1, math.isqrt(group_count) + 1) if group_count % n == 0]
        grid = EdgePartitioner(
            self.starts, self.hubs, min(divisors, key=estimate_traffic), group_size
        )
        grid_load, load = (
            np.bincount(partitioner.assign_blocks(sample), minlength=1).max()
            for partitioner in (grid, self)
        )
        return grid if grid.column_count > 1 and grid_load <= _MAX_GRID_IMBALANCE * load else self

    def assign_blocks(self, edges: np.ndarray) -> np.ndarray:
        """Return each edge's block. The blocks of a cell share sources and divide targets."""
        shards = np.arange(len(self.starts) - 1, dtype=np.int32)
        blocks = find_ranges(self.starts, edges["target"])
        if len(self.hubs):
            hubs = IndexSet.from_sorted(self.hubs, int(self.starts[-1]))
            indices = np.flatnonzero(hubs.locate(np.ascontiguousarray(edges["target"])) >= 0)
            blocks[indices] = np.arange(len(indices)) % len(shards)
        if self.column_count == 1:
            return blocks
        offsets = shards % (self.column_count * self.group_size)
        first_blocks = shards - offsets + offsets // self.column_count
        column_offsets = offsets - offsets % self.group_size
        source_shards = find_ranges(self.starts, edges["source"])
        return take_rows(first_blocks, blocks) + take_rows(column_offsets, source_shards)


@dataclass(frozen=True)
class EdgeBlock(Sized):
    """Edges by target. Each end numbers its own vertices, whose ``slots`` increase."""

    indptr: np.ndarray
    sources: np.ndarray
    weights: np.ndarray | None
    slots: tuple[np.ndarray, np.ndarray]

    @classmethod
    def build(cls, messages: list[np.ndarray], starts: np.ndarray) -> EdgeBlock:
        """Build a block from arrays of edges."""

        def concatenate(field: str) -> np.ndarray:
            return np.concatenate([edges[field] for edges in messages])

        sources, source_slots = _compact(concatenate("source"), starts)
        targets, target_slots = _compact(concatenate("target"), starts)
        rows, weights = Buckets.sort(sources, targets, len(target_slots)), None
        if "weight" in (messages[0].dtype.names or ()):
            weights = Buckets.sort(concatenate("weight"), targets, len(target_slots)).rows
        return cls(rows.edges, rows.rows, weights, (source_slots, target_slots))

    def get_ends(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sources and the targets of a range of edges."""
        first, last = np.searchsorted(self.indptr, [start, stop - 1], side="right") - 1
        counts = np.diff(self.indptr[first : last + 2].clip(start, stop))
        return self.sources[start:stop], np.arange(first, last + 1, dtype=np.int32).repeat(counts)


def get_slots(end: int, block: EdgeBlock) -> np.ndarray:
    return block.slots[end]


def _compact(slots: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Renumber slots by rank. Return the ranks, and the slots that they count."""
    slot_count = int(starts[-1])
    used = fill_ranges(IndexSet.of(slots, slot_count).members(), starts)
    if len(used) == slot_count:
        return slots, used
    return IndexSet.from_sorted(used, slot_count).locate(slots), used
