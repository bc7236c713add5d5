"""The items with the largest products with some queries, a tile of scores at a time.

Items are taken in order of falling norm. A query is finished once no item that is left could beat
its ``k``-th best even by pointing the same way, so the answer is exact.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import helper, kernel, unsigned
from dasktrain._sizeof import Sized
from dasktrain.buckets import Buckets

_TILE = 512
# A run of this many scores is tested at once, and most hold nothing good enough.
_RUN = 32
# With fewer queries, putting the items in order costs more than it saves.
_FEW_QUERIES = 64
_ROUNDING = 1 + 1e-4


@dataclass(frozen=True)
class Catalogue(Sized):
    """Row ``i`` of ``vectors`` is item ``items[i]``. No tile has a norm above its ``reach``."""

    items: np.ndarray
    vectors: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray, n_queries: int) -> Catalogue:
        if n_queries < _FEW_QUERIES:
            return cls(np.arange(len(vectors), dtype=np.int32), vectors, np.empty(0))
        lengths = norms(vectors)
        items = np.argsort(-lengths, kind="stable").astype(np.int32)
        return cls(items, vectors[items], lengths[items[::_TILE]] * _ROUNDING)

    def places(self) -> np.ndarray:
        """Return each item's row, and then -1, which is also where -1 leads."""
        places = np.full(len(self.items) + 1, -1, np.int32)
        places[self.items] = np.arange(len(self.items))
        return places

    def best(self, queries: np.ndarray, barred: Buckets, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's best ``k`` items, with -1 where it has too few, and their scores.

        ``barred`` has each query's increasing rows to leave out. Ties go to the lower item.
        """
        items = np.full((len(queries), k), -1, np.int32)
        scores = np.full((len(queries), k), -np.inf, np.float32)
        cursors, lengths = barred.edges[:-1].copy(), norms(queries)
        width = _TILE if len(self.reach) else 32 * _TILE
        buffer = np.empty(min(len(queries), _TILE) * width, np.float32)
        for start in range(0, len(queries), _TILE):
            active = np.arange(start, min(start + _TILE, len(queries)))
            for first in range(0, len(self.items), width):
                if len(self.reach):
                    hopes = lengths[active] * self.reach[first // _TILE]
                    if not len(active := active[hopes >= scores[active, 0]]):
                        break
                vectors = self.vectors[first : first + width]
                tile = buffer[: len(active) * len(vectors)].reshape(len(active), len(vectors))
                np.matmul(queries[active], vectors.T, out=tile)
                _bar(tile, active, first, barred.rows, barred.edges, cursors)
                _offer(tile, active, self.items[first:], items, scores)
        _sort_heaps(items, scores)
        return items, scores


def norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))


@kernel("tile", "cursors")
def _bar(
    tile: np.ndarray,
    active: np.ndarray,
    first: int,
    rows: np.ndarray,
    edges: np.ndarray,
    cursors: np.ndarray,
) -> None:
    for i, query in enumerate(active):
        while cursors[query] < edges[query + 1] and rows[cursors[query]] < first + tile.shape[1]:
            tile[i, rows[cursors[query]] - first] = -np.inf
            cursors[query] += 1


@helper
def _is_worse(score: Any, item: Any, other_score: Any, other_item: Any) -> Any:
    return (score < other_score) | ((score == other_score) & (item > other_item))


@helper
def _sink(items: Any, scores: Any, query: Any, size: Any, item: Any, score: Any) -> None:
    """Replace the root of a query's heap, which is its worst."""
    q, at = unsigned(query), np.int64(0)
    while 2 * at + 1 < size:
        a, b = unsigned(2 * at + 1), unsigned(min(2 * at + 2, size - 1))
        c = b if _is_worse(scores[q, b], items[q, b], scores[q, a], items[q, a]) else a
        if not _is_worse(scores[q, c], items[q, c], score, item):
            break
        items[q, unsigned(at)], scores[q, unsigned(at)] = items[q, c], scores[q, c]
        at = np.int64(c)
    items[q, unsigned(at)], scores[q, unsigned(at)] = item, score


@kernel("items", "scores")
def _offer(
    tile: np.ndarray, active: np.ndarray, names: np.ndarray, items: np.ndarray, scores: np.ndarray
) -> None:
    for i, query in enumerate(active):
        for start in range(0, tile.shape[1], _RUN):
            floor, hopeful = scores[query, 0], start + _RUN > tile.shape[1]
            if not hopeful:
                for j in range(_RUN):
                    hopeful |= tile[i, unsigned(start + j)] >= floor
            for j in range(start, min(start + _RUN, tile.shape[1]) if hopeful else start):
                score, item = tile[i, unsigned(j)], names[unsigned(j)]
                if score >= floor and _is_worse(floor, items[query, 0], score, item):
                    _sink(items, scores, query, items.shape[1], item, score)
                    floor = scores[query, 0]


@kernel("items", "scores")
def _sort_heaps(items: np.ndarray, scores: np.ndarray) -> None:
    for query in range(len(items)):
        for last in range(items.shape[1] - 1, 0, -1):
            item, score = items[query, last], scores[query, last]
            items[query, last], scores[query, last] = items[query, 0], scores[query, 0]
            _sink(items, scores, query, last, item, score)
