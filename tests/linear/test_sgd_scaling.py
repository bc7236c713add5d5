"""SGD on columns with large offsets, sentinel values and long tails."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit

import dasktrain as dt
from pipelines.benchmarks.optima import objective
from tests.helpers import Stop, at_round, stop

N_ROWS = 3000
RNG = np.random.default_rng(11)
X = RNG.normal(size=(N_ROWS, 4))
MARGIN = 1.5 * X[:, 2] + X[:, 0]
LABELS = (RNG.random(N_ROWS) < expit(MARGIN)).astype(int)
TARGET = MARGIN + 0.2 * RNG.normal(size=N_ROWS)
SETTINGS = {"random_state": 0, "n_shards": 1}


def replace_column(values, rows=slice(None), table=X):
    table = table.copy()
    table[rows, 2] = values
    return table


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 30), (1.7e18, 1e9)])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_an_offset_changes_nothing(offset, unit, convert):
    shifted = convert(replace_column(offset + unit * X[:, 2]))
    for model, y in [(dt.SGDClassifier(), LABELS), (dt.SGDRegressor(), TARGET)]:
        expected = model.set_params(alpha=0, **SETTINGS).fit(X, y).coef_
        coef = model.fit(shifted, y).coef_ * [1, 1, unit, 1]
        np.testing.assert_allclose(coef, expected, atol=1e-4)


@pytest.mark.parametrize("rows_per_call", [1, 10, 100])
def test_partial_fit_learns_from_timestamps(rows_per_call):
    shifted, model = replace_column(1.7e9 + 30 * X[:, 2]), dt.SGDRegressor(**SETTINGS)
    for start in range(0, 60 + 10 * rows_per_call, rows_per_call):
        model.partial_fit(*(values[start : start + rows_per_call] for values in (shifted, TARGET)))
    assert model.score(shifted, TARGET) > 0.9


@pytest.mark.parametrize("seconds_per_call", [0, 60])
def test_a_timestamp_that_jumps_between_calls_does_no_harm(seconds_per_call):
    model = dt.SGDRegressor(**SETTINGS)
    for day, rows in enumerate(np.split(np.arange(N_ROWS), 5)):
        table = np.c_[X[rows], 1.7e9 + 86_400 * day + np.linspace(0, seconds_per_call, len(rows))]
        assert model.partial_fit(table, TARGET[rows]).score(table, TARGET[rows]) > 0.95


@pytest.mark.parametrize(
    ("value", "count", "labels"),
    [
        (1e9, 1, [1]),
        (-9999, 300, [0]),
        (1e6, 3, [0]),
        (1e6, 300, [0]),
        (-1e6, 20, [0, 1]),
        (200, 1, [0]),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_sentinel_values_do_not_keep_sgd_from_the_optimum(value, count, labels, sparse):
    rows = np.flatnonzero(np.isin(LABELS, labels))[:count]
    table = replace_column(value, rows, X * (X > 0.3) if sparse else X)
    table = sp.csr_array(table) if sparse else table
    best = dt.LogisticRegression(C=1 / (1e-4 * N_ROWS)).fit(table, LABELS)
    expected, model = (
        objective(best, table, LABELS),
        dt.SGDClassifier(**SETTINGS).fit(table, LABELS),
    )
    best.coef_, best.intercept_ = model.coef_, model.intercept_
    assert objective(best, table, LABELS) < 1.01 * expected


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
def test_a_stream_of_three_classes_with_sentinel_values(loss):
    y = np.digitize(TARGET, [-1, 1])
    table, model = (
        replace_column(1e7, np.flatnonzero(y == 2)[::100]),
        dt.SGDClassifier(loss, **SETTINGS),
    )
    for rows in np.split(np.arange(N_ROWS), 3):
        model.partial_fit(table[rows], y[rows], classes=[0, 1, 2])
    assert model.score(table, y) > 0.8


def test_huber_regression_learns_from_a_long_tailed_column():
    table = replace_column(np.exp(3 * X[:, 2]))
    model = dt.SGDRegressor("huber", **SETTINGS).fit(table, TARGET + 1.5 * (table - X)[:, 2])
    np.testing.assert_allclose(model.coef_, [1, 0, 1.5, 0], atol=0.03)


def test_outliers_give_one_model_on_any_shards_and_after_resuming(tmp_path):
    table = replace_column(1e6, np.flatnonzero(LABELS == 0)[:30])
    model = dt.SGDClassifier(tol=None, max_steps=40, checkpoint_dir=tmp_path, **SETTINGS)
    expected = model.fit(table, LABELS).coef_
    with pytest.raises(Stop):
        model.set_params(n_shards=3).fit(sp.csr_array(table), LABELS, callback=at_round(9, stop))
    assert model.fit(sp.csr_array(table), LABELS).report_.resumed_from == 9
    np.testing.assert_allclose(model.coef_, expected, atol=1e-9)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_the_target_may_be_a_timestamp(loss):
    model = dt.SGDRegressor(loss, **SETTINGS).fit(X, 1.7e9 + TARGET)
    np.testing.assert_allclose(model.coef_, [1, 0, 1.5, 0], atol=0.03)
