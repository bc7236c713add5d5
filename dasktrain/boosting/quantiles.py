"""Fill a tree's nodes with quantiles of their rows' residuals, from a sketch that any order gives.

The cells of the sketch follow the residuals' floating-point bits, eight to each power of two. Each
has its weight and its minimum and maximum residual.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dasktrain._jit import kernel
from dasktrain.sums import Greatest

_CELL_BITS, _EXPONENT_COUNT = 3, 48
_CELLS_PER_SIGN = _EXPONENT_COUNT << _CELL_BITS


class Sketch(NamedTuple):
    """A row of cells for each leaf. ``extremes`` has the negated minimum, and the maximum."""

    weights: np.ndarray
    extremes: Greatest

    @classmethod
    def create(cls, leaf_count: int) -> Sketch:
        shape = (leaf_count, 2 * _CELLS_PER_SIGN)
        return cls(np.zeros(shape, np.int64), Greatest(np.full((*shape, 2), -np.inf)))

    def add_rows(
        self, leaves: np.ndarray, residuals: np.ndarray, weights: np.ndarray, residual_range: float
    ) -> None:
        """Add the integer ``weights`` of the rows whose ``leaves`` are indices in the sketch."""
        first_cell = (math.frexp(residual_range)[1] + 1024 - _EXPONENT_COUNT) << _CELL_BITS
        _add_rows(leaves, residuals, weights, first_cell, self.weights, self.extremes.values)

    def select_leaves(self, leaves: slice) -> Sketch:
        return Sketch(self.weights[leaves], Greatest(self.extremes.values[leaves]))


def compute_node_quantiles(
    tree: np.ndarray, sketches: list[Sketch], quantile: float, signs: Mapping[int, int]
) -> np.ndarray:
    """Return every node's value, given its leaves' sketches in order, and monotonic constraints."""
    lefts, values = tree["left"].tolist(), np.empty(len(tree))
    leaf_cells = [
        cells for s in sketches for cells in zip(s.weights, s.extremes.values, strict=True)
    ]
    node_cells: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for node in reversed(range(len(tree))):
        if lefts[node] == node:
            node_cells[node] = leaf_cells.pop()
        else:
            left, right = node_cells.pop(lefts[node]), node_cells.pop(lefts[node] + 1)
            node_cells[node] = left[0] + right[0], np.maximum(left[1], right[1])
        values[node] = _compute_quantile(*node_cells[node], quantile)
    bounds = {0: (-math.inf, math.inf)}
    for node in [node for node, left in enumerate(lefts) if left != node]:
        (lower, upper), children = bounds[node], (lefts[node], lefts[node] + 1)
        for child in children:
            bounds[child], values[child] = (lower, upper), min(upper, max(lower, values[child]))
        if sign := signs.get(int(tree["feature"][node])):
            low, high = children[::sign]
            middle = (values[low] + values[high]) / 2
            bounds[low], bounds[high] = (lower, middle), (middle, upper)
            values[low], values[high] = min(values[low], middle), max(values[high], middle)
    return values


def _compute_quantile(weights: np.ndarray, extremes: np.ndarray, quantile: float) -> float:
    if not len(cells := np.flatnonzero(weights)):
        return 0.0
    cumulative = weights[cells].cumsum()
    target = quantile * cumulative[-1]
    index = min(int(np.searchsorted(cumulative, target)), len(cells) - 1)
    low, high = -extremes[cells[index], 0], extremes[cells[index], 1]
    if cumulative[index] == target and index + 1 < len(cells):
        return float(high - extremes[cells[index + 1], 0]) / 2
    return float(high - (high - low) * (cumulative[index] - target) / weights[cells[index]])


@kernel("totals", "extremes", exact=True)
def _add_rows(
    leaves: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    first_cell: int,
    totals: np.ndarray,
    extremes: np.ndarray,
) -> None:
    for i in range(len(leaves)):
        leaf = int(leaves[i])
        if weights[i] and 0 <= leaf < len(totals):
            bits = np.float64(abs(residuals[i])).view(np.int64) >> (52 - _CELL_BITS)
            size = min(_CELLS_PER_SIGN - 1, max(0, int(bits) - first_cell))
            cell = _CELLS_PER_SIGN + size if residuals[i] >= 0 else _CELLS_PER_SIGN - 1 - size
            totals[leaf, cell] += weights[i]
            extremes[leaf, cell, 0] = max(extremes[leaf, cell, 0], -residuals[i])
            extremes[leaf, cell, 1] = max(extremes[leaf, cell, 1], residuals[i])
