import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

import dasktrain as dt
from dasktrain.features import census, keys
from dasktrain.inputs.schema import ColumnType
from dasktrain.runtime.executor import Worker
from tests.helpers import without_sizes


def ads(n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    ad, site = rng.zipf(1.3, n_rows), rng.integers(0, 4, n_rows)
    columns = {"ad": [f"ad number {n}" for n in ad], "price": rng.random(n_rows), "site": site}
    table = pd.DataFrame(columns | {"day": rng.integers(0, 5, n_rows) / 2}, np.arange(n_rows) * 2)
    table.loc[::22, "ad"] = None
    return table, (rng.random(n_rows) < 0.1 + 0.6 * (ad % 2)).astype(int)


@pytest.mark.parametrize("size", [0, 1, 2, 5000])
def test_keys_are_found_in_tables_of_any_size(size):
    found = keys.keys_of(
        pd.Series([f"{'x' * (n % 20)}{n}" for n in range(6000)]), ColumnType("category")
    )
    table = np.sort(found[:size])
    at = keys.find(table, np.append(found, np.array([0, 2**64 - 1], np.uint64)))
    np.testing.assert_array_equal(table[at[:size]], found[:size])
    assert (at[size:] == size).all()


def test_counts_match_by_value_and_keep_the_rest():
    table, _ = ads()
    encoder = dt.CountEncoder(suffix="_n", min_frequency=2).fit(table)
    encoded = encoder.transform(table)
    assert [*encoded] == ["ad", "ad_n", "price", "site", "site_n", "day"]
    assert encoder.get_feature_names_out().tolist() == [*encoded]
    counts = table.groupby("ad", dropna=False)["site"].transform("size")
    np.testing.assert_array_equal(encoded["ad_n"], counts * (counts >= 2))
    pd.testing.assert_frame_equal(encoded[table.columns], table)
    for kind in (float, str, "category"):
        other = encoder.transform(table.astype({"site": kind, "ad": "category"}).iloc[:, ::-1])
        pd.testing.assert_frame_equal(other[["ad_n", "site_n"]], encoded[["ad_n", "site_n"]])
    assert encoder.transform(table.assign(site="007"))["site_n"].eq(0).all()


@pytest.mark.parametrize("smooth", [0.0, 7.0, "auto"])
@pytest.mark.parametrize("kind", ["binary", "multiclass", "continuous"])
def test_new_rows_get_scikit_learns_encodings(kind, smooth):
    (table, y), (new, _) = ads(), ads(seed=1)
    y = {"binary": y, "multiclass": np.array(list("abc"))[y + (table["site"] > 1)]}.get(
        kind, 1e6 + y + table["price"]
    )
    encoder = dt.TargetEncoder(smooth=smooth).fit(table[["ad", "site"]], y)
    peer = preprocessing.TargetEncoder(smooth=smooth).fit(table[["ad", "site"]], y)
    found = encoder.transform(new[["ad", "site"]])
    np.testing.assert_allclose(found, peer.transform(new[["ad", "site"]]), rtol=1e-11)
    assert (encoder.target_type_, [*found]) == (kind, peer.get_feature_names_out().tolist())


@pytest.mark.parametrize("period", [None, "day"])
def test_no_label_reaches_its_own_row(period):
    table, y = ads(200)
    encoder = dt.TargetEncoder(period=period, random_state=0, n_shards=1)
    encoded = encoder.fit_transform(table, y)
    for row in range(0, 200, 20):
        changed = encoder.fit_transform(table, np.where(np.arange(200) == row, 1 - y, y))
        pd.testing.assert_series_equal(changed.iloc[row], encoded.iloc[row], check_exact=True)
    table, y = ads(3000)
    assert roc_auc_score(y, encoder.fit_transform(table, y)["ad"].fillna(0.5)) > 0.7


@pytest.mark.parametrize(
    "as_time", [lambda d: d, lambda d: "2024-01-1" + (2 * d).astype(int).astype(str)]
)
def test_a_period_sees_only_the_earlier_ones(as_time):
    table, y = ads()
    encoded = dt.TargetEncoder(period="day").fit_transform(
        table.assign(day=as_time(table["day"])), y
    )
    assert encoded["ad"][table["day"] == 0].isna().all()
    for day in (0.5, 2):
        before, now = (table["day"] < day).to_numpy(), table["day"] == day
        expected = dt.TargetEncoder().fit(table[before], y[before]).transform(table[now])
        np.testing.assert_allclose(encoded[now][["ad", "site"]], expected[["ad", "site"]])


def test_unique_ids_gain_nothing():
    ids, y = pd.DataFrame({"id": range(40_000)}), np.random.default_rng(0).random(40_000) < 0.3
    encoder, trees = dt.TargetEncoder(random_state=0), dt.BoostedTreesClassifier(n_estimators=5)
    training = encoder.fit_transform(ids[:20_000], y[:20_000])
    trees.fit(training, y[:20_000])
    assert roc_auc_score(y[:20_000], trees.decision_function(training)) < 0.52
    assert np.ptp(trees.decision_function(encoder.transform(ids[20_000:]))) == 0


def test_chunks_and_ranges_of_keys_change_nothing(client, monkeypatch, tmp_path):
    table, y = ads()
    expected = dt.TargetEncoder(random_state=1).fit_transform(table, y)
    monkeypatch.setattr(census, "_TALLY_BYTES", 3000)
    frame = dd.from_pandas(table, 5).repartition(divisions=[0, 1, 2, 400, 1198])
    encoded = dt.TargetEncoder(random_state=1, n_shards=3).fit_transform(
        frame, da.from_array(y, 77)
    )
    pd.testing.assert_frame_equal(encoded.compute(), expected)
    pd.testing.assert_frame_equal(encoded.partitions[3].compute(), expected[200:])
    array = da.from_array(table[["site", "day"]].to_numpy(), (250, 1))
    encoded = dt.TargetEncoder([0], random_state=1).fit_transform(array, y)
    np.testing.assert_array_equal(encoded.compute(), expected[["site", "day"]])


def test_parquet_files_that_dask_would_join(tmp_path):
    table, y = ads()
    wide = table.assign(y=y, **{f"x{n}": table["price"] + n for n in range(20)})
    dd.from_pandas(wide, 6).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    model = make_pipeline(
        dt.TargetEncoder(random_state=0), dt.BoostedTreesClassifier(n_estimators=2)
    )
    found = model.fit(frame[["ad"]], frame["y"]).predict_proba(table[["ad"]])
    np.testing.assert_array_equal(found, model.fit(table[["ad"]], y).predict_proba(table[["ad"]]))


@pytest.mark.parametrize("category_count", [1, 50])  # with 1, all the files have equal keys
@pytest.mark.parametrize("partition_count", [6, 4])
def test_folds_survive_fused_and_selected_partitions(tmp_path, category_count, partition_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"ad": rng.integers(category_count, size=1800)})
    y = rng.integers(2, size=1800)
    dd.from_pandas(table.assign(a=1, b=2, c=3, d=4), 6).to_parquet(tmp_path)
    X = dd.read_parquet(tmp_path)[["ad"]]
    X = X if partition_count == 6 else X.repartition(npartitions=partition_count)
    expected = dt.TargetEncoder(random_state=0).fit_transform(table, y)["ad"]
    encoded = dt.TargetEncoder(random_state=0).fit_transform(X, y)["ad"]
    assert encoded.compute().tolist() == expected.tolist()
    selected = encoded.head(9) if category_count == 1 else encoded.partitions[2].compute()
    assert len(selected)
    assert selected.tolist() == expected[selected.index].tolist()


def test_folds_of_an_array_with_equal_chunks_of_unknown_size():
    X, y = np.zeros((900, 1), int), np.random.default_rng(0).integers(2, size=900)
    expected = dt.TargetEncoder(random_state=0).fit_transform(X, y)
    for array in (da.from_array(X, 300), without_sizes(da.from_array(X, 300))):
        encoded = dt.TargetEncoder(random_state=0).fit_transform(array, da.from_array(y, 300))
        np.testing.assert_array_equal(encoded.compute(), expected)


def test_rows_that_change_after_the_fit_are_an_error():
    table, y = ads()
    frame = dd.from_delayed([dask.delayed(lambda: table.sample(frac=1), pure=False)()])
    with pytest.raises(ValueError, match="Seed whatever is random"):
        dt.TargetEncoder().fit_transform(frame, y).compute()


def shuffled(table, key):
    """Return a frame sorted by a key, whose ties fall differently each time."""
    sort = dask.delayed(lambda: table.sample(frac=1).sort_values(key), pure=False)
    return dd.from_delayed([sort()])


def test_rows_of_one_category_that_change_places_are_an_error():
    table, y = ads()
    frame = shuffled(table.assign(y=y), "site")
    with pytest.raises(ValueError, match="shuffle, merge or sort"):
        dt.TargetEncoder().fit_transform(frame[["site"]], frame["y"]).compute()


def test_periods_need_no_order_and_rows_keep_their_labels():
    table, y = ads(3000)
    frame = dd.from_pandas(table.assign(y=y), 4).shuffle("site")
    model = make_pipeline(dt.TargetEncoder(period="day"), dt.BoostedTreesClassifier(n_estimators=3))
    model.fit(frame[["ad", "day"]], frame["y"])
    assert roc_auc_score(y, model.decision_function(table[["ad", "day"]])) > 0.75


def test_the_result_is_a_copy_and_ordered_periods_keep_their_order():
    table, y = ads()
    table["day"] = pd.Categorical(table["day"], [2, 1.5, 1, 0.5, 0], ordered=True)
    encoded = dt.TargetEncoder(period="day").fit_transform(table, y)
    assert encoded["ad"].isna().equals(table["day"] == 2)
    encoded.loc[0, "price"] = 99
    assert table.loc[0, "price"] < 1


def test_a_pipeline_is_saved_whole(tmp_path):
    table, y = ads()
    steps = (
        dt.CountEncoder(suffix="_n"),
        dt.TargetEncoder(),
        dt.BoostedTreesClassifier(n_estimators=3),
    )
    dt.save(model := make_pipeline(*steps).fit(table, y), tmp_path / "model")
    new = ads(seed=1)[0]
    np.testing.assert_array_equal(
        dt.load(tmp_path / "model").predict_proba(new), model.predict_proba(new)
    )


@pytest.mark.parametrize(
    ("params", "change", "message"),
    [
        ({"columns": ["town"]}, lambda t, y: (t, y), "no column 'town'"),
        ({}, lambda t, y: (t, y[1:]), "inconsistent numbers of rows"),
        ({}, lambda t, y: (t, np.where(y, np.nan, 1)), "NaN"),
        ({}, lambda t, y: (t, y * 0), "only one class"),
        ({}, lambda t, y: (t[:0], y[:0]), "no rows"),
        ({}, lambda t, y: (t, t["site"]), "give the label away"),
        (
            {"target_type": "binary"},
            lambda t, y: (t, y + t["site"].to_numpy()),
            "is .binary., but y has",
        ),
        ({"period": "ad"}, lambda t, y: (t, y), "'ad' has missing values"),
        ({"period": "ad"}, lambda t, y: (t.fillna("x"), y), "numbers or dates"),
        ({"suffix": "y"}, lambda t, y: (t.assign(ady=1.0), y), "two columns called 'ady'"),
        ({"cv": 1}, lambda t, y: (t, y), "'cv' parameter"),
    ],
)
def test_errors_name_their_cause(params, change, message):
    with pytest.raises(ValueError, match=message):
        dt.TargetEncoder(**params).fit_transform(*change(*ads(50)))


def test_tables_too_large_for_the_workers_are_refused(client, monkeypatch):
    table, _ = ads()
    encoder = dt.CountEncoder().fit(table)
    monkeypatch.setattr("dasktrain.inputs.apply._SMALL_MODEL_BYTES", 0)
    assert encoder.transform(dd.from_pandas(table, 2)).npartitions == 2
    monkeypatch.setattr(
        "dasktrain.runtime.connecting.find_workers", lambda: [Worker("a", 1, 375_000_100)]
    )
    with pytest.raises(dt.ClusterError, match="raise min_frequency"):
        encoder.transform(dd.from_pandas(table, 2))
