import os
import signal
import time

import dask
import dask.array as da
import numpy as np
import scipy.sparse
import sparse
from distributed import LocalCluster


def start_cluster(n_workers=2, **options):
    # On a busy machine a worker takes long to restart, and LocalCluster would give up on it.
    dask.config.set({"distributed.deploy.lost-worker-timeout": "120s"})
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=n_workers, threads_per_worker=1, **loopback, **options)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def our_keys(client):
    held = client.run(lambda dask_worker: list(dask_worker.data))
    keys = [*client.cluster.scheduler.tasks, *(key for keys in held.values() for key in keys)]
    return [key for key in keys if "dasktrain" in str(key)]


def assert_nothing_left(client):
    assert eventually(lambda: not our_keys(client)), our_keys(client)


def kill_a_worker(client):
    """Kill one of the cluster's own worker processes. Its nanny starts another."""
    os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)


def planted(n_rows=300, n_columns=12, n_classes=2, seed=0):
    """Small whole numbers, mostly zero, with a linear model's labels or, for 0 classes, targets."""
    rng = np.random.default_rng(seed)
    X = rng.integers(1, 4, (n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.35)
    raw = (X - X.mean(axis=0)) @ rng.normal(size=(n_columns, max(1, n_classes)))
    if n_classes == 0:
        return X.astype(float), raw[:, 0] + 5 + 0.3 * rng.normal(size=n_rows)
    return X.astype(float), (raw + rng.gumbel(size=raw.shape)).argmax(axis=1)


def gcxs(block, axis=0):
    kind = scipy.sparse.csc_array if axis else scipy.sparse.csr_array
    return sparse.GCXS.from_scipy_sparse(kind(block))


def lazy(X, chunks, convert=gcxs):
    """Return a Dask array whose chunks are ``convert`` of those of a dense one."""
    return da.from_array(X, chunks=chunks).map_blocks(convert, dtype=X.dtype, meta=convert(X[:1]))


def without_sizes(array):
    return array.map_blocks(
        lambda b: b, chunks=((np.nan,) * array.numblocks[0], *array.chunks[1:]), meta=array
    )


class Stop(Exception):
    pass


def at_round(number, action):
    def callback(record):
        if record.round == number:
            action()

    return callback


def stop():
    raise Stop


def assert_same_trees(model, other):
    np.testing.assert_array_equal(model.baseline_, other.baseline_)
    np.testing.assert_array_equal(model.nodes_, other.nodes_)
