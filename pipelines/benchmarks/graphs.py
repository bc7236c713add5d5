"""Graphs: PageRank beside GraphX and SciPy, long runs, and the regression's accuracy."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import dask
import numpy as np
import scipy.sparse

import dasktrain as dt
from pipelines.benchmarks import spark_peer
from pipelines.benchmarks.harness import PeakMemory, Result, Setup, flatness, in_memory, seconds
from pipelines.local import local_client

_ROUNDS = 20
_FILES = {"a9a": ("a9a.gz", "a9a.t.gz"), "rcv1_small": ("train.svm.gz", "test.svm")}


def _web(setup: Setup, times: int = 1) -> Any:
    return dt.make_web(setup.scaled(10_000_000 * times), setup.scaled(1_000_000 * times))


def _load(edges: Any) -> dt.Graph:
    with dt.Graph.from_edges([0, 1], [1, 2]) as small:  # loads the kernels on every worker
        dt.pagerank(small, max_iter=1, tol=None)
    return dt.Graph.from_edges(edges["source"], edges["target"])


def _round_seconds(graph: dt.Graph, n_rounds: int = _ROUNDS) -> float:
    """Leave out the first two rounds, as for GraphX."""
    dt.pagerank(graph, max_iter=2 + n_rounds, tol=None)
    return float(graph.report_.rounds["seconds"][2:].mean())


def spark_graphx(setup: Setup) -> Iterator[Result]:
    """A round of PageRank on the web workload, beside GraphX's."""
    with local_client() as client:
        (edges,), made = in_memory(client, [_web(setup)]), []
        with PeakMemory() as peak:  # its sampling would slow the scheduler in such short rounds
            loading = seconds(lambda: made.append(_load(edges)))
            _round_seconds(made[0])
        with made.pop() as graph:
            ours = setup.median(lambda: _round_seconds(graph))
        edges.compute().to_csv(
            path := setup.scratch / "web.txt", sep="\t", header=False, index=False
        )
    theirs = setup.median(lambda: spark_peer.pagerank_seconds(path, _ROUNDS))
    yield Result(
        "web: a round of PageRank",
        f"{ours * 1000:.0f} ms; GraphX {theirs * 1000:.0f} ms: {theirs / ours:.0f} times faster. "
        f"Loaded in {loading:.1f} s. Peak {peak.gigabytes:.1f} GB",
        "25 times faster",
        theirs >= 25 * ours,
    )


def large_web(setup: Setup) -> Iterator[Result]:
    """Ten times the web, beside a bare SciPy product, and on two workers of 1 GB."""
    edges, size = _web(setup, 10), setup.scaled(10_000_000)
    ends = edges.astype(np.int32).compute(scheduler="threads")
    entries = (np.ones(len(ends)), (ends["target"].to_numpy(), ends["source"].to_numpy()))
    matrix, vector = scipy.sparse.csr_array(entries, (size, size)), np.full(size, 1 / size)
    del ends, entries
    with local_client(), _load(edges) as graph:
        product = functools.partial(seconds, lambda: matrix @ vector)
        laps = [(_round_seconds(graph, 10), setup.median(product)) for _ in range(setup.repeats)]
    ours, theirs = np.median(laps, axis=0)
    yield Result(
        "web at 100M edges: a round of PageRank",
        f"{ours * 1000:.0f} ms; a SciPy product {theirs * 1000:.0f} ms: {ours / theirs:.2f} times",
        "at most 1.5 times",
        ours <= 1.5 * theirs,
    )
    with local_client(memory_limit="1GB") as client:
        workers, made = set(client.nthreads()), []
        loading = seconds(lambda: made.append(_load(edges)))
        with made.pop() as graph:
            lap, report = _round_seconds(graph, 10), graph.report_
        n_restarts = len(workers - set(client.nthreads()))
    yield Result(
        "the same, lazy, on two workers of 1 GB",
        f"loaded in {loading:.0f} s; a round {lap:.1f} s; {report.n_shards} shards, "
        f"{report.spilled_bytes / 1e9:.2f} GB on disk; {n_restarts} restarts",
        "finishes",
        not n_restarts,
    )


def many_rounds(setup: Setup) -> Iterator[Result]:
    """Time, memory, tasks and the checkpoint over 1,000 rounds, of PageRank and the regression."""
    folder = setup.scratch / "checkpoints"
    sizes: list[int] = []
    how: dict[str, Any] = {
        "max_iter": max(10, setup.scaled(1000)),
        "tol": None,
        "checkpoint_dir": folder,
    }

    def watch(sample: Any, record: Any) -> None:
        sample(record)
        sizes.extend(file.stat().st_size for file in folder.iterdir())

    def pagerank(sample: Any) -> None:
        with _load(_web(setup)) as graph:
            dt.pagerank(graph, callback=functools.partial(watch, sample), **how)

    def regression(sample: Any) -> None:
        dt.GraphLogisticRegression(**how).fit(
            *setup.wide(100_000), callback=functools.partial(watch, sample)
        )

    for name, run in {
        "web, PageRank": pagerank,
        "wide, 100,000 rows, the regression": regression,
    }.items():
        with (
            local_client() as client,
            dask.config.set({"dasktrain.checkpoint-interval": 5 * setup.scale}),
        ):
            found = flatness(f"{name}, 1,000 rounds: the first 100, then the last", client, run)
        first, last, left = sizes[0], sizes[-1], len(list(folder.iterdir()))
        sizes.clear()
        files = f"a checkpoint of {first / 1e6:.2f} then {last / 1e6:.2f} MB, and {left} left"
        measured = f"{found.measured}; {files}"
        yield Result(found.work, measured, "flat", found.met and last < 1.01 * first and not left)


def read_pair(setup: Setup, name: str) -> list[Any]:
    """Return a set's training and test rows. With no data sets, generated ones stand in."""
    if setup.datasets is None:
        X, X_test, y, y_test = dt.train_test_split(*dt.make_wide(2000, 100), random_state=0)
        return [X, y, X_test, y_test]
    files = [setup.datasets / "libsvm" / name / file for file in _FILES[name]]
    X, y = dt.read_svmlight(files[0], zero_based=False)
    return [X, y, *dt.read_svmlight(files[1], X.shape[1], False, drop_extra=True)]


def graph_regression(setup: Setup) -> Iterator[Result]:
    """The test accuracy of GraphLogisticRegression beside LogisticRegression's, on defaults."""
    for name, margin in {"a9a": 0.5, "rcv1_small": 2}.items():
        X, y, *test = read_pair(setup, name)
        models = [kind().fit(X, y) for kind in (dt.GraphLogisticRegression, dt.LogisticRegression)]
        ours, theirs = (100 * model.score(*test) for model in models)
        yield Result(
            f"`GraphLogisticRegression()` on {name}: test accuracy",
            f"{ours:.2f}%, in {models[0].n_iter_[0]} rounds; `LogisticRegression()` {theirs:.2f}%",
            f"within {margin:g} points",
            ours >= theirs - margin,
        )
