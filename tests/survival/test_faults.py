"""A selection from the fault harness, with every family and every fault in it."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from distributed import Client
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

import dasktrain as dt
from dasktrain.runtime import scratch
from dasktrain.runtime.progress import Display
from pipelines.survival.families import FAMILIES
from pipelines.survival.faults import FAULTS, Trial
from tests.helpers import assert_nothing_left, eventually, kill_a_worker, planted, start_cluster

ON_FILES = ["checkpoint_disk_full", "checkpoint_cut_short", "model_cut_short"]
SELECTION = {
    "sgd": ["cluster_restarted"],
    "logistic": ["worker_killed_in_a_round"],
    "trees": ["all_workers_killed"],
    "word2vec": ["worker_killed_loading", "client_terminated"],
    "glove": ["worker_killed"],
    "als": ["worker_killed_in_a_checkpoint", "client_killed"],
    "pagerank": ["workers_added_and_retired"],
}


def test_the_selection_has_every_family_and_fault():
    assert SELECTION.keys() == FAMILIES.keys()
    assert set(ON_FILES).union(*SELECTION.values()) == FAULTS.keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_undisturbed_model_comes_out(name, own_client):
    trial = Trial(own_client, name, FAMILIES[name].n_rows // 100, n_rounds=6)
    for fault in [*ON_FILES, *SELECTION[name]]:
        trial.run(fault, seed=0)
        assert_nothing_left(own_client)


def test_a_worker_lost_while_loading_does_not_halve_the_shards(own_client):
    X, y = dt.make_wide(400, 50, n_chunks=4)
    doomed = min(own_client.run(os.getpid).values())
    X = X.map_blocks(lambda block: os._exit(1) if os.getpid() == doomed else block, meta=X)
    assert dt.SGDClassifier(max_steps=2, tol=None).fit(X, y).report_.n_shards == 2


KILLED_CLIENT = """
import os, sys, signal, dask, dask.array as da
from distributed import Client
import dasktrain as dt
from dasktrain.runtime import scope

scope.get_memory_budget = lambda *_: 0
with Client(sys.argv[1]), dt.Scope(cut_every=1) as loop:
    loop.persist(loop.persist(da.ones(4)) + 1)
    X, y = dt.read_svmlight("rows.svm.gz", blocksize=1000)
    dt.SGDClassifier().fit(X, y, callback=lambda _: (print(flush=True), signal.pause()))
"""


def test_what_a_killed_client_leaves_is_cleared_away(client, tmp_path):
    def folders():
        places = client.run(lambda dask_worker: dask_worker.local_directory).values()
        return [folder for place in places for folder in Path(place).glob("dasktrain-*")]

    dt.write_svmlight(*planted(), tmp_path / "rows.svm.gz")
    command = [sys.executable, "-c", KILLED_CLIENT, client.scheduler.address]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            (unpacked,) = tmp_path.glob("dasktrain-*")
            with dask.config.set({"temporary-directory": str(tmp_path)}):
                scratch.remove([scratch.claim()])
            assert (unpacked.exists(), len(folders()), len(client.list_datasets())) == (True, 2, 1)
        finally:
            other.kill()
    assert eventually(lambda: not folders())
    assert not [name for name in client.cluster.scheduler.plugins if "dasktrain" in name]
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        scratch.remove([scratch.claim()])
    assert not unpacked.exists()
    with dt.Scope(cut_every=1) as loop:
        loop.persist(loop.persist(dask.array.ones(4)) + 1)
    assert not client.list_datasets()


def test_a_draft_of_a_checkpoint_is_cleared_away(tmp_path):
    model = dt.SGDClassifier(max_steps=3, tol=None, checkpoint_dir=tmp_path)
    with pytest.raises(ZeroDivisionError):
        model.fit(*planted(), callback=lambda _: 1 / 0)
    (file,) = tmp_path.iterdir()
    (tmp_path / f".{file.name}.0123.tmp").touch()
    (other := tmp_path / ".another.checkpoint.0123.tmp").touch()
    model.fit(*planted())
    assert list(tmp_path.iterdir()) == [other]


def test_progress_and_faults_are_logged(own_client, caplog, monkeypatch):
    monkeypatch.setattr("dasktrain.runtime.progress._LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "dasktrain"):
        dt.BoostedTreesClassifier(n_estimators=3, max_depth=1).fit(
            *planted(), callback=lambda record: record.round == 1 and kill_a_worker(own_client)
        )
    assert "BoostedTreesClassifier: round 3 of at most 3, loss" in caplog.text
    assert "Recovering from a fault" in caplog.text


HIDE_THE_PACKAGE = """
import sys, dasktrain
dasktrain.__path__ = []
del sys.modules["dasktrain._build"]
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
"""


def test_a_worker_of_another_version_or_with_none_is_named():
    with start_cluster(1) as cluster:
        for harm, message in [
            ("from dasktrain import _build; _build.BUILD = '0.0.1'", "has dasktrain 0.0.1"),
            (HIDE_THE_PACKAGE, "does not have dasktrain"),
        ]:
            with Client(cluster) as client:
                (address,) = client.run(exec, harm)
                with pytest.raises(dt.ClusterError, match=f"Worker {address} {message}, and the"):
                    dt.LogisticRegression().fit(*planted())
                assert not cluster.scheduler.n_tasks


class Outage(Exception):
    """A store's client raises errors that are not OSErrors."""


def test_a_store_that_fails_costs_neither_the_checkpoint_nor_the_fit(monkeypatch, tmp_path):
    def fail(*_, **__):
        raise Outage

    def fit(callback=None):
        model = dt.SGDClassifier(max_steps=6, tol=None, checkpoint_dir=f"memory://{tmp_path}/[1]")
        return model.fit(*planted(), callback=callback)

    with pytest.raises(ZeroDivisionError):
        fit(lambda record: 1 / (record.round - 3))
    with monkeypatch.context() as patch:
        patch.setattr(MemoryFile, "read", fail)
        with pytest.raises(OSError, match="could not be read: Outage"):
            fit()

    def cut_off(_):
        for method in ("cp_file", "rm_file"):
            monkeypatch.setattr(MemoryFileSystem, method, fail)

    with (
        dask.config.set({"dasktrain.checkpoint-interval": "0s"}),
        pytest.warns(match="not be saved"),
    ):
        assert fit(cut_off).report_.resumed_from == 3


def test_a_signal_while_the_fit_tidies_up_keeps_its_work(monkeypatch, tmp_path):
    model = dt.SGDClassifier(max_steps=3, tol=None, checkpoint_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Display, "close", lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            model.fit(*planted())
    assert model.fit(*planted()).report_.resumed_from == 3
