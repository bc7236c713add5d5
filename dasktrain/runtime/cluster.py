"""The executor on a ``distributed.Client``. No call here waits without watching the workers."""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

import dask
import distributed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task

from dasktrain.errors import DeadlyTaskError, ShardLostError, WorkerLostError
from dasktrain.runtime import dask_compat
from dasktrain.runtime.executor import Executor, Key, TaskGraph, Worker
from dasktrain.runtime.health import Health, require_open_client
from dasktrain.runtime.interrupts import interruptible
from dasktrain.runtime.settings import seconds

# Each poll fetches every worker's metrics, so a larger cluster is polled less often.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS, _POLL_SECONDS_PER_WORKER = 0.25, 2.0, 1 / 16
_OWNER = " of "


class DistributedExecutor(Executor):
    """See ``Executor``."""

    remote = True

    def __init__(self, client: distributed.Client) -> None:
        if client.asynchronous:
            raise ValueError("dasktrain needs a blocking client, not Client(asynchronous=True).")
        self.workers: list[Worker] = []
        self.max_thread_count = 0
        self.clock_offsets: dict[str, float] = {}
        self._client = client
        self._health = Health(client)
        self._held: dict[Key, distributed.Future] = {}
        self._unwanted: list[distributed.Future] = []
        self.workers_are_local, self.hop_count = False, 1
        self._has_deposited = False
        #: Whether tasks must be kept from a busy or frozen worker: now, and at any time so far.
        self._must_restrict = self._has_restricted = False
        self._has_pinned = False
        #: Held keys to load again: a worker that has them is frozen, or too few workers have.
        self._stale_keys: set[Key] = set()
        self._reload_offers: list[Callable[[], bool]] = []
        self._planned_threads, self._reload_deadline = 0, 0.0
        # Without a span of ours, the scheduler starts one for each round, and keeps them all. It
        # is set only while submitting, as Dask warns of frames that are built under annotations.
        with distributed.span("dasktrain"):
            self._span = dask.get_annotations()["span"]

    def refresh(self, *, only_growth: bool = False) -> None:
        with interruptible():
            workers = self._health.wait_for_workers()
        if only_growth and {w.address for w in self.workers} - {w.address for w in workers}:
            return
        lost = {worker.address for worker in self.workers} - self._health.responsive.keys()
        if self._has_pinned and (lost & self._health.frozen or (lost and self._has_restricted)):
            self._stale_keys = set(self._held)
        self._stale_keys &= self._held.keys()
        self.workers, self._must_restrict = workers, bool(self._health.avoided)
        self._has_restricted |= self._must_restrict
        self.max_thread_count = max(self.max_thread_count, self._health.count_expected_threads())
        hosts = self._health.responsive
        self.clock_offsets |= {a: host.clock_offset_seconds for a, host in hosts.items()}
        # Workers on other hosts may be behind a firewall; there the client's own setting decides.
        is_direct = self._client.direct_to_workers
        self.workers_are_local = is_direct is not False and all(
            host.is_local for host in hosts.values()
        )
        self.hop_count = 1 if self.workers_are_local or is_direct else 2
        if not only_growth and sum(w.n_threads for w in workers) >= 1.25 * self._planned_threads:
            offers, self._reload_offers = self._reload_offers, []
            if offers and time.monotonic() < self._reload_deadline and all(f() for f in offers):
                self._stale_keys = set(self._held)

    def offer_reload(self, prepare: Callable[[], bool]) -> None:
        self._reload_offers.append(prepare)
        self._planned_threads = self.max_thread_count
        self._reload_deadline = self._reload_deadline or time.monotonic() + seconds("stall-timeout")

    def _restrict(self, name: str, layer: Any) -> Any:
        """Keep a layer's tasks from the avoided workers, which could steal loosely pinned ones."""
        annotations = dict(layer.annotations or {})
        if name.startswith("dasktrain-") or not annotations.keys() & {"workers", "resources"}:
            addresses = annotations.get("workers") or [worker.address for worker in self.workers]
            layer = copy.copy(layer)
            layer.annotations = annotations | {"workers": addresses, "allow_other_workers": False}
        return layer

    def submit(self, work: TaskGraph) -> None:
        # A layer for each worker carries its tasks' placement as a plain annotation.
        tasks_by_worker: dict[str | None, dict[Key, Any]] = defaultdict(dict)
        for key, task in work.tasks.items():
            tasks_by_worker[work.addresses.get(key)][key] = task
        layers = dict(work.base.layers) if work.base else {}
        for address, tasks in tasks_by_worker.items():
            pin = (
                {"workers": [address], "allow_other_workers": not work.strict} if address else None
            )
            layers[f"dasktrain-{address}"] = MaterializedLayer(tasks, annotations=pin)
        self._has_pinned |= bool(work.addresses)
        if self._must_restrict:
            layers = {name: self._restrict(name, layer) for name, layer in layers.items()}
        graph = HighLevelGraph(layers, {name: set() for name in layers})
        require_open_client(self._client)
        if work.base and self._unwanted:
            # Releases go first here, or a user's task that an abandoned attempt left on a paused
            # worker would stay there. They take a few turns of the event loop to be sent.
            self._await(lambda: asyncio.sleep(0.001))
        with dask.annotate(span=self._span):
            futures = self._client.get(graph, list(work.keys), sync=False)
        self._held.update(zip(work.keys, futures, strict=True))

    def put(self, keys: Sequence[Key], values: Sequence[Any], addresses: Sequence[str]) -> None:
        abandoned = False

        async def send_to(address: str) -> None:
            for key, value, there in zip(keys, values, addresses, strict=True):
                if there == address and not abandoned:  # in turn, so that the worker can spill
                    how = {
                        "workers": address,
                        "direct": self.workers_are_local or None,
                        "asynchronous": True,
                    }
                    # In a task's context, Dask would leave the value on that task's own worker.
                    sent = await Context().run(self._client.scatter, {key: value}, **how)
                    arrived.update(sent)
                if abandoned:
                    arrived.clear()

        arrived: dict[Key, distributed.Future] = {}
        try:
            self._watch(lambda: asyncio.gather(*map(send_to, set(addresses))), self._fail_on_loss)
            self._held.update(arrived)
        except (OSError, KeyError) as error:
            raise WorkerLostError(f"sending data failed: {error!r}") from error
        finally:
            abandoned = True
            arrived.clear()  # a future that nothing refers to releases its key

    def wait(self, keys: Sequence[Key]) -> None:
        """Wait for tasks that may run anywhere, leaving Dask to redo those of a lost worker."""
        futures = [self._held[key] for key in keys]
        seen = {worker.address for worker in self.workers}

        def check(alive: set[str]) -> None:
            _raise_failure(futures)
            finished_count = sum(future.done() for future in self._held.values())
            self._health.expected_growth = len(self._held) / max(1, finished_count)
            # Dask moves no task off a blocked worker, nor a restricted one off a dead worker.
            is_blocked = any(worker.address in self._health.blocked for worker in self.workers)
            if is_blocked or self._has_restricted or self._stale_keys:
                self._fail_on_loss(alive)
            seen.update(alive)
            if len(seen - alive) > 2 * len(self.workers) + 2:
                raise DeadlyTaskError(f"{len(seen - alive)} workers died in one step")

        with _failures_of(futures):
            self._watch(lambda: _finish(futures), check)
        _raise_failure(futures)

    def gather(self, keys: Sequence[Key]) -> list[Any]:
        futures = [self._held[key] for key in keys]
        with _failures_of(futures):
            return self._watch(
                lambda: self._client.gather(
                    futures, direct=self.workers_are_local or None, asynchronous=True
                ),
                self._fail_on_loss,
            )

    def deposit(self, names: Sequence[str], values: Sequence[Any]) -> list[Any]:
        # Inside a task they would stay in the scheduler's log of its last 1,000 messages.
        if not self._has_deposited:
            self._has_deposited = True
            self._drop_orphans()
        owned = [name + _OWNER + self._client.id for name in names]
        self._client.publish_dataset(**dict(zip(owned, values, strict=True)))
        return [Task(None, _deposited, DataNode(None, name)) for name in owned]

    def _drop_orphans(self) -> None:
        """Withdraw the deposits of clients that were killed."""
        ours = [n for n in self._client.list_datasets() if str(n).startswith("dasktrain-")]
        living = self._client.run_on_scheduler(_list_clients) if ours else []
        for name in ours:
            if _OWNER in name and name.partition(_OWNER)[2] not in living:
                with suppress(KeyError):
                    self._client.unpublish_dataset(name)

    def withdraw(self, names: Iterable[str]) -> None:
        for name in names if self._client.status == "running" else ():
            self._client.unpublish_dataset(name + _OWNER + self._client.id)

    def handles(self, keys: Sequence[Key]) -> list[Any]:
        return [self._held[key] for key in keys]

    def release(self, keys: Iterable[Key]) -> None:
        # The client sends at most one batch of messages every few milliseconds. A release sent
        # now would hold up the next round's graph, so it travels right behind that graph.
        self._unwanted += [self._held.pop(key) for key in keys if key in self._held]

    def flush(self) -> None:
        """Let go of what was released."""
        while self._unwanted:
            self._unwanted.pop().release()

    def close(self) -> None:
        self._reload_offers.clear()
        self.release(list(self._held))
        self.flush()

    def is_intact(self, keys: Sequence[Key]) -> bool:
        has_failed = any(self._held[key].status in ("cancelled", "error") for key in keys)
        return not has_failed and self._stale_keys.isdisjoint(keys)

    def is_in_memory(self, keys: Sequence[Key]) -> bool:
        return self.is_intact(keys) and all(self._held[key].status == "finished" for key in keys)

    def misplaced(self, keys: Sequence[Key], addresses: Sequence[str]) -> list[int]:
        futures = [self._held[key] for key in keys]
        holders = self._await(lambda: self._client.who_has(futures))
        return [i for i, address in enumerate(addresses) if address not in holders[keys[i]]]

    def count_served(self) -> dict[str, int]:
        return {address: n for address, n in self.call(_served).items() if isinstance(n, int)}

    def on_disk(self, keys: Sequence[Key]) -> set[Key]:
        results = self.call(_spilled, list(keys)).values()
        return set().union(*(result for result in results if not isinstance(result, Exception)))

    def unlinked(self, keys: Sequence[Key]) -> list[Any]:
        futures = [self._held[key] for key in keys]

        def check(alive: set[str]) -> None:
            self._fail_on_loss(alive)
            if any(future.status == "lost" for future in futures):
                raise WorkerLostError("a retiring worker died before its data was copied")

        if any(future.status != "finished" for future in futures):  # as Dask will not wait for them
            with _failures_of(futures):
                self._watch(lambda: _finish(futures), check)
            _raise_failure(futures)
        return [Task(None, _held_here, DataNode(None, key)) for key in keys]

    def call(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        addresses = list(self._health.responsive)

        def check(_: set[str]) -> None:
            if not self._health.responsive.keys() >= set(addresses):
                raise WorkerLostError

        try:
            return self._watch(
                lambda: self._client.run(function, *args, workers=addresses, on_error="return"),
                check,
            )
        except WorkerLostError:
            return self.call(function, *args)

    def _fail_on_loss(self, alive: set[str]) -> None:
        for address in {worker.address for worker in self.workers} - alive:
            reason = self._health.blocked.get(address, "gone")
            raise WorkerLostError(f"worker {address} is {reason}")
        if not self._stale_keys.isdisjoint(self._held):
            raise ShardLostError("the set of workers has changed, so the data is sharded again")

    def _await(self, start: Callable[[], Awaitable[Any]]) -> Any:
        """As ``_watch``, for a coroutine that ends whichever workers are lost."""
        return self._watch(start, lambda alive: None)

    def _watch(self, start: Callable[[], Awaitable[Any]], check: Callable[[set[str]], None]) -> Any:
        """Run a client coroutine, and ``check`` the living workers at intervals until it ends."""

        async def run() -> Any:
            self.flush()
            return await start()

        require_open_client(self._client)
        self._health.note_progress()
        if self._stale_keys:
            check(set(self._health.responsive))
        pending = asyncio.run_coroutine_threadsafe(run(), self._client.loop.asyncio_loop)
        # A coroutine that is given up is not cancelled, but left to end as its keys are released.
        # A scatter cancelled half-way would leave data that only the worker knows of.
        timeout = max(_MIN_POLL_SECONDS, _POLL_SECONDS_PER_WORKER * len(self.workers))
        while True:
            with interruptible():
                if concurrent.futures.wait([pending], min(timeout, _MAX_POLL_SECONDS)).done:
                    self._health.speeds.record(result := pending.result())
                    return result
                check({worker.address for worker in self._health.check()})


@contextmanager
def _failures_of(futures: Sequence[distributed.Future]) -> Iterator[None]:
    """Tell a task's own exception, which passes through, from the traces of a lost worker."""
    try:
        yield
    except (distributed.KilledWorker, concurrent.futures.CancelledError, OSError) as error:
        _raise_failure(futures)
        raise WorkerLostError(repr(error)) from error


def _raise_failure(futures: Sequence[distributed.Future]) -> None:
    for future in futures:
        if future.status == "cancelled":
            raise WorkerLostError("data that cannot be computed again was lost") from None
        if future.status == "error":
            try:
                future.result()
            except distributed.KilledWorker as error:
                raise DeadlyTaskError("one task killed several workers") from error
            except Exception as error:
                raise error from error.__cause__


def _list_clients(dask_scheduler: Any) -> list[str]:
    return list(dask_scheduler.clients)


def _deposited(name: str) -> Any:
    return distributed.get_client().get_dataset(name)


def _served(dask_worker: Any) -> int:
    return int(dask_worker.transfer_outgoing_bytes_total)


def _spilled(keys: list[Key], dask_worker: Any) -> list[Key]:
    disk = getattr(dask_worker.data, "disk", None) or ()  # dask-cuda's may be None
    return [key for key in keys if key in disk]


async def _finish(futures: Sequence[distributed.Future]) -> None:
    await distributed.wait(futures)


def _held_here(key: Key) -> Any:
    worker = distributed.get_worker()

    async def look_up() -> Any:
        return dask_compat.get_value(worker, key)

    return asyncio.run_coroutine_threadsafe(look_up(), worker.loop.asyncio_loop).result()
