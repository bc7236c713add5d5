"""Make the messages of a block's edges, and combine those for each vertex."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dasktrain._jit import helper, kernel, prefetch, unsigned
from dasktrain._sizeof import Sized
from dasktrain.buckets import Buckets
from dasktrain.graph.blocks import SOURCE, EdgeBlock

#: These are made and combined in one pass, with no array of messages. So is "plus_one".
NAMED = ("copy", "times_weight", "plus_weight")
#: "least" takes the whole row whose first column is least.
_FOLDS = ("sum", "min", "max", "least")
_BATCH_EDGES, _AHEAD = 2**19, 48

Message = str | Callable[[np.ndarray, np.ndarray], Any]


@dataclass(frozen=True)
class MessageBatch(Sized):
    """Messages for increasing ``slots``. For the mode, each value has a row and a count.

    Once selected for a shard, slots count from its first vertex, and None is all its vertices.
    """

    slots: Any
    values: np.ndarray
    counts: np.ndarray | None = None

    def select(self, rows: slice, span: range) -> MessageBatch:
        """Return the messages at ``rows``, which are those for a shard's ``span`` of slots."""
        if self.counts is None and rows.stop - rows.start == len(span):
            return MessageBatch(None, self.values[rows])
        counts = None if self.counts is None else self.counts[rows]
        return MessageBatch(self.slots[rows] - span.start, self.values[rows], counts)


def send(
    block: EdgeBlock,
    end: int,
    state: np.ndarray,
    active: np.ndarray | None,
    message: Message,
    combiner: str,
) -> list[MessageBatch]:
    """Return the messages from the ``active`` vertices, or all, at one ``end`` of the edges."""
    slots, weights = (
        block.slots[1 - end],
        None if message in ("copy", "plus_one") else block.weights,
    )
    if isinstance(message, str) and combiner != "mode" and state.ndim == 1:
        state = _widen(state, weights)
        out, rows = np.empty(len(slots), state.dtype), (block.indptr, block.sources, weights)
        plus = message.startswith("plus")
        if active is None and (end, combiner) == (SOURCE, "sum") and not plus:
            _pull_sums(*rows, state, out)
            has_message = block.indptr[1:] > block.indptr[:-1]
        else:
            has_message, active = (
                np.zeros(len(slots), bool),
                np.ones(len(state), bool) if active is None else active,
            )
            plan = (end == SOURCE, plus, _FOLDS.index(combiner))
            _send_named(*rows, state, active, plan, out, has_message)
        return [MessageBatch(slots[has_message], out[has_message])]
    edge_messages = _make_edge_messages(block, end, state, active, message)
    if combiner == "mode":
        vote_batches = (
            _count_votes(receivers, values, None, len(slots)) for receivers, values in edge_messages
        )
        return [MessageBatch(slots[b.slots], b.values, b.counts) for b in vote_batches]
    return [
        MessageBatch(slots[b.slots], b.values) for b in _fold(edge_messages, len(slots), combiner)
    ]


def sum_along(block: EdgeBlock, state: np.ndarray, weighted: bool) -> MessageBatch:
    """As ``send``, for a sum from every source. Targets with no edge get a zero."""
    out = np.empty(len(block.indptr) - 1)
    _pull_sums(block.indptr, block.sources, block.weights if weighted else None, state, out)
    return MessageBatch(block.slots[1 - SOURCE], out)


def combine(batches: Sequence[MessageBatch], n_vertices: int, combiner: str) -> MessageBatch | None:
    """Return one message for each of a shard's vertices that has any, by its row there."""
    batches = [
        MessageBatch(np.arange(n_vertices, dtype=np.int32), batch.values)
        if batch.slots is None
        else batch
        for batch in batches
        if len(batch.values)
    ]
    if not batches or (len(batches) == 1 and combiner != "mode"):
        return batches[0] if batches else None
    if combiner != "mode":
        return _fold(((batch.slots, batch.values) for batch in batches), n_vertices, combiner)[0]
    rows, values, counts = map(
        np.concatenate, zip(*(vars(m).values() for m in batches), strict=True)
    )
    votes: Any = _count_votes(rows, values, counts, n_vertices)
    firsts = np.flatnonzero(np.diff(votes.slots, prepend=-1))
    max_counts = np.maximum.reduceat(votes.counts, firsts).repeat(
        np.diff(firsts, append=len(votes.slots))
    )
    tied = np.where(votes.counts == max_counts, votes.values, votes.values.max())
    return MessageBatch(votes.slots[firsts], np.minimum.reduceat(tied, firsts))


def _widen(values: np.ndarray, other: np.ndarray | None = None) -> np.ndarray:
    is_integer = values.dtype.kind in "biu" and other is None
    return np.ascontiguousarray(values, np.int64 if is_integer else np.float64)


def _make_edge_messages(
    block: EdgeBlock, end: int, state: np.ndarray, active: np.ndarray | None, message: Message
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield receivers and their messages, for a run of edges at a time."""
    for start in range(0, len(block.sources), _BATCH_EDGES):
        stop = min(start + _BATCH_EDGES, len(block.sources))
        ends = block.get_ends(start, stop)
        active_edges = slice(None) if active is None else np.flatnonzero(active.take(ends[end]))
        if not len(senders := ends[end][active_edges]):
            continue
        weights = (
            np.ones(len(senders))
            if block.weights is None
            else block.weights[start:stop][active_edges].copy()
        )
        values = state.take(senders, axis=0)
        if not isinstance(message, str):
            values = require_rows(message(values, weights), len(senders), "message", "edge")
        elif message != "copy":
            values = (values.T * weights if message == "times_weight" else values.T + weights).T
        yield ends[1 - end][active_edges], _widen(values)


def has_rows(values: np.ndarray, n_rows: int) -> bool:
    return values.dtype.kind in "biuf" and 1 <= values.ndim <= 2 and len(values) == n_rows


def require_rows(values: Any, n_rows: int, function: str, unit: str) -> np.ndarray:
    values = np.full(n_rows, values) if np.isscalar(values) else np.asarray(values)
    if not has_rows(values, n_rows):
        raise ValueError(
            f"{function} must return a number, or a row of numbers, for each {unit}. Given "
            f"{n_rows:,}, it returned an array of {values.dtype} with shape {values.shape}."
        )
    return values


def _fold(
    messages: Iterator[tuple[np.ndarray, np.ndarray]], n_rows: int, combiner: str
) -> list[MessageBatch]:
    out, has_message = None, np.zeros(n_rows, bool)
    for rows, values in messages:
        if out is None:
            out = np.zeros((n_rows, *values.shape[1:]), values.dtype)
        out = out.astype(np.result_type(out, values), copy=False)
        values = np.ascontiguousarray(values, out.dtype).reshape(len(rows), -1)
        _fold_rows(rows, values, _FOLDS.index(combiner), out.reshape(n_rows, -1), has_message)
    return (
        []
        if out is None
        else [MessageBatch(np.flatnonzero(has_message).astype(np.int32), out[has_message])]
    )


def _count_votes(
    rows: np.ndarray, values: np.ndarray, counts: np.ndarray | None, n_rows: int
) -> MessageBatch:
    if values.ndim > 1:
        raise ValueError("combine='mode' needs messages that are single numbers, and not rows.")
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    votes = np.empty(len(rows), [("code", np.int64), ("count", np.int64)])
    votes["code"], votes["count"] = codes, 1 if counts is None else counts
    by_row, voters = Buckets.sort(votes, rows, n_rows), np.empty(len(rows), np.int32)
    n = _add_votes(by_row.edges, np.zeros(len(distinct), np.int64), by_row.rows, voters)
    return MessageBatch(
        voters[:n], distinct[by_row.rows["code"][:n]], by_row.rows["count"][:n].copy()
    )


@kernel("totals", "votes", "voters")
def _add_votes(edges: np.ndarray, totals: np.ndarray, votes: np.ndarray, voters: np.ndarray) -> int:
    n = 0
    for row in range(len(edges) - 1):
        for at in range(edges[row], edges[row + 1]):
            totals[votes[at].code] += votes[at].count
        for at in range(edges[row], edges[row + 1]):
            code = votes[at].code
            if totals[code]:
                voters[n], votes[n].code, votes[n].count = row, code, totals[code]
                n, totals[code] = n + 1, 0
    return n


@helper
def _merge(old: Any, new: Any, combiner: Any) -> Any:
    return (
        old + new
        if combiner == 0
        else np.minimum(old, new)
        if combiner == 1
        else np.maximum(old, new)
    )


@kernel("out", "has_message")
def _fold_rows(
    rows: np.ndarray, values: np.ndarray, combiner: int, out: np.ndarray, has_message: np.ndarray
) -> None:
    for i in range(len(rows)):
        row = unsigned(rows[i])
        replaces = not has_message[row] or (combiner == 3 and values[i, 0] < out[row, 0])
        for k in range(values.shape[1] if replaces or combiner != 3 else 0):
            out[row, k] = values[i, k] if replaces else _merge(out[row, k], values[i, k], combiner)
        has_message[row] = True


@kernel("out", "has_message")
def _send_named(
    indptr: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray | None,
    state: np.ndarray,
    active: np.ndarray,
    plan: tuple[bool, bool, int],
    out: np.ndarray,
    has_message: np.ndarray,
) -> None:
    along, plus, combiner = plan
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1] if along or active[row] else 0):
            source, target = unsigned(sources[unsigned(at)]), unsigned(row)
            sender, receiver = (source, target) if along else (target, source)
            if active[sender]:
                if weights is None:
                    value = state[sender] + np.int64(plus)
                else:
                    weight = weights[unsigned(at)]
                    value = state[sender] + weight if plus else state[sender] * weight
                out[receiver] = (
                    _merge(out[receiver], value, combiner) if has_message[receiver] else value
                )
                has_message[receiver] = True


@kernel("out")
def _pull_sums(
    indptr: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray | None,
    state: np.ndarray,
    out: np.ndarray,
) -> None:
    last = len(sources) - 1
    for row in range(len(out)):
        total = out.dtype.type(0)
        for at in range(indptr[row], indptr[row + 1]):
            prefetch(state, sources[unsigned(min(at + _AHEAD, last))])
            value = state[unsigned(sources[unsigned(at)])]
            total += value if weights is None else value * weights[unsigned(at)]
        out[row] = total
