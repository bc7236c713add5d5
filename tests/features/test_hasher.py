import dask
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import feature_extraction
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import dasktrain as dt

PEER = feature_extraction.FeatureHasher()


def assert_features(found, rows):
    found = found.compute().to_scipy_sparse() if dask.is_dask_collection(found) else found
    assert found.has_canonical_format
    assert abs(found - PEER.transform(rows)).max() < 1e-12


def test_each_role_has_the_names_that_the_docs_give():
    table = pd.DataFrame(
        {
            "age": [31.5, None],
            "city": ["Oslo", None],
            "zip": [150, 7],
            "visits": [13, -5],
            "title": ["Good, good day-2 x", None],
            "tags": [["a", "b"], []],
            "new": [True, False],
            "id": [1, 2],
        }
    )
    roles = {"categorical": ["zip"], "counts": ["visits"], "text": ["title"], "ignore": ["id"]}
    hasher = dt.FeatureHasher(crosses=[("city", "age")], **roles)
    first = ["city=Oslo", "zip=150", "visits=12", "title=day", "tags=a", "tags=b", "new=1"]
    second = ["age=", "city=", "zip=7", "visits=-4", "new=0", "city*age=\x1f"]
    rows = [
        {"age": 31.5, "title=good": 2, "city*age=Oslo\x1f24": 1, **dict.fromkeys(first, 1)},
        dict.fromkeys(second, 1),
    ]
    assert_features(hasher.fit_transform(table), rows)


def test_columns_never_change():
    # Saved models depend on these numbers.
    row = dt.FeatureHasher().fit_transform(pd.DataFrame({"city": ["Zürich"], "age": [2.0]}))
    assert dict(zip(row.indices.tolist(), row.data.tolist(), strict=True)) == {
        427345: 2.0,
        447895: 1.0,
    }


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.text(), min_size=1), st.sampled_from([1, 7, 2**31 - 1]), st.booleans())
def test_strings_hash_as_in_scikit_learn(names, n_features, alternate_sign):
    options = {"input_type": "string", "alternate_sign": alternate_sign}
    ours = dt.FeatureHasher(n_features, **options).transform([names, []])
    theirs = feature_extraction.FeatureHasher(n_features, **options).transform([names, []])
    assert (ours != theirs).nnz == 0


def test_rows_in_a_list_or_a_bag():
    rows = [{"a": 2.5, "b": "x"}, {}, {"b": "y", "c": 0}]
    assert_features(dt.FeatureHasher().fit_transform(iter(rows)), rows)
    with dask.config.set(scheduler="threads"):
        assert_features(dt.FeatureHasher().fit_transform(db.from_sequence(rows, 2)), rows)
    assert_features(dt.FeatureHasher(input_type="pair").transform([r.items() for r in rows]), rows)


@pytest.mark.parametrize(
    "options", [{}, {"ngram_range": (1, 3)}, {"ngram_range": (2, 2), "lowercase": False}]
)
def test_documents_are_split_as_in_scikit_learn(options):
    documents = [
        "It's a DOG—a good_dog; 42 times!",
        "",
        "Ärger «über» ΟΔΟΣΑ слово",
        "word " * 40_000,
    ]
    ours = dt.FeatureHasher(**options).fit_transform(documents)
    theirs = feature_extraction.text.HashingVectorizer(norm=None, **options).transform(documents)
    assert (ours != theirs).nnz == 0


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([7, None, 12], dtype="Int64"),
        pd.Series([7.0, np.nan, 12.0]),
        pd.Series([7, np.nan, 12], dtype=np.float32),
        pd.Series(["7.0", None, "12"]),
        pd.Series([7, None, "12"], dtype=object),
        pd.Series(pd.Categorical([7, None, 12], [12, 5, 7])),
        pd.Series(pd.Categorical(["7", None, "12"])),
    ],
    ids=lambda column: str(column.dtype),
)
def test_a_category_is_matched_by_value(column):
    hasher = dt.FeatureHasher(categorical=["c"]).fit(pd.DataFrame({"c": [1]}))
    rows = [{"c": "7"}, {"c": ""}, {"c": "12"}]
    assert_features(hasher.transform(column.to_frame("c")), rows)
    assert_features(hasher.transform(column.to_frame("c")[1:]), rows[1:])
    assert hasher.transform(column.to_frame("c")[:0]).shape[0] == 0


def test_booleans_and_dates_are_one_category_however_they_are_written():
    day = pd.Timestamp("2024-01-31")
    hasher = dt.FeatureHasher().fit(pd.DataFrame({"b": [True], "d": [day]}))
    for flag, date in [(True, day), ("TRUE", day.date()), (1, "2024-01-31")]:
        table = pd.DataFrame({"b": [flag], "d": [date]})
        assert_features(hasher.transform(table), [{"b": "1", "d": "2024-01-31"}])


def test_long_and_padded_ids_stay_apart():
    table = pd.DataFrame({"a": [2**64, 2**64 + 1], "b": ["007", "7"]})
    rows = [{"a": str(2**64), "b": "007"}, {"a": str(2**64 + 1), "b": "7"}]
    assert_features(dt.FeatureHasher().fit_transform(table), rows)


def test_roles_are_fixed_by_fit_and_columns_found_by_name():
    late = pd.array([None] * 300 + ["only much later some text"], "string")
    table = pd.DataFrame({"n": np.arange(301), "place": "New York", "late": late})
    hasher = dt.FeatureHasher().fit(dd.from_pandas(table, 3))
    assert hasher.roles_ == {"n": "number", "place": "category", "late": "text"}
    other = pd.DataFrame({"extra": 1, "LATE": ["ok"], "place": 5, "n": ["2"]})
    rows = [{"n": 2, "place": "5", "late": "ok"}]
    assert_features(hasher.transform(other), rows)
    assert_features(hasher.transform(dd.from_pandas(other, 1)), rows)


TABLE = pd.DataFrame({"n": [1.0], "c": ["x"]})


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, TABLE[["n"]], "no column 'c'"),
        ({}, TABLE.assign(n="many"), "'n' must hold numbers.*many"),
        ({}, TABLE.assign(n=np.inf), "'n' contains infinity"),
        ({}, TABLE.assign(c=[{"k": 1}]), "'c' has nested values"),
        ({}, np.ones((1, 2)), "make an array a DataFrame"),
        ({}, [{"n": 1}], "fitted on a table"),
        ({"counts": ["m"]}, TABLE, "no column 'm'"),
        ({"counts": "n"}, TABLE, "'counts' parameter .* a list"),
        ({"counts": ["n"], "ignore": ["n"]}, TABLE, "two roles"),
        ({"text": ["c"], "crosses": [("n", "c")]}, TABLE, "cannot be crossed"),
        ({"ignore": ["n", "c"]}, TABLE, "no column to make"),
        ({"n_features": 2**31}, TABLE, "'n_features' parameter"),
    ],
)
def test_refusals(options, X, message):
    with pytest.raises(ValueError, match=message):
        dt.FeatureHasher(**options).fit(TABLE).transform(X)


def test_a_pipeline_on_a_cluster_is_saved_whole(client, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"word": rng.choice(["good", "bad"], 300), "n": rng.random(300)})
    table.assign(y=table["word"].map({"good": "yes", "bad": "no"})).to_csv(
        tmp_path / "t", index=False
    )
    train, test = dt.train_test_split(dt.read_table(tmp_path / "t", blocksize=2000), random_state=0)
    hasher = dt.FeatureHasher(
        64, ignore=train.columns[2:], crosses=[("word", "n")], dtype=np.float32
    )
    pipeline = make_pipeline(hasher, dt.TfidfTransformer(), dt.LogisticRegression())
    dt.save(clone(pipeline).fit(train, train["y"]), tmp_path / "model")
    loaded = dt.load(tmp_path / "model")
    assert loaded.score(test, test["y"]) == 1
    local = pipeline.fit(train.compute(), train["y"].compute())
    np.testing.assert_allclose(
        loaded.predict_proba(test).compute(), local.predict_proba(test.compute()), atol=1e-6
    )


def test_random_rows_keep_their_labels_through_a_pipeline():
    def fresh(_):
        return pd.DataFrame({"c": np.random.default_rng().choice(["a", "b"], 100)})

    table = dd.from_map(fresh, range(3), meta=fresh(0)[:0])
    steps = dt.FeatureHasher(64), dt.TfidfTransformer(), dt.LogisticRegression()
    pipeline = make_pipeline(*steps).fit(table, (table["c"] == "a").rename("y"))
    assert pipeline.predict_proba(pd.DataFrame({"c": ["a"]}))[0, 1] > 0.9
