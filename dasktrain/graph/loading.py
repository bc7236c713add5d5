"""Number a graph's vertices, and persist its edges in blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dasktrain.buckets import Buckets
from dasktrain.graph.blocks import (
    SOURCE,
    TARGET,
    EdgeBlock,
    EdgePartitioner,
    assign_slots,
    get_slots,
    make_edges,
)
from dasktrain.hashing import digest
from dasktrain.inputs import ids
from dasktrain.inputs.ids import Ids
from dasktrain.inputs.numbering import EncodedIds, EncodedRows, number_ids
from dasktrain.runtime import Field, Loader, RoutingTable, Scope, ShardedData, all_to_all

# Building a block takes this much for each edge, and may take this fraction of a thread's memory.
_BUILDING_BYTES, _BUILDING_FRACTION = {False: 32, True: 64}, 1 / 8
_MAX_BLOCK_EDGES = 2**27
# The edges of each input shard that show whether a grid is balanced.
_SAMPLE_SIZE = 1024
#: The bytes of a vertex's state, for sizing messages.
STATE_BYTES = 8


@dataclass(frozen=True)
class PartitionedGraph:
    """A graph on the workers. ``n_rows`` counts the edges given.

    ``slots`` and ``degrees`` (as sources, then as targets) are in the order of ``vertices``.
    ``links[end, block, shard]`` says whether a block has a vertex of a shard at that end of an
    edge, and ``slot_counts[end]`` is how many vertices the blocks have there, in all.
    """

    vertices: np.ndarray
    slots: np.ndarray
    degrees: np.ndarray
    starts: np.ndarray
    blocks: ShardedData
    source_routes: Any
    links: np.ndarray
    sizes: list[int]
    slot_counts: np.ndarray
    n_rows: int
    min_weight: float
    fingerprint: str

    @property
    def shards(self) -> PartitionedGraph:
        return self

    @property
    def n_shards(self) -> int:
        return len(self.blocks)

    @property
    def stored(self) -> list[tuple[ShardedData, list[int]]]:
        return [(self.blocks, self.sizes)]


class GraphLoader:
    """Loads a graph, and loads it again after a fault. ``extra_ids`` need have no edge.

    If the graph ``is_edgeless``, the edges of the input are not kept.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        extra_ids: Ids,
        directed: bool,
        n_shards: int | None,
        is_edgeless: bool,
    ) -> None:
        self._loader, self._extra_ids = Loader(fields), extra_ids
        self._directed, self._n_shards, self._is_edgeless = directed, n_shards, is_edgeless

    def load(self, scope: Scope) -> PartitionedGraph:
        notes = self._loader.read(scope)
        extra_kind = [self._extra_ids.is_text()] * bool(len(self._extra_ids))
        ids.require_one_kind([*notes["source"], *notes["target"], *extra_kind], "vertex")
        rows = self._loader.build(scope, _encode_edges, room_share=1 / 3)
        expected_bytes = 3 * sum(rows.sizes)
        edges, (dictionary,), (n_edges, samples) = number_ids(
            scope,
            rows.parts,
            partial(_make_edge_shard, self._directed, self._is_edgeless),
            expected_bytes,
            extra_ids=self._extra_ids,
            permute=partial(assign_slots, self._directed),
        )
        slots, degrees = dictionary.numbers, dictionary.counts
        assert slots is not None
        placement = scope.assign_workers(
            self._count_blocks(scope, n_edges, len(slots), "weight" in notes)
        )
        groups = RoutingTable.assign_groups(scope, placement, STATE_BYTES * len(slots))
        in_degrees = degrees[TARGET] if self._directed else degrees.sum(axis=0)
        partitioner = EdgePartitioner.balance(slots, in_degrees, len(placement))
        if groups.max() < scope.worker_count:  # a grid's messages need all blocks in one batch
            partitioner = partitioner.choose_grid(groups, np.concatenate(samples), n_edges)
        built = _build_blocks(scope, edges, partitioner, placement, expected_bytes)
        (blocks,), (slot_counts, links), starts = built.outputs, built.total, partitioner.starts
        identity = (digest(self._extra_ids), self._directed, self._is_edgeless)
        return PartitionedGraph(
            ids.to_numpy(dictionary.ids),
            slots,
            degrees * (not self._is_edgeless),
            starts,
            blocks,
            RoutingTable.build_shared(scope, blocks, partial(get_slots, SOURCE), starts, groups),
            np.stack([block_links for _, block_links in sorted(links)], axis=1),
            built.sizes[0],
            slot_counts,
            rows.n_rows - self._is_edgeless,
            min(notes.get("weight", [1.0])),
            " ".join(map(str, [self._loader.fingerprint, *identity])),
        )

    def _count_blocks(self, scope: Scope, n_edges: int, n_vertices: int, weighted: bool) -> int:
        n_bytes = n_vertices * (STATE_BYTES + 40 // scope.worker_count)
        scope.require_memory(f"the state of {n_vertices:,} vertices", n_bytes, "use fewer")
        n_threads = scope.max_thread_count
        memory = min(scope.thread_memory_bytes, scope.memory_budget_bytes * 8 / n_threads)
        max_edges = min(_MAX_BLOCK_EDGES, memory * _BUILDING_FRACTION / _BUILDING_BYTES[weighted])
        default_count = n_threads * max(1, math.ceil(n_edges / max_edges / n_threads))
        return min(self._n_shards or default_count, n_vertices)


def _encode_edges(_: int, values: dict[str, Any]) -> EncodedRows:
    vertex_ids = EncodedIds.encode([values["source"], values["target"]])
    return EncodedRows([vertex_ids], values.get("weight"))


def _make_edge_shard(
    directed: bool, is_edgeless: bool, ends: list[np.ndarray], weights: np.ndarray | None
) -> tuple[np.ndarray, tuple[int, list[np.ndarray]]]:
    edges = make_edges(ends, weights, directed)[: 0 if is_edgeless else None]
    indices = np.random.default_rng(0).choice(len(edges), min(len(edges), _SAMPLE_SIZE), False)
    return edges, (len(edges), [edges[indices]])


def _build_blocks(
    scope: Scope,
    edges: ShardedData,
    partitioner: EdgePartitioner,
    placement: Sequence[str],
    expected_bytes: float,
) -> Any:
    """Send each edge to its block, and release ``edges``."""
    shuffle = partial(all_to_all, scope, expected_bytes=expected_bytes)
    (buckets,) = shuffle(_sort_by_block, edges, (), [edges], (partitioner,)).outputs
    scope.release(edges)
    built = shuffle(_build_block, placement, [(Buckets.take, buckets)], (), (partitioner.starts,))
    scope.release(buckets)
    return built


def _sort_by_block(_: int, edges: np.ndarray, partitioner: EdgePartitioner) -> tuple[Buckets, None]:
    return Buckets.sort(edges, partitioner.assign_blocks(edges), len(partitioner.starts) - 1), None


def _build_block(shard: int, messages: list[np.ndarray], starts: np.ndarray) -> tuple[Any, ...]:
    block = EdgeBlock.build(messages, starts)
    links = [np.diff(np.searchsorted(slots, starts.astype(np.int32))) > 0 for slots in block.slots]
    return block, (np.array(list(map(len, block.slots))), [(shard, np.array(links))])
