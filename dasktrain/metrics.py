"""Scores, on Dask or in-memory input. They are exact, and need no input to fit on one machine.

The arguments may be chunked differently, and are computed together, once. Rows match by position.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from dask import is_dask_collection

from dasktrain.inputs import chunks, scoring
from dasktrain.inputs.features import (
    as_rows,
    count_field,
    is_frame,
    label_field,
    number_field,
    weight_fields,
)
from dasktrain.runtime import Field, Loader, Scope, Shards, run_in_scope, tree_reduce

_Result = TypeVar("_Result")

# The AUC brings the distinct scores to the client, in ranges of about this many rows.
_ROWS_PER_RANGE = 2_000_000


def accuracy_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the weighted share of rows whose label is predicted.

    Examples
    --------
    >>> accuracy_score(["a", "b", "b", "a"], ["a", "b", "a", "a"])
    0.75
    """

    def score(scope: Scope, shards: Shards, notes: dict[str, list[Any]]) -> float:
        chunks.merge_labels(notes["y_true"] + notes["y_pred"])  # refuses text against numbers
        return _mean(*tree_reduce(scope, scoring.count_right, shards.parts))

    fields = [label_field(y_true, "y_true"), label_field(y_pred, "y_pred")]
    return _measure(fields, sample_weight, score)


def log_loss(y_true: Any, y_proba: Any, *, sample_weight: Any = None, labels: Any = None) -> float:
    """Return the weighted mean of ``-log(probability of the true label)``.

    ``y_proba`` has a column for each class, or is the greater label's probability. Columns that are
    named after the classes are matched by name. Other columns follow the order of ``labels``, such
    as a model's ``classes_``, or else of the sorted classes of ``y_true``.

    Examples
    --------
    >>> round(log_loss([0, 1], [0.5, 0.5]), 4)
    0.6931
    """
    y_proba, names = _as_named_table(y_proba, "y_proba")
    if labels is not None:
        labels = chunks.as_labels(as_rows(labels, "labels"), "labels")

    def score(scope: Scope, shards: Shards, notes: dict[str, list[Any]]) -> float:
        classes = chunks.merge_labels(notes["y_true"] if labels is None else [labels])
        n_columns = notes["y_proba"][0]
        if (columns := _find_class_columns(classes, names, "y_proba")) is None:
            if len(classes) != max(2, n_columns):
                raise ValueError(
                    f"y_proba is for {max(2, n_columns)} classes, but the labels have "
                    f"{len(classes)}: {classes[:20].tolist()}. Pass all the classes as labels=."
                )
            # Labels with repeats, such as a training set's y, give the classes but not an order.
            is_ordered = labels is not None and len(labels) == n_columns == len(classes)
            columns = np.argsort(labels if is_ordered else classes)
        return _mean(
            *tree_reduce(scope, scoring.sum_log_loss, shards.parts, args=(classes, columns))
        )

    proba = Field("y_proba", y_proba, scoring.as_probabilities, scoring.width)
    return _measure([label_field(y_true, "y_true"), proba], sample_weight, score)


def roc_auc_score(y_true: Any, y_score: Any, *, sample_weight: Any = None) -> float:
    """Return the chance that a row of the greater label outscores one of the other; ties are half.

    ``y_score`` is a score for each row, or the two columns of ``predict_proba``. Columns that are
    named after the classes are matched by name.

    Examples
    --------
    >>> roc_auc_score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    y_score, names = _as_named_table(y_score, "y_score")

    def score(scope: Scope, shards: Shards, notes: dict[str, list[Any]]) -> float:
        classes = chunks.merge_labels(notes["y_true"])
        if len(classes) != 2:
            raise ValueError(f"The AUC needs 2 classes, but y_true has {classes[:20].tolist()}.")
        columns = _find_class_columns(classes, names, "y_score")
        column = -1 if columns is None else int(columns[1])
        ranked = scope.map(scoring.rank, shards.parts, classes[1], column, consume=[shards.parts])
        edges = np.array([-np.inf, np.inf])
        if (n_ranges := math.ceil(shards.n_rows / _ROWS_PER_RANGE)) > 1:
            every = math.ceil(shards.n_rows / (100 * n_ranges))
            sample = tree_reduce(
                scope, scoring.sample, ranked, args=(every,), combine=np.concatenate
            )
            edges = np.union1d(edges, np.sort(sample)[100::100])
        area = positive = negative = 0.0
        for span in pairwise(edges.tolist()):
            table = tree_reduce(
                scope, scoring.between, ranked, args=span, combine=scoring.merge_ranks
            )
            below = negative + table.negative.cumsum() - table.negative / 2
            area += (table.positive * below).sum()
            positive, negative = positive + table.positive.sum(), negative + table.negative.sum()
        if not (positive and negative):
            raise ValueError("The AUC needs a row of each class with a non-zero sample_weight.")
        return float(area / positive / negative)

    scores = Field("y_score", y_score, scoring.as_scores)
    return _measure([label_field(y_true, "y_true"), scores], sample_weight, score)


def root_mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the root of the weighted mean of the squared residuals.

    Examples
    --------
    >>> root_mean_squared_error([1.0, 2.0], [4.0, 5.0])
    3.0
    """

    def score(scope: Scope, shards: Shards, _: Any) -> float:
        errors, _, weight = tree_reduce(scope, scoring.sum_errors, shards.parts)
        return math.sqrt(_mean(errors, weight))

    return _measure(_number_fields(y_true, y_pred), sample_weight, score)


def r2_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the share of the variance of ``y_true`` that the predictions explain.

    Examples
    --------
    >>> r2_score([1.0, 2.0, 3.0], [1.0, 2.0, 4.0])
    0.5
    """

    def score(scope: Scope, shards: Shards, _: Any) -> float:
        errors, total, weight = tree_reduce(scope, scoring.sum_errors, shards.parts)
        spread = tree_reduce(scope, scoring.sum_spread, shards.parts, args=(_mean(total, weight),))
        return float(1 - errors / spread if spread else errors == 0)

    return _measure(_number_fields(y_true, y_pred), sample_weight, score)


def d2_poisson_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the share of the Poisson deviance of ``y_true`` that the predictions explain.

    Examples
    --------
    >>> round(d2_poisson_score([0.0, 1.0, 5.0], [0.5, 1.0, 4.0]), 4)
    0.8416
    """

    def score(scope: Scope, shards: Shards, _: Any) -> float:
        deviance, total, weight = tree_reduce(scope, scoring.sum_deviance, shards.parts)
        spread, _, _ = tree_reduce(
            scope, scoring.sum_deviance, shards.parts, args=(_mean(total, weight),)
        )
        return float(1 - deviance / spread if spread else deviance == 0)

    fields = [count_field(y_true, "y_true"), count_field(y_pred, "y_pred")]
    return _measure(fields, sample_weight, score)


def _as_named_table(data: Any, name: str) -> tuple[Any, list[Any]]:
    """Return scores, and their column names if those could name classes."""
    data = as_rows(data.to_pandas() if hasattr(data, "to_pandas") else data, name)
    # A single column is the greater label's: arithmetic such as 1 - p keeps a stale name.
    return data, data.columns.tolist() if is_frame(data) and len(data.columns) > 1 else []


def _find_class_columns(classes: np.ndarray, names: list[Any], name: str) -> np.ndarray | None:
    """Return the index of the column named after each class, or None if no name is a class."""
    indices = {_normalize_label(column): index for index, column in enumerate(names)}
    columns = [indices.get(_normalize_label(label)) for label in classes.tolist()]
    # pandas' default names, 0 to n - 1, name classes only if they are exactly the classes.
    has_default_names = names == list(range(len(names))) and set(columns) != set(names)
    if has_default_names or all(column is None for column in columns):
        return None
    if None in columns or len(indices) < len(names):
        raise ValueError(
            f"{name} has the columns {names[:20]}, but needs one for each of the classes "
            f"{classes[:20].tolist()}. Rename them, or pass an array to match by position."
        )
    return np.array(columns)


def _normalize_label(label: Any) -> str:
    """Spell 1, 1.0 and True alike, also as the strings that a file's column names are."""
    text = str(label)
    return {"False": "0", "True": "1"}.get(text, re.sub(r"^(-?\d+)\.0$", r"\1", text))


def _number_fields(y_true: Any, y_pred: Any) -> list[Field]:
    return [number_field(y_true, "y_true"), number_field(y_pred, "y_pred")]


def _measure(
    fields: list[Field], sample_weight: Any, score: Callable[[Scope, Shards, Any], _Result]
) -> _Result:
    fields = [*fields, *weight_fields(sample_weight)]
    local = not any(is_dask_collection(field.data) for field in fields)
    loader = Loader(fields, 1 if local else None)

    def load_and_score(scope: Scope) -> _Result:
        notes = loader.read(scope)
        names = [field.name for field in fields[:2]]
        return score(scope, loader.build(scope, scoring.Pairs.of, *names, room_share=None), notes)

    return run_in_scope(load_and_score, local=local)


def _mean(total: float, weight: float) -> float:
    if weight == 0:
        raise ValueError("Every sample_weight is zero; at least one must be non-zero.")
    return float(total / weight)
