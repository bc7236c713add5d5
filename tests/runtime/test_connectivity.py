"""A client that reaches only the scheduler."""

import pytest
from distributed import Client

import dasktrain as dt
from dasktrain.runtime.scope import open_scope
from tests.helpers import planted


def test_a_local_cluster_is_contacted_directly(client):
    with open_scope() as scope:
        assert (scope.executor.workers_are_local, scope.executor.hop_count) == (True, 1)


@pytest.mark.parametrize("reason", ["setting", "other network"])
def test_the_client_connects_to_no_worker(shared_cluster, monkeypatch, reason):
    if reason == "other network":
        monkeypatch.setattr("os.readlink", lambda path: "net:[0]")
    X, y = planted(3000)
    options = {"direct_to_workers": False} if reason == "setting" else {}
    with Client(shared_cluster, **options) as client:
        addresses, connect = [], client.rpc.connect

        def record_connection(address, **options):
            addresses.append(address)
            return connect(address, **options)

        monkeypatch.setattr(client.rpc, "connect", record_connection)
        assert dt.LogisticRegression().fit(X, y).score(X, y) > 0.7
        assert dt.BoostedTreesClassifier(n_estimators=2).fit(X, y).score(X, y) > 0.6
        assert set(addresses) == {shared_cluster.scheduler_address}
