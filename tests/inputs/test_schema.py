"""A value means the same in training and in prediction, whatever holds it."""

import datetime
from decimal import Decimal

import dask
import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import dasktrain as dt

ROW_COUNT = 240
DAYS = pd.Series(pd.date_range("2024-01-01", periods=ROW_COUNT), name="day")


def make_trees(**params):
    return dt.BoostedTreesRegressor(n_estimators=4, learning_rate=0.9, min_samples_leaf=3, **params)


def make_linear(**params):
    return make_pipeline(dt.FeatureHasher(2**12, **params), dt.Ridge(alpha=0.1))


def make_encoded(**params):
    counts = dt.CountEncoder(["user", "day"], suffix="_count", **params)
    means = dt.TargetEncoder(["user", "city"], random_state=0, **params)
    return make_pipeline(counts, means, make_trees(**params))


MODELS = {
    "trees": lambda: make_trees(categorical_features=["user"]),
    "linear": lambda: make_linear(categorical=["user"]),
    "encoded": make_encoded,
}


def make_table(has_nulls):
    """Return an Arrow table, and a target that depends on each of its columns."""
    rng = np.random.default_rng(0)
    user, city, day, flag, price = (rng.integers(0, n, ROW_COUNT) for n in (4, 3, 30, 2, 9))
    columns = {
        "user": [2**60 + int(value) for value in user],
        "city": [["Oslo", "007", "7"][value] for value in city],
        "day": [datetime.date(2024, 1, 1 + value) for value in day],
        "flag": [bool(value) for value in flag],
        "price": [Decimal(int(value)) / 4 for value in price],
    }
    for offset, values in enumerate(columns.values() if has_nulls else ()):
        values[offset::11] = [None] * len(values[offset::11])
    return pa.table(columns), 3.0 * (user % 2) + city + day / 10 + flag + price / 4


def to_objects(table):
    return pd.DataFrame(table.to_pydict(), dtype=object)


def to_dask(table):
    return dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 3)


CONTAINERS = {
    "polars": pl.from_arrow,
    "batch": lambda table: table.to_batches()[0],
    "objects": to_objects,
    "arrow dtypes": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "dask": to_dask,
}


def predict(model, X):
    return np.asarray(dask.compute(model.predict(X))[0])


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_every_container_gives_the_same_model_and_predictions(name, has_nulls, tmp_path):
    table, y = make_table(has_nulls)
    dt.save(MODELS[name]().fit(table, y), tmp_path / "model")
    model = dt.load(tmp_path / "model")
    expected = predict(model, table)
    assert np.corrcoef(expected, y)[0, 1] > 0.85
    for convert in CONTAINERS.values():
        np.testing.assert_array_equal(predict(model, convert(table)), expected)
        refitted = MODELS[name]().fit(convert(table), y)
        np.testing.assert_allclose(predict(refitted, table), expected, atol=1e-2)
    as_text = to_objects(table).astype("string")
    for X in (as_text, as_text.fillna(""), as_text.astype("category"), as_text.iloc[:, ::-1]):
        np.testing.assert_array_equal(predict(model, X), expected)
    for row in range(6):  # alone, a null has no type
        alone = pd.DataFrame(table.slice(row, 1).to_pylist())
        np.testing.assert_allclose(predict(model, alone), expected[row], rtol=1e-12)


@pytest.mark.parametrize("container", ["pandas", "polars"])
@pytest.mark.parametrize("name", ["linear", "encoded"])
def test_set_output_changes_no_prediction(name, container):
    table, y = make_table(has_nulls=True)
    expected = predict(MODELS[name]().fit(table, y), table)
    model = clone(MODELS[name]().set_output(transform=container)).fit(table, y)
    reversed_table = table.select(table.column_names[::-1])
    np.testing.assert_array_equal(predict(model, reversed_table), expected)
    assert dask.is_dask_collection(model[:-1].transform(to_dask(table)))
    with config_context(transform_output=container):
        np.testing.assert_array_equal(predict(model, to_dask(reversed_table)), expected)


def test_set_output_names_the_columns_of_an_array(tmp_path):
    X = np.array([[1, 5], [1, 6], [2, 7]])
    dt.save(dt.CountEncoder([0]).set_output(transform="pandas").fit(X), tmp_path / "model")
    encoded = dt.load(tmp_path / "model").transform(X)
    assert encoded.to_dict("list") == {"x0": [2, 2, 1], "x1": [5, 6, 7]}


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [("day", "soon", "dates"), ("day", 45000, "dates"), ("price", "1,5", "numbers")],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_value_that_does_not_convert_is_named(name, column, value, expected):
    table, y = make_table(has_nulls=False)
    model, rows = MODELS[name]().fit(table, y), to_objects(table)
    rows.loc[200, column] = value
    with pytest.raises(ValueError, match=f"'{column}' must hold {expected}, but has '{value}'"):
        model.predict(rows)


@pytest.mark.parametrize("name", MODELS)
def test_ids_that_pandas_has_rounded_are_refused(name):
    table, y = make_table(has_nulls=True)
    with pytest.raises(ValueError, match=r"'user' has the category 11529\d+ as a float64"):
        MODELS[name]().fit(table, y).predict(table.to_pandas())


def test_ids_in_lists_of_rows_stay_exact():
    rows = [[2**60 + index % 2, 0.5] for index in range(60)]
    y = np.arange(60) % 2
    assert make_trees(categorical_features=[0]).fit(rows, y).score(rows, y) > 0.99


def test_a_linear_model_converts_a_frame_by_value():
    X = pd.DataFrame({"price": [1.5, 2.0, 4.0], "flag": [True, False, True]})
    model = dt.LinearRegression().fit(X, [1.0, 2.0, 4.0])
    for rows in (X.astype(str), X.astype("category"), pl.from_pandas(X)):
        np.testing.assert_array_equal(model.predict(rows), model.predict(X))
    with pytest.raises(ValueError, match="NaN in column 'price'"):
        model.predict(X.assign(price=["1", "", "3"]))
    with pytest.raises(ValueError, match="'price' must hold numbers, but has '2024-01-01"):
        model.predict(X.assign(price=DAYS[:3]))


@pytest.mark.parametrize("make_model", [make_trees, make_linear])
def test_one_late_date_settles_the_order_of_day_and_month(make_model):
    days = pd.concat([DAYS[[1, 31]]] * 150 + [DAYS[[19]]], ignore_index=True)
    X, y = days.dt.strftime("%d/%m/%Y").to_frame(), days.dt.month.to_numpy(float)
    model = make_model().fit(dd.from_pandas(X, 4), y)
    np.testing.assert_allclose(predict(model, X[:2]), [1, 2], atol=0.01)
    np.testing.assert_array_equal(predict(model, days.to_frame()), predict(model, X))
    with pytest.raises(ValueError, match=r"'day'.*cannot be told apart.*dayfirst"):
        make_model().fit(X[:-1], y[:-1])
    chosen = make_model(dayfirst=False).fit(X[:-1], y[:-1])
    np.testing.assert_allclose(predict(chosen, days[:2].to_frame()), [2, 1], atol=0.01)


def test_a_stray_word_among_dates_does_not_make_trees_forget_their_order():
    X = DAYS.dt.strftime("%m/%d/%Y").mask(DAYS.index == 230, "unknown").to_frame()
    with pytest.raises(ValueError, match="'day' must hold dates, but has 'unknown'"):
        make_trees().fit(X, DAYS.index)
    assert len(make_trees(categorical_features=["day"]).fit(X, DAYS.index).categories_[0]) == 240
    assert dt.CountEncoder().fit_transform(X)["day"].eq(1).all()


def test_an_unknown_time_zone_does_not_make_dates_categories():
    with pytest.raises(ValueError, match="'day' must hold dates, but has '2024-01-01 09:30 IST'"):
        make_trees().fit(DAYS.dt.strftime("%Y-%m-%d 09:30 IST").to_frame(), DAYS.index)


def test_versions_that_are_named_as_categories_are_not_dates():
    X, y = pd.DataFrame({"version": ["10.11.12", "10.12.11"] * 20}), np.tile([1.0, 3.0], 20)
    for model in (
        make_trees(categorical_features=["version"]),
        make_linear(categorical=["version"]),
    ):
        predictions = predict(model.fit(X, y), pd.DataFrame({"version": ["10.12.11", "11.0.1"]}))
        assert predictions[0] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("make_model", [make_trees, make_linear])
def test_decimals_that_dask_turns_into_text_stay_numbers(make_model):
    X = pd.DataFrame({"price": [Decimal(cents) / 100 for cents in range(ROW_COUNT)]})
    models = [make_model().fit(rows, DAYS.index) for rows in (X, dd.from_pandas(X, 2))]
    np.testing.assert_allclose(predict(models[0], X), predict(models[1], X), atol=1e-2)


def test_trailing_zeros_make_no_new_category():
    decimals = pa.table({"size": [Decimal("1.50"), Decimal("1.50"), Decimal("20.00")]})
    encoder = dt.CountEncoder(["size"]).fit(decimals)
    for sizes in ([1.5, 20.0], ["1.500", "20"]):
        assert encoder.transform(pd.DataFrame({"size": sizes}))["size"].tolist() == [2, 1]


def test_default_integer_names_do_not_identify_the_label():
    X = pd.DataFrame({0: np.arange(40) % 3, 1: np.arange(40) % 2})
    assert len(dt.FeatureHasher().fit(X, pd.Series(np.arange(40), name=0)).roles_) == 2
    with pytest.raises(ValueError, match="Column 1 of X has the same values as y"):
        dt.FeatureHasher().fit(X, X[1])


def test_durations_keep_their_unit():
    X = pd.DataFrame({"age": DAYS - DAYS[0]})
    model = make_trees().fit(X, DAYS.index)
    for rows in (X.astype(str), X.astype("timedelta64[s]"), X.astype(object)):
        np.testing.assert_array_equal(model.predict(rows), model.predict(X))
    with pytest.raises(ValueError, match="'age' must hold durations, but has '3'"):
        model.predict(pd.DataFrame({"age": [3]}))


@pytest.mark.parametrize("tags", [[["a b", "it's"], None, [], ["é"]], [(2**60 + 1, 7), None, (7,)]])
def test_lists_hash_alike_in_any_container(tags):
    frame = pd.DataFrame({"tags": tags})
    hasher = dt.FeatureHasher().fit(frame)
    expected = hasher.transform(frame)
    arrays = frame.assign(tags=[None if row is None else str(np.array(row)) for row in tags])
    for X in (pa.table({"tags": tags}), pl.DataFrame({"tags": tags}), arrays):
        assert (hasher.transform(X) != expected).nnz == 0
    # Dask turns the lists into strings.
    lazy_rows = dt.FeatureHasher().fit_transform(dd.from_pandas(frame, 2))
    assert (lazy_rows.compute().to_scipy_sparse() != expected).nnz == 0
    for row in range(len(tags)):
        assert (hasher.transform(frame[row : row + 1]) != expected[row]).nnz == 0


@pytest.mark.parametrize("missing_count", [0, 1, 50])
def test_a_missing_number_is_scored_as_the_mean_and_spoils_no_slope(missing_count):
    year = np.random.default_rng(0).uniform(2000, 2025, ROW_COUNT)
    X, y = pd.DataFrame({"year": year}), 2 * (year - 2000)
    X.iloc[:missing_count] = np.nan
    model = make_linear().fit(dd.from_pandas(X, 3), y)
    first, last, missing = model.predict(pd.DataFrame({"year": [2000, 2025, None]}))
    assert (first, last) == pytest.approx((0, 50), abs=0.1)
    assert missing == pytest.approx(y[: missing_count or None].mean(), abs=1)


def test_scaled_numbers_do_not_depend_on_their_unit():
    X = pd.DataFrame({"rate": np.linspace(0.02, 0.06, 50), "constant": 3.0})
    hasher = dt.FeatureHasher(scale_numbers=True)
    assert abs(hasher.fit_transform(X) - hasher.fit_transform(1e6 * X)).max() < 1e-9


@pytest.mark.parametrize(
    "make_labels",
    [
        lambda table: table["clicked"],
        lambda table: table["clicked"] > 0,
        lambda table: table[["clicked"]],
        lambda table: table["clicked"].rename("y"),
        lambda table: table["clicked"].values,
        lambda table: table["clicked"].astype(float).values,
        lambda table: table["clicked"].astype(bool).values,
    ],
)
@pytest.mark.parametrize("is_dask_collection", [False, True])
def test_features_of_the_label_are_refused(make_labels, is_dask_collection):
    table = pd.DataFrame({"ad": np.arange(100) % 7, "clicked": np.arange(100) % 2})
    table = dd.from_pandas(table, 2) if is_dask_collection else table
    for step in (dt.FeatureHasher(), dt.TargetEncoder()):
        with pytest.raises(ValueError, match=r"'clicked'.*give the label away"):
            step.fit(table, make_labels(table))
    assert [*dt.FeatureHasher(ignore=["clicked"]).fit(table, make_labels(table)).roles_] == ["ad"]


@pytest.mark.parametrize(
    "categories",
    [
        ["TRUE", "false", "unknown"],
        ["10.0", "-11.0", "10"],
        ["2024-01-31 00:00:00", "2024-01-31 09:30:00", "2024-02-01"],
        [3, 1, 2],
    ],
)
def test_the_export_matches_every_spelling_of_a_category(categories, tmp_path):
    X = pd.DataFrame({"version": categories * 40}).astype("category")
    training_rows = dd.from_pandas(X, 2).assign(version=lambda t: t.version.cat.as_unknown())
    model = make_trees().fit(training_rows, np.tile([5.0, -5.0, 0.0], 40))
    model.export_lightgbm(tmp_path / "model.txt")
    exported = lightgbm.Booster(model_file=tmp_path / "model.txt")
    np.testing.assert_allclose(exported.predict(X), model.predict(X), atol=1e-9)
