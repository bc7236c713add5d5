"""AdaGrad's step sizes for columns with outliers, such as a sentinel of 999999.

A column's steps are inversely proportional to its scale, normally its root mean square. Outliers
inflate that, which is right if they would make a weight of ordinary size costly: the optimal weight
is then tiny. But where the loss is linear or flat far from the target, they may cost little or
nothing for one sign of the weight, or for both. Such a column takes the scale of its other values.
Its weight is bounded on the costly side, if it has one, where the optimum cannot lie.

A sample of rows finds the candidates. Only if there are any does a pass measure their outliers.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy.sparse

from dasktrain.linear import subsets
from dasktrain.linear.blocks import Block
from dasktrain.linear.data import Data
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.online import Limits, Online
from dasktrain.linear.sgd_model import TrainingModel
from dasktrain.linear.solvers.problem import Model
from dasktrain.linear.updates import N_ROWS, AdaGrad
from dasktrain.losses import Kind, Loss
from dasktrain.runtime import tree_reduce
from dasktrain.sampling import Sampler
from dasktrain.sums import SparseSum, spread_rows

_SAMPLE_VALUES, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 2**16, 64, 1024
_MIN_COLUMN_VALUES = 5
_MIN_SCREENED_ROWS, _SCREENING_STRIDE = 100_000, 16
# In robust scales: the root mean square that makes a column a candidate, and the least outlier.
_INFLATED_SCALE, _OUTLIER_DEVIATION = 4.0, 8.0
# The weights at which the outliers' gradient is taken, in typical residuals per robust scale.
_PROBES = (-0.25, 0.0, 0.25)


class RobustScales(NamedTuple):
    """For the ``columns`` that deviate from their ``centre`` in a sample, ``counts`` times."""

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    counts: np.ndarray


class _Candidates(NamedTuple):
    """Columns whose scale is inflated. ``density`` is the fraction of rows off their ``centre``."""

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    density: np.ndarray


_Columns = TypeVar("_Columns", RobustScales, _Candidates)


@dataclass(frozen=True)
class OutlierProblem:
    """A loss, its best ``intercept`` and typical ``residual``, and the rule that minimises it."""

    loss: Loss
    intercept: np.ndarray
    residual: float
    rule: AdaGrad
    batch_size: int


class _ModelSummary(NamedTuple):
    """A model's centred columns and their centres, and the rows that it has been trained on."""

    centred: np.ndarray
    centre: np.ndarray
    seen_row_count: float


def adapt_model(
    data: Data,
    problem: OutlierProblem,
    model: TrainingModel,
    earlier: Online | None,
    start: Model | None,
) -> tuple[Limits | None, Model | None]:
    """Set robust scales and centres in ``model``, which may continue an ``earlier`` one.

    Returns the limits that those need, and the weights and intercept to start from.
    """
    if problem.loss.kind == Kind.SQUARED and earlier is None:
        return None, start
    ranges = data.partition.reduce(_summarise_range, model.value)
    _, is_binary, centred, centre, row_counts = zip(*sorted(ranges, key=itemgetter(0)), strict=True)
    if all(is_binary):
        return None, start
    summary = _ModelSummary(np.concatenate(centred), np.concatenate(centre), row_counts[0])
    scales = _estimate_scales(data, summary, use_medians=earlier is None)
    if earlier and start:
        start = _limit_extrapolation(start, scales, _get_scales(earlier, data, scales), problem)
    if problem.loss.kind == Kind.SQUARED:  # whose outliers are always costly
        return None, start
    scales = _select(scales, scales.counts >= _MIN_COLUMN_VALUES)
    look_up = functools.partial(_look_up_columns, scales.columns)
    model_scale, density = data.partition.reduce(look_up, model.value).dense().T
    candidates = _select(
        _Candidates(*scales[:3], np.where(scales.centre != 0, 1, density)),
        model_scale > _INFLATED_SCALE * scales.scale,
    )
    if not (selected := _find_limits(data, problem, candidates, summary.seen_row_count)):
        return None, start
    candidates, limits = selected
    scale = np.maximum(candidates.scale, _get_scales(earlier, data, candidates))
    model.modify(functools.partial(_set_scales, candidates._replace(scale=scale)))
    return limits.include(start.weights[limits.rows]) if start else limits, start


def _summarise_range(features: FeatureRange, model: Online) -> list[tuple[Any, ...]]:
    is_binary = np.array_equal(features.count, features.sum_of_squares)
    centred = model.centred + features.start
    return [(features.start, is_binary, centred, model.centre, model.clock[N_ROWS])]


def _look_up_columns(columns: np.ndarray, features: FeatureRange, model: Online) -> SparseSum:
    """Return the scale and the density of those ``columns`` that are in a range."""
    indices = np.arange(len(columns), dtype=np.int32)[features.find_slice(columns)]
    rows = columns[indices] - features.start
    table = np.c_[model.scale[rows], features.count[rows] / features.weight_sum]
    return SparseSum.of(indices, table, len(columns))


def _set_scales(candidates: _Candidates, features: FeatureRange, model: Online) -> None:
    columns, centre, scale, _ = _select(candidates, features.find_slice(candidates.columns))
    rows = columns - features.start
    model.scale, model.centre = model.scale.copy(), model.centre.copy()
    model.scale[rows] = scale
    model.centre[np.isin(model.centred, rows)] = centre[np.isin(rows, model.centred)]


def _get_scales(earlier: Online | None, data: Data, scales: RobustScales | _Candidates) -> Any:
    """Return the ``earlier`` scales of the columns of ``scales``, or 0 where there are none."""
    if earlier is None or not len(earlier.columns):
        return np.zeros(len(scales.columns))
    columns = data.columns.members.members()[scales.columns]
    rows = np.searchsorted(earlier.columns, columns).clip(max=len(earlier.columns) - 1)
    return earlier.scale[rows] * (earlier.columns[rows] == columns)


def _limit_extrapolation(
    start: Model, scales: RobustScales, earlier_scale: np.ndarray, problem: OutlierProblem
) -> Model:
    """Shrink the weights of centred columns that have moved far outside their earlier range.

    A weight learnt on a minute of timestamps would swamp the predictions for the next day, and
    steps of the new scale would take too long to undo that. Predictions at the centre are kept.
    """
    moved = (scales.centre != 0) & (scales.scale > _OUTLIER_DEVIATION * earlier_scale)
    if not moved.any():
        return start
    scales, weights = _select(scales, moved), start.weights.copy()
    old = weights[scales.columns]
    max_effect = np.maximum(np.abs(old) * earlier_scale[moved, None], 2 * problem.residual)
    max_weight = max_effect / scales.scale[:, None]
    weights[scales.columns] = old.clip(-max_weight, max_weight)
    return Model(weights, start.intercept + scales.centre @ (old - weights[scales.columns]))


def _estimate_scales(data: Data, model: _ModelSummary, use_medians: bool) -> RobustScales:
    """Measure the median deviation from the model's centres or, for centred columns, medians."""
    n_rows, row_size = data.shards.n_rows, data.columns.total_count / data.weight_sum
    # A power of two, so that rounding in the counts does not change the sample.
    size = _SAMPLE_VALUES >> int(row_size + 0.321).bit_length()
    sampler = Sampler(n_rows, min(n_rows, _MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, size)), 0)
    parts = _sum_over_shards(data, _draw_rows, sampler, data.columns.members.count)
    sample = scipy.sparse.vstack(parts, format="coo")
    if not sample.shape[0]:
        return RobustScales(*np.empty((4, 0), np.int32))
    centred_values = np.zeros((sample.shape[0], len(model.centred)))
    is_centred = np.isin(sample.col, model.centred)
    indices = np.searchsorted(model.centred, sample.col[is_centred])
    centred_values[sample.row[is_centred], indices] = sample.data[is_centred]
    centre = np.median(centred_values, axis=0) if use_medians else model.centre
    columns = np.append(sample.col[~is_centred], np.tile(model.centred, sample.shape[0]))
    deviations = np.abs(np.append(sample.data[~is_centred], centred_values - centre))
    columns, deviations = columns[deviations > 0], deviations[deviations > 0]
    order = np.argsort(deviations)
    # By column, then by deviation. Sorting packed keys takes a fraction of the time of lexsort.
    keys = np.sort(columns[order].astype(np.int64) << 32 | np.arange(len(order)))
    deviations = deviations[order[keys & 0xFFFFFFFF]]
    columns, counts = np.unique(columns, return_counts=True)
    column_centre = np.zeros(len(columns))
    column_centre[np.isin(columns, model.centred)] = centre[np.isin(model.centred, columns)]
    medians = deviations[counts.cumsum() - counts + (counts - 1) // 2]
    return RobustScales(columns, column_centre, 1.5 * medians, counts)


def _sum_over_shards(data: Data, chunk: Any, *args: Any) -> Any:
    scope, depth = data.partition.scope, data.partition.depth
    return tree_reduce(scope, chunk, data.shards.parts, args=args, depth=depth)


def _draw_rows(block: Block, sampler: Sampler, n_columns: int) -> list[scipy.sparse.csr_array]:
    rows, _ = sampler.draw(0, block.first_row, block.first_row + len(block.X))
    X = block.X[rows[block.weight[rows] > 0]].to_sparse()
    buffers = (X.data, block.columns[X.indices], X.indptr)
    return [scipy.sparse.csr_array(buffers, (len(X), n_columns))]


def _find_limits(
    data: Data, problem: OutlierProblem, scales: _Candidates, seen_row_count: float
) -> tuple[_Candidates, Limits] | None:
    """Return the columns that should take their robust scale, and the limits that they need."""
    n_rows, rule = data.shards.n_rows, problem.rule
    total_rows = n_rows + seen_row_count
    # Most long-tailed columns are clearly costly on both sides, which a sample shows.
    if len(scales.columns) and n_rows >= _MIN_SCREENED_ROWS:
        sampler = Sampler(n_rows, n_rows // _SCREENING_STRIDE, 0)
        costs, _, _, inlier_gradient = _measure_costs(data, problem, scales, sampler)
        scales = _select(scales, (costs < 2 * inlier_gradient * total_rows).any(axis=0).all(axis=1))
    if not len(scales.columns):
        return None
    costs, gradient, moments, inlier_gradient = _measure_costs(data, problem, scales, None)
    is_free, scale = costs < inlier_gradient * total_rows, scales.scale[:, None]

    # On a costly side the outliers' gradient decays exponentially with their margin. The optimum
    # lies beyond the margin at which it falls to that of the other values and the penalty.
    magnitude = np.maximum(moments[:, 1:] / np.maximum(moments[:, :1], 1e-300), scale)
    resistance = total_rows * (inlier_gradient + rule.l1 + rule.l2 * 10 / magnitude)
    ratios = np.array([-gradient, gradient]) / np.maximum(resistance, 1e-300)
    margins = np.log(np.maximum(ratios, 1e-3))
    bounds = np.where(is_free, -np.inf, margins * problem.residual / magnitude)
    # Unclipped, one gradient from the costly side would shrink all of AdaGrad's later steps.
    max_gradients = 4 * problem.batch_size * inlier_gradient + np.maximum(costs, 0) * is_free
    max_gradients += _OUTLIER_DEVIATION * scale * rule.damping

    kept = is_free.any(axis=0).all(axis=1)
    ranges = (bounds[0], -bounds[1], -max_gradients[0], max_gradients[1])
    limits = Limits(scales.columns[kept], *(ends[kept] for ends in ranges))
    return (_select(scales, kept), limits) if kept.any() else None


def _measure_costs(
    data: Data, problem: OutlierProblem, scales: _Candidates, sampler: Sampler | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return how fast the outliers' loss rises with the size of a negative or positive weight.

    Also return their gradient at zero, their moments, and about the largest gradient that the other
    values can give for each row of the data.
    """
    args = (problem.loss, problem.intercept, problem.residual, scales, sampler)
    gradients, moments, slope_sum = _sum_over_shards(data, _measure_outliers, *args)
    inlier_gradient = np.outer(0.5 * scales.scale * scales.density, slope_sum / data.shards.n_rows)
    return np.array([-gradients[0], gradients[2]]), gradients[1], moments, inlier_gradient


def _select(scales: _Columns, index: np.ndarray | slice) -> _Columns:
    return type(scales)(*(values[index] for values in scales))


def _measure_outliers(
    block: Block,
    loss: Loss,
    intercept: np.ndarray,
    residual: float,
    scales: _Candidates,
    sampler: Sampler | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum each column's outliers' gradients at ``_PROBES``, and their magnitudes and squares.

    Also sum the magnitudes of all the rows' slopes at ``intercept``.
    """
    n_columns, n_outputs = len(scales.columns), len(intercept)
    gradients = np.zeros((len(_PROBES), n_columns, n_outputs))
    moments, slope_sum = np.zeros((n_columns, 2)), np.zeros(n_outputs)
    block = subsets.sample_rows(block, sampler)
    for chunk in subsets.iterate_columns(block, scales.columns, scales.centre):
        X, baseline = chunk.X.to_sparse(), np.tile(intercept, (len(chunk.X), 1))
        slope_sum += np.abs(loss(baseline, chunk.target, chunk.weight)[1]).sum(axis=0)
        columns = chunk.columns[X.indices]
        entries = np.flatnonzero(np.abs(X.data) > _OUTLIER_DEVIATION * scales.scale[columns])
        rows, columns = np.searchsorted(X.indptr, entries, "right") - 1, columns[entries]
        values, weight = X.data[entries, None].astype(float), chunk.weight[rows]
        terms = np.abs(values) ** [1, 2] * weight[:, None]
        moments += spread_rows(terms, columns, n_columns)
        for total, probe in zip(gradients, _PROBES, strict=True):
            raw = intercept + probe * residual * values / scales.scale[columns, None]
            slopes = loss(raw, chunk.target[rows], weight)[1]
            total += spread_rows(slopes * values, columns, n_columns)
    return gradients, moments, slope_sum
