import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dasktrain as dt
from dasktrain.runtime import dask_compat

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"key": RNG.integers(0, 20, 400), "x": RNG.normal(size=400)})
TABLE = TABLE.assign(y=TABLE["x"] > 0, **{f"extra{i}": RNG.random(400) for i in range(8)})
KEYS = pd.DataFrame({"key": range(20), "value": 1})
CALLS = {
    "fit": lambda X, y: dt.LogisticRegression().fit(X, y),
    "split": dt.train_test_split,
    "metric": lambda X, y: dt.accuracy_score(y, X["x"] > 0),
}


@pytest.fixture
def merged(tmp_path):
    """Dask fuses these files, and so partitions the merge, by the columns that a query reads."""
    for index in range(8):
        TABLE[index::8].to_parquet(tmp_path / f"{index}.parquet", index=False)
    return dd.read_parquet(tmp_path).merge(dd.from_pandas(KEYS, 4), on="key")


@pytest.mark.parametrize("call", CALLS)
def test_labels_from_another_query_of_a_shuffle_are_refused(merged, call):
    with pytest.raises(ValueError, match="different shuffles"):
        CALLS[call](merged[["x"]], merged["y"].values)
    fewer = merged.repartition(npartitions=2)
    for X, y in [
        (merged[["x"]], merged["y"].compute()),
        (fewer[["x"]], fewer["y"].compute()),
        (merged[["x"]].persist(), merged["y"]),
    ]:
        with pytest.raises(ValueError, match="another is in memory"):
            CALLS[call](X, y)


def test_an_array_of_a_disk_shuffle_is_not_matched_with_labels_in_memory(merged):
    with pytest.raises(ValueError, match="another is in memory"):
        dt.LogisticRegression().fit(merged[["x"]].values, merged["y"].compute())


@pytest.mark.parametrize("method", ["sort_values", "set_index"])
def test_a_sort_has_one_order_unless_it_has_ties(method):
    frame = dd.from_pandas(TABLE, 4)
    unique, tied = (getattr(frame, method)(key) for key in ("extra0", "key"))
    assert dt.accuracy_score(unique["y"].compute(), unique["x"] > 0) == 1
    with pytest.raises(ValueError, match="another is in memory"):
        dt.accuracy_score(tied["y"].compute(), tied["x"] > 0)


def test_an_array_of_a_merged_frame_has_the_order_of_its_other_queries(merged):
    hashed = dt.FeatureHasher(1, alternate_sign=False).transform(merged[["x"]])
    for rows, x in (dask.compute(hashed, merged["x"]), (hashed.compute(), merged.compute()["x"])):
        np.testing.assert_array_equal(rows.todense()[:, 0], x)
    with pytest.raises(ValueError, match="another is in memory"):
        dt.LogisticRegression().fit(hashed, TABLE["y"])


def test_inputs_with_a_common_order_are_matched(merged):
    persisted, broadcast = merged.persist(), dd.from_pandas(TABLE, 4).merge(KEYS, on="key")
    test = dt.train_test_split(merged, random_state=0)[1]
    for frame, y in [
        (merged, merged["y"].repartition(npartitions=3)),
        (persisted, persisted["y"].values),
        (persisted, persisted["y"].compute()),
        (broadcast, TABLE["y"]),
        (test, test["y"].persist()),
    ]:
        assert dt.accuracy_score(y, frame["x"] > 0) == 1


@pytest.mark.parametrize("method", ["disk", "tasks", "p2p"])
@pytest.mark.parametrize("partition_count", [2, 40])
def test_each_shuffle_method_is_recognized(method, partition_count):
    frame = dd.from_pandas(TABLE, partition_count)
    assert not dask_compat.find_shuffle_names(frame.to_dask_array(lengths=True)[[5, 3, 399]])
    for shuffled in (
        frame.shuffle("key", shuffle_method=method),
        frame.sort_values("key", shuffle_method=method),
        frame.merge(frame, on="x", shuffle_method=method),
    ):
        assert dask_compat.has_shuffled_order((shuffled[["x"]] + 1).repartition(npartitions=1))
        assert dask_compat.find_shuffle_names(shuffled["x"].values)
