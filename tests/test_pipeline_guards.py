"""``validation`` and ``warm_start`` through a scikit-learn ``Pipeline``."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import MinMaxScaler, OrdinalEncoder, StandardScaler

import dasktrain as dt


def make_logs(seed=0, row_count=600):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"ad": 1000 + rng.geometric(0.1, row_count), "price": rng.random(row_count)})
    return X, rng.random(row_count) < 0.05 + 0.6 * (X["ad"] < 1008) + X["price"] / 4


def make_trees(**params):
    return dt.BoostedTreesClassifier(**{"n_estimators": 5, "max_depth": 2} | params)


STEPS = {
    "target": lambda: dt.TargetEncoder(["ad"], random_state=0),
    "count": lambda: dt.CountEncoder(["ad"], suffix="_count"),
    "hasher": lambda: dt.FeatureHasher(64, categorical=["ad"], scale_numbers=True),
    "nested": lambda: make_pipeline(
        dt.FeatureHasher(64, categorical=["ad"]), dt.TfidfTransformer()
    ),
    "scaler": StandardScaler,
    "union": lambda: make_union(StandardScaler(), MinMaxScaler()),
    "columns": lambda: make_column_transformer((dt.CountEncoder(["ad"]), ["ad", "price"])),
}


def make_model(name, last_step, **options):
    return Pipeline([("prepare", STEPS[name]()), ("model", last_step)], **options)


@pytest.mark.parametrize("make_last", [make_trees, lambda: dt.SGDClassifier(random_state=0)])
@pytest.mark.parametrize("name", STEPS)
def test_validation_rows_pass_through_the_fitted_steps(name, make_last):
    (X, y), (X_valid, y_valid) = make_logs(), make_logs(seed=1)
    step = STEPS[name]()
    rows = step.fit_transform(X, y)
    expected = make_last().fit(rows, y, validation=(step.transform(X_valid), y_valid))
    model = make_model(name, make_last()).fit(X, y, model__validation=(X_valid, y_valid))
    np.testing.assert_allclose(model[-1].validation_losses_, expected.validation_losses_)


@pytest.mark.parametrize("name", ["count", "hasher"])
def test_validation_rows_that_are_evidently_transformed_are_left_alone(name):
    X, y = make_logs()
    losses = [
        make_model(name, make_trees()).fit(X, y, model__validation=(rows, y))[-1].validation_losses_
        for rows in (dd.from_pandas(X, 2), STEPS[name]().fit(X).transform(X))
    ]
    np.testing.assert_allclose(*losses)


def test_validation_rows_that_could_be_either_are_refused():
    X, y = make_logs()
    X = X.astype(float)
    with pytest.raises(ValueError, match="validation rows could be raw or already transformed"):
        make_model("target", make_trees()).fit(X, y, model__validation=(X, y))
    with pytest.raises(ValueError, match="'price' must hold numbers, but has 'free'"):
        make_model("hasher", make_trees()).fit(X, y, model__validation=(X.assign(price="free"), y))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_validation_rows_without_names_are_neither_skipped_nor_transformed_twice():
    X, y = make_logs()
    model = make_model("scaler", make_trees()).set_output(transform="pandas")
    with pytest.raises(ValueError, match="could be raw or already transformed"):
        model.fit(X, y, model__validation=(StandardScaler().fit_transform(X), y))
    with pytest.raises(ValueError, match="unknown categories"):
        model.set_params(prepare=OrdinalEncoder()).fit(X, y, model__validation=(X.values + 1, y))


@pytest.mark.parametrize("name", STEPS)
def test_a_warm_start_on_the_same_rows_equals_one_long_fit(name):
    X, y = make_logs()
    model = make_model(name, make_trees(n_estimators=2, warm_start=True)).fit(X, y)
    model.set_params(model__n_estimators=5).fit(X, y)
    expected = make_model(name, make_trees()).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize("name", ["count", "hasher", "nested"])
def test_a_warm_start_on_new_rows_keeps_the_features_of_the_old_trees(name):
    X, y = make_logs()
    model = make_model(name, make_trees(warm_start=True)).fit(X, y)
    expected = model.predict_proba(X)
    model.set_params(model__n_estimators=7).fit(*make_logs(seed=1, row_count=100))
    stages = list(model[-1].staged_predict_proba(model[:-1].transform(X)))
    assert len(stages) == 7
    np.testing.assert_allclose(stages[4], expected)


def test_a_target_encoder_refuses_a_warm_start_on_new_rows_and_loses_nothing(tmp_path):
    (X, y), new_rows = make_logs(), make_logs(seed=1)
    dt.save(make_model("target", make_trees(warm_start=True)).fit(X, y), tmp_path / "model")
    model = dt.load(tmp_path / "model").set_params(model__n_estimators=7)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match=r"warm_start.*pipeline\[-1\]\.fit"):
        model.fit(*new_rows)
    np.testing.assert_array_equal(model.predict_proba(X), expected)
    model.set_params(prepare=FrozenEstimator(model[0])).fit(*new_rows)
    assert model[-1].n_estimators_ == 7


@pytest.mark.parametrize("name", ["scaler", "count", "union", "columns"])
def test_steps_that_were_refitted_regardless_stop_a_warm_start(name, tmp_path):
    """scikit-learn's steps know nothing of the trees, and with a cache it fits clones."""
    model = make_model(name, make_trees(warm_start=True), memory=str(tmp_path)).fit(*make_logs())
    with pytest.raises(ValueError, match=r"warm_start.*has refitted its earlier steps"):
        model.set_params(model__n_estimators=7).fit(*make_logs(seed=1))
