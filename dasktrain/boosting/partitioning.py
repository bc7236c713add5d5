"""Keep rows grouped by the tree node that they have reached.

Rows are partitioned within *runs* of ``RUN_ROWS``. A run's bins then stay in the cache from the
split of its nodes to their histograms, and a row's index takes two bytes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dasktrain._jit import exact_helper, kernel, unsigned
from dasktrain.boosting.binning import BinnedRows, ColumnLayout
from dasktrain.boosting.forest import NODE, count_below, goes_right
from dasktrain.boosting.splitting import SPLIT

RUN_ROWS = 2**15
_ALL_ACTIVE = np.empty(0, bool)


class Partition(NamedTuple):
    """``order`` lists each run's rows, counted from its start: the active ones, then the others.

    ``bounds[node, run]`` is the start and the stop of a node's active rows in that list.
    """

    order: np.ndarray
    bounds: np.ndarray


class Routes(NamedTuple):
    """A finished tree: its ``SPLIT`` records, its ``inner`` nodes from the top, and its leaves."""

    splits: np.ndarray
    inner: np.ndarray
    leaves: np.ndarray


def create_partition(row_count: int, node_count: int, active: np.ndarray | None) -> Partition:
    """Return a partition with the ``active`` rows, or all of them, at the root."""
    bounds = np.empty((node_count, -(-row_count // RUN_ROWS), 2), np.uint16)
    partition = Partition(np.empty(row_count, np.uint16), bounds)
    _fill_root(_ALL_ACTIVE if active is None else active, partition)
    return partition


def create_routes(tree: np.ndarray, layout: ColumnLayout) -> Routes:
    """Express a tree of ``NODE`` records in the bins that it was grown on."""
    splits, is_leaf = np.zeros(len(tree), SPLIT), tree["left"] == np.arange(len(tree))
    inner, leaves = (np.flatnonzero(mask).astype(np.int32) for mask in (~is_leaf, is_leaf))
    # Numba caches a signature for each dtype object, and every unpickled array has its own.
    _convert_splits(tree.view(NODE), inner, layout, splits)
    return Routes(splits, inner, leaves)


@kernel("partition")
def _fill_root(active: np.ndarray, partition: Partition) -> None:
    for run in range(partition.bounds.shape[1]):
        order, start = partition.order[run * RUN_ROWS : (run + 1) * RUN_ROWS], run * RUN_ROWS
        active_count, inactive_start = len(order), len(order)
        for row in range(len(order)):
            order[row] = row
        if len(active):
            active_count = 0
            for row in range(len(order)):
                # Both ends are written, which needs no branch. A later row overwrites the other.
                order[unsigned(active_count)] = order[unsigned(inactive_start - 1)] = row
                active_count += active[unsigned(start + row)]
                inactive_start -= not active[unsigned(start + row)]
        partition.bounds[0, run, 0], partition.bounds[0, run, 1] = 0, active_count


@kernel("splits", exact=True)
def _convert_splits(
    tree: np.ndarray, inner: np.ndarray, layout: ColumnLayout, splits: np.ndarray
) -> None:
    for index in inner:
        node, split = tree[index], splits[index]
        column = count_below(layout.features, 0, len(layout.features), node["feature"])
        split["column"], split["left"], start = column, node["left"], layout.offsets[column]
        for code in range(layout.offsets[column + 1] - start):
            is_left = not goes_right(node, layout.edges[start + code])
            split["left_bins"][code >> 3] |= is_left << (code & 7)


@exact_helper
def split_run(
    rows: Any, layout: Any, split: Any, node: int, run: int, partition: Any, scratch: np.ndarray
) -> None:
    """Divide a node's rows in one run between its children, keeping their order.

    ``scratch`` has two rows of ``RUN_ROWS`` uint16 values.
    """
    bounds, first_row, column = partition.bounds, run * RUN_ROWS, split["column"]
    start, stop = np.int64(bounds[node, run, 0]), np.int64(bounds[node, run, 1])
    order, codes, right_rows = partition.order[first_row + start :], scratch[0], scratch[1]
    # The bins are gathered first, so that the cache misses overlap.
    if layout.is_sparse:
        low, high = layout.offsets[column], layout.offsets[column + 1]
        for i in range(stop - start):
            row, slot = first_row + order[i], layout.zeros[column]
            entry, end = rows.indptr[row], rows.indptr[row + 1]
            if entry < end:
                stored = rows.slots[entry + count_below(rows.slots, entry, end - entry, low)]
                slot = stored if low <= stored < high else slot
            codes[i] = slot - low
    else:
        width = unsigned(rows.table.shape[1])
        table = rows.table.reshape(-1)[first_row * rows.table.shape[1] + column :]
        for i in range(stop - start):
            codes[i] = table[order[i] * width]
    left_bins, left_count = split["left_bins"], unsigned(0)
    for i in range(stop - start):
        row, code = order[i], unsigned(codes[i])
        order[left_count] = right_rows[unsigned(i) - left_count] = row
        left_count += left_bins[code >> unsigned(3)] >> (code & unsigned(7)) & unsigned(1)
    middle, left = start + np.int64(left_count), split["left"]
    for i in range(stop - middle):
        order[left_count + unsigned(i)] = right_rows[i]
    bounds[left, run, 0], bounds[left, run, 1] = start, middle
    bounds[left + 1, run, 0], bounds[left + 1, run, 1] = middle, stop


@kernel("partition", "margins", exact=True)
def route_rows(
    rows: BinnedRows,
    layout: ColumnLayout,
    routes: Routes,
    pending: np.ndarray,
    partition: Partition,
    values: np.ndarray,
    output: int,
    margins: np.ndarray,
) -> None:
    """Split the ``pending`` nodes, and add each leaf's item of ``values`` to its rows' margins.

    The inactive rows are then routed from the root, which overwrites the partition's bounds.
    """
    scratch, bounds = np.empty((2, RUN_ROWS), np.uint16), partition.bounds
    for run in range(bounds.shape[1]):
        order = partition.order[run * RUN_ROWS : (run + 1) * RUN_ROWS]
        run_margins, active_count = margins[run * RUN_ROWS :], bounds[0, run, 1]
        for inactive in range(1 + (len(routes.leaves) > 0 and active_count < len(order))):
            if inactive:
                bounds[0, run, 0], bounds[0, run, 1] = active_count, len(order)
            for i in range(len(routes.inner) if inactive else len(pending)):
                node = routes.inner[i] if inactive else pending[i]
                split_run(rows, layout, routes.splits[node], node, run, partition, scratch)
            for index in range(len(routes.leaves)):
                leaf, value = routes.leaves[index], values[index]
                for i in range(bounds[leaf, run, 0], bounds[leaf, run, 1]):
                    run_margins[order[unsigned(i)], unsigned(output)] += value
