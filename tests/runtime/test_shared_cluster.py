"""Adaptive clusters, and clusters whose workers are busy or frozen."""

import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, Event, get_worker

import dasktrain as dt
from dasktrain.runtime import tree_reduce
from dasktrain.runtime.scope import open_scope
from tests.helpers import (
    Stop,
    assert_same_trees,
    at_round,
    eventually,
    planted,
    start_cluster,
    stop,
)

X, Y = planted()


def fit_trees(callback=None, **parameters):
    model = dt.BoostedTreesClassifier(n_estimators=4, max_depth=2, **parameters)
    return model.fit(da.from_array(X, (30, -1)), da.from_array(Y, 30), callback=callback)


@pytest.fixture(scope="module")
def expected():
    return fit_trees()


def list_plugins(client):
    return [name for name in client.cluster.scheduler.plugins if name.startswith("dasktrain")]


def test_an_adaptive_cluster_scales_up_for_a_fit_and_down_only_after_it(expected):
    with start_cluster(0, processes=False) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=1)
        model = fit_trees()
        assert (model.report_.n_workers, model.report_.n_shards) == (2, 2)
        assert_same_trees(model, expected)
        assert eventually(lambda: not client.nthreads())


def test_workers_are_not_scaled_down_under_a_fit(client):
    scheduler, candidates = client.cluster.scheduler, []
    fit_trees(lambda _: candidates.extend(scheduler.workers_to_close(n=1)))
    assert not candidates
    assert scheduler.workers_to_close(n=1)


@contextmanager
def block_worker(client, reason):
    """Yield a function that makes one worker busy or frozen, until the block ends."""
    (address, pid), futures = min(client.run(os.getpid).items()), []
    started, finished = Event(), Event()

    def block():
        if reason == "frozen":
            return os.kill(pid, signal.SIGSTOP)
        futures.append(client.submit(lambda: (started.set(), finished.wait()), workers=address))
        assert started.wait(20)

    try:
        yield block
    finally:
        os.kill(pid, signal.SIGCONT)
        finished.set()
        client.gather(futures)


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr("dasktrain.runtime.session._HANDSHAKE_SECONDS", 1.5)
    monkeypatch.setattr("dasktrain.runtime.health._MIN_FROZEN_SECONDS", 0)


@pytest.mark.parametrize("reason", ["busy", "frozen"])
def test_a_blocked_worker_is_left_out_from_the_start(expected, client, short_timeouts, reason):
    with block_worker(client, reason) as block:
        block()
        model = fit_trees()
    assert (model.report_.n_workers, model.report_.n_recoveries) == (1, 0)
    assert_same_trees(model, expected)


@pytest.mark.parametrize("reason", ["busy", "frozen"])
def test_a_worker_that_blocks_during_a_fit_is_left_out(expected, client, short_timeouts, reason):
    fit_trees()  # compiling may delay the heartbeats
    with block_worker(client, reason) as block, dask.config.set({"dasktrain.stall-timeout": "5s"}):
        model = fit_trees(at_round(2, block))
    assert model.report_.n_workers == 1
    assert_same_trees(model, expected)


def test_a_worker_that_runs_another_fits_input_is_not_busy(client):
    started, finished = Event(), Event()

    def wait_for_event(block):
        started.set()
        finished.wait()
        return block

    slow_X = da.from_array(X, -1).map_blocks(wait_for_event, meta=X)
    with ThreadPoolExecutor() as pool:
        other_fit = pool.submit(dt.Ridge().fit, slow_X, Y)
        try:
            assert started.wait(20)
            with open_scope() as scope:
                assert len(scope.executor.workers) == 2
        finally:
            finished.set()
        other_fit.result()


def describe_process():
    return repr(signal.getsignal(signal.SIGINT)), len(gc.callbacks)


def test_a_fit_restores_the_workers(client):
    def interrupt_workers():
        fit_trees()  # the end of a second fit must leave the first one protected
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGINT)
        stop()

    before = client.run(describe_process)
    assert "SIG_IGN" not in str(before)
    with pytest.raises(Stop):
        fit_trees(at_round(2, interrupt_workers))
    assert client.run(describe_process) == before
    assert not list_plugins(client)


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_a_worker_that_joins_early_gets_a_shard(expected, monkeypatch, is_repeatable):
    monkeypatch.setattr("dasktrain.runtime.training._SETTLE_SECONDS", 0)
    with start_cluster(1, processes=False) as cluster, Client(cluster) as client:
        scale_up = at_round(2, lambda: (cluster.scale(2), client.wait_for_workers(2)))
        if is_repeatable:
            assert_same_trees(model := fit_trees(scale_up), expected)
        else:  # reading it again would give other rows
            noisy_X = da.from_array(X).map_blocks(
                lambda block: np.random.default_rng().normal(block), meta=X
            )
            model = dt.SGDClassifier(max_steps=4, tol=None).fit(noisy_X, Y, callback=scale_up)
    assert model.report_.n_shards == 1 + is_repeatable


def sleep_by_worker(shard, slow_address):
    address = get_worker().address
    time.sleep(0.035 if address == slow_address else 0.005)
    return shard


def test_a_slow_worker_gets_fewer_shards(client):
    slow_address = min(client.nthreads())
    with open_scope() as scope:
        shards = scope.persist("numbers", [(int, i) for i in range(4)], scope.assign_workers(4))
        assert shards.addresses.count(slow_address) == 2
        for _ in range(10):
            assert tree_reduce(scope, sleep_by_worker, shards, args=(slow_address,)) == 6
        scope.rebalance_shards()
        assert shards.addresses.count(slow_address) < 2
        assert tree_reduce(scope, sleep_by_worker, shards, args=(slow_address,)) == 6
