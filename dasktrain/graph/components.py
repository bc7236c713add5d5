"""Connected components, in rounds that do not follow the length of the graph's paths."""

from __future__ import annotations

from typing import Any

import numpy as np

from dasktrain._jit import helper, kernel, unsigned
from dasktrain.buckets import take_rows
from dasktrain.graph.blocks import EdgeBlock
from dasktrain.graph.messages import MessageBatch
from dasktrain.graph.programs import Pregel
from dasktrain.graph.rounds import RowSelector
from dasktrain.index_set import IndexSet

_NO_LABEL = np.iinfo(np.int64).max


class Components(Pregel):
    """A block finds its own components by union-find, and a label crosses one in a round."""

    def send(
        self, block: EdgeBlock, end: int, table: tuple[np.ndarray, ...], pick: RowSelector
    ) -> list[MessageBatch]:
        if not (len(block.sources) and (active := pick(table[1])).any()):
            return []
        slot_count = 1 + max(int(slots[-1]) for slots in block.slots)
        vertices = IndexSet.union([IndexSet.from_sorted(s, slot_count) for s in block.slots])
        sources, targets = (vertices.locate(slots) for slots in block.slots)
        roots = np.arange(vertices.count, dtype=np.int32)
        _unite_edges(block.indptr, block.sources, sources, targets, roots)
        roots_by_end = take_rows(roots, sources), take_rows(roots, targets)
        min_labels = np.full(vertices.count, _NO_LABEL)
        _lower_labels(roots_by_end[end], pick(table[0]), active, min_labels)
        labels = take_rows(min_labels, roots_by_end[1 - end])
        has_label = labels != _NO_LABEL
        return [MessageBatch(block.slots[1 - end][has_label], labels[has_label])]


@helper
def _find_root(parents: Any, vertex: Any) -> Any:
    current = np.int64(vertex)
    while parents[unsigned(current)] != current:
        grandparent = parents[unsigned(parents[unsigned(current)])]
        parents[unsigned(current)], current = grandparent, np.int64(grandparent)
    return current


@kernel("parents")
def _unite_edges(
    indptr: np.ndarray,
    edge_sources: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    parents: np.ndarray,
) -> None:
    """Leave each vertex's root in ``parents``. A parent is never greater than its child."""
    for row in range(len(targets)):
        root = _find_root(parents, targets[row])
        for edge in range(indptr[row], indptr[row + 1]):
            other = _find_root(parents, sources[unsigned(edge_sources[unsigned(edge)])])
            parents[unsigned(max(root, other))] = min(root, other)
            root = min(root, other)
    for vertex in range(len(parents)):
        parents[vertex] = parents[unsigned(parents[vertex])]


@kernel("min_labels")
def _lower_labels(
    roots: np.ndarray, labels: np.ndarray, active: np.ndarray, min_labels: np.ndarray
) -> None:
    for i in range(len(roots)):
        if active[i]:
            min_labels[unsigned(roots[i])] = min(min_labels[unsigned(roots[i])], labels[i])
