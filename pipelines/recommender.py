"""From a file of ratings to held-out scores and a Parquet table of recommendations.

DATA is a table of user, item and rating: files, globs, folders or URLs. A first model is scored on
held-out rows. A second, trained on all the rows, makes the recommendations.
"""

from __future__ import annotations

import copy
import itertools
from typing import IO, Any

import click
import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import dasktrain as dt
from pipelines.job import (
    HIGHER,
    INPUT,
    LOWER,
    POSITIVE,
    SEED,
    SHARE,
    Job,
    Number,
    Rival,
    SettingsError,
    log,
    script,
)

PAIR = ["user", "item"]


def ratings_of(table: Any) -> Any:
    return table["rating"] if "rating" in table.columns else None


def split(table: Any, how: str, test_size: float, seed: int) -> tuple[Any, Any]:
    if how != "user" and "time" not in table.columns:
        raise SettingsError(f"--split {how} needs a column of times. Name it with --time.")
    if how == "time":
        return dt.split_by_time(table, test_size)
    time = "time" if how == "latest" else None
    return dt.split_by_user(table, test_size, time=time, random_state=seed)


def most_popular(model: Any, train: Any) -> Any:
    """Return a model like this one that gives every user the items with the most rows."""
    counts = (
        train["item"].value_counts(split_out=1).compute().reindex(model.items_).to_numpy(np.float32)
    )
    plain = copy.copy(model)
    plain.item_biases_, plain.item_factors_ = counts, np.zeros_like(model.item_factors_)
    return plain


def rank(model: Any, train: Any, test: Any, k: int, mean: float) -> dict[str, float]:
    """Return a model's ranking scores. Held-out ratings above the ``mean`` count as liked."""
    liked = test[test["rating"] > mean] if "rating" in test.columns else test
    lists = model.recommend(liked["user"], k, exclude=train[PAIR])
    found = dt.ranking_scores(liked[PAIR], lists, k, exclude=train[PAIR])
    return {f"{score}_at_{k}": value for score, value in found.items()}


def judge(model: Any, train: Any, test: Any, k: int, mean: float) -> dict[str, float]:
    scores = rank(model, train, test, k, mean)
    if not model.implicit:
        scores["rmse"] = dt.root_mean_squared_error(test["rating"], model.predict(test[PAIR]))
    return scores


def baseline(model: Any, train: Any, test: Any, k: int) -> dict[str, float]:
    """Return the scores of the most popular items, and of the mean rating."""
    scores = rank(most_popular(model, train), train, test, k, model.mean_)
    if not model.implicit:
        scores["rmse"] = dt.root_mean_squared_error(
            test["rating"], 0 * test["rating"] + model.mean_
        )
    return scores


def time_span(table: Any) -> list[float] | None:
    """Return the first and last of some rows' times, unless those are text."""
    if table["time"].dtype.kind not in "iufM":
        return None
    ends = dask.compute(table["time"].min(), table["time"].max())
    return [end.timestamp() if isinstance(end, pd.Timestamp) else float(end) for end in ends]


def write_table(lists: Any, file: IO[bytes]) -> None:
    """Write one file, a partition at a time."""
    parts = (part.compute() for part in lists.persist().partitions)
    tables = (pa.Table.from_pandas(part, preserve_index=False) for part in parts)
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def fit(job: Job, table: Any) -> Any:
    settings = job.settings
    model = dt.ALS(
        settings.n_factors,
        implicit=settings.implicit,
        regularization=settings.regularization,
        alpha=settings.alpha,
        random_state=settings.seed,
        checkpoint_dir=job.checkpoint_dir,
    ).fit(table[PAIR], ratings_of(table))
    if not model.implicit and not model.item_biases_.any():
        raise ValueError("All the ratings are the same. For clicks or purchases, pass --implicit.")
    return model


def try_out(job: Job, table: Any) -> dict[str, Any]:
    """Train on some rows and score on the others, and let the guard have its say."""
    settings, k = job.settings, job.settings.k
    with job.stage("split"):
        train, test = split(table, settings.split, settings.test_size, settings.seed)
    model = job.once("train", lambda: fit(job, train))
    scores: dict[str, Any] = job.once(
        "score",
        lambda: {
            **judge(model, train, test, k, model.mean_),
            "baseline": baseline(model, train, test, k),
            "training_rows": model.report_.n_rows,
            "held_out_times": time_span(test) if settings.split == "time" else None,
        },
    )
    both = {"model": {name: scores[name] for name in scores["baseline"]}}
    log.info(
        "On held-out rows:\n%s", pd.DataFrame(both | {"baseline": scores["baseline"]}).round(4)
    )

    def rescore(rival: Rival) -> dict[str, float] | None:
        # The saved model was trained on all its run's rows, so only later ones are new to it.
        then = rival.record["scores"].get("held_out_times") if rival.record else None
        now = scores["held_out_times"]
        is_new = then and now and then[1] < now[0]
        return judge(rival.model, train, test, k, model.mean_) if is_new else None

    better = {f"ndcg_at_{k}": HIGHER} if settings.implicit else {"rmse": LOWER}
    job.guard(scores, better, rescore, alike=["implicit", "split", "test_size"])
    return scores


@script("out/ratings", ["model.dt", "recommendations.parquet", "report.html"])
@click.argument("data", nargs=-1, required=True, type=INPUT)
@click.option("--implicit/--no-implicit", help="Rows are clicks, plays or purchases.")
@click.option("--user", metavar="COLUMN", help="If the table does not show it.")
@click.option("--item", metavar="COLUMN", help="The same, for the items' ids.")
@click.option("--rating", metavar="COLUMN", help="The same, for the ratings.")
@click.option("--time", metavar="COLUMN", help="The same, for the times.")
@click.option(
    "--split",
    default="user",
    type=click.Choice(["user", "latest", "time"]),
    help="Hold out some of each user's rows, each user's latest, or the latest of all.",
)
@click.option("--test-size", default=0.2, type=SHARE, help="The share to hold out.")
@click.option("-k", default=10, type=click.IntRange(1), help="Recommendations for each user.")
@click.option("--n-factors", default=32, type=click.IntRange(1, 4096))
@click.option("--regularization", type=Number(0), help="By default it follows the data.")
@click.option("--alpha", type=POSITIVE, help="With --implicit, the confidence that a 1 adds.")
@click.option("--seed", default=0, type=SEED)
def main(job: Job) -> dict[str, Any]:
    settings = job.settings
    columns = {name: getattr(settings, name) for name in ("user", "item", "rating", "time")}
    with job.cluster():
        with job.stage("read"):
            table = dt.read_ratings(settings.data, implicit=settings.implicit, **columns)
        scores = try_out(job, table)
        model = job.once("retrain", lambda: fit(job, table))
        with job.stage("recommend"), job.open("recommendations.parquet") as file:
            write_table(model.recommend(k=settings.k, exclude=table[PAIR]), file)
    with job.stage("save"):
        job.save(model, model.report_)
    log.info(f"{len(model.users_):,} users and {len(model.items_):,} items.")
    return scores | {
        "held_out_rows": model.report_.n_rows - scores["training_rows"],
        "users": len(model.users_),
        "items": len(model.items_),
    }


if __name__ == "__main__":
    main()
