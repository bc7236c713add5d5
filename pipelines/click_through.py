"""Predict clicks: from raw Criteo logs to a saved model, its held-out scores and its report.

Each category becomes its count and its smoothed click rate, out of fold, and boosted trees train
on those and the raw counts. DATA is files, globs, folders or URLs, in order of time.
"""

from __future__ import annotations

import math
import uuid
from typing import Any

import click
import dask
import pandas as pd
from dask.distributed import Client
from sklearn.pipeline import Pipeline

import dasktrain as dt
from pipelines.job import INPUT, LOWER, POSITIVE, SEED, SHARE, Job, Rival, log, script

CATEGORIES = [f"C{number}" for number in range(1, 27)]


def read(paths: tuple[str, ...]) -> Any:
    table = dt.read_criteo(paths)
    if "label" not in table.columns:
        raise ValueError(f"{paths[0]} has no labels: it has 39 columns, and not 40.")
    return table


def labelled(features: Any, labels: Any) -> Any:
    # It is nested so that it travels by value: the workers need not have these scripts.
    def join(features: pd.DataFrame, labels: pd.Series) -> pd.DataFrame:
        return features.astype("float32").assign(label=labels.to_numpy())

    return features.map_partitions(join, labels, align_dataframes=False)


def encode(job: Job, client: Client, X: Any, y: Any) -> tuple[Any, Any]:
    """Return the fitted target encoder, and the rows for the trees with their labels.

    Trees read input that is larger than memory several times, and Parquet is quick to read.
    """
    scratch, stored = job.shared_scratch(client), job.state.recall("encode")
    whole = scratch and stored and len((scratch / stored["folder"]).names()) == stored["files"]
    if scratch and whole and (rates := job.recall("rates")) is not None:
        return rates, dt.read_table((scratch / job.recall("encode")["folder"]).url)
    with job.stage("rates"):
        rates = dt.TargetEncoder(CATEGORIES, target_type="binary", random_state=job.settings.seed)
        rates.set_params(min_frequency=job.settings.min_frequency)
        rows = labelled(rates.fit_transform(X, y), y)
        job.state.keep("rates", rates)
    if scratch is None:
        log.warning("So each pass encodes the logs anew. A URL for --output would be faster.")
        return rates, rows
    with job.stage("encode"):
        scratch.remove()
        folder = scratch / (name := uuid.uuid4().hex)  # a stopped run's tasks may yet write
        rows.to_parquet(folder.url, write_index=False)
        if (n_files := len(folder.names())) != rows.optimize().npartitions:
            raise dt.ClusterError(
                f"Some workers' files are not in {folder}. They must all share it."
            )
        job.state.keep("encode", {"folder": name, "files": n_files})
    return rates, dt.read_table(folder.url)


def train(job: Job, client: Client, table: Any) -> Pipeline:
    if (model := job.recall("trees")) is not None:
        return model
    settings, X, y = job.settings, table.drop(columns="label"), table["label"]
    encoder = dt.CountEncoder(CATEGORIES, suffix="_count", min_frequency=settings.min_frequency)
    counts = job.once("counts", lambda: encoder.fit(X))
    rates, rows = encode(job, client, counts.transform(X), y)
    trees = dt.BoostedTreesClassifier(
        n_estimators=settings.n_estimators,
        learning_rate=settings.learning_rate,
        max_depth=settings.max_depth,
        early_stopping=True,
        random_state=settings.seed,
        checkpoint_dir=job.checkpoint_dir,
    )

    def fit() -> Pipeline:
        trees.fit(rows.drop(columns="label"), rows["label"])
        return Pipeline([("counts", counts), ("rates", rates), ("trees", trees)])

    return job.once("trees", fit)


def judge(model: Any, held: Any) -> dict[str, Any]:
    labels, chances = dask.persist(held["label"], model.predict_proba(held.drop(columns="label")))
    # Clicks are rare, so a small held-out set may have none. Its log loss is still defined.
    has_both_classes = labels.nunique().compute() == 2
    return {
        "held_out_rows": len(labels),
        "log_loss": dt.log_loss(labels, chances, labels=model.classes_),
        "auc": dt.roc_auc_score(labels, chances) if has_both_classes else math.nan,
    }


def is_new_to(rival: Rival, job: Job) -> bool:
    """Say whether the held-out rows are none of those that the old model was trained on."""
    if job.settings.test:
        return not rival.trained_on_any(job.inputs["test"])
    if rival.record is None:
        return True
    then = rival.record["settings"]  # logs grow at their end, so only a longer tail reaches back
    return bool(not then["test"] and job.settings.test_size <= then["test_size"])


@script("out/clicks", ["model.dt", "report.html"])
@click.argument("data", nargs=-1, required=True, type=INPUT)
@click.option("--test", multiple=True, type=INPUT, help="Logs to score on, or else DATA's last.")
@click.option("--test-size", default=0.1, type=SHARE, help="The share of DATA, with no --test.")
@click.option("--min-frequency", default=5, type=click.IntRange(1), help="Drop rarer categories.")
@click.option("--n-estimators", default=200, type=click.IntRange(1), help="The most trees.")
@click.option("--learning-rate", default=0.1, type=POSITIVE)
@click.option("--max-depth", default=6, type=click.IntRange(1))
@click.option("--seed", default=0, type=SEED)
def main(job: Job) -> dict[str, Any]:
    settings = job.settings
    with job.cluster() as client:
        with job.stage("read"):
            table = read(settings.data)
            if settings.test:
                held = read(settings.test)
            else:  # the latest rows, as a model is used on later clicks than it was trained on
                table, held = dt.train_test_split(
                    table, test_size=settings.test_size, shuffle=False
                )
        model = train(job, client, table)
        trees = model["trees"]
        scores = {"training_rows": trees.report_.n_rows, "trees": trees.n_estimators_}
        scores |= job.once("score", lambda: judge(model, held))
        log.info(
            f"{scores['trees']} trees; on {scores['held_out_rows']:,} held-out rows, log loss "
            f"{scores['log_loss']:.5f} and AUC {scores['auc']:.5f}."
        )
        job.guard(
            scores,
            {"log_loss": LOWER},
            lambda rival: judge(rival.model, held) if is_new_to(rival, job) else None,
        )
    with job.stage("save"):
        job.save(model, trees.report_)
    return scores


if __name__ == "__main__":
    main()
