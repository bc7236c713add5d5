"""What a round sends and schedules on many workers, which are simulated by threads."""

from collections import Counter

import dask
import numpy as np
import pytest
import scipy.sparse
from dask.sizeof import sizeof

import dasktrain as dt
from dasktrain.boosting.growing import Grower
from dasktrain.runtime import Communicator
from tests.helpers import assert_same_trees
from tests.runtime.simulation import simulate_cluster

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2048, 39))
Y = X[:, :8].sum(axis=1) + RNG.normal(size=len(X))


@pytest.fixture
def fit_on_workers(monkeypatch):
    """Returns the executor of a fit, and the bytes that each worker sent plus received."""
    send = Communicator.send
    transfers = []

    def record_send(communicator, rank, tag, message):
        transfers.append(Counter(dict.fromkeys([communicator.rank, rank], sizeof(message))))
        send(communicator, rank, tag, message)

    monkeypatch.setattr(Communicator, "send", record_send)

    def fit(model, features, target, worker_count, thread_count=1):
        transfers.clear()
        with simulate_cluster(worker_count, thread_count) as executor:
            model.fit(features, target)
        return executor, sum(transfers, Counter())

    return fit


def test_the_busiest_workers_traffic_at_most_doubles_from_2_to_16_workers(fit_on_workers):
    models = [dt.BoostedTreesRegressor(n_estimators=1, max_depth=4) for _ in range(2)]
    _, few = fit_on_workers(models[0], X, Y, 2)
    _, many = fit_on_workers(models[1], X, Y, 16)
    assert (len(few), len(many)) == (2, 16)
    assert max(many.values()) <= 2 * max(few.values())
    assert_same_trees(*models)
    rounds = models[1].report_.rounds
    assert rounds["bytes_moved"].sum() == pytest.approx(many.total() / 2, rel=0.05)


def test_a_round_is_one_step_at_any_depth(fit_on_workers):
    executors = [
        fit_on_workers(dt.BoostedTreesRegressor(n_estimators=count, max_depth=depth), X, Y, 2)[0]
        for count, depth in [(1, 1), (3, 5)]
    ]
    assert len(executors[1].task_counts) - len(executors[0].task_counts) == 2


@pytest.mark.parametrize(
    ("model", "features", "target"),
    [
        (dt.BoostedTreesClassifier(max_leaves=7, max_features=0.5), X, np.digitize(Y, [-1, 1])),
        (dt.BoostedTreesRegressor(loss="absolute_error", max_depth=2), X[:, [0, 1, 0]], Y),
        (dt.BoostedTreesRegressor(max_depth=3), scipy.sparse.csr_array(X * (X > 1)), Y),
        (dt.BoostedTreesRegressor(), np.ones((len(Y), 2)), Y),
    ],
    ids=["softmax", "fewer columns than workers, two equal", "sparse", "no usable column"],
)
def test_any_number_of_workers_grows_the_same_trees(fit_on_workers, model, features, target):
    params = model.get_params() | {"n_estimators": 2, "random_state": 0}
    distributed = type(model)(**params)
    fit_on_workers(distributed, features, target, 5, 2)
    assert_same_trees(distributed, type(model)(**params | {"n_shards": 1}).fit(features, target))


@pytest.mark.parametrize(
    ("values_per_thread", "n_shards", "expected"),
    [(2**18, None, 1), (2**18, 3, 3), (X.size // 9, None, 3), (1, None, 4)],
)
def test_the_default_shard_count_on_threads_follows_the_size(
    monkeypatch, values_per_thread, n_shards, expected
):
    monkeypatch.setattr("dasktrain.boosting.data._VALUES_PER_THREAD_OVERHEAD", values_per_thread)
    with dask.config.set(num_workers=4):
        model = dt.BoostedTreesRegressor(n_estimators=1, max_depth=1, n_shards=n_shards).fit(X, Y)
    assert model.report_.n_shards == expected


def test_speculation_takes_few_passes_and_few_extra_histograms(monkeypatch):
    advance, request_counts = Grower.advance, []

    def record_advance(grower, results):
        request_counts.append(len(grower.requests))
        advance(grower, results)

    monkeypatch.setattr(Grower, "advance", record_advance)
    params = {"n_estimators": 1, "max_leaves": 128, "min_samples_leaf": 2, "n_shards": 2}
    model = dt.BoostedTreesRegressor(**params).fit(X, Y)
    assert len(model.nodes_) == 255
    assert len(request_counts) <= 2 * model.nodes_["depth"].max()
    assert sum(request_counts) <= 1.5 * 128
