"""The scheduler must see the annotations of the input's tasks."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import SchedulerPlugin

import dasktrain as dt
from tests.helpers import planted

X, Y = planted()
PAIRS = np.random.default_rng(0).integers(0, 20, (300, 2))


class AnnotationRecorder(SchedulerPlugin):
    name = "annotation-recorder"

    def __init__(self, scheduler):
        self.scheduler, self.records = scheduler, set()

    def transition(self, key, start, finish, *args, **options):
        if finish == "processing" and "load_chunk" in str(key):
            task = self.scheduler.tasks[key]
            workers = tuple(task.worker_restrictions or ())
            self.records.add((task.retries, task.priority[0], workers))


def load_chunk(values):
    return values


# Dask itself keeps the annotations of a computed collection only with fusion off.
def compute_unfused(*collections):
    with dask.config.set({"optimization.fuse.active": False}):
        return dask.compute(*collections)


def persist_in_scope(array):
    with dt.Scope() as scope:
        scope.persist(array + 1)


USES = {
    "scope": lambda load: persist_in_scope(load(X)),
    "tf-idf": lambda load: dt.TfidfTransformer().fit(load(X) * 2),
    "corpus": lambda load: dt.GloVe(min_count=1, epochs=1).fit(load(np.array(["a b c"] * 9))[1:]),
    "linear": lambda load: dt.LogisticRegression().fit(load(X) * 2, load(Y)),
    "trees": lambda load: dt.BoostedTreesClassifier(n_estimators=1).fit(load(X), Y),
    "als": lambda load: dt.ALS(2, max_iter=1, tol=None).fit(load(PAIRS), load(Y + 1.0)),
    "graph": lambda load: dt.pagerank(dt.Graph.from_edges(*map(load, PAIRS.T))),
    "encoder": lambda load: dt.TargetEncoder().fit(load(PAIRS), load(Y)),
    "metric": lambda load: dt.Ridge().fit(X, Y).score(load(X), load(Y)),
    "split": lambda load: compute_unfused(*dt.train_test_split(load(X), load(Y), random_state=0)),
    "unknown lengths": lambda load: dt.train_test_split((rows := load(X))[rows[:, 0] > 0]),
    "prediction": lambda load: compute_unfused(dt.Ridge().fit(X, Y).predict(load(X))),
}


@pytest.mark.parametrize("use", USES)
def test_annotations_on_the_input_are_kept(client, use):
    scheduler, address = client.cluster.scheduler, max(client.nthreads())

    def load(values):
        with dask.annotate(retries=3, priority=7, workers=[address]):
            chunk = dask.delayed(load_chunk)(values)
            return da.from_delayed(chunk, values.shape, values.dtype)

    scheduler.add_plugin(recorder := AnnotationRecorder(scheduler))
    try:
        USES[use](load)
    finally:
        scheduler.remove_plugin(recorder.name)
    assert recorder.records == {(3, -7, (address,))}
