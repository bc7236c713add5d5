"""CBOW's replicas of the context table, and the merge of their updates.

Summing updates overshoots where the shards agree, and averaging discards most of what a rare word
learned. So each row takes ``min(1, 1.5 * sum(|delta|**2) / |sum(delta)|**2)`` of the sum: all of it
if the deltas are orthogonal, and one and a half times their mean if they are equal.

A replica has only the rows that its windows use. Rows and deltas travel as int16 with a scale for
each row. Deltas are integer multiples of one unit, so their sum is exact in any order: a worker can
send the sum over its own shards, and the result does not depend on which shards those are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dasktrain._jit import exact_helper, kernel, prefetch, unsigned
from dasktrain._lanes import (
    WIDTH,
    add_shifted,
    add_to,
    empty_table,
    fused,
    load,
    load_integers,
    spread,
    store,
    store_integers,
    totals,
)
from dasktrain._sizeof import Sized
from dasktrain.embedding.token_blocks import get_word

# At 2, a row that overshoots ends as far from the optimum as it started.
_OVER_RELAXATION = 1.5
_MAX_DELTA_NORM = 64.0
# Below the limit of int16, to allow for rounding.
_MAX_QUANTIZED = 32_000
_MIN_SQUARE = 1e-30
_PREFETCH_DISTANCE = 6


@dataclass(frozen=True)
class QuantizedTable(Sized):
    """Row ``i`` is ``values[i] * scales[i]``."""

    values: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_floats(cls, table: np.ndarray) -> Self:
        result = cls(np.empty(table.shape, np.int16), np.empty(len(table), np.float32))
        _quantize(table, result.values, result.scales)
        return result

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        values = np.concatenate([table.values for table in tables])
        return cls(values, np.concatenate([table.scales for table in tables]))

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        replica = empty_table(len(rows), self.values.shape[1])
        _dequantize(self.values, self.scales, rows, replica)
        return replica


@exact_helper
def _sum_lanes(lanes: Any) -> Any:
    return totals(lanes, lanes, lanes, lanes)[0]


@kernel("values", "scales", exact=True)
def _quantize(table: np.ndarray, values: np.ndarray, scales: np.ndarray) -> None:
    """A row's norm sets its scale, since that bounds the elements."""
    width = table.shape[1]
    for i in range(len(table)):
        squares = spread(_MIN_SQUARE)
        for j in range(i * width, (i + 1) * width, WIDTH):
            squares = fused(load(table, j), load(table, j), squares)
        scales[i] = np.sqrt(_sum_lanes(squares)) / np.float32(_MAX_QUANTIZED)
        factor = spread(np.float32(1) / scales[i])
        for j in range(i * width, (i + 1) * width, WIDTH):
            store_integers(values, j, load(table, j) * factor)


@exact_helper
def _prefetch_row(values: np.ndarray, rows: np.ndarray, index: Any) -> None:
    start = rows[min(index, len(rows) - 1)] * values.shape[1]
    for j in range(0, values.shape[1], 2 * WIDTH):
        prefetch(values, start + j)


@kernel("replica", exact=True)
def _dequantize(
    values: np.ndarray, scales: np.ndarray, rows: np.ndarray, replica: np.ndarray
) -> None:
    width = values.shape[1]
    for i in range(len(rows)):
        _prefetch_row(values, rows, i + _PREFETCH_DISTANCE)
        start, scale = rows[i] * width, spread(scales[rows[i]])
        for j in range(0, width, WIDTH):
            store(replica, i * width + j, load_integers(values, start + j) * scale)


def compact_tokens(
    tokens: np.ndarray, windows: np.ndarray, centre_slots: slice, word_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that ``windows`` use, and the words of ``tokens`` as indices into them.

    All of ``centre_slots`` count as used, so that their indices are consecutive.
    """
    is_used, words = np.zeros(word_count, np.bool_), np.empty_like(tokens)
    is_used[centre_slots] = True
    return _compact_tokens(tokens, windows, is_used, words), words


@kernel("is_used", "words")
def _compact_tokens(
    tokens: np.ndarray, windows: np.ndarray, is_used: np.ndarray, words: np.ndarray
) -> np.ndarray:
    for w in range(len(windows)):
        for i in range(windows[w, 1], windows[w, 2]):
            is_used[get_word(tokens[unsigned(i)])] = True
    indices, rows = np.empty(len(is_used), np.int32), np.empty(len(is_used), np.int32)
    row_count = 0
    for row in range(len(is_used)):
        indices[row], rows[unsigned(row_count)] = row_count, row
        row_count += is_used[row]
    for i in range(len(tokens)):
        words[i] = indices[get_word(tokens[i])]
    return rows[:row_count]


@dataclass(frozen=True)
class Update(Sized):
    """Row ``rows[i]`` changes by ``deltas[i] << shifts[i]``, in the unit of ``_compute_unit``.

    ``squares`` has the squared norm of each delta or, in a sum, the sum of its terms' norms.
    """

    rows: np.ndarray
    deltas: np.ndarray
    shifts: np.ndarray
    squares: np.ndarray

    @classmethod
    def allocate(cls, rows: np.ndarray, width: int) -> Self:
        deltas, shifts = np.empty((len(rows), width), np.int16), np.empty(len(rows), np.uint8)
        return cls(rows, deltas, shifts, np.empty(len(rows), np.int64))

    @classmethod
    def make_zeros(cls, slots: slice, width: int) -> Self:
        """Return the identity of a sum over the rows in ``slots``."""
        rows = np.arange(slots.start, slots.stop, dtype=np.int32)
        deltas, shifts = np.zeros((len(rows), width), np.int32), np.zeros(len(rows), np.uint8)
        return cls(rows, deltas, shifts, np.zeros(len(rows), np.int64))

    def __getitem__(self, segment: slice) -> Update:
        return Update(*(array[segment] for array in vars(self).values()))

    def store_difference(
        self, replica: np.ndarray, table: QuantizedTable, shard_count: int
    ) -> None:
        """Set this to ``replica`` minus the ``rows`` of ``table``."""
        unit = _compute_unit(shard_count)
        _subtract(replica, table.values, table.scales, unit, *vars(self).values())

    def add_segments(self, other: Update, segments: np.ndarray) -> None:
        """Add to a result of ``make_zeros``. ``segments`` has starts and stops in ``other``."""
        _accumulate(*vars(other).values(), segments, self.rows[0], self.deltas, self.squares)


def _compute_unit(shard_count: int) -> float:
    """Return a power of two at which the sums of deltas and of squares cannot overflow."""
    return 2 * _MAX_DELTA_NORM / 2 ** ((2**31 // shard_count).bit_length() - 1)


@kernel("deltas", "shifts", "squares", exact=True)
def _subtract(
    replica: np.ndarray,
    values: np.ndarray,
    scales: np.ndarray,
    unit: float,
    rows: np.ndarray,
    deltas: np.ndarray,
    shifts: np.ndarray,
    squares: np.ndarray,
) -> None:
    width = replica.shape[1]
    delta = np.empty(width, np.float32)
    for i in range(len(rows)):
        _prefetch_row(values, rows, i + _PREFETCH_DISTANCE)
        start, scale, lanes = rows[i] * width, spread(scales[rows[i]]), spread(0)
        for j in range(0, width, WIDTH):
            difference = load(replica, i * width + j) - load_integers(values, start + j) * scale
            store(delta, j, difference)
            lanes = fused(difference, difference, lanes)
        norm, factor, shift = float(np.sqrt(np.float64(_sum_lanes(lanes)))), 1 / unit, 0
        if not norm < np.inf:  # the loss or the centres report the divergence
            delta[:], norm = 0, 0.0
        elif norm > _MAX_DELTA_NORM:
            factor *= _MAX_DELTA_NORM / norm
        squares[i] = np.int64(norm * factor) ** 2
        while np.int64(norm * factor) >> shift >= _MAX_QUANTIZED:
            shift += 1
        shifts[i], scale = shift, spread(np.float32(factor / (1 << shift)))
        for j in range(0, width, WIDTH):
            store_integers(deltas, i * width + j, load(delta, j) * scale)


@kernel("total_deltas", "total_squares", exact=True)
def _accumulate(
    rows: np.ndarray,
    deltas: np.ndarray,
    shifts: np.ndarray,
    squares: np.ndarray,
    segments: np.ndarray,
    first_row: int,
    total_deltas: np.ndarray,
    total_squares: np.ndarray,
) -> None:
    width = deltas.shape[1]
    for segment in range(len(segments)):
        for i in range(segments[segment, 0], segments[segment, 1]):
            row, shift = rows[i] - first_row, np.int32(shifts[i])
            total_squares[row] += squares[i]
            for j in range(0, width, WIDTH):
                add_shifted(total_deltas, row * width + j, deltas, i * width + j, shift)


def sum_segments(update: Update, segments: np.ndarray, slots: slice) -> Update:
    """Sum some segments of ``update``, whose rows are in ``slots``. A single one stays sparse."""
    if len(segments) == 1:
        return update[slice(*segments[0])]
    total = Update.make_zeros(slots, update.deltas.shape[1])
    total.add_segments(update, segments)
    return total


def apply_updates(
    block: np.ndarray, slots: slice, updates: Sequence[Update], shard_count: int
) -> None:
    """Merge ``updates``, which together cover all the shards, into the ``block`` of ``slots``."""
    total = Update.make_zeros(slots, block.shape[1])
    for update in updates:
        total.add_segments(update, np.array([[0, len(update.rows)]]))
    _merge(block, total.deltas, total.squares, _compute_unit(shard_count))


@kernel("block", exact=True)
def _merge(block: np.ndarray, deltas: np.ndarray, squares: np.ndarray, unit: float) -> None:
    width = block.shape[1]
    for i in range(len(block)):
        lanes = spread(0)
        for j in range(i * width, (i + 1) * width, WIDTH):
            lanes = fused(load_integers(deltas, j), load_integers(deltas, j), lanes)
        fraction = min(1.0, _OVER_RELAXATION * squares[i] / max(1.0, _sum_lanes(lanes)))
        step = spread(np.float32(fraction * unit))
        for j in range(i * width, (i + 1) * width, WIDTH):
            add_to(block, j, step * load_integers(deltas, j))
