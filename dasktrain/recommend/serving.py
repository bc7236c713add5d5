"""Scores for pairs, and lists of the best items. The workers run most of this."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask import is_dask_collection

from dasktrain._blas import one_thread
from dasktrain._sizeof import Sized
from dasktrain._threads import count_local_threads
from dasktrain.buckets import Buckets, find_ranges
from dasktrain.inputs.collections import delayed_blocks, make_delayed_model
from dasktrain.inputs.ids import is_text
from dasktrain.inputs.pairs import Pairs
from dasktrain.recommend import blocks
from dasktrain.recommend.solving import Factors, score_pairs
from dasktrain.recommend.top import Catalogue

# A part of the answer takes about this many multiplications, and has at most this many rows.
_PART_WORK, _PART_ROWS, _MAX_PARTS = 2e10, 2_000_000, 512
# Chunks of the pairs to leave out are joined until cutting them up takes this many tasks.
_MAX_SLICE_TASKS = 10_000
_SMALL_WORK = 1e8


@dataclass(frozen=True)
class Scorer(Sized):
    """``typical`` is the factors of a user who is not among ``user_ids``."""

    user_ids: np.ndarray
    users: Factors
    item_ids: np.ndarray
    items: Factors
    typical: np.ndarray
    mean: float

    def __call__(self, pairs: Pairs) -> np.ndarray:
        rows = pairs.users.find(self.user_ids, "user")
        columns = pairs.items.find(self.item_ids, "item")
        return self.mean + score_pairs(self.users, rows, self.items, columns, self.typical)


@dataclass(frozen=True)
class Queries(Sized):
    """Whom to list items for. An item's score is its product with a vector, plus an offset.

    ``spelt`` says that the ids are text that stands for the model's integers.
    """

    ids: np.ndarray
    vectors: np.ndarray
    offsets: np.ndarray
    spelt: bool = False

    def __getitem__(self, rows: slice) -> Queries:
        return Queries(self.ids[rows], self.vectors[rows], self.offsets[rows])


@dataclass(frozen=True)
class _ItemIndex(Sized):
    ids: np.ndarray
    catalogue: Catalogue
    k: int
    columns: Sequence[str]


@dataclass(frozen=True)
class _PairNumbering(Sized):
    """Numbers pairs: ``ranks`` has the query of each of the sorted ``user_ids``, and then -1."""

    user_ids: np.ndarray
    ranks: np.ndarray
    item_ids: np.ndarray
    item_rows: np.ndarray
    starts: np.ndarray
    spelt: bool

    @classmethod
    def build(cls, queries: Queries, index: _ItemIndex, starts: np.ndarray) -> _PairNumbering:
        order = np.argsort(queries.ids, kind="stable")
        users = (queries.ids[order], np.append(order, -1).astype(np.int32))
        return cls(*users, index.ids, index.catalogue.places(), starts, queries.spelt)

    def sort_by_part(self, *chunks: Any) -> Buckets:
        """Return the pairs that matter, by the part of the answer that they bear on."""
        entries = np.concatenate([self._make_entries(Pairs.of(chunk)) for chunk in chunks])
        parts = find_ranges(self.starts, entries["row"])
        return Buckets.sort(entries, parts, len(self.starts) - 1)

    def _make_entries(self, pairs: Pairs) -> np.ndarray:
        users = pairs.users.as_text() if self.spelt else pairs.users
        rows = self.ranks[users.find(self.user_ids, "user")]
        return blocks.make_entries(
            rows, self.item_rows[pairs.items.find(self.item_ids, "item")], 0.0
        )


def list_best(
    queries: Queries,
    item_ids: np.ndarray,
    vectors: np.ndarray,
    k: int,
    exclude: Any,
    columns: Sequence[str],
    *,
    lazy: bool,
) -> Any:
    """Return a frame of each query's best ``k`` items, without the pairs in ``exclude``."""
    n_queries = len(queries.ids)
    index = _ItemIndex(item_ids, Catalogue.of(vectors, n_queries), min(k, len(item_ids)), columns)
    starts = _split_queries(n_queries, vectors.size, index.k, lazy)
    is_inline = len(starts) == 2 and not lazy  # a graph would take longer than a few queries do
    delay = _return_unchanged if is_inline else dask.delayed
    # As a task of its own, a value goes once to each worker that needs it.
    share = make_delayed_model if lazy else delay if is_inline else _delay_value
    excluded = []
    if exclude is not None:
        numbering = share(_PairNumbering.build(queries, index, starts))
        groups = _group_chunks(exclude, len(starts) - 1, share)
        excluded = [delay(_PairNumbering.sort_by_part)(numbering, *group) for group in groups]
    shared = share(index), share(queries)
    parts = [
        delay(_list_part)(
            *shared, *span, *(delay(_copy_bucket)(buckets, i) for buckets in excluded)
        )
        for i, span in enumerate(pairwise(starts.tolist()))
    ]
    if is_inline:
        return parts[0]
    if lazy:
        import dask.dataframe as dd

        meta = _list_part(index, queries, 0, 1).iloc[:0]
        return dd.from_delayed(parts, meta=meta, verify_meta=False)
    return pd.concat(dask.compute(*parts, scheduler="threads"), ignore_index=True)


def _split_queries(n_queries: int, n_products: int, k: int, lazy: bool) -> np.ndarray:
    work, n_threads = n_queries * n_products, count_local_threads()
    n_parts = max(min(_MAX_PARTS, work / _PART_WORK), n_queries * k / _PART_ROWS, 1)
    if lazy or work > _SMALL_WORK:
        n_parts = n_threads * math.ceil(n_parts / n_threads)
    n_parts = max(1, min(math.ceil(n_parts), n_queries))
    return np.arange(n_parts + 1) * n_queries // n_parts


def _return_unchanged(value: Any) -> Any:
    return value


def _delay_value(value: Any) -> Any:
    return dask.delayed(value, traverse=False)


def _group_chunks(exclude: Any, n_parts: int, share: Callable[[Any], Any]) -> list[list[Any]]:
    """Return the chunks of ``exclude``, in groups that one task sorts by part of the result."""
    if is_dask_collection(exclude):
        chunks = delayed_blocks(exclude)
    elif (n_chunks := min(n_parts, count_local_threads())) == 1:
        chunks = [share(exclude)]
    else:
        rows = getattr(exclude, "iloc", exclude)
        offsets = np.linspace(0, len(exclude), n_chunks + 1, dtype=int)
        chunks = [share(rows[start:stop]) for start, stop in pairwise(offsets)]
    size = math.ceil(len(chunks) * (n_parts + 1) / _MAX_SLICE_TASKS)
    return [chunks[i : i + size] for i in range(0, len(chunks), size)]


def _copy_bucket(buckets: Buckets, part: int) -> np.ndarray:
    return buckets.take(part).copy()  # a view would keep all the buckets in memory, uncounted


def _list_part(
    index: _ItemIndex, queries: Queries, first: int, stop: int, *excluded: np.ndarray
) -> pd.DataFrame:
    queries = queries[first:stop]
    entries = np.concatenate([np.empty(0, blocks.ENTRY), *excluded])
    seen = blocks.sort_by_row(entries, first, len(queries.ids), len(index.ids))
    with one_thread():
        items, scores = index.catalogue.best(
            queries.vectors, Buckets(seen.rows["column"].copy(), seen.edges), index.k
        )
    rows, ranks = np.nonzero(items >= 0)
    values = (
        _make_id_column(queries.ids, rows),
        _make_id_column(index.ids, items[rows, ranks]),
        queries.offsets[rows] + scores[rows, ranks],
    )
    return pd.DataFrame(dict(zip(index.columns, values, strict=True)), copy=False)


def _make_id_column(ids: np.ndarray, rows: np.ndarray) -> pd.Series:
    return pd.Series(ids[rows], dtype=str if is_text(ids) else ids.dtype)
