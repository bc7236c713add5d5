"""When snapshots are taken, what a fault then costs in rounds, and fits that share a checkpoint."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client

import dasktrain as dt
from dasktrain import archive
from dasktrain._warm_up import list_loaded_code
from dasktrain.errors import WorkerLostError
from dasktrain.runtime import snapshot
from dasktrain.runtime import training as training_loop
from pipelines.survival.families import FAMILIES
from tests.helpers import Stop, assert_nothing_left, at_round, planted, start_cluster
from tests.runtime.test_training_loop import run


@pytest.fixture
def clock(monkeypatch):
    fake_time = SimpleNamespace(now=0.0)
    fake_time.monotonic = fake_time.time = lambda: fake_time.now
    for module in (training_loop, snapshot):
        monkeypatch.setattr(module, "time", fake_time)
    return fake_time


def simulate_fit(clock, round_count, snapshot_seconds, fault_times):
    """Run rounds of 0.1 s whose state must be gathered. Return the time of each snapshot."""
    snapshot_times, fault_times = [], iter(fault_times)
    next_fault_time = next(fault_times, math.inf)

    def advance_clock(seconds):
        nonlocal next_fault_time
        clock.now += seconds
        if clock.now >= next_fault_time:
            next_fault_time = next(fault_times, math.inf)
            raise WorkerLostError("simulated")

    def algorithm(scope, data, state):
        is_lost = False

        def gather_state():
            if is_lost:
                raise WorkerLostError("the state is gone")
            advance_clock(snapshot_seconds)
            snapshot_times.append(clock.now)
            return {"round": number}

        try:
            for number in range(state["round"] + 1 if state else 1, round_count + 1):
                advance_clock(0.1)
                yield training_loop.IterationResult(float(number), gather_state)
        finally:
            is_lost = True

    _, history = run(algorithm)
    assert list(history.rounds["round"]) == list(range(1, round_count + 1))
    return np.array(snapshot_times)


@pytest.mark.parametrize("snapshot_seconds", [0.01, 0.5, 5])
def test_snapshots_take_at_most_3_percent_without_faults(clock, snapshot_seconds):
    intervals = np.diff(simulate_fit(clock, 4000, snapshot_seconds, []))
    assert len(intervals) > 0
    assert snapshot_seconds / intervals.min() <= 0.03


@pytest.mark.parametrize(("snapshot_seconds", "min_efficiency"), [(0.05, 0.88), (0.5, 0.66)])
def test_the_interval_follows_the_rate_of_faults(clock, snapshot_seconds, min_efficiency):
    times = simulate_fit(clock, 2000, snapshot_seconds, itertools.count(12, 12))
    expected_interval = math.sqrt(2 * snapshot_seconds * 12)
    assert np.median(np.diff(times)) - snapshot_seconds == pytest.approx(expected_interval, rel=0.2)
    # The best interval wastes about sqrt(2 * snapshot_seconds / 12) of the time: 9% and 29%.
    assert 2000 * 0.1 / clock.now >= min_efficiency


def test_the_interval_grows_again_after_the_faults_stop(clock):
    intervals = np.diff(simulate_fit(clock, 4000, 0.05, [5, 10, 15]))
    assert intervals[-1] > 3 * intervals[:10].min()


def test_replayed_rounds_count_as_progress(clock):
    """The first fault undoes 4 s of rounds, and the next ten come before those are replayed."""
    simulate_fit(clock, 50, 0.001, 4 + 0.35 * np.arange(11))
    assert clock.now < 12


@pytest.mark.parametrize("has_snapshots", [False, True])
def test_a_round_that_always_fails_ends_the_fit(clock, has_snapshots):
    def algorithm(scope, data, state):
        for number in range(state["round"] + 1 if state else 1, 6):
            clock.now += 1
            yield training_loop.IterationResult(
                0.0, (lambda n=number: {"round": n}) if has_snapshots else None
            )
        raise WorkerLostError("round 6 kills a worker")

    with pytest.raises(dt.ClusterError, match="lost several times"):
        run(algorithm)


@pytest.mark.parametrize("is_mid_round", [False, True])
@pytest.mark.parametrize("name", ["als", "pagerank", "word2vec"])
def test_a_retiring_worker_hands_over_its_state(name, is_mid_round, monkeypatch):
    """No snapshot is scheduled, yet no round is replayed and the input is loaded once."""
    monkeypatch.setattr(snapshot.SnapshotSchedule, "is_due", lambda _: False)
    # Without a check between rounds, the next round's tasks are pinned to the retired worker.
    monkeypatch.setattr(training_loop, "_SETTLE_SECONDS", math.inf if is_mid_round else 0)
    family, start_rounds, data_by_attempt = FAMILIES[name], [], []
    iterate = training_loop._Run._iterate

    def record_attempt(self, data):
        if self.job.callback is not None:  # and not the job that loads a graph
            start_rounds.append(self.snapshot.n_rounds)
            data_by_attempt.append(data)
        return iterate(self, data)

    with start_cluster(processes=False) as cluster, Client(cluster) as client:
        expected = family.train(2000, 3)
        monkeypatch.setattr(training_loop._Run, "_iterate", record_attempt)
        retire = at_round(2, lambda: client.retire_workers([min(client.nthreads())]))
        actual = family.train(2000, 3, callback=retire)
        assert_nothing_left(client)
    assert family.agrees(actual, expected)
    assert actual.report.n_workers == 1
    assert start_rounds == ([0, 2] if is_mid_round else [0])
    assert data_by_attempt[-1] is data_by_attempt[0]


def test_identical_fits_share_a_checkpoint_directory(tmp_path, monkeypatch):
    """A second fit starts and finishes while the first is writing its checkpoint."""
    X, y = planted()
    options = {"max_steps": 6, "tol": None, "random_state": 0, "checkpoint_dir": tmp_path}
    compute_checksum, models = archive._seal, []

    def fit_during_write(file):
        monkeypatch.setattr(archive, "_seal", compute_checksum)
        (temporary_path,) = tmp_path.iterdir()
        models.append(dt.SGDClassifier(**options).fit(X, y))
        assert temporary_path.exists()
        return compute_checksum(file)

    monkeypatch.setattr(archive, "_seal", fit_during_write)
    with pytest.raises(ZeroDivisionError):
        dt.SGDClassifier(**options).fit(X, y, callback=at_round(3, lambda: 1 / 0))
    resumed = dt.SGDClassifier(**options).fit(X, y)
    assert resumed.report_.resumed_from == 3
    np.testing.assert_array_equal(resumed.coef_, models[0].coef_)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_an_identical_fit_removed_is_written_again(tmp_path):
    first, second = (snapshot.Checkpoint(tmp_path, "fit") for _ in range(2))
    first.write(state := snapshot.Snapshot(5, {"rho": 1.0}))
    second.remove()
    first.write(state)
    assert first.read() == state


def test_a_new_worker_gets_shards_once_its_kernels_are_loaded(monkeypatch):
    monkeypatch.setattr(training_loop, "_SETTLE_SECONDS", 0)
    expected = {}

    def add_worker():
        expected.update(*client.run(list_loaded_code).values())
        monkeypatch.setattr("dasktrain.runtime.rebalancing.move_keys", check_loaded_code)
        cluster.scale(2)
        client.wait_for_workers(2)

    def check_loaded_code(scope, parts, indices, addresses):
        (actual,) = client.run(list_loaded_code, workers=addresses[:1]).values()
        assert expected.keys() <= actual.keys()
        raise Stop

    model = dt.SGDClassifier(max_steps=10**6, tol=None, n_shards=2)
    with start_cluster(1) as cluster, Client(cluster) as client, pytest.raises(Stop):
        model.fit(*planted(), callback=at_round(3, add_worker))
    assert any(kernel_name for _, kernel_name, _ in expected)
