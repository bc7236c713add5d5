"""A function that runs once on each worker, and the collectives that it calls."""

import threading

import numpy as np
import pytest
from distributed import Client

from dasktrain.runtime import Communicator, broadcast
from dasktrain.runtime.connecting import local_cluster
from dasktrain.runtime.meter import FIGURES
from dasktrain.runtime.scope import open_scope
from tests.helpers import assert_nothing_left

WORKER_COUNT = 6
BARRIER = threading.Barrier(3, timeout=20)


@pytest.fixture(scope="module")
def threaded_cluster():
    with local_cluster(n_workers=WORKER_COUNT, threads_per_worker=3, processes=False) as cluster:
        yield cluster


@pytest.fixture
def threaded_client(threaded_cluster):
    with Client(threaded_cluster) as client:
        yield client


def scatter_numbers(scope, shard_count, worker_count):
    addresses = scope.assign_workers(WORKER_COUNT)[:worker_count]
    placement = [addresses[i % worker_count] for i in range(shard_count)]
    return scope.scatter(list(range(shard_count)), placement, recomputable=False)


def call_collectives(communicator, _):
    rank, ranks = communicator.rank, range(communicator.size)
    messages = [[(rank, target)] for target in ranks]
    return [
        (
            communicator.all_to_all(messages),
            sorted(communicator.reduce_scatter(messages)),
            communicator.all_gather(rank),
            communicator.all_reduce([rank]),
        )
    ]


@pytest.mark.parametrize("size", range(1, WORKER_COUNT + 1))
def test_collectives_deliver_every_value_once(threaded_client, size):
    with open_scope() as scope:
        _, results = Communicator.run(scope, call_collectives, scatter_numbers(scope, size, size))
    assert len(results) == size
    for rank, (exchanged, scattered, gathered, reduced) in enumerate(results):
        assert exchanged == [[(source, rank)] for source in range(size)]
        assert scattered == [(source, rank) for source in range(size)]
        assert gathered == sorted(reduced) == list(range(size))
        assert reduced == results[0][3]


def add_offset(communicator, numbers, extra_numbers, offset, factor):
    outputs = communicator.map(lambda index: factor * numbers[index] + offset, numbers)
    return outputs, [(communicator.shard_ranks[0], dict(extra_numbers))]


def test_outputs_follow_the_first_input_and_any_input_makes_a_rank(threaded_client):
    with open_scope() as scope:
        inputs = scatter_numbers(scope, 9, 2), scatter_numbers(scope, 3, 3)
        args = (broadcast(scope, 100).ref(0), 2)
        (outputs,), total = Communicator.run(scope, add_offset, *inputs, args=args, output_count=1)
        assert scope.gather(outputs) == list(range(100, 118, 2))
    assert total == [([i % 2 for i in range(9)], {rank: rank}) for rank in range(3)]


def wait_on_three_threads(communicator, _):
    return sorted(communicator.map(lambda _: BARRIER.wait(), range(3)))


def test_map_uses_every_thread(threaded_client):
    with open_scope() as scope:
        numbers = scatter_numbers(scope, 1, 1)
        assert Communicator.run(scope, wait_on_three_threads, numbers)[1] == [0, 1, 2]


def scatter_megabytes(communicator, _):
    return communicator.reduce_scatter([np.ones(125_000)] * communicator.size)[0]


def test_reduce_scatter_sends_each_block_once(threaded_client):
    with open_scope() as scope:
        numbers = scatter_numbers(scope, 5, 5)
        scope.meter.restart()
        assert Communicator.run(scope, scatter_megabytes, numbers)[1] == 25
        assert round(scope.meter.read().levels[0][FIGURES.index("bytes_moved")] / 1e6) == 5 * 4


def fail_on_one_thread(communicator, _):
    communicator.map(lambda item: 1 / (item + communicator.rank - 3), range(3))
    return communicator.all_reduce(1)


def test_an_error_on_one_worker_ends_the_waits_of_the_others(threaded_client):
    with open_scope() as scope, pytest.raises(ZeroDivisionError):
        Communicator.run(scope, fail_on_one_thread, scatter_numbers(scope, 2, 2))
    assert_nothing_left(threaded_client)
