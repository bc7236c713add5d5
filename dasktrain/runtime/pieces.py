"""Read users' chunks once, convert them, and take their measure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from dask.task_spec import List, Task, TaskRef

from dasktrain._sizeof import Sized
from dasktrain.hashing import UNSTABLE, digest
from dasktrain.runtime.dask_compat import build_joint_graph
from dasktrain.runtime.placement import require_memory
from dasktrain.runtime.probe import current_worker, get_address
from dasktrain.runtime.scope import Scope
from dasktrain.runtime.sharded import Call, ShardedData


@dataclass(frozen=True)
class Field:
    """One input, such as ``X`` or ``y``: a Dask array, frame or Series, or a value in memory.

    ``convert`` checks a chunk and returns a NumPy array or a ``Matrix``. It gets a list where an
    array's columns are split over chunks. ``note`` says what the client must know of the result.
    """

    name: str
    data: Any
    convert: Callable[[Any], Any]
    note: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Measure:
    """What the client knows of one converted chunk."""

    n_rows: int
    n_bytes: int
    digest: str
    note: Any
    worker: str | None


@dataclass(frozen=True)
class Piece(Sized):
    """The converted chunks of several fields. One task makes them, so rows keep their labels."""

    values: tuple[Any, ...]
    measures: tuple[Measure, ...]


@dataclass(frozen=True)
class Reading:
    """Fields that have been read, with the measures of each piece.

    ``resident`` input was in the workers' memory already. If ``held`` is None, ``calls`` run again.
    """

    fields: list[Field]
    calls: list[Call]
    base: HighLevelGraph
    held: ShardedData | None
    measures: list[tuple[Measure, ...]]
    resident: bool

    def piece(self, index: int) -> Any:
        """Return what gives a task one of the pieces."""
        return Task(None, *self.calls[index]) if self.held is None else self.held.ref(index)


def make_piece(recipes: Sequence[tuple[Any, Any]], chunks: Sequence[Any]) -> Piece:
    values, measures, worker = [], [], current_worker()
    for (convert, note), chunk in zip(recipes, chunks, strict=True):
        values.append(value := convert(chunk))
        facts = (len(value), sizeof(value), digest(value), note and note(value))
        measures.append(Measure(*facts, worker and get_address(worker)))
    return Piece(tuple(values), tuple(measures))


def _unless_over(n_bytes: float, piece: Piece) -> Piece:
    return piece if sum(m.n_bytes for m in piece.measures) <= n_bytes else Piece((), piece.measures)


def read_lazy(scope: Scope, fields: Sequence[Field], *, spill: bool = True) -> list[Reading]:
    """Compute Dask collections, all in one graph. Those with as many chunks share their pieces.

    Unless they may ``spill``, pieces that do not fit in memory are measured and then dropped.
    """
    groups: dict[int, list[Field]] = defaultdict(list)
    for field in fields:
        data = field.data
        groups[data.numblocks[0] if isinstance(data, da.Array) else data.npartitions].append(field)
        _require_small_chunks(scope, field)
    base, chunks = _graph(list(groups.values()))
    resident = scope.executor.remote and all(_is_persisted(field.data) for field in fields)
    # Pieces of persisted input share its memory. Held, they are counted twice and may spill.
    room = scope.memory_budget_bytes / 2
    hold = not resident or sum(field.data.nbytes for field in fields) < room
    largest = math.inf if spill or resident else room / max(groups)
    calls, tasks, held = [], [], []
    for group, rows in zip(groups.values(), chunks, strict=True):
        name, recipes = scope.name("piece"), [(field.convert, field.note) for field in group]
        calls.append([(make_piece, recipes, row) for row in rows])
        made = [Task(None, *call) for call in calls[-1]]
        tasks += [Task((name, i), _unless_over, largest, task) for i, task in enumerate(made)]
        held.append(scope.track_keys([task.key for task in tasks[-len(rows) :]]))
    name = scope.name("measure")
    metadata = [Task((name, i), getattr, task.ref(), "measures") for i, task in enumerate(tasks)]
    # With one output for each chunk, Dask orders chunks that share a task in quadratic time.
    measured = scope.persist(
        "measures",
        [(list, List(*(task.ref() for task in metadata)))],
        base=base,
        helpers=[*tasks, *metadata],
        keep=[task.key for task in tasks] if hold else [],
    )
    (measures,) = scope.gather(measured)
    scope.release(measured)
    if not (hold := hold and all(sum(m.n_bytes for m in each) <= largest for each in measures)):
        scope.release(*held)
    found = iter(measures)
    return [
        Reading(group, own, base, parts if hold else None, [next(found) for _ in own], resident)
        for group, own, parts in zip(groups.values(), calls, held, strict=True)
    ]


def _require_small_chunks(scope: Scope, field: Field) -> None:
    """Only a dense array's chunks have a size before they are computed."""
    data, n_bytes = field.data, 0
    if isinstance(data, da.Array) and type(meta_from_array(data)) is np.ndarray:
        n_bytes = max(data.chunks[0]) * math.prod(data.shape[1:]) * data.dtype.itemsize
    what, known = f"a chunk of {field.name}", 0 if math.isnan(n_bytes) else n_bytes
    require_memory(scope.executor.workers, what, known, 1, "use smaller chunks")


def checked(piece: Piece, slot: int, expected: str) -> Any:
    """Return one field of a piece, which must have the digest that it had when first read."""
    if piece.measures[slot].digest != expected:
        raise ValueError(UNSTABLE)
    return piece.values[slot]


def _graph(groups: list[list[Field]]) -> tuple[HighLevelGraph, list[list[Any]]]:
    """Return one graph for all the fields, and each group's list of chunks for each piece."""
    inputs = [field.data for group in groups for field in group]
    graph, refs = build_joint_graph(inputs, single_use=True)
    remaining = iter(refs)
    return graph, [
        [List(*row) for row in zip(*islice(remaining, len(group)), strict=True)] for group in groups
    ]


def _is_persisted(data: Any) -> bool:
    if not isinstance(data, da.Array) or len(data.dask.layers) > 1:
        return False
    return all(isinstance(value, TaskRef) for value in data.dask.values())  # futures
