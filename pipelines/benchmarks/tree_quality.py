"""Boosted trees' held-out loss beside LightGBM's, and what target encoding leaks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import metrics
from sklearn.datasets import load_svmlight_files
from sklearn.model_selection import train_test_split

import dasktrain as dt
from pipelines.benchmarks.harness import Result, Setup

FLIGHTS = Path(__file__).parents[2] / "data" / "flights.csv.gz"
#: Ours, then LightGBM's names for the same. The second pair is LightGBM's default.
SHAPES = {
    "depth 6": ({"max_depth": 6}, {"max_depth": 6, "num_leaves": 64}),
    "31 leaves": ({"max_leaves": 31}, {"num_leaves": 31}),
}


def _joined(folder: Path, names: tuple[str, str], **options: Any) -> pd.DataFrame:
    parts = [pd.read_csv(folder / name, header=None, **options) for name in names]
    return pd.concat(parts, ignore_index=True).add_prefix("x")


def _labelled(table: pd.DataFrame, label: str) -> tuple[pd.DataFrame, Any]:
    X = table.drop(columns=label)
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), table[label]


def _adult(folder: Path) -> tuple[Any, Any]:
    options = {"skipinitialspace": True, "na_values": "?", "comment": "|"}
    table = _joined(folder / "tabular/adult", ("adult.data.gz", "adult.test.gz"), **options)
    return _labelled(table.assign(x14=table["x14"].str.startswith(">")), "x14")


def _higgs(folder: Path) -> tuple[Any, Any]:
    names = ("binary.train.gz", "binary.test")
    return _labelled(_joined(folder / "tabular/higgs_lightgbm", names, sep="\t"), "x0")


def _housing(folder: Path) -> tuple[Any, Any]:
    table = pd.read_csv(folder / "tabular/california_housing/housing.csv.gz")
    return _labelled(table, "median_house_value")


def _criteo(folder: Path) -> tuple[Any, Any]:
    names, types = ("train.csv.gz", "dev.csv"), dict.fromkeys(range(14, 40), str)
    return _labelled(_joined(folder / "clicks/criteo_kaggle", names, sep="\t", dtype=types), "x0")


def _dna(folder: Path) -> tuple[Any, Any]:
    read = load_svmlight_files(
        [folder / "libsvm/dna" / name for name in ("dna.scale", "dna.scale.t")]
    )
    return scipy.sparse.vstack(read[::2], "csr"), np.concatenate(read[1::2])


def _flights(_: Any) -> tuple[Any, Any]:
    table = pd.read_csv(FLIGHTS, usecols=["month", "hour", "carrier", "dest", "arr_delay"]).dropna()
    return _labelled(table.assign(arr_delay=table["arr_delay"] > 15), "arr_delay")


SETS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "adult": _adult,
    "higgs_lightgbm": _higgs,
    "california_housing": _housing,
    "criteo_kaggle": _criteo,
    "dna": _dna,
}


def held_out_losses(X: Any, y: Any, shape: str, seed: int, n_trees: int = 100) -> list[float]:
    """Return our loss and LightGBM's on a fifth of the rows: log loss, or mean squared error."""
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=seed)
    kind = "Classifier" if len(np.unique(y)) <= 3 else "Regressor"
    own, peer = SHAPES[shape]
    models = [
        getattr(dt, f"BoostedTrees{kind}")(n_estimators=n_trees, n_shards=1, **own).fit(X, y),
        getattr(lightgbm, f"LGBM{kind}")(n_estimators=n_trees, n_jobs=1, verbose=-1, **peer).fit(
            X, y
        ),
    ]
    if kind == "Classifier":
        return [metrics.log_loss(y_test, model.predict_proba(X_test)) for model in models]
    return [metrics.mean_squared_error(y_test, model.predict(X_test)) for model in models]


def tree_losses(setup: Setup) -> Iterator[Result]:
    """Held-out loss beside LightGBM's, as the mean over five splits."""
    for name, load in (SETS if setup.datasets else {"flights": _flights}).items():
        (X, y), ratios, texts = load(setup.datasets), [], []
        for shape in SHAPES:
            seeds, n_trees = range(setup.scaled(5)), setup.scaled(100)
            own, peer = np.mean([held_out_losses(X, y, shape, s, n_trees) for s in seeds], axis=0)
            ratios.append(own / peer)
            texts.append(f"{shape}: {own:.5g}; LightGBM {peer:.5g}: {own / peer - 1:+.2%}")
        yield Result(f"{name}: held-out loss", ". ".join(texts), "within 1%", max(ratios) <= 1.01)


def unique_ids(setup: Setup) -> Iterator[Result]:
    """Trees on a target-encoded column of unique ids."""
    n_rows = setup.scaled(1_000_000)
    ids = pd.DataFrame({"id": np.arange(2 * n_rows)})
    y = np.random.default_rng(0).random(2 * n_rows) < 0.25
    encoder = dt.TargetEncoder(random_state=0)
    halves = encoder.fit_transform(ids[:n_rows], y[:n_rows]), encoder.transform(ids[n_rows:])
    model = dt.BoostedTreesClassifier(n_estimators=setup.scaled(100)).fit(halves[0], y[:n_rows])
    aucs = [
        dt.roc_auc_score(labels, model.decision_function(rows))
        for rows, labels in zip(halves, np.split(y, 2), strict=True)
    ]
    yield Result(
        "100 trees on 1M unique ids, target-encoded",
        f"AUC {aucs[0]:.4f} on the training rows, and {aucs[1]:.4f} on held-out ones",
        "0.5",
        max(abs(auc - 0.5) for auc in aucs) < 0.003,
    )
