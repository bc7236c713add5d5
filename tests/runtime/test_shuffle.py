"""The traffic and the results of ALS and graphs on many workers, which threads simulate."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from dask.sizeof import sizeof

import dasktrain as dt
from dasktrain import Graph
from dasktrain.graph import blocks
from dasktrain.runtime import Communicator
from tests.runtime.simulation import simulate_cluster

RNG = np.random.default_rng(0)
VERTEX_COUNT = 4000
EDGES = RNG.integers(VERTEX_COUNT, size=(2, 80_000))
PAIRS = RNG.integers([1000, 200], size=(60_000, 2))


@contextmanager
def record_messages(worker_count, thread_count):
    """Yield a function that returns the messages of the last round of ``fit(callback)``."""
    messages, send = [], Communicator.send

    def record(communicator, rank, tag, message):
        n_bytes = sum(sizeof(part) for by_sender in message.values() for part in by_sender.values())
        messages.append((communicator.rank, rank, n_bytes))
        send(communicator, rank, tag, message)

    def run(fit):
        rounds = []
        result = fit(lambda _: (rounds.append(messages.copy()), messages.clear()))
        return result, rounds[-1]

    with simulate_cluster(worker_count, thread_count), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Communicator, "send", record)
        yield run


def count_busiest_bytes(messages):
    totals = Counter()
    for source, target, n_bytes in messages:
        totals.update({source: n_bytes, target: n_bytes})
    return max(totals.values())


def run_pagerank(callback):
    with Graph.from_edges(*EDGES) as graph:
        return dt.pagerank(graph, max_iter=2, tol=None, callback=callback)


def fit_als(callback):
    model = dt.ALS(32, implicit=True, regularization=1, max_iter=2, tol=None, random_state=0)
    return model.fit(PAIRS, callback=callback).user_factors_


@pytest.fixture(scope="module")
def results():
    """The result and the last round's messages, by fit and by the cluster's shape."""
    by_shape = {}
    for shape in [(2, 1), (2, 3), (16, 1)]:
        with record_messages(*shape) as run:
            by_shape |= {(fit, shape): run(fit) for fit in (run_pagerank, fit_als)}
    return by_shape


@pytest.mark.parametrize(("fit", "max_growth"), [(run_pagerank, 1), (fit_als, 2)])
def test_traffic_from_2_to_16_workers(results, fit, max_growth):
    (expected, few), (actual, many) = results[fit, (2, 1)], results[fit, (16, 1)]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-9)
    assert count_busiest_bytes(many) <= max_growth * count_busiest_bytes(few)


@pytest.mark.parametrize("fit", [run_pagerank, fit_als])
def test_threads_add_no_traffic(results, fit):
    (expected, narrow), (actual, wide) = results[fit, (2, 1)], results[fit, (2, 3)]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-9)
    assert len(wide) == len(narrow)
    # Each shard's part of a message has a fixed overhead, which shows on data this small.
    assert count_busiest_bytes(wide) <= 1.1 * count_busiest_bytes(narrow)


def test_a_worker_of_a_grid_sends_to_its_row_and_its_column(results):
    _, messages = results[run_pagerank, (16, 1)]
    assert Counter(source for source, _, _ in messages) == dict.fromkeys(range(16), 6)


def run_algorithms(callback):
    """The graph has string ids, weights and a hub, and vertices with no edge."""
    sources, targets = EDGES[:, :6000] % 400
    targets = np.where(np.arange(len(targets)) % 8, targets, 7)
    ends = (sources.astype(str), targets.astype(str), 1.0 + sources % 3)
    with Graph.from_edges(*ends, vertices=["", "200x", "z"]) as graph:
        columns = [
            dt.shortest_paths(graph, "1"),
            dt.connected_components(graph),
            dt.label_propagation(graph, max_iter=2),
            graph.degrees(weighted=True),
            dt.pagerank(graph, max_iter=2, tol=None, callback=callback),
        ]
    return pd.concat(columns, axis=1)


def test_every_algorithm_on_a_grid_with_threads(monkeypatch):
    monkeypatch.setattr(blocks, "_HUB_EDGES", 0)
    expected = run_algorithms(None)
    partitioners, assign_blocks = [], blocks.EdgePartitioner.assign_blocks
    monkeypatch.setattr(
        blocks.EdgePartitioner,
        "assign_blocks",
        lambda self, edges: partitioners.append(self) or assign_blocks(self, edges),
    )
    with record_messages(4, 2) as run:
        pd.testing.assert_frame_equal(run(run_algorithms)[0], expected, rtol=1e-12)
    last = partitioners[-1]
    assert (last.column_count, last.group_size, len(last.hubs)) == (2, 2, 1)


def test_a_grid_that_would_be_unbalanced_is_not_used():
    partitioner = blocks.EdgePartitioner(np.arange(17) * VERTEX_COUNT // 16, np.empty(0, np.int32))
    from_one_shard = [EDGES[0] // 16, EDGES[1]]
    for ends, expected in [(EDGES, 4), (from_one_shard, 1)]:
        edges = blocks.make_edges(ends, None, True)
        assert partitioner.choose_grid(np.arange(16), edges, len(edges)).column_count == expected


@pytest.mark.parametrize(("overlap", "expected_rows"), [(0, 0), (1, 7)])
def test_a_worker_receives_only_the_factors_that_it_needs(overlap, expected_rows):
    islands = [(u, u // 20 * 20 + i) for u in range(40) for i in range(20)]
    bridges = [(0, 20), (1, 21), (20, 0), (21, 0)] * overlap
    model = dt.ALS(256, implicit=True, regularization=1, max_iter=2, tol=None)
    with record_messages(2, 1) as run:
        _, messages = run(lambda callback: model.fit(islands + bridges, callback=callback))
    assert sum(n_bytes // 1024 for _, _, n_bytes in messages) == expected_rows


@pytest.mark.parametrize(
    "vertex_ids",
    [
        np.arange(-20, 20),
        np.array([-(2**63), 2**63 - 1, *(np.arange(38) ** 9)]),
        np.array([*range(39), 2**64 - 1], np.uint64),
        np.array([*range(-38, 0), 10**30, -(10**30)], object),
        np.array([f"{letter}{number}" for letter in "zZé😀" for number in range(10)], object),
        np.zeros(40, int),
    ],
    ids=["dense", "sparse", "uint64", "wide", "strings", "equal"],
)
def test_ids_are_numbered_in_order_across_shards(vertex_ids):
    sources, targets = vertex_ids[EDGES[:, :60] % 40].tolist()
    ends = [np.array([*end, *vertex_ids], vertex_ids.dtype) for end in (sources, targets)]
    with simulate_cluster(5, 1), Graph.from_edges(*ends, weight=np.ones(100)) as graph:
        expected = Counter(ends[0].tolist())
        assert graph.vertices.tolist() == sorted(expected)
        assert graph.degrees().to_dict() == graph.degrees(weighted=True).to_dict() == expected
