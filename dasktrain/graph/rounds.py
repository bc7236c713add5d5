"""The loop that every graph algorithm runs.

A round is one step with two exchanges. Each worker receives the state of the vertices that send
over its edges, and its blocks combine their messages. Those go to the shards of their receivers,
which update their state. Edges never move.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.graph.blocks import SOURCE, TARGET, EdgeBlock, get_slots
from dasktrain.graph.loading import STATE_BYTES, PartitionedGraph
from dasktrain.graph.messages import MessageBatch
from dasktrain.row_ranges import within
from dasktrain.runtime import IterationResult, RoutingTable, Scope, ShardedData, all_to_all

#: Arrays with a row for each vertex, by name.
Columns = dict[str, np.ndarray]
#: Takes some vertices' rows of an array.
RowSelector = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class VertexShard(Sized):
    """A shard's state. A round makes new ``changing`` columns, and passes the ``fixed`` ones on."""

    changing: Columns
    fixed: Columns


class Program:
    """What an algorithm does on the workers. ``totals`` are sums over the last round's vertices."""

    #: The ends of the edges whose vertices send.
    senders: Sequence[int] = (SOURCE,)

    def select_sender_states(self, vertices: VertexShard, pick: RowSelector) -> Any:
        """Return the message for a worker. ``pick`` takes the rows that its blocks need."""
        raise NotImplementedError

    def unpack_sender_states(self, message: Any) -> tuple[np.ndarray, ...]:
        """Return arrays with a row for each vertex that was picked."""
        return message

    def send(
        self, block: EdgeBlock, end: int, table: tuple[np.ndarray, ...], pick: RowSelector
    ) -> list[MessageBatch]:
        """``table`` has the arrays of all the worker's senders, and ``pick`` takes the block's."""
        raise NotImplementedError

    def update(
        self,
        vertices: VertexShard,
        batches: list[MessageBatch],
        n_vertices: int,
        totals: dict[str, float],
    ) -> tuple[Columns, dict[str, float]]:
        """Return the new changing columns, and this shard's totals: ``loss``, and any others."""
        raise NotImplementedError

    def is_finished(self, totals: dict[str, float]) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class GraphJob:
    """``start`` is in order of id. ``monitor(round, gather)`` is called after each round."""

    program: Program
    start: VertexShard
    totals: dict[str, float]
    max_iter: int | None = None
    monitor: Callable[[int, Callable[[], Columns]], None] | None = None


def iterate(
    job: GraphJob, depth: int, scope: Scope, graph: PartitionedGraph, state: dict[str, Any] | None
) -> Generator[IterationResult, None, tuple[Columns, dict[str, float]]]:
    """Yield a result for each round. Return the last columns, in order of id, and totals."""
    first = VertexShard(state["columns"], job.start.fixed) if state else job.start
    n_rounds, totals = (state["n_rounds"], state["totals"]) if state else (0, job.totals)
    routes = [_get_routes(scope, graph, end) for end in job.program.senders]
    vertices = _scatter_vertices(scope, graph, first)

    def gather() -> Columns:
        with scope.open_child_scope():
            changing = all_to_all(scope, _get_changing, vertices, inputs=[vertices])
            parts = scope.gather(changing.outputs[0])
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return {name: column.take(graph.slots, axis=0) for name, column in columns.items()}

    def take_snapshot() -> dict[str, Any]:
        return {"columns": gather(), "n_rounds": n_rounds, "totals": totals}

    while n_rounds < (job.max_iter or math.inf) and not job.program.is_finished(totals):
        updated, sums = _persist_round(scope, graph, routes, vertices, job.program, totals, depth)
        scope.release(vertices)
        vertices, n_rounds = updated, n_rounds + 1
        totals = dict(zip(totals, sums.tolist(), strict=True))
        if job.monitor is not None:
            job.monitor(n_rounds, gather)
        metrics = {name: value for name, value in totals.items() if name == "active"}
        yield IterationResult(totals["loss"], take_snapshot, metrics)
    return gather(), totals


def _get_routes(scope: Scope, graph: PartitionedGraph, end: int) -> Any:
    """Few algorithms send from the targets, so those routes last only for one job."""
    if end == SOURCE:
        return graph.source_routes
    get_rows, groups = partial(get_slots, TARGET), graph.source_routes.groups
    return RoutingTable.build_shared(scope, graph.blocks, get_rows, graph.starts, groups)


def _scatter_vertices(scope: Scope, graph: PartitionedGraph, vertices: VertexShard) -> ShardedData:
    indices = np.empty(len(graph.slots), np.intp)
    indices[graph.slots] = np.arange(len(indices))

    def select(columns: Columns, rows: np.ndarray) -> Columns:
        return {name: column[rows] for name, column in columns.items()}

    shards = [
        VertexShard(select(vertices.changing, rows), select(vertices.fixed, rows))
        for rows in np.split(indices, graph.starts[1:-1])
    ]
    return scope.scatter(shards, graph.blocks, recomputable=False)


def _persist_round(
    scope: Scope,
    graph: PartitionedGraph,
    routes: Sequence[Any],
    vertices: ShardedData,
    program: Program,
    totals: dict[str, float],
    depth: int,
) -> tuple[ShardedData, np.ndarray]:
    """Persist the next state, and return it with the new totals."""
    select, unpack = program.select_sender_states, program.unpack_sender_states
    receivers = [1 - end for end in program.senders]
    links = graph.links[receivers].any(axis=0)
    is_local = links.sum() == links.trace()  # every block's messages are for its own shard
    row_count = sum(end_routes.row_count for end_routes in routes)
    if not is_local:
        row_count += int(graph.slot_counts[receivers].sum())
    message_bytes = STATE_BYTES * row_count
    shuffle = partial(
        all_to_all,
        scope,
        placement=graph.blocks,
        sources=[end_routes.gather(select, vertices, unpack) for end_routes in routes],
        inputs=[*(end_routes.positions for end_routes in routes), graph.blocks, vertices],
        args=(program, graph.starts, totals),
        message_bytes=message_bytes,
        depth=depth,
    )
    if is_local:
        result = shuffle(_send_and_update)
    else:
        reply = (partial(_select_messages, graph.starts), _update)
        reply_bytes = 3 * message_bytes * (TARGET in program.senders)
        result = shuffle(_send, reply=reply, reply_links=links, reply_bytes=reply_bytes)
    return result.outputs[0], result.total


def _send(_: int, *args: Any) -> list[MessageBatch]:
    *tables_and_positions, block, _, program, _, _ = args
    count = len(program.senders)
    by_end = zip(program.senders, tables_and_positions, tables_and_positions[count:], strict=False)
    return [
        batch
        for end, table, positions in by_end
        for batch in program.send(block, end, table, partial(positions.pick, block=0))
    ]


def _select_messages(starts: np.ndarray, batches: list[MessageBatch], shard: int) -> list[Any]:
    span = range(*starts[shard : shard + 2].tolist())
    return [batch.select(within(batch.slots, starts, shard), span) for batch in batches]


def _update(shard: int, messages: list[list[MessageBatch]], *args: Any) -> tuple[Any, np.ndarray]:
    vertices, program, starts, totals = args[-4:]
    batches = [batch for message in messages for batch in message]
    n_vertices = int(starts[shard + 1] - starts[shard])
    columns, sums = program.update(vertices, batches, n_vertices, totals)
    return VertexShard(columns, vertices.fixed), np.array([sums[name] for name in totals], float)


def _send_and_update(shard: int, *args: Any) -> tuple[Any, np.ndarray]:
    starts = args[-2]
    return _update(shard, [_select_messages(starts, _send(shard, *args), shard)], *args)


def _get_changing(_: int, vertices: VertexShard) -> tuple[Columns, None]:
    return vertices.changing, None
