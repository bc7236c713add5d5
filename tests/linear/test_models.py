"""The models' parameters mean what scikit-learn's do."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import linear_model, metrics, svm

import dasktrain as dt
from tests.helpers import planted

TIGHT = {"tol": 1e-12, "max_iter": 100_000}
WEIGHT = np.random.default_rng(0).random(300) * 3


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dt.LinearRegression(), linear_model.LinearRegression()),
        (dt.Ridge(30.0), linear_model.Ridge(30.0)),
        (dt.ElasticNet(0.2), linear_model.ElasticNet(0.2, **TIGHT)),
        (dt.ElasticNet(0.2, l1_ratio=1), linear_model.Lasso(0.2, **TIGHT)),
        (
            dt.PoissonRegressor(tol=1e-14),
            linear_model.PoissonRegressor(solver="newton-cholesky", **TIGHT),
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_regressors(ours, theirs):
    X, y = planted(n_classes=0)
    y = np.maximum(y, 0)
    ours.fit(X, y, WEIGHT), theirs.fit(X, y, WEIGHT)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-7)
    assert isinstance(ours.intercept_, float)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6)
    assert ours.score(X, y, WEIGHT) == pytest.approx(theirs.score(X, y, WEIGHT))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("params", "own"),
    [({}, {}), ({"loss": "hinge"}, {}), ({"class_weight": {0: 3}}, {}), ({}, {"l1_ratio": 1})],
    ids=str,
)
def test_svm(n_classes, params, own):
    X, y = planted(n_classes=n_classes)
    params = {"C": 0.1, "fit_intercept": False, **params}  # theirs penalises the intercept
    ours = dt.LinearSVC(tol=1e-9, max_iter=5000, **params, **own).fit(X, y, WEIGHT)
    penalty = "l1" if own else "l2"
    theirs = svm.LinearSVC(penalty, tol=1e-9, max_iter=10**6, **params).fit(X, y, WEIGHT)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=2e-4)  # the root of the gap


@pytest.mark.parametrize("n_classes", [2, 3])
def test_logistic_with_the_elastic_net(n_classes):
    X, y = planted(n_classes=n_classes)
    ours = dt.LogisticRegression(C=0.1, l1_ratio=0.7, tol=1e-13).fit(X, y, WEIGHT)
    theirs = linear_model.LogisticRegression(C=0.1, l1_ratio=0.7, solver="saga", **TIGHT)
    np.testing.assert_allclose(ours.coef_, theirs.fit(X, y, WEIGHT).coef_, atol=1e-5)


def exact_ridge(X, y, alpha):
    """Solve the normal equations in rational numbers."""
    rows = np.vectorize(Fraction)(np.c_[X, np.ones(len(X)), y])
    table = rows[:, :-1].T @ rows
    for j in range(X.shape[1]):
        table[j, j] += Fraction(alpha)
    for j in range(len(table)):
        table[j] /= table[j, j]
        for other in set(range(len(table))) - {j}:
            table[other] -= table[other, j] * table[j]
    return table[:-1, -1].astype(float)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("alpha", [0, 1e-9])
@pytest.mark.parametrize(
    ("closeness", "noise", "offset"), [(1e-3, 1, 0), (1e-5, 0.1, 1e3), (1e-7, 0.1, 0), (1e-8, 0, 0)]
)
def test_nearly_collinear_columns_give_the_coefficients(closeness, noise, offset, alpha, convert):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    X[:, 1] = X[:, 0] + closeness * X[:, 1]
    y = X @ [1, 2, 3, 4, 5] + noise * rng.normal(size=200)
    X = X * [1, 1, 1e6, 1e-3, 1] + offset
    model = (dt.Ridge(alpha) if alpha else dt.LinearRegression()).fit(convert(X), y)
    np.testing.assert_allclose(model.coef_, exact_ridge(X, y, alpha), rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_rows", [8, 300])
def test_redundant_columns_give_the_shortest_solution(n_rows, fit_intercept):
    X, y = planted(n_rows, n_classes=0)
    one_hot = np.eye(3)[np.arange(n_rows) % 3]
    X = np.c_[X, 100 * X[:, 0], one_hot, np.full(n_rows, 7.3), np.zeros(n_rows)]
    centred = X - X.mean(axis=0) * fit_intercept
    expected = np.linalg.lstsq(centred, y - y.mean() * fit_intercept, rcond=1e-12)[0]
    model = dt.LinearRegression(fit_intercept=fit_intercept).fit(X, y)
    np.testing.assert_allclose(model.coef_, expected, atol=1e-8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solver", ["lbfgs", "newton", "admm", "dual"])
@pytest.mark.parametrize("kind", [dt.LinearRegression, dt.Ridge, dt.PoissonRegressor])
def test_a_constant_target(kind, solver):
    X, _ = planted()
    np.testing.assert_allclose(kind(solver=solver).fit(X, np.full(300, 3.3)).predict(X), 3.3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solver", ["lbfgs", "newton", "admm", "dual"])
def test_poisson_with_huge_counts_and_values(solver):
    X, raw = planted(n_classes=0)
    y = np.round(1e6 * np.exp(raw / 4))
    model = dt.PoissonRegressor(alpha=0, solver=solver).fit(1000 * X + 1000, y)
    with warnings.catch_warnings(action="ignore"):  # its line search can stall at the optimum
        peer = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-9).fit(X, y)
    best = metrics.mean_poisson_deviance(y, peer.predict(X))
    assert metrics.mean_poisson_deviance(y, model.predict(1000 * X + 1000)) < best * (1 + 1e-4)


@pytest.mark.parametrize(("y", "message"), [([1, -2], "negative values"), ([0, 0], "y is zero")])
def test_poisson_refuses_what_are_not_counts(y, message):
    with pytest.raises(ValueError, match=message):
        dt.PoissonRegressor().fit([[0.0], [1.0]], y)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_standardising_penalises_the_scaled_weights(convert):
    X, y = planted()
    X = np.c_[X * np.logspace(-3, 3, 12), 1e9 + X[:, 0], np.full(300, 7.3)]
    spread = np.r_[X[:, :-1].std(axis=0, ddof=1), np.inf]
    options = {"C": 0.1, "tol": 1e-10}
    plain = dt.LogisticRegression(**options).fit(X / spread, y)
    model = dt.LogisticRegression(standardize=True, warm_start=True, **options)
    for _ in range(2):
        np.testing.assert_allclose(model.fit(convert(X), y).coef_, plain.coef_ / spread, rtol=1e-4)
    path = dt.regularization_path(model, convert(X), y, [0.1], validation=(X, y))
    np.testing.assert_allclose(path.best_estimator.coef_, model.coef_, rtol=1e-4)
    expected = dt.log_loss(y, model.predict_proba(X))
    assert path.scores["validation_loss"][0] == pytest.approx(expected, rel=1e-5)
