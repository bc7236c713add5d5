"""A shard's part of dual coordinate descent. See ``consensus``.

The dual variables are the rows' slopes: estimates of the loss's derivative at the optimum. One
step improves one row's slope and moves the shard's copy of the model to match, as in SDCA
(Shalev-Shwartz and Zhang, 2013).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dasktrain._jit import helper, kernel, prefetch, unless_one, unsigned
from dasktrain.linear.blocks import Block
from dasktrain.linear.solvers.local import Coupling, LocalResult, LocalSums, Method, RoundConfig
from dasktrain.linear.solvers.problem import Model
from dasktrain.losses import Kind

# A round has a fixed cost, so each thread makes as many passes as visit this many values.
_VALUES_PER_ROUND, _MAX_PASSES = 3_000_000, 100
# It stops sooner once a pass gains this fraction of what the first did.
_MIN_RELATIVE_GAIN = 1e-3
# A large shard visits its rows in runs, so that most are already on their way from memory.
_RUN_ROWS, _LARGE_ROWS = 16, 100_000


def solve_subproblem(
    block: Block, coupling: Coupling, slopes: np.ndarray | None, point: Model, config: RoundConfig
) -> LocalResult:
    problem, X = config.problem, block.X
    loss, n_outputs = problem.loss, len(point.intercept)
    if config.is_first and not config.is_warm:
        raw = np.tile(point.intercept.astype(np.float64), (len(X), 1))
    else:
        raw = X.dot(point.weights) + point.intercept
    value, point_slopes = loss(raw, block.target, block.weight)
    weights = np.ascontiguousarray(loss.weights(block.target, block.weight))
    if slopes is None:
        slopes = np.divide(point_slopes * config.is_warm, np.where(weights > 0, weights, 1))
    # The inverse of each column's proximal weight lies beside its steps, in the same cache line.
    table, width = np.empty((X.n_columns + 1, n_outputs + 1)), unless_one(n_outputs)
    terms = (coupling.squares, coupling.l2_fraction, coupling.slack)
    _initialize_table(*terms, config.rho, problem.penalty.l2, config.relaxation, width, table)
    new_slopes = _run_passes(block, config, weights, raw, slopes.copy(), table)
    change = np.empty((len(table), n_outputs), point.weights.dtype)
    squared_change = _read_change(table, width, change)
    if config.is_first and slopes.any():
        change[:-1] += X.transpose_dot(slopes * weights)
        change[-1] += (slopes * weights).sum(axis=0) * problem.fit_intercept
    height = (weights * (new_slopes * raw - loss.conjugate(new_slopes, block.target))).sum()
    sums = LocalSums(value, float(height), squared_change, change[-1].copy())
    return new_slopes, change[:-1], sums


METHOD = Method(solve_subproblem, relaxation=0.6)


def _run_passes(
    block: Block,
    config: RoundConfig,
    weights: np.ndarray,
    raw: np.ndarray,
    slopes: np.ndarray,
    table: np.ndarray,
) -> np.ndarray:
    """Improve ``slopes`` in place. A row that one pass leaves unchanged is skipped by the rest."""
    rng = np.random.default_rng([config.problem.seed, config.number, block.first_row])
    X, kind, width = block.X, int(config.problem.loss.kind), unless_one(slopes.shape[1])
    fixed = (X.indptr, X.indices, X.data, kind, width, block.target.astype(float), weights, raw)
    rows, first_gain = _shuffle_rows(rng, len(X)), None
    budget = _VALUES_PER_ROUND / config.shards_per_thread
    for _ in range(_MAX_PASSES):
        gain, n_rows, n_values = _visit_rows(*fixed, rows, slopes, table)
        first_gain, budget = first_gain or gain, budget - n_values
        if budget < n_values * n_rows / len(rows) or gain <= _MIN_RELATIVE_GAIN * first_gain:
            break
        rows = rng.permutation(rows[:n_rows])
    return slopes


def _shuffle_rows(rng: np.random.Generator, n_rows: int) -> np.ndarray:
    if n_rows < _LARGE_ROWS:
        return rng.permutation(n_rows)
    runs = rng.permutation(-(-n_rows // _RUN_ROWS))
    rows = (runs[:, None] * _RUN_ROWS + rng.permutation(_RUN_ROWS)).reshape(-1)
    return rows[rows < n_rows]


@kernel("table")
def _initialize_table(
    squares: np.ndarray,
    l2_fraction: np.ndarray,
    slack: np.ndarray,
    rho: float,
    l2: float,
    relaxation: float,
    width: int | None,
    table: np.ndarray,
) -> None:
    flat, n_outputs = table.reshape(-1), 1 if width is None else width
    for j in range(len(table)):
        for k in range(n_outputs):
            flat[unsigned(j * (n_outputs + 1) + k)] = 0
        weight = l2 * (l2_fraction[j] + relaxation * slack[j]) + rho * squares[j]
        flat[unsigned(j * (n_outputs + 1) + n_outputs)] = 1 / weight if weight > 1e-300 else 0


@kernel("change")
def _read_change(table: np.ndarray, width: int | None, change: np.ndarray) -> float:
    """Fill ``change``, and return ``LocalSums.squared_change``."""
    flat, out, squared_change = table.reshape(-1), change.reshape(-1), 0.0
    n_outputs = 1 if width is None else width
    for j in range(len(table)):
        inverse_weight = flat[unsigned(j * (n_outputs + 1) + n_outputs)]
        for k in range(n_outputs):
            step = flat[unsigned(j * (n_outputs + 1) + k)]
            delta = -step / inverse_weight if inverse_weight > 0 else 0.0
            out[unsigned(j * n_outputs + k)] = delta
            squared_change -= delta * step
    return squared_change


@helper
def _update_slope(kind: int, raw: float, slope: float, y: float, norm: float) -> float:
    """Return a row's next slope, where raising it by 1 lowers ``raw`` by ``norm``.

    ``norm`` is the row's squared norm under the inverse proximal weights, and ``y`` is the target
    or the class's sign. The logistic and Poisson steps are Newton's, with the greatest curvature
    on the way, so they never overshoot and need no logarithm.
    """
    if kind == Kind.SQUARED.value:
        return slope + (raw - y - slope) / (1 + norm)
    if kind == Kind.POISSON.value:
        mean = math.exp(min(raw, 300.0))
        return slope + (mean - y - slope) / (1 + norm * max(mean, slope + y))
    margin, alpha = y * raw, -y * slope
    if kind == Kind.HINGE.value:
        return -y * min(1.0, max(0.0, alpha + (1 - margin) / max(norm, 1e-300)))
    if kind == Kind.SQUARED_HINGE.value:
        return -y * max(0.0, alpha + (1 - margin - alpha / 2) / (norm + 0.5))
    optimum = 1 / (1 + math.exp(margin))
    upper, complement = max(alpha, optimum), 1 - min(alpha, optimum)
    return -y * (alpha + (optimum - alpha) / (1 + norm * upper * complement / (upper + complement)))


@helper
def _compute_softmax_steps(raw: np.ndarray, slope: np.ndarray, label: float, norm: float) -> None:
    """Overwrite ``raw`` with the changes in a row's slopes, by the same rule as the logistic."""
    top, total, curvature, length = raw.max(), 0.0, 0.0, 0.0
    for k in range(len(raw)):
        raw[k] = math.exp(raw[k] - top)
        total += raw[k]
    for k in range(len(raw)):
        old, optimum = slope[k] + (k == label), raw[k] / total
        raw[k] = optimum - old
        length += raw[k] * raw[k]
        curvature += raw[k] * raw[k] / max(old, optimum, 1e-300)
    for k in range(len(raw)):
        raw[k] *= curvature / (curvature + norm * length) if curvature > 0 else 0.0


@kernel("rows", "slopes", "table")
def _visit_rows(
    indptr: np.ndarray,
    indices: Any,
    data: np.ndarray,
    kind: int,
    width: int | None,
    target: np.ndarray,
    weights: np.ndarray,
    raw: np.ndarray,
    rows: np.ndarray,
    slopes: np.ndarray,
    table: np.ndarray,
) -> tuple[float, int, int]:
    """Make one pass. ``table`` has each column's steps from the point that gave ``raw``.

    Returns a measure of the gain, and the number of rows that changed, which it puts first in
    ``rows``, and of values visited.
    """
    n_outputs = 1 if width is None else width
    flat, stride, steps = table.reshape(-1), n_outputs + 1, np.empty(n_outputs)
    last, gain, n_changed, n_values = len(flat) - stride, 0.0, 0, 0
    for i in range(len(rows)):
        row, next_row = rows[i], rows[min(i + 2, len(rows) - 1)]
        later_row = rows[min(i + 6, len(rows) - 1)]
        prefetch(indptr, rows[min(i + 12, len(rows) - 1)])
        prefetch(data, indptr[later_row])
        prefetch(data, indptr[later_row + 1] - 1)
        if indices is not None:
            prefetch(indices, indptr[later_row])
            prefetch(indices, indptr[later_row + 1] - 1)
        start, stop, norm = indptr[row], indptr[row + 1], flat[last + n_outputs]
        n_values += stop - start + 8
        # Prefetching a later row's columns one by one overlaps the waits with this row's work.
        ahead = indptr[next_row] - start
        for k in range(n_outputs):
            shift = flat[last + k]
            for at in range(start, stop):
                j = stride * (at - start if indices is None else np.int64(indices[unsigned(at)]))
                value = np.float64(data[unsigned(at)])
                shift += value * flat[unsigned(j + k)]
                if k == 0:
                    norm += value * value * flat[unsigned(j + n_outputs)]
                    if indices is not None:
                        next_column = indices[unsigned(min(at + ahead, len(indices) - 1))]
                        prefetch(flat, stride * np.int64(next_column))
            steps[k] = raw[row, k] + shift
        if width is not None and kind == Kind.SOFTMAX.value:
            _compute_softmax_steps(steps, slopes[row], target[row], norm * weights[row, 0])
        changed = False
        for k in range(n_outputs):
            weight = weights[row, min(k, weights.shape[1] - 1)]
            if kind == Kind.SOFTMAX.value:
                slope = slopes[row, k] + steps[k]
            else:
                y = target[row]
                if kind >= Kind.LOGISTIC.value:
                    y = 1.0 if y == (1 if width is None else k) else -1.0
                slope = _update_slope(kind, steps[k], slopes[row, k], y, norm * weight)
            step = weight * (slope - slopes[row, k])
            if step != 0:
                slopes[row, k], changed = slope, True
                gain += step * step * norm
                flat[last + k] -= step * flat[last + n_outputs]
                for at in range(start, stop):
                    j = at - start if indices is None else np.int64(indices[unsigned(at)])
                    delta = step * data[unsigned(at)]
                    flat[unsigned(stride * j + k)] -= delta * flat[unsigned(stride * j + n_outputs)]
        rows[n_changed] = row
        n_changed += changed
    return gain, n_changed, n_values
