"""Models that are partitioned by feature range, against the same fits on the client."""

from collections import Counter
from dataclasses import replace

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from dask.sizeof import sizeof
from distributed import Client
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import dasktrain as dt
from dasktrain.linear import partition
from dasktrain.linear.blocks import Block
from dasktrain.linear.solvers import choice, problem, run
from dasktrain.runtime import Communicator, Scope, StorageLevel
from dasktrain.runtime.snapshot import SnapshotSchedule
from pipelines.benchmarks.optima import objective
from tests.helpers import (
    Stop,
    assert_nothing_left,
    at_round,
    kill_a_worker,
    planted,
    start_cluster,
    stop,
)

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

# Each is an estimator, and its number of classes.
MODELS = {
    "lbfgs": (dt.LogisticRegression(solver="lbfgs"), 2),
    "owlqn": (dt.LogisticRegression(solver="owlqn", l1_ratio=0.5, C=0.1), 3),
    "newton-cg": (dt.Ridge(solver="newton"), 0),
    "newton-cg L1": (dt.LinearSVC(solver="newton", l1_ratio=1, C=0.1), 3),
}


@pytest.fixture
def force_partition(monkeypatch):
    """Return a function after which every fit on more than one shard is partitioned."""
    monkeypatch.setattr(choice, "MAX_HESSIAN_SIDE", 0)
    with dask.config.set(num_workers=3):
        yield lambda: monkeypatch.setattr(partition, "MIN_PARTITIONED_SIZE", 0)


@pytest.fixture
def gathered_models(monkeypatch):
    """The partitioned models that have been gathered from the workers."""
    models, gather = [], problem.PartitionedModel.gather

    def record_gather(model):
        models.extend([] if model.partition.is_on_client else [model])
        return gather(model)

    monkeypatch.setattr(problem.PartitionedModel, "gather", record_gather)
    monkeypatch.setattr(SnapshotSchedule, "is_due", lambda _: False)
    return models


def make_dataset(n_classes, seed=0):
    """Return sparse rows with rare columns, empty columns, and common ones in several ranges."""
    X, y = planted(300, n_classes=n_classes, seed=seed)
    rare = sp.random_array((300, 200), density=0.004, rng=seed)
    common = np.random.default_rng(seed).normal(3, 1, (300, 2))
    return sp.hstack([common[:, :1], rare, X, common[:, 1:]], "csr"), y


def assert_same_fit(model, expected):
    # Only the order of the sums differs, and a few iterations do not amplify that much.
    losses, expected_losses = (fit.report_.rounds["loss"] for fit in (model, expected))
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-7)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_ranges_on_threads_take_the_same_steps(name, force_partition, gathered_models):
    model, (X, y) = MODELS[name][0], make_dataset(MODELS[name][1])
    model = clone(model).set_params(n_shards=5, tol=None, max_iter=4)
    expected = clone(model).fit(X, y)
    force_partition()
    assert_same_fit(model.fit(X, y), expected)
    assert len(gathered_models) == 1
    np.testing.assert_allclose(model.report_.rounds["gap"], expected.report_.rounds["gap"], 1e-4)


@pytest.mark.parametrize(("name", "n_shards"), [("lbfgs", 2), ("owlqn", 5), ("newton-cg", 3)])
def test_ranges_on_workers_take_the_same_steps(
    client, name, n_shards, force_partition, gathered_models
):
    model, (X, y) = MODELS[name][0], make_dataset(MODELS[name][1])
    model = clone(model).set_params(n_shards=n_shards, tol=None, max_iter=2)
    validation = make_dataset(MODELS[name][1], seed=1)  # it has columns that the model lacks
    expected = clone(model).fit(X, y, validation=validation)
    force_partition()
    assert_same_fit(model.fit(X, y, validation=validation), expected)
    np.testing.assert_allclose(model.validation_losses_, expected.validation_losses_, rtol=1e-7)
    assert gathered_models


def test_a_fit_from_disk_survives_a_killed_worker(own_client, force_partition, monkeypatch):
    model, (X, y) = dt.LogisticRegression(solver="lbfgs", n_shards=4, C=0.01), make_dataset(2)
    expected = clone(model).fit(X, y)
    force_partition()
    monkeypatch.setattr(Scope, "choose_level", lambda *_: StorageLevel.DISK)
    model.fit(X, y, callback=at_round(2, lambda: kill_a_worker(own_client)))
    assert model.report_.n_recoveries >= 1
    assert model.report_.spilled_bytes > 0
    assert objective(model, X, y) == pytest.approx(objective(expected, X, y), rel=model.tol)
    assert_nothing_left(own_client)


def test_traffic_does_not_grow_with_the_workers(force_partition, monkeypatch):
    X, y = (array.compute() for array in dt.make_wide(8000, 200_000, n_chunks=1))
    byte_counts, max_byte_counts = Counter(), {}  # a communicator is one worker in one step
    all_to_all = Communicator.all_to_all

    def record_all_to_all(communicator, messages):
        received = all_to_all(communicator, messages)
        for rank in set(range(communicator.size)) - {communicator.rank}:
            byte_counts[communicator] += sizeof(messages[rank]) + sizeof(received[rank])
        return received

    monkeypatch.setattr(Communicator, "all_to_all", record_all_to_all)
    force_partition()
    model = dt.LogisticRegression(solver="lbfgs", tol=None, max_iter=2)
    for count in (2, 6):
        with start_cluster(count, processes=False) as cluster, Client(cluster):
            model.fit(X, y, callback=at_round(1, byte_counts.clear))
        max_byte_counts[count] = max(byte_counts.values())
    # Receiving the model and returning a gradient would take twice the model's float32 bytes.
    assert 0 < max_byte_counts[6] < max_byte_counts[2] < 1.5 * 4 * np.count_nonzero(model.coef_)


def test_a_model_that_the_workers_have_no_memory_for_stays_on_the_client(
    force_partition, gathered_models, monkeypatch
):
    model, (X, y) = dt.LogisticRegression(solver="lbfgs", tol=None, max_iter=3), make_dataset(2)
    expected = clone(model).fit(X, y)
    force_partition()
    monkeypatch.setattr(Scope, "memory_budget_bytes", 100_000)
    assert_same_fit(model.fit(X, y), expected)
    assert not gathered_models


def test_a_path_resumes_from_a_partitioned_fit(force_partition, tmp_path):
    model, (X, y) = dt.LogisticRegression(solver="lbfgs", n_shards=3), make_dataset(2)
    arguments, options = (model, X, y, [0.01, 0.1]), {"validation": make_dataset(2, seed=1)}
    expected = dt.regularization_path(*arguments, **options)
    force_partition()
    model.set_params(checkpoint_dir=tmp_path)
    with pytest.raises(Stop):
        dt.regularization_path(*arguments, **options, callback=at_round(2, stop))
    path = dt.regularization_path(*arguments, **options)
    assert path.report.resumed_from == 2
    losses = [result.scores["validation_loss"] for result in (path, expected)]
    np.testing.assert_allclose(*losses, rtol=1e-2)  # the square root of tol


@pytest.mark.parametrize("solver", ["lbfgs", "newton"])
def test_float32_exchanges_end_before_they_limit_the_precision(
    solver, force_partition, monkeypatch
):
    X, y = (array.compute() for array in dt.make_wide(500, 100_000, n_chunks=1))
    model = dt.LogisticRegression(solver=solver, C=0.01, tol=1e-13, n_shards=2)
    expected, dtypes, sweep = clone(model).fit(X, y), [], Block.sweep

    def record_sweep(block, loss, weights, intercept):
        dtypes.append(weights.dtype)
        return sweep(block, loss, weights, intercept)

    monkeypatch.setattr(Block, "sweep", record_sweep)
    force_partition()
    assert model.fit(X, y).report_.rounds["gap"].iloc[-1] <= 1e-13
    assert (dtypes[0], dtypes[-1]) == (np.float32, np.float64)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-6)


def test_early_stopping_keeps_the_best_model(force_partition):
    model, (X, y) = dt.LogisticRegression(solver="lbfgs", C=100, n_shards=3), make_dataset(2)
    expected = clone(model).fit(X, y, validation=make_dataset(2, seed=1))
    force_partition()
    model.fit(X, y, validation=make_dataset(2, seed=1))
    assert np.argmin(model.validation_losses_) == model.n_iter_ - 11
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5)


def test_a_warm_start_and_standardized_columns(force_partition):
    model = dt.LogisticRegression(solver="lbfgs", standardize=True, warm_start=True, n_shards=3)
    model, (X, y) = model.set_params(tol=None, max_iter=3), make_dataset(3)
    expected = clone(model).fit(X, y).fit(X, y)
    force_partition()
    assert_same_fit(model.fit(X, y).fit(X, y), expected)


def test_an_exception_saves_the_last_round(force_partition, tmp_path):
    model, (X, y) = dt.LogisticRegression(solver="lbfgs", n_shards=3), make_dataset(2)
    expected = clone(model).fit(X, y)
    force_partition()
    with pytest.raises(Stop):
        model.set_params(checkpoint_dir=tmp_path).fit(X, y, callback=at_round(3, stop))
    assert model.fit(X, y).report_.rounds["round"].iloc[0] == 4
    assert objective(model, X, y) == pytest.approx(objective(expected, X, y), rel=model.tol)


def test_an_exception_between_two_fits_of_a_path_saves_the_last_round(
    force_partition, tmp_path, monkeypatch
):
    model = dt.LogisticRegression(solver="lbfgs", tol=None, max_iter=2, checkpoint_dir=tmp_path)
    arguments, options = (model, *make_dataset(2), [0.01, 0.1]), {"validation": make_dataset(2)}
    force_partition()
    with monkeypatch.context() as patch:
        patch.setattr(run, "validate", lambda *_: stop())
        with pytest.raises(Stop):
            dt.regularization_path(*arguments, **options)
    assert dt.regularization_path(*arguments, **options).report.resumed_from == 2


@pytest.mark.parametrize("defect", ["outlier", "collinear"])
def test_badly_conditioned_columns_are_found_in_any_range(defect, force_partition):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6))
    y = 3 * X[:, 5] + rng.logistic(size=200) > 0
    if defect == "outlier":
        X[0, 5], y[0] = 1e10, True
    else:
        X[:, 0] *= 1e6
        X[:, 5] += X[:, 0]
    model = dt.LogisticRegression(solver="lbfgs", n_shards=3)
    expected = clone(model).fit(X, y)
    force_partition()
    assert objective(model.fit(X, y), X, y) == pytest.approx(objective(expected, X, y), rel=1e-4)


def test_ranges_balance_arithmetic_and_traffic_when_frequent_features_come_first():
    size, rng = 10**6, np.random.default_rng(0)
    shards = [np.unique((size ** rng.random(20_000)).astype(int) - 1) for _ in range(16)]
    starts = partition.choose_starts(size, 16, np.concatenate([shard[::40] for shard in shards]))
    traffic = np.histogram(np.concatenate(shards), starts)[0]
    assert (starts[0], starts[-1]) == (0, size)
    assert np.diff(starts).max() <= 2 * size / 16
    assert traffic.max() <= 2 * traffic.mean()


def test_a_bound_is_checked_where_an_outlier_makes_a_columns_mean(monkeypatch):
    """Rounding can cancel that column's centred gradient, and the bound then looks tight."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    y = 3 * X[:, 0] + rng.logistic(size=200) > 0
    X[0, 0], y[0] = 999_999_999, True
    expected = objective(dt.LogisticRegression(solver="lbfgs").fit(X, y), X, y)
    check_iterate = run._check_iterate

    def claim_optimality(data, plan, progress, iterate):
        iterate = replace(iterate, gap=problem.Gap(0.0, 0.0)) if progress.n_iter == 5 else iterate
        return check_iterate(data, plan, progress, iterate)

    monkeypatch.setattr(run, "_check_iterate", claim_optimality)
    assert objective(dt.LogisticRegression(solver="lbfgs").fit(X, y), X, y) < expected * 1.001


def test_a_long_hinge_fit_is_not_restarted(monkeypatch):
    monkeypatch.setattr(run, "_OPTIMALITY_CHECK_INTERVAL", 2)
    monkeypatch.setattr(run, "check_optimality", lambda *_: pytest.fail("it was checked"))
    X, y = planted()
    with pytest.warns(ConvergenceWarning):
        assert dt.LinearSVC(loss="hinge", max_iter=5, n_shards=3).fit(X, y).n_iter_ == 5
