"""A shard of labelled rows, and what the workers compute from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet
from dasktrain.inputs.chunks import encode_labels
from dasktrain.linear import dense
from dasktrain.links import best_class
from dasktrain.losses import Curvature, Loss
from dasktrain.matrix import Matrix
from dasktrain.sampling import Sampler
from dasktrain.sums import SparseSum, pick_rows

Copier = Callable[[Any], Any]


@dataclass(frozen=True)
class Block(Sized):
    """Rows from ``first_row`` on. ``X`` has only the columns that they use.

    ``columns`` gives each of those its row in the weights, or -1 if the model has no such column.
    The products then touch a table as small as the shard allows, and most of it stays in cache.
    ``GpuBlock`` has the same methods, but for ``pieces``.
    """

    first_row: int
    X: Matrix
    columns: np.ndarray
    target: np.ndarray
    weight: np.ndarray

    def take(self, rows: np.ndarray, times: np.ndarray | float = 1.0) -> Block:
        """Return some rows, with their weights multiplied."""
        X, used = self.X[rows].compact()
        labelled = (self.target[rows], self.weight[rows] * times)
        return Block(self.first_row, X, self.columns.take(used), *labelled)

    def columns_used_by(self, rows: np.ndarray) -> np.ndarray:
        return self.columns.take(self.X.used_columns(rows).members())

    def sums_of_squares(self) -> tuple[np.ndarray, float]:
        """Return those of the columns, weighted, and the sum of the weights."""
        return self.X.sums_of_squares(self.weight), self.weight.sum()

    def sweep(
        self, loss: Loss, weights: np.ndarray, intercept: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the summed loss, and its gradients by ``weights`` and by ``intercept``."""
        if dense.applies(self.X, loss, len(intercept)):
            return dense.sweep(self.X, loss, self.target, self.weight, weights, intercept)
        value, slope = self.evaluate(loss, self.X.dot(weights) + intercept)
        return value, self.X.transpose_dot(slope), slope.sum(axis=0)

    @contextmanager
    def on_device(self) -> Iterator[tuple[Copier, Copier]]:
        """Give functions that copy an array there and back. What follows needs arrays there."""
        yield np.asarray, np.asarray

    def evaluate(self, loss: Loss, raw: np.ndarray) -> tuple[float, np.ndarray]:
        return loss(raw, self.target, self.weight)

    def add_rows(self, table: np.ndarray) -> np.ndarray:
        return table.sum(axis=0)

    def curvature(self, loss: Loss, raw: np.ndarray) -> Curvature:
        return loss.curvature(raw, self.target, self.weight)

    def pieces(self, n_rows: int) -> Iterator[Block]:
        """Yield runs of rows, which share this block's memory."""
        for first in range(0, len(self.X), n_rows):
            rows = slice(first, first + n_rows)
            parts = (self.X[rows], self.columns, self.target[rows], self.weight[rows])
            yield Block(self.first_row + first, *parts)


class Totals(NamedTuple):
    """Sums over rows: of the weighted losses, and of their gradients."""

    loss: float
    gradient: SparseSum
    intercept_gradient: np.ndarray


def make_block(first_row: int, values: dict[str, Any], classes: np.ndarray | None) -> Block:
    """Build a shard, whose ``columns`` are the user's column numbers until it is linked."""
    X, columns = values["X"].compact()
    target = values["y"] if classes is None else encode_labels(values["y"], classes, "y")
    return Block(first_row, X, columns, target, values.get("sample_weight", np.ones(len(X))))


def link(block: Block, columns: IndexSet) -> Block:
    """Renumber a block's columns by their rank among ``columns``."""
    return replace(block, columns=columns.locate(block.columns))


def raw_prediction(block: Block, weights: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    return block.X.dot(pick_rows(weights, block.columns)) + intercept


def totals(block: Block, loss: Loss, weights: np.ndarray, intercept: np.ndarray) -> Totals:
    """Return a block's loss and gradient. It is summed in float64, then rounded as ``weights``."""
    value, gradient, by_intercept = block.sweep(loss, pick_rows(weights, block.columns), intercept)
    with np.errstate(over="ignore"):  # the caller reports divergence
        gradient = gradient.astype(weights.dtype, copy=False)
    return Totals(value, SparseSum.of(block.columns, gradient, len(weights)), by_intercept)


def score_rows(block: Block, loss: Loss, raw: np.ndarray) -> tuple[float, float, int]:
    """Return the sums of the losses and of the rows' weights, and how many rows are correct."""
    weight = loss.weights(block.target, block.weight).mean(axis=1).sum()
    correct_count = np.count_nonzero(best_class(raw) == block.target)
    return loss(raw, block.target, block.weight)[0], float(weight), int(correct_count)


def summarise_targets(
    block: Block, class_count: int, sampler: Sampler
) -> tuple[np.ndarray, list[float]]:
    """Return a block's part of ``Data.target_sums`` and of ``Data.target_sample``."""
    if class_count:
        return np.bincount(block.target, block.weight, class_count), []
    with np.errstate(over="ignore"):  # the loader rejects values that are too large
        sums = np.array([(block.weight * block.target**power).sum() for power in range(3)])
    rows, _ = sampler.draw(0, block.first_row, block.first_row + len(block.X))
    return sums, block.target[rows[block.weight[rows] > 0]].tolist()


def sum_columns(block: Block, columns: np.ndarray) -> np.ndarray:
    """Return the sums and sums of squares of a linked block's ``columns``."""
    local = np.searchsorted(block.columns, columns)
    is_present = local < len(block.columns)
    is_present[is_present] = block.columns[local[is_present]] == columns[is_present]
    return block.X.column_sums(np.where(is_present, local, -1), block.weight)
