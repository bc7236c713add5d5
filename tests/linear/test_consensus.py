"""ADMM and dual coordinate descent on many shards, and with a partitioned model."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

import dasktrain as dt
from dasktrain.linear.solvers import dual
from pipelines.benchmarks.optima import objective
from tests.helpers import Stop, at_round, stop
from tests.linear.test_partition import (
    assert_same_fit,
    force_partition,  # noqa: F401
    gathered_models,  # noqa: F401
    make_dataset,
)

# ruff: noqa: F811

# Each is an estimator, and its number of classes.
MODELS = {
    "dual": (dt.LogisticRegression(solver="dual"), 2),
    "dual L1": (dt.LogisticRegression(solver="dual", l1_ratio=0.5, C=0.1), 3),
    "admm": (dt.Ridge(solver="admm"), 0),
    "admm, 3 classes": (dt.LinearSVC(solver="admm", fit_intercept=False), 3),
}


@pytest.mark.parametrize("name", MODELS)
def test_ranges_on_threads_take_the_same_steps(name, force_partition, gathered_models):
    model, (X, y) = MODELS[name][0], make_dataset(MODELS[name][1])
    X = sp.hstack([X, 100 + np.cos(np.arange(len(y)))[:, None]], "csr")  # which is centred
    model = clone(model).set_params(n_shards=5, tol=None, max_iter=5, warm_start=True)
    expected = clone(model).fit(X, y).fit(X, y)
    force_partition()
    assert_same_fit(model.fit(X, y).fit(X, y), expected)
    assert 2 <= len(gathered_models) <= 4  # each fit's last model, and its best
    for column in ("gap", "rho"):
        rounds, expected_rounds = model.report_.rounds, expected.report_.rounds
        np.testing.assert_allclose(rounds[column], expected_rounds[column], rtol=1e-4)


@pytest.mark.parametrize("name", ["dual", "admm"])
def test_ranges_on_workers_take_the_same_steps(client, name, force_partition, gathered_models):
    model, (X, y) = MODELS[name][0], make_dataset(MODELS[name][1])
    model = clone(model).set_params(n_shards=3, tol=None, max_iter=3)
    expected = clone(model).fit(X, y)
    force_partition()
    assert_same_fit(model.fit(X, y), expected)
    assert gathered_models


def test_a_partitioned_hinge_resumes_with_its_dual_variables(force_partition, tmp_path):
    model = dt.LinearSVC(loss="hinge", n_shards=3, tol=None, max_iter=28, checkpoint_dir=tmp_path)

    def fit_with_interruption():
        with pytest.raises(Stop):
            model.fit(*make_dataset(2), callback=at_round(26, stop))
        return clone(model).fit(*make_dataset(2))

    expected = fit_with_interruption()
    force_partition()
    resumed = fit_with_interruption()
    # Rounding decides which rows a pass leaves at a bound, and so the order of the next pass.
    losses = [fit.report_.rounds["loss"] for fit in (resumed, expected)]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert resumed.report_.resumed_from == 26


def test_sixteen_shards_need_few_more_rounds_than_two(monkeypatch):
    monkeypatch.setattr(dual, "_VALUES_PER_ROUND", 0)  # one pass a round, as on large shards
    X, y = dask.compute(*dt.make_wide(20_000, 75_000))
    model = dt.LogisticRegression(C=0.1, fit_intercept=False, solver="dual", tol=1e-3)
    two, sixteen = (len(model.set_params(n_shards=n).fit(X, y).report_.rounds) for n in (2, 16))
    assert sixteen <= two + 2 <= 10


@pytest.mark.parametrize("kind", [dt.Ridge(10.0), dt.LogisticRegression(C=0.1)], ids=str)
def test_shards_that_repeat_each_other_still_converge(kind):
    """Their changes to every rare column are equal, which is the worst case for the relaxation."""
    rows = sp.random_array((40, 4000), density=0.02, rng=0, data_sampler=lambda size: np.ones(size))
    X, y = sp.vstack([rows] * 8, "csr"), np.tile(np.arange(40) % 2, 8)
    model = clone(kind).set_params(solver="dual", n_shards=8).fit(X, y)
    assert len(model.report_.rounds) < 30
    best = objective(clone(kind).set_params(solver="lbfgs", tol=1e-8).fit(X, y), X, y)
    assert objective(model, X, y) < best * (1 + 1e-4)
