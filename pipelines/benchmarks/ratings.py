"""ALS: its speed and quality beside those of implicit and Spark, and how it scales."""

from __future__ import annotations

import functools
import gzip
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from dask.distributed import Client
from scipy.sparse.linalg import lsqr
from threadpoolctl import threadpool_limits

import dasktrain as dt
from pipelines.benchmarks import spark_peer
from pipelines.benchmarks.harness import PeakMemory, Result, Setup, flatness, in_memory, seconds
from pipelines.local import local_client
from pipelines.recommender import PAIR, ratings_of

_RANK, _ALPHA, _PENALTY, _ITERATIONS = 64, 10.0, 10.0, 10


def _draws(setup: Setup, times: int = 1) -> Any:
    sizes = (5_000_000 * times, 100_000, 20_000)
    return dt.make_ratings(*map(setup.scaled, sizes))[[*PAIR, "rating"]]


def _ours(table: Any, n_iter: int = _ITERATIONS, callback: Any = None, **more: Any) -> Any:
    more = {"alpha": _ALPHA, "regularization": _PENALTY, "random_state": 0, **more}
    model = dt.ALS(_RANK, implicit=True, max_iter=n_iter, tol=None, **more)
    return model.fit(table[PAIR], ratings_of(table), callback=callback)


def _resident(client: Client, setup: Setup, times: int = 1) -> Any:
    """Return the ratings in the workers' memory, with the kernels loaded."""
    (table,) = in_memory(client, [_draws(setup, times)])
    _ours(table.partitions[:1], 1)
    return table


def confidences(table: pd.DataFrame, alpha: float) -> Any:
    """Return the matrix that gives implicit our objective. The ids must count from 0."""
    values = (
        table["rating"].to_numpy(np.float32) if "rating" in table else np.ones(len(table), "f4")
    )
    matrix = scipy.sparse.csr_matrix((values, (table["user"], table["item"])))
    matrix.data = 1 + alpha * matrix.data
    return matrix


def fit_peer(matrix: Any, n_iter: int, penalty: float, seed: int = 0, **more: Any) -> Any:
    with threadpool_limits(1, "blas"):  # as implicit asks
        how = {"iterations": n_iter, "num_threads": 2, "random_state": seed}
        from implicit.cpu.als import AlternatingLeastSquares

        peer = AlternatingLeastSquares(_RANK, penalty, **how)
        peer.fit(matrix, show_progress=False, **more)
    return peer


def _peer_lists(peer: Any, matrix: Any) -> pd.DataFrame:
    users = np.arange(matrix.shape[0])
    with threadpool_limits(1, "blas"):
        items, _ = peer.recommend(users, matrix, N=10)
    return pd.DataFrame({"user": users.repeat(10), "item": items.ravel()})


def als(setup: Setup) -> Iterator[Result]:
    """An iteration on the ratings workload, and the top 10 for every user, beside implicit."""
    with local_client() as client:
        table = _resident(client, setup)
        rows = table.compute()
        matrix, models, laps = confidences(rows, _ALPHA), {}, ([], [])  # type: Any, Any, Any

        def ours() -> None:
            models["ours"] = _ours(table, callback=lambda record: laps[0].append(record.seconds))

        def theirs() -> None:
            note = lambda _, took, __: laps[1].append(took)  # noqa: E731
            models["peer"] = fit_peer(matrix, _ITERATIONS, _PENALTY, callback=note)

        with PeakMemory() as peak:
            own, other = setup.race(ours, theirs)
        lap, other_lap = map(statistics.median, laps)
        yield Result(
            "ratings, rank 64: an iteration, and a whole fit of 10",
            f"{lap * 1000:.0f} ms and {own:.2f} s; implicit {other_lap * 1000:.0f} ms and "
            f"{other:.2f} s: {lap / other_lap:.2f} and {own / other:.2f} times its time. "
            f"Peak {peak.gigabytes:.1f} GB for both",
            "no slower",
            lap <= other_lap,
        )
        recommend = functools.partial(models["ours"].recommend, k=10)
        recommend(exclude=table[PAIR].partitions[:1]).compute()
        lazy, local, other = setup.race(
            lambda: recommend(exclude=table[PAIR]).compute(),
            lambda: recommend(exclude=rows[PAIR]),
            lambda: _peer_lists(models["peer"], matrix),
        )
    yield Result(
        "the top 10 for all 100,000 users, less the pairs seen",
        f"{lazy:.2f} s on the cluster, and {local:.2f} s on threads; implicit {other:.2f} s: "
        f"{lazy / other:.2f} and {local / other:.2f} times its time",
        "no slower",
        max(lazy, local) <= other,
    )


def spark_als(setup: Setup) -> Iterator[Result]:
    """An iteration on the ratings workload, beside Spark's."""
    with local_client() as client:
        table = _resident(client, setup)
        (ours,) = setup.race(lambda: _ours(table))
        table.compute().to_parquet(path := setup.scratch / "ratings.parquet", index=False)
    settings: dict[str, Any] = {"rank": _RANK, "implicitPrefs": True, "alpha": _ALPHA}
    ours, theirs = ours / _ITERATIONS, spark_peer.als_seconds(path, _ITERATIONS, **settings)
    yield Result(
        "ratings, rank 64: an iteration, as a tenth of a fit of 10",
        f"{ours * 1000:.0f} ms; Spark {theirs:.1f} s: {theirs / ours:.0f} times faster",
        "10 times faster",
        theirs >= 10 * ours,
    )


def many_ratings(setup: Setup) -> Iterator[Result]:
    """Ten times the draws, with ample memory and on two workers of 1 GB."""
    with local_client() as client:
        few, many = (_resident(client, setup, times) for times in (1, 10))
        short, long = setup.race(lambda: _ours(few), lambda: _ours(many))
    with local_client(memory_limit="1GB") as client:
        workers, small = set(client.nthreads()), _ours(_draws(setup, 10)).report_
        n_restarts = len(workers - set(client.nthreads()))
    yield Result(
        "ratings, 50M draws: a fit of 10 iterations",
        f"{long:.1f} s: {long / short:.1f} times the time. Lazy, on two workers of 1 GB, "
        f"{small.seconds:.0f} s, {small.n_shards} shards, {small.spilled_bytes / 1e9:.2f} GB on "
        f"disk, {n_restarts} restarts",
        "at most 11 times; finishes",
        long <= 11 * short and not n_restarts,
    )


def many_iterations(setup: Setup) -> Iterator[Result]:
    """Time, memory and tasks over 200 iterations."""
    with local_client() as client:
        table, n_iter = _resident(client, setup), max(10, setup.scaled(200))
        work = "ratings, 200 iterations: the first 20, then the last"
        yield flatness(work, client, lambda sample: _ours(table, n_iter, sample))


def read_citeulike(setup: Setup) -> pd.DataFrame:
    """A line is a count, and then a user's items. With no data sets, generated pairs stand in."""
    if setup.datasets is None:
        return dt.make_ratings(10_000, 300, 200)[PAIR].compute().drop_duplicates()
    with gzip.open(setup.datasets / "ratings/citeulike_a/users.dat.gz", "rt") as lines:
        pairs = [(user, int(item)) for user, line in enumerate(lines) for item in line.split()[1:]]
    return pd.DataFrame(pairs, columns=PAIR)


def citeulike(setup: Setup) -> Iterator[Result]:
    """NDCG at 10 on citeulike_a, beside implicit's on the same objective."""
    table = read_citeulike(setup)
    for alpha, penalty in [(10.0, 10.0), (40.0, 100.0), (1.0, 0.01)]:
        found = []
        for seed in range(setup.repeats):
            train, test = dt.split_by_user(table, random_state=seed)
            model = _ours(train, 15, alpha=alpha, regularization=penalty, random_state=seed)
            matrix = confidences(train, alpha)
            lists = [model.recommend(exclude=train)]
            lists.append(_peer_lists(fit_peer(matrix, 15, penalty, seed), matrix))
            found.append([dt.ranking_scores(test, each)["ndcg"] for each in lists])
        ours, theirs = np.mean(found, axis=0)
        yield Result(
            f"citeulike_a, NDCG at 10: `alpha={alpha:g}`, `regularization={penalty:g}`",
            f"{ours:.4f}; implicit {theirs:.4f}: {ours / theirs - 1:+.1%}",
            "within 2%",
            ours >= 0.98 * theirs,
        )


def biases_alone(train: pd.DataFrame, test: pd.DataFrame, penalty: float) -> np.ndarray:
    """Predict by ridge regression on the user and the item, which must count from 0."""
    both, mean = pd.concat([train, test]), train["rating"].mean()
    rows, ones = np.arange(len(both)), np.ones(len(both))
    design = scipy.sparse.hstack([scipy.sparse.csr_array((ones, (rows, both[c]))) for c in PAIR])
    biases = lsqr(design[: len(train)], train["rating"] - mean, damp=penalty**0.5)[0]
    return mean + design[len(train) :] @ biases


def read_movietweetings(setup: Setup) -> pd.DataFrame:
    """The ids are renumbered, as Spark takes only integers."""
    table = dt.make_ratings(10_000, 300, 200)
    if setup.datasets is not None:
        table = dt.read_ratings(setup.datasets / "ratings/movietweetings_100k/ratings.dat.gz")
    table = table[[*PAIR, "rating"]].compute()
    return table.assign(**{name: pd.factorize(table[name])[0] for name in PAIR})


def spark_ratings(setup: Setup) -> Iterator[Result]:
    """RMSE on movietweetings_100k, on default settings, beside Spark's and that of biases alone."""
    train, test = dt.train_test_split(read_movietweetings(setup), test_size=0.2, random_state=0)
    model = dt.ALS(random_state=0)
    took = seconds(lambda: model.fit(train[PAIR], train["rating"]))
    test = test.assign(ours=model.predict(test[PAIR]))
    error = functools.partial(dt.root_mean_squared_error, test["rating"])
    plain = min(error(biases_alone(train, test, penalty)) for penalty in (1, 2, 3, 5, 10, 25))
    ours = error(test["ours"])
    yield Result(
        "movietweetings_100k, default settings: RMSE",
        f"{ours:.4f}, in {model.n_iter_} iterations and {took:.1f} s; biases alone {plain:.4f}",
        "no worse",
        ours <= plain,
    )
    paths = [setup.scratch / f"{name}.parquet" for name in ("train", "test")]
    for rows, path in zip((train, test), paths, strict=True):
        rows.to_parquet(path, index=False)
    grid = list(itertools.product((2, 10, 50), (0.05, 0.1, 0.2, 0.3, 0.5)))[: setup.scaled(15)]
    known = [table.dropna() for table in spark_peer.als_predictions(paths[0], paths[1], grid)]
    errors = [dt.root_mean_squared_error(each["rating"], each["prediction"]) for each in known]
    ours, best = dt.root_mean_squared_error(known[0]["rating"], known[0]["ours"]), np.argmin(errors)
    yield Result(
        "the same, on the held-out rows whose user and item Spark knows",
        f"{ours:.4f}; Spark {errors[best]:.4f}, at rank and `regParam` {grid[best]}",
        "no worse",
        ours <= errors[best],
    )
