"""Measure how fast each worker runs a shard, from the timing records of reductions."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from typing import Any

from dasktrain.runtime.probe import Partial

# Shorter tasks are mostly noise, and a round of them gains nothing from moving shards.
_MIN_TASK_SECONDS = 0.02
_SAMPLE_COUNT = 9
_MIN_CHANGE = 1.5
# A worker that has lost all its shards is not measured, so it gets another trial after this.
_EXPIRY_SECONDS = 120.0


class WorkerSpeeds:
    """Speeds relative to the median worker. Each changes only with the median of many samples."""

    def __init__(self) -> None:
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._estimates: dict[str, tuple[float, float]] = {}

    def get_speed(self, address: str) -> float:
        speed, expiry = self._estimates.get(address, (1.0, 0.0))
        return speed if time.monotonic() < expiry else 1.0

    def record(self, results: Any) -> None:
        """Take a sample, if ``results`` are the partial results of a reduction."""
        durations = defaultdict(list)
        for partial in results if isinstance(results, list) else ():
            for run in partial.runs if isinstance(partial, Partial) else ():
                if run.level == 0 and run.worker and run.shard_count and run.end > run.start:
                    durations[run.worker].append((run.end - run.start) / run.shard_count)
        # Weighting by duration discounts the short tasks that only pack or pass on values.
        typical = {a: sum(d * d for d in each) / sum(each) for a, each in durations.items()}
        if len(typical) < 2 or max(typical.values()) < _MIN_TASK_SECONDS:
            return
        median_seconds = statistics.median_low(typical.values())
        for address, seconds in typical.items():
            speed = self.get_speed(address)
            self._samples[address].append(median_seconds / seconds)
            if len(self._samples[address]) == _SAMPLE_COUNT:
                measured = statistics.median(self._samples.pop(address))
                speed = speed if 1 / _MIN_CHANGE < measured / speed < _MIN_CHANGE else measured
            self._estimates[address] = speed, time.monotonic() + _EXPIRY_SECONDS
