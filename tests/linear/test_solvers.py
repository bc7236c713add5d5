"""Every model with every solver that takes it."""

import dask.array as da
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from distributed import wait
from sklearn.base import clone

import dasktrain as dt
from dasktrain.linear.solvers import choice, newton
from dasktrain.runtime import shards
from pipelines.benchmarks.optima import objective, optimum
from tests.contract.test_answers import awkward
from tests.helpers import (
    Stop,
    assert_nothing_left,
    at_round,
    eventually,
    kill_a_worker,
    planted,
    stop,
)

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

# Each is an estimator, and its number of classes.
MODELS = {
    "logistic": (dt.LogisticRegression(), 2),
    "logistic L1": (dt.LogisticRegression(l1_ratio=1, C=0.1), 2),
    "multinomial": (dt.LogisticRegression(), 3),
    "multinomial net": (dt.LogisticRegression(l1_ratio=0.5, C=0.1), 3),
    "svm": (dt.LinearSVC(), 3),
    "svm L1": (dt.LinearSVC(l1_ratio=1, C=0.1), 2),
    "hinge": (dt.LinearSVC(loss="hinge", C=0.1), 2),
    "least squares": (dt.LinearRegression(), 0),
    "ridge": (dt.Ridge(), 0),
    "lasso": (dt.ElasticNet(0.3, l1_ratio=1), 0),
    "poisson": (dt.PoissonRegressor(alpha=0.01), 0),
    "poisson net": (dt.PoissonRegressor(alpha=0.1, l1_ratio=0.5), 0),
}
SOLVERS = ("owlqn", "newton", "newton-cg", "admm", "dual")
PAIRS = [(name, solver) for name in MODELS for solver in SOLVERS if name != "hinge"]


@pytest.fixture(params=[*PAIRS, ("hinge", "dual")], ids=" by ".join)
def problem(request, monkeypatch):
    name, solver = request.param
    if solver == "newton-cg":
        monkeypatch.setattr(choice, "MAX_HESSIAN_SIDE", 0)
    model, n_classes = MODELS[name]
    X, y = planted(400, n_classes=n_classes)
    if "poisson" in name:
        y = np.random.default_rng(0).poisson(np.exp(y / 5 - 1)).astype(float)
    return clone(model).set_params(solver=solver.removesuffix("-cg"), n_shards=2), X, y


def excess(model, X, y):
    return objective(model, X, y) / optimum(model, X, y) - 1


def test_tol_bounds_the_gap(problem):
    model, X, y = problem
    best = optimum(model, X, y)
    for tol, rows in [(1e-2, X), (1e-4, X), (1e-7, sp.csr_array(X))]:
        model.set_params(tol=tol, max_iter=3000).fit(rows, y)
        # LIBSVM's own optimum is good to about 1e-7.
        assert -1e-6 < objective(model, X, y) / best - 1 <= tol + 1e-12
    assert model.report_.solver == model.solver


def test_without_an_intercept(problem):
    model, X, y = problem
    model.set_params(fit_intercept=False).fit(X, y)
    assert not np.any(model.intercept_)
    if getattr(model, "loss", "") != "hinge":  # which LIBSVM cannot check
        assert excess(model, X, y) < 1e-4


def test_awkward_columns_reach_the_optimum_on_defaults(problem):
    model, X, y = problem
    X = awkward(X)
    # Any model bounds the optimum from above. Newton's is checked on such columns elsewhere.
    exact = {"solver": "auto", "tol": 1e-9 if model.solver != "dual" else 1e-6, "max_iter": 5000}
    best = objective(clone(model).set_params(**exact).fit(X, y), X, y)
    for rows in (X, sp.csr_array(X)):
        assert objective(model.fit(rows, y), X, y) < best * (1 + 1e-4)


def test_a_weight_is_a_repeated_row(problem):
    model, X, y = problem
    times = np.random.default_rng(0).integers(0, 4, len(y))
    repeated = X.repeat(times, axis=0), y.repeat(times)
    assert excess(model.fit(X, y, times), *repeated) < 1e-4


def test_a_warm_start_saves_iterations(problem):
    model, X, y = problem
    cold = len(model.set_params(warm_start=True).fit(X, y).report_.rounds)
    before = objective(model, X, y)
    model.fit(X, y)
    assert objective(model, X, y) < before * (1 + 1e-4)
    if getattr(model, "loss", "") != "hinge":  # whose dual variables must be found again
        assert len(model.report_.rounds) <= max(21, cold / 2)
        assert model.report_.rounds["loss"].iloc[0] < model.report_.rounds["loss"].min() * 1.001


def test_resuming_reaches_the_optimum(problem, tmp_path):
    model, X, y = problem
    # Newton's iterations are few and long. The hinge's dual variables are saved in round 25.
    last_round, max_iter = (3, 20) if model.solver == "newton" else (27, 60)
    model.set_params(checkpoint_dir=tmp_path, tol=None, max_iter=max_iter)
    with pytest.raises(Stop):
        model.fit(X, y, callback=at_round(last_round, stop))
    assert model.fit(X, y).report_.resumed_from == last_round
    assert excess(model, X, y) < (1e-3 if model.solver in ("admm", "dual") else 1e-9)


@pytest.mark.parametrize("solver", ["owlqn", "newton", "admm", "dual"])
def test_l1_gives_exact_zeros(solver):
    X, y = planted(400, n_columns=40)
    models = [
        dt.LogisticRegression(C=0.05, l1_ratio=1, solver=s, tol=1e-8) for s in (solver, "auto")
    ]
    found, expected = (model.fit(X, y).coef_ != 0 for model in models)
    assert 0 < found.sum() < 30
    np.testing.assert_array_equal(found, expected)
    assert not dt.ElasticNet(1e3, solver=solver).fit(X, y).coef_.any()


def test_the_hinge_takes_l1():
    X, y = planted(150)
    model = dt.LinearSVC(loss="hinge", l1_ratio=1, C=0.1, tol=1e-3, max_iter=5000).fit(X, y)
    signed = np.c_[X, np.ones(150)] * (2 * y - 1)[:, None]
    costs = np.r_[np.full(12, 10), 0]
    exact = scipy.optimize.linprog(
        np.r_[costs, costs, np.ones(150)], -np.c_[signed, -signed, np.eye(150)], -np.ones(150)
    )
    assert objective(model, X, y) == pytest.approx(exact.fun, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dt.LogisticRegression(solver="lbfgs", l1_ratio=0.5), "cannot take an L1 .* 'owlqn'"),
        (dt.ElasticNet(solver="lbfgs"), "cannot take an L1 penalty"),
        (dt.LinearSVC(loss="hinge", solver="newton"), "the hinge loss.* 'auto' or 'dual'"),
        (dt.LinearSVC(loss="hinge", solver="admm"), "the hinge loss"),
        (dt.Ridge(local_solver="newton"), "needs solver='admm'"),
        (dt.Ridge(solver="saga"), "'solver' parameter"),
    ],
    ids=str,
)
def test_what_a_solver_cannot_take_is_refused_before_reading(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit("never read", [0, 1])


def by_scipy(objective, start):
    return scipy.optimize.minimize(objective, start, jac=True, method="CG").x


@pytest.mark.parametrize("local_solver", ["newton", by_scipy])
def test_admm_takes_another_local_solver(local_solver, tmp_path):
    X, y = planted()
    model = dt.LogisticRegression(solver="admm", local_solver=local_solver, n_shards=3).fit(X, y)
    assert excess(model, X, y) < 1e-4
    dt.save(model, tmp_path / "model")
    np.testing.assert_array_equal(dt.load(tmp_path / "model").coef_, model.coef_)


def test_a_local_solver_is_checked():
    with pytest.raises(ValueError, match="local_solver must return a vector of 13"):
        dt.Ridge(solver="admm", local_solver=lambda _, start: None).fit(*planted())


def test_rho_adapts():
    X, y = planted(400, n_columns=40)
    rounds = dt.Ridge(solver="admm", n_shards=2).fit(X, y).report_.rounds
    assert rounds["rho"].max() > 3 * rounds["rho"].min()


@pytest.mark.parametrize(
    ("model", "shape", "solver"),
    [
        (dt.LogisticRegression(), (500, 20), "newton"),
        (dt.LogisticRegression(), (2000, 10_000), "lbfgs"),
        (dt.LogisticRegression(l1_ratio=1), (2000, 10_000), "owlqn"),
        (dt.LinearSVC(loss="hinge", C=0.01), (500, 20), "dual"),
        (dt.LogisticRegression(C=0.1), (60_000, 30_000_000), "dual"),
    ],
    ids=str,
)
def test_auto_says_what_it_picked(model, shape, solver):
    report = model.fit(*dt.make_wide(*shape)).report_
    assert report.solver == solver
    assert f"Solver      {solver} (picked for" in str(report)


def test_auto_hands_over_from_a_solver_that_crawls(monkeypatch):
    X, y = planted(300, n_columns=1100)
    monkeypatch.setattr(choice, "_WIDE", 1000)
    monkeypatch.setattr(choice, "_LBFGS_ROUNDS", 5)
    model = dt.LogisticRegression(n_shards=2).fit(X, y)
    assert model.report_.solver == "dual, then lbfgs, then newton"
    assert excess(model, X, y) < 1e-4


def test_a_sampled_hessian_that_misleads_is_dropped(monkeypatch):
    monkeypatch.setattr(newton, "sample_size", lambda data: 40)
    X, y = planted(3000)
    X[1:, 0], X[5:, 1] = 0, 1
    for l1_ratio in (0, 1):
        assert excess(dt.LogisticRegression(l1_ratio=l1_ratio, C=10).fit(X, y), X, y) < 1e-4


def test_validation_stops_early_and_keeps_the_best():
    X, y = planted(400, n_columns=200)
    model = dt.LogisticRegression(C=1e4, solver="lbfgs", tol=1e-12)
    found = model.fit(X[:200], y[:200], validation=(X[200:], y[200:])).validation_losses_
    assert len(found) - found.argmin() == 11
    assert dt.log_loss(y[200:], model.predict_proba(X[200:])) == pytest.approx(found.min())


def test_a_warm_start_needs_the_same_columns_and_classes():
    X, y = planted()
    model = dt.LogisticRegression(warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match="classes of the last fit"):
        model.fit(X, y + 1)
    with pytest.raises(ValueError, match="expecting 12 features"):
        model.fit(X[:, 1:], y)


@pytest.mark.parametrize("solver", ["admm", "dual"])
def test_worker_state_keeps_the_schedulers_tasks_flat(client, solver):
    counts = []
    dt.Ridge(solver=solver, tol=None, max_iter=75).fit(
        *planted(), callback=lambda _: counts.append(len(client.cluster.scheduler.tasks))
    )
    assert max(counts[50:]) <= max(counts[:25]) + 40  # uncut, they would grow by 200 or more


def test_the_hinge_survives_a_worker_lost_between_rounds(own_client):
    def lose_one():
        before = set(own_client.nthreads())
        kill_a_worker(own_client)
        own_client.wait_for_workers(2)
        assert eventually(lambda: len(set(own_client.nthreads()) - before) == 1, 60)

    X, y = planted()
    model = dt.LinearSVC(loss="hinge", tol=1e-5).fit(X, y, callback=at_round(26, lose_one))
    assert model.report_.n_recoveries >= 1
    assert excess(model, X, y) < 1e-5
    assert_nothing_left(own_client)


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_many_rows_start_from_a_fit_to_a_sample(outlier):
    X, y = planted(70_000, n_columns=4)
    X[np.argmin(y), :] += outlier * np.sign(dt.LogisticRegression().fit(X, y).coef_[0])
    model = dt.LogisticRegression(n_shards=3).fit(X, y)
    losses = model.report_.rounds["loss"]
    assert outlier or losses[0] < losses.min() * (1 + 1e-4)
    assert excess(model, X, y) < 1e-4


@pytest.mark.parametrize("solver", ["newton", "owlqn"])
@pytest.mark.parametrize("size", [1e5, 1e7, 1e10])
@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (dt.LinearSVC(), 2),
        (dt.LogisticRegression(), 2),
        (dt.LogisticRegression(), 3),
        (dt.LogisticRegression(l1_ratio=1), 3),
    ],
    ids=str,
)
def test_a_huge_outlier_does_not_end_the_fit_early(model, n_classes, size, solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    y = np.digitize(3 * X[:, 0] + rng.logistic(size=200), [-1, 1][: n_classes - 1])
    X[0, 0], y[0] = size, n_classes - 1  # far on its own class's side, so it costs nothing
    model = clone(model).set_params(solver=solver, n_shards=1).fit(X, y)
    assert objective(model, X, y) < optimum(model, X[1:], y[1:]) * (1 + 1e-4)


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "dual"])
@pytest.mark.parametrize("kind", [dt.LogisticRegression, dt.PoissonRegressor])
def test_a_warm_start_that_is_far_off_is_dropped(kind, solver):
    X, y = planted()
    model = kind(solver=solver, warm_start=True).fit(X, y).fit(1000 * X + 1000, y)
    np.testing.assert_array_equal(model.coef_, clone(model).fit(1000 * X + 1000, y).coef_)


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "dual"])
def test_persisted_chunks_stay_on_their_workers_and_are_not_copied(client, monkeypatch, solver):
    monkeypatch.setattr(shards, "_LEAST_MEMBER_BYTES", 0)
    X, y = planted(70_000, n_columns=4)
    held = client.persist([da.from_array(each, 9000) for each in (X, y, 1.0 + y)])
    wait(held)
    kinds = set()

    def look(_):
        found = client.run(
            lambda dask_worker: {type(v).__name__ for v in dask_worker.data.values()}
        )
        kinds.update(*found.values())

    model = dt.LogisticRegression(solver=solver, n_shards=3).fit(*held, callback=look)
    assert ("Bundle" in kinds) == (solver != "dual")
    assert excess(model, X.repeat(1 + y, axis=0), y.repeat(1 + y)) < 1e-4


def test_a_constant_column_gets_no_weight_from_rounding(monkeypatch):
    monkeypatch.setattr(choice, "MAX_HESSIAN_SIDE", 0)
    for seed in range(4):
        X, y = planted(200, n_classes=0, seed=seed)
        model = dt.LinearRegression(solver="newton", n_shards=1).fit(awkward(X), y)
        assert model.coef_[-2] == 0
