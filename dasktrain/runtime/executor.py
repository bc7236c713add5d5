"""What the runtime needs from Dask, and how Dask's threads provide it."""

# ruff: noqa: B027

from __future__ import annotations

import abc
import contextvars
import functools
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import dask
import dask.threaded
from dask.core import istask
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef

from dasktrain._threads import count_local_threads
from dasktrain.runtime import disk
from dasktrain.runtime.interrupts import interruptible
from dasktrain.runtime.spilling import SpillBuffer

Key = Any
_LARGE_GRAPH_SIZE = 2000
#: The address of the only worker where there is no cluster.
LOCAL_ADDRESS = "threads"


@dataclass(frozen=True)
class Worker:
    """Where tasks run. ``memory_bytes`` is None without a limit; ``speed`` is that of a thread."""

    address: str
    n_threads: int
    memory_bytes: int | None = None
    speed: float = 1.0


@dataclass(frozen=True)
class TaskGraph:
    """A graph to run, the ``keys`` to hold from it, and the worker for some of its tasks.

    ``base`` is a user's graph that the tasks depend on. A ``strict`` task never runs elsewhere.
    """

    tasks: Mapping[Key, Any]
    keys: Sequence[Key]
    addresses: Mapping[Key, str]
    strict: bool = False
    base: HighLevelGraph | None = None


class Executor(abc.ABC):
    """Runs graphs and holds their results by key. Later graphs may refer to any held key.

    The default methods are those of an executor that has no workers to lose or to wait for.
    """

    #: Whether values are copied on their way to and from tasks.
    remote: bool
    #: Whether all the workers are on this host, and the client may connect to them directly.
    workers_are_local: bool
    #: How many times a value is sent between the client and a worker: 2 if the scheduler relays it.
    hop_count: int
    #: The workers, as of the last ``refresh``.
    workers: list[Worker]
    #: The most threads that they have had. New shards are counted by it, as the lost may return.
    max_thread_count: int
    #: How far each worker's clock is ahead of the client's, in seconds, where that is measurable.
    clock_offsets: dict[str, float]

    def get_thread_count(self, address: str) -> int:
        return next((w.n_threads for w in self.workers if w.address == address), 1)

    def refresh(self, *, only_growth: bool = False) -> None:
        """Look the workers up again, waiting for a while if there is none.

        With ``only_growth``, change nothing if one was lost, so that a later wait reports it.
        """

    def offer_reload(self, prepare: Callable[[], bool]) -> None:
        """If threads join soon, and ``prepare()`` then agrees, have the data loaded again."""

    @abc.abstractmethod
    def submit(self, work: TaskGraph) -> None: ...

    @abc.abstractmethod
    def put(self, keys: Sequence[Key], values: Sequence[Any], addresses: Sequence[str]) -> None:
        """Hold values from the client. They have no lineage, so they are lost with their worker."""

    def wait(self, keys: Sequence[Key]) -> None:
        """Return once the keys are computed."""

    @abc.abstractmethod
    def gather(self, keys: Sequence[Key]) -> list[Any]: ...

    def deposit(self, names: Sequence[str], values: Sequence[Any]) -> list[Any]:
        """Keep values where no worker's loss can reach, and return what gives a task each."""
        return [DataNode(None, value) for value in values]

    def withdraw(self, names: Iterable[str]) -> None:
        """Delete deposited values."""

    @abc.abstractmethod
    def handles(self, keys: Sequence[Key]) -> list[Any]:
        """Return what stands for held keys in the graph of a Dask collection."""

    @abc.abstractmethod
    def release(self, keys: Iterable[Key]) -> None:
        """Let keys go, by the next ``flush`` or wait."""

    def flush(self) -> None:
        """Send the pending releases."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def is_intact(self, keys: Sequence[Key]) -> bool:
        """Say whether every key is still held, or can be computed again."""
        return True

    def is_in_memory(self, keys: Sequence[Key]) -> bool:
        """Say whether every key is computed, and on a worker that can serve it."""
        return True

    def misplaced(self, keys: Sequence[Key], addresses: Sequence[str]) -> list[int]:
        """Return the positions of the keys that are not at their workers."""
        return []

    def count_served(self) -> dict[str, int]:
        """Return the bytes of held values that each worker has sent to any process, ever."""
        return {}

    @abc.abstractmethod
    def on_disk(self, keys: Sequence[Key]) -> set[Key]:
        """Return those of the keys that workers have spilled."""

    def unlinked(self, keys: Sequence[Key]) -> list[Any]:
        """Return references to held keys, for tasks at their workers, that leave no lineage."""
        return list(map(TaskRef, keys))

    def call(self, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Call a function on every worker that answers, outside its task threads."""
        return {self.workers[0].address: function(*args)}


def _compute_on_threads(graph: dict[Key, Any], keys: list[Key]) -> Any:
    """Dask's threaded scheduler takes quadratic time in a graph's data nodes and its outputs."""
    if len(graph) < _LARGE_GRAPH_SIZE:
        return dask.threaded.get(graph, keys)
    output = f"dasktrain-outputs-{uuid.uuid4().hex}"
    graph[output] = Task(output, list, List(*map(TaskRef, keys)))
    graph = cull(graph, [output])[0]
    for key, value in graph.items():
        if isinstance(value, DataNode) or hasattr(value, "shape"):
            node = value if isinstance(value, DataNode) else DataNode(key, value)
            graph[key] = Task(key, node.__call__)
    return dask.threaded.get(graph, output)


class ThreadExecutor(Executor):
    """The executor without a cluster: Dask's thread pool, in this process."""

    remote, workers_are_local, hop_count = False, True, 0

    def __init__(self) -> None:
        self.workers = [Worker(LOCAL_ADDRESS, count_local_threads())]
        self.max_thread_count = self.workers[0].n_threads
        self.clock_offsets: dict[str, float] = {}
        self._held: dict[Key, Any] = {}
        self._spill_buffer = SpillBuffer()
        self._pool = ThreadPoolExecutor(thread_name_prefix="dasktrain-step")

    def submit(self, work: TaskGraph) -> None:
        if work.strict and work.base is None and (values := self._run_if_serial(work)):
            return self.put(work.keys, values, ())
        graph = {**self._held, **(work.base or {}), **work.tasks}
        outputs = list(work.keys)
        # A round's results are placed by its algorithm, and persisted input is in memory already.
        if not work.strict and (work.base is None or any(map(istask, work.base.values()))):
            outputs = [("dasktrain-store", uuid.uuid4().hex) for _ in work.keys]
            for key, output in zip(work.keys, outputs, strict=True):
                options = (key, key not in work.addresses, len(outputs))
                store = functools.partial(self._spill_buffer.store, *options)
                graph[output] = Task(output, store, TaskRef(key))
        with interruptible():
            values = _compute_on_threads(graph, outputs)
        self.put(work.keys, values, ())
        for key, file in self._spill_buffer.files.items():
            self._held[key] = Task(key, disk.read, file)

    def _run_if_serial(self, work: TaskGraph) -> list[Any] | None:
        """Run one task and its direct dependents without Dask's scheduler, which takes 1 ms."""
        sources = [t for t in work.tasks.values() if work.tasks.keys().isdisjoint(t.dependencies)]
        if len(sources) != 1:
            return None
        source = sources[0]
        dependents = [task for task in work.tasks.values() if task is not source]
        if any(task.dependencies != {source.key} for task in dependents):
            return None
        inputs = {key: self._held[key] for key in source.dependencies}

        def run_tasks() -> list[Any]:
            values = {source.key: source({key: node() for key, node in inputs.items()})}
            return [values[k] if k in values else work.tasks[k](values) for k in work.keys]

        # On the main thread, Ctrl-C could be raised inside Numba, which makes it a SystemError.
        future = self._pool.submit(contextvars.copy_context().run, run_tasks)
        with interruptible():
            return future.result()

    def put(self, keys: Sequence[Key], values: Sequence[Any], addresses: Sequence[str]) -> None:
        self._held.update({key: DataNode(key, v) for key, v in zip(keys, values, strict=True)})

    def gather(self, keys: Sequence[Key]) -> list[Any]:
        return [self._held[key]() for key in keys]

    def release(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._held.pop(key, None)
            self._spill_buffer.discard(key)

    def handles(self, keys: Sequence[Key]) -> list[Any]:
        return [DataNode(key, self._held[key]()) for key in keys]

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self._held.clear()
        self._spill_buffer.close()

    def on_disk(self, keys: Sequence[Key]) -> set[Key]:
        return self._spill_buffer.files.keys() & keys


def same(value: Any) -> Any:
    return value
