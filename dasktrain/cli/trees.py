"""What ``fit boosting`` makes of a table: trees take its columns as they are, with no hashing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click
import dask
import numpy as np
from sklearn.base import is_classifier

import dasktrain as dt
from dasktrain.cli import sources
from dasktrain.cli.sources import Rows, Source
from dasktrain.features.tallies import as_target, some_labels
from dasktrain.inputs.chunks import is_text
from dasktrain.inputs.collections import delayed_blocks

COLUMN_OPTIONS = ("ignore", "categorical", "encode", "increasing", "decreasing")
# Whole numbers with more values than this are taken for a quantity, and not for classes.
_MOST_CLASSES = 20
# Rarer categories say little, and would be most of the model.
_LEAST_ROWS = 5
_ROLES = {"i": "number", "u": "number", "f": "number", "b": "flag", "M": "time", "m": "time"}


def read(source: Source, named: dict[str, Sequence[str]]) -> Rows:
    tables = sources.tables()
    given = {role: named[role] for role in COLUMN_OPTIONS[:3]}
    opened = tables.open_for_training(source, given, "encode")
    dtypes, chosen = opened.table.dtypes, opened.roles
    roles = {name: _ROLES.get(dtype.kind, "category") for name, dtype in dtypes.items()}
    roles |= dict.fromkeys(chosen["categorical"], "category")
    roles |= dict.fromkeys(chosen["encode"], "encoded")
    for name in set(chosen["ignore"]):
        if name in chosen["categorical"] + chosen["encode"]:
            raise ValueError(f"Column {name!r} is named in two roles.")
        del roles[name]
    if not roles:
        raise ValueError("The table has no column to make features of.")
    signs: dict[str, int] = {}
    for option, sign in (("increasing", 1), ("decreasing", -1)):
        for name in tables.find_columns(named[option], list(roles)):
            if roles[name] == "encoded":
                raise ValueError(
                    f"Column {name!r} is encoded, so it has no order to be {option} in."
                )
            if signs.setdefault(name, sign) != sign:
                raise ValueError(f"Column {name!r} cannot be both increasing and decreasing.")
    strings = [name for name in roles if dtypes[name].kind in "OU"]
    facts: dict[str, Any] = {"dayfirst": source.dayfirst}
    facts |= {"names": list(dtypes.index), "roles": roles, "strings": strings, "signs": signs}
    facts["named"] = [name for name in chosen["categorical"] if roles[name] == "category"]
    return Rows(opened.table[list(roles)], opened.y, opened.weight, reading=opened.reading | facts)


def choose(rows: Rows, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the estimator's name and its parameters. With no loss, the labels decide."""
    loss = options["loss"] or ("log_loss" if _has_classes(rows.y) else "squared_error")
    if options["class_weight"] is not None and loss != "log_loss":
        raise click.UsageError("--class-weight needs labels that are classes, or --loss log_loss.")
    params = {**options, "loss": loss}
    if rows.reading is not None:
        params["categorical_features"] = rows.reading.pop("named") or None
        params["dayfirst"] = rows.reading.pop("dayfirst")
        params["monotonic_cst"] = rows.reading.pop("signs") or None
    return f"BoostedTrees{'Classifier' if loss == 'log_loss' else 'Regressor'}", params


def prepare(rows: Rows, model: Any) -> Rows:
    """Give each column to encode its count, and its mean target out of fold."""
    roles = rows.reading["roles"] if rows.reading else {}
    if not (names := [name for name, role in roles.items() if role == "encoded"]):
        return rows
    options = {"min_frequency": _LEAST_ROWS, "dayfirst": model.dayfirst}
    counts = dt.CountEncoder(names, suffix=" count", **options)
    kind = "multiclass" if is_classifier(model) else "continuous"
    # The folds are seeded in any case, or a checkpoint would never meet the same rows again.
    means = dt.TargetEncoder(
        names, target_type=kind, random_state=model.random_state or 0, **options
    )
    X = means.fit_transform(counts.fit_transform(rows.X), rows.y)
    return replace(rows, X=X, steps=[("counts", counts), ("means", means)])


def keep_reading(rows: Rows, model: Any) -> None:
    """Store, in the first step, how the table was read and what its text turned out to be."""
    if rows.reading is None:
        return
    roles = rows.reading["roles"]
    for position, name in enumerate(model.feature_names_in_):
        if roles.get(name) == "category" and position not in model.categories_:
            roles[name] = "time"
    [*(step for _, step in rows.steps), model][0]._reading = rows.reading


def _has_classes(y: Any) -> bool:
    blocks = (dask.delayed(as_target)(block) for block in delayed_blocks(y))
    found = [each for each in dask.compute(*map(dask.delayed(some_labels), blocks)) if len(each)]
    if not found or any(map(is_text, found)):
        return True
    values = np.unique(np.concatenate(found))
    return len(values) <= _MOST_CLASSES and not (values.astype(float) % 1).any()
