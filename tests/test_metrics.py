import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics as peer

import dasktrain as dt
from dasktrain import metrics
from tests.helpers import without_sizes

rng = np.random.default_rng(0)
Y, P, WEIGHT = rng.integers(2, size=1000), rng.random(1000).round(2), rng.random(1000)
TABLE, WORDS = (
    rng.dirichlet(np.ones(3), 1000),
    np.array(["x", "y", "z"])[rng.integers(3, size=1000)],
)
CASES = [
    ("accuracy_score", Y, P > 0.5),
    ("accuracy_score", WORDS, WORDS[::-1]),
    ("log_loss", Y, P),
    ("log_loss", WORDS, TABLE),
    ("roc_auc_score", 2 * Y - 1, P + Y / 4),
    ("root_mean_squared_error", Y, P),
    ("r2_score", Y + 1e9, P + 1e9),
]


@pytest.mark.parametrize(("name", "truth", "prediction"), CASES)
def test_agrees_with_scikit_learn(name, truth, prediction, client, monkeypatch):
    monkeypatch.setattr(metrics, "_ROWS_PER_RANGE", 200)
    ours, theirs = getattr(dt, name), getattr(peer, name)
    assert ours(truth, prediction) == pytest.approx(theirs(truth, prediction), rel=1e-10)
    lazy = dd.from_pandas(pd.Series(truth), 3), without_sizes(da.from_array(prediction, 170))
    expected = theirs(truth, prediction, sample_weight=WEIGHT)
    assert ours(*lazy, sample_weight=WEIGHT) == pytest.approx(expected, rel=1e-10)


def test_probabilities_serve_as_scores_and_labels_can_be_given():
    assert dt.roc_auc_score(Y, np.c_[1 - P, P]) == dt.roc_auc_score(Y, P)
    assert dt.log_loss(["b"], [[0.2, 0.8]], labels=["a", "b"]) == pytest.approx(-np.log(0.8))


@pytest.mark.parametrize(
    ("name", "truth", "prediction", "message"),
    [
        ("accuracy_score", [1, 2], ["1", "2"], "strings, and others are numbers"),
        ("accuracy_score", [0, 1], [0.2, 0.9], "continuous"),
        ("log_loss", [1, 1], [0.5, 0.5], "labels="),
        ("log_loss", [0, 1], [-3, 2], "must hold probabilities"),
        ("roc_auc_score", [1, 1], [0.5, 0.5], "needs 2 classes"),
        ("root_mean_squared_error", [1, 2], [1], "inconsistent"),
        ("root_mean_squared_error", [1, 2], [1, np.nan], "y_pred contains NaN"),
    ],
)
def test_bad_input(name, truth, prediction, message):
    with pytest.raises(ValueError, match=message):
        getattr(dt, name)(truth, prediction)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, lambda table: dd.from_pandas(table, 3), pa.table]
)
@pytest.mark.parametrize("classes", [["ham", "spam"], [9, 10], [0.0, 1.0], [False, True]])
def test_probability_columns_are_matched_by_name(classes, convert):
    y, table = np.array(classes)[Y], pd.DataFrame({classes[1]: P, classes[0]: 1 - P})
    table = convert(table.rename(columns=str) if convert is pa.table else table)
    expected = dt.log_loss(Y, P)
    assert dt.log_loss(y, table) == pytest.approx(expected)
    assert dt.log_loss(y, table, labels=classes) == pytest.approx(expected)
    assert dt.roc_auc_score(y, table) == pytest.approx(peer.roc_auc_score(Y, P))


def test_unnamed_probability_columns_follow_the_order_of_labels():
    expected = peer.log_loss(WORDS, TABLE)
    for table in (TABLE[:, [2, 0, 1]], pd.DataFrame(TABLE[:, [2, 0, 1]])):
        assert dt.log_loss(WORDS, table, labels=["z", "x", "y"]) == pytest.approx(expected)
    assert dt.log_loss(WORDS, TABLE, labels=WORDS) == pytest.approx(expected)


def test_named_columns_may_have_more_classes_than_y_true_but_not_fewer():
    table = pd.DataFrame({"z": [0.5], "x": [0.2], "y": [0.3]})
    assert dt.log_loss(["x"], table) == pytest.approx(-np.log(0.2))
    with pytest.raises(ValueError, match=r"needs one for each of the classes \['w', 'x'\]"):
        dt.log_loss(["x", "w"], pd.concat([table, table]))
