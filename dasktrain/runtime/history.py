"""What a fit measured, as plain numbers. ``dasktrain.report`` presents them."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dasktrain.runtime.executor import Worker
from dasktrain.runtime.meter import FIGURES, Reading

#: The columns of ``History.levels``.
LEVEL_COLUMNS = ("round", "level", *FIGURES)


class Round(dict[str, Any]):
    """One round's record, whose fields read as keys or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass
class History:
    """``rounds`` has a column of floats for each field; ``levels`` is a table, row after row."""

    name: str
    device: str = "cpu"
    device_reason: str | None = None
    #: Rows of ``GPU_COLUMNS``, if the fit looked for GPUs.
    gpus: list[Any] = field(default_factory=list)
    engine: str = "threads"
    solver: str | None = None
    solver_reason: str | None = None
    n_workers: int = 0
    n_threads: int = 0
    memory_bytes: int | None = None
    n_rows: int = 0
    #: What ``n_rows`` counts.
    unit: str = "row"
    n_shards: int = 0
    depth: int = 0
    data_bytes: int = 0
    spilled_bytes: int = 0
    #: The memory, of each worker or else of the machine, that would have held what was spilled.
    needed_bytes: int = 0
    #: What passed between processes outside the rounds: to load and move shards, and as state
    #: that the client gathered, for snapshots and at the end.
    load_bytes: int = 0
    snapshot_bytes: int = 0
    seconds: float = 0.0
    #: Gathering and writing checkpoints.
    checkpoint_seconds: float = 0.0
    #: The time that the shards' tasks would have saved, had they been of equal length.
    skew_seconds: float = 0.0
    load_seconds: float = 0.0
    recovery_seconds: float = 0.0
    n_recoveries: int = -1  # the first attempt is not one
    resumed_from: int = 0
    rounds: dict[str, Any] = field(default_factory=dict)
    levels: Any = field(default_factory=lambda: array("d"))

    def note_workers(self, workers: Sequence[Worker], remote: bool) -> None:
        self.engine = "cluster" if remote else "threads"
        self.n_workers = len(workers) if remote else 0
        self.n_threads = sum(worker.n_threads for worker in workers)
        limits = [worker.memory_bytes for worker in workers if worker.memory_bytes]
        self.memory_bytes = sum(limits) if len(limits) == len(workers) else None

    def add(
        self, number: int, loss: float, extras: dict[str, float], reading: Reading, n_threads: int
    ) -> Round:
        record = Round(
            round=number,
            seconds=reading.seconds,
            loss=loss,
            bytes_moved=reading.bytes_moved,
            cores_busy=min(1.0, reading.task_seconds / max(reading.seconds * n_threads, 1e-9)),
            unattributed=reading.unattributed,
            memory_bytes=reading.memory_bytes,
            **extras,
        )
        self.skew_seconds += reading.skew_seconds
        self.depth = max([self.depth, *reading.levels])
        for name, value in record.items():
            self.rounds.setdefault(name, array("d")).append(value)
        for level, figures in reading.levels.items():
            self.levels.extend((number, level, *figures))
        return record
