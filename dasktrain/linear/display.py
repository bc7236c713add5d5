"""What a notebook shows of a linear model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.utils import format_bytes

from dasktrain.report.card import BLUE, N_ROWS, RED, Card, Table, label, listing, ranking

if TYPE_CHECKING:
    from dasktrain.linear.base import LinearModel

_BLOCK = 2**16
_PER_CLASS = 5


def build_card(model: LinearModel) -> Card:
    coefficients, classes = model._get_coefficients(), vars(model).get("classes_")
    weights, (n_features, n_outputs) = coefficients.weights, coefficients.shape
    facts = {} if classes is None else {"Classes": listing(classes)}
    facts["Coefficients"] = (
        f"{n_features * n_outputs:,}, of which {np.count_nonzero(weights):,} are not zero; "
        f"{format_bytes(weights.nbytes)}"
    )
    if classes is not None and n_outputs > 1:
        return Card(facts=facts, tables=[_build_class_table(model, classes)])
    facts["Intercept"] = f"{np.ravel(model.intercept_)[0]:.4g}"
    titles = ["Raise the prediction most", "Lower it most"]
    if classes is not None:
        titles = [f"Towards class {label(name)}" for name in classes[::-1]]
    tables = []
    for title, sign, colour in zip(titles, (1, -1), (BLUE, RED), strict=True):
        names, values = _list_top_weights(model, 0, sign, N_ROWS)
        if names:
            tables.append(ranking(title, ["column", "coefficient"], names, values, ".4g", colour))
    scale = max((table.longest_bar for table in tables), default=0)
    return Card(facts=facts, tables=[replace(table, scale=scale) for table in tables])


def _build_class_table(model: LinearModel, classes: np.ndarray) -> Table:
    rows = []
    for output, name in enumerate(classes[:N_ROWS]):
        pairs = zip(*_list_top_weights(model, output, 1, _PER_CLASS), strict=True)
        rows.append([label(name), ", ".join(f"{label(c)} ({value:.3g})" for c, value in pairs)])
    title = "Largest coefficients" + f" of the first {N_ROWS} classes" * (len(classes) > N_ROWS)
    return Table(title, ["class", "columns"], rows, prose=True)


def _list_top_weights(
    model: LinearModel, output: int, sign: int, k: int
) -> tuple[list[Any], list[float]]:
    """Return the column names and values of an output's ``k`` largest weights of this ``sign``."""
    coefficients = model._get_coefficients()
    weights = coefficients.weights[:, output]
    rows = _find_top_indices(weights, sign, k)
    return model._column_names(coefficients.get_features(rows)), weights[rows].tolist()


def _find_top_indices(weights: np.ndarray, sign: int, k: int) -> np.ndarray:
    """Return the indices of up to ``k`` weights that have this sign, the largest first.

    Sorting or partitioning tens of millions would take seconds, and twice their memory. After the
    first block, few exceed the threshold.
    """
    top, threshold = np.empty(0, np.intp), 0.0
    for start in range(0, len(weights), _BLOCK):
        candidates = start + np.flatnonzero(sign * weights[start : start + _BLOCK] > threshold)
        top = np.concatenate([top, candidates])
        top = top[np.argsort(-sign * weights[top], kind="stable")[:k]]
        threshold = sign * weights[top[-1]] if len(top) == k else threshold
    return top
