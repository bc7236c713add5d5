"""Each piece of advice, by causing its trouble."""

import re
import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client

import dasktrain as dt
from dasktrain.runtime.history import History
from dasktrain.runtime.meter import Reading
from dasktrain.runtime.probe import CLIENT
from tests.helpers import planted, start_cluster

RING = np.arange(48)


def slow_messages(state, weight):
    time.sleep(weight.sum())
    return state


def advice_on_a_ring(seconds, **options):
    """An edge's weight is the time that its message takes."""
    with dt.Graph.from_edges(RING, np.roll(RING, 1), seconds + 0.0 * RING, **options) as graph:
        dt.pregel(graph, 1.0, "copy", np.add, max_iter=1)  # loads the kernels
        dt.pregel(graph, 1.0, slow_messages, np.add, max_iter=2)
        return graph.report_.advice


def test_even_work_on_every_core_needs_none(client):
    assert advice_on_a_ring(0.03) == []


def test_idle_cores(client):
    assert advice_on_a_ring(0.02, n_shards=1) == [
        "Cores were idle, as 1 of the 2 threads had no shard: set n_shards=2."
    ]


def test_costly_rows_in_one_shard(client):
    (sentence,) = advice_on_a_ring(0.05 * (RING < 20))
    assert re.match("The shards were skewed, .* shuffle the input", sentence)


def test_shards_that_do_not_divide_among_the_threads(client):
    (sentence,) = advice_on_a_ring(0.05, n_shards=3)
    assert re.match("The shards were skewed, .* a multiple of the 2 threads", sentence)


def test_a_scheduler_that_dominates(client):
    dt.SGDClassifier(max_steps=2, tol=None).fit(*planted())
    report = dt.SGDClassifier(max_steps=20, tol=None, n_shards=24).fit(*planted()).report_
    assert any(re.match("Dask's scheduling .* n_shards from 24 to 2", s) for s in report.advice)
    assert "scheduling" in report.to_html()


def test_the_memory_that_is_advised_holds_what_spilled():
    X = da.random.default_rng(0).random((400_000, 40), chunks=(40_000, 40))

    def fit(memory_limit):
        with start_cluster(memory_limit=memory_limit) as cluster, Client(cluster):
            return dt.SGDRegressor(max_steps=2, tol=None).fit(X, X[:, 0]).report_

    (size,) = re.findall("a memory_limit of (.* GB) for each worker", str(fit("600MB").advice))
    assert float(size.split()[0]) < 0.9
    assert fit(size).fits_in_memory


@pytest.mark.parametrize(
    ("levels", "words"),
    [({CLIENT: [8, 0, 0, 0, 0]}, "the client updated"), ({1: [0, 0, 8, 0, 0]}, "data moved")],
)
def test_other_causes_of_idle_cores(levels, words):
    history = History("Ridge", n_workers=2, n_threads=2, n_shards=2, seconds=10)
    history.add(1, 0.0, {}, Reading(10, 0, 4, {0: [2, 0, 0, 0, 0], **levels}, 0, 0), 2)
    (sentence,) = dt.Report(history).advice
    assert words in sentence
    assert "80% of the rounds' time" in sentence
