"""Which worker gets which GPU: on described clusters, and on real workers with mock GPUs."""

import os
import signal

import dask
import numpy as np
import pytest
from distributed import Client, wait

import dasktrain as dt
from dasktrain.gpu.probe import Gpu, Survey
from dasktrain.report.devices import lines
from dasktrain.runtime.gpus import Footprint, match, select, tabulate
from dasktrain.runtime.sharded import Bundle
from dasktrain.runtime.uploads import _waves
from tests.embedding import texts
from tests.gpu import machine
from tests.gpu.machine import GIB
from tests.helpers import assert_nothing_left, at_round, eventually, lazy, planted
from tests.recommend import ratings


def described(claimed="", free=None, **workers):
    """Each worker's GPUs are letters, in the order that it sees them."""

    def gpu(ordinal, name):
        return Gpu(name, ordinal, name.upper(), 8 * GIB, (free or {}).get(name, 8) * GIB, 0.5)

    return {
        address: Survey(address, list(map(gpu, range(9), names)), address in claimed)
        for address, names in workers.items()
    }


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        (described(p="ab", q="ab", r="ab"), {"p": "a", "q": "b"}),
        (described(p="abc", q="bca", r="cab"), {"p": "a", "q": "b", "r": "c"}),
        (described(p="ab", q="ab", r="cd", s="cd", t=""), dict(zip("pqrs", "abcd", strict=True))),
        (described(p="ab", q="a"), {"p": "b", "q": "a"}),
        (described(p="abc", free={"a": 1, "c": 2}), {"p": "b"}),
        (described(p="a", q="a", claimed="q"), {"q": "a"}),
        (described(p="", q=""), {}),
    ],
    ids=["plain", "dask-cuda", "two hosts", "narrowed", "in use", "claimed", "none"],
)
def test_one_worker_to_a_gpu(cluster, expected):
    assert {address: gpu.uuid for address, gpu in match(cluster).items()} == expected


def test_workers_in_one_process_share_one_gpu():
    survey = described(p="ab")["p"]
    assert list(match({"p": survey, "q": survey})) == ["p"]


@pytest.mark.parametrize(
    ("spread", "copied", "n_pieces", "expected"),
    [(1, 0, 9, "pqr"), (1, 0, 1, "q"), (6, 0, 9, "qr"), (0, 6, 9, "q"), (12, 0, 9, "")],
)
def test_gpus_that_are_too_full_are_left_out(spread, copied, n_pieces, expected):
    matched = match(described(p="a", q="b", r="c", free={"a": 1, "c": 6}))
    assert "".join(select(matched, Footprint(spread * GIB, copied * GIB, n_pieces))) == expected


def test_the_table_has_each_gpu_once():
    cluster = described(p="ab", q="ab", r="ab", s="ab", t="cd")
    cluster["u"] = Survey("u", problem="no driver")
    assert lines(tabulate(cluster, match(cluster))) == [
        "worker        GPU  name  memory    free      busy  used",
        "p             0    A     8.00 GiB  8.00 GiB  50%   yes",
        "q             1    B     8.00 GiB  8.00 GiB  50%   yes",
        "t             0    C     8.00 GiB  8.00 GiB  50%   yes",
        "t             1    D     8.00 GiB  8.00 GiB  50%   no",
        "r and 1 more  -    -     -         -         -     no: other workers have its GPUs",
        "u             -    -     -         -         -     no: no driver",
    ]


def test_shards_reach_a_small_worker_a_few_at_a_time():
    waves = _waves([4] * 7, [range(4), range(4, 7)], ["p", "q"], most_bytes=9)
    assert [[i for _, i in wave] for wave in waves] == [[0, 4, 1, 5], [2, 6, 3]]


@pytest.fixture
def two_gpus(client):
    """A plain LocalCluster, on a machine that has two."""
    client.run(machine.install_on_worker, (GIB, GIB), visible="0,1")
    yield client
    assert_nothing_left(client)
    used = client.run(machine.read_cards, "used")
    client.run(machine.remove)
    assert not any(map(any, used.values()))


def test_each_family_spreads_over_two_gpus(two_gpus, no_races):
    X, y = planted()
    fits = [
        lambda **how: dt.Ridge(solver="admm", max_iter=25, tol=None, **how).fit(X, y).coef_,
        lambda **how: (
            dt.SGDClassifier(max_steps=9, tol=None, random_state=0, n_shards=5, **how)
            .fit(lazy(X, (37, -1)), y)
            .coef_
        ),
        lambda **how: ratings.fit(False, n_shards=3, max_iter=2, **how).user_factors_,
    ]
    for fit in fits:
        np.testing.assert_allclose(fit(device="cuda"), fit(device="cpu"), atol=1e-3)
    for algorithm in texts.ALGORITHMS:
        model = texts.make(algorithm, n_shards=None, epochs=5, device="cuda").fit(texts.topics())
        assert (model.report_.n_shards, texts.purity(model) > 0.9) == (2, True)
    assert model.report_.devices[["gpu", "used"]].values.tolist() == [[0, True], [1, True]]
    reached = two_gpus.run(machine.read_cards, "bytes_in")
    assert (np.array([reached[address] for address in sorted(reached)]) > 0).tolist() == [
        [True, False],
        [False, True],
    ]


def test_only_the_workers_need_gpus_and_not_all_of_them(two_gpus, monkeypatch):
    monkeypatch.setattr("dasktrain.gpu.libraries.load", pytest.fail)
    monkeypatch.setattr("dasktrain.runtime.training._SETTLE_SECONDS", 0)
    lacking, able = sorted(two_gpus.nthreads())
    two_gpus.run(machine.install_on_worker, (GIB,), visible="", workers=[lacking])
    X, y = planted(3000)
    X, y = two_gpus.persist([lazy(X, (500, -1)), dask.array.from_array(y, 500)])
    model = dt.LogisticRegression(solver="lbfgs", device="cuda").fit(X, y)
    table = model.report_.devices.set_index("worker")
    assert (table["used"][able], table["used"][lacking]) == (True, False)
    assert "CUDA_VISIBLE_DEVICES=''" in table["problem"][lacking]
    assert model.report_.load_bytes > model.report_.data_bytes / 3
    on_gpu = model.predict(X).compute()
    np.testing.assert_array_equal(on_gpu, model.set_params(device="cpu").predict(X).compute())


def test_bundles_of_persisted_chunks_reach_the_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr("dasktrain.runtime.shards._LEAST_MEMBER_BYTES", 0)
    X, y = planted()
    wait(held := two_gpus.persist([dask.array.from_array(each, 37) for each in (X, y)]))
    kinds = set()

    def look(_):
        found = two_gpus.run(lambda dask_worker: [type(v) for v in dask_worker.data.values()])
        kinds.update(*found.values())

    gpu = dt.LogisticRegression(solver="lbfgs", device="cuda").fit(*held, callback=look)
    assert Bundle in kinds
    cpu = dt.LogisticRegression(solver="lbfgs", device="cpu").fit(X, y)
    np.testing.assert_allclose(gpu.coef_, cpu.coef_, atol=1e-9)


def test_shards_on_disk_reach_the_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr("dasktrain.runtime.scope.get_memory_budget", lambda *_: 3000)
    X, y = planted()
    make = dt.SGDClassifier(max_steps=9, tol=None, random_state=0, n_shards=4).set_params
    expected, model = make(device="cpu").fit(X, y).coef_, make(device="cuda").fit(X, y)
    assert model.report_.spilled_bytes
    np.testing.assert_allclose(model.coef_, expected)
    ratings.assert_same(
        *(ratings.fit(True, device=device, max_iter=2) for device in ("cpu", "cuda"))
    )


def test_a_worker_that_spills_everything_leaves_its_gpu_alone(two_gpus):
    def evict(dask_worker):
        while dask_worker.data.fast:
            assert dask_worker.data.evict() >= 0

    model = ratings.fit(False, device="cuda", callback=lambda _: two_gpus.run(evict))
    assert model.report_.n_recoveries == 0
    ratings.assert_same(model, ratings.fit(False, device="cpu"))


def test_a_client_that_goes_leaves_the_gpus_empty(two_gpus):
    def used():
        return sum(map(sum, two_gpus.run(machine.read_cards, "used").values()))

    def leave():
        assert used()
        other.close()

    with Client(two_gpus.cluster) as other, pytest.raises(dt.ClusterError):
        ratings.fit(False, device="cuda", callback=at_round(1, leave))
    assert eventually(lambda: not used())


def test_another_worker_takes_over_the_gpu_of_one_that_is_killed(own_client):
    own_client.run(machine.install_on_worker, (GIB,), visible="0")
    first, second = sorted(pids := own_client.run(os.getpid))
    kill = at_round(2, lambda: os.kill(pids[first], signal.SIGKILL))
    model = ratings.fit(True, device="cuda", callback=kill)
    table = model.report_.devices
    assert (table["worker"][table["used"]].tolist(), model.report_.n_recoveries > 0) == (
        [second],
        True,
    )
    ratings.assert_same(model, ratings.fit(True, device="cpu"))

    # The worker that has come in its place has no GPU.
    assert eventually(lambda: len(own_client.nthreads()) == 2)
    own_client.run(
        machine.install_on_worker, (), workers=list(own_client.nthreads().keys() - {second})
    )
    kill = at_round(2, lambda: os.kill(pids[second], signal.SIGKILL))
    with dask.config.set({"dasktrain.stall-timeout": "8s"}), pytest.raises(dt.DeviceError):
        ratings.fit(True, device="cuda", callback=kill)
