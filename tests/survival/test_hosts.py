"""A scheduler, two workers, a client and an S3 store, each on a host that shares no files."""

import errno
import json

import pytest

from pipelines.survival.hosts import NoHostsError, make_hosts
from tests.survival.on_the_client import SCRIPTS


@pytest.fixture
def hosts(tmp_path):
    try:
        with make_hosts(tmp_path, "client", "scheduler", "store", "a", "b") as made:
            made.start_store()
            made.start_scheduler()
            made.start_worker("a")
            made.start_worker("b")
            yield made
    except NoHostsError as error:
        pytest.skip(str(error))


def on_the_client(hosts, *arguments):
    done = hosts.run("client", "-m", *arguments, timeout=280)
    assert done.returncode == 0, done.stderr
    return done


def test_the_scripts_on_a_real_cluster(hosts):
    log = on_the_client(hosts, "tests.survival.on_the_client", hosts.scheduler).stderr
    found = json.loads((hosts.root / "client/found.json").read_text())
    assert {name: found[name] for name in SCRIPTS} == dict.fromkeys(SCRIPTS, 0), log
    assert found["accuracy"] > 0.8
    assert {f"bucket/{name}/report.html" for name in SCRIPTS} < set(found["files"])
    # No checkpoint, draft or intermediate file stays in the store.
    assert [path for path in found["files"] if path.count("/") > 2 or "/." in path] == []
    assert not any("checkpoint" in path for path in found["files"])
    assert (found["resumed_from"], found["tidy"]) == (3, True)
    assert f"cannot see {hosts.root}/rows.svm.gz" in found["unseen"]
    assert "sees 13 bytes" in found["stale"]

    work = json.dumps([["logistic", 50_000, 6, False], ["als", 200_000, 4, True]])
    where = [hosts.scheduler, work, *hosts.counter_files()]
    counts = json.loads(on_the_client(hosts, "pipelines.survival.traffic", *where).stdout)
    for reported, counted in counts:
        assert reported == pytest.approx(counted, rel=0.2)


def test_a_delayed_link_takes_the_delay_in_each_direction(tmp_path):
    connect = (
        "import socket, time; start = time.monotonic(); "
        "error = socket.socket().connect_ex(('10.0.0.2', 1)); "
        "print(error, time.monotonic() - start)"
    )
    try:
        with make_hosts(tmp_path, "a", "b", delay_seconds=0.05) as hosts:
            error, seconds = hosts.run("a", "-c", connect).stdout.split()
    except NoHostsError as reason:
        pytest.skip(str(reason))
    assert int(error) == errno.ECONNREFUSED  # which is the other host's reply
    assert float(seconds) >= 0.1
