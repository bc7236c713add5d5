"""Divide each column by its standard deviation, so that the penalty treats all columns alike."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dasktrain.linear.blocks import Block
from dasktrain.linear.data import Data, Moments
from dasktrain.matrix import Matrix
from dasktrain.runtime import Scope, Shards, tree_reduce
from dasktrain.sums import SparseSum, pick_rows


def standardised(scope: Scope, data: Data, depth: int) -> Data:
    """Return scaled data in place of ``data``. A constant column becomes zeros.

    Nothing is centred, so sparse rows stay sparse. The deviation is the sample's, as in Spark.
    """
    parts, total = data.shards.parts, data.weight_sum
    zeros = np.zeros((data.columns.members.count, 1))
    first, weight_squares = tree_reduce(scope, _moments_about, parts, args=(zeros,), depth=depth)
    count, _, sums = first.dense().T
    mean = sums / total
    second, _ = tree_reduce(scope, _moments_about, parts, args=(mean[:, None],), depth=depth)
    absent = np.where(total - count > 1e-12 * total, total - count, 0)
    spread = second.dense()[:, 1] + absent * mean**2
    varies = spread > 1e-26 * total * mean**2
    factors = np.zeros(len(mean))
    factors[varies] = np.sqrt(max(total - weight_squares / total, 0) / spread[varies])

    old, of_common = data.columns, factors[data.columns.common]
    squares = (old.sum_of_squares * factors**2).astype(old.sum_of_squares.dtype)
    columns = replace(
        old,
        moments=Moments(old.count, squares),
        common_mean=old.common_mean * of_common,
        common_variance=old.common_variance * of_common**2,
    )

    def scaled(shards: Shards) -> Shards:
        return replace(
            shards, parts=scope.map(_scaled, shards.parts, factors, consume=[shards.parts])
        )

    shards, validation = scaled(data.shards), data.validation and scaled(data.validation)
    return replace(
        data.with_columns(columns), shards=shards, validation=validation, factors=factors
    )


def _by_value(block: Block, table: np.ndarray) -> np.ndarray:
    """Return the entry of a one-column table for each of a block's stored values."""
    own, X = pick_rows(table, block.columns)[:, 0], block.X
    return np.tile(own, len(X)) if X.indices is None else own[X.indices]


def _moments_about(block: Block, centre: np.ndarray) -> tuple[SparseSum, float]:
    """Return the moments of the values that are not zero, less ``centre``."""
    data = block.X.data
    X: Matrix = replace(block.X, data=np.where(data != 0, data - _by_value(block, centre), 0))
    moments = X.moments(block.weight, with_sums=True)
    return SparseSum.of(block.columns, moments, len(centre)), float((block.weight**2).sum())


def _scaled(block: Block, factors: np.ndarray) -> Block:
    return replace(
        block, X=replace(block.X, data=block.X.data * _by_value(block, factors[:, None]))
    )
