"""Shards on disk. Most tests shrink the room in memory, so that small data goes there."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client

import dasktrain as dt
from dasktrain.runtime import disk
from tests.helpers import (
    Stop,
    assert_nothing_left,
    assert_same_trees,
    at_round,
    kill_a_worker,
    start_cluster,
    stop,
)

X, Y = dt.make_clicks(3000, n_chunks=7)


def trees(**params):
    return dt.BoostedTreesClassifier(n_estimators=6, max_depth=2, **{"n_shards": 4, **params})


@pytest.fixture(scope="module")
def expected():
    return trees().fit(X, Y)


@pytest.fixture
def no_room(expected, monkeypatch, tmp_path):
    monkeypatch.setattr("dasktrain.runtime.scope.get_memory_budget", lambda *_: 0)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        yield tmp_path


def files_in(*folders):
    return {f: f.stat().st_mtime_ns for d in folders for f in Path(d).glob("dasktrain-*/[!.]*")}


def folders_of(client):
    return client.run(lambda dask_worker: dask_worker.local_directory).values()


def test_shards_are_written_once_and_removed(no_room, expected):
    seen = []
    model = trees().fit(X, Y, callback=lambda _: seen.append(files_in(no_room)))
    assert_same_trees(model, expected)
    assert len(seen[0]) == 4
    assert seen[0] == seen[-1]
    assert not model.report_.fits_in_memory
    with pytest.raises(Stop):
        trees().fit(X, Y, callback=at_round(2, stop))
    assert not list(no_room.iterdir())


@pytest.mark.parametrize("solver", ["lbfgs", "dual"])
def test_linear_models_use_the_disk_too(solver, request):
    rows = dt.make_wide(2000, 10**6, n_chunks=3)
    model = dt.LogisticRegression(solver=solver, standardize=True, max_iter=4, tol=None)
    coef, seen = model.fit(*rows).coef_, []
    folder = request.getfixturevalue("no_room")
    model.fit(*rows, callback=lambda _: seen.append(files_in(folder)))
    np.testing.assert_allclose(model.coef_, coef, atol=1e-9)
    assert seen[0]
    assert seen[0] == seen[-1]


def test_a_deleted_file_is_a_lost_shard(no_room, expected):
    model = trees().fit(X, Y, callback=at_round(2, lambda: os.remove(min(files_in(no_room)))))
    assert_same_trees(model, expected)
    assert model.report_.n_recoveries == 1


def test_only_a_killed_workers_files_are_made_again(no_room, expected, own_client):
    folders, seen = set(folders_of(own_client)), []

    def callback(record):
        seen.append(files_in(*folders_of(own_client)) if record.round in (1, 6) else None)
        if record.round == 2:
            kill_a_worker(own_client)

    assert_same_trees(trees().fit(X, Y, callback=callback), expected)
    assert len(seen[0].items() & seen[-1].items()) == 2
    assert not files_in(*folders_of(own_client))
    assert len(folders & set(folders_of(own_client))) == 1
    assert_nothing_left(own_client)


def test_files_move_to_a_new_worker(no_room, expected, monkeypatch):
    monkeypatch.setattr("dasktrain.runtime.training._SETTLE_SECONDS", 0)
    with start_cluster(1, processes=False) as cluster, Client(cluster) as client:
        counts = []

        def callback(record):
            counts.append([len(files_in(folder)) for folder in folders_of(client)])
            if record.round == 2:
                cluster.scale(2)
                client.wait_for_workers(2)

        assert_same_trees(trees().fit(X, Y, callback=callback), expected)
    assert (counts[0], counts[-1]) == ([4], [2, 2])


def test_large_input_that_changes_between_reads_is_an_error(no_room):
    rows = da.zeros((400, 2), chunks=(100, 2)).map_blocks(
        lambda block: np.random.default_rng().random(block.shape), dtype=float
    )
    with pytest.raises(ValueError, match="Seed whatever is random"):
        trees().fit(rows, rows[:, 0] > 0.5)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk_says_what_is_needed(no_room, monkeypatch, when):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if when == "before":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(disk, "open", full, raising=False)
    with pytest.raises(dt.ClusterError, match=f"needs 137.70 kiB of disk in {no_room}"):
        trees().fit(X, Y)
    assert not list(no_room.iterdir())


def test_a_worker_that_is_too_small_says_what_is_needed():
    with start_cluster(1, memory_limit="600MB") as cluster, Client(cluster) as client:
        workers = set(client.nthreads())
        with pytest.raises(
            dt.ClusterError, match=r"needs at least .* a chunk of X .* smaller chunks"
        ):
            trees().fit(*dt.make_clicks(10_000_000, n_chunks=2))
        rows = da.ones((6_000_000, 1), chunks=500_000, dtype=np.float32)
        with pytest.raises(dt.ClusterError, match=r"needs at least .* a shard .* raise n_shards"):
            dt.BoostedTreesRegressor(n_shards=1).fit(rows, rows[:, 0], rows[:, 0])
        assert set(client.nthreads()) == workers


def test_the_scheduler_holds_as_many_tasks_in_every_round(client):
    tasks, counts = client.cluster.scheduler.tasks, []
    model = dt.BoostedTreesClassifier(n_estimators=40, max_depth=1, tol=None)
    model.fit(X, Y, validation=(X, Y), callback=lambda _: counts.append(len(tasks)))
    assert min(counts[-10:]) <= max(counts[:10])


def test_without_a_client_input_over_the_memory_limit_is_spilled(monkeypatch, tmp_path):
    def create_chunk(block_id=None):
        file_counts.append(len(files_in(tmp_path)))
        return np.random.default_rng(block_id[0]).normal(size=(1000, 10))

    file_counts = []
    rows = da.map_blocks(create_chunk, chunks=((1000,) * 20, (10,)), meta=np.empty((0, 0)))
    model = dt.LogisticRegression(solver="lbfgs", max_iter=3, tol=None)
    expected_coef = model.fit(rows, rows[:, 0] > 0).coef_
    file_counts.clear()
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", rows.nbytes // 2)
    with dask.config.set({"temporary-directory": str(tmp_path), "num_workers": 2}):
        model.fit(rows, rows[:, 0] > 0)
    np.testing.assert_allclose(model.coef_, expected_coef, atol=1e-9)
    assert not model.report_.fits_in_memory
    assert len(file_counts) == 20  # each chunk was computed once
    assert file_counts[-1] >= 14  # by then, all but 2 of the earlier chunks, and those in progress
    assert not list(tmp_path.iterdir())


def test_a_worker_that_cannot_spill_is_not_blamed_on_memory(monkeypatch):
    def pause_workers(client):
        client.run(
            lambda dask_worker: setattr(dask_worker.memory_manager, "memory_pause_fraction", 1e-9)
        )

    monkeypatch.setattr("dasktrain.runtime.health._DISK_SECONDS", 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    with start_cluster(1, processes=False) as cluster, Client(cluster) as client:
        (directory,) = folders_of(client)
        model = dt.SGDClassifier(max_steps=10**6, tol=None)
        with pytest.raises(dt.ClusterError, match=f"kiB of disk in {directory}, .* is full"):
            model.fit(X, Y, callback=at_round(2, lambda: pause_workers(client)))
