"""Nearly collinear columns and large offsets, with every solver."""

import dask.array as da
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from distributed import wait
from sklearn.base import clone

import dasktrain as dt
from dasktrain.linear.solvers import choice, collinearity, run
from dasktrain.linear.solvers.quadratic import solve_lasso
from dasktrain.runtime import shards
from pipelines.benchmarks.optima import objective, optimum
from tests.helpers import Stop, assert_nothing_left, at_round, stop

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

N_ROWS = 500
RNG = np.random.default_rng(5)
START, DURATION, OTHER = RNG.normal(size=(3, N_ROWS))
MARGIN = 2 * DURATION + 0.5 * START
NOISE = sp.random_array((N_ROWS, 40), density=0.05, rng=RNG).toarray()
TARGETS = {
    0: MARGIN + 0.3 * OTHER,
    2: (MARGIN + RNG.logistic(size=N_ROWS) > 0).astype(int),
    3: np.digitize(MARGIN + RNG.logistic(size=N_ROWS), [-1, 1]),
}
TIMESTAMPS = np.c_[1.7e9 + 1e7 * START, 1.7e9 + 1e7 * START + 20 * DURATION]
MODELS = {
    "logistic": (dt.LogisticRegression(), 2),
    "multinomial net": (dt.LogisticRegression(l1_ratio=0.5), 3),
    "svm L1": (dt.LinearSVC(l1_ratio=1, C=0.1), 2),
    "least squares": (dt.LinearRegression(), 0),
    "elastic net": (dt.ElasticNet(0.01), 0),
}


def assert_optimal(model, X, y):
    """The timestamps' weights are about opposite, and cost what two equal ones on halves do."""
    reference = clone(model).set_params(solver="auto", tol=1e-6, checkpoint_dir=None)
    separated = np.c_[1e7 * START, 10 * DURATION, 10 * DURATION, NOISE]
    expected = objective(reference.fit(separated, y), separated, y)
    assert objective(model, X, y) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("solver", ["owlqn", "newton", "newton-cg", "admm", "dual"])
@pytest.mark.parametrize("name", MODELS)
def test_two_timestamps(name, solver, monkeypatch):
    (model, n_classes), X = MODELS[name], np.c_[TIMESTAMPS, NOISE]
    model = clone(model).set_params(solver=solver.removesuffix("-cg"), n_shards=2)
    with monkeypatch.context() as patch:
        patch.setattr(choice, "MAX_HESSIAN_SIDE", 0 if solver == "newton-cg" else 4096)
        model.fit(sp.csr_array(X), TARGETS[n_classes])
    assert_optimal(model, X, TARGETS[n_classes])


@pytest.mark.parametrize("model", [dt.LogisticRegression(), dt.LinearSVC(loss="hinge", C=0.1)])
def test_a_wide_table_reaches_the_exact_optimum(model):
    y, words = TARGETS[2], sp.random_array((N_ROWS, 9000), density=0.001, rng=0)
    X = sp.hstack([words, sp.csr_array(TIMESTAMPS)], "csr")
    # An orthogonal transform keeps the L2 penalty. The scaled sum is almost free of it either way.
    difference = np.diff(TIMESTAMPS)[:, 0] / np.sqrt(2)
    separated = sp.hstack([words, sp.csr_array(np.c_[30 * START, difference])], "csr")
    expected = optimum(model, separated, y)
    assert objective(clone(model).fit(X, y), X, y) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "columns",
    [
        np.c_[1.7e12 + 1e10 * START, 1.7e12 + 1e10 * START + 20 * DURATION],
        np.c_[1.7e12 + 20 * DURATION, 1e3 * START],
        np.c_[TIMESTAMPS, TIMESTAMPS[:, 0], np.full(N_ROWS, 1.7e9)],
        np.c_[1e8 * START + 20 * DURATION, 1e3 * START],
    ],
    ids=["milliseconds", "offset", "duplicate", "other unit"],
)
@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_other_ill_conditioned_columns(columns, solver):
    X, y = np.c_[columns, NOISE], TARGETS[0]
    assert_optimal(dt.LinearRegression(solver=solver).fit(X, y), X, y)


def test_a_pair_is_found_among_many_larger_columns(monkeypatch):
    monkeypatch.setattr(collinearity, "_MAX_COMBINED_COLUMNS", 8)
    X, y = np.c_[1e6 * NOISE, START, START + 1e-7 * DURATION], TARGETS[0]
    assert_optimal(dt.LinearRegression(solver="lbfgs").fit(X, y), X, y)


def test_l1_zeros_stay_exact_in_a_rotated_group():
    X = np.c_[TIMESTAMPS, NOISE]
    coef = dt.ElasticNet(0.5, l1_ratio=1, solver="owlqn").fit(X, START + 0.01 * OTHER).coef_
    assert np.count_nonzero(coef) == 1
    assert coef.sum() == pytest.approx(1e-7, rel=1e-2)


def test_well_conditioned_columns_are_not_copied(monkeypatch):
    monkeypatch.delattr(run, "rotate_problem")
    one_hot = np.eye(3)[TARGETS[3]]
    X = np.c_[1e6 * START, 1e6 * START, DURATION, one_hot, np.ones(N_ROWS)]
    assert dt.LinearRegression(solver="lbfgs").fit(X, TARGETS[0]).score(X, TARGETS[0]) > 0.95


def test_resuming_and_validating_after_a_rotation(tmp_path):
    X, y = np.c_[TIMESTAMPS, NOISE], TARGETS[2]
    model = dt.LogisticRegression(solver="lbfgs", checkpoint_dir=tmp_path)
    with pytest.raises(Stop):
        model.fit(X, y, callback=at_round(12, stop))
    assert model.fit(X, y).report_.resumed_from == 12
    assert_optimal(model, X, y)
    losses = model.fit(X, y, validation=(X, y)).validation_losses_
    assert dt.log_loss(y, model.predict_proba(X)) == pytest.approx(losses.min())
    assert losses.min() < 0.45


def test_persisted_chunks_are_rotated_in_a_copy(client, monkeypatch):
    monkeypatch.setattr(shards, "_LEAST_MEMBER_BYTES", 0)
    X, y = np.c_[TIMESTAMPS, NOISE], TARGETS[2]
    persisted = client.persist([da.from_array(X, (100, -1)), da.from_array(y, 100)])
    wait(persisted)
    assert_optimal(dt.LogisticRegression(solver="lbfgs", n_shards=2).fit(*persisted), X, y)
    np.testing.assert_array_equal(persisted[0].compute(), X)
    del persisted
    assert_nothing_left(client)


@pytest.mark.parametrize("seed", range(5))
def test_solve_lasso_agrees_with_non_negative_least_squares(seed):
    rng = np.random.default_rng(seed)
    A, b = rng.normal(size=(6, 6)), rng.normal(size=6)
    x, product = solve_lasso(A, b, rng.random(6), np.full(6, -np.inf), np.zeros(6))
    np.testing.assert_allclose(x, scipy.optimize.nnls(A, b)[0], atol=1e-10)
    np.testing.assert_allclose(product, A @ x, atol=1e-10)


@pytest.mark.parametrize(
    ("model", "solver"),
    [
        (dt.LogisticRegression(), "lbfgs"),
        (dt.LogisticRegression(), "admm"),
        (dt.LinearSVC(loss="hinge"), "auto"),
    ],
)
@pytest.mark.parametrize("n_columns", [1, 2])
def test_sentinel_values_that_cost_nothing_do_not_move_the_optimum(model, solver, n_columns):
    X, y = np.c_[DURATION, START, OTHER], TARGETS[2]
    rows = np.flatnonzero(y)[:3]
    expected = optimum(model, np.delete(X, rows, axis=0), np.delete(y, rows))
    X[rows, :n_columns] = 1e9
    model = clone(model).set_params(solver=solver, n_shards=2).fit(X, y)
    assert objective(model, X, y) == pytest.approx(expected, rel=1e-4)
