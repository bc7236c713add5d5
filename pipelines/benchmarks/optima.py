"""Each linear model's objective, written out plainly, and its optimum by other people's solvers."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.special import expit, kl_div, logsumexp
from sklearn.svm import SVC


def _penalties(model: Any, n_rows: int) -> tuple[float, float]:
    """Return the weights of L1 and of half the squared L2 norm, beside a sum of losses."""
    params = model.get_params()
    strength = 1 / params["C"] if "C" in params else params.get("alpha", 0.0)
    if type(model).__name__ in ("ElasticNet", "PoissonRegressor"):
        strength *= n_rows
    return strength * params.get("l1_ratio", 0), strength * (1 - params.get("l1_ratio", 0))


def _targets(model: Any, y: np.ndarray) -> np.ndarray:
    """Return a column of numbers, or the signs of the classes."""
    if "C" not in model.get_params():
        return y[:, None]
    signs = np.where(y[:, None] == np.unique(y), 1.0, -1.0)
    return signs[:, 1:] if signs.shape[1] == 2 else signs


def _loss(model: Any, raw: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    name = type(model).__name__
    if name == "LinearSVC":
        short, power = np.maximum(1 - y * raw, 0), 1 if model.loss == "hinge" else 2
        return (short**power).sum(), -2 * y * short
    if name == "LogisticRegression" and y.shape[1] == 1:
        return np.logaddexp(0, -y * raw).sum(), -y * expit(-y * raw)
    if name == "LogisticRegression":
        logs = raw - logsumexp(raw, axis=1, keepdims=True)
        return -logs[y > 0].sum(), np.exp(logs) - (y > 0)
    if name == "PoissonRegressor":
        mean = np.exp(np.minimum(raw, 100))
        return kl_div(y, mean).sum(), mean - y
    return ((raw - y) ** 2).sum() / 2, raw - y


def _objective(model: Any, X: Any, y: np.ndarray, coef: np.ndarray, intercept: Any) -> float:
    l1, l2 = _penalties(model, len(y))
    loss, _ = _loss(model, X @ coef + intercept, _targets(model, y))
    return float(loss + l1 * np.abs(coef).sum() + l2 * (coef**2).sum() / 2)


def objective(model: Any, X: Any, y: np.ndarray) -> float:
    """Return a fitted model's objective, scaled so that the losses are summed."""
    return _objective(model, X, y, np.atleast_2d(model.coef_).T, model.intercept_)


def optimum(model: Any, X: Any, y: np.ndarray) -> float:
    """Return the least ``objective`` that a model with these settings can have."""
    if scipy.sparse.issparse(X):
        X = X[:, np.unique(X.indices)]
    solve = _by_libsvm if getattr(model, "loss", None) == "hinge" else _by_scipy
    return _objective(model, X, y, *solve(model, X, y))


def _by_libsvm(model: Any, X: Any, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """LIBSVM, unlike LIBLINEAR, leaves the intercept free."""
    if scipy.sparse.issparse(X):
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    peer = SVC(kernel="linear", C=model.C, tol=1e-6, cache_size=2000)
    found = []
    for signs in _targets(model, y).T:
        peer.fit(X, signs)
        found.append([*scipy.sparse.csr_array(peer.coef_).toarray()[0], peer.intercept_[0]])
    table = np.array(found).T
    return table[:-1], table[-1]


def _by_scipy(model: Any, X: Any, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L-BFGS-B, on the weights' positive and negative parts, which makes L1 smooth."""
    targets, (l1, l2) = _targets(model, y), _penalties(model, len(y))
    shape = (2, X.shape[1] + 1, targets.shape[1])
    transposed = X.T.tocsr() if scipy.sparse.issparse(X) else X.T

    def evaluate(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parts = flat.reshape(shape)
        coef, intercept = np.split(parts[0] - parts[1], [-1])
        loss, slope = _loss(model, X @ coef + intercept * model.fit_intercept, targets)
        gradient = np.vstack([transposed @ slope + l2 * coef, slope.sum(0) * model.fit_intercept])
        both = np.array([gradient, -gradient])
        both[:, :-1] += l1
        return loss + l1 * parts[:, :-1].sum() + l2 * (coef**2).sum() / 2, both.ravel()

    found = scipy.optimize.minimize(
        evaluate,
        np.zeros(np.prod(shape)),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(0 if l1 else -np.inf, np.inf),
        options={"ftol": 1e-16, "gtol": 1e-10, "maxiter": 20_000, "maxfun": 40_000, "maxcor": 30},
    ).x.reshape(shape)
    table = found[0] - found[1]
    return table[:-1], table[-1]
