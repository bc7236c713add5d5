import subprocess
import sys
from collections import Counter

import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from distributed import Client, wait
from hypothesis import given, settings
from hypothesis import strategies as st

import dasktrain as dt
from dasktrain.runtime import Field, Loader
from dasktrain.runtime.executor import Worker
from dasktrain.runtime.placement import assign_workers, count_shards, cut_rows
from dasktrain.runtime.scope import open_scope
from tests.helpers import assert_nothing_left, eventually, start_cluster


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 50), st.integers(1, 10**6)), min_size=1), st.integers(1, 99)
)
def test_shards_cover_the_rows_and_none_is_empty(pieces, n_shards):
    lengths, sizes = zip(*pieces, (1, 1), strict=True)
    offsets = cut_rows(lengths, sizes, n_shards)
    assert (offsets[0], offsets[-1], len(offsets)) == (
        0,
        sum(lengths),
        min(n_shards, sum(lengths)) + 1,
    )
    assert (np.diff(offsets) > 0).all()


def test_shards_are_even_in_bytes():
    assert cut_rows([100, 100], [3000, 1000], 4).tolist() == [0, 33, 67, 100, 200]


def test_shards_are_as_few_as_memory_allows():
    small = [Worker("a", 1, 10**9), Worker("b", 1, 10**9)]
    assert count_shards(10**6, small, 2) == 2
    assert count_shards(4 * 10**9, small, 2) == 100
    assert count_shards(4 * 10**9, [Worker("a", 4)], 4) == 8


def test_homes_follow_threads_and_move_little():
    a, b, c = Worker("a", 1), Worker("b", 2), Worker("c", 3)
    assert assign_workers([None] * 6, [a, b]) == list("aabbbb")
    assert assign_workers(list("aabbbb"), [a, b, c]) == list("acbbcc")
    assert assign_workers(list("aabbbb"), [b]) == list("bbbbbb")


def rows_of(first_row, values):
    return values["x"]


def test_chunks_on_one_worker_are_spread(client):
    x = client.persist(da.arange(8000, chunks=500), workers=min(client.nthreads()))
    wait(x)
    with open_scope() as scope:
        loader = Loader([Field("x", x, np.asarray)], 8)
        loader.read(scope)
        parts = loader.build(scope, rows_of).parts
        assert list(Counter(parts.addresses).values()) == [4, 4]
        assert not scope.executor.misplaced(parts.keys, parts.addresses)
        np.testing.assert_array_equal(np.concatenate(scope.gather(parts)), np.arange(8000))


def test_sizes_are_known_to_a_process_that_never_imports_us():
    script = """
import sys, dask.sizeof
assert not {"numba", "sklearn"} & set(sys.modules)
import numpy, sparse
array = sparse.COO.from_numpy(numpy.ones((100, 100)))
print(dask.sizeof.sizeof(array), dask.sizeof.sizeof(array.asformat("gcxs")))
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert min(map(int, printed.stdout.split())) > 80_000


def test_data_larger_than_memory_kills_no_worker():
    X, y = dt.make_wide(6_500_000, 100_000, n_chunks=130)
    model = dt.SGDClassifier(max_steps=12, tol=None, batch_fraction=0.005, random_state=0)
    with start_cluster(memory_limit="750MB") as cluster, Client(cluster) as client:
        workers = set(client.nthreads())
        report = model.fit(X, y).report_
        assert set(client.nthreads()) == workers
        assert_nothing_left(client)
    assert report.data_bytes > report.memory_bytes
    assert not report.fits_in_memory
    assert "did not fit in memory" in str(report)
    assert model.score(*dt.make_wide(5000, 100_000, first_row=10**7)) > 0.72


def test_a_shard_moves_out_of_a_shared_key(client):
    with open_scope() as scope:
        address = scope.assign_workers(1)[0]
        shared = scope.scatter([[10, 11, 12, 13]], [address], recomputable=False)
        shared.keys, shared.addresses = shared.keys * 4, shared.addresses * 4
        shared.item_indices = [0, 1, 2, 3]
        # The other worker gets shards once it has loaded its peer's kernels, in the background.
        eventually(lambda: scope.rebalance_shards() or len(set(shared.addresses)) == 2)
        assert list(Counter(shared.addresses).values()) == [2, 2]
        assert scope.gather(shared) == [10, 11, 12, 13]


def test_many_chunks_leave_few_data_nodes_for_the_threaded_scheduler():
    """It copies the keys of all of them for each task, which takes quadratic time."""
    rows, cache_sizes = da.from_array(np.arange(2100.0)[:, None], 1), []
    with Callback(start_state=lambda _, state: cache_sizes.append(len(state["cache"]))):
        model = dt.Ridge().fit(rows, rows[:, 0])
    assert model.coef_ == pytest.approx([1], abs=1e-3)
    assert max(cache_sizes) < 2000
