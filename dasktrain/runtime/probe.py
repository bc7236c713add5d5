"""Timing records that ride up the tree inside the partial results."""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
from dask.sizeof import sizeof

from dasktrain._process import this_process
from dasktrain._sizeof import Sized
from dasktrain.runtime.allocator import reuse_memory

#: The level of the last hop, and of the client's own work.
CLIENT = -1

# A reading of memory serves this long, as it costs more than a small task.
_MEMORY_SECONDS = 0.05


class Run(NamedTuple):
    """One task. Level 0 is the shards' own; ``worker`` is whose clock gave the times.

    ``memory`` is its process, and that one's resident bytes as the task ended.
    """

    level: int
    start: float
    end: float
    gc_seconds: float
    worker: str | None
    memory: tuple[int, int] = (0, 0)
    #: How many shards it worked on in turn.
    shard_count: int = 1


class Hop(NamedTuple):
    """A partial result's journey to ``level``, from the start of pickling to being whole again."""

    level: int
    start: float
    end: float
    n_bytes: int
    source: str | None
    target: str | None


@dataclass
class Partial(Sized):
    """A partial result, with the records of all that went into it. The last run made it."""

    value: Any
    runs: list[Run]
    hops: list[Hop]
    journey: tuple[float, float] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.value, self.runs, self.hops, time.time(), this_process())

    def hops_to(self, level: int, target: str | None) -> list[Hop]:
        """Return its hops, with the one that brought it here if it came from another process."""
        if self.journey is None:
            return self.hops
        source = self.runs[-1].worker
        return [*self.hops, Hop(level, *self.journey, sizeof(self.value), source, target)]


def _arrive(value: Any, runs: list[Run], hops: list[Hop], sent: float, origin: Any) -> Partial:
    # Within one process, this is a return from the spill folder and nothing has moved.
    return Partial(value, runs, hops, None if origin == this_process() else (sent, time.time()))


def run_leaf(function: Callable[..., Any], *args: Any) -> Partial:
    value, run = _timed(0, function, args)
    return Partial(value, [run], [])


def run_merge(
    combine: Callable[[list[Any]], Any], parts: Sequence[Partial], level: int | None = None
) -> Partial:
    """Combine partial results at ``level``, which by default is one above theirs."""
    level = parts[0].runs[-1].level + 1 if level is None else level
    value, run = _timed(level, combine, [[part.value for part in parts]])
    hops = [hop for part in parts for hop in part.hops_to(level, run.worker)]
    return Partial(value, [*(each for part in parts for each in part.runs), run], hops)


def _timed(level: int, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Run]:
    worker = current_worker()
    reusing = reuse_memory(worker.memory_manager.memory_limit) if worker else nullcontext()
    collected, start = gc_seconds(), time.time()
    with reusing, timing_collections():
        value = function(*args)
    end, collected = time.time(), gc_seconds() - collected
    memory = _measure_memory(os.getpid(), int(end / _MEMORY_SECONDS))
    return value, Run(level, start, end, collected, worker and get_address(worker), memory)


@functools.lru_cache(maxsize=1)
def _measure_memory(pid: int, tick: int) -> tuple[int, int]:
    return hash(this_process()), psutil.Process(pid).memory_info().rss


def get_address(worker: Any) -> str:
    """Return the address by which the scheduler knows a ``distributed.Worker``."""
    return worker.contact_address or worker.address


def current_worker() -> Any:
    """Return the ``distributed.Worker`` that runs this task, or None on Dask's threads."""
    distributed = sys.modules.get("distributed")
    try:
        return distributed.get_worker() if distributed else None
    except ValueError:
        return None


class _Collections(threading.local):
    started = 0.0
    seconds = 0.0


_collections = _Collections()


def _on_collection(phase: str, _: Any) -> None:
    if phase == "start":
        _collections.started = time.perf_counter()
    elif _collections.started:
        _collections.seconds += time.perf_counter() - _collections.started
        _collections.started = 0.0


def gc_seconds() -> float:
    """Return the time that this thread has spent collecting garbage."""
    return _collections.seconds


@contextmanager
def timing_collections() -> Iterator[None]:
    """Time garbage collections in a block. Blocks may overlap: each collection counts once."""
    gc.callbacks.append(_on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(_on_collection)
