import numpy as np
import pytest
from sklearn import linear_model

import dasktrain as dt
from pipelines.benchmarks.optima import objective, optimum
from tests.contract.test_answers import awkward
from tests.helpers import planted


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"fit_intercept": False},
        {"C": 0.01},
        {"C": np.inf},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Setting penalty=None")
def test_agrees_with_scikit_learn(n_classes, params):
    X, y = planted(500, n_classes=n_classes)
    weight = np.random.default_rng(0).random(500)
    model = dt.LogisticRegression(tol=1e-13, **params).fit(X, y, weight)
    peer = linear_model.LogisticRegression(solver="newton-cg", tol=1e-11, **params).fit(
        X, y, weight
    )
    # A gap of 1e-13 in the objective leaves about its square root in the coefficients.
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-5)
    if "C" not in params:
        np.testing.assert_allclose(model.coef_, peer.coef_, atol=1e-5)
        np.testing.assert_allclose(model.intercept_, peer.intercept_, atol=1e-5)


def newton_optimum(X, y):
    """Newton's method on standardised columns, with the penalty converted to match."""
    spread = np.where(X.std(axis=0) > 1e-9, X.std(axis=0), 1)
    Z, penalty = np.c_[(X - X.mean(axis=0)) / spread, np.ones(len(X))], np.r_[spread**-2.0, 0]
    w = np.zeros(Z.shape[1])
    for _ in range(50):
        p = 1 / (1 + np.exp(-Z @ w))
        w -= np.linalg.solve(
            (Z.T * p * (1 - p)) @ Z + np.diag(penalty), Z.T @ (p - y) + penalty * w
        )
    return np.logaddexp(0, -(2 * y - 1) * (Z @ w)).sum() + penalty @ w**2 / 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "spoil", [awkward, lambda X: 1000 * np.c_[X[:, 1:], X[:, 1] + 1e-3 * X[:, 0]] + 1000]
)
def test_defaults_reach_the_optimum_on_awkward_columns(spoil):
    X, y = planted(2000)
    X = spoil(X)
    assert objective(dt.LogisticRegression().fit(X, y), X, y) < newton_optimum(X, y) * (1 + 1e-4)


def timestamps(X):
    """Hide all the columns' signal in the difference between two large ones."""
    start = 1.7e9 + 1e7 * np.random.default_rng(0).random(len(X))
    return np.c_[start, start + 60 * X[:, 3], X[:, :3]]


def one_outlier(X):
    X = X.copy()
    X[0, 3] = 1e7
    return X


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spoil", [timestamps, one_outlier])
@pytest.mark.parametrize("solver", ["lbfgs", "newton"])
def test_a_plateau_is_not_taken_for_the_optimum(spoil, solver):
    X, _ = planted(3000)
    X[0, 3] = 3
    y = (2 * X[:, 3] + X[:, 0] + np.random.default_rng(1).logistic(size=3000) > 2) * 1
    X = spoil(X)
    plain = np.c_[X[:, 1] - X[:, 0], X[:, 2:]] if spoil is timestamps else X[1:]
    rows = slice(len(X) - len(plain), None)
    reachable = optimum(dt.LogisticRegression(), plain, y[rows])
    assert objective(dt.LogisticRegression(solver=solver).fit(X, y), X, y) < reachable * (1 + 1e-4)


def test_separable_rows_without_a_penalty_end_finite():
    model = dt.LogisticRegression(C=np.inf).fit([[0.0], [1.0]], [0, 1])
    assert np.isfinite(model.coef_).all()
    assert model.predict_proba([[1.0]])[0, 1] > 0.999
