import numpy as np
import pytest
from scipy.special import expit

import dasktrain as dt
from pipelines.benchmarks import graphs
from pipelines.benchmarks.harness import Setup
from tests.helpers import assert_nothing_left, at_round, gcxs, kill_a_worker, lazy, planted

X, Y = planted()


def plain(X, y, n_rounds, step=0.5, penalty=0.0, adagrad=True):
    weights, squares = np.zeros((2, X.shape[1] + 1))
    for t in range(1, n_rounds + 1):
        slopes = (expit(X @ weights[:-1] + weights[-1]) - y) / len(y)
        gradient = np.append(X.T @ slopes, slopes.sum())
        squares += gradient**2
        weights -= step * gradient / (np.sqrt(squares) + 1 / len(y) if adagrad else np.sqrt(t))
        weights[:-1] = np.sign(weights[:-1]) * np.maximum(
            0, abs(weights[:-1]) - penalty * step / np.sqrt(t)
        )
    return weights


def assert_plain(model, X, y, **params):
    expected = plain(X, y, model.n_iter_[0], **params)
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), expected, atol=1e-7)


@pytest.mark.parametrize(
    "params", [{}, {"penalty": 0.2}, {"adagrad": False, "step": 2, "penalty": 0.02}]
)
@pytest.mark.parametrize("n_shards", [1, 15])
def test_the_updates_are_those_of_plain_numpy(params, n_shards):
    model = dt.GraphLogisticRegression(max_iter=8, tol=None, n_shards=n_shards, **params)
    assert_plain(model.fit(gcxs(np.c_[X, 0 * Y]), Y), np.c_[X, 0 * Y], Y, **params)
    assert (model.coef_[0, :-1] == 0).any() == ("penalty" in params)


@pytest.mark.realdata
def test_real_data(real_data, tmp_path):
    setup = Setup(tmp_path, real_data)
    assert all(result.met for result in graphs.graph_regression(setup))
    for name in ("a9a", "rcv1_small"):
        rows, labels, *_ = graphs.read_pair(setup, name)
        model = dt.GraphLogisticRegression(max_iter=30, tol=None, penalty=1e-4).fit(rows, labels)
        assert_plain(model, rows.compute().to_scipy_sparse(), labels.compute() > 0, penalty=1e-4)


def test_divergence_is_an_error():
    with pytest.raises(dt.DivergenceError, match=r"not finite.*Lower step"):
        dt.GraphLogisticRegression(step=1e300, adagrad=False).fit(1e10 * X, Y)
    with pytest.raises(dt.DivergenceError, match="cost has risen"):
        dt.GraphLogisticRegression(max_iter=60).fit(X * np.r_[1e6, np.ones(11)], Y)


def test_validation_stops_the_fit(monkeypatch):
    monkeypatch.setattr("dasktrain.runtime.scope.get_memory_budget", lambda *_: 100)
    rows, labels = planted(200, 60)
    rows[:100, 7] = 0
    model, train = dt.GraphLogisticRegression(n_shards=3), (gcxs(rows[:100]), labels[:100])
    n_iter = model.fit(*train).n_iter_
    assert model.fit(*train, validation=(gcxs(rows[100:]), labels[100:])).n_iter_ < n_iter
    loss = dt.log_loss(labels[100:], model.predict_proba(rows[100:]))
    assert model.report_.rounds["validation_loss"].iloc[-1] == pytest.approx(loss)


def test_flat_on_a_cluster_and_a_killed_worker_changes_nothing(own_client):
    tasks, counts = own_client.cluster.scheduler.tasks, []

    def callback(record):
        counts.append(len(tasks))
        at_round(22, lambda: kill_a_worker(own_client))(record)

    model = dt.GraphLogisticRegression(max_iter=24, tol=None).fit(
        lazy(X, (37, -1)), Y, callback=callback
    )
    assert_plain(model, X, Y)
    assert max(counts[10:20]) <= max(counts[:10])
    assert_nothing_left(own_client)
