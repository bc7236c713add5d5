"""Find a node's best split in its histogram.

A leaf with sums ``G`` and ``H`` takes the step ``v = -G / (H + l2)``, clipped to the node's bounds,
and lowers the loss by about its *score*, ``-(G v + (H + l2) v**2 / 2)``. A split's gain is the
score of its two leaves less that of the node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dasktrain._jit import exact_helper, kernel, unsigned

#: ``column`` is an index in the bins, or -1 if there is no split. ``left_bins`` has a bit for each
#: bin that goes left, and ``left_sums`` their sums. ``l2`` regularizes the children's values.
#: ``left`` is the index of the left child, or 0 while there is none.
SPLIT = np.dtype(
    [
        ("score", "f8"),
        ("gain", "f8"),
        ("threshold", "f8"),
        ("l2", "f8"),
        ("left_sums", "i8", (3,)),
        ("left_bins", "u1", (32,)),
        ("column", "i4"),
        ("left", "i4"),
        ("missing_left", "?"),
        ("categorical", "?"),
    ],
    align=True,
)
# Sorting categories by their mean gradient overfits. These regularize it: the rows that a category
# needs to be sorted, the hessian that shrinks its mean, the extra L2 of such a split, and the
# maximum number of categories on its smaller side.
_MIN_SORTED_ROWS, _SHRINKAGE, _SORTED_L2, _MAX_SUBSET_SIZE = 10, 10.0, 10.0, 32
# A gain below this fraction of the node's score is rounding error.
_ROUNDING = 1e-12
# A smaller score may have underflowed, and then its upper bound does not hold.
_MIN_BOUNDED_SCORE = 1e-290


class Limits(NamedTuple):
    """All are floats. ``row_hessian`` is the unit of the regularization of categories."""

    gradient_unit: float
    hessian_unit: float
    l2: float
    min_rows: float
    min_hessian: float
    min_gain: float
    row_hessian: float
    lower: float
    upper: float


def choose_best_splits(candidates: Sequence[np.ndarray]) -> np.ndarray:
    """Return the best split at each index of some ``SPLIT`` arrays, in any order the same.

    The arrays are viewed as bytes, which pickle and stack many times faster than records.
    """
    if len(candidates) == 1:
        return candidates[0]
    stacked = np.array(candidates)
    _move_best_to_first_row(stacked.view(SPLIT))
    return stacked[0]


@kernel("splits", exact=True)
def _move_best_to_first_row(splits: np.ndarray) -> None:
    for row in range(1, len(splits)):
        for index in range(splits.shape[1]):
            split, best = splits[row, index], splits[0, index]
            if split["column"] >= 0 and _outranks(
                split["score"], split["categorical"], split["column"], best
            ):
                splits[0, index] = split


@exact_helper
def _outranks(score: float, categorical: bool, column: int, best: Any) -> bool:
    """Ties go to numeric columns, and then to the lowest column."""
    if best["column"] < 0 or score != best["score"]:
        return best["column"] < 0 or score > best["score"]
    return column < best["column"] if categorical == best["categorical"] else not categorical


@exact_helper
def evaluate_leaf(gradient: int, hessian: int, limits: Any, l2: float) -> tuple[float, float]:
    """Return a leaf's step and its score."""
    gradient_sum, curvature = gradient * limits.gradient_unit, hessian * limits.hessian_unit + l2
    step = min(limits.upper, max(limits.lower, -gradient_sum / curvature if curvature else 0.0))
    return step, -step * (gradient_sum + 0.5 * curvature * step)


@exact_helper
def _score_split(g: int, h: int, n: int, total: Any, limits: Any, l2: float, sign: int) -> float:
    """Return the two leaves' score, given the left one's sums, or -inf if they are not allowed."""
    smaller = min(h, total[1] - h)
    if min(n, total[2] - n) < limits.min_rows or smaller <= 0:
        return -np.inf
    left_step, left = evaluate_leaf(g, h, limits, l2)
    right_step, right = evaluate_leaf(total[0] - g, total[1] - h, limits, l2)
    if smaller * limits.hessian_unit < limits.min_hessian or sign * (right_step - left_step) < 0:
        return -np.inf
    return left + right


@exact_helper
def find_split(
    histogram: np.ndarray,
    first_slot: int,
    total: tuple[int, int, int],
    layout: Any,
    columns: np.ndarray,
    limits: Any,
    split: Any,
) -> None:
    """Write the best split of some increasing ``columns`` to the record ``split``.

    ``histogram`` starts at ``first_slot`` of the ``ColumnLayout``, and ``total`` is its sums.
    """
    node_score = evaluate_leaf(total[0], total[1], limits, limits.l2)[1]
    split["score"] = node_score + abs(node_score) * _ROUNDING + limits.min_gain
    split["column"], split["left"] = -1, 0
    _find_threshold(histogram, first_slot, total, layout, columns, limits, split)
    _find_subset(histogram, first_slot, total, layout, columns, limits, split)
    split["gain"] = split["score"] - node_score


@exact_helper
def _scale_score(score: float, limits: Any) -> float:
    """Return a little under twice ``score``, in the integer units of the histogram."""
    if score < _MIN_BOUNDED_SCORE:
        return 0.0
    return score / limits.gradient_unit * (limits.hessian_unit / limits.gradient_unit) * (2 - 1e-9)


@exact_helper
def _find_threshold(
    histogram: np.ndarray,
    first_slot: int,
    total: Any,
    layout: Any,
    columns: np.ndarray,
    limits: Any,
    split: Any,
) -> None:
    best, column, cut, missing_left, left_sums = split["score"], -1, 0, False, total
    bound, l2 = _scale_score(best, limits), limits.l2 / limits.hessian_unit
    offsets, min_rows = layout.offsets, int(limits.min_rows)
    for j in columns:
        if layout.categorical[j]:
            continue
        missing, sign = offsets[j + 1] - 1 - first_slot, layout.monotone[j]
        for with_missing in range(1 + (histogram[missing, 2] > 0)):
            g = histogram[missing, 0] * with_missing
            h = histogram[missing, 1] * with_missing
            n = histogram[missing, 2] * with_missing
            for slot in range(offsets[j] - first_slot, missing):
                index = unsigned(slot)
                g, h, n = g + histogram[index, 0], h + histogram[index, 1], n + histogram[index, 2]
                if n < min_rows:
                    continue
                if total[2] - n < min_rows:
                    break
                # The unclipped score is an upper bound, and comparing it takes no division.
                gl, gr, hl, hr = float(g), float(total[0] - g), h + l2, (total[1] - h) + l2
                if gl * gl * hr + gr * gr * hl < bound * (hl * hr) or not histogram[index, 2]:
                    continue
                score = _score_split(g, h, n, total, limits, limits.l2, sign)
                if score > best:
                    best, column, cut, missing_left = score, j, slot, with_missing == 1
                    bound, left_sums = _scale_score(best, limits), (g, h, n)
    if column < 0:
        return
    start, missing, last = offsets[column] - first_slot, offsets[column + 1] - 1 - first_slot, cut
    while last + 1 < missing and not histogram[last + 1, 2]:
        last += 1
    # Cut in the middle of a gap, or after every number if only missing values are on the right.
    cut = last if last + 1 == missing else (cut + last) // 2
    if not histogram[missing, 2]:
        missing_left = 2 * left_sums[2] >= total[2]
    split["score"], split["column"], split["l2"] = best, column, limits.l2
    split["threshold"], split["missing_left"] = layout.edges[first_slot + cut], missing_left
    split["categorical"] = False
    for k in range(3):
        split["left_sums"][k] = left_sums[k]
    for byte in range(32):
        split["left_bins"][byte] = (1 << min(8, max(0, cut - start + 1 - 8 * byte))) - 1
    split["left_bins"][(missing - start) >> 3] |= missing_left << ((missing - start) & 7)


@exact_helper
def _find_subset(
    histogram: np.ndarray,
    first_slot: int,
    total: Any,
    layout: Any,
    columns: np.ndarray,
    limits: Any,
    split: Any,
) -> None:
    """Try each category alone, then those with the lowest or the highest mean gradients."""
    best, column, best_l2, size = split["score"], -1, limits.l2, 0
    order, means, subset = np.empty(256, np.int64), np.empty(256), np.empty(256, np.int64)
    l2 = limits.l2 + _SORTED_L2 * limits.row_hessian
    for j in columns:
        if not layout.categorical[j]:
            continue
        start, sorted_count = layout.offsets[j] - first_slot, 0
        for slot in range(start, layout.offsets[j + 1] - first_slot):
            g, h, n = histogram[slot, 0], histogram[slot, 1], histogram[slot, 2]
            score = _score_split(g, h, n, total, limits, limits.l2, 0)
            if score > best:
                best, column, best_l2, size, subset[0] = score, j, limits.l2, 1, slot
            if n >= _MIN_SORTED_ROWS:
                mean = g / (h * limits.hessian_unit + _SHRINKAGE * limits.row_hessian)
                index = sorted_count
                while index and means[index - 1] > mean:
                    order[index], means[index] = order[index - 1], means[index - 1]
                    index -= 1
                order[index], means[index] = slot, mean
                sorted_count += 1
        for descending in range(2):
            g = h = n = 0
            for i in range(min(_MAX_SUBSET_SIZE, (sorted_count + 1) // 2)):
                slot = order[sorted_count - 1 - i if descending else i]
                g, h, n = g + histogram[slot, 0], h + histogram[slot, 1], n + histogram[slot, 2]
                score = _score_split(g, h, n, total, limits, l2, 0)
                if score > best:
                    best, column, best_l2, size = score, j, l2, i + 1
                    for k in range(size):
                        subset[k] = order[sorted_count - 1 - k if descending else k]
    if column >= 0:
        split["score"], split["column"], split["l2"] = best, column, best_l2
        split["threshold"], split["missing_left"], split["categorical"] = np.inf, False, True
        start, stop = layout.offsets[column] - first_slot, layout.offsets[column + 1] - first_slot
        _set_left_categories(histogram, start, stop, subset[:size], split)


@exact_helper
def _set_left_categories(
    histogram: np.ndarray, start: int, stop: int, subset: np.ndarray, split: Any
) -> None:
    """Missing and unknown categories always go right, so the side without them is the left."""
    bits, sums, has_missing = split["left_bins"], split["left_sums"], False
    bits[:], sums[:] = 0, 0
    for slot in subset:
        bits[(slot - start) >> 3] |= 1 << ((slot - start) & 7)
        has_missing |= slot == stop - 1
    for code in range(stop - start):
        bits[code >> 3] ^= has_missing << (code & 7)
        for k in range(3):
            sums[k] += histogram[start + code, k] * (bits[code >> 3] >> (code & 7) & 1)
