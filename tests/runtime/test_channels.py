"""Steps that use a worker's threads, or exchange messages."""

import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from distributed import Client, Status, get_worker

from dasktrain.errors import ClusterError, WorkerLostError
from dasktrain.runtime import Communicator, all_to_all, channel, tree_reduce, update_and_reduce
from dasktrain.runtime.connecting import local_cluster
from dasktrain.runtime.scope import open_scope
from tests.helpers import assert_nothing_left, eventually

BARRIER = threading.Barrier(3, timeout=20)


@pytest.fixture(scope="module")
def threaded_cluster():
    with local_cluster(n_workers=5, threads_per_worker=3, processes=False) as cluster:
        yield cluster


@pytest.fixture
def threaded_client(threaded_cluster):
    with Client(threaded_cluster) as client:
        yield client
        assert_no_channel_left(client)


def list_channel_traces(dask_worker):
    threads = [thread.name for thread in threading.enumerate()]
    threads = [name for name in threads if name.startswith("dasktrain-shard")]
    return [*threads, *channel._channels, *(dask_worker.handlers.keys() & {"dasktrain"})]


def assert_no_channel_left(client):
    assert_nothing_left(client)
    assert eventually(lambda: not any(client.run(list_channel_traces).values()))


def persist_numbers(scope, count):
    return scope.scatter(list(range(count)), scope.assign_workers(count), recomputable=False)


def wait_for_two_others(number):
    BARRIER.wait()
    return [number]


def test_a_task_runs_its_shards_at_once(threaded_client):
    with open_scope() as scope:
        numbers = scope.scatter([0, 1, 2], scope.assign_workers(1) * 3)
        assert tree_reduce(scope, wait_for_two_others, numbers) == [0, 1, 2]


def add_one(number):
    return number + 1, [number]


@pytest.mark.parametrize("shard_count", [2, 15, 37])
def test_state_is_kept_in_one_key_for_each_group(threaded_client, shard_count):
    with open_scope() as scope:
        numbers = persist_numbers(scope, shard_count)
        for _ in range(2):
            numbers, total = update_and_reduce(scope, add_one, numbers, args=())
        assert sorted(total) == list(range(1, shard_count + 1))
        assert scope.gather(numbers) == list(range(2, shard_count + 2))
        assert len(set(numbers.keys)) == {2: 2, 15: 5, 37: 15}[shard_count]


def pack_pair(number, shard):
    if number < 0:
        raise ValueError("negative number")
    return number, shard


def return_messages(shard, messages):
    return ([(shard, messages)],)


def exchange_pairs(values):
    with open_scope() as scope:
        numbers = scope.scatter(values, scope.assign_workers(len(values)), recomputable=False)
        source = (pack_pair, numbers)
        totals = [
            all_to_all(scope, return_messages, numbers.addresses, [source], output_count=0).total
            for _ in range(5)
        ]
    return dict(totals[-1])


def test_every_shard_receives_its_messages_in_order(threaded_client):
    expected = {shard: [(number, shard) for number in range(17)] for shard in range(17)}
    assert exchange_pairs(list(range(17))) == expected


def test_exchanges_on_single_threaded_workers_do_not_deadlock(client):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(exchange_pairs, [[0, 1]] * 4))
    assert results == [{0: [(0, 0), (1, 0)], 1: [(0, 1), (1, 1)]}] * 4
    assert_no_channel_left(client)


def test_a_failed_sender_ends_the_waits_of_its_receivers(client):
    with pytest.raises(ValueError, match="negative number"):
        exchange_pairs([0, -1])
    assert_no_channel_left(client)


def pause_worker(dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = False  # or it would resume by itself
    dask_worker.status = Status.paused


def pause_and_pack(number, shard):
    worker = get_worker()
    worker.loop.add_callback(pause_worker, worker)
    return number, shard


def test_waiting_for_a_paused_peer_is_a_stall():
    with (
        local_cluster(n_workers=2, threads_per_worker=1, processes=False) as cluster,
        Client(cluster) as client,
        dask.config.set({"dasktrain.stall-timeout": "2s"}),
        open_scope() as scope,
    ):
        numbers = persist_numbers(scope, 2)
        all_to_all(scope, return_messages, numbers, [(pack_pair, numbers)], output_count=0)
        client.run(pause_worker, workers=numbers.addresses[:1])
        with pytest.raises(ClusterError, match="2 of 2 workers are paused"):
            all_to_all(scope, return_messages, numbers, [(pause_and_pack, numbers)], output_count=0)


def abort_streams(dask_worker):
    for open_channel in channel._channels.values():
        for stream in open_channel._streams.values():
            stream.result().abort()


def test_a_broken_stream_is_a_fault_and_the_next_step_reconnects(client):
    with open_scope() as scope:
        numbers = persist_numbers(scope, 2)
        step = (scope, return_messages, numbers, [(pack_pair, numbers)])
        expected = all_to_all(*step, output_count=0).total
        client.run(abort_streams, workers=numbers.addresses[:1])
        with pytest.raises(WorkerLostError, match="connection to worker"):
            all_to_all(*step, output_count=0)
        assert all_to_all(*step, output_count=0).total == expected


def exchange_and_raise(communicator, _):
    communicator.all_gather(0)
    if communicator.rank:
        raise ZeroDivisionError


def test_a_retried_step_raises_its_first_error(client):
    with dask.annotate(retries=2), open_scope() as scope, pytest.raises(ZeroDivisionError):
        Communicator.run(scope, exchange_and_raise, persist_numbers(scope, 2))


def send_many_messages(communicator, _):
    for tag in range(8):
        communicator.send(1 - communicator.rank, tag, np.full(50_000, tag))
    return [[communicator.receive(tag).mean() for tag in range(8)]]


@pytest.mark.parametrize("protocol", ["ws", "tls"])
def test_messages_cross_other_transports(protocol):
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False}
    options |= {"protocol": f"{protocol}://", "security": protocol == "tls" or None}
    with local_cluster(**options) as cluster, Client(cluster), open_scope() as scope:
        _, means = Communicator.run(scope, send_many_messages, persist_numbers(scope, 2))
    assert means == [list(range(8))] * 2


def test_an_error_ends_the_other_threads_of_a_map():
    started, released = [], threading.Event()

    def run_item(item):
        started.append(item)
        if not threading.current_thread().name.startswith("dasktrain-shard"):
            raise ZeroDivisionError
        released.wait(20)

    with dask.config.set(num_workers=2), open_scope() as scope:
        numbers = persist_numbers(scope, 2)
        with pytest.raises(ZeroDivisionError):
            Communicator.run(scope, lambda workers, _: workers.map(run_item, range(40)), numbers)
    released.set()
    assert eventually(lambda: not any("dasktrain-shard" in t.name for t in threading.enumerate()))
    assert len(started) <= 2
