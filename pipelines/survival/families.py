"""A fit of each family on lazy, generated input, with a test of whether two gave the same model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

import dasktrain as dt

_LINE_TOKENS = 20


@dataclass(frozen=True)
class Trained:
    """``values`` are all that the model learnt. A graph's algorithm has no ``model``."""

    model: Any
    report: dt.Report
    values: np.ndarray
    #: What a graph's loading moved, before its algorithm began.
    load_bytes: int = 0


@dataclass(frozen=True)
class Family:
    """``train(n_rows, n_rounds, callback=..., checkpoint_dir=...)`` runs every round."""

    train: Callable[..., Trained]
    #: The rows that take about a second, and the bytes of input in each.
    n_rows: int
    row_bytes: int
    #: How far the values may differ, as a share of the largest.
    tolerance: float = 0.0

    def agrees(self, one: Trained, other: Trained) -> bool:
        if one.values.shape != other.values.shape:
            return False
        if not self.tolerance:
            return one.values.tobytes() == other.values.tobytes()
        largest = np.abs(other.values).max()
        return bool(np.abs(one.values - other.values).max() <= self.tolerance * largest)


def _count_chunks(n_rows: int, chunk_rows: int) -> int:
    return max(4, n_rows // chunk_rows)


def _wide(n_rows: int) -> Any:
    return dt.make_wide(n_rows, min(1_000_000, 4 * n_rows), n_chunks=_count_chunks(n_rows, 62_500))


def _sgd(n_rows: int, n_rounds: int, callback: Any = None, **options: Any) -> Trained:
    model = dt.SGDClassifier(batch_fraction=0.2, max_steps=n_rounds, tol=None, random_state=0)
    model.set_params(**options).fit(*_wide(n_rows), callback=callback)
    return Trained(model, model.report_, np.append(model.coef_, model.intercept_))


def _logistic(n_rows: int, n_rounds: int, callback: Any = None, **options: Any) -> Trained:
    model = dt.LogisticRegression(solver="lbfgs", max_iter=n_rounds, tol=None, **options)
    model.fit(*_wide(n_rows), callback=callback)
    return Trained(model, model.report_, np.append(model.coef_, model.intercept_))


def _trees(n_rows: int, n_rounds: int, callback: Any = None, **options: Any) -> Trained:
    model = dt.BoostedTreesClassifier(n_estimators=n_rounds, max_depth=3, subsample=0.9, **options)
    rows = dt.make_clicks(n_rows, n_chunks=_count_chunks(n_rows, 125_000))
    model.set_params(random_state=0).fit(*rows, callback=callback)
    return Trained(model, model.report_, model.nodes_)


def _lines(n_words: int, n_lines: int, seed: int) -> pd.Series:
    """Words of six letters, whose ranks are log-uniform."""
    ranks = n_words ** np.random.default_rng(seed).random(n_lines * _LINE_TOKENS)
    words = pa.array([f"w{rank:05}" for rank in range(n_words + 1)]).take(ranks.astype(np.int32))
    lines = pc.binary_join(
        pa.FixedSizeListArray.from_arrays(words, _LINE_TOKENS).cast(pa.list_(pa.string())), " "
    )
    return pd.Series(lines, dtype="string[pyarrow]", name="text")


def _words(make: Any, n_rows: int, n_rounds: int, callback: Any = None, **options: Any) -> Trained:
    n_chunks, n_words = _count_chunks(n_rows, 500_000), min(20_000, max(100, n_rows // 50))
    lines = functools.partial(_lines, n_words, -(-n_rows // n_chunks // _LINE_TOKENS))
    corpus = dd.from_map(lines, range(n_chunks), meta=_lines(1, 1, 0)[:0])
    model = make(vector_size=50, window=5, epochs=n_rounds, random_state=0, **options)
    model.fit(corpus, callback=callback)
    return Trained(model, model.report_, model.vectors_)


def _als(n_rows: int, n_rounds: int, callback: Any = None, **options: Any) -> Trained:
    n_users = min(100_000, max(50, n_rows // 20))
    table = dt.make_ratings(n_rows, n_users, n_users // 5, n_chunks=_count_chunks(n_rows, 500_000))
    model = dt.ALS(implicit=True, max_iter=n_rounds, tol=None, random_state=0, **options)
    model.fit(table[["user", "item"]], table["rating"], callback=callback)
    return Trained(model, model.report_, np.vstack([model.user_factors_, model.item_factors_]))


def _pagerank(n_rows: int, n_rounds: int, **options: Any) -> Trained:
    n_vertices = min(2_000_000, max(10, n_rows // 10))
    edges = dt.make_web(n_rows, n_vertices, n_chunks=_count_chunks(n_rows, 500_000))
    with dt.Graph.from_edges(edges["source"], edges["target"]) as graph:
        # With so little damping, a round that was lost or repeated would show.
        ranks = dt.pagerank(graph, 0.99, max_iter=n_rounds, tol=None, **options)
        return Trained(None, graph.report_, ranks.to_numpy(), graph.load_bytes)


# Only the order of sums may differ: of float64 for linear models and graphs, and float32 for ALS.
# SGD exchanges its sums as float32 on wide data.
FAMILIES = {
    "sgd": Family(_sgd, 100_000, 250, 1e-5),
    "logistic": Family(_logistic, 100_000, 250, 1e-7),
    "trees": Family(_trees, 100_000, 157),
    "word2vec": Family(functools.partial(_words, dt.Word2Vec), 200_000, 7),
    "glove": Family(functools.partial(_words, dt.GloVe), 200_000, 7),
    "als": Family(_als, 300_000, 20, 1e-4),
    "pagerank": Family(_pagerank, 1_000_000, 16, 1e-10),
}
