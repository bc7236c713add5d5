"""One test for each Dask implementation detail that the library relies on."""

import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.task_spec import List, Task

from dasktrain.runtime import dask_compat, map_chunks
from dasktrain.runtime.chunk_map import add_layer

TABLE = pd.DataFrame({"id": np.arange(400), "key": np.arange(400) % 7, "x": 1.0, "y": 2, "z": 3})
KEYS = pd.DataFrame({"key": range(7), "value": range(7)})


@pytest.fixture
def directory(tmp_path):
    dd.from_pandas(TABLE, 8).to_parquet(tmp_path, write_index=False)
    return tmp_path


def compute_jointly(*collections):
    graph, refs = dask_compat.build_joint_graph(collections)
    task = Task("all", list, List(*(List(*each) for each in refs)))
    return dask.threaded.get(dict(add_layer(graph, "all", {"all": task})), "all", num_workers=4)


def finish_in_reverse(frame):
    def delay(partition):
        time.sleep((400 - partition["id"].iloc[0]) / 10_000)
        return partition

    return frame.map_partitions(delay, meta=TABLE[:0])


def count_steps(frame, class_name):
    return sum(type(step).__name__ == class_name for step in frame.optimize(fuse=False).expr.walk())


@pytest.mark.parametrize("hide", [lambda frame: frame["id"], lambda frame: frame["id"].values])
def test_a_disk_shuffle_keeps_the_input_order_in_a_joint_graph(hide):
    shuffled = finish_in_reverse(dd.from_pandas(TABLE, 4)).shuffle("key", shuffle_method="disk")
    (chunks,) = compute_jointly(hide(shuffled))
    assert sum(map(len, chunks)) == len(TABLE)
    assert all((np.diff(chunk) > 0).all() for chunk in chunks)


def test_a_peer_to_peer_shuffle_keeps_the_input_order(client):
    shuffled = finish_in_reverse(dd.from_pandas(TABLE, 4)).shuffle("key")
    assert dask_compat.count_shuffles(shuffled) == 1
    assert dask_compat.count_shuffles(shuffled.merge(dd.from_pandas(KEYS, 4), on="key")) >= 2
    assert shuffled["id"].map_partitions(lambda ids: ids.is_monotonic_increasing).compute().all()


@pytest.mark.parametrize(
    "reorder",
    [
        lambda frame: frame.shuffle("key"),
        lambda frame: frame.merge(dd.from_pandas(KEYS, 4), on="key"),
        lambda frame: frame.sort_values("key"),
        lambda frame: frame.set_index("key"),
        lambda frame: frame.drop_duplicates(["id"], split_out=2, shuffle_method="disk"),
    ],
)
def test_pinning_a_shuffle_applies_to_its_other_collections(reorder):
    frame = reorder(dd.from_pandas(TABLE, 4))
    sibling = frame["id"]
    assert count_steps(sibling, "DiskShuffle")
    assert not dask_compat.is_blockwise_on_source(sibling)
    dask_compat.pin_shuffle_order(frame[["x"]])
    assert count_steps(sibling, "TaskShuffle")
    assert not count_steps(sibling, "DiskShuffle")


def test_a_broadcast_join_counts_as_a_shuffle():
    frame = dd.from_pandas(TABLE, 4)
    assert dask_compat.is_blockwise_on_source(frame[frame["key"] > 2]["x"] + 1)
    assert dask_compat.count_shuffles(frame.repartition(npartitions=2)) == 0
    assert dask_compat.count_shuffles(frame.merge(dd.from_pandas(KEYS, 2), broadcast=True)) == 1


@pytest.mark.parametrize("columns", [None, ["id", "key"]])
def test_pinned_partitions_do_not_depend_on_parquet_fusion(directory, columns):
    merged = dd.read_parquet(directory, columns=columns).merge(dd.from_pandas(KEYS, 3), on="key")
    assert merged[["id"]].optimize().npartitions < merged.npartitions
    pinned = dask_compat.pin_partitions(merged[["id"]])
    assert pinned.optimize().npartitions == merged.npartitions
    assert pinned.compute().equals(pd.concat(compute_jointly(pinned)[0]))


def test_a_joint_graph_reads_only_its_columns_and_fuses_no_files(directory, monkeypatch):
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    requested, read = [], ArrowDatasetEngine.read_partition

    def record_columns(_, fs, pieces, columns, *args, **kwargs):
        requested.append(sorted(columns))
        return read(fs, pieces, columns, *args, **kwargs)

    monkeypatch.setattr(ArrowDatasetEngine, "read_partition", classmethod(record_columns))
    frame = dd.read_parquet(directory)
    X = map_chunks(abs, frame[["x"]], meta=TABLE[["x"]][:0])
    assert list(map(len, compute_jointly(X, frame["y"]))) == [8, 8]
    assert requested == [["x", "y"]] * 8


def test_tasks_behind_from_delayed_are_shared_with_a_sibling():
    frame = dd.from_pandas(TABLE, 2).map_partitions(pd.DataFrame.sample, frac=1)
    hidden = dd.from_delayed(frame.to_delayed(optimize_graph=False), meta=TABLE[:0])
    first, second = map(pd.concat, compute_jointly(hidden["id"], frame["id"] + 0))
    assert first.equals(second)


def test_a_mapped_frame_shares_the_shuffle_of_a_sibling_with_other_columns():
    frame = dd.from_pandas(TABLE, 4).shuffle("key")
    doubled = map_chunks(lambda partition: 2 * partition["x"], frame, meta=TABLE["x"][:0])
    assert dask_compat.are_co_aligned(frame, doubled)
    assert count_steps(frame[["id"]].assign(doubled=doubled), "DiskShuffle") == 1


def test_an_array_from_a_frame_is_assigned_to_its_rows():
    frame = dd.from_pandas(TABLE, 4).reset_index(drop=True)
    frame = frame[frame["key"] > 2]  # the optimizer moves the filter below reset_index
    ids = map_chunks(lambda partition: partition[["x", "id"]].values, frame, meta=np.empty((0, 2)))
    assert isinstance(ids, da.Array)
    for target in (frame, frame.compute()):
        (result,) = dask.compute(target.assign(copy=ids[:, 1]))
        assert result["copy"].tolist() == result["id"].tolist()
    with pytest.raises(ValueError, match="1-D"):
        frame.assign(copy=ids)


def test_a_worker_reports_its_tasks_and_values(client):
    def inspect_worker(key, dask_worker):
        return dask_compat.has_task(dask_worker, key), dask_compat.get_value(dask_worker, key)

    address = min(client.nthreads())
    future = client.submit(int, 7, workers=[address])
    future.result()
    assert client.run(inspect_worker, future.key, workers=[address]) == {address: (True, 7)}


def test_a_worker_without_a_channel_refuses_a_stream(client):
    async def open_stream(address, dask_worker):
        await dask_compat.open_stream(dask_worker, address, ("unknown", address, address))

    source, target = client.nthreads()
    with pytest.raises(ConnectionRefusedError):
        client.run(open_stream, target, workers=[source])
