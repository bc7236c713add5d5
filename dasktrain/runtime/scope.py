"""The one owner of everything that a fit holds on the workers."""

from __future__ import annotations

import itertools
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import cloudpickle
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task, TaskRef

from dasktrain.gpu import memory
from dasktrain.runtime import disk, uploads
from dasktrain.runtime.channel import Channels
from dasktrain.runtime.device import Devices, Wish
from dasktrain.runtime.executor import Executor, Key, TaskGraph, ThreadExecutor, same
from dasktrain.runtime.folders import Folders
from dasktrain.runtime.gpus import Footprint
from dasktrain.runtime.meter import Meter
from dasktrain.runtime.placement import (
    assign_workers,
    count_shards,
    get_memory_budget,
    get_thread_memory,
    require_memory,
)
from dasktrain.runtime.rebalancing import is_lost, move_keys, rebalance_shards
from dasktrain.runtime.sharded import (
    Call,
    Lineage,
    Placement,
    ShardedData,
    StorageLevel,
    get_addresses,
    group_by_worker,
    map_members,
)
from dasktrain.runtime.shelves import Shelves
from dasktrain.runtime.traffic import Traffic

# Up to this many bytes, over all of a round's tasks, ride along with the tasks. That is a round
# trip quicker than scattering, but the scheduler relays them and keeps its last 1,000 messages.
_INLINE_BYTES = 2**17
# Of those, this many may be copies that a worker gets again with each further task.
_REPEATED_BYTES = 2**15


class Scope:
    """Persists, releases and broadcasts. ``open_scope`` frees what is left, however it ends."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.meter = Meter()
        self.traffic = Traffic(executor)
        self.devices = Devices(executor, Wish("cpu"))
        #: With a number from ``serials``, this makes a key that no other fit or round shares.
        self.token = uuid.uuid4().hex
        self.serials = itertools.count()
        self.owned: list[ShardedData] = []
        self._warm_addresses: set[str] = set()
        self.folders, self._shelves = Folders(executor), Shelves(executor)
        self.channels = Channels(executor)
        #: The most that ``choose_level`` has been asked for.
        self.requested_bytes = 0.0

    def name(self, label: str) -> str:
        """Return a name that no other fit shares, even an identical one."""
        return f"dasktrain-{label}-{uuid.uuid4().hex}"

    def assign_workers(self, n_shards: int) -> list[str]:
        """Return a worker for each of some new shards."""
        return assign_workers([None] * n_shards, self.executor.workers)

    @property
    def n_threads(self) -> int:
        return sum(worker.n_threads for worker in self.executor.workers)

    @property
    def max_thread_count(self) -> int:
        """The threads to plan shards for, which include those of workers that may return."""
        return self.executor.max_thread_count

    @property
    def worker_count(self) -> int:
        return len(self.executor.workers)

    @property
    def thread_memory_bytes(self) -> float:
        return get_thread_memory(self.executor.workers)

    @property
    def cache_limit_bytes(self) -> int:
        """The memory that could cache samples of the shards: 0 unless those are read from disk."""
        return self.meter.spilling * sum(w.memory_bytes or 0 for w in self.executor.workers)

    def require_memory(
        self, description: str, n_bytes: float, remedy: str, shard_count: int | None = None
    ) -> None:
        """Raise unless each worker can hold ``n_bytes``, or that much for each new shard."""
        workers = self.executor.workers
        if shard_count is not None:
            indices = group_by_worker(self.devices.assign_workers(shard_count))
            workers = [worker for worker in workers if worker.address in indices]
            n_bytes *= max(map(len, indices.values()))
        require_memory(workers, description, int(n_bytes), 1, remedy)

    def check_serializable(self, value: Any) -> None:
        """Raise what sending ``value`` to the workers would."""
        if self.executor.remote:
            cloudpickle.dumps(value)

    @property
    def memory_budget_bytes(self) -> float:
        """The bytes of shards that the workers can keep in memory."""
        return get_memory_budget(self.executor.workers, self.executor.remote)

    def count_spare_bytes(self, parts: ShardedData, sizes: Sequence[int]) -> float:
        """Return the memory budget beside some shards. Those on disk take a quarter, as mapped."""
        budget_bytes = self.memory_budget_bytes
        return budget_bytes - (budget_bytes / 4 if parts.level is StorageLevel.DISK else sum(sizes))

    def choose_level(self, expected_bytes: float) -> StorageLevel:
        """Return the level for data of this size. The report says what memory that needs."""
        self.requested_bytes = max(self.requested_bytes, expected_bytes)
        is_large = expected_bytes > self.memory_budget_bytes
        return StorageLevel.DISK if is_large else StorageLevel.MEMORY

    def count_shards(self, n_bytes: int) -> int:
        return count_shards(n_bytes, self.executor.workers, self.executor.max_thread_count)

    def track_keys(
        self, keys: Sequence[Key], addresses: Sequence[str] = (), *, recomputable: bool = True
    ) -> ShardedData:
        """Take charge of keys, before they are submitted, so that no failure can leak them."""
        self.owned.append(ShardedData(list(keys), list(addresses), recomputable))
        return self.owned[-1]

    def persist(
        self,
        label: str,
        calls: Sequence[Call],
        addresses: Sequence[str] = (),
        *,
        base: HighLevelGraph | None = None,
        helpers: Sequence[Any] = (),
        keep: Sequence[Key] = (),
        consume: Sequence[ShardedData] = (),
    ) -> ShardedData:
        """Run the calls, each on its worker if there are ``addresses``, and hold the results.

        The calls may refer to a user's ``base`` graph and to ``helpers``, which are keyed graph
        nodes; ``keep`` names helpers to hold as well, which the caller owns. ``consume`` is
        released part by part, as soon as no call needs it.
        """
        parts, work = self.plan_tasks(label, calls, addresses)
        tasks = {**{node.key: node for node in helpers}, **work.tasks}
        self.executor.submit(replace(work, tasks=tasks, keys=[*parts.keys, *keep], base=base))
        self.release(*consume)
        self.executor.wait(parts.keys)
        # The pins are loose, so that Dask can compute a lost part again. That lets it steal some.
        if addresses and (stolen := self.executor.misplaced(parts.keys, addresses)):
            move_keys(self, parts, stolen, [addresses[i] for i in stolen])
        return parts

    def persist_shards(
        self,
        calls: Sequence[Call],
        addresses: Sequence[str],
        sizes: Sequence[int],
        expected_bytes: float,
        *,
        base: HighLevelGraph | None = None,
        helpers: Sequence[Any] = (),
        consume: Sequence[ShardedData] = (),
    ) -> ShardedData:
        """As ``persist``, at the level for ``expected_bytes``. ``sizes`` are the results' bytes."""
        if self.choose_level(expected_bytes) is StorageLevel.MEMORY:
            return self.persist(
                "rows", calls, addresses, base=base, helpers=helpers, consume=consume
            )
        lineage = Lineage(calls, helpers, base)
        return self._store(lineage, addresses, sizes, consume, recomputable=not consume)

    def plan_tasks(
        self, label: str, calls: Sequence[Call], addresses: Sequence[str]
    ) -> tuple[ShardedData, TaskGraph]:
        """Track a key for each call, and return them with the graph that computes them."""
        name = self.name(label)
        parts = self.track_keys([(name, i) for i in range(len(calls))], addresses)
        tasks = {key: Task(key, *call) for key, call in zip(parts.keys, calls, strict=True)}
        return parts, TaskGraph(
            tasks, list(parts.keys), dict(zip(parts.keys, addresses, strict=False))
        )

    def map(
        self,
        function: Callable[..., Any],
        *args: Any,
        consume: Sequence[ShardedData] = (),
        is_small: bool = False,
    ) -> ShardedData:
        """Persist ``function(*args)`` for each shard. Sharded arguments give that shard's value.

        The other arguments travel once to each worker, and stay in the results' lineage. The
        results have the storage level of the first sharded argument, unless each ``is_small``.
        """
        first = next(arg for arg in args if isinstance(arg, ShardedData))
        shared = {
            slot: DataNode(self.name("argument"), arg)
            for slot, arg in enumerate(args)
            if not isinstance(arg, ShardedData)
        }
        calls = [
            (
                map_members,
                function,
                *(shared[s].ref() if s in shared else a.ref(i) for s, a in enumerate(args)),
            )
            for i in range(len(first))
        ]
        label = function.__name__.strip("_")
        helpers = list(shared.values())
        if first.level is not StorageLevel.DISK:
            return self.persist(label, calls, first.addresses, helpers=helpers, consume=consume)
        lineage = Lineage(calls, helpers)
        if is_small:
            made = self.run_pinned(label, lineage, first.addresses)
            self.executor.unlinked(made.keys)  # waits, and fails if a worker is lost meanwhile
        else:
            made = self._store(lineage, first.addresses, first.sizes)
        self.release(*consume)
        return made

    def run_pinned(self, label: str, lineage: Lineage, addresses: Sequence[str]) -> ShardedData:
        """Start calls that may run only on their workers, so their results cannot be recomputed."""
        parts, work = self.plan_tasks(label, lineage.calls, addresses)
        parts.recomputable = False
        tasks = {**{node.key: node for node in lineage.helpers}, **work.tasks}
        self.executor.submit(replace(work, tasks=tasks, strict=True, base=lineage.base))
        return parts

    def _store(
        self,
        lineage: Lineage,
        addresses: Sequence[str],
        sizes: Sequence[int],
        consume: Sequence[ShardedData] = (),
        recomputable: bool = False,
    ) -> ShardedData:
        """Write each call's result, of about its size in ``sizes``, to its worker's disk."""
        files = self.write_files(lineage, addresses, sizes, consume)
        stored = self.track_keys([], addresses, recomputable=recomputable)
        stored.level, stored.locations, stored.sizes = StorageLevel.DISK, files, list(sizes)
        stored.lineage = lineage if recomputable else None
        return stored

    def apply_level(
        self, data: ShardedData, sizes: Sequence[int], expected_bytes: float
    ) -> ShardedData:
        """Return ``data``, or files that replace it if ``expected_bytes`` do not fit in memory."""
        if self.choose_level(expected_bytes) is StorageLevel.MEMORY:
            return data
        lineage = Lineage([(same, data.ref(i)) for i in range(len(data))])
        return self._store(lineage, data.addresses, sizes, [data])

    def write_files(
        self,
        lineage: Lineage,
        addresses: Sequence[str],
        sizes: Sequence[int],
        consume: Sequence[ShardedData] = (),
    ) -> list[disk.File]:
        """Write each call's result to its worker's disk. The caller owns the files."""
        lineage = self.folders.writing(lineage, addresses, sizes)
        with self.open_child_scope():
            written = self.run_pinned("file", lineage, addresses)
            self.release(*consume)
            return self.gather(written)

    def upload(
        self,
        data: ShardedData,
        sizes: Sequence[int],
        runs: Sequence[range],
        put: Callable[[Any], Any],
        join: Callable[[list[Any]], Any],
    ) -> ShardedData:
        """Persist on a GPU, for each run of shards, ``join`` of a list of their ``put(value)``."""
        return uploads.upload(self, data, sizes, runs, put, join)

    def reserve_gpu_slots(self, addresses: Sequence[str]) -> ShardedData:
        """Take charge of a slot on each worker's GPU, for ``shelves.store`` to fill."""
        slots = self._shelves.reserve(addresses)
        reserved = self.track_keys([], addresses, recomputable=False)
        reserved.level, reserved.locations = StorageLevel.GPU, slots
        return reserved

    def scatter(
        self,
        values: Sequence[Any],
        placement: Placement | None = None,
        *,
        recomputable: bool = True,
    ) -> ShardedData:
        """Send each value from the client to its shard's worker. The result has no lineage."""
        self.traffic.sent(values)
        placement = self.assign_workers(len(values)) if placement is None else placement
        return self._put(values, get_addresses(placement), recomputable)

    def _put(
        self, values: Sequence[Any], addresses: Sequence[str], recomputable: bool
    ) -> ShardedData:
        parts = self.track_keys(
            [self.name("scattered") for _ in values], addresses, recomputable=recomputable
        )
        self.executor.put(parts.keys, values, addresses)
        return parts

    def gather(self, parts: ShardedData) -> list[Any]:
        keys = list(dict.fromkeys(parts.keys))
        by_key = dict(zip(keys, self.executor.gather(keys), strict=True))
        pairs = itertools.zip_longest(parts.keys, parts.item_indices)
        values = [by_key[key] if item is None else by_key[key][item] for key, item in pairs]
        self.traffic.received(values)
        return values

    def refs(self, parts: ShardedData) -> list[Any]:
        """Refer to each shard, for a task on its worker. Training state leaves no lineage."""
        if not parts.keys:
            return list(map(parts.ref, range(len(parts))))
        key_refs = self.get_key_refs(parts)
        return [parts.select_item(index, key_refs[key]) for index, key in enumerate(parts.keys)]

    def get_key_refs(self, parts: ShardedData) -> dict[Key, Any]:
        """As ``refs``, for each distinct key."""
        keys = list(dict.fromkeys(parts.keys))
        refs = map(TaskRef, keys) if parts.recomputable else self.executor.unlinked(keys)
        return dict(zip(keys, refs, strict=True))

    def join(self, several: Sequence[ShardedData], order: Sequence[int]) -> ShardedData:
        """Replace some held values of one kind by one, with their parts in a new ``order``."""
        lists = [name for name, value in vars(several[0]).items() if isinstance(value, list)]
        chained = {name: [x for each in several for x in vars(each)[name]] for name in lists}
        ordered: dict[str, Any] = {n: [own[i] for i in order] for n, own in chained.items() if own}
        self.owned = [parts for parts in self.owned if parts not in several]
        self.owned.append(replace(several[0], **ordered))
        return self.owned[-1]

    def measure_spill(self, parts: ShardedData, sizes: Sequence[int]) -> int:
        """Return the bytes of those shards that are on disk just now."""
        if parts.level is not StorageLevel.MEMORY:
            return sum(sizes) if parts.level is StorageLevel.DISK else 0
        spilled = self.executor.on_disk(parts.keys)
        return sum(size for key, size in zip(parts.keys, sizes, strict=True) if key in spilled)

    def share_arguments(self, value: Any, addresses: Sequence[str]) -> Any:
        """Return what to put in the tasks at ``addresses`` so that each receives ``value``."""
        n_bytes = sizeof(value) if self.executor.remote else 0
        repeated_bytes = n_bytes * (len(addresses) - len(set(addresses)))
        if n_bytes * len(addresses) <= _INLINE_BYTES and repeated_bytes <= _REPEATED_BYTES:
            self.meter.sent(n_bytes * (len(addresses) + (not self.executor.workers_are_local)))
            return DataNode(None, value)
        start = time.time()
        self.traffic.metered([value], to_client=False)
        copy = self._put(
            [value], addresses[:1], True
        )  # the other workers fetch it from their peers
        self.meter.sent(
            n_bytes * (len(set(addresses)) - 1 + self.executor.hop_count), start, time.time()
        )
        return copy.ref(0)

    def release(self, *held: ShardedData) -> None:
        for parts in held:
            self.owned.remove(parts)
            self.executor.release(parts.keys)
            if parts.level is StorageLevel.DISK:
                self.folders.delete([file.path for file in parts.locations])
            elif parts.level is StorageLevel.GPU:
                self._shelves.free(parts.locations)

    def clear(self) -> None:
        self.release(*[parts for parts in self.owned if parts.level is StorageLevel.MEMORY])
        self.owned.clear()
        self.folders.clear()
        self._shelves.clear()
        self.channels.close()

    @contextmanager
    def open_child_scope(self) -> Iterator[list[ShardedData]]:
        """Release, on exit, what was persisted inside the block, unless it is put in the list."""
        before = set(self.owned)
        retained: list[ShardedData] = []
        try:
            yield retained
        finally:
            before.update(retained)
            self.release(*[parts for parts in self.owned if parts not in before])

    def is_intact(self) -> bool:
        """Say whether there is anything here, and all of it is held or can be made again."""
        keys = [key for parts in self.owned for key in parts.keys]
        has_lost = any(is_lost(self.executor, parts) for parts in self.owned)
        return bool(self.owned) and not has_lost and self.executor.is_intact(keys)

    def rebalance_shards(self, *, state_only: bool = False) -> None:
        """Spread what is held, or only keys that have no lineage, over the current workers."""
        self.executor.refresh()
        selected = [p for p in self.owned if not state_only or (p.keys and not p.recomputable)]
        rebalance_shards(self, selected, self._warm_addresses)


def find_client() -> AbstractContextManager[Any]:
    """Enter the active client, or None where there is none."""
    if "distributed" not in sys.modules:  # no client exists until it is imported
        return nullcontext()
    from dasktrain.runtime.connecting import active_client

    return active_client()


def make_executor(client: Any) -> Executor:
    if client is None:
        return ThreadExecutor()
    from dasktrain.runtime.cluster import DistributedExecutor

    return DistributedExecutor(client)


@contextmanager
def open_scope(*, local: bool = False) -> Iterator[Scope]:
    """Open a scope on the active client or, with none or if ``local``, on Dask's threads."""
    with (
        nullcontext() if local else find_client() as client,
        closing(make_executor(client)) as executor,
    ):
        scope = Scope(executor)
        try:
            executor.refresh()
            yield scope
        finally:
            scope.clear()


def start_gpus(*, local: bool, insist: bool = False) -> bool:
    """For predicting: have each worker, or just this process, claim a GPU. Say if any has one."""
    if local and memory.claimed is not None:
        return True
    with open_scope(local=local) as scope:
        devices = Devices(scope.executor, Wish("cuda", obstacle=None))
        if insist:
            devices.check()
        return bool(devices.claim(Footprint(0, 0, len(scope.executor.workers))))
