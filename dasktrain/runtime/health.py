"""Choose the workers that can run tasks, and detect a stall where Dask would wait for ever."""

from __future__ import annotations

import math
import shutil
import time
from dataclasses import replace
from typing import Any

from dask.utils import format_bytes, key_split

from dasktrain.errors import ClusterError
from dasktrain.runtime import disk
from dasktrain.runtime.executor import Worker
from dasktrain.runtime.probe import current_worker
from dasktrain.runtime.session import WorkerHost, get_session
from dasktrain.runtime.settings import seconds
from dasktrain.runtime.speeds import WorkerSpeeds

_PAUSED, _BUSY, _FROZEN = "paused for memory", "busy with other tasks", "not responding"
# How long a new scope waits for a busy worker, or for those that follow a cluster's first.
_STARTUP_SECONDS = 1.5
_MIN_FROZEN_SECONDS = 5.0
_DISK_SECONDS = 2.0
_ACTIVE_STATES = ("executing", "flight", "cancelled")


class Health:
    """Reads the scheduler's view of the workers. Each attribute is as of the last ``check``."""

    def __init__(self, client: Any) -> None:
        self._client, self._session = client, get_session(client)
        self._timeout_seconds = seconds("stall-timeout")
        #: The workers that have passed the handshake, and whose heartbeats arrive.
        self.responsive: dict[str, WorkerHost] = {}
        #: The workers that are left out, with the reason.
        self.blocked: dict[str, str] = {}
        self.speeds = WorkerSpeeds()
        #: How many times the held data will grow once its pending keys are computed.
        self.expected_growth = 1.0
        self._described: dict[str, Any] = {}
        self._activity: Any = None
        self._heartbeats: dict[str, tuple[float, float]] = {}
        self._last_available: dict[str, float] = {}
        self._busy: set[str] = set()
        self._paused: set[str] = set()
        self._spilled: dict[str, Any] = {}
        self._start = self._next_busy_query = self._next_disk_query = time.monotonic()
        self._is_in_task = current_worker() is not None
        self.note_progress()

    @property
    def frozen(self) -> set[str]:
        return self._described.keys() - self.responsive.keys()

    @property
    def avoided(self) -> set[str]:
        """The workers that are left out, but that the scheduler would still give tasks."""
        return {address for address, reason in self.blocked.items() if reason != _PAUSED}

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def count_expected_threads(self) -> int:
        """Count blocked workers too, and up to 3 times as many that the cluster is starting."""
        thread_counts = [worker["nthreads"] for worker in self._described.values()]
        starting_count = len(getattr(self._client.cluster, "plan", ())) - len(thread_counts)
        starting_count = min(max(0, starting_count), 3 * len(thread_counts))
        return sum(thread_counts) + starting_count * min(thread_counts)

    def wait_for_workers(self) -> list[Worker]:
        self.note_progress()
        deadline = 0.0
        while True:
            workers, now = self.check(wait=True), time.monotonic()
            if not workers:
                deadline = now + _STARTUP_SECONDS
            elif self._busy and now < self._start + _STARTUP_SECONDS:
                self._next_busy_query = now
            elif now > deadline:
                return workers
            time.sleep(0.1)

    def check(self, *, wait: bool = False) -> list[Worker]:
        """Return the usable workers, or raise ``ClusterError`` if the cluster has stalled.

        With ``wait``, new workers get a few seconds to complete their handshake.
        """
        self._described = describe_workers(self._client)
        self._paused = {a for a, worker in self._described.items() if worker["status"] == "paused"}
        hosts, now = self._session.connect(self._described, wait=wait), time.monotonic()
        for address, worker in self._described.items():
            if self._heartbeats.get(address, (None,))[0] != worker["last_seen"]:
                self._heartbeats[address] = worker["last_seen"], now
        oldest = now - max(_MIN_FROZEN_SECONDS, self._timeout_seconds / 2)
        self.responsive = {a: host for a, host in hosts.items() if self._heartbeats[a][1] > oldest}
        self._require_progress(now)
        self._require_spill_space(now)
        if now >= self._next_busy_query and len(self._described) > 1:
            # The scheduler logs each query, so they become less frequent.
            self._next_busy_query = now + min(self._timeout_seconds / 16, (now - self._start) / 4)
            self._busy = set(self._client.run_on_scheduler(_find_busy_workers))
        self._update_blocked(now)
        workers = [make_worker(a, w) for a, w in self._described.items() if a not in self.blocked]
        return self._apply_speeds(workers)

    def _apply_speeds(self, workers: list[Worker]) -> list[Worker]:
        """Return the workers with their speeds, unless the faster ones' shares would spill."""
        measured = [replace(w, speed=self.speeds.get_speed(w.address)) for w in workers]
        total_bytes = sum(w["metrics"].get("managed_bytes", 0) for w in self._described.values())
        total_weight = sum(worker.speed * worker.n_threads for worker in measured)
        fits = all(
            total_bytes * w.speed * w.n_threads / total_weight < (w.memory_bytes or math.inf) / 2
            for w in measured
        )
        return measured if fits else workers

    def _update_blocked(self, now: float) -> None:
        """A paused or busy worker stays in for a quarter of the timeout, or if all others are."""
        reasons = dict.fromkeys(self._busy, _BUSY) | dict.fromkeys(self._paused, _PAUSED)
        available = self.responsive.keys() - reasons.keys()
        self._last_available |= dict.fromkeys(available, now)
        if not available:  # a busy worker runs our tasks in the end, and a paused one may not
            available = self.responsive.keys() - self._paused or set(self.responsive)
        oldest = now - self._timeout_seconds / 4
        self.blocked = {
            address: reasons[address]
            for address in self.responsive.keys() - available
            if self._last_available.get(address, -math.inf) < oldest
        } | dict.fromkeys(self.frozen, _FROZEN)

    def _require_progress(self, now: float) -> None:
        activity = {
            a: self._described[a]["metrics"].get("task_counts", {}) for a in self.responsive
        }
        is_active = any(each.get(state) for each in activity.values() for state in _ACTIVE_STATES)
        # A task that has seceded is at work, unless it waits for a paused peer's message.
        if any(activity[a].get("long-running") for a in activity.keys() - self._paused):
            # Inside a task, it may also be a fit that waits as we do.
            is_overdue = now - self._last_progress > self._timeout_seconds
            is_active |= not self._is_in_task or (
                is_overdue and self._client.run_on_scheduler(_has_seceded_step)
            )
        if is_active or activity != self._activity:
            self.note_progress()
        self._activity = activity
        if now - self._last_progress > self._timeout_seconds:
            raise ClusterError(
                f"The cluster has made no progress for {self._timeout_seconds:g} s: "
                f"{self._explain_stall()} "
                "To wait longer, raise dasktrain.stall-timeout in Dask's configuration."
            )

    def _require_spill_space(self, now: float) -> None:
        """Dask pauses a worker that cannot spill, exactly as one that has too little memory."""
        if now < self._next_disk_query:
            return
        self._next_disk_query, previous, self._spilled = now + _DISK_SECONDS, self._spilled, {}
        for address in self._paused:
            worker = self._described[address]
            spilled = self._spilled[address] = worker["metrics"].get("spilled_bytes")
            if spilled and spilled == previous.get(address):
                unspilled_bytes = worker["metrics"]["managed_bytes"] - spilled["memory"]
                free = self._session.call(self.responsive, _get_free_bytes)
                if address in free and max(free.values()) < unspilled_bytes:
                    problem = f"is full: worker {address} has {format_bytes(free[address])} free"
                    needed_bytes = int((unspilled_bytes + spilled["disk"]) * self.expected_growth)
                    raise disk.make_disk_error(worker["local_directory"], needed_bytes, problem)

    def _explain_stall(self) -> str:
        if not self._described:
            return "it has no workers. Start some, or close the client to train on threads."
        if paused := [self._described[address] for address in self._paused]:
            needed = max(worker["metrics"].get("memory", 0) for worker in paused) * 3 // 2
            return (
                f"{len(paused)} of {len(self._described)} workers are paused for lack of memory, "
                f"at a limit of {format_bytes(paused[0]['memory_limit'])}. Give them "
                f"{format_bytes(needed)} or more, or use smaller chunks."
            )
        if self.frozen:
            return f"worker {min(self.frozen)} is {_FROZEN}."
        return "no worker is running a task. Check that some worker may run the input's tasks."


def require_open_client(client: Any) -> None:
    if client.status != "running":
        raise ClusterError(
            f"The Dask client is {client.status}: it was closed, or lost its scheduler."
        )


def describe_workers(client: Any) -> dict[str, Any]:
    """Return the scheduler's record of each worker that is not closing, in order of address."""
    require_open_client(client)
    try:
        workers = client.scheduler_info(n_workers=-1)["workers"]
    except (OSError, KeyError, TypeError) as error:
        raise ClusterError("The Dask scheduler does not answer.") from error
    return {a: workers[a] for a in sorted(workers) if workers[a]["status"] in ("running", "paused")}


def make_worker(address: str, description: Any) -> Worker:
    return Worker(address, description["nthreads"], description["memory_limit"] or None)


def _get_free_bytes(dask_worker: Any) -> int:
    return shutil.disk_usage(dask_worker.local_directory).free


def _has_seceded_step(dask_scheduler: Any) -> bool:
    workers = dask_scheduler.workers.values()
    return any(key_split(t.key).startswith("dasktrain") for w in workers for t in w.long_running)


def _find_busy_workers(dask_scheduler: Any) -> list[str]:
    """Return the workers that have a task for each thread on which no dasktrain key depends."""

    def is_foreign(task: Any) -> bool:
        while task.waiters:
            task = next(iter(task.waiters))
        return not key_split(task.key).startswith("dasktrain")

    def count_foreign_tasks(worker: Any) -> int:
        # The scheduler forgets a cancelled task, but it keeps its thread until it ends.
        cancelled_count = worker.metrics.get("task_counts", {}).get("cancelled", 0)
        return cancelled_count + sum(map(is_foreign, worker.processing - worker.long_running))

    return [a for a, w in dask_scheduler.workers.items() if count_foreign_tasks(w) >= w.nthreads]
