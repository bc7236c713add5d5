"""The workloads of the scaling benchmark."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask
import dask.dataframe as dd
from dask.distributed import futures_of, wait

import dasktrain as dt
from pipelines.benchmarks import click_logs, words
from pipelines.benchmarks.harness import Setup

_TEXT_COPIES = 4
_LOG_ROWS = 8_000_000


def get_final_loss(model: Any, setup: Setup) -> float:
    return float(model.report_.rounds["loss"].iloc[-1])


def score_analogies(model: Any, setup: Setup) -> float:
    return model.score_analogies(words.text_files(setup)[1], n_words=30_000).score


@dataclass(frozen=True)
class Workload:
    """``fit(*make_data(setup), n_shards=..., callback=...)`` is the work that is timed.

    ``compute_quality`` is not timed. It shows whether parallelism changed the result.
    """

    description: str
    make_data: Callable[[Setup], tuple[Any, ...]]
    fit: Callable[..., Any]
    compute_quality: Callable[[Any, Setup], float] = get_final_loss

    @property
    def warm_up_scale(self) -> float:
        """A small scale that runs the same kernels. Wide models must be partitioned at it."""
        return 0.04 if self.make_data is make_wide else 0.002


def make_clicks(setup: Setup) -> tuple[Any, ...]:
    return dt.make_clicks(setup.scaled(20_000_000), n_chunks=max(16, setup.scaled(160)))


def make_wide(setup: Setup) -> tuple[Any, ...]:
    return setup.wide(8_000_000, n_chunks=max(16, setup.scaled(128)))


def make_ratings(setup: Setup) -> tuple[Any, ...]:
    sizes = map(setup.scaled, (40_000_000, 400_000, 50_000))
    table = dt.make_ratings(*sizes, n_chunks=max(16, setup.scaled(80)))
    return (table[["user", "item", "rating"]],)


def make_edges(setup: Setup) -> tuple[Any, ...]:
    sizes = map(setup.scaled, (100_000_000, 5_000_000))
    return (dt.make_web(*sizes, n_chunks=max(16, setup.scaled(200))),)


def write_corpus(setup: Setup) -> tuple[Any, ...]:
    path = setup.scratch / "copies.txt"
    if not path.exists():
        path.write_bytes((words.text_files(setup)[0].read_bytes() + b"\n") * _TEXT_COPIES)
    return (path,)


def fit_estimator(
    class_name: str, params: dict[str, Any], *data: Any, n_shards: int | None = None, **options: Any
) -> Any:
    common = {"n_shards": n_shards, "random_state": 0, "device": "cpu", "verbose": False}
    return getattr(dt, class_name)(**params, **common).fit(*data, **options)


def fit_als(table: Any, **options: Any) -> Any:
    objective = {"n_factors": 64, "implicit": True, "alpha": 10.0, "regularization": 10.0}
    params = {**objective, "max_iter": 10, "tol": None}
    return fit_estimator("ALS", params, table[["user", "item"]], table["rating"], **options)


def run_pagerank(edges: Any, n_shards: int | None = None, callback: Any = None) -> Any:
    with dt.Graph.from_edges(edges["source"], edges["target"], n_shards=n_shards) as graph:
        dt.pagerank(graph, max_iter=30, tol=None, callback=callback)
    return graph


def write_click_log(setup: Setup) -> tuple[Any, ...]:
    path = setup.scratch / "clicks.tsv"
    if not path.exists():
        click_logs.write(path, setup.scaled(_LOG_ROWS))
    return (path,)


def make_click_frame(setup: Setup) -> tuple[Any, ...]:
    chunk_count = max(16, setup.scaled(_LOG_ROWS // click_logs.PARTITION_ROWS))
    n_rows = setup.scaled(_LOG_ROWS) // chunk_count
    make = functools.partial(click_logs.partition, n_rows=n_rows, labelled=True)
    return (dd.from_map(make, range(chunk_count)),)


def make_model_and_rows(setup: Setup) -> tuple[Any, ...]:
    model = dt.BoostedTreesClassifier(n_estimators=100, max_depth=6, random_state=0, verbose=False)
    return model.fit(*dt.make_clicks(max(100, setup.scaled(100_000)))), make_clicks(setup)[0]


def persist_and_wait(collection: Any) -> Any:
    (persisted,) = dask.persist(collection)
    if futures := futures_of(persisted):
        wait(futures)
    return persisted


def read_click_log(path: Any, **_: Any) -> Any:
    return persist_and_wait(dt.read_criteo(path))


def encode_categories(frame: Any, n_shards: int | None = None, **_: Any) -> Any:
    encoder = dt.TargetEncoder(min_frequency=10, random_state=0, n_shards=n_shards)
    return persist_and_wait(encoder.fit_transform(frame.drop(columns="label"), frame["label"]))


def predict_rows(model: Any, X: Any, **_: Any) -> Any:
    return persist_and_wait(model.decision_function(X))


def bind_estimator(class_name: str, **params: Any) -> Callable[..., Any]:
    return functools.partial(fit_estimator, class_name, params)


_LOGISTIC = {"C": 0.1, "fit_intercept": False}
# The copies keep the vocabulary that one copy has at the default min_count of 5.
_MIN_COUNT = 5 * _TEXT_COPIES
_WORD2VEC = {**words.SETTINGS, "epochs": words.EPOCHS, "min_count": _MIN_COUNT}

WORKLOADS = {
    "trees": Workload(
        "clicks, 20M rows: 20 trees of depth 6",
        make_clicks,
        bind_estimator("BoostedTreesClassifier", n_estimators=20, max_depth=6),
    ),
    "lbfgs": Workload(
        "wide, 8M rows: L-BFGS, 10 iterations",
        make_wide,
        bind_estimator("LogisticRegression", solver="lbfgs", max_iter=10, tol=None, **_LOGISTIC),
    ),
    "auto": Workload(
        'wide, 8M rows: `solver="auto"` to `tol=1e-3`',
        make_wide,
        bind_estimator("LogisticRegression", solver="auto", tol=1e-3, **_LOGISTIC),
    ),
    "sgd": Workload(
        "wide, 8M rows: SGD, 20 steps at `batch_fraction=0.25`",
        make_wide,
        bind_estimator("SGDClassifier", max_steps=20, batch_fraction=0.25, tol=None),
    ),
    "als": Workload("ratings, 40M draws: ALS, rank 64, 10 iterations", make_ratings, fit_als),
    "pagerank": Workload(
        "web, 100M edges: loading and 30 rounds of PageRank", make_edges, run_pagerank
    ),
    "skipgram": Workload(
        "text, four copies: skip-gram",
        write_corpus,
        bind_estimator("Word2Vec", algorithm="skipgram", **_WORD2VEC),
        score_analogies,
    ),
    "cbow": Workload(
        "text, four copies: CBOW",
        write_corpus,
        bind_estimator("Word2Vec", algorithm="cbow", **_WORD2VEC),
        score_analogies,
    ),
    "glove": Workload(
        "text, four copies: GloVe",
        write_corpus,
        bind_estimator("GloVe", min_count=_MIN_COUNT),
        score_analogies,
    ),
    "read": Workload(
        "click logs, 8M rows: `read_criteo`, persisted",
        write_click_log,
        read_click_log,
        lambda frame, _: float(frame["label"].mean().compute()),
    ),
    "encode": Workload(
        "click logs, 8M rows: `TargetEncoder.fit_transform`, persisted",
        make_click_frame,
        encode_categories,
        lambda frame, _: float(frame["C26"].mean().compute()),
    ),
    "predict": Workload(
        "clicks, 20M rows: predicting with 100 trees, persisted",
        make_model_and_rows,
        predict_rows,
        lambda margins, _: float(margins.mean().compute()),
    ),
}
