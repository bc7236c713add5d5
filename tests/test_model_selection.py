from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sparse

import dasktrain as dt
from tests.helpers import lazy, without_sizes


def row_numbers(part):
    part = dask.compute(part, traverse=False)[0]
    part = part.todense() if hasattr(part, "todense") else part
    return np.asarray(part).ravel().astype(int).tolist()


def test_one_seed_picks_the_same_rows_from_every_form():
    n = 150_000
    column = np.arange(n, dtype=float)[:, None]
    forms = [
        column,
        list(range(n)),
        sp.coo_array(column),
        pd.DataFrame(column),
        lazy(column, ((0, 70_000, 80_000), 1)),
        lazy(column, (40_000, 1), sparse.COO.from_numpy),
        without_sizes(da.arange(n, chunks=33_333)),
        dd.from_pandas(pd.Series(range(n)), 4),
    ]
    parts = dt.train_test_split(*forms, test_size=0.3, random_state=1)
    train, test = map(row_numbers, parts[:2])
    assert (len(test), sorted(train + test)) == (45_000, list(range(n)))
    assert [row_numbers(part) for part in parts] == [train, test] * len(forms)
    assert parts[-1].compute().index.tolist() == test
    assert [block.compute().shape[0] for block in parts[9].blocks] == list(parts[9].chunks[0])
    assert test != row_numbers(dt.train_test_split(column, test_size=0.3, random_state=2)[1])


def test_an_unseeded_split_is_stable_and_an_unshuffled_one_takes_the_tail():
    _, test = dt.train_test_split(da.arange(100, chunks=30))
    assert row_numbers(test) == row_numbers(test)
    _, test = dt.train_test_split(da.arange(100, chunks=30), test_size=15, shuffle=False)
    assert row_numbers(test) == list(range(85, 100))


@pytest.mark.parametrize("test_size", [0, 1.0, 10, -0.1, "half", 0.99])
def test_a_side_with_no_rows_is_refused(test_size):
    with pytest.raises(ValueError, match="test_size"):
        dt.train_test_split(np.arange(10), test_size=test_size)


def test_lengths_must_agree():
    with pytest.raises(ValueError, match=r"\[10, 9\]"):
        dt.train_test_split(da.arange(10), np.arange(9))


TABLE = pd.DataFrame({"id": np.arange(600), "time": np.arange(600) * 7 % 50, "x": 1.0})


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_arrow_and_polars_input_keeps_its_type(library):
    module = pytest.importorskip(library)
    table = (module.table if library == "pyarrow" else module.from_pandas)(TABLE)
    parts = dt.train_test_split(table, table["id"], TABLE, random_state=0)
    assert list(map(type, parts[:4])) == [type(table)] * 2 + [type(table["id"])] * 2
    assert row_numbers(parts[1]["id"]) == row_numbers(parts[3]) == parts[5]["id"].tolist()


def test_an_unshuffled_split_of_a_sorted_frame_holds_out_the_latest_rows():
    frame = dd.from_pandas(TABLE, 4).sort_values("time")
    parts = dt.train_test_split(frame, test_size=100, shuffle=False)
    _, train, test = dask.compute(frame, *parts)  # beside the shuffle that they derive from
    assert pd.concat([train, test])["time"].tolist() == sorted(TABLE["time"])
    assert (len(test), sorted([*train["id"], *test["id"]])) == (100, list(range(600)))


def test_the_parts_have_the_divisions_that_they_report():
    frame = dd.from_pandas(TABLE.sample(frac=1, random_state=0), 5, sort=False).set_index("id")
    train, _ = dt.train_test_split(frame[["x"]], random_state=0)
    assert train.divisions == frame.divisions
    for index, (low, high) in enumerate(pairwise(train.divisions)):
        assert train.partitions[index].compute().index.to_series().between(low, high).all()


@pytest.mark.filterwarnings("ignore:Computing mixed collections")
def test_a_frame_and_an_array_of_one_split_compute_together():
    parts = dt.train_test_split(dd.from_pandas(TABLE["id"], 3), da.arange(600, chunks=100))
    series, array = dask.compute(parts[1], parts[3])
    assert series.tolist() == array.tolist()


def check_split_of_random_order():
    frame = dd.from_pandas(TABLE, 3).map_partitions(pd.DataFrame.sample, frac=1)
    X, X_test, _, y_test = dt.train_test_split(frame[["id"]], frame["id"])
    assert sorted(row_numbers(X) + row_numbers(X_test)) == list(range(600))
    assert row_numbers(X_test) == row_numbers(y_test)


def test_input_in_random_order_is_split_consistently():
    check_split_of_random_order()


def test_input_in_random_order_is_split_consistently_on_a_cluster(client):
    check_split_of_random_order()


@pytest.mark.parametrize("convert", [lambda frame: frame, lambda frame: frame.values])
def test_stable_input_stays_lazy_and_a_later_reordering_is_an_error(convert):
    steps = [convert, 1]  # Dask reuses an expression whose function has an equal closure
    frame = dd.from_pandas(TABLE, 2).map_partitions(lambda partition: partition[:: steps[-1]])
    train, _ = dt.train_test_split(convert(frame))
    steps.append(-1)
    with pytest.raises(ValueError, match="other rows than when it was first computed"):
        train.compute()


@pytest.mark.parametrize("convert", [sparse.COO, sparse.GCXS, sp.csr_array])
def test_sparse_chunks_of_unknown_size_are_split(convert):
    array = without_sizes(lazy(np.arange(100.0)[:, None], (30, 1), convert))
    _, test, _, expected = dt.train_test_split(array, np.arange(100))
    blocks = [row for block in test.to_delayed().flat for row in row_numbers(block)]
    assert blocks == expected.tolist()
