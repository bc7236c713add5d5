"""Seeded property tests: lazy outputs stay aligned with their input, however it was made.

Set DASKTRAIN_ROW_SEEDS to a range such as 0:200 to try more chains of frame operations.
"""

import os
import time
from types import SimpleNamespace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import dasktrain as dt

ROW_COUNT, FILE_COUNT = 1800, 6
COLUMNS, PAIR = ["ad", "price"], ["user", "ad"]
SEEDS = range(*map(int, os.environ.get("DASKTRAIN_ROW_SEEDS", "0:6").split(":")))

pytestmark = pytest.mark.filterwarnings("ignore:Computing mixed collections")


def make_table():
    rng = np.random.default_rng(0)
    ad, price = rng.integers(0, 40, ROW_COUNT), rng.random(ROW_COUNT)
    columns = {
        "id": np.arange(ROW_COUNT),
        "ad": ad,
        "price": price,
        "user": rng.integers(0, 30, ROW_COUNT),
        "day": rng.integers(0, 20, ROW_COUNT),
        "text": [f"w{a} w{b}" for a, b in rng.integers(0, 30, (ROW_COUNT, 2))],
        "clicked": (rng.random(ROW_COUNT) < 0.1 + 0.7 * (ad % 2)).astype(int),
        "cost": 3 * price + 1,
    }
    return pd.DataFrame(columns)


TABLE = make_table()
FILES = [
    TABLE.iloc[rows].reset_index(drop=True) for rows in np.split(np.arange(ROW_COUNT), FILE_COUNT)
]


def delay_randomly(partition):
    """Vary the order in which tasks finish, which decides the order of a disk shuffle's rows."""
    time.sleep(np.random.default_rng().random() * 0.002)
    return partition


def merge_users(frame):
    users = dd.from_pandas(pd.DataFrame({"user": range(30), f"x{len(frame.columns)}": 1}), 3)
    return frame.merge(users, on="user")


SOURCES = {
    "read_parquet": dd.read_parquet,
    "read_table": lambda directory: dt.read_table(str(directory)),
    "duplicate_index": lambda _: dd.from_pandas(TABLE.set_axis(TABLE["day"].values), 5, sort=False),
    "from_delayed": lambda _: dd.from_delayed(list(map(dask.delayed, FILES)), meta=TABLE[:0]),
}
OPERATIONS = {
    "merge": merge_users,
    "shuffle": lambda frame: frame.shuffle("day"),
    "sort_values": lambda frame: frame.sort_values("day"),
    "set_index": lambda frame: frame.assign(key=frame["day"]).set_index("key"),
    "reset_index": lambda frame: frame.reset_index(drop=True),
    "filter": lambda frame: frame[frame["price"] > 0.2],
    "empty_partitions": lambda frame: frame[(frame["id"] < 300) | (frame["id"] >= 900)],
    "repartition": lambda frame: frame.repartition(npartitions=4),
    "delay": lambda frame: frame.map_partitions(delay_randomly, meta=dd.utils.make_meta(frame)),
    "persist": lambda frame: frame.persist(),
    "concat": lambda frame: dd.concat([frame[frame["day"] < 5], frame[frame["day"] >= 5]]),
}


def build_frame(seed, directory):
    """Return a source after 1 to 3 operations. The first seeds cover each source and reordering."""
    rng = np.random.default_rng(seed)
    names = [list(SOURCES)[seed % len(SOURCES)], *rng.choice(list(OPERATIONS), rng.integers(3))]
    names.insert(rng.integers(len(names)) + 1, list(OPERATIONS)[seed % len(OPERATIONS)])
    print(*names)
    frame = SOURCES[names[0]](directory)
    for name in names[1:]:
        frame = OPERATIONS[name](frame)
    return frame


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    for index, rows in enumerate(FILES):
        rows.to_parquet(directory / f"{index}.parquet", index=False)
    return directory


@pytest.fixture(scope="module")
def models():
    X, y = TABLE[COLUMNS], TABLE["clicked"]
    trees = dt.BoostedTreesClassifier(n_estimators=2)
    return SimpleNamespace(
        linear=dt.LogisticRegression().fit(X, y),
        encoded=make_pipeline(dt.CountEncoder(["ad"]), dt.TargetEncoder(["ad"]), trees).fit(X, y),
        hashed=make_pipeline(dt.FeatureHasher(), dt.TfidfTransformer(), dt.Ridge()).fit(
            X.abs(), TABLE["cost"]
        ),
        als=dt.ALS(n_factors=2, max_iter=2, tol=None).fit(TABLE[PAIR], TABLE["cost"]),
        words=dt.Word2Vec(vector_size=4, epochs=1, min_count=1).fit(TABLE["text"]),
    )


def select_column(result, index):
    return result[index] if isinstance(result, dd.DataFrame) else np.asanyarray(result)[:, index]


def predict_series(models, frame):
    X = frame[COLUMNS]
    trees, encoded = models.encoded[-1], models.encoded[:-1].transform(X)
    return {
        "predict": models.linear.predict(X),
        "decision_function": models.linear.decision_function(X),
        "predict_proba": select_column(models.encoded.predict_proba(X), 1),
        "staged": select_column(next(trees.staged_predict_proba(encoded)), 1),
        "leaf": select_column(trees.apply(encoded), 0),
        "transform": encoded["ad"],
        "als": models.als.predict(frame[PAIR]),
    }


def predict_arrays(models, frame):
    return {
        "hashed": models.hashed.predict(frame[COLUMNS]),
        "document": models.words.transform(frame["text"])[:, 0],
    }


def assert_matches_ids(computed, expected):
    for name, values in expected.items():
        expected_values = np.asarray(values)[computed["id"]]
        np.testing.assert_allclose(computed[name], expected_values, 1e-5, 1e-7, err_msg=name)


def check_series_outputs(frame, models):
    outputs, expected = predict_series(models, frame), predict_series(models, TABLE)
    scored = frame.assign(**outputs)
    assert_matches_ids(scored[["id", *outputs]].compute(), expected)
    joined = dd.concat([frame["id"], outputs["als"].rename("als")], axis=1).compute()
    assert_matches_ids(joined, {"als": expected["als"]})
    selected = frame[outputs["predict_proba"] > 0.5]["id"].compute()
    assert sorted(selected) == sorted(i for i in joined["id"] if expected["predict_proba"][i] > 0.5)


def check_array_outputs(frame, models):
    outputs = predict_arrays(models, frame)
    scored = frame.assign(**outputs)[["id", *outputs]]
    assert_matches_ids(scored.compute(), predict_arrays(models, TABLE))


def check_split(frame, models):
    X, X_test, y, y_test, vectors, _ = dt.train_test_split(
        frame[["id", *COLUMNS]], frame["id"], models.words.transform(frame["text"]), random_state=0
    )
    train_ids, test_ids = X.compute()["id"], y_test.compute()
    assert sorted([*train_ids, *test_ids]) == sorted(frame["id"].compute())
    assert y.compute().tolist() == train_ids.tolist()
    selected = X_test.assign(y=y_test)[y_test % 2 == 1].compute()
    assert selected["id"].tolist() == selected["y"].tolist() == [i for i in test_ids if i % 2]
    # The array goes last: Dask's scheduler can leak the fused tasks of a graph that it sees twice.
    expected = models.words.transform(TABLE["text"])[train_ids]
    np.testing.assert_allclose(vectors.compute(), expected, 1e-5, 1e-7)


def check_fit_and_metrics(frame, models):
    X, y, weight = frame[["price"]], frame["cost"], frame["id"] % 2
    model = dt.LinearRegression().fit(X, y + 100 * (1 - weight), sample_weight=weight)
    np.testing.assert_allclose(model.coef_, [3], 1e-3)
    rows = TABLE.iloc[frame["id"].compute()]
    actual, expected = (
        dt.r2_score(data["cost"], models.hashed.predict(data[COLUMNS]), sample_weight=data["day"])
        for data in (frame, rows)
    )
    assert actual == pytest.approx(expected, 1e-5)


def check_target_encoder(frame, _):
    encoder = dt.TargetEncoder(["ad"], cv=2, smooth=0, random_state=0, target_type="continuous")
    encoded = encoder.fit_transform(frame[COLUMNS], frame["cost"])
    scored = frame.assign(rate=encoded["ad"], copy=encoded["price"])
    rows = scored[["ad", "price", "cost", "rate", "copy"]].compute()
    assert rows["copy"].tolist() == rows["price"].tolist()
    # With two folds, a category's rows have two rates, and each is the mean of the other's rows.
    folds = rows.groupby(["ad", "rate"], as_index=False)["cost"].mean()
    np.testing.assert_allclose(folds["rate"], folds["cost"].to_numpy().reshape(-1, 2)[:, ::-1].flat)


def check_recommendations(frame, models):
    rows = TABLE.iloc[frame["id"].compute()]
    actual, expected = (
        dt.split_by_user(data, 0.3, item="ad", user="user", time="day", random_state=0)[0]
        for data in (frame, rows)
    )
    assert sorted(actual["id"].compute()) == sorted(expected["id"])
    actual, expected = (
        models.als.recommend(k=2, exclude=data[PAIR]) for data in (actual, expected)
    )
    pd.testing.assert_frame_equal(actual.compute().reset_index(drop=True), expected, atol=1e-5)


CHECKS = [
    check_series_outputs,
    check_array_outputs,
    check_split,
    check_fit_and_metrics,
    check_target_encoder,
    check_recommendations,
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("check", CHECKS)
def test_rows_stay_aligned_on_threads(check, seed, directory, models):
    with dask.config.set(num_workers=4):
        check(build_frame(seed, directory), models)


@pytest.mark.parametrize("seed", SEEDS[::6])
@pytest.mark.parametrize("check", CHECKS)
def test_rows_stay_aligned_on_a_cluster(check, seed, directory, models, client):
    check(build_frame(seed, directory), models)
