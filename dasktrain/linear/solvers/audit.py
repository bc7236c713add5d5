"""An optimality check for a solver that stops with no duality gap to prove it right.

One huge value, such as a sentinel of 999999999, makes its column look a billion times larger than
the rest of it is. Steps in that column are then so short that all progress seems to have ended. The
rows' own slopes show it: at the optimum each column's gradient terms cancel, at any scale.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dasktrain.linear.blocks import Block
from dasktrain.linear.data import Columns, Data, Moments
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.partition import ExchangeResult
from dasktrain.linear.solvers.problem import Model, PartitionedModel, Problem, get_value
from dasktrain.linear.subsets import centre_block
from dasktrain.losses import Loss
from dasktrain.penalties import Penalty

# A column is rescaled if its mean square is this many times too large.
_MAX_SCALE_ERROR = 100


class _RangeSums(NamedTuple):
    """The estimated gain, whether to rescale, and the common columns' moments by range start."""

    gain: float
    rescaled_count: int
    common_moments: list[tuple[int, np.ndarray]]


def check_optimality(
    data: Data, problem: Problem, model: PartitionedModel
) -> tuple[float, Columns | None]:
    """Estimate what is left to gain. If some columns' scales mislead, also return better ones."""
    columns, partition = data.columns, model.partition

    def sum_terms(centre: np.ndarray) -> ExchangeResult:
        centred = columns.common[centre != 0]
        return model.exchange(
            functools.partial(_sum_terms, problem.loss, centred, centre[centre != 0]),
            functools.partial(_check_range, problem.penalty, columns.common, centre),
            data.shards.parts,
            get_columns=functools.partial(_add_columns, centred),
        )

    with partition.scope.open_child_scope():
        result = sum_terms(np.zeros(len(columns.common)))
        ordered = sorted(result.range_total.common_moments, key=lambda pair: pair[0])
        moments = np.concatenate([table for _, table in ordered])
        # A large offset inflates the terms' sizes, and so hides a gradient that does not cancel.
        squares, mean = moments[:, 1:].T / max(result.shard_total, 1e-300)
        centre = mean * (mean**2 > 0.999 * squares) * (columns.common_variance > 0)
        if problem.fit_intercept and centre.any():
            result = sum_terms(centre)
        if not result.range_total.rescaled_count:
            return result.range_total.gain, None
        return result.range_total.gain, _join_ranges(
            columns, partition.gather(get_value, result.value)
        )


def _add_columns(columns: np.ndarray, block: Block) -> np.ndarray:
    return np.union1d(block.columns, columns).astype(np.int32) if len(columns) else block.columns


def _sum_terms(
    loss: Loss,
    centred: np.ndarray,
    centre: np.ndarray,
    block: Block,
    weights: np.ndarray,
    intercept: np.ndarray,
) -> tuple[None, np.ndarray, float]:
    """Return, side by side, each column's gradient, its terms' sizes, and its rows' slopes' sizes.

    After them come its moments with those slopes as the weights. Also return their sum.
    """
    if len(centred):
        weights = weights[np.searchsorted(_add_columns(centred, block), block.columns)]
    _, slope = loss(block.X.dot(weights) + intercept, block.target, block.weight)
    X = centre_block(block, centred, centre).X if len(centred) else block.X
    size = np.abs(slope)
    tables = [
        X.transpose_dot(slope),
        replace(X, data=np.abs(X.data)).transpose_dot(size),
        replace(X, data=(X.data != 0).astype(X.data.dtype)).transpose_dot(size),
        X.moments(size.sum(axis=1), with_sums=True),
    ]
    return None, np.hstack(tables), float(size.sum())


def _check_range(
    penalty: Penalty,
    common: np.ndarray,
    centre: np.ndarray,
    features: FeatureRange,
    model: Model,
    table: np.ndarray,
    slope_sum: float,
) -> tuple[FeatureRange, _RangeSums]:
    weights = np.asarray(model.weights, np.float64)
    bounds = np.arange(1, 4) * weights.shape[1]
    gradient, term_sizes, slopes, moments = np.split(table[:-1], bounds, axis=1)
    gradient = gradient.copy()
    penalty.add_steepest(weights, gradient)
    term_sizes = term_sizes + penalty.l1 + penalty.l2 * np.abs(weights)
    gain = float(((gradient / np.maximum(term_sizes, 1e-300)) ** 2 * slopes).sum())
    centre = centre[features.find_slice(common)]
    rescaled = _rescale_range(features, moments, max(slope_sum, 1e-300), centre)
    common_moments = [(features.start, moments[features.common])]
    return rescaled, _RangeSums(gain, int(rescaled is not features), common_moments)


def _rescale_range(
    features: FeatureRange, moments: np.ndarray, slope_sum: float, centre: np.ndarray
) -> FeatureRange:
    """Measure columns by the rows that still have a slope. One that fits by a huge margin has none.

    The ``moments`` of the common columns are about ``centre``.
    """
    common, (count, squares, sums) = features.common, moments.T
    shift = sums[common] / slope_sum
    mean, variance = centre + shift, np.maximum(squares[common] / slope_sum - shift**2, 0)
    typical = features.count * squares / np.maximum(count, 1e-300)
    is_wrong = (typical > 0) & (_MAX_SCALE_ERROR * typical < features.sum_of_squares)
    is_centred = centre != 0
    typical[common[is_centred]] = features.weight_sum * (variance + mean**2)[is_centred]
    has_wrong_variance = (variance > 0) & (_MAX_SCALE_ERROR * variance < features.common_variance)
    is_wrong[common[is_centred]] = has_wrong_variance[is_centred]
    if not is_wrong.any():
        return features
    return replace(
        features,
        sum_of_squares=np.where(is_wrong, typical, features.sum_of_squares),
        common_mean=np.where(is_wrong[common], mean, features.common_mean),
        common_variance=np.where(is_wrong[common], variance, features.common_variance),
        rescaled=np.union1d(features.rescaled, np.flatnonzero(is_wrong)),
    )


def _join_ranges(columns: Columns, ranges: list[FeatureRange]) -> Columns:
    def concatenate(name: str) -> Any:
        return np.concatenate([getattr(features, name) for features in ranges])

    return replace(
        columns,
        moments=Moments(concatenate("count"), concatenate("sum_of_squares")),
        common_mean=concatenate("common_mean"),
        common_variance=concatenate("common_variance"),
        rescaled=np.concatenate([features.rescaled + features.start for features in ranges]),
    )
