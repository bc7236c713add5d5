import math
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingRegressor

import dasktrain as dt
from dasktrain.boosting import data, rounds, training
from pipelines.benchmarks import tree_quality
from tests.helpers import assert_same_trees, lazy

QUICK = {"n_estimators": 8, "learning_rate": 0.4, "max_depth": 3, "n_shards": 1}


def regressor(**params):
    return dt.BoostedTreesRegressor(**QUICK | params)


def classifier(**params):
    return dt.BoostedTreesClassifier(**QUICK | params)


def bumpy(n_rows=2000, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.integers(-20, 21, (n_rows, 5)) / 10
    return X, X[:, 0] + np.sin(3 * X[:, 1]) + (X[:, 2] > 0) * X[:, 3] + rng.normal(0, 0.3, n_rows)


def shops(n_rows=1500, seed=0):
    """The effects of a city and of a ZIP code are in no order, and a missing price is telling."""
    rng = np.random.default_rng(seed)
    city, code = rng.integers(0, 12, (2, n_rows))
    price = np.where(rng.random(n_rows) < 0.2, np.nan, rng.random(n_rows))
    table = pd.DataFrame(
        {"the city": [f"é{c}" for c in city], "zip": 100 + 7 * code, "price": price}
    )
    return table, 2.0 * (city % 2) + (code % 3 == 0) + np.isnan(price) + rng.normal(0, 0.1, n_rows)


@pytest.mark.parametrize(
    "shape", [{"max_leaves": 13}, {"max_leaves": 9, "max_depth": 4}, {"max_depth": 4}]
)
def test_the_trees_are_those_of_growing_one_best_leaf_at_a_time(shape):
    X, y = bumpy()
    weight = np.random.default_rng(0).integers(1, 4, len(y))
    shared = {"max_depth": shape.get("max_depth"), "l2_regularization": 3, "learning_rate": 0.4}
    model = regressor(**shared | shape).fit(X, y, weight)
    peer = HistGradientBoostingRegressor(
        max_iter=8, max_leaf_nodes=shape.get("max_leaves"), **shared
    )
    np.testing.assert_allclose(model.predict(X), peer.fit(X, y, weight).predict(X), atol=1e-5)


@pytest.mark.parametrize("loss", ["log_loss", "squared_error", "quantile", "huber", "poisson"])
def test_no_chunking_order_of_sums_or_memory_budget_changes_a_tree(loss, monkeypatch):
    monkeypatch.setattr(data, "_SAMPLE_ROWS", 500)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 6)) * (rng.random((1500, 6)) < 0.7)
    y, weight = np.exp(X[:, 0]) + np.abs(X[:, 1]), rng.random(1500) * (rng.random(1500) < 0.9)
    X[::7, 1] = np.nan
    make, y = (classifier, np.digitize(y, [1.5, 3])) if loss == "log_loss" else (regressor, y)
    params = {
        "loss": loss,
        "n_estimators": 3,
        "max_depth": None,
        "max_leaves": 9,
        "random_state": 5,
    }
    params |= {
        "subsample": 0.7,
        "colsample_bytree": 0.8,
        "max_features": 0.7,
        "early_stopping": True,
    }
    whole = make(**params).fit(X, y, weight)
    assert_same_trees(make(**params, n_shards=2).fit(X, y, weight), whole)
    monkeypatch.setattr(training, "_PASS_BYTES", 1)
    monkeypatch.setattr(training, "_KEPT_BYTES", 1)
    monkeypatch.setattr(rounds, "_SEGMENT_MARGINS", 250)
    monkeypatch.setattr(rounds, "_MIN_SEARCHED_SLOTS", 1)
    monkeypatch.setattr(training, "_DERIVATIVE_BYTES", math.inf)
    model = make(**params, n_shards=5, aggregation_depth=3)
    assert_same_trees(model.fit(lazy(X, (333, -1)), da.from_array(y, 700), weight), whole)
    other = make(**params | {"random_state": 6}).fit(X, y, weight)
    assert not np.array_equal(other.nodes_, whole.nodes_)


@pytest.mark.parametrize(("loss", "share"), [("absolute_error", 0.5), ("quantile", 0.9)])
def test_quantiles_cover_their_share_at_any_scale(loss, share):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (8000, 1))
    y = 1e6 * (10 * X[:, 0] + rng.exponential(1 + X[:, 0]))
    model = regressor(loss=loss, quantile=0.9 if loss == "quantile" else None, learning_rate=1).fit(
        X, y
    )
    covered = pd.Series(y <= model.predict(X)).groupby(X[:, 0]).mean()
    np.testing.assert_allclose(covered, share, atol=0.01)
    pinball = metrics.mean_pinball_loss(y, model.predict(X), alpha=share)
    assert model.report_.rounds["loss"].iloc[-1] == pytest.approx(pinball * (1 + (share == 0.5)))


@pytest.mark.parametrize("loss", ["huber", "absolute_error"])
def test_robust_losses_ignore_outliers(loss):
    X, y = bumpy()
    spoilt = 1000 * np.where(np.arange(len(y)) % 50, y, 1e6)
    assert regressor(loss=loss, n_estimators=20).fit(X, spoilt).score(X, 1000 * y) > 0.85


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_poisson_finds_rates_that_are_far_apart(scale):
    X = np.repeat([[0], [1], [2]], [2000, 900, 100], axis=0)
    rates = np.array([0.01, 1, 500]) * scale
    model = regressor(loss="poisson", n_estimators=40).fit(X, rates[X[:, 0]])
    np.testing.assert_allclose(model.predict([[0], [1], [2]]), rates, rtol=0.01)


def test_a_rare_class_does_not_make_the_steps_run_away():
    X = np.repeat([[0], [1]], [50_000, 40], axis=0)
    y = np.r_[np.zeros(50_000), np.arange(40) % 2]
    chance = classifier(n_estimators=30, learning_rate=0.1).fit(X, y).predict_proba([[1]])[0, 1]
    assert chance == pytest.approx(0.5, abs=0.1)


def test_tiny_weights_and_a_large_offset_change_nothing():
    X, y = bumpy()
    shifted = regressor().fit(X, y + 1e9, np.full(len(y), 1e-12)).predict(X) - 1e9
    np.testing.assert_allclose(shifted, regressor().fit(X, y).predict(X), atol=1e-4)


@pytest.mark.parametrize("like", [-1, 1, 5])
def test_missing_values_go_where_they_belong(like):
    x = np.tile([-1, 1, np.nan], 100)
    model = regressor(learning_rate=1).fit(x[:, None], np.nan_to_num(x, nan=like))
    np.testing.assert_allclose(model.predict([[-9], [np.inf], [np.nan]]), [-1, 1, like], atol=1e-5)


def test_wide_sparse_rows_stay_sparse():
    X, y = dt.make_wide(5000, 2**31 - 1, n_chunks=3)
    model = classifier(n_shards=None).fit(X, y)
    assert model.report_.data_bytes < 5000 * 150
    assert dt.roc_auc_score(y, model.decision_function(X)) > 0.6


def test_categories_are_matched_by_value():
    table, y = shops()
    model = regressor(categorical_features=["zip"], n_estimators=15).fit(table, y)
    assert model.score(*shops(seed=1)) > 0.98
    parts = [table[:700].astype({"the city": "category"}), table[700:].astype({"zip": float})]
    parts[1]["the city"] = pd.Categorical(parts[1]["the city"], table["the city"].unique())
    frame = dd.from_delayed([dask.delayed(part) for part in parts], verify_meta=False)
    assert_same_trees(regressor(categorical_features=[1], n_estimators=15).fit(frame, y), model)
    spelt = table.astype({"zip": str}).iloc[:, ::-1]
    np.testing.assert_array_equal(model.predict(spelt), model.predict(table))
    unseen, missing = (table.assign(**{"the city": city}) for city in ("Oslo", None))
    np.testing.assert_array_equal(model.predict(unseen), model.predict(missing))
    with pytest.raises(ValueError, match="'price' must hold numbers"):
        model.predict(table.assign(price="dear"))


def test_categories_in_arrays():
    table, y = shops()
    X = np.c_[table["price"].fillna(0), table["zip"] - 100]
    model = regressor(categorical_features=[False, True]).fit(X, y)
    for form in (sp.csr_array(X), X.astype(object), da.from_array(X, (400, 1))):
        assert_same_trees(regressor(categorical_features=[1]).fit(form, y), model)
        np.testing.assert_array_equal(dask.compute(model.predict(form))[0], model.predict(X))
    ids = 2**60 + np.arange(300)[:, None] % 2
    assert (
        classifier(categorical_features=[0]).fit(ids, ids[:, 0] % 2).score(ids, ids[:, 0] % 2) == 1
    )


def test_the_commonest_categories_are_kept_and_dates_are_numbers():
    days = pd.date_range("2020-01-01", periods=2000, tz="Asia/Tokyo")
    table = pd.DataFrame({"id": [*map(str, range(1000)), *["a", "b"] * 500], "day": days})
    model = regressor().fit(table, np.arange(2000) > 1500)
    assert model.categories_[0][:3].tolist() == ["a", "b", "0"]
    assert len(model.categories_[0]) == 255
    assert model.feature_importances_[1] > 0.99
    elsewhere = table.assign(day=days.tz_convert("UTC").as_unit("s"))
    np.testing.assert_array_equal(model.predict(elsewhere), model.predict(table))


DAYS = pd.Series(pd.date_range("2020-01-01", periods=600))
ORDERED = {
    "date objects": DAYS.dt.date,
    "dates as text": DAYS.astype(str),
    "times as text": DAYS.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "periods": DAYS.dt.to_period("D"),
    "decimals": pd.Series(map(Decimal, range(600)), dtype=pd.ArrowDtype(pa.decimal128(9, 2))),
}


@pytest.mark.parametrize("form", ORDERED)
def test_dates_and_decimals_keep_their_order(form, tmp_path):
    table, y = ORDERED[form].to_frame("day"), np.arange(600)
    dt.save(regressor().fit(dd.from_pandas(table, 2), y), tmp_path / "model")
    model = dt.load(tmp_path / "model")
    assert_same_trees(model, regressor().fit(table, y))
    assert not model.categories_
    assert model.score(table if form == "decimals" else DAYS.to_frame("day"), y) > 0.99
    assert len(regressor(categorical_features=["day"]).fit(table, y).categories_[0]) == 255


def test_sparse_categories_stay_sparse():
    X = (
        sp.random_array(
            (3000, 50), density=0.02, random_state=np.random.default_rng(0), format="csr"
        ).ceil()
        * 4
    )
    y, params = X[:, [3, 7]].sum(axis=1), {"categorical_features": range(50)}
    model = regressor(**params).fit(X, y)
    assert model.report_.data_bytes < 3000 * 25
    assert_same_trees(model, regressor(**params).fit(X.toarray(), y))
    assert model.score(X, y) > 0.99


def test_a_column_that_is_rare_in_the_sample_is_used(monkeypatch):
    monkeypatch.setattr(data, "_SAMPLE_ROWS", 1000)
    X = (np.arange(10_000) < 25)[:, None]
    assert regressor().fit(X, X[:, 0]).score(X, X[:, 0]) > 0.99


def test_class_weights_count_in_validation():
    X, y = bumpy()
    model = classifier(class_weight={True: 9}).fit(X, y > 1, validation=(X, y > 1))
    np.testing.assert_allclose(model.validation_losses_, model.report_.rounds["loss"])


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson"])
def test_monotone_constraints_hold_everywhere(loss):
    X, y = bumpy()
    model = regressor(loss=loss, monotonic_cst={1: 1, 3: -1}, max_depth=6).fit(X, y + 7)
    for column, sign in [(1, 1), (3, -1)]:
        grid = np.repeat(X[:200, None], 41, axis=1)
        grid[:, :, column] = np.linspace(-2, 2, 41)
        rises = sign * np.diff(model.predict(grid.reshape(-1, 5)).reshape(200, 41))
        assert rises.min() >= 0
        assert column == 3 or rises.max() > 0.01


def test_limits_on_leaves():
    X, y = bumpy()
    model = regressor(min_samples_leaf=150, max_depth=None, max_bins=4).fit(X, y)
    leaves = model.apply(X)
    assert min(np.unique(own, return_counts=True)[1].min() for own in leaves.T) >= 150
    assert len(set(model.nodes_["threshold"][model.nodes_["feature"] == 1])) <= 3
    values = model.nodes_["value"][leaves + model.roots_[:-1]]
    np.testing.assert_allclose(values.sum(axis=1) + model.baseline_, model.predict(X))
    assert regressor(min_child_weight=300).fit(X, y).nodes_["hessian"].min() >= 300
    assert len(regressor(min_split_gain=1e9).fit(X, y).nodes_) == 8
    depths = [
        regressor(max_depth="auto", max_leaves=n).fit(X, y).nodes_["depth"].max()
        for n in (None, 70)
    ]
    assert depths[0] == 6 < depths[1]
    assert model.feature_importances_.argmax() == 0
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_early_stopping_keeps_the_best_round():
    (X, y), (X_held, y_held) = bumpy(300), bumpy(seed=1)
    params = {"n_estimators": 200, "min_samples_leaf": 2, "n_iter_no_change": 3}
    model = classifier(**params).fit(X, y > 0, validation=(lazy(X_held, (900, -1)), y_held > 0))
    losses = model.validation_losses_
    assert model.n_estimators_ == losses.argmin() + 1 == len(losses) - 3
    staged = [metrics.log_loss(y_held > 0, p) for p in model.staged_predict_proba(X_held)]
    np.testing.assert_allclose(staged, losses[:-3], rtol=1e-6)
    assert (
        classifier(**params, early_stopping=True, random_state=0).fit(X, y > 0).n_estimators_ < 50
    )
    every = classifier(n_estimators=25, tol=None).fit(X, y > 0, validation=(X_held, y_held < 0))
    assert every.n_estimators_ == 25


def test_a_model_of_no_trees_works(tmp_path):
    X, y = bumpy()
    dt.save(regressor().fit(X, y, validation=(X, -y)), tmp_path / "model")
    model = dt.load(tmp_path / "model")
    model.export_lightgbm(tmp_path / "text")
    assert model.n_estimators_ == 0
    for each in (model, lightgbm.Booster(model_file=tmp_path / "text")):
        np.testing.assert_allclose(each.predict(sp.csr_matrix(X)), y.mean())


def test_stages_are_the_models_of_fewer_rounds():
    table, y = shops(500)
    labels = np.array(["low", "mid", "top"])[np.digitize(y, [1, 2.5])]
    model, short = (classifier(n_estimators=n).fit(table, labels) for n in (4, 2))
    pd.testing.assert_series_equal(list(model.staged_predict(table))[1], short.predict(table))
    frame = dd.from_pandas(table, 2)
    lazily = list(model.staged_decision_function(frame))
    np.testing.assert_array_equal(lazily[1].compute(), short.decision_function(table))
    np.testing.assert_array_equal(model.apply(frame).compute(), model.apply(table))
    assert (len(lazily), model.apply(table).shape) == (4, (500, 12))


def test_adding_trees_gives_those_of_one_long_fit(tmp_path):
    table, y = shops()
    params = {"subsample": 0.6, "random_state": 3, "warm_start": True}
    dt.save(regressor(**params, n_estimators=3).fit(table, y), tmp_path / "model")
    model = dt.load(tmp_path / "model").set_params(n_estimators=8).fit(table.iloc[:, ::-1], y)
    assert_same_trees(model, regressor(**params).fit(table, y))
    assert len(model.report_.rounds) == 5
    new = table.assign(**{"the city": np.where(y > 2, "Oslo", "Lima")})
    before = model.predict(new)
    model.set_params(n_estimators=20).fit(new, 9.0 * (y > 2))
    pd.testing.assert_series_equal(list(model.staged_predict(new))[7], before)
    assert model.score(new, 9.0 * (y > 2)) > 0.98
    for change, message in [
        ({"n_estimators": 5}, "20 rounds"),
        ({"n_estimators": 30, "loss": "huber"}, "the loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(**change).fit(table, y)


@pytest.mark.parametrize("loss", ["two", "three", "squared_error", "quantile", "poisson"])
def test_lightgbm_predicts_the_same_from_the_export(loss, tmp_path):
    (table, y), (rows, _) = shops(), shops(seed=1)
    table["size\nclass"], rows["size\nclass"] = (
        pd.Categorical(t["zip"] % 5 + 10) for t in (table, rows)
    )
    table.loc[::9, "the city"] = None
    rows.loc[:20, "the city"], rows.loc[10:30, "zip"], rows.loc[40, "price"] = "Oslo", 5, np.inf
    cuts = {"two": [2], "three": [1, 2.5]}.get(loss)
    model = (classifier if cuts else regressor)(categorical_features=["zip"], max_depth=5)
    model.set_params(**{} if cuts else {"loss": loss})
    model.fit(table, np.digitize(y, cuts) if cuts else y + 1).export_lightgbm(tmp_path / "text")
    found = lightgbm.Booster(model_file=tmp_path / "text").predict(
        rows.astype({"the city": "category"})
    )
    expected = model.predict_proba(rows) if cuts else model.predict(rows)
    np.testing.assert_allclose(found, expected[:, 1] if loss == "two" else expected, rtol=1e-12)


def test_an_export_that_would_predict_wrongly_is_refused(tmp_path):
    table, y = shops()
    model = regressor(categorical_features=["zip"]).fit(table.assign(zip=-table["zip"]), y)
    with pytest.raises(ValueError, match="'zip' has the category -1"):
        model.export_lightgbm(tmp_path / "text")
    with pytest.raises(ValueError, match="'price' has categories that are not text"):
        regressor().fit(table.assign(price=pd.cut(y, 4)), y).export_lightgbm(tmp_path / "text")


@pytest.mark.parametrize(
    ("params", "change", "message"),
    [
        ({"categorical_features": ["town"]}, 1, "names the column 'town'"),
        ({"monotonic_cst": [1, 0]}, 1, "2 entries, but X has 3"),
        ({"monotonic_cst": {"the city": 1}}, 1, "is categorical"),
        ({"monotonic_cst": pd.Series({"price": 1, "zip": 0, "the city": 0})}, 1, "a dict or list"),
        ({"quantile": 0.9}, 1, "is for loss='quantile'"),
        ({"max_bins": 256}, 1, "from 2 to 255"),
        ({"loss": "poisson"}, -1, "negative"),
        ({"loss": "poisson"}, 0, "all zeros"),
        ({}, 1e40, "past the limit"),
        ({"learning_rate": 1e9}, 1, "Lower learning_rate"),
    ],
)
def test_errors_name_their_cause(params, change, message):
    table, y = shops(200)
    with pytest.raises(ValueError, match=message):
        regressor(**params).fit(table, (y + 1) * change)


@pytest.mark.parametrize(("name", "value"), [("left", 10**6), ("feature", 5), ("depth", 2**30)])
def test_a_file_whose_trees_lead_nowhere_is_refused(name, value, tmp_path):
    model = regressor().fit(*bumpy(200))
    model.nodes_[name][0] = value
    dt.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match="trees are malformed"):
        dt.load(tmp_path / "model")


@pytest.mark.realdata
@pytest.mark.parametrize("name", tree_quality.SETS)
def test_real_data_is_fitted_as_well_as_by_lightgbm(name, real_data):
    X, y = tree_quality.SETS[name](real_data)
    ours, theirs = tree_quality.held_out_losses(X, y, "depth 6", seed=0, n_trees=30)
    assert ours < 1.02 * theirs  # one split, where the benchmark's 1% is for the mean of five
