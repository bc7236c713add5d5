from dataclasses import replace

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sparse
from sklearn.exceptions import DataConversionWarning

import dasktrain as dt
from tests.helpers import gcxs, lazy, planted, without_sizes


def frame(X):
    return pd.DataFrame(
        X, columns=[f"c{i}" for i in range(X.shape[1])], index=np.arange(len(X)) * 3
    )


def with_index_type(X, dtype):
    csr = sp.csr_array(X)
    buffers = csr.data, csr.indices.astype(dtype), csr.indptr.astype(dtype)
    return sparse.GCXS(buffers, shape=X.shape, compressed_axes=(0,))


def untidy(X):
    """Each value in two halves, the columns falling, and a stored zero in every row."""
    rows = [[(j, x / 2) for j, x in enumerate(row) if x][::-1] * 2 + [(0, 0.0)] for row in X]
    indices, data = map(np.array, zip(*(pair for row in rows for pair in row), strict=True))
    return sp.csr_array((data, indices, np.cumsum([0, *map(len, rows)])), shape=X.shape)


FORMS = {
    "lists": lambda X: X.tolist(),
    "fortran": np.asfortranarray,
    "int": lambda X: X.astype(int),
    "float32": lambda X: X.astype(np.float32),
    "csr": sp.csr_matrix,
    "csc": sp.csc_array,
    "int8 coo": lambda X: sp.coo_array(X.astype(np.int8)),
    "untidy": untidy,
    "COO": sparse.COO.from_numpy,
    "GCXS by column": lambda X: gcxs(X, 1),
    "int16 indices": lambda X: with_index_type(X, np.int16),
    "int64 indices": lambda X: with_index_type(X, np.int64),
    "pandas": frame,
    "pandas nullable": lambda X: frame(X).astype("Int64"),
    "pandas sparse": lambda X: frame(X).astype(pd.SparseDtype(float, 0)),
    "dask dense": lambda X: da.from_array(X, (70, -1)),
    "dask GCXS": lambda X: lazy(X, (70, -1)),
    "dask COO, split columns": lambda X: lazy(X, (70, 5), sparse.COO.from_numpy),
    "dask dense, split columns": lambda X: da.from_array(X, (70, 5)),
    "dask scipy": lambda X: lazy(X, (70, -1), sp.csr_matrix),
    "dask mixed": lambda X: lazy(X, (70, -1), lambda b: gcxs(b) if len(b) == 70 else b),
    "empty chunks": lambda X: lazy(X, ((0, 100, 0, 200, 0), -1)),
    "unknown sizes": lambda X: without_sizes(lazy(X, (70, -1))),
    "dask frame": lambda X: dd.from_pandas(frame(X), 4),
    "dask frame values": lambda X: dd.from_pandas(frame(X), 4).values,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_one_model_and_one_prediction(case, form):
    X, y = case.data()
    clean, given = case.make().fit(X, y), FORMS[form](X)
    model = case.make().fit(given, y)
    case.assert_same(model, clean)
    predicted = model.predict(given)
    if case.is_linear:
        clean.coef_, clean.intercept_ = model.coef_, model.intercept_
    assert dask.is_dask_collection(predicted) == dask.is_dask_collection(given)
    np.testing.assert_allclose(dask.compute(predicted)[0], clean.predict(X), atol=1e-7)


def test_booleans_are_numbers(case):
    X, y = case.data()
    case.assert_same(case.make().fit(sp.csr_array(X > 0), y), case.make().fit(np.sign(X), y))


def test_input_is_not_changed(case):
    X, y = case.data()
    given = untidy(X)
    before = given.indices.copy(), given.data.copy()
    case.make().fit(given, y).predict(given)
    np.testing.assert_array_equal((given.indices, given.data), before)


@pytest.mark.parametrize("n_shards", [1, 3, 1000])
def test_inputs_chunked_differently(case, n_shards):
    if case.restarts_roughly and n_shards == 1000:
        case = replace(case, fixed={"tol": 1e-3})  # shards of one row need many more rounds
    X, y = case.data(60)
    X[:20] = 0  # a chunk with rows and no stored values
    weight = np.random.default_rng(0).random(60)
    model = case.make(n_shards=n_shards).fit(
        without_sizes(lazy(X, (20, -1))),
        dd.from_pandas(pd.Series(y), 7),
        without_sizes(da.from_array(weight, ((5, 50, 5),))),
    )
    case.assert_same(model, case.make().fit(X, y, weight))
    assert model.report_.n_shards == min(n_shards, 60)


def test_no_stored_values_at_all(case):
    X, y = case.data()
    model = case.make().fit(sp.csr_array(X.shape), y)
    assert not (model.coef_ if case.is_linear else model.feature_importances_).any()


def test_column_of_labels_warns(case):
    X, y = case.data()
    with pytest.warns(DataConversionWarning, match="column-vector"):
        model = case.make().fit(X, da.from_array(y[:, None], 50))
    case.assert_same(model, case.make().fit(X, y))


def test_sorted_labels_and_a_class_in_the_last_chunk(classifier):
    X, y = planted(1500, n_classes=3)
    order = np.argsort(y, kind="stable")
    model = classifier.default().fit(lazy(X[order], (750, -1)), y[order])
    assert model.score(X, y) > classifier.default().fit(X, y).score(X, y) - 0.015


@pytest.mark.parametrize(
    "labels", [[-1, 1], [10, 20, 50], [False, True], ["no", "yes, é"], [-1.0, 2.0]], ids=str
)
@pytest.mark.parametrize("wrap", [np.array, lambda y: dd.from_pandas(pd.Series(y), 3)])
def test_labels_are_kept(classifier, labels, wrap):
    X, codes = planted(n_classes=len(labels))
    model = classifier.make().fit(X, wrap(np.array(labels)[codes]))
    assert repr(model.classes_.tolist()) == repr(labels)
    expected = np.array(labels)[classifier.make().fit(X, codes).predict(X)]
    np.testing.assert_array_equal(model.predict(X), expected)


def test_categorical_labels_match_by_value(classifier):
    X, codes = classifier.data()
    y = np.array(["a", "b"])[codes]
    parts = [
        pd.Series(pd.Categorical(y[:150], ["a", "b"])),
        pd.Series(pd.Categorical(y[150:], ["b", "a"])),
    ]
    series = dd.from_delayed([dask.delayed(part) for part in parts], verify_meta=False)
    classifier.assert_same(classifier.make().fit(X, series), classifier.make().fit(X, y))


def spoilt(values, bad):
    values = values.astype(object if bad is None or isinstance(bad, str) else float)
    values[-1] = bad
    return values


FAULTS = {
    "y contains NaN": lambda X, y: (X, da.from_array(spoilt(y, np.nan), 50)),
    "NaN or missing": lambda X, y: (X, pd.Series(spoilt(y, None))),
    "X contains NaN": lambda X, y: (lazy(spoilt(X, np.nan), (50, -1)), y),
    "X contains infinity": lambda X, y: (spoilt(X, -np.inf), y),
    "no rows": lambda X, y: (da.from_array(X[:0]), y[:0]),
    "X has 300, y has 299": lambda X, y: (without_sizes(lazy(X, (50, -1))), y[1:]),
    "sample_weight has 2": lambda X, y: (X, y, [1, 2]),
    "negative": lambda X, y: (X, y, da.from_array(spoilt(y * 0 + 1, -1), 50)),
    "sample_weight is zero": lambda X, y: (X, y, np.zeros(len(y))),
    "fill value of 1": lambda X, y: (sparse.COO.from_numpy(X, fill_value=1), y),
    "masked": lambda X, y: (np.ma.masked_equal(X, 1), y),
    "not numbers.*c0": lambda X, y: (frame(X).astype({"c0": "category"}), y),
    "repeated column names": lambda X, y: (frame(X).rename(columns={"c1": "c0"}), y),
    "limit is 2,147,483,647": lambda X, y: (sp.csr_array((len(y), 2**31)), y),
    "malformed": lambda X, y: (sp.csr_array(([1.0], [12], [0] + [1] * 300), shape=X.shape), y),
    "squares overflow": lambda X, y: (X * 1e200, y),
    "1d array": lambda X, y: (X, np.c_[y, y]),
}

TAKEN_BY_TREES = ("X contains NaN", "X contains infinity", "not numbers.*c0", "squares overflow")


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_refused_before_training(case, message):
    rounds, model = [], case.make()
    if not case.is_linear and message in TAKEN_BY_TREES:
        X, y = FAULTS[message](*case.data())
        assert model.fit(X, y).score(X, y) > 0.7
        return
    with pytest.raises(ValueError, match=message):
        model.fit(*FAULTS[message](*case.data()), callback=rounds.append)
    assert not rounds
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([7, 7, 7, 7], "only one class, 7"),
        ([0.5, 1, 2, 3], "continuous"),
        (["a", 1, "a", 1], "int and str"),
    ],
)
def test_bad_labels_are_refused(classifier, y, message):
    with pytest.raises(ValueError, match=message):
        classifier.make().fit(np.eye(4), y)


def test_models_past_the_limits_are_refused(classifier):
    with pytest.raises(ValueError, match="over 10,000 classes"):
        classifier.make().fit(np.ones((10_001, 1)), np.arange(10_001))
    if classifier.is_linear:
        with pytest.raises(ValueError, match=r"limit of .* coefficients"):
            classifier.make().fit(sp.csr_array((3, 2**30)), [0, 1, 2])


def test_frames_match_by_name_and_keep_their_index(case):
    X, y = case.data()
    table = frame(X)
    model = case.make().fit(table, y)
    expected = model.predict(table)
    assert expected.index.equals(table.index)
    reordered = table[table.columns[::-1]]
    pd.testing.assert_series_equal(model.predict(reordered), expected)
    pd.testing.assert_series_equal(model.predict(dd.from_pandas(reordered, 3)).compute(), expected)
    with pytest.raises(ValueError, match=r"Missing: \['c0'\]. Unseen at fit time: \['other'\]"):
        model.predict(table.rename(columns={"c0": "other"}))
    with pytest.warns(UserWarning, match="by position"):
        model.predict(X)


def test_numbered_columns_match_by_name_too(case):
    X, y = case.data()
    table = pd.DataFrame(X)
    model = case.make().fit(table, y)
    np.testing.assert_array_equal(model.predict(table.iloc[:, ::-1]), model.predict(X))


def test_probabilities_of_a_dask_frame(classifier):
    method = "predict_proba" if hasattr(classifier.kind(), "predict_proba") else "decision_function"
    X, y = planted(n_classes=3)
    predict = getattr(classifier.make().fit(frame(X), np.array(["a", "b", "c"])[y]), method)
    table = predict(dd.from_pandas(frame(X), 3)).compute()
    assert list(table.columns) == ["a", "b", "c"]
    assert table.index.equals(frame(X).index)
    np.testing.assert_allclose(table, predict(frame(X)))


def test_libsvm_files_never_shift_by_one(case, tmp_path):
    X, y = case.data()
    dt.write_svmlight(X, y, tmp_path / "train", zero_based=True)
    model = case.make().fit(
        *dask.persist(*dt.train_test_split(*dt.read_svmlight(tmp_path / "train"))[::2])
    )
    X[:, [0, -1]] = 0
    dt.write_svmlight(X, y, tmp_path / "test", zero_based=True)
    for options in ({}, {"n_features": 12}):
        with pytest.raises(ValueError, match="n_features=12, zero_based=True"):
            model.predict(dt.read_svmlight(tmp_path / "test", **options)[0])
    X_test, _ = dt.read_svmlight(tmp_path / "test", n_features=12, zero_based=True)
    np.testing.assert_allclose(model.predict(X_test).compute(), model.predict(X))
