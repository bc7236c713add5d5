"""The round loop, on an algorithm whose state lives on the workers."""

import os
import signal
import threading
import time
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, get_worker

import dasktrain as dt
from dasktrain.runtime import Field, IterationResult, Loader, Shards, run_training_loop, tree_reduce
from tests.helpers import (
    assert_nothing_left,
    at_round,
    eventually,
    kill_a_worker,
    planted,
    start_cluster,
)


@dataclass
class Numbers:
    shards: Shards
    fingerprint: str


def rows_of(first_row, values):
    return values["x"]


def accumulate(n_rounds, cut_every=5):
    """Add the data to a running total in each round, and cut its lineage every few."""

    def algorithm(scope, data, state):
        rows = data.shards.parts
        done = state["done"] if state else 0
        total = (
            scope.scatter(state["total"], rows.addresses)
            if state
            else scope.map(np.zeros_like, rows)
        )
        for number in range(done + 1, n_rounds + 1):
            total = scope.map(np.add, total, rows, consume=[total])
            loss, state = tree_reduce(scope, np.sum, total), None
            if number % cut_every == 0:
                values = scope.gather(total)
                scope.release(total)
                total = scope.scatter(values, rows.addresses)
                state = {"done": number, "total": values}
            yield IterationResult(float(loss), state)
        return np.concatenate(scope.gather(total))

    return algorithm


def run(algorithm, x=None, **options):
    loader = Loader([Field("x", da.arange(100, chunks=10) if x is None else x, np.asarray)], 4)

    def load(scope):
        loader.read(scope)
        return Numbers(loader.build(scope, rows_of), loader.fingerprint)

    return run_training_loop("test", load, algorithm, **options)


def test_cutting_lineage_keeps_the_scheduler_flat(client):
    def count_tasks(cut_every):
        counts = []
        run(
            accumulate(30, cut_every),
            callback=lambda _: counts.append(len(client.cluster.scheduler.tasks)),
        )
        assert_nothing_left(client)
        return max(counts[20:]) - max(counts[:10])

    assert count_tasks(5) <= 8 < 70 <= count_tasks(100)


def test_lost_state_is_replayed_from_the_snapshot(own_client):
    rounds = []

    def callback(record):
        rounds.append(record.round)
        if record.round == 8:
            kill_a_worker(own_client)

    total, history = run(accumulate(12), callback=callback)
    np.testing.assert_array_equal(total, 12 * np.arange(100))
    assert rounds == list(range(1, 13))
    assert history.n_recoveries >= 1
    assert history.recovery_seconds > 0
    assert_nothing_left(own_client)


def test_shards_spread_to_a_new_worker():
    homes = []

    def algorithm(scope, data, state):
        for _ in range(2):
            homes.append(set(data.shards.parts.addresses))
            assert not scope.executor.misplaced(data.shards.parts.keys, data.shards.parts.addresses)
            yield IterationResult(0.0, None)

    with start_cluster(1, processes=False) as cluster, Client(cluster) as client:

        def grow():
            cluster.scale(2)
            client.wait_for_workers(2)
            time.sleep(1.1)

        run(algorithm, callback=at_round(1, grow))
    assert list(map(len, homes)) == [1, 2]


def test_ctrl_c_waits_for_the_update_to_finish(tmp_path):
    def algorithm(scope, data, state):
        state = state or {"halves": 0}
        while state["halves"] < 10:
            tree_reduce(scope, np.sum, data.shards.parts)
            state["halves"] += 1
            if state["halves"] == 5:
                signal.raise_signal(signal.SIGINT)
            state["halves"] += 1
            yield IterationResult(0.0, state)
        return state["halves"]

    with pytest.raises(KeyboardInterrupt):
        run(algorithm, checkpoint_dir=tmp_path)
    halves, history = run(algorithm, checkpoint_dir=tmp_path)
    assert (halves, history.resumed_from) == (10, 3)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_inside_a_finalizer_is_not_lost():
    class Interrupts:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(accumulate(3), callback=at_round(1, Interrupts))


def test_ctrl_c_ends_a_wait_for_tasks(client):
    def algorithm(scope, data, state):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        yield IterationResult(tree_reduce(scope, lambda _: time.sleep(2), data.shards.parts), None)

    with pytest.raises(KeyboardInterrupt):
        run(algorithm, callback=lambda _: pytest.fail("the round should not finish"))


def pause(dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = 1e-9


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (
            lambda client: (
                client.retire_workers(list(client.nthreads())[:1]) and client.cluster.scale(0)
            ),
            "no workers",
        ),
        (lambda client: client.run(pause), "2 of 2 workers are paused"),
        (lambda client: client.close(), "client is closed"),
    ],
    ids=["no workers", "paused", "closed"],
)
def test_a_cluster_that_cannot_go_on_gives_an_error(harm, message, tmp_path):
    model = dt.SGDClassifier(max_steps=10**6, tol=None, checkpoint_dir=tmp_path)
    with (
        dask.config.set(scheduler=None),  # a client closed inside its own block leaves this set
        start_cluster(processes=False) as cluster,
        Client(cluster) as client,
        dask.config.set({"dasktrain.stall-timeout": "2s"}),
        pytest.raises(dt.ClusterError, match=message),
    ):
        model.fit(*planted(), callback=at_round(2, lambda: harm(client)))
    assert len(list(tmp_path.iterdir())) == 1


def pause_own_worker(block, address):
    if (worker := get_worker()).address == address:
        pause(worker)
        time.sleep(0.5)
    return block


def test_the_others_take_over_from_a_worker_that_pauses_while_loading():
    X, y = planted()
    with (
        start_cluster(processes=False) as cluster,
        Client(cluster) as client,
        dask.config.set({"dasktrain.stall-timeout": "6s"}),
    ):
        rows = da.from_array(X, (30, -1))
        rows = rows.map_blocks(pause_own_worker, min(client.nthreads()), meta=X)
        assert dt.SGDClassifier(max_steps=3, tol=None).fit(rows, y).report_.n_workers == 1


@pytest.mark.parametrize("from_round", [0, 2])
def test_the_others_take_over_from_a_paused_worker(from_round):
    with (
        start_cluster(processes=False) as cluster,
        Client(cluster) as client,
        dask.config.set({"dasktrain.stall-timeout": "6s"}),
    ):

        def pause_one():
            client.run(pause, workers=[min(client.nthreads())])
            assert eventually(lambda: len(cluster.scheduler.running) == 1)

        if from_round == 0:
            pause_one()
        model = dt.SGDClassifier(max_steps=6, tol=None)
        model.fit(*planted(), callback=at_round(from_round, pause_one))
        assert (model.n_steps_, model.report_.n_workers) == (6, 1)


def test_ctrl_c_after_the_last_round_keeps_the_checkpoint(tmp_path):
    def algorithm(scope, data, state):
        yield IterationResult(0.0, {})
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(algorithm, checkpoint_dir=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


class InterruptsWhenSent:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        return int, ()


def test_ctrl_c_during_a_scatter_leaves_nothing(client):
    def algorithm(scope, data, state):
        scope.scatter([InterruptsWhenSent(), 1, 2, 3], data.shards.parts.addresses)
        yield IterationResult(0.0, None)

    with pytest.raises(KeyboardInterrupt) as interrupted:
        run(algorithm)
    time.sleep(1)  # the abandoned scatter arrives
    assert_nothing_left(client)
    del interrupted


def test_a_slow_task_is_not_a_stall(client):
    x = da.arange(4, chunks=4).map_blocks(lambda block: time.sleep(4) or block, meta=np.arange(0))
    with dask.config.set({"dasktrain.stall-timeout": "2s"}):
        assert run(accumulate(1), x)[0].tolist() == [0, 1, 2, 3]


def test_input_that_kills_every_worker_ends_in_an_error():
    x = da.arange(4, chunks=4).map_blocks(lambda _: os._exit(1), meta=np.arange(0))
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        start_cluster() as cluster,
        Client(cluster),
        pytest.raises(dt.ClusterError, match=r"lost several times.*give them more"),
    ):
        run(accumulate(1), x)


def test_a_tasks_own_oserror_is_not_taken_for_a_fault(client, tmp_path):
    x = da.arange(4, chunks=4).map_blocks(lambda _: np.load(tmp_path / "gone"), meta=np.arange(0))
    with pytest.raises(FileNotFoundError, match="gone"):
        run(accumulate(1), x)


def test_the_progress_bar(capsys):
    run(accumulate(3), max_rounds=3)
    assert not capsys.readouterr().err
    run(accumulate(3), max_rounds=3, verbose=True)
    assert "3/3" in capsys.readouterr().err


def allocator_is_reusing():
    from dasktrain.runtime import allocator

    return allocator._reusing.locked(), allocator._APPLIES


def test_workers_get_dasks_allocator_setting_back(client):
    run(accumulate(1))
    assert all(reusing == applies for reusing, applies in client.run(allocator_is_reusing).values())
    time.sleep(4)
    assert not any(reusing for reusing, _ in client.run(allocator_is_reusing).values())
