"""What the commands do."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click
import dask
import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

import dasktrain as dt
from dasktrain.cli import sources, words
from dasktrain.cli.output import distinct, format_rows
from dasktrain.cli.running import Fit, check_outputs, print_scores, running_on
from dasktrain.cli.sources import Rows, Source
from dasktrain.cli.writers import LazyTable, write_table
from dasktrain.embedding.vectors import Vectors
from dasktrain.inputs.chunks import merge_labels
from dasktrain.inputs.collections import as_array, delayed_blocks, row_blocks
from dasktrain.linear.base import LinearModel
from dasktrain.runtime.scope import start_gpus

_REGRESSORS = ("ElasticNet", "PoissonRegressor")
_HASHING = ("categorical", "counts", "text", "ignore", "crosses", "ngrams", "tfidf")


def fit(estimator: str | None, *, n_features: int | None, **options: Any) -> None:
    """With no ``estimator``, it is least squares, penalised only if there are hashed categories."""
    job, source = Fit.take(options), Source.take(options)
    hashing = {name: options.pop(name) for name in _HASHING}
    trained = job.make(estimator or "LinearRegression", options)
    # A penalty that the user did not choose must not make the fit depend on a column's unit.
    scale_numbers = (
        None if estimator is None else estimator in _REGRESSORS and options["alpha"] is None
    )
    with job.running(source):
        rows = sources.for_training(
            source,
            n_features,
            hashing,
            lambda: sources.tables().for_hashing(
                source, n_features, scale_numbers=scale_numbers, **hashing
            ),
        )
        roles = rows.reading["roles"] if rows.reading else {}
        if estimator is None and (set(roles.values()) - {"number"} or hashing["crosses"]):
            trained = dt.Ridge(**trained.get_params())
        job.train(trained, source, rows)
    job.finish(trained, rows)


def fit_boosting(*, n_features: int | None, **options: Any) -> None:
    from dasktrain.cli import trees

    job, source = Fit.take(options), Source.take(options)
    named = {name: options.pop(name) for name in trees.COLUMN_OPTIONS}
    with job.running(source):
        if source.is_table():
            sources.refuse({"n_features": n_features}, "is for LIBSVM files, and this is a table")
        rows = sources.for_training(source, n_features, named, lambda: trees.read(source, named))
        trained = job.make(*trees.choose(rows, options))
        rows = trees.prepare(rows, trained)
        job.train(trained, source, rows)
    trees.keep_reading(rows, trained)
    job.finish(trained, rows, f"{'Loss':<14}{trained.loss}\n")


def fit_words(estimator: str, *, text: str | None, vectors: str | None, **options: Any) -> None:
    options["validation"] = None
    if options.pop("no_punctuation"):
        if options["token_pattern"] is not None:
            raise click.UsageError("Give --no-punctuation or --token-pattern, not both.")
        options["token_pattern"] = dt.WORD_PATTERN
    job, source = Fit.take(options), Source.take(options)
    trained = job.make(estimator, options)
    with job.running(source, vectors):
        trained.fit(words.read_corpus(source, text))
    job.finish(trained, Rows(None, None), f"{'Words':<14}{len(trained.words_):,}\n")
    if vectors is not None:
        trained.write_word2vec(vectors)


def predict(
    *,
    model: str,
    output: str | None,
    proba: bool,
    row_number: str | None,
    text: str | None,
    device: Any,
    **options: Any,
) -> None:
    trained, source = _load(model, device), Source.take(options)
    if proba and not hasattr(trained, "predict_proba"):
        raise ValueError(f"{model} gives no probabilities; those need a model with the log loss.")
    check_outputs([output], [model, *source.data])
    with _predicting_on(device, **options):
        if isinstance(trained, Vectors):
            table = words.mean_vectors(trained, source, text)
        else:
            sources.refuse({"text": text}, "is for word vectors")
            predict = _ratings().predictions if _recommends(trained) else _predictions
            table = predict(trained, source, proba)
        write_table(output, table if row_number is None else table.add_row_number(row_number))


def _predictions(trained: Any, source: Source, proba: bool) -> LazyTable:
    rows, last = sources.for_model(source, trained, labelled=False)
    scores = last.predict_proba(rows.X) if proba else last.predict(rows.X)
    names = last.classes_.tolist() if proba else ["prediction"]
    if rows.ids is None:
        return LazyTable.from_collections(names, scores, has_header=proba)
    return LazyTable.from_collections([*rows.ids.columns, *names], rows.ids, scores)


def similar(*, model: str, positive: Sequence[str], minus: Sequence[str], k: int) -> None:
    if _recommends(trained := words.load(model)):
        sources.refuse({"minus": minus}, "is for word vectors")
        _ratings().similar(trained, positive, k)
        return
    if not isinstance(trained, Vectors):
        raise ValueError(f"{model} holds a {type(trained).__name__}, and not word vectors or ALS.")
    nearest = trained.most_similar(positive, minus, k=k).round(4)
    click.echo(format_rows(nearest.index.to_series(), nearest), nl=False)


def evaluate(
    *, model: str, as_json: bool, n_words: int | None, device: Any, **options: Any
) -> None:
    trained, source = _load(model, device), Source.take(options)
    lists = {name: options.pop(name) for name in ("exclude", "k")}
    if not _recommends(trained):
        sources.refuse(lists, "is for recommenders")
    if isinstance(trained, Vectors):
        found = words.score(trained, source, n_words)
        click.echo(json.dumps(found) if as_json else words.describe(found))
        return
    sources.refuse({"n_words": n_words}, "is for word vectors")
    with _predicting_on(device, **options):
        if _recommends(trained):
            print_scores(_ratings().score(trained, source, **lists), as_json)
        else:
            print_scores(_scores(trained, source), as_json)


def _load(path: str, device: str | None) -> Any:
    trained = words.load(path)
    last = trained[-1] if isinstance(trained, Pipeline) else trained
    if isinstance(last, LinearModel):
        last.device = device or last.device
    elif device == "cuda":
        raise ValueError(f"Only linear models predict on a GPU, and {path} holds none.")
    return trained


@contextmanager
def _predicting_on(device: str | None, **cluster: Any) -> Iterator[None]:
    with running_on(**cluster):
        if device == "cuda":  # a model that was saved with it makes do with the CPU
            start_gpus(local=False, insist=True)
        yield


def _recommends(trained: Any) -> bool:
    return hasattr(trained, "recommend")


def _ratings() -> Any:
    return import_module("dasktrain.cli.ratings")  # pandas and Arrow take a while to load


def _scores(trained: Any, source: Source) -> dict[str, float]:
    rows, last = sources.for_model(source, trained, labelled=True)
    proba = last.predict_proba(rows.X) if hasattr(last, "predict_proba") else None
    raw = last.decision_function(rows.X) if is_classifier(last) else None
    # All together, so that the file is parsed once for all the scores.
    y, weight, predicted, proba, raw = dask.persist(
        *map(as_array, (rows.y, rows.weight, last.predict(rows.X), proba, raw))
    )
    scores: dict[str, float] = {"rows": sum(row_blocks(y)[1])}
    if raw is None:
        scores["rmse"] = dt.root_mean_squared_error(y, predicted, sample_weight=weight)
        scores["r2"] = dt.r2_score(y, predicted, sample_weight=weight)
    else:
        scores |= _classifier_scores(last.classes_, y, weight, predicted, proba, raw)
    if type(last).__name__ == "PoissonRegressor" or getattr(last, "loss", "") == "poisson":
        scores["d2"] = dt.d2_poisson_score(y, predicted, sample_weight=weight)
    return scores


def _classifier_scores(
    classes: np.ndarray, y: Any, weight: Any, predicted: Any, proba: Any, raw: Any
) -> dict[str, float]:
    found = dask.compute(*map(dask.delayed(distinct), delayed_blocks(y)))
    present = merge_labels([labels for labels in found if len(labels)]).tolist()
    if unknown := [label for label in present if label not in classes.tolist()]:
        raise ValueError(
            f"The data has labels that the model was not trained on, {unknown[:10]}; "
            f"its classes are {classes[:20].tolist()}."
        )
    scores = {"accuracy": dt.accuracy_score(y, predicted, sample_weight=weight)}
    if proba is not None:
        scores["log_loss"] = dt.log_loss(y, proba, labels=classes, sample_weight=weight)
    if len(classes) == len(present) == 2:
        scores["auc"] = dt.roc_auc_score(y, raw, sample_weight=weight)
    return scores
