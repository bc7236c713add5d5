"""The loss and gradient of dense rows with one output, in a single sweep over memory.

Two products and a loss in NumPy take twice as long, since each waits for memory in turn.
"""

from __future__ import annotations

import math

import numpy as np

from dasktrain._jit import helper, kernel, prefetch
from dasktrain.losses import Kind, Loss
from dasktrain.matrix import Matrix

_KINDS = (Kind.SQUARED, Kind.LOGISTIC, Kind.SQUARED_HINGE)
_AHEAD_BYTES, _LINE_BYTES = 4096, 64


def applies(X: Matrix, loss: Loss, n_outputs: int) -> bool:
    return X.indices is None and n_outputs == 1 and loss.kind in _KINDS


def sweep(
    X: Matrix,
    loss: Loss,
    target: np.ndarray,
    weight: np.ndarray,
    weights: np.ndarray,
    intercept: np.ndarray,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the summed loss, and its gradients by ``weights`` and by ``intercept``."""
    rows, gradient = X.data.reshape(len(X), X.n_columns), np.zeros(X.n_columns)
    labelled = (int(loss.kind), target, loss.weights(target, weight).reshape(-1))
    model = (weights.astype(np.float64).reshape(-1), float(intercept[0]))
    value, by_intercept = _sweep(rows, *labelled, *model, gradient)
    return value, gradient[:, None], np.array([by_intercept])


@helper
def _loss(kind: int, raw: float, y: float) -> tuple[float, float]:
    if kind == Kind.SQUARED.value:
        return (raw - y) ** 2 / 2, raw - y
    sign = 2 * y - 1
    margin = sign * raw
    if kind == Kind.SQUARED_HINGE.value:
        return max(1 - margin, 0.0) ** 2, -2 * sign * max(1 - margin, 0.0)
    small = math.exp(-abs(margin))
    return math.log1p(small) - min(margin, 0.0), -sign * (small if margin > 0 else 1) / (1 + small)


@kernel("gradient")
def _sweep(
    rows: np.ndarray,
    kind: int,
    target: np.ndarray,
    weight: np.ndarray,
    weights: np.ndarray,
    intercept: float,
    gradient: np.ndarray,
) -> tuple[float, float]:
    flat, width, total, by_intercept = rows.reshape(-1), rows.shape[1], 0.0, 0.0
    ahead, line = _AHEAD_BYTES // rows.itemsize, _LINE_BYTES // rows.itemsize
    for row in range(len(rows)):
        for at in range(row * width + ahead, row * width + ahead + min(width, ahead), line):
            prefetch(flat, at)
        raw = 0.0
        for column in range(width):
            raw += rows[row, column] * weights[column]
        value, slope = _loss(kind, raw + intercept, np.float64(target[row]))
        total, slope = total + weight[row] * value, weight[row] * slope
        by_intercept += slope
        for column in range(width):
            gradient[column] += slope * rows[row, column]
    return total, by_intercept
