from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import dasktrain as dt
from tests.contract.conftest import on_linear_cases
from tests.helpers import planted


def test_three_classes(classifier):
    X, y = planted(3000, n_classes=3)
    model = classifier.default().fit(X[:2000], y[:2000])
    peer = (
        LogisticRegression()
        if classifier.is_linear
        else HistGradientBoostingClassifier(max_depth=6)
    )
    peer.fit(X[:2000], y[:2000])
    assert model.decision_function(X).shape == (3000, 3)
    assert model.score(X[2000:], y[2000:]) > peer.score(X[2000:], y[2000:]) - 0.02
    if classifier.kind is not dt.LinearSVC:
        np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


def test_the_intercept_is_not_penalised(classifier):
    X, _ = planted(2000)
    model = classifier.default(**classifier.strength(1e8)).fit(X, np.arange(2000) % 20 > 0)
    best = 0.9 if classifier.kind is dt.LinearSVC else np.log(19)
    # SGD has noise, and AdaGrad's last steps are short.
    slack = 0.1 if classifier.kind is dt.GraphLogisticRegression else 0.05
    assert model.decision_function(X).mean() == pytest.approx(best, abs=slack)


def awkward(X):
    """Return the same information, in columns of very different scales and offsets."""
    X = X * np.r_[0.001, 1e6, 1, 1000, np.ones(8)] + np.r_[1, 0, 1000, 1000, np.zeros(8)]
    return np.c_[X, np.full(len(X), 7.3), np.zeros(len(X))]


def test_awkward_columns_give_a_useful_model(case):
    X, y = case.data(2000)
    if (
        case.kind is dt.GraphLogisticRegression
    ):  # its steps are stated, and take no account of scale
        with pytest.raises(dt.DivergenceError, match="scale X"):
            case.default(max_iter=60).fit(awkward(X), y)
        return
    model = case.default(**case.strength(1e-12)).fit(awkward(X), y)
    assert np.isfinite(model.report_.rounds["loss"]).all()
    assert model.score(awkward(X), y) > case.default().fit(X, y).score(X, y) - 0.01


@on_linear_cases
def test_stopping_short_warns(case):
    if case.kind is dt.LinearRegression:
        case = replace(case, settings={"solver": "lbfgs"})  # Newton's first step is exact
    with pytest.warns(ConvergenceWarning, match="Raise max_"):
        case.make(tol=1e-15, **{case.counter: 2}).fit(*case.data())


def test_weights_shift_the_model(classifier):
    X, y = planted(1000)
    by_class = classifier.make(class_weight={1: 4}).fit(X, y)
    by_row = classifier.make().fit(X, y, np.where(y, 4, 1))
    assert by_class.predict(X).mean() > classifier.make().fit(X, y).predict(X).mean() + 0.04
    assert (by_class.predict(X) == by_row.predict(X)).mean() > 0.97
    with pytest.raises(ValueError, match="not among the classes"):
        classifier.make(class_weight={"1": 4}).fit(X, y)


def test_rows_of_zero_weight_teach_nothing(case):
    X, y = case.data()
    weight = np.arange(300) % 2
    other_X, other_y = np.where(weight[:, None], X, 5), np.where(weight, y, y.max() - y)
    case.assert_same(case.make().fit(X, y, weight), case.make().fit(other_X, other_y, weight))
