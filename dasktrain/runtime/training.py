"""The round loop: recovery, snapshots, callbacks, progress and timing, for every algorithm.

An algorithm is a generator, ``algorithm(scope, data, state)``. It starts from ``state``, or from
nothing if that is None, and yields an ``IterationResult`` for each round. It may change its state
in place, provided that the state is the last one yielded whenever it calls the runtime: those calls
are where faults and Ctrl-C arrive.

State that lives on the workers is yielded as a function that gathers it. That is called only when a
snapshot is due, when a worker retires, or when an exception ends a fit that has a checkpoint.
"""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

from dasktrain.errors import WorkerLostError
from dasktrain.runtime.cached import CachedDataset
from dasktrain.runtime.device import Devices, Wish
from dasktrain.runtime.history import History, Round
from dasktrain.runtime.interrupts import interruptible, interrupts_held, tidy_termination
from dasktrain.runtime.placement import count_memory
from dasktrain.runtime.probe import timing_collections
from dasktrain.runtime.progress import Display, logger
from dasktrain.runtime.recovery import retry_on_worker_loss
from dasktrain.runtime.scope import Scope, open_scope
from dasktrain.runtime.sharded import ShardedData
from dasktrain.runtime.snapshot import Checkpoint, Snapshot, SnapshotSchedule
from dasktrain.runtime.traffic import Traffic
from dasktrain.urls import is_redacted

_SETTLE_SECONDS = 1.0


class Held(Protocol):
    """What the report says of the data on the workers. ``Shards`` is one."""

    @property
    def n_rows(self) -> int: ...
    @property
    def n_shards(self) -> int: ...
    @property
    def stored(self) -> list[tuple[ShardedData, list[int]]]:
        """Each sharded value, with the bytes of its shards."""


class Loaded(Protocol):
    """What an algorithm trains on: its main shards, and a digest of all its input."""

    @property
    def shards(self) -> Held: ...
    @property
    def fingerprint(self) -> str: ...


_Data = TypeVar("_Data", bound=Loaded)
_Result = TypeVar("_Result")
_State = dict[str, Any] | Callable[[], dict[str, Any]] | None


@dataclass(frozen=True)
class IterationResult:
    """A finished round, or the ``fraction`` of one. ``state`` is None if there is no snapshot.

    ``metrics`` are more columns for the round's record, and ``metadata`` is fields of ``History``.
    """

    loss: float
    state: _State
    metrics: dict[str, float] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    fraction: float = 1.0


@dataclass(frozen=True)
class Job(Generic[_Data, _Result]):
    """What to run. ``load`` is called again if a fault destroys the data for good.

    ``settings`` describes all, besides the data, that decides the result: it keys the checkpoint.
    ``prepare`` follows each ``load``, for work that depends on the state being resumed, if any.
    That is also where a family that has GPU kernels calls ``scope.devices.choose``.
    """

    name: str
    load: Callable[[Scope], _Data]
    algorithm: Callable[
        [Scope, _Data, dict[str, Any] | None], Generator[IterationResult, None, _Result]
    ]
    settings: str = ""
    max_rounds: int | None = None
    callback: Callable[[Round], object] | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    verbose: bool | None = None
    prepare: Callable[[Scope, _Data, dict[str, Any] | None], _Data] | None = None
    wish: Wish = field(default_factory=Wish)


def run_training_loop(
    name: str,
    load: Callable[[Scope], _Data] | CachedDataset[_Data],
    algorithm: Callable[[Scope, _Data, Any], Generator[IterationResult, None, _Result]],
    **options: Any,
) -> tuple[_Result, History]:
    """Run an algorithm on the active client. Return its result, and the measurements.

    ``options`` are the other fields of ``Job``. A ``CachedDataset`` is left on the workers.
    """
    resident = load if isinstance(load, CachedDataset) else None
    job = Job(name, load.get if isinstance(load, CachedDataset) else load, algorithm, **options)
    if job.checkpoint_dir is not None and is_redacted(job.checkpoint_dir):
        warnings.warn(
            f"This fit writes no checkpoints: checkpoint_dir is {job.checkpoint_dir!r}, as a saved "
            "model holds no credentials. Restore the URL with set_params(checkpoint_dir=...).",
            stacklevel=2,
        )
        job = replace(job, checkpoint_dir=None)
    opened = open_scope() if resident is None else resident.open()
    with nullcontext() if job.checkpoint_dir is None else tidy_termination():
        run = None
        try:
            with (
                interrupts_held(),
                timing_collections(),
                opened as scope,
                closing(Display(job.name, job.max_rounds, job.verbose)) as display,
            ):
                run = _Run(job, scope, display, resident is not None)
                result = run.finish()
        except BaseException:  # which may be a signal that was held to the very end
            if run is not None and run.checkpoint:
                with interrupts_held():
                    run.checkpoint.write(run.snapshot)
            raise
        if run.checkpoint:
            run.checkpoint.remove()
        return result, run.history


class _Run(Generic[_Data, _Result]):
    """What outlives a fault: the data if it can, the snapshot, and the records so far."""

    def __init__(
        self, job: Job[_Data, _Result], scope: Scope, display: Display, resident: bool
    ) -> None:
        self.job, self.scope, self.display, self._resident = job, scope, display, resident
        self.history = History(job.name)
        scope.traffic = Traffic(scope.executor)  # a resident scope has had other jobs
        scope.devices = Devices(scope.executor, job.wish)
        self.checkpoint: Checkpoint | None = None
        self.n_rounds_reported = 0
        self.progress = 0.0
        self.snapshot = Snapshot()
        self._snapshot_progress = 0.0
        #: The last state yielded, with its round count and progress, until it is the snapshot.
        self._pending: tuple[_State, int, float] | None = None
        self._schedule = SnapshotSchedule()
        self._data: _Data | None = None
        self._started = self._last_result = time.time()

    def finish(self) -> _Result:
        self.scope.devices.check()
        self.history.load_seconds = time.time() - self._started
        # A replayed round is progress too, once a snapshot keeps the next fault from undoing it.
        return retry_on_worker_loss(
            self.scope, self._attempt, lambda: self.progress + self._snapshot_progress
        )

    def _attempt(self) -> _Result:
        self.history.n_recoveries += 1
        if self.history.n_recoveries:
            self._schedule.record_fault()
            self.history.recovery_seconds += time.time() - self._last_result
        self._last_result = time.time()
        with self.scope.traffic.loading():
            data = self._load()
        self._check_memory(data)
        with self.scope.open_child_scope():
            try:
                result = self._iterate(data)
            except BaseException as error:
                if type(error) is WorkerLostError and self._pending:
                    with suppress(WorkerLostError):  # only a retired worker's state is still there
                        self.scope.rebalance_shards(state_only=True)
                        self._take_snapshot()
                elif self.checkpoint and not isinstance(error, WorkerLostError):
                    with suppress(Exception):  # the last snapshot stands
                        self._take_snapshot()
                raise
            finally:
                self._pending = None
        self._check_memory(data)
        self.history.load_bytes = self.scope.traffic.load_bytes
        self.history.snapshot_bytes = self.scope.traffic.state_bytes
        self.history.seconds = time.time() - self._started
        return result

    def _load(self) -> _Data:
        start = time.time()
        if self._data is not None and not self._resident and self.scope.is_intact():
            self.scope.rebalance_shards()
        else:
            self._data = None
            if not self._resident:
                self.scope.clear()
            loaded = self.job.load(self.scope)
            self._open_checkpoint(loaded.fingerprint)
            prepare = self.job.prepare
            self._data = prepare(self.scope, loaded, self.snapshot.state) if prepare else loaded
        data, history = self._data, self.history
        self._last_result = time.time()
        history.load_seconds += self._last_result - start
        history.n_rows, history.n_shards = data.shards.n_rows, data.shards.n_shards
        history.data_bytes = sum(sum(sizes) for _, sizes in data.shards.stored)
        devices = self.scope.devices
        history.device = "cuda" if devices.gpus else "cpu"
        history.device_reason, history.gpus = devices.reason, devices.table

        self.display.loaded()
        return data

    def _open_checkpoint(self, fingerprint: str) -> None:
        if self.job.checkpoint_dir is not None and self.checkpoint is None:
            identity = f"{self.job.name} {self.job.settings} {fingerprint}"
            self.checkpoint = Checkpoint(self.job.checkpoint_dir, identity)
            self.snapshot = self.checkpoint.read()
            self.history.resumed_from = self.n_rounds_reported = self.snapshot.n_rounds
            self._advance(self.n_rounds_reported)
            if self.snapshot.state is not None:
                logger.info("%s: resuming after round %d", self.job.name, self.n_rounds_reported)

    def _check_memory(self, data: _Data) -> None:
        spilled = sum(self.scope.measure_spill(*pair) for pair in data.shards.stored)
        self.history.spilled_bytes = max(self.history.spilled_bytes, spilled)
        scope, executor = self.scope, self.scope.executor
        self.history.note_workers(executor.workers, executor.remote)
        if spilled:
            # Data that had room was crowded out, by the user's own or by a bundle's other half.
            budget = scope.memory_budget_bytes
            room = scope.requested_bytes if scope.requested_bytes > budget else budget + spilled
            self.history.needed_bytes = count_memory(room, executor.workers, executor.remote)
        self.scope.meter.spilling = spilled > 0

    def _iterate(self, data: _Data) -> _Result:
        number, settled = self.snapshot.n_rounds, time.monotonic()
        with closing(self.job.algorithm(self.scope, data, self.snapshot.state)) as steps:
            is_round_end = True
            while True:
                if is_round_end:
                    self.scope.meter.restart()
                if time.monotonic() - settled > _SETTLE_SECONDS:
                    self.scope.rebalance_shards()
                    settled = time.monotonic()
                try:
                    step = next(steps)
                except StopIteration as end:
                    return end.value
                number += (is_round_end := step.fraction == 1)
                progress = number + step.fraction % 1
                if step.state is not None:
                    self._pending = step.state, number, progress
                if isinstance(step.state, dict):
                    self._take_snapshot()
                if not is_round_end:
                    self._advance(progress)
                else:
                    vars(self.history).update(step.metadata)
                    if number > self.n_rounds_reported:  # and not a round replayed after a fault
                        self._report(number, step)
                if self.checkpoint and self.checkpoint.is_due():
                    self._save(self.checkpoint)
                elif self._schedule.is_due():
                    self._take_snapshot()

    def _take_snapshot(self) -> None:
        if self._pending is not None:
            start, (state, number, progress) = time.monotonic(), self._pending
            self.snapshot = Snapshot(number, state() if callable(state) else state)
            self._snapshot_progress, self._pending = progress, None
            self._schedule.record_snapshot(time.monotonic() - start)

    def _save(self, checkpoint: Checkpoint) -> None:
        logger.debug("%s: gathering a checkpoint", self.job.name)
        start = time.monotonic()
        self._take_snapshot()
        checkpoint.write(self.snapshot)
        self.history.checkpoint_seconds += time.monotonic() - start

    def _advance(self, progress: float, loss: float | None = None) -> None:
        if progress > self.progress:
            self.progress, self._last_result = progress, time.time()
            self.display.show(progress, loss)

    def _report(self, number: int, step: IterationResult) -> None:
        self.n_rounds_reported = number
        n_threads = len(self.scope.devices.gpus) or self.scope.n_threads
        record = self.history.add(
            number, step.loss, step.metrics, self.scope.meter.read(), n_threads
        )
        self._advance(number, step.loss)
        if self.job.callback is not None:
            with interruptible():
                self.job.callback(record)
        self._last_result = time.time()
