"""The latency of a sum inside a round."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from dask.distributed import Client, wait

from dasktrain.runtime import Communicator
from dasktrain.runtime.scope import open_scope
from pipelines.benchmarks.harness import Result, Setup, seconds
from pipelines.local import local_client


def _scale(factor: float, vector: np.ndarray) -> np.ndarray:
    return factor * vector


def _time_sums_in_round(
    communicator: Communicator, factors: Any, vector: np.ndarray, repeat_count: int
) -> list[tuple[float, np.ndarray]]:
    """Return the first worker's seconds and result for each broadcast and sum that it starts."""
    (factor,), timings = factors.values(), []
    for _ in range(repeat_count):
        start = time.perf_counter()
        shared = communicator.all_gather(None if communicator.rank else vector)[0]
        total = communicator.all_reduce(_scale(factor, shared))
        timings.append((time.perf_counter() - start, total))
    return [] if communicator.rank else timings


def _time_sums(client: Client, vector: np.ndarray, repeat_count: int) -> tuple[float, float]:
    """Return the median seconds of our sum and of a plain Dask graph's, in alternating series."""
    factors = {
        f"factor-{i}": client.scatter(2.0, workers=[address], hash=False)
        for i, address in enumerate(client.nthreads())
    }
    wait(list(factors.values()))

    def run_graph() -> Any:
        shared = client.scatter(vector, hash=False)
        partials = [client.submit(_scale, factor, shared) for factor in factors.values()]
        return client.submit(sum, partials).result()

    with open_scope() as scope:
        shards = scope.scatter([2.0, 2.0], scope.assign_workers(2))
        ours: list[float] = []
        plain: list[float] = []
        # A graph's keys are released after it returns, which would be charged to the next call.
        for _ in range(5):
            args = (vector, repeat_count)
            _, timings = Communicator.run(scope, _time_sums_in_round, shards, args=args)
            np.testing.assert_array_equal(timings[-1][1], run_graph())
            ours += [elapsed for elapsed, _ in timings]
            plain += [seconds(run_graph) for _ in range(repeat_count)]
    return statistics.median(ours), statistics.median(plain)


def sum_latency(setup: Setup) -> Iterator[Result]:
    """A broadcast and sum of 480 kB inside a round on 2 workers, beside a plain Dask graph."""
    for route, is_direct in {"directly": True, "through the scheduler": False}.items():
        with local_client(direct_to_workers=is_direct) as client:
            ours, plain = _time_sums(client, np.ones(60_000), max(3, setup.scaled(20)))
        yield Result(
            f"a broadcast and sum of 480 kB inside a round; the client reaches the workers {route}",
            f"{ours * 1000:.1f} ms; a Dask graph {plain * 1000:.1f} ms: {ours / plain:.2f} times",
            "at most 0.25 times",
            ours <= plain / 4,
        )
