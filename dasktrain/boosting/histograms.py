"""Sum gradients, hessians and rows by bin, as integers, so that no order changes the result.

A histogram has those three columns, a row for each slot, and a last row of totals. With sparse
rows, the slot of each column's zero stays empty until ``fill_zero_bins``.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from dasktrain._jit import add_pair, exact_helper, kernel, prefetch, unsigned
from dasktrain.boosting.binning import BinnedRows, ColumnLayout
from dasktrain.boosting.partitioning import RUN_ROWS, Partition, split_run

#: A pass over the runs sums this many nodes, whose histograms then fit in the cache together.
NODES_PER_PASS = 16
# The hessian and the count share 64 bits for up to ``_MAX_PACKED_ROWS``, so a bin takes one add.
_MAX_PACKED_ROWS, _COUNT_BITS = 2**16, 17
_HESSIAN_BITS, _GRADIENT_BITS = 30, 44
_PREFETCH_ROWS, _TILE_ROWS = 16, 4096
# The bins of this many columns about fill the L1 cache. It is a constant, so their loop unrolls.
_TILE_COLUMNS = 13
_STRIDE = 260  # past 256, so that the same bin of each column does not compete for the cache


def count_wide_bits(n_rows: int) -> int:
    """Return the bits that a gradient or a wide hessian has, if ``n_rows`` of them are summed."""
    return min(_GRADIENT_BITS, 62 - int(n_rows).bit_length())


class Units(NamedTuple):
    """The value of the integer 1 in a gradient and in a hessian.

    ``wide`` hessians have as many bits as gradients, which costs a second pass over the bins.
    """

    gradient: float
    hessian: float
    wide: bool = False

    @classmethod
    def choose(cls, max_gradient: float, max_hessian: float, n_rows: int, wide: bool) -> Units:
        """Return units, within a factor of 16 of the finest, whose sums cannot overflow."""
        max_bits = count_wide_bits(n_rows)

        def choose_unit(maximum: float, bits: int) -> float:
            exponent = max(-800, math.frexp(maximum)[1])
            return math.ldexp(1, 4 * ((exponent + 2) // 4) + 1 - bits)

        hessian_bits = max_bits if wide else min(max_bits, _HESSIAN_BITS)
        gradient, hessian = (
            choose_unit(max_gradient, max_bits),
            choose_unit(max_hessian, hessian_bits),
        )
        return cls(gradient, hessian, bool(wide))


class Workspace(NamedTuple):
    """One thread's scratch arrays. ``packed`` is all zeros between calls.

    ``packed[i, 0]`` has a node's gradient and its packed hessian and count in each bin, and
    ``packed[i, 1]`` its wide hessians. Columns start at ``packed_offsets``.
    """

    packed: np.ndarray
    packed_offsets: np.ndarray
    is_strided: bool
    pairs: np.ndarray
    partition_scratch: np.ndarray

    @classmethod
    def create(cls, layout: ColumnLayout, node_count: int, wide: bool) -> Workspace:
        # Evenly spaced columns need no offset to be loaded. That pays where most have many bins.
        strided = _STRIDE * np.arange(len(layout.offsets))
        is_strided = not layout.is_sparse and bool(strided[-1] <= 2 * len(layout.edges))
        offsets = (strided if is_strided else layout.offsets).astype(np.uint32)
        shape = (min(node_count, NODES_PER_PASS), 1 + wide, int(offsets[-1]) + 1, 2)
        pairs, scratch = np.empty((2, _TILE_ROWS), np.int64), np.empty((2, RUN_ROWS), np.uint16)
        return cls(np.zeros(shape, np.int64), offsets, is_strided, pairs, scratch)


@kernel("splits", "requests", "partition", "workspace", "histograms", exact=True)
def build_histograms(
    rows: BinnedRows,
    layout: ColumnLayout,
    derivatives: np.ndarray,
    units: Units,
    splits: np.ndarray,
    requests: np.ndarray,
    partition: Partition,
    workspace: Workspace,
    accumulate: bool,
    histograms: np.ndarray,
) -> None:
    """Write, or with ``accumulate`` add, a histogram for each of the ``requests``.

    A request is a node to sum and its parent to split first, which is -1 if that is not needed.
    """
    packed, bounds = workspace.packed, partition.bounds
    for first in range(0, len(requests), len(packed)):
        request_count, written = min(len(packed), len(requests) - first), -1 if accumulate else 0
        for run in range(bounds.shape[1] + 1):
            for i in range(request_count):
                node, parent = requests[first + i, 0], requests[first + i, 1]
                is_end, start, stop = run == bounds.shape[1], np.int64(0), np.int64(0)
                if not is_end:
                    if parent >= 0:
                        scratch = workspace.partition_scratch
                        split_run(rows, layout, splits[parent], parent, run, partition, scratch)
                    start, stop = np.int64(bounds[node, run, 0]), np.int64(bounds[node, run, 1])
                packed_count = packed[i, 0, -1, 1] & (2**_COUNT_BITS - 1)
                if is_end or packed_count + stop - start > _MAX_PACKED_ROWS:
                    histogram = histograms[first + i]
                    _unpack(layout.offsets, workspace, packed[i], written >> i & 1, histogram)
                    written |= 1 << i
                first_row = run * RUN_ROWS
                for tile in range(first_row + start, first_row + stop, _TILE_ROWS):
                    order = partition.order[tile : min(tile + _TILE_ROWS, first_row + stop)]
                    for plane in range(packed.shape[1]):
                        sums = packed[i, plane]
                        _quantize(
                            derivatives, first_row, order, units, plane, workspace.pairs, sums
                        )
                        _add_rows(rows, layout.is_sparse, first_row, order, workspace, sums)


@exact_helper
def _quantize(
    derivatives: np.ndarray,
    first_row: int,
    order: np.ndarray,
    units: Any,
    plane: int,
    pairs: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write the two integers that each row adds to its bins, and add them to the totals."""
    gradient, hessian = derivatives[0, first_row:], derivatives[1, first_row:]
    gradient_scale, hessian_scale = 1 / units.gradient, 1 / units.hessian
    first_total = second_total = np.int64(0)
    for i in range(len(order)):
        scaled_hessian = np.ceil(hessian[order[i]] * hessian_scale)
        first = np.int64(scaled_hessian if plane else np.rint(gradient[order[i]] * gradient_scale))
        second = np.int64(min(2.0**_HESSIAN_BITS - 1, scaled_hessian)) << _COUNT_BITS | 1
        pairs[0, i], pairs[1, i] = first, second
        first_total, second_total = first_total + first, second_total + second
    add_pair(sums, len(sums) - 1, first_total, second_total)


@exact_helper
def _add_rows(
    rows: Any, is_sparse: bool, first_row: int, order: np.ndarray, workspace: Any, sums: np.ndarray
) -> None:
    pairs, offsets = workspace.pairs, workspace.packed_offsets
    if is_sparse:
        indptr, slots = rows.indptr[first_row:], rows.slots
        for i in range(len(order)):
            prefetch(slots, indptr[order[min(i + _PREFETCH_ROWS, len(order) - 1)]])
            first, second = pairs[0, i], pairs[1, i]
            for entry in range(indptr[order[i]], indptr[order[i] + 1]):
                add_pair(sums, np.int64(slots[unsigned(entry)]), first, second)
    elif workspace.is_strided:
        _add_dense(rows.table[first_row:], None, order, pairs, sums)
    else:
        _add_dense(rows.table[first_row:], offsets, order, pairs, sums)


@exact_helper
def _add_dense(
    table: np.ndarray, offsets: Any, order: np.ndarray, pairs: np.ndarray, sums: np.ndarray
) -> None:
    remainder = table.shape[1] % _TILE_COLUMNS
    for left in range(0, table.shape[1] - remainder, _TILE_COLUMNS):
        _add_columns(table, left, _TILE_COLUMNS, offsets, order, pairs, sums)
    if remainder:
        _add_columns(table, table.shape[1] - remainder, remainder, offsets, order, pairs, sums)


@exact_helper
def _add_columns(
    table: np.ndarray,
    left: int,
    column_count: int,
    offsets: Any,
    order: np.ndarray,
    pairs: np.ndarray,
    sums: np.ndarray,
) -> None:
    flat, width = table.reshape(-1), table.shape[1]
    for i in range(len(order)):
        next_row = order[unsigned(min(i + _PREFETCH_ROWS, len(order) - 1))]
        prefetch(flat, next_row * width + left + column_count - 1)
        entry, first, second = unsigned(order[i] * width + left), pairs[0, i], pairs[1, i]
        for j in range(column_count):
            start = (
                (left + j) * _STRIDE if offsets is None else np.int64(offsets[unsigned(left + j)])
            )
            add_pair(sums, start + flat[entry + unsigned(j)], first, second)


@exact_helper
def _unpack(
    offsets: np.ndarray, workspace: Any, packed: np.ndarray, accumulate: int, histogram: np.ndarray
) -> None:
    """Move a node's ``packed`` sums to its histogram."""
    span_count, is_wide = len(offsets) if workspace.is_strided else 1, len(packed) > 1
    for span in range(span_count):
        stop = offsets[span + 1] if span + 1 < span_count else len(histogram)
        shift = np.int64(workspace.packed_offsets[span]) - offsets[span]
        for slot in range(offsets[span], stop):
            source, target = unsigned(slot + shift), unsigned(slot)
            g, word = packed[0, source, 0], packed[0, source, 1]
            h, n = word >> _COUNT_BITS, word & (2**_COUNT_BITS - 1)
            packed[0, source, 0] = packed[0, source, 1] = 0
            if is_wide:
                h, packed[1, source, 0], packed[1, source, 1] = packed[1, source, 0], 0, 0
            if accumulate:
                g, h, n = (
                    g + histogram[target, 0],
                    h + histogram[target, 1],
                    n + histogram[target, 2],
                )
            histogram[target, 0], histogram[target, 1], histogram[target, 2] = g, h, n


@exact_helper
def sum_slots(partials: np.ndarray, index: int, start: int, out: np.ndarray) -> None:
    """Sum histogram ``index`` of each row of ``partials`` into ``out``, from slot ``start``."""
    target = out.reshape(-1)
    for row in range(len(partials)):
        source = partials[row, index].reshape(-1)[3 * start :]
        for i in range(len(target)):
            target[i] = source[i] + (target[i] if row else 0)


@kernel("partials", "block")
def merge_slots(partials: np.ndarray, start: int, block: np.ndarray) -> None:
    """Sum the threads' histograms into ``block``: their slots from ``start``, then the totals."""
    for index in range(len(block)):
        sum_slots(partials, index, start, block[index, :-1])
        sum_slots(partials, index, partials.shape[2] - 1, block[index, -1:])


@exact_helper
def fill_zero_bins(
    layout: Any, columns: np.ndarray, total: np.ndarray, first_slot: int, histogram: np.ndarray
) -> None:
    """Give the bin of each column's zero the difference between the total and its other bins."""
    for j in columns:
        for k in range(3):
            remainder = total[k]
            for slot in range(layout.offsets[j], layout.offsets[j + 1]):
                remainder -= histogram[slot - first_slot, k]
            histogram[layout.zeros[j] - first_slot, k] = remainder
