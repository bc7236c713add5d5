"""The scheduler's work follows the number of workers, and not of their threads."""

from unittest import mock

import numpy as np
import pytest

import dasktrain as dt
from dasktrain.runtime import Scope, all_to_all
from tests.runtime.simulation import simulate_cluster

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1024, 4))
Y = X[:, 0] + RNG.normal(size=len(X)) > 0
PAIRS = RNG.integers(0, 600, (6000, 2))
SENTENCES = [[f"w{word}" for word in row] for row in RNG.integers(0, 600, (200, 20))]


def fit_classifier(kind, **params):
    return lambda callback, _: kind(tol=None, **params).fit(X, Y, callback=callback)


def fit_embedding(kind, **params):
    def fit(callback, thread_count):
        # By default a corpus this small has 4 shards on any cluster.
        shard_count = min(24, thread_count)
        model = kind(vector_size=4, min_count=1, epochs=2, n_shards=shard_count, **params)
        model.fit(SENTENCES, callback=callback)

    return fit


def run_pagerank(callback, thread_count):
    # Fewer input shards make loading quick, and leave the rounds a block for each thread.
    with mock.patch("dasktrain.runtime.scope.count_shards", return_value=4):
        graph = dt.Graph.from_edges(*PAIRS.T, n_shards=thread_count)
    with graph:
        dt.pagerank(graph, max_iter=2, callback=callback)


FITS = {
    "trees": fit_classifier(dt.BoostedTreesClassifier, n_estimators=2, max_depth=3),
    "sgd": fit_classifier(dt.SGDClassifier, max_steps=2),
    **{
        solver: fit_classifier(dt.LogisticRegression, solver=solver, max_iter=3)
        for solver in ("lbfgs", "newton", "admm", "dual")
    },
    "graph logistic": fit_classifier(dt.GraphLogisticRegression, max_iter=2),
    "als": lambda callback, _: dt.ALS(n_factors=2, max_iter=2, tol=None).fit(
        PAIRS, np.ones(len(PAIRS)), callback=callback
    ),
    "pagerank": run_pagerank,
    "skipgram": fit_embedding(dt.Word2Vec, sample=0),
    "cbow": fit_embedding(dt.Word2Vec, sample=0, algorithm="cbow"),
    "glove": fit_embedding(dt.GloVe),
}


class LastRound(Exception):
    pass


def count_tasks(name, worker_count, thread_count):
    """Return the task count of each graph in the second round of a fit."""
    rounds = []

    def end_round(_):
        rounds.append(executor.task_counts)
        executor.task_counts = []
        if len(rounds) == 2:
            raise LastRound

    with simulate_cluster(worker_count, thread_count) as executor, pytest.raises(LastRound):
        FITS[name](end_round, executor.max_thread_count)
    return rounds[1]


@pytest.mark.parametrize("name", FITS)
def test_threads_add_no_tasks(name):
    narrow, wide = count_tasks(name, 4, 1), count_tasks(name, 4, 24)
    assert 0 < sum(wide) <= 1.5 * sum(narrow)


@pytest.mark.parametrize("name", ["trees", "sgd", "skipgram"])
def test_a_step_has_at_most_five_tasks_for_each_worker(name):
    counts = count_tasks(name, 16, 16)
    assert 16 <= max(counts) <= 5 * 16


def test_an_all_to_all_step_has_at_most_five_tasks_for_each_worker():
    with simulate_cluster(16, 16) as executor:
        scope = Scope(executor)
        numbers = scope.scatter(list(range(256)), recomputable=False)
        result = all_to_all(scope, lambda _, terms: (sum(terms), 1), numbers, [(max, numbers)])
    assert (result.total, scope.gather(result.outputs[0])[0]) == (256, sum(range(256)))
    assert 16 <= executor.task_counts[-1] <= 5 * 16
