import gc
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import dasktrain as dt
from dasktrain.runtime import training as training_loop
from tests.graph.graphs import EDGES, make
from tests.helpers import (
    Stop,
    assert_nothing_left,
    at_round,
    eventually,
    kill_a_worker,
    our_keys,
    start_cluster,
    stop,
)

LAZY = dd.from_pandas(EDGES, 3)


def rank(graph, **options):
    return dt.pagerank(graph, max_iter=6, tol=None, **options)


@pytest.fixture(scope="module")
def expected():
    with make(n_shards=1) as graph:
        return rank(graph), dt.connected_components(graph)


def assert_same(graph, expected, **options):
    pd.testing.assert_series_equal(rank(graph, **options), expected[0], rtol=1e-12)
    pd.testing.assert_series_equal(dt.connected_components(graph), expected[1])


def test_edges_are_persisted_once_and_all_is_freed(expected, client):
    tasks, counts = client.cluster.scheduler.tasks, []
    with make(LAZY, n_shards=2) as graph:
        # A shard has a block, a routing table and its positions.
        assert eventually(lambda: sum(map(len, client.has_what().values())) == 2 * 3)
        held = set(our_keys(client))
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: assert_same(graph, expected), range(2)))
        dt.pagerank(graph, max_iter=30, tol=None, callback=lambda _: counts.append(len(tasks)))
        assert max(counts[15:]) <= max(counts[:15])
        assert graph.report_.rounds["bytes_moved"].min() > 8 * 20
        with pytest.raises(Stop):
            rank(graph, callback=at_round(2, stop))
        with pytest.raises(ZeroDivisionError):
            dt.pregel(graph, 0, "copy", lambda *_: 1 / 0, direction="both")
        assert eventually(lambda: set(our_keys(client)) == held)
    assert_nothing_left(client)
    make(LAZY)  # and dropped at once
    assert_nothing_left(client)
    with pytest.raises(ValueError, match="weight contains"):
        make(LAZY.assign(weight=LAZY["weight"] / 0))


def test_inside_a_workers_task(expected, client):
    def task():
        with make() as graph:
            return rank(graph), graph.report_.n_workers

    ranks, n_workers = client.submit(task).result()
    pd.testing.assert_series_equal(ranks, expected[0], rtol=1e-12)
    assert n_workers == 2


def test_a_graph_follows_the_active_client(expected):
    edges = EDGES.copy()
    with make(edges) as graph:
        edges.loc[:, ["source", "weight"]] = 1
        with start_cluster(processes=False) as cluster, Client(cluster):
            assert_same(graph, expected)
            assert graph.report_.engine == "cluster"
        assert_same(graph, expected)


def test_a_killed_worker_changes_nothing(expected, own_client, monkeypatch):
    monkeypatch.setattr(training_loop.SnapshotSchedule, "is_due", lambda _: True)
    with make(LAZY) as graph:
        found = rank(graph, callback=at_round(3, lambda: kill_a_worker(own_client)))
        pd.testing.assert_series_equal(found, expected[0], rtol=1e-12)
        assert graph.report_.n_recoveries >= 1
        own_client.restart()
        assert_same(graph, expected)
    assert_nothing_left(own_client)


@pytest.mark.parametrize("room", [300, 1e9])
def test_on_disk_or_not_with_workers_added_and_retired(room, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(training_loop, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr("dasktrain.runtime.scope.get_memory_budget", lambda *_: room)
    with (
        start_cluster(1, processes=False, local_directory=tmp_path) as cluster,
        Client(cluster) as client,
    ):

        def callback(record):
            if record.round == 1:
                cluster.scale(3)
                client.wait_for_workers(3)
            if record.round == 4:
                client.retire_workers(list(client.nthreads())[:1])

        graph = make(LAZY, n_shards=4)
        assert_same(graph, expected, callback=callback)
        assert graph.report_.fits_in_memory == (room > 300)
        del graph
        gc.collect()
        assert_nothing_left(client)
        assert eventually(lambda: not list(tmp_path.rglob("dasktrain-*")))


def test_blocks_move_to_a_worker_that_is_busy(expected):
    with (
        start_cluster(1, processes=False) as cluster,
        Client(cluster) as client,
        make(n_shards=8) as graph,
    ):
        (old,) = client.nthreads()
        cluster.scale(2)
        client.wait_for_workers(2)
        busy = client.submit(time.sleep, 1.5, workers=list(set(client.nthreads()) - {old}))
        pd.testing.assert_series_equal(rank(graph), expected[0], rtol=1e-12)
        assert (graph.report_.n_recoveries, busy.done()) == (0, True)


def test_a_checkpoint_resumes_on_other_shards(expected, tmp_path):
    sizes = []

    def watch(record):
        sizes.extend(file.stat().st_size for file in tmp_path.iterdir())
        at_round(4, stop)(record)

    with dask.config.set({"dasktrain.checkpoint-interval": "0s"}), pytest.raises(Stop):
        rank(make(n_shards=3), checkpoint_dir=tmp_path, callback=watch)
    assert len(sizes) == 3
    with make(n_shards=2) as graph:
        rank(graph, checkpoint_dir=tmp_path, personalization=3)
        assert graph.report_.resumed_from == 0
        pd.testing.assert_series_equal(
            rank(graph, checkpoint_dir=tmp_path), expected[0], rtol=1e-12
        )
        assert graph.report_.rounds["round"].tolist() == [5, 6]
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_belongs_to_its_functions(tmp_path):
    def run(factor, **options):
        update = lambda state, message: state + factor * message  # noqa: E731
        return dt.pregel(graph, 1, "copy", update, max_iter=3, checkpoint_dir=tmp_path, **options)

    with make() as graph:
        expected = run(2)
        with pytest.raises(Stop):
            run(2, callback=at_round(2, stop))
        assert (run(3).sum() > expected.sum(), graph.report_.resumed_from) == (True, 0)
        np.testing.assert_array_equal(run(2), expected)
        assert graph.report_.resumed_from == 2
