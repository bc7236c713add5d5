import gc
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
from dask.core import get_dependencies

from dasktrain.runtime import tree_reduce
from dasktrain.runtime.executor import Worker
from dasktrain.runtime.meter import FIGURES, Meter
from dasktrain.runtime.probe import CLIENT, Hop, Run, timing_collections
from dasktrain.runtime.reduction import build_tree, tree_shape
from dasktrain.runtime.scope import open_scope


def count_levels(graph, key):
    below = {count_levels(graph, other) for other in get_dependencies(graph, key)}
    assert len(below) <= 1
    return 1 + below.pop() if below else 0


@pytest.mark.parametrize("depth", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("n_shards", [1, 2, 3, 8, 9, 16, 125, 256])
def test_the_graph_has_the_levels_that_are_reported(n_shards, depth):
    work = build_tree("token", 0, [(int, None)] * n_shards, ["home"] * n_shards, sum, depth)
    levels = count_levels(work.tasks, work.keys[0])
    assert levels == tree_shape(n_shards, depth)[1] <= depth
    assert len(work.addresses) == n_shards
    if n_shards in (1, 2, 8, 16, 256):
        assert levels == min(depth, max(1, math.log2(n_shards)))


def block(value, size):
    return np.full(size, float(value))


def test_every_hop_is_timed_and_counted(client):
    with open_scope() as scope:
        parts = scope.persist("numbers", [(int, i) for i in range(4)], scope.assign_workers(4))
        scope.meter.restart()
        total = tree_reduce(scope, block, parts, args=(100_000,), depth=2)
        reading = scope.meter.read()
    assert (total == 6).all()
    figures = {level: dict(zip(FIGURES, row, strict=True)) for level, row in reading.levels.items()}
    assert [figures[level]["bytes_moved"] for level in (1, 2, CLIENT)] == [0, 800_000, 800_000]
    assert figures[CLIENT]["transfer"] > 0
    assert all(figures[level]["compute"] > 0 for level in (0, 1, 2))
    attributed = sum(sum(row[:4]) for row in reading.levels.values())
    assert attributed + reading.unattributed == pytest.approx(reading.seconds)


def collect_and_sleep(_):
    gc.collect()
    time.sleep(0.02)
    return 1


def test_garbage_collection_is_told_apart():
    with open_scope() as scope, timing_collections():
        tree_reduce(
            scope, collect_and_sleep, scope.persist("one", [(int,)], scope.assign_workers(1))
        )
        compute, collecting, *_ = scope.meter.read().levels[0]
    assert compute >= 0.019
    assert collecting > 0


RUNS = [Run(0, 1, 4, 0, "a"), Run(0, 2, 5, 0, "b"), Run(1, 8, 9, 0.25, "a")]
HOPS = [Hop(1, 6, 7, 100, "b", "a"), Hop(CLIENT, 9.5, 10, 10, "a", None)]
EXPECTED = {0: [4, 0, 0, 1, 0], 1: [0.75, 0.25, 1, 2, 100], CLIENT: [0, 0, 0.5, 1.5, 10]}


def engine(clock_offsets):
    workers = [Worker("a", 1), Worker("b", 1)]
    return SimpleNamespace(workers=workers, clock_offsets=clock_offsets, hop_count=1)


def test_each_moment_counts_once():
    meter = Meter()
    meter.reduced(0, 11, RUNS, HOPS, engine({}))
    assert meter.read().levels == EXPECTED


def test_skewed_clocks_are_corrected_or_left_unattributed():
    runs = [run._replace(start=run.start + 50, end=run.end + 50) for run in RUNS]
    hops = [HOPS[0]._replace(start=56, end=57), HOPS[1]._replace(start=59.5)]
    known, unknown = Meter(), Meter()
    known.reduced(0, 11, runs, hops, engine({"a": 50, "b": 50}))
    assert known.read().levels == EXPECTED
    unknown.reduced(0, 11, runs, hops, engine({}))
    assert [figures[2:4] for figures in unknown.read().levels.values()] == [[0, 0]] * 3
