"""Huge weights and targets must not set the scale for the other rows."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import dasktrain as dt

N_ROWS = 1500
RNG = np.random.default_rng(3)
X = RNG.normal(size=(N_ROWS, 3))
MARGIN = 1.5 * X[:, 1] + X[:, 2]
LABELS = RNG.random(N_ROWS) < expit(MARGIN)
TARGET = MARGIN + 0.2 * RNG.normal(size=N_ROWS)
SETTINGS = {"n_estimators": 20, "learning_rate": 0.4, "max_depth": 4, "n_shards": 1}


def replace_first(values, *first):
    return np.r_[first, values[len(first) :]]


def make_weights(*first):
    return replace_first(np.ones(N_ROWS), *first)


@pytest.mark.parametrize("weight", [1e7, 1e30])
def test_a_classifier_learns_beside_a_huge_sample_weight(weight):
    model = dt.BoostedTreesClassifier(**SETTINGS).fit(X, LABELS, make_weights(weight))
    assert roc_auc_score(LABELS, model.decision_function(X)) > roc_auc_score(LABELS, MARGIN)
    assert model.predict(X[:1])[0] == LABELS[0]


def test_a_classifier_learns_with_a_huge_class_weight():
    by_class = dt.BoostedTreesClassifier(class_weight={True: 1e9}, **SETTINGS).fit(X, LABELS)
    by_row = dt.BoostedTreesClassifier(**SETTINGS).fit(X, LABELS, np.where(LABELS, 1e9, 1))
    for model in (by_class, by_row):
        assert roc_auc_score(LABELS, model.decision_function(X)) > roc_auc_score(LABELS, MARGIN)


@pytest.mark.parametrize("weight", [1e9, 1e30])
@pytest.mark.parametrize("loss", ["squared_error", "huber", "absolute_error"])
def test_a_regressor_learns_beside_a_huge_sample_weight(loss, weight):
    model = dt.BoostedTreesRegressor(loss, **SETTINGS).fit(X, TARGET, make_weights(weight))
    assert model.score(X, TARGET) > 0.96
    assert model.predict(X[:1])[0] == pytest.approx(TARGET[0], abs=0.01)


def test_huge_weights_keep_their_ratio():
    rows = np.r_[X[:1], X[:-1]]
    model = dt.BoostedTreesRegressor(**SETTINGS)
    model.fit(rows, replace_first(TARGET, 0, 4), make_weights(1e25, 3e25))
    assert model.predict(X[:1])[0] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("loss", ["huber", "absolute_error"])
def test_a_robust_loss_ignores_a_huge_target(loss):
    model = dt.BoostedTreesRegressor(loss, **SETTINGS).fit(X, replace_first(TARGET, 1e25))
    assert model.score(X, TARGET) > 0.96


@pytest.mark.parametrize("weight", [1e8, 1e30])
def test_trees_with_a_huge_weight_do_not_depend_on_shards_or_sparsity(weight):
    rows, weights = X * (X > 0), make_weights(weight)
    model = dt.BoostedTreesRegressor(**SETTINGS | {"n_estimators": 3})
    expected = model.fit(rows, TARGET, weights).nodes_
    assert len(expected) > 30
    for other in (scipy.sparse.csr_array(rows), da.from_array(rows, (400, -1))):
        nodes = model.set_params(n_shards=3).fit(other, TARGET, weights).nodes_
        np.testing.assert_array_equal(nodes, expected)
