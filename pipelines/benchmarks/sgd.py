"""What an SGD step costs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

import dasktrain as dt
from dasktrain.runtime import tree_reduce
from dasktrain.runtime.reduction import tree_shape
from dasktrain.runtime.scope import open_scope
from pipelines.benchmarks import sklearn_peer
from pipelines.benchmarks.harness import (
    PeakMemory,
    Result,
    Setup,
    in_memory,
    resident_bytes,
    seconds,
)
from pipelines.local import local_client


def fit_steps(X: Any, y: Any, steps: int, callback: Any = None, **settings: Any) -> Any:
    model = dt.SGDClassifier(max_steps=steps, tol=None, random_state=0, verbose=False, **settings)
    return model.fit(X, y, callback=callback)


def step_cost(
    setup: Setup, X: Any, y: Any, fraction: float, steps: int
) -> tuple[float, float, Any]:
    """Return a step's seconds and bytes, and the last model.

    A run's figure is the mean gap between callbacks, so it includes all work between rounds.
    """
    runs, steps = [], max(3, setup.scaled(steps))
    for _ in range(setup.repeats):
        ends: list[float] = []
        note = lambda _, ends=ends: ends.append(time.perf_counter())  # noqa: E731
        model = fit_steps(X, y, steps + 2, note, batch_fraction=fraction, alpha=1e-5)
        runs.append((ends[-1] - ends[1]) / steps)
    return statistics.median(runs), model.report_.rounds["bytes_moved"].median(), model


def spark(setup: Setup) -> Iterator[Result]:
    """A step on wide, beside Spark's."""
    from pipelines.benchmarks.spark_peer import SparkSGD

    plan = {1.0: (10, 20), 0.001: (100, 100)}
    with PeakMemory() as our_memory, local_client() as client:
        X, y = in_memory(client, setup.wide())
        ours = {
            fraction: step_cost(setup, X, y, fraction, plan[fraction][0])[0] for fraction in plan
        }
        path = setup.wide_file()
    with PeakMemory() as memory, closing(SparkSGD(path, X.shape[1], X.numblocks[0])) as peer:
        peer.step_seconds(0.001)  # warms the JVM
        theirs = {f: setup.median(lambda f=f: peer.step_seconds(f)) for f in plan}  # type: ignore[misc]
    for fraction, (_, target) in plan.items():
        ratio = theirs[fraction] / ours[fraction]
        yield Result(
            f"wide, 1M rows: a step at fraction {fraction:g}",
            f"{ours[fraction] * 1000:.0f} ms; Spark {theirs[fraction]:.1f} s: {ratio:.0f} times "
            f"faster. Peak {our_memory.gigabytes:.1f} GB; Spark {memory.gigabytes:.1f} GB",
            f"{target} times faster",
            ratio >= target,
        )


def _nothing(*_: Any, **__: Any) -> int:
    return 0


def empty_round_seconds(client: Any, n_shards: int, depth: int) -> float:
    """Time an empty reduction: through our runtime or plain Dask, whichever is quicker."""
    (blocks,) = in_memory(client, [da.zeros(n_shards, chunks=1)])
    fan_in = tree_shape(n_shards, depth)[0]
    plain = [seconds(blocks.sum(split_every=fan_in).compute) for _ in range(20)]
    with open_scope() as scope:
        parts = scope.persist("empty", [(_nothing,)] * n_shards, scope.assign_workers(n_shards))
        ours = [
            seconds(lambda: tree_reduce(scope, _nothing, parts, depth=depth)) for _ in range(20)
        ]
    return min(statistics.median(plain), statistics.median(ours))


def full_size(setup: Setup) -> Iterator[Result]:
    """Small and full steps on wide at 20M rows. Needs about 16 GB."""
    with PeakMemory() as memory, local_client() as client:
        X, y = in_memory(client, setup.wide(20_000_000, n_chunks=max(4, setup.scaled(256))))
        full, full_bytes, _ = step_cost(setup, X, y, 1.0, 3)
        small, small_bytes, model = step_cost(setup, X, y, 0.001, 100)
        report = model.report_
        empty = empty_round_seconds(client, report.n_shards, report.depth)
    yield Result(
        "wide, full size: memory",
        f"peak {memory.gigabytes:.1f} GB, the input's {report.data_bytes / 1e9:.1f} GB included; "
        f"{report.n_shards} shards, loaded in {report.load_seconds:.0f} s; "
        f"{report.spilled_bytes / 1e9:.1f} GB spilled",
        "under 16 GB",
        memory.gigabytes < 16,
    )
    yield Result(
        "wide, full size: a step at 0.001, in empty rounds",
        f"{small * 1000:.0f} ms; an empty round {empty * 1000:.0f} ms: {small / empty:.1f} rounds",
        "at most 4",
        small <= 4 * empty,
    )
    yield Result(
        "wide, full size: a step at 0.001, beside a full step",
        f"{small * 1000:.0f} ms and {small_bytes / 1e6:.1f} MB; full {full:.2f} s and "
        f"{full_bytes / 1e6:.0f} MB: "
        f"{full / small:.0f} and {full_bytes / small_bytes:.0f} times cheaper",
        "15 times cheaper in both",
        min(full / small, full_bytes / small_bytes) >= 15,
    )


def time_to_loss(setup: Setup) -> Iterator[Result]:
    """The whole fit to scikit-learn's held-out loss after three epochs."""
    held_out = setup.wide(100_000, first_row=10**9)
    X_test, y_test = sklearn_peer.to_scipy(held_out[0]), held_out[1].compute()

    def loss(model: Any) -> float:
        return dt.log_loss(y_test, model.predict_proba(X_test))

    with PeakMemory() as memory, local_client() as client:
        X, y = in_memory(client, setup.wide())
        local = sklearn_peer.to_scipy(X), y.compute()
        grid = [alpha / setup.scale for alpha in (1e-6, 3e-6, 1e-5, 3e-5, 1e-4)]
        goal, alpha = min((loss(sklearn_peer.three_epochs(*local, a)), a) for a in grid)
        for steps in range(8, 200, 4):
            if (reached := loss(fit_steps(X, y, steps, alpha=alpha))) <= goal:
                break
        ours, theirs = setup.race(
            lambda: fit_steps(X, y, steps, alpha=alpha),
            lambda: sklearn_peer.three_epochs(*local, alpha),
        )
    yield Result(
        "wide, 1M rows: time to scikit-learn's held-out loss",
        f"{ours:.2f} s to {reached:.4f}, in {steps} steps; "
        f"scikit-learn {theirs:.2f} s to {goal:.4f}, "
        f"at alpha {alpha:g}: {ours / theirs:.2f} times its time. "
        f"Peak {memory.gigabytes:.1f} GB for both",
        "at most 2 times",
        reached <= goal and ours <= 2 * theirs,
    )


def width(setup: Setup) -> Iterator[Result]:
    """The same batch over 30M columns and over 1M."""
    with local_client() as client:
        data = [in_memory(client, setup.wide(n_columns=n)) for n in (30_000_000, 1_000_000)]
        once = replace(setup, repeats=1)
        laps = [
            [step_cost(once, X, y, 0.001, 100)[0] for X, y in data] for _ in range(setup.repeats)
        ]
    wide, narrow = np.median(laps, axis=0)
    yield Result(
        "a batch of 1,000 rows over 30M columns and over 1M",
        f"{wide * 1000:.1f} ms and {narrow * 1000:.1f} ms: {wide / narrow:.2f} times",
        "at most 1.3 times",
        wide <= 1.3 * narrow,
    )


def long_run(setup: Setup) -> Iterator[Result]:
    """Time, memory and tasks over 2,000 steps."""
    steps = max(40, setup.scaled(2000))
    with local_client() as client:
        X, y = in_memory(client, setup.wide())
        tasks = client.cluster.scheduler.tasks
        before, samples = set(tasks), []

        def sample(record: Any) -> None:
            if record.round % max(1, steps // 200) == 0:
                # The same loop every time shows how much the machine's own speed has drifted.
                loop = seconds(lambda: sum(range(500_000)))
                samples.append((len(tasks), resident_bytes(), loop))

        times = fit_steps(X, y, steps, sample, batch_fraction=0.001).report_.rounds["seconds"]
        time.sleep(0.5)
        left = len(set(tasks) - before)
    tenths = np.array_split(times.to_numpy(), 10), np.array_split(samples, 10)
    step, sampled = ([part[1], part[-1]] for part in tenths)
    first, last = (np.median(part) for part in step)
    n_tasks, memory = ([part[:, column].max() for part in sampled] for column in (0, 1))
    loop = [np.median(part[:, 2]) for part in sampled]
    yield Result(
        "2,000 steps: the second tenth, then the last",
        f"{first * 1000:.1f} then {last * 1000:.1f} ms, while a fixed loop took "
        f"{loop[0] * 1000:.1f} then {loop[1] * 1000:.1f} ms; "
        f"{memory[0] / 1e9:.3f} then {memory[1] / 1e9:.3f} GB; "
        f"{n_tasks[0]:.0f} then {n_tasks[1]:.0f} tasks; {left} keys left",
        "flat; no key left",
        last < 1.25 * first
        and memory[1] < 1.05 * memory[0]
        and n_tasks[1] <= n_tasks[0] + 3
        and not left,
    )


def larger_than_memory(setup: Setup) -> Iterator[Result]:
    """Lazy input of twice the workers' memory."""
    with local_client(memory_limit="1GB") as client:
        workers = set(client.nthreads())
        X, y = setup.wide(16_000_000, 1_000_000, n_chunks=max(4, setup.scaled(256)))
        report = fit_steps(X, y, max(3, setup.scaled(300)), batch_fraction=0.001).report_
        n_restarts = len(workers - set(client.nthreads()))
    yield Result(
        "wide, 16M rows by 1M columns, lazy, on two workers of 1 GB",
        f"{report.data_bytes / 1e9:.1f} GB in {report.n_shards} shards, "
        f"{report.spilled_bytes / 1e9:.1f} GB "
        f"spilled; loaded in {report.load_seconds:.0f} s; "
        f"{report.rounds['seconds'].mean() * 1000:.0f} ms "
        f"a step at 0.001; {n_restarts} restarts",
        "no restart",
        n_restarts == 0,
    )
