"""A large model reaches the workers once, and outlasts both a worker and the client."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from dasktrain.runtime import map_chunks

pytestmark = pytest.mark.filterwarnings("error:Sending large graph")
TABLE = np.arange(2_000_000.0)  # 16 MB
INDICES = np.arange(0, 2_000_000, 50_000)


def map_array(chunk_count):
    indices = da.from_array(INDICES, len(INDICES) // chunk_count)
    return map_chunks(TABLE.take, indices, meta=TABLE[:0])


def map_frame(chunk_count):
    indices = dd.from_pandas(pd.Series(INDICES), chunk_count)
    return map_chunks(pd.Series(TABLE).take, indices, meta=pd.Series(TABLE[:0]))


@pytest.mark.parametrize("chunk_count", [1, 4])
@pytest.mark.parametrize("make_lazy", [map_array, map_frame, lambda count: map_frame(count).values])
def test_a_large_model_computes_on_any_scheduler(shared_cluster, make_lazy, chunk_count):
    with Client(shared_cluster):
        result = make_lazy(chunk_count) + 1
        np.testing.assert_array_equal(result.compute(), INDICES + 1)
        np.testing.assert_array_equal(result.compute(scheduler="threads"), INDICES + 1)
        pickled = pickle.dumps(result)
    for detached in (result, pickle.loads(pickled)):
        np.testing.assert_array_equal(detached.compute(), INDICES + 1)


def test_a_large_model_is_released_with_its_result(client):
    persisted = map_array(4).persist()
    np.testing.assert_array_equal(persisted.compute(), INDICES)
    assert any("submitted" in str(key) for key in client.cluster.scheduler.tasks)
    del persisted  # the fixture checks that no key is left


def test_a_large_model_outlasts_the_workers_that_hold_it(own_client):
    result = map_array(4)
    result.compute()
    own_client.restart_workers(list(own_client.nthreads()))
    np.testing.assert_array_equal(result.compute(), INDICES)


def test_a_published_result_outlasts_its_client(shared_cluster):
    with Client(shared_cluster) as publisher:
        publisher.publish_dataset(scores=map_frame(2))
    with Client(shared_cluster) as reader:
        scores = reader.datasets.pop("scores")
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 GB"}):
            np.testing.assert_array_equal(scores.compute(), INDICES)
