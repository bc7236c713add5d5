"""Decide how many shards there are, which rows each takes, and which worker holds it."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from dask.utils import format_bytes

from dasktrain.errors import ClusterError
from dasktrain.runtime.executor import LOCAL_ADDRESS, Worker
from dasktrain.runtime.spilling import get_memory_limit

_LARGEST_SHARD_BYTES = 512 * 2**20
# Building or spilling a shard takes several times its size, on top of the 300 MB or so that the
# libraries take. Workers of 1 GB spill 40 MB shards safely, and are killed by 150 MB ones.
_SHARDS_PER_MEMORY_LIMIT = 25
_LIBRARY_BYTES = 300_000_000
# Dask spills at 60% of a worker's limit, and pauses the worker at 80%.
_SPILL_SHARE, _PAUSE_SHARE = 0.6, 0.8


def get_thread_memory(workers: Sequence[Worker]) -> float:
    """Return the fewest bytes that a thread has of its worker's limit, or infinity."""
    if workers[0].address == LOCAL_ADDRESS:
        return get_memory_limit() / workers[0].n_threads
    limits = [w.memory_bytes / w.n_threads for w in workers if w.memory_bytes]
    return min(limits, default=math.inf)


def get_memory_budget(workers: Sequence[Worker], remote: bool) -> float:
    """Return how many bytes of shards the workers can keep in memory, beside a fit's state."""
    if not remote:
        return get_memory_limit() / 2
    smallest = min(worker.memory_bytes or math.inf for worker in workers)
    return len(workers) * 0.8 * max(smallest / 20, _SPILL_SHARE * smallest - _LIBRARY_BYTES)


def count_memory(room_bytes: float, workers: Sequence[Worker], remote: bool) -> int:
    """Return the memory, of each worker or else of the machine, that gives so much room."""
    if not remote:
        return math.ceil(2 * room_bytes)
    return math.ceil((room_bytes / len(workers) / 0.8 + _LIBRARY_BYTES) / _SPILL_SHARE)


def worker_needs(n_bytes: float) -> int:
    """Return the least memory_limit at which a worker can hold so much, and go on working."""
    return int((_LIBRARY_BYTES + n_bytes) / _PAUSE_SHARE)


def require_memory(
    workers: Sequence[Worker], what: str, n_bytes: int, n_copies: int, remedy: str
) -> None:
    """Refuse a value that would kill a worker over and over."""
    needed = worker_needs(n_copies * n_bytes)
    smallest = min((worker.memory_bytes or math.inf for worker in workers), default=math.inf)
    if smallest < needed:
        what += f" of {format_bytes(n_bytes)}" * bool(n_bytes)
        bare = smallest < _LIBRARY_BYTES / _PAUSE_SHARE
        raise ClusterError(
            f"A worker has {format_bytes(int(smallest))} of memory, and needs at least "
            f"{format_bytes(needed)} for its libraries and {what}. "
            f"Raise its memory_limit{'' if bare else f', or {remedy}'}."
        )


def count_shards(n_bytes: int, workers: Sequence[Worker], n_threads: int) -> int:
    """Return the fewest shards that give every thread an equal share and overload no worker."""
    largest = min(_LARGEST_SHARD_BYTES, get_thread_memory(workers) / _SHARDS_PER_MEMORY_LIMIT)
    return n_threads * max(1, math.ceil(n_bytes / largest / n_threads))


def cut_rows(lengths: Sequence[int], sizes: Sequence[int], n_shards: int) -> np.ndarray:
    """Return the row offsets that cut pieces of these lengths and sizes into even shards.

    No shard is empty, so there are at most as many as there are rows.
    """
    rows = np.concatenate([[0], np.cumsum(lengths)])
    weight = np.concatenate([[0], np.cumsum(np.where(lengths, sizes, 0))]).astype(float)
    n_shards = max(1, min(n_shards, int(rows[-1])))
    wanted = np.linspace(0, weight[-1], n_shards + 1)
    # A cut close to the end of a piece moves there, so that the piece travels to one worker only.
    above = np.searchsorted(weight, wanted).clip(1, len(weight) - 1)
    nearest = above - (wanted - weight[above - 1] < weight[above] - wanted)
    close = np.abs(weight[nearest] - wanted) <= 0.05 * weight[-1] / n_shards
    cuts = np.where(close, rows[nearest], np.interp(wanted, weight, rows).round()).astype(np.int64)
    cuts[0], cuts[-1] = 0, rows[-1]
    order = np.arange(n_shards + 1)
    return np.maximum.accumulate((cuts - order).clip(0, rows[-1] - n_shards)) + order


def assign_workers(current: Sequence[str | None], workers: Sequence[Worker]) -> list[str]:
    """Give each shard a worker, in proportion to threads and speed, moving as few as possible.

    New shards go out in runs, so that the first level of a tree adds up neighbours on one worker.
    """

    def rank(index: int, shard_count: int) -> tuple[float, float, int]:
        load = shard_count / workers[index].n_threads
        return math.ceil(load) / workers[index].speed, load, index

    # Each shard goes to the worker that would finish it first.
    heap = sorted(rank(index, 1) for index in range(len(workers)))
    quotas = Counter({worker.address: 0 for worker in workers})
    for _ in current:
        index = heap[0][-1]
        quotas[chosen := workers[index].address] += 1
        heapq.heapreplace(heap, rank(index, quotas[chosen] + 1))
    kept: list[str | None] = []
    for address in current:
        stays = address is not None and quotas[address] > 0
        kept.append(address if stays else None)
        if address is not None and stays:
            quotas[address] -= 1
    vacancies = quotas.elements()
    return [address or next(vacancies) for address in kept]
