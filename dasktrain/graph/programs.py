"""What the workers run for ``pregel`` and for PageRank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import kernel
from dasktrain.graph import messages
from dasktrain.graph.blocks import EdgeBlock
from dasktrain.graph.messages import Message, MessageBatch
from dasktrain.graph.rounds import Columns, Program, RowSelector, VertexShard


@dataclass(frozen=True)
class Pregel(Program):
    """Its columns are ``state`` and ``active``, and its loss is coefficients many vertices changed.

    If it is ``always_active``, every vertex sends until a round changes none.
    """

    message: Message
    combine: str
    function: Callable[[np.ndarray, np.ndarray], Any]
    senders: Sequence[int]
    default: Any = None
    always_active: bool = False

    def select_sender_states(self, vertices: VertexShard, pick: RowSelector) -> Any:
        state, active = pick(vertices.changing["state"]), pick(vertices.changing["active"])
        return (state if active.all() else state[active]), active

    def unpack_sender_states(self, message: Any) -> tuple[np.ndarray, ...]:
        values, active = message
        if len(values) == len(active):
            return message
        state = np.zeros((len(active), *values.shape[1:]), values.dtype)
        state[active] = values
        return state, active

    def send(
        self, block: EdgeBlock, end: int, table: tuple[np.ndarray, ...], pick: RowSelector
    ) -> list[MessageBatch]:
        if not (active := pick(table[1])).any():
            return []
        mask = None if active.all() else active
        return messages.send(block, end, pick(table[0]), mask, self.message, self.combine)

    def update(
        self,
        vertices: VertexShard,
        batches: list[MessageBatch],
        n_vertices: int,
        totals: dict[str, float],
    ) -> tuple[Columns, dict[str, float]]:
        state, active = vertices.changing["state"], np.full(n_vertices, self.always_active)
        batch = messages.combine(batches, n_vertices, self.combine)
        if self.default is not None and n_vertices:
            batch = _with_default(batch, np.asarray(self.default), n_vertices)
        n_changed = 0
        if batch is not None:
            old = state[batch.slots]
            is_flag = (old.dtype, self.message) == (bool, "copy") and self.combine != "sum"
            new, next_active = self._call(
                old.copy(), batch.values.astype(bool if is_flag else batch.values.dtype)
            )
            changed = (
                ((new != old) & ((new == new) | (old == old))).reshape(len(old), -1).any(axis=1)
            )
            state, n_changed = state.astype(np.result_type(state, new)), int(changed.sum())
            state[batch.slots] = new
            active[batch.slots] |= changed if next_active is None else next_active
        return {"state": state, "active": active}, {"loss": n_changed, "active": active.sum()}

    def _call(self, state: np.ndarray, message: np.ndarray) -> tuple[np.ndarray, Any]:
        result = self.function(state, message)
        new, next_active = (
            result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        )
        new = messages.require_rows(new, len(state), "update", "vertex")
        if new.shape != state.shape:
            raise ValueError(f"update turned a state of shape {state.shape} into {new.shape}.")
        if next_active is not None and not (
            (next_active := np.asarray(next_active)).dtype == bool
            and next_active.shape in ((), (len(state),))
        ):
            raise ValueError("The second value from update must be True or False for each vertex.")
        return new, next_active

    def is_finished(self, totals: dict[str, float]) -> bool:
        return not totals["loss" if self.always_active else "active"]


def _with_default(batch: MessageBatch | None, default: np.ndarray, n_rows: int) -> MessageBatch:
    if batch is not None and batch.values.shape[1:] != default.shape:
        raise ValueError(
            f"default must have a message's shape, {batch.values.shape[1:]}, not {default.shape}."
        )
    kind = default.dtype if batch is None else np.result_type(default, batch.values)
    values = np.full((n_rows, *default.shape), default, kind)
    if batch is not None:
        values[batch.slots] = batch.values
    return MessageBatch(np.arange(n_rows), values)


def take_message(_: np.ndarray, message: np.ndarray) -> np.ndarray:
    return message


def step_from(state: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """A state is a distance, the vertex before, and the vertex itself. Send the next two."""
    return np.column_stack([state[:, 0] + weight, state[:, 2]])


def take_shorter(state: np.ndarray, message: np.ndarray) -> np.ndarray:
    shorter = message[:, 0] < state[:, 0]
    state[shorter, :2] = message[shorter]
    return state


@dataclass(frozen=True)
class PageRank(Program):
    """Its column is ``rank``. Fixed are ``inverse_degree``, of the weight out, and any ``restart``.

    The loss is the sum of the changes, and ``dangling`` the rank of the vertices with no way out.
    """

    damping: float
    tol: float
    weighted: bool
    n_vertices: int

    def select_sender_states(self, vertices: VertexShard, pick: RowSelector) -> tuple[np.ndarray]:
        return (pick(vertices.changing["rank"]) * pick(vertices.fixed["inverse_degree"]),)

    def send(
        self, block: EdgeBlock, end: int, table: tuple[np.ndarray, ...], pick: RowSelector
    ) -> list[MessageBatch]:
        return [messages.sum_along(block, pick(table[0]), self.weighted)]

    def update(
        self,
        vertices: VertexShard,
        batches: list[MessageBatch],
        n_vertices: int,
        totals: dict[str, float],
    ) -> tuple[Columns, dict[str, float]]:
        sums = np.zeros(n_vertices)
        for batch in batches:
            sums[slice(None) if batch.slots is None else batch.slots] += batch.values
        restart = vertices.fixed.get("restart")
        jump = 1 - self.damping + self.damping * totals["dangling"]
        coefficients = (self.damping, jump / self.n_vertices if restart is None else jump)
        old, inverse_degree = vertices.changing["rank"], vertices.fixed["inverse_degree"]
        new = np.empty_like(old)
        change, dangling = _damp(old, sums, inverse_degree, restart, coefficients, new)
        return {"rank": new}, {"loss": change, "dangling": dangling}

    def is_finished(self, totals: dict[str, float]) -> bool:
        return totals["loss"] < self.tol


@kernel("ranks")
def _damp(
    old: np.ndarray,
    sums: np.ndarray,
    inverse_degree: np.ndarray,
    restart: np.ndarray | None,
    coefficients: tuple[float, float],
    ranks: np.ndarray,
) -> tuple[float, float]:
    (damping, jump), change, dangling = coefficients, 0.0, 0.0
    for i in range(len(ranks)):
        ranks[i] = damping * sums[i] + (jump if restart is None else jump * restart[i])
        change += abs(ranks[i] - old[i])
        dangling += ranks[i] * (inverse_degree[i] == 0)
    return change, dangling
