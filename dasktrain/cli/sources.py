"""From the command line's files to rows that a model takes: LIBSVM text, or raw tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import Any

import click
from sklearn.pipeline import Pipeline

import dasktrain as dt
from dasktrain.inputs.collections import find_index_base

_TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")


@dataclass(frozen=True)
class Source:
    """The data's paths, and the options that say how to read them."""

    data: Sequence[str]
    format: str | None = None
    zero_based: bool | None = None
    sep: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    na_values: Sequence[str] = ()
    decimal: str | None = None
    thousands: str | None = None
    escaped_quotes: bool | None = None
    encoding: str | None = None
    dayfirst: bool | None = None
    label: str | None = None
    id: str | None = None
    weight: str | None = None
    user: str | None = None
    item: str | None = None

    @classmethod
    def take(cls, options: dict[str, Any]) -> Source:
        """Remove its own options from a command's."""
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})

    def is_table(self) -> bool:
        """Say whether data to train on is a table."""
        if self.format is not None:
            return self.format != "svmlight"
        return self.label is not None or any(
            ending in path.lower().rpartition("/")[2]
            for path in self.data
            for ending in _TABLE_ENDINGS
        )

    def table_options(self) -> dict[str, Any]:
        """Return the options given that only a table can use."""
        own = {k: v for k, v in vars(self).items() if k not in ("data", "format", "zero_based")}
        return {name: value for name, value in own.items() if value not in (None, ())}


@dataclass(frozen=True)
class Rows:
    """Lazy rows, ready for a model's last step. ``y``, ``weight`` and ``ids`` may be None."""

    X: Any
    y: Any
    weight: Any = None
    ids: Any = None
    #: The fitted steps that made ``X`` of a table.
    steps: list[tuple[str, Any]] = field(default_factory=list)
    #: How to read another table like it.
    reading: dict[str, Any] | None = None


def refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value not in (None, ()):
            raise click.UsageError(f"--{name.replace('_', '-')} {reason}.")


def for_training(
    source: Source, n_features: int | None, options: dict[str, Any], prepare: Callable[[], Rows]
) -> Rows:
    """Read LIBSVM text, or ``prepare`` a table with the ``options`` that only a table can use."""
    if source.is_table():
        refuse({"zero_based": source.zero_based}, "is for LIBSVM files, and this is a table")
        return prepare()
    refuse(source.table_options() | options, "is for tables, which need --label")
    base = "auto" if source.zero_based is None else source.zero_based
    return Rows(*dt.read_svmlight(source.data, n_features, base))


def tables() -> Any:
    return import_module("dasktrain.cli.tables")  # pandas and Arrow take a while to load


def for_validation(source: Source, training: Rows) -> Rows:
    if training.reading is not None:
        rows = tables().for_model(source, training.reading, None, labelled=True)
        return _prepared(rows, [step for _, step in training.steps])
    base = find_index_base(training.X)
    return _read_libsvm(source.data, training.X.shape[1], base[0] if base else None)


def for_model(source: Source, model: Any, *, labelled: bool) -> tuple[Rows, Any]:
    """Read data as the model's own was read, and return it with the step that predicts."""
    refuse({"user": source.user, "item": source.item}, "is for recommenders")
    steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    *preparation, last = [step for step in steps if step not in (None, "passthrough")]
    if not hasattr(last, "predict"):
        raise ValueError(f"The file holds a {type(last).__name__}, which predicts nothing.")
    for step in [*preparation, last]:
        if source.dayfirst is not None and hasattr(step, "dayfirst"):
            step.dayfirst = source.dayfirst
    return _read(source, preparation, last, labelled=labelled), last


def _read(source: Source, preparation: list[Any], last: Any, *, labelled: bool) -> Rows:
    first = [*preparation, last][0]
    if hasattr(first, "feature_names_in_") and source.format != "svmlight":
        refuse({"zero_based": source.zero_based}, "is for LIBSVM files, and the model takes tables")
        known = tables().reading_of([*preparation, last])
        rows = tables().for_model(source, known, vars(last).get("classes_"), labelled)
    else:
        table = {
            **source.table_options(),
            "format": None if source.format == "svmlight" else source.format,
        }
        refuse(table, "is for tables, and the model was not trained on one")
        base = (
            getattr(first, "index_base_", None)
            if source.zero_based is None
            else int(not source.zero_based)
        )
        rows = _read_libsvm(source.data, first.n_features_in_, base)
    return _prepared(rows, preparation)


def _prepared(rows: Rows, preparation: list[Any]) -> Rows:
    X = rows.X
    for step in preparation:
        X = step.transform(X)
    return Rows(X, rows.y, rows.weight, rows.ids)


def _read_libsvm(data: Sequence[str], n_features: int, base: int | None) -> Rows:
    """Read data with a training file's width and index base."""
    if base is None:
        X, _ = dt.read_svmlight(data)
        base = int(find_index_base(X) == (1, True))
        if base == 1 and X.shape[1] != n_features:
            raise ValueError(
                "The model was not trained on a LIBSVM file, and the data does not show whether "
                "its indices start at 0 or 1. Pass --zero-based or --one-based."
            )
    return Rows(*dt.read_svmlight(data, n_features, base == 0, drop_extra=True))
