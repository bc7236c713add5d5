"""Divide a round's wall time among the levels of the tree and what they were doing."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dasktrain.runtime.executor import Executor, Worker
from dasktrain.runtime.probe import CLIENT, Hop, Run, gc_seconds

#: The figures kept for each level. The first four are seconds.
FIGURES = ("compute", "gc", "transfer", "waiting", "bytes_moved")
_COMPUTE, _GC, _TRANSFER, _WAITING, _BYTES = range(len(FIGURES))


@dataclass(frozen=True)
class Reading:
    """One round. The levels' seconds and ``unattributed`` add up to ``seconds``."""

    seconds: float
    unattributed: float
    task_seconds: float
    levels: dict[int, list[float]]
    skew_seconds: float
    memory_bytes: int

    @property
    def bytes_moved(self) -> int:
        return int(sum(figures[_BYTES] for figures in self.levels.values()))


class Meter:
    """Collects what the runtime measures between one ``read`` and the next."""

    def __init__(self) -> None:
        #: Set while shards are read back from disk, which Dask cannot tell apart from waiting.
        self.spilling = False
        self._memory: dict[int, int] = {}
        self._last_memory = dict(self._memory)
        self.restart()

    def restart(self) -> None:
        self._levels: dict[int, list[float]] = defaultdict(lambda: [0.0] * len(FIGURES))
        self._task_seconds = self._skew_seconds = 0.0
        self._last_memory, self._memory = self._memory or self._last_memory, {}
        self._start = time.time()

    def computing(self) -> _ClientWork:
        """Return a context manager that times the client's own arithmetic."""
        return _ClientWork(self._levels[CLIENT])

    def sent(self, n_bytes: int, start: float = 0.0, end: float = 0.0) -> None:
        """Record data that went from the client to the shards."""
        self._levels[0][_BYTES] += n_bytes
        self._levels[0][_TRANSFER] += end - start

    def reduced(
        self, start: float, end: float, runs: Sequence[Run], hops: Sequence[Hop], executor: Executor
    ) -> None:
        """Record a reduction that the client began at ``start`` and received at ``end``."""

        def ours(moment: float, worker: str | None) -> float:
            return moment - executor.clock_offsets.get(worker or "", 0.0)

        spans = []
        self._skew_seconds += _skew(runs, executor.workers)
        self._memory.update(run.memory for run in runs if run.level == 0)
        for run in runs:
            self._task_seconds += run.end - run.start
            in_gc = min(1.0, run.gc_seconds / max(run.end - run.start, 1e-9))
            spans.append((ours(run.start, run.worker), ours(run.end, run.worker), run.level, in_gc))
        for hop in hops:
            self._levels[hop.level][_BYTES] += hop.n_bytes * (
                1 if hop.target else executor.hop_count
            )
            spans.append((ours(hop.start, hop.source), ours(hop.end, hop.target), hop.level, -1.0))
        # Effects before their causes mean that the clocks disagree. Only tasks are timed then.
        trusted = all(start <= first <= last <= end for first, last, _, _ in spans)
        if trusted:
            self._sweep(start, end, spans)
        else:
            self._longest_tasks(runs)

    def _sweep(
        self, start: float, end: float, spans: list[tuple[float, float, int, float]]
    ) -> None:
        """Charge each moment to the running tasks, else to the hops, else to what starts next."""
        events = sorted(
            (span[edge], edge, index) for index, span in enumerate(spans) for edge in (0, 1)
        )
        # By whether spans are hops: how many are open, and the seconds that each has been charged
        # if it has been open from the start. A span's share is the growth of that while it is open.
        counts, charged, charged_before, now = [0, 0], [0.0, 0.0], {}, start
        for moment, is_end, index in events:
            _, _, level, in_gc = spans[index]
            figures, is_hop = self._levels[level], in_gc < 0
            if any(counts):
                charged[not counts[0]] += (moment - now) / (counts[0] or counts[1])
            elif not (self.spilling and level == 0):
                figures[_WAITING] += moment - now
            now = moment
            counts[is_hop] += -1 if is_end else 1
            if not is_end:
                charged_before[index] = charged[is_hop]
            elif is_hop:
                figures[_TRANSFER] += charged[is_hop] - charged_before[index]
            else:
                figures[_COMPUTE] += (charged[is_hop] - charged_before[index]) * (1 - in_gc)
                figures[_GC] += (charged[is_hop] - charged_before[index]) * in_gc
        self._levels[CLIENT][_WAITING] += end - now

    def _longest_tasks(self, runs: Sequence[Run]) -> None:
        for level in {run.level for run in runs}:
            run = max((run for run in runs if run.level == level), key=lambda r: r.end - r.start)
            self._levels[level][_COMPUTE] += run.end - run.start - run.gc_seconds
            self._levels[level][_GC] += run.gc_seconds

    def read(self) -> Reading:
        seconds = time.time() - self._start
        attributed = sum(sum(figures[:_BYTES]) for figures in self._levels.values())
        unattributed = max(0.0, seconds - attributed)
        memory = sum((self._memory or self._last_memory).values())
        levels = dict(self._levels)
        return Reading(
            seconds, unattributed, self._task_seconds, levels, self._skew_seconds, memory
        )


def _skew(runs: Sequence[Run], workers: Sequence[Worker]) -> float:
    """Return how much longer the shards' tasks had to take than an even share of their work."""
    lengths = defaultdict(list)
    for run in runs:
        if run.level == 0:
            lengths[run.worker].append(run.end - run.start)
    threads = {worker.address: worker.n_threads for worker in workers}
    longest = total = n_used = 0.0
    for address, own in lengths.items():
        n_threads = min(len(own), threads.get(address or "", workers[0].n_threads))
        longest = max(longest, *own, sum(own) / n_threads)
        total, n_used = total + sum(own), n_used + n_threads
    return longest - total / n_used if n_used else 0.0


class _ClientWork:
    def __init__(self, figures: list[float]) -> None:
        self._figures = figures

    def __enter__(self) -> None:
        self._collected, self._start = gc_seconds(), time.time()

    def __exit__(self, *_: object) -> None:
        collected = gc_seconds() - self._collected
        self._figures[_COMPUTE] += time.time() - self._start - collected
        self._figures[_GC] += collected
