"""Boosted trees: their speed beside LightGBM and Spark, and their memory."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import dask
import dask.array as da
import lightgbm
import numpy as np
import pandas as pd
import psutil

import dasktrain as dt
from pipelines import click_through
from pipelines.benchmarks import click_logs
from pipelines.benchmarks.harness import (
    PeakMemory,
    Result,
    Setup,
    flatness,
    in_memory,
)
from pipelines.benchmarks.spark_peer import tree_seconds
from pipelines.local import local_client

# LightGBM's other defaults are ours: a rate of 0.1, 255 bins and 20 rows in a leaf.
_PEER: dict[str, Any] = {"max_depth": 6, "num_leaves": 64, "verbose": -1}


def _clicks(setup: Setup, n_rows: int, **more: Any) -> tuple[da.Array, da.Array]:
    return dt.make_clicks(
        setup.scaled(n_rows), n_chunks=max(2, setup.scaled(n_rows // 125_000)), **more
    )


def _fit(X: Any, y: Any, n_trees: int, **more: Any) -> dt.BoostedTreesClassifier:
    return dt.BoostedTreesClassifier(n_estimators=n_trees, max_depth=6).fit(X, y, **more)


def _count_trees(setup: Setup, n_trees: int) -> int:
    return max(2, setup.scaled(n_trees))


def _on_client(setup: Setup, n_rows: int, **more: Any) -> tuple[np.ndarray, np.ndarray]:
    return dask.compute(*_clicks(setup, n_rows, **more), scheduler="threads")


def _race(setup: Setup, work: str, name: str, ours: Any, theirs: Any) -> Result:
    """Each side fits and returns a model."""
    X_test, y_test = _on_client(setup, 500_000, first_row=10**10)
    models, peaks = {}, {}

    def run(side: int) -> None:
        with PeakMemory() as peak:
            models[side] = (ours, theirs)[side]()
        peaks[side] = peak.gigabytes

    own, peer = setup.race(lambda: run(0), lambda: run(1))
    aucs = [dt.roc_auc_score(y_test, models[side].predict_proba(X_test)) for side in (0, 1)]
    return Result(
        work,
        f"{own:.1f} s, AUC {aucs[0]:.4f}; {name} {peer:.1f} s, AUC {aucs[1]:.4f}: "
        f"{own / peer:.2f} times its time. Peak {peaks[0]:.1f} and {peaks[1]:.1f} GB",
        "no slower; AUC within 0.001",
        own <= peer and aucs[0] >= aucs[1] - 0.001,
    )


def lightgbm_dask(setup: Setup) -> Iterator[Result]:
    """50 trees on 2M click rows. The peer opens ports on every interface."""
    n_trees = _count_trees(setup, 50)
    with local_client() as client:
        X, y = in_memory(client, _clicks(setup, 2_000_000))

        def peer(n_trees: int = n_trees) -> Any:
            return lightgbm.DaskLGBMClassifier(n_estimators=n_trees, **_PEER).fit(X, y).to_local()

        _fit(X, y, 2), peer(2)
        work = "clicks, 2M rows: 50 trees, binning included"
        yield _race(setup, work, "lightgbm.dask", lambda: _fit(X, y, n_trees), peer)


def lightgbm_plain(setup: Setup) -> Iterator[Result]:
    """50 trees on 20M click rows, beside LightGBM on both cores."""
    n_trees, local = _count_trees(setup, 50), _on_client(setup, 20_000_000)
    peer = lightgbm.LGBMClassifier(n_estimators=n_trees, n_jobs=2, **_PEER)
    with local_client() as client:
        _fit(*_clicks(setup, 250_000), 2)
        X, y = in_memory(client, _clicks(setup, 20_000_000))
        work = "clicks, 20M rows: 50 trees, binning included"
        yield _race(setup, work, "LightGBM", lambda: _fit(X, y, n_trees), lambda: peer.fit(*local))


def spark_trees(setup: Setup) -> Iterator[Result]:
    """A tree on 2M click rows, beside Spark's GBTClassifier."""
    with local_client() as client:
        X, y = in_memory(client, _clicks(setup, 2_000_000))
        _fit(X, y, 2)
        n_trees = _count_trees(setup, 10)
        (ours,) = setup.race(lambda: _fit(X, y, n_trees))
    rows, labels = _on_client(setup, 2_000_000)
    path = setup.scratch / "clicks.parquet"
    pd.DataFrame(rows).add_prefix("x").assign(label=labels).to_parquet(path, row_group_size=125_000)
    ours, theirs = ours / n_trees, tree_seconds(path, n_trees)
    yield Result(
        "clicks, 2M rows: a tree, as a tenth of a fit of 10",
        f"{ours * 1000:.0f} ms; Spark {theirs:.1f} s: {theirs / ours:.0f} times faster",
        "25 times faster",
        theirs >= 25 * ours,
    )


def _bytes_written() -> int:
    return int(psutil.Process().io_counters().write_bytes)


def trees_on_disk(setup: Setup) -> Iterator[Result]:
    """60M lazy click rows on two workers of 1 GB, beside the same with ample memory."""
    reports, n_trees = [], _count_trees(setup, 10)
    for memory_limit in ("auto", "1GB"):
        with local_client(memory_limit=memory_limit) as client:
            workers, before = set(client.nthreads()), sum(client.run(_bytes_written).values())
            reports.append(_fit(*_clicks(setup, 60_000_000), n_trees).report_)
            written = sum(client.run(_bytes_written).values()) - before
            n_restarts = len(workers - set(client.nthreads()))
    ample, small = (report.rounds["seconds"].median() for report in reports)
    yield Result(
        "clicks, 60M rows (9.4 GB), lazy, on two workers of 1 GB",
        f"{n_restarts} restarts; {reports[1].data_bytes / 1e9:.2f} GB in {reports[1].n_shards} "
        f"shards, at most, and {written / 1e9:.2f} GB written; loaded in "
        f"{reports[1].load_seconds:.0f} s; a tree {small:.1f} s, and {ample:.1f} s in memory: "
        f"{small / ample:.2f} times",
        "no restart; written once; at most 2 times",
        not n_restarts and written <= reports[1].data_bytes and small <= 2 * ample,
    )


def click_pipeline(setup: Setup) -> Iterator[Result]:
    """The click pipeline on 5M rows of raw text, on two workers of 1 GB."""
    click_logs.write(path := setup.scratch / "day_0", setup.scaled(5_000_000))
    output = setup.scratch / "clicks"
    flags = [str(path), "--n-estimators", str(_count_trees(setup, 200)), "--output", str(output)]
    with local_client(memory_limit="1GB") as client:
        workers = set(client.nthreads())
        click_through.main([*flags, "--scheduler", client.scheduler.address])
        n_restarts = len(workers - set(client.nthreads()))
    record = json.loads((output / "record.json").read_text())
    scores = record["scores"]
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in record["seconds"].items())
    yield Result(
        f"the click pipeline on 5M rows of text ({path.stat().st_size / 1e9:.1f} GB), on two "
        "workers of 1 GB",
        f"{stages}; {scores['trees']} trees, AUC {scores['auc']:.4f}; {n_restarts} restarts",
        "finishes",
        True,
    )


def many_trees(setup: Setup) -> Iterator[Result]:
    """Time, memory and tasks over 500 rounds."""
    with local_client() as client:
        X, y = in_memory(client, _clicks(setup, 2_000_000))
        _fit(X, y, 2)
        n_rounds = max(10, setup.scaled(500))
        work = "clicks, 2M rows, 500 rounds: the first 50, then the last"
        yield flatness(work, client, lambda sample: _fit(X, y, n_rounds, callback=sample))


def tree_prediction(setup: Setup) -> Iterator[Result]:
    """Predicting 1M rows in memory with 100 trees."""
    (X, y), n_trees = _on_client(setup, 1_000_000), _count_trees(setup, 100)
    some = slice(len(y) // 4)
    ours = _fit(X[some], y[some], n_trees)
    peer = lightgbm.LGBMClassifier(n_estimators=n_trees, n_jobs=2, **_PEER).fit(X[some], y[some])
    ours.predict_proba(X[some])
    own, theirs = setup.race(lambda: ours.predict_proba(X), lambda: peer.predict_proba(X))
    yield Result(
        "predicting 1M click rows with 100 trees, on two threads",
        f"{own:.2f} s; LightGBM {theirs:.2f} s: {own / theirs:.2f} times its time",
        "no slower",
        own <= theirs,
    )
