"""What the commands do with recommenders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import dask.dataframe as dd
import pandas as pd

import dasktrain as dt
from dasktrain.cli import sources, tables
from dasktrain.cli.output import format_rows
from dasktrain.cli.running import Fit, check_outputs, running_on
from dasktrain.cli.sources import Rows, Source
from dasktrain.cli.writers import LazyTable, write_frame
from dasktrain.inputs.ids import is_text
from dasktrain.io.ratings import open_ratings

_PAIR = ["user", "item"]


def fit(**options: Any) -> None:
    job, source = Fit.take(options), Source.take(options)
    model = job.make("ALS", options)
    with job.running(source):
        table, names = _open(source, rated=True, guess_rating=not model.implicit)
        more = {}
        if job.validation is not None:
            as_text = [role for role in _PAIR if table[role].dtype.kind in "OU"]
            held, _ = _open(
                replace(source, data=[job.validation]),
                rated="rating" in names,
                remembered=names,
                as_text=as_text,
            )
            more["validation"] = held[_PAIR], _ratings(held, model)
        model.fit(table[_PAIR], _ratings(table, model), **more)
    model._reading = names
    taken = repr(names["rating"]) if "rating" in names else "no column, so each row counts as 1"
    lines = {
        "Users": f"{len(model.users_):,}, from {names['user']!r}",
        "Items": f"{len(model.items_):,}, from {names['item']!r}",
        "Ratings": f"{model.report_.n_rows:,}, from {taken}",
    }
    job.finish(model, Rows(None, None), "".join(f"{k:<14}{v}\n" for k, v in lines.items()))


def _ratings(table: Any, model: Any) -> Any:
    if "rating" in table.columns:
        return table["rating"]
    if not model.implicit:
        raise ValueError("The table has no ratings. For clicks or purchases, fit with --implicit.")
    return None


def _open(
    source: Source, *, rated: bool, guess_rating: bool = True, **more: Any
) -> tuple[Any, dict[str, str]]:
    unused = {"zero_based": source.zero_based, "id": source.id, "weight": source.weight}
    unused["dayfirst"] = source.dayfirst
    sources.refuse(unused, "does not apply to recommenders")
    if source.format in ("svmlight", "criteo"):
        raise click.UsageError(
            f"Ratings are a table of user, item and rating, not {source.format}."
        )
    given = {"user": source.user, "item": source.item} | ({"rating": source.label} if rated else {})
    with tables.in_options():
        options = tables.reading_options(source)
        return open_ratings(source.data, given, options, guess_rating=guess_rating, **more)


def _open_for(model: Any, source: Source, *, rated: bool = False) -> Any:
    """Read a table whose ids have the types of the model's, and perhaps its columns' names."""
    known = dict(zip(_PAIR, (model.users_, model.items_), strict=True))
    names = dict(zip(_PAIR, map(str, vars(model).get("feature_names_in_", ())), strict=False))
    return _open(
        source,
        rated=rated,
        guess_rating=not model.implicit,
        remembered=vars(model).get("_reading", names),
        as_text=[role for role, ids in known.items() if is_text(ids)],
    )[0]


def _seen(model: Any, source: Source, paths: Sequence[str]) -> Any:
    return _open_for(model, replace(source, data=paths))


def predictions(model: Any, source: Source, _: bool) -> LazyTable:
    scores = model.predict(_open_for(model, source))
    return LazyTable.from_collections(["prediction"], scores, has_header=False)


def score(model: Any, source: Source, exclude: Sequence[str], k: int | None) -> dict[str, float]:
    if not exclude and (model.implicit or k):
        raise click.UsageError("Scoring recommendations needs --exclude, with the training data.")
    table = _open_for(model, source, rated=True).persist()
    scores: dict[str, float] = {"rows": len(table)}
    if not model.implicit:
        predicted = model.predict(table[_PAIR])
        scores["rmse"] = dt.root_mean_squared_error(_ratings(table, model), predicted)
    if exclude:
        if "rating" in table.columns and not len(table := table[table["rating"] > model.mean_]):
            raise ValueError(f"No rating is above {model.mean_:g}, so no pair counts as a hit.")
        seen, texts = (
            _seen(model, source, exclude),
            [r for r in _PAIR if table[r].dtype.kind in "OU"],
        )
        lists = model.recommend(table["user"], k := k or 10, exclude=seen)
        lists, seen = (each.astype(dict.fromkeys(texts, str)) for each in (lists, seen))
        found = dt.ranking_scores(table[_PAIR], lists, k, exclude=seen)
        scores |= {f"{name}_at_{k}": value for name, value in found.items()}
    return scores


def recommend(
    *,
    model: str,
    exclude: Sequence[str],
    users: Sequence[str],
    for_file: str | None,
    k: int,
    output: str | None,
    **options: Any,
) -> None:
    trained, source = dt.load(model), Source.take(options | {"data": exclude})
    options = {name: options[name] for name in ("scheduler", "workers", "memory_limit")}
    if not isinstance(trained, dt.ALS):
        raise ValueError(f"{model} holds a {type(trained).__name__}, and not a recommender.")
    check_outputs([output], [model, *exclude, *filter(None, [for_file])])
    if for_file is not None:
        lines = Path(for_file).read_text("utf-8-sig").splitlines()
        users = [*users, *filter(None, map(str.strip, lines))]
        if not users:
            raise ValueError(f"{for_file} names no user.")
    wanted = _as_known(users, trained.users_, "users") if users else trained.users_
    with running_on(**options):
        seen = _seen(trained, source, exclude) if exclude else None
        write_frame(
            output, trained.recommend(dd.from_pandas(pd.Series(wanted), 1), k, exclude=seen)
        )


def similar(model: Any, items: Sequence[str], k: int) -> None:
    found = model.similar_items(_as_known(items, model.items_, "items"), k)
    click.echo(format_rows(found.round(4)), nl=False)


def _as_known(texts: Sequence[str], known: Any, kind: str) -> list[Any]:
    """Return ids from the command line in the type of the model's, and warn of unseen ones."""
    ids: list[Any] = list(texts)
    if not is_text(known):
        if odd := [text for text in texts if not text.removeprefix("-").isdecimal()]:
            raise ValueError(
                f"The model's {kind} have integers for ids, and {odd[0]!r} is not one."
            )
        ids = list(map(int, texts))
    if unseen := pd.Index(ids, dtype=object).difference(known.tolist(), sort=False).tolist():
        warning = f"{len(unseen):,} of these {kind} were not in training, such as {unseen[0]!r}"
        click.echo(f"Warning: {warning}. They get the items that most users like.", err=True)
    return ids
