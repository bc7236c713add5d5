"""Draw minibatches by skipping to their rows, the same ones however the data is sharded.

The rows are cut into as many runs as a batch has rows, and a batch takes one row from each run.
Every epoch visits each row once, and even sorted data gives every batch a fair share of each
class. A shard looks only at the runs that overlap it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dasktrain._jit import helper, kernel
from dasktrain._random import mix


@dataclass(frozen=True)
class Sampler:
    """The batches of ``batch_size`` out of ``n_rows`` rows, for one seed."""

    n_rows: int
    batch_size: int
    seed: int

    @property
    def takes_all(self) -> bool:
        return self.batch_size == self.n_rows

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.n_rows // self.batch_size)

    def draw(self, step: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a batch's rows in ``range(start, stop)``, counted from ``start``, and weights.

        Runs differ in length by one. The weights, whose mean is 1, make every row count the same.
        """
        return _draw(self.n_rows, self.batch_size, self.seed, step, start, stop)

    def contains(self, step: int, rows: np.ndarray) -> np.ndarray:
        """Say which of some rows, counted from the first of all, are in a batch."""
        return _contains(self.n_rows, self.batch_size, self.seed, step, rows)


@helper
def _run_start(n_rows: int, n_runs: int, run: int) -> int:
    return n_rows if run >= n_runs else int(run * (n_rows / n_runs))


@helper
def _run_of(n_rows: int, n_runs: int, row: int) -> int:
    run = max(0, int(row * (n_runs / n_rows)) - 1)
    while _run_start(n_rows, n_runs, run + 1) <= row:
        run += 1
    return run


@helper
def _stride(length: int) -> int:
    """Return a step through a run that visits every row and keeps successive visits far apart."""
    stride = int(length * 0.6180339887) + 1
    while math.gcd(stride, length) != 1:
        stride += 1
    return stride


@helper
def _pick(seed: int, step: int, run: int, length: int, stride: int) -> np.int64:
    phase = mix(mix(seed, step // length), run) >> np.uint64(1)
    return np.int64((phase + np.uint64(step % length) * np.uint64(stride)) % np.uint64(length))


@kernel()
def _draw(
    n_rows: int, n_runs: int, seed: int, step: int, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    first, last = _run_of(n_rows, n_runs, start), _run_of(n_rows, n_runs, stop - 1)
    rows, weights = np.empty(last - first + 1, np.int64), np.empty(last - first + 1)
    short = n_rows // n_runs
    strides = _stride(short), _stride(short + 1)
    count = 0
    for run in range(first, last + 1):
        run_start = _run_start(n_rows, n_runs, run)
        length = _run_start(n_rows, n_runs, run + 1) - run_start
        row = run_start + _pick(seed, step, run, length, strides[int(length > short)])
        if start <= row < stop:
            rows[count], weights[count] = row - start, length * n_runs / n_rows
            count += 1
    return rows[:count], weights[:count]


@kernel()
def _contains(n_rows: int, n_runs: int, seed: int, step: int, rows: np.ndarray) -> np.ndarray:
    inside = np.empty(len(rows), np.bool_)
    short = n_rows // n_runs
    strides = _stride(short), _stride(short + 1)
    for i in range(len(rows)):
        run = _run_of(n_rows, n_runs, rows[i])
        run_start = _run_start(n_rows, n_runs, run)
        length = _run_start(n_rows, n_runs, run + 1) - run_start
        inside[i] = rows[i] - run_start == _pick(
            seed, step, run, length, strides[int(length > short)]
        )
    return inside
