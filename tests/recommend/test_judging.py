import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dasktrain as dt
from tests.recommend.ratings import PAIR, TABLE


def plain_scores(truth, lists, k):
    found = []
    for user, own in truth.groupby("user"):
        wanted = set(own["item"])
        items = lists[lists["user"] == user].sort_values("score", ascending=False, kind="stable")
        items = items["item"].tolist()[:k]
        hits = [i for i, item in enumerate(items) if item in wanted and item not in items[:i]]
        ideal = range(min(k, len(wanted)))
        precisions = sum((n + 1) / (i + 1) for n, i in enumerate(hits)) / len(ideal)
        gain, best = (sum(1 / np.log2(i + 2) for i in places) for places in (hits, ideal))
        found.append([len(hits) / k, len(hits) / len(wanted), precisions, gain / best])
    return dict(zip(["precision", "recall", "map", "ndcg"], np.mean(found, axis=0), strict=True))


@pytest.mark.parametrize("k", [1, 5, 100])
def test_ranking_scores(k, monkeypatch):
    truth, lists = (
        TABLE[:400][PAIR],
        TABLE[400:1200].rename(columns={"rating": "score"}).iloc[:, :3],
    )
    expected = pytest.approx(plain_scores(truth, lists, k))
    assert dt.ranking_scores(truth, lists, k) == expected
    ranked = lists.sort_values("score", ascending=False, kind="stable")[PAIR]
    assert dt.ranking_scores(truth.astype(str)[PAIR[::-1]], ranked.astype(str), k) == expected
    assert dt.ranking_scores(truth, ranked.assign(rank=range(800))[::-1], k) == expected
    seen = lists[PAIR].assign(item=-1 - lists["item"])
    assert dt.ranking_scores(pd.concat([truth, seen]), lists, k, exclude=seen) == expected
    monkeypatch.setattr("dasktrain.runtime.scope.count_shards", lambda *_: 150 if k == 1 else 5)
    assert dt.ranking_scores(dd.from_pandas(truth, 3), dd.from_pandas(lists, 4), k) == expected


def test_bad_lists():
    for lists, k, message in [
        ([("1", 2)], 1, "Some user ids are integers"),
        ([(1, 2, np.nan)], 1, "score contains NaN"),
        ([(1, 2, 3, 4)], 1, "may have a score"),
        ([(1, 2)], 0, "k must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            dt.ranking_scores([(1, 2)], lists, k)


@pytest.mark.parametrize("test_size", [0.3, 0.99, 2])
@pytest.mark.parametrize("time", [None, "day"])
def test_a_split_by_user(test_size, time):
    table = TABLE.assign(day=TABLE["time"] // 300)  # with ties, and pairs that repeat across days
    train, test = dt.split_by_user(table, test_size, time=time, random_state=0)
    assert pd.concat([train, test]).sort_index().equals(table)
    assert train.merge(test, on=PAIR).empty
    counts = TABLE.groupby("user")["item"].nunique()
    wanted = test_size if test_size > 1 else (counts * test_size + 0.5).astype(int)
    held = test.groupby("user")["item"].nunique().reindex(counts.index, fill_value=0)
    np.testing.assert_array_equal(held, np.minimum(wanted, counts - 1))
    assert time or not test.equals(dt.split_by_user(table, test_size, random_state=1)[1])


def test_a_users_latest_rows_are_held_out():
    table = TABLE.assign(day=pd.to_datetime(TABLE["time"], unit="D")).iloc[:, ::-1]
    _, test = dt.split_by_user(table, 1, time="Day")
    latest_pairs = pd.MultiIndex.from_frame(table.groupby("user").tail(1)[PAIR])
    assert test.equals(table[pd.MultiIndex.from_frame(table[PAIR]).isin(latest_pairs)])
    _, tied = dt.split_by_user(table.drop_duplicates(PAIR).assign(day=1), 1, time="day")
    assert tied["user"].is_unique


def test_a_split_by_time():
    table = TABLE.sample(frac=1, random_state=0)
    train, test = dt.split_by_time(table, 0.1)
    assert (len(test), train["time"].max() + 1) == (300, test["time"].min())
    dated = table.assign(time=pd.to_datetime(table["time"], unit="D").astype(str))
    assert len(dt.split_by_time(dated, cutoff="1970-02-01")[0]) == 31
    assert len(dt.split_by_time(table.assign(time=table["time"] // 1000), 0.01)[1]) == 1000


def test_lazy_splits_and_scores_on_a_cluster(client):
    table = TABLE.astype({"user": str})
    lazy = dd.from_pandas(table, 4)
    for split in (dt.split_by_time, lambda rows: dt.split_by_user(rows, random_state=0)):
        for part, expected in zip(split(lazy), split(table), strict=True):
            assert part["time"].compute().equals(expected["time"])
    assert dt.ranking_scores(lazy[PAIR], lazy[PAIR].drop_duplicates(), 100)["recall"] == 1


def test_bad_splits():
    for split, table, options, message in [
        (dt.split_by_user, TABLE, {"test_size": 1.5}, "between 0 and 1"),
        (dt.split_by_user, TABLE, {"time": "when"}, "no column 'when'"),
        (dt.split_by_user, TABLE, {"user": "item"}, "different columns"),
        (dt.split_by_user, TABLE[:1], {}, "No user has enough"),
        (dt.split_by_user, TABLE.to_numpy(), {}, "must be a Dask or pandas"),
        (dt.split_by_time, TABLE, {"cutoff": "2020-01-01"}, "no rows on one side"),
        (dt.split_by_time, TABLE.assign(time=1), {}, "the same 'time'"),
        (dt.split_by_time, TABLE.assign(time="noon"), {}, "numbers or dates"),
    ]:
        with pytest.raises(ValueError, match=message):
            split(table, **options)
