"""How close the linear models get: to their optima, and to scikit-learn on raw files."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import feature_extraction, linear_model, metrics
from sklearn.base import clone
from sklearn.datasets import load_svmlight_file
from sklearn.pipeline import make_pipeline

import dasktrain as dt
from pipelines.benchmarks.harness import Result, Setup
from pipelines.benchmarks.optima import objective, optimum
from pipelines.benchmarks.overheads import SAMPLE, training_files

CLASSIFIERS = [
    dt.LogisticRegression(),
    dt.LogisticRegression(l1_ratio=0.5),
    dt.LogisticRegression(l1_ratio=1),
    dt.LinearSVC(),
    dt.LinearSVC(l1_ratio=1),
    dt.LinearSVC(loss="hinge"),
]
REGRESSORS = [
    dt.LinearRegression(),
    dt.Ridge(),
    dt.ElasticNet(0.001),
    dt.ElasticNet(0.001, l1_ratio=1),
    dt.PoissonRegressor(),
    dt.PoissonRegressor(alpha=0.001, l1_ratio=0.5),
]
SOLVERS = ("auto", "owlqn", "newton", "admm", "dual")


def optima(setup: Setup) -> Iterator[Result]:
    """Every linear model and solver, against an independent optimum."""
    sets = [(path, CLASSIFIERS) for path in training_files(setup)]
    if setup.datasets:
        sets.append((setup.datasets / "libsvm/abalone/abalone_8d_train.libsvm", REGRESSORS))
    for path, models in sets:
        X, y = load_svmlight_file(path)
        rows = slice(None, None, round(1 / setup.scale))
        X, y, gaps, n_warned = X[rows], y[rows], [], 0
        for model in models[: max(1, round(len(models) * setup.scale))]:
            best = optimum(model, X, y)
            for solver in ("dual",) if getattr(model, "loss", "") == "hinge" else SOLVERS:
                usual = clone(model).set_params(solver=solver)
                tight = clone(usual).set_params(tol=1e-6, max_iter=5000)
                with warnings.catch_warnings(record=True, action="always") as caught:
                    usual.fit(X, y)
                with warnings.catch_warnings(action="ignore"):
                    tight.fit(X, y)
                gaps.append([objective(each, X, y) / best - 1 for each in (usual, tight)])
                n_warned += bool(caught)
        usual_gap, tight_gap = np.max(gaps, axis=0)
        yield Result(
            f"{len(gaps)} pairs of model and solver, {path.parent.name}",
            f"at worst {usual_gap:.1e} above the optimum on defaults, where {n_warned} warned; "
            f"{tight_gap:.1e} at `tol=1e-6`",
            "1e-4; 1e-6",
            usual_gap <= 1e-4 and tight_gap <= 1e-6,
        )


def logistic(setup: Setup) -> Iterator[Result]:
    """LogisticRegression at a tight tol, with no intercept."""
    X, y = load_svmlight_file(path := training_files(setup)[0])
    X, y = X[:: round(1 / setup.scale)], y[:: round(1 / setup.scale)]
    model = dt.LogisticRegression(fit_intercept=False, tol=1e-10).fit(X, y)
    value, best = objective(model, X, y), optimum(model, X, y)
    yield Result(
        f"`LogisticRegression` at `tol=1e-10`, no intercept, {path.parent.name}",
        f"objective {value:.5f}; SciPy's L-BFGS-B {best:.5f}",
        "within 1e-5",
        value / best - 1 <= 1e-5,
    )


def _held_out_losses(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> tuple[float, float]:
    """Each side is its steps before the model, then ``X``, ``y``, ``X_test`` and ``y_test``."""
    steps, X, y, X_test, y_test = ours
    pipeline = make_pipeline(*steps, dt.LogisticRegression()).fit(X, y)
    loss = dt.log_loss(y_test, pipeline.predict_proba(X_test))
    steps, X, y, X_test, y_test = theirs
    hashed = (preparation := make_pipeline(*steps)).fit_transform(X)
    used = np.unique(hashed.indices)  # the others' weights are 0, and would only slow it down
    solver = "newton-cholesky" if len(used) < 1000 else "newton-cg"
    model = linear_model.LogisticRegression(solver=solver, tol=1e-8, max_iter=1000)
    with warnings.catch_warnings(action="ignore"):  # its line search ends at rounding
        model.fit(hashed[:, used], y)
    found = model.predict_proba(preparation.transform(X_test)[:, used])
    return loss, metrics.log_loss(y_test, found)


def rounded(count: str | float) -> str:
    """Round a count towards zero, to two significant bits."""
    number = int(count)
    shift = max(0, abs(number).bit_length() - 2)
    return str((abs(number) >> shift << shift) * (1 if number > 0 else -1))


def click_dicts(table: pd.DataFrame) -> list[dict[str, str]]:
    """Prepare Criteo's rows for scikit-learn's hasher."""
    return [
        {name: rounded(cell) if name[0] == "I" and cell else cell for name, cell in row.items()}
        for row in table.to_dict("records")
    ]


def _criteo(folder: Path) -> tuple[float, float]:
    files = [folder / "clicks/criteo_kaggle" / name for name in ("train.csv.gz", "dev.csv")]
    train, test = map(dt.read_criteo, files)
    hasher = dt.FeatureHasher(counts=list(train.columns[1:14]), ignore=["label"])
    options = {"sep": "\t", "names": list(train.columns), "dtype": str, "na_filter": False}
    first, second = (pd.read_csv(file, **options) for file in files)
    y, y_test = first.pop("label"), second.pop("label")
    return _held_out_losses(
        ([hasher], train, train["label"], test, test["label"]),
        ([feature_extraction.FeatureHasher()], click_dicts(first), y, click_dicts(second), y_test),
    )


def _adult(folder: Path) -> tuple[float, float]:
    files = [folder / "tabular/adult" / name for name in ("adult.data.gz", "adult.test.gz")]
    train, test = map(dt.read_table, files)
    first, second = (
        pd.read_csv(file, header=None, skipinitialspace=True).rename(columns=str) for file in files
    )
    y, y_test = first.pop("14"), second.pop("14").str.rstrip(".")
    hasher = feature_extraction.FeatureHasher()
    return _held_out_losses(
        ([dt.FeatureHasher(ignore=["14"])], train, train["14"], test, test["14"].str.rstrip(".")),
        ([hasher], first.to_dict("records"), y, second.to_dict("records"), y_test),
    )


def _text(path: Path, whole: pd.DataFrame, text: str, label: str) -> tuple[float, float]:
    train, test = dt.train_test_split(dt.read_table(path), random_state=0)
    first, second = dt.train_test_split(whole, random_state=0)
    peer = feature_extraction.text
    return _held_out_losses(
        (
            [dt.FeatureHasher(), dt.TfidfTransformer()],
            train[text],
            train[label],
            test[text],
            test[label],
        ),
        (
            [peer.HashingVectorizer(norm=None), peer.TfidfTransformer()],
            first[text],
            first[label],
            second[text],
            second[label],
        ),
    )


def _polarity(folder: Path) -> tuple[float, float]:
    path = folder / "textclass/polarity_v2/reviews.jsonl.gz"
    return _text(path, pd.read_json(path, lines=True), "text", "label")


#: Each returns our held-out log loss and scikit-learn's, given the folder of public data.
RAW_SETS: dict[str, Callable[[Path], tuple[float, float]]] = {
    "criteo_kaggle": _criteo,
    "adult": _adult,
    "polarity_v2": _polarity,
}


def _wordnet(setup: Setup) -> tuple[float, float]:
    nouns = pd.read_csv(SAMPLE.with_name("wordnet_nouns.tsv.gz"), sep="\t", quoting=3)
    nouns = nouns.assign(animal=nouns["category"] == "animal")[:: round(1 / setup.scale)]
    nouns[["gloss", "animal"]].to_csv(path := setup.scratch / "nouns.csv", index=False)
    return _text(path, nouns, "gloss", "animal")


def raw_files(setup: Setup) -> Iterator[Result]:
    """Held-out log loss from raw files, beside the same pipeline in scikit-learn."""
    folder = setup.datasets
    found = (
        {n: run(folder) for n, run in RAW_SETS.items()} if folder else {"WordNet": _wordnet(setup)}
    )
    for name, (ours, theirs) in found.items():
        yield Result(
            f"{name}, from the raw files: held-out log loss",
            f"{ours:.5f}; scikit-learn {theirs:.5f}: {ours / theirs - 1:+.3%}",
            "within 1%",
            ours <= 1.01 * theirs,
        )
