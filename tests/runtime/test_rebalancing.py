"""Which workers hold the shards, as the workers and their speeds change."""

import pytest

from dasktrain.runtime import Communicator, Scope
from dasktrain.runtime.executor import Worker
from dasktrain.runtime.probe import Partial, Run
from dasktrain.runtime.speeds import WorkerSpeeds
from tests.runtime.simulation import simulate_cluster


@pytest.mark.parametrize(("seconds", "expected"), [(2.0, 1.0), (4.0, 0.5)])
def test_speed_is_measured_for_each_shard(seconds, expected):
    speeds = WorkerSpeeds()
    runs = [Run(0, 0, 1.0, 0, "a"), Run(0, 0, seconds, 0, "b", shard_count=2)]
    for _ in range(9):
        speeds.record([Partial(None, runs, [])])
    assert speeds.get_speed("b") == expected


def test_a_step_records_the_shards_of_each_thread(monkeypatch):
    runs = []
    with simulate_cluster(2, 1) as executor:
        scope = Scope(executor)
        monkeypatch.setattr(scope.meter, "reduced", lambda *call: runs.extend(call[2]))
        Communicator.run(scope, lambda *_: 0, scope.scatter([0, 1, 2]))
    assert sorted(run.shard_count for run in runs if run.level == 0) == [1, 2]


def test_aligned_data_stays_aligned_when_state_moves_first():
    with simulate_cluster(2, 1) as executor:
        scope = Scope(executor)
        shards = scope.scatter(list(range(4)))
        state = scope.scatter(list(range(4)), shards, recomputable=False)
        executor.workers = [*executor.workers, Worker("worker-2", 1)]
        scope._warm_addresses.add("worker-2")
        scope.rebalance_shards(state_only=True)
        del executor.workers[0]
        scope.rebalance_shards()
        assert shards.addresses == state.addresses
        assert scope.gather(state) == list(range(4))
