"""The batch solvers' speed: on wide data beside LIBLINEAR, and on dense beside scikit-learn."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
from sklearn.linear_model import LogisticRegression

import dasktrain as dt
from pipelines.benchmarks.harness import PeakMemory, Result, Setup, in_memory, seconds
from pipelines.benchmarks.optima import objective
from pipelines.benchmarks.sklearn_peer import to_scipy
from pipelines.local import local_client

_WIDE: dict[str, Any] = {"C": 0.1, "fit_intercept": False}


def _fewest_rounds(
    X: Any, y: Any, gaps: list[float], **params: Any
) -> tuple[float, list[int], Any]:
    """Return the optimum, the rounds that first come within each gap of it, and the report."""
    report = dt.LogisticRegression(tol=1e-7, **params).fit(X, y).report_
    losses = report.rounds["loss"]
    return (
        losses.min(),
        [int((losses <= losses.min() * (1 + g)).idxmax()) + 1 for g in gaps],
        report,
    )


def _ours(X: Any, y: Any, n_rounds: int, **params: Any) -> Callable[[], Any]:
    return functools.partial(dt.LogisticRegression(max_iter=n_rounds, tol=None, **params).fit, X, y)


def _theirs(X: Any, y: Any, n_rounds: int, **params: Any) -> Callable[[], Any]:
    def fit() -> Any:
        with warnings.catch_warnings(action="ignore"):  # it is stopped short on purpose
            model = LogisticRegression(max_iter=n_rounds, tol=1e-12, random_state=0, **params)
            return model.fit(X, y)

    return fit


def _their_fewest(X: Any, y: Any, goals: list[float], **params: Any) -> list[int]:
    """Return the fewest iterations with which a scikit-learn solver reaches each objective."""
    found: list[int] = []
    for n_rounds in itertools.count(1):
        value = objective(_theirs(X, y, n_rounds, **params)(), X, y)
        found += [n_rounds] * (sum(value <= goal for goal in goals) - len(found))
        if len(found) == len(goals):
            break
    return found


def liblinear(setup: Setup) -> Iterator[Result]:
    """Logistic regression on wide, beside LIBLINEAR's dual solver."""
    gaps, peer = [1e-3, 1e-5], {"solver": "liblinear", "dual": True, **_WIDE}
    with local_client() as client:
        X, y = in_memory(client, setup.wide())
        rows, labels = to_scipy(X).astype(np.float64), y.compute().copy()
        best, rounds, report = _fewest_rounds(X, y, gaps, **_WIDE)
        _, free_rounds, _ = _fewest_rounds(X, y, gaps, C=0.1)
        epochs = _their_fewest(rows, labels, [best * (1 + gap) for gap in gaps], **peer)
        for gap, n_rounds, n_free, n_epochs in zip(gaps, rounds, free_rounds, epochs, strict=True):
            runs = [_ours(X, y, n_rounds, **_WIDE), _theirs(rows, labels, n_epochs, **peer)]
            with PeakMemory() as peak:
                assert objective(runs[0](), rows, labels) <= best * (1 + gap)
            ours, theirs, free = setup.race(*runs, _ours(X, y, n_free, C=0.1))
            yield Result(
                f"wide, 1M rows, no intercept: within {gap:.0e} of the optimum",
                f"{ours:.1f} s, in {n_rounds} rounds; LIBLINEAR {theirs:.1f} s, in {n_epochs} "
                f"epochs: {ours / theirs:.2f} times its time. Peak {peak.gigabytes:.1f} GB",
                "no later",
                ours <= theirs,
            )
            yield Result(
                "the same with an intercept",
                f"{free:.1f} s, in {n_free} rounds: {free / ours:.2f} times the time without",
                "at most 2 times",
                free <= 2 * ours,
            )
        default = dt.LogisticRegression(**_WIDE)
        with warnings.catch_warnings(action="ignore"):
            own = LogisticRegression(random_state=0, **peer)
            ours, theirs = setup.race(lambda: default.fit(X, y), lambda: own.fit(rows, labels))
    yield Result(
        "the same, each stopping by itself on its default `tol`",
        f"{ours:.1f} s, by {report.solver.partition(',')[0]}, ending "
        f"{objective(default, rows, labels) / best - 1:.0e} above the optimum; LIBLINEAR "
        f"{theirs:.1f} s",
        "none",
        True,
    )


def many_shards(setup: Setup) -> Iterator[Result]:
    """The same problem on 8 and 32 shards."""
    with local_client() as client:
        X, y = in_memory(client, setup.wide())
        for n_shards in (8, 32):
            report = dt.LogisticRegression(n_shards=n_shards, **_WIDE).fit(X, y).report_
            rounds = report.rounds
            yield Result(
                f"wide, 1M rows, no intercept, on {n_shards} shards and the default `tol`",
                f"a gap of {rounds['gap'].iloc[-1]:.0e} after {len(rounds)} rounds, by "
                f"{report.solver}; {rounds['bytes_moved'].sum() / 1e9:.2f} GB moved; "
                f"{report.seconds:.0f} s",
                "converges",
                rounds["gap"].iloc[-1] <= 1e-4,
            )


def full_size_gap(setup: Setup) -> Iterator[Result]:
    """Logistic regression on wide at full size, once."""
    with local_client() as client, PeakMemory() as peak:
        X, y = in_memory(client, setup.wide(20_000_000, n_chunks=max(8, setup.scaled(256))))
        report = dt.LogisticRegression(tol=1e-3, **_WIDE).fit(X, y).report_
    gap = report.rounds["gap"].iloc[-1]
    yield Result(
        "wide, full size, no intercept",
        f"a duality gap of {gap:.1e} after {len(report.rounds)} rounds, by {report.solver}, in "
        f"{report.seconds:.0f} s. Peak {peak.gigabytes:.1f} GB, the input included",
        "1e-3, in under 20 GB",
        gap <= 1e-3 and peak.gigabytes < 20,
    )


def _dense_rows(n_rows: int) -> tuple[da.Array, da.Array]:
    rng = da.random.default_rng(0)
    X = rng.normal(size=(n_rows, 100), chunks=(-(-n_rows // 16), 100))
    raw = X @ np.random.default_rng(1).normal(0, 0.3, 100) + 0.5
    return X, (raw + rng.logistic(size=n_rows, chunks=X.chunks[:1]) > 0).astype(float)


def dense(setup: Setup) -> Iterator[Result]:
    """Logistic regression on 1M x 100, beside scikit-learn's solvers and dask-ml's."""
    with local_client() as client:
        X, y = in_memory(client, _dense_rows(setup.scaled(1_000_000)))
        # Copies, as arrays from the network are unaligned, which makes BLAS seven times slower.
        rows, labels = X.compute().copy(), y.compute().copy()
        best, (n_rounds,), _ = _fewest_rounds(X, y, [1e-4])
        peers = {}
        for solver in ("lbfgs", "newton-cholesky", "newton-cg"):
            (n_iter,) = _their_fewest(rows, labels, [best * (1 + 1e-4)], C=1.0, solver=solver)
            peers[solver] = _theirs(rows, labels, n_iter, solver=solver)
        fit = _ours(X, y, n_rounds)
        with PeakMemory() as peak:
            assert objective(fit(), rows, labels) <= best * (1 + 1e-4)
        ours, *times = setup.race(fit, *peers.values())
        theirs, solver = min(zip(times, peers, strict=True))
        yield Result(
            "dense, 1M x 100: within 1e-4 of the optimum",
            f"{ours:.2f} s, in {n_rounds} rounds; scikit-learn's {solver} {theirs:.2f} s: "
            f"{ours / theirs:.2f} times its time. Peak {peak.gigabytes:.1f} GB",
            "no slower",
            ours <= theirs,
        )
        if importlib.util.find_spec("dask_ml"):
            yield _beside_dask_ml(setup, (X, y), (rows, labels), best, fit)


def _beside_dask_ml(setup: Setup, lazy: Any, local: Any, best: float, fit: Any) -> Result:
    from dask_ml.linear_model import LogisticRegression as Peer

    def reaches(model: Any) -> bool:
        plain = dt.LogisticRegression()
        plain.coef_, plain.intercept_ = model.coef_, model.intercept_
        return objective(plain, *local) <= best * (1 + 1e-4)

    found = []
    for solver in ("admm", "lbfgs", "newton"):
        for n_iter in range(1, 13):
            model = Peer(solver=solver, max_iter=n_iter, tol=1e-12)
            spent = seconds(run := functools.partial(model.fit, *lazy))
            if reaches(model):
                found.append((spent, solver, run))
            if reaches(model) or (found and spent > min(each[0] for each in found)):
                break
    _, solver, run = min(found, key=lambda each: each[0])
    ours, theirs = setup.race(fit, run)
    return Result(
        "the same, beside dask-ml's fastest solver",
        f"{ours:.2f} s; dask-ml's {solver} {theirs:.1f} s: {theirs / ours:.1f} times faster",
        "10 times faster",
        theirs >= 10 * ours,
    )
