"""Large SGD steps, whose model is partitioned, against the same steps on the client."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

import dasktrain as dt
from dasktrain.linear import sgd, sgd_model
from dasktrain.runtime.snapshot import SnapshotSchedule
from tests.helpers import Stop, assert_nothing_left, at_round, kill_a_worker, stop
from tests.linear.test_partition import force_partition, make_dataset  # noqa: F401

# ruff: noqa: F811

SETTINGS = {"batch_fraction": 0.25, "max_steps": 12, "tol": None, "n_shards": 4, "random_state": 0}


@pytest.fixture
def large_steps(monkeypatch):
    """The indices of the large steps that have been taken."""
    indices, take_step = [], sgd_model.TrainingModel._take_large_step

    def record_step(model, step, shards):
        indices.append(step.number)
        return take_step(model, step, shards)

    monkeypatch.setattr(sgd_model.TrainingModel, "_take_large_step", record_step)
    return indices


def assert_same_model(model, expected):
    for name in ("coef_", "intercept_", "validation_losses_", "n_steps_"):
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-10)
    np.testing.assert_allclose(model.report_.rounds["loss"], expected.report_.rounds["loss"])


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (dt.SGDClassifier(l1_ratio=0.5, alpha=0.01, **SETTINGS), 3),
        (dt.SGDClassifier("hinge", learning_rate="invscaling", l1_ratio=0.5, **SETTINGS), 2),
        (dt.SGDRegressor(**SETTINGS | {"batch_fraction": 1.0}), 0),
        (dt.SGDClassifier(fit_intercept=False, **SETTINGS), 2),
    ],
    ids=["adagrad", "schedule", "all rows", "no intercept"],
)
def test_fit_then_partial_fit_give_the_same_model(model, n_classes, force_partition, large_steps):
    first, second = make_dataset(n_classes), make_dataset(n_classes, seed=1)
    expected = clone(model).fit(*first).partial_fit(*second)
    assert not large_steps
    force_partition()
    assert_same_model(clone(model).fit(*first).partial_fit(*second), expected)
    assert len(large_steps) == expected.n_steps_


def test_outliers_in_any_range_give_the_same_model(force_partition, large_steps):
    X, y = make_dataset(2)
    X = X.toarray()
    X[np.flatnonzero(y)[:5], 0] = X[np.flatnonzero(y)[-5:], -1] = 1e6
    expected = dt.SGDClassifier(**SETTINGS).fit(sp.csr_array(X), y)
    assert expected._carried["model"]["scale"].max() < 100  # the outliers were found
    force_partition()
    assert_same_model(clone(expected).fit(sp.csr_array(X), y), expected)
    assert large_steps


def test_early_stopping_resumes_with_the_best_model(force_partition, large_steps, tmp_path):
    settings = SETTINGS | {"tol": 1e-3, "max_steps": 200, "n_iter_no_change": 3, "eta0": 3.0}
    model = dt.SGDClassifier(early_stopping=True, checkpoint_dir=tmp_path, **settings)
    expected = clone(model).fit(*make_dataset(2))
    force_partition()
    with pytest.raises(Stop):
        model.fit(*make_dataset(2), callback=at_round(expected.n_steps_ - 3, stop))
    model.fit(*make_dataset(2))
    assert large_steps == list(range(expected.n_steps_))
    assert model.validation_losses_.argmin() < len(model.validation_losses_) - 1
    for fit in (model, expected):
        fit.set_params(early_stopping=False).partial_fit(*make_dataset(2))
    assert_same_model(model, expected)


def test_workers_give_the_same_model_from_windows(
    client, force_partition, large_steps, monkeypatch
):
    model = dt.SGDClassifier(**SETTINGS | {"max_steps": 3})
    validation = make_dataset(3, seed=1)  # it has columns that the model lacks
    expected = clone(model).fit(*make_dataset(3), validation=validation)
    force_partition()
    initialize = sgd._BatchSource.__init__

    def initialize_with_windows(source, *args):
        initialize(source, *args)
        source._window_steps = 2

    monkeypatch.setattr(sgd._BatchSource, "__init__", initialize_with_windows)
    assert_same_model(model.fit(*make_dataset(3), validation=validation), expected)
    assert large_steps == [0, 1, 2]


def test_a_small_step_stays_on_the_client(force_partition, large_steps):
    force_partition()
    dt.SGDClassifier(**SETTINGS | {"batch_fraction": 0.01}).fit(*make_dataset(2))
    assert not large_steps


def test_divergence_is_reported(force_partition, large_steps):
    force_partition()
    X, y = make_dataset(0)
    with pytest.raises(dt.DivergenceError, match="Lower eta0, scale X"):
        dt.SGDRegressor(learning_rate="constant", **SETTINGS).fit(1000 * X, y)
    assert large_steps


def test_a_fit_resumes_from_its_snapshot_after_a_killed_worker(
    own_client, force_partition, large_steps, monkeypatch
):
    model, (X, y) = dt.SGDClassifier(**SETTINGS | {"max_steps": 5}), make_dataset(2)
    expected = clone(model).fit(X, y)
    force_partition()
    monkeypatch.setattr(SnapshotSchedule, "is_due", lambda _: large_steps == [0, 1])
    model.fit(X, y, callback=at_round(3, lambda: kill_a_worker(own_client)))
    assert_same_model(model, expected)
    assert model.report_.n_recoveries >= 1
    assert large_steps.count(1) == 1  # with one worker left, the later steps are small
    assert_nothing_left(own_client)
