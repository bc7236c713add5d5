"""The fixture for users' tests, as a user's own pytest run finds it."""

import subprocess
import sys

SUITE = """
import dask.array as da, pytest
import dasktrain as dt

KEPT = []

@pytest.fixture(scope="session")
def dasktrain_cluster_options():
    return {"n_workers": 1, "processes": False}

@pytest.fixture
def rows(dasktrain_client):
    return da.ones(8, chunks=4).persist()

def test_a_fit(dasktrain_client):
    X, y = dasktrain_client.persist(list(dt.make_wide(200, 50, n_chunks=2)))
    assert dt.SGDClassifier(max_steps=2, tol=None).fit(X, y).report_.n_workers == 1

def test_leaking(dasktrain_client):
    KEPT.append(dasktrain_client.submit(abs, -1, key="forgotten"))

def test_a_fixtures_data(rows):
    assert rows.sum().compute() == 8

def test_no_client():
    assert dt.SGDClassifier(max_steps=2, tol=None).fit([[0], [1]], [0, 1]).report_.n_workers == 0
"""


def test_only_the_test_that_leaks_fails(tmp_path):
    (tmp_path / "test_mine.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-q", "-rf"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 3 passed" in printed, printed
    assert "FAILED test_mine.py::test_leaking" in printed
    assert "\n  forgotten\n" in printed
