"""Grow one tree from histograms. Every worker runs this on the same splits, so all get that tree.

The tree is the one that repeatedly splitting the leaf of the highest gain gives. Each *pass* builds
histograms, searches them, and selects the nodes of the next pass. Where a pass costs an exchange,
it speculatively expands many nodes that could still be among the best, so a tree takes about as
many passes as it has levels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dasktrain._jit import exact_helper, kernel
from dasktrain._random import mix, uniform
from dasktrain.boosting.binning import BinnedRows, ColumnLayout
from dasktrain.boosting.forest import NODE
from dasktrain.boosting.histograms import (
    Units,
    Workspace,
    build_histograms,
    fill_zero_bins,
    sum_slots,
)
from dasktrain.boosting.partitioning import Partition, Routes
from dasktrain.boosting.splitting import SPLIT, Limits, evaluate_leaf, find_split

MAX_LEAVES = 2**14
# ``path`` has a bit for each branch from the root. ``histogram`` is an index in the pool, or -1.
# A node that cannot be split counts as searched. An expanded one has had its rows partitioned.
_GROWING_NODE = np.dtype(
    [
        ("sums", "i8", (3,)),
        ("value", "f8"),
        ("lower", "f8"),
        ("upper", "f8"),
        ("path", "u8"),
        ("depth", "i4"),
        ("histogram", "i4"),
        ("is_searched", "?"),
        ("is_expanded", "?"),
    ],
    align=True,
)
# The number of items in use in each array of a ``_TreeState``.
_COUNTS = np.dtype([(name, "i8") for name in ("nodes", "heap", "inner", "requests", "free")])


class GrowthSettings(NamedTuple):
    """All are ints but the fractions. The last three change the cost of a tree, and not the tree.

    A pass expands up to ``max_expansions`` nodes with up to ``max_requests`` histograms, which is
    at least 2. If more than ``max_kept`` histograms await subtraction, some are dropped.
    """

    max_depth: int
    max_leaves: int
    tree_column_fraction: float
    node_column_fraction: float
    max_expansions: int = 1
    max_requests: int = 2
    max_kept: int = 0

    @property
    def max_nodes(self) -> int:
        """The final tree needs two nodes for each leaf. The others are for speculation."""
        return 8 * self.max_leaves

    @property
    def is_leaf_limited(self) -> bool:
        """Whether ``max_leaves`` can end a tree, and so make a speculative expansion useless."""
        return self.max_leaves.bit_length() <= self.max_depth


class _TreeState(NamedTuple):
    """``inner`` lists the nodes that are certain to be split, and ``heap`` the next candidates.

    A row of ``requests`` is a node to build; its parent, if that is still to be partitioned; and
    its sibling, if that is derived by subtraction. ``free`` lists unused histograms of ``pool``.
    """

    counts: np.ndarray
    nodes: np.ndarray
    splits: np.ndarray
    heap: np.ndarray
    inner: np.ndarray
    requests: np.ndarray
    free: np.ndarray
    pool: np.ndarray
    columns: np.ndarray
    key: np.uint64


class Grower:
    """While there are ``requests``: build them, ``search`` them, and ``advance`` with the result.

    This worker searches the slots in ``slot_range``. ``seed`` is a seed, a round and an output.
    """

    def __init__(
        self,
        layout: ColumnLayout,
        settings: GrowthSettings,
        limits: Limits,
        units: Units,
        seed: tuple[int, int, int],
        slot_range: range,
    ) -> None:
        self.units, self._layout, self._settings = units, layout, settings
        self._limits = Limits(units.gradient, units.hessian, *limits[2:])
        self._first_slot = slot_range.start
        pool_size = settings.max_kept + settings.max_requests
        columns, key = _sample_tree_columns(
            len(layout.features), settings.tree_column_fraction, np.uint64(seed[0]), *seed[1:]
        )
        self._state = _TreeState(
            np.zeros(1, _COUNTS),
            np.empty(settings.max_nodes, _GROWING_NODE),
            np.empty(settings.max_nodes, SPLIT),
            np.empty(settings.max_nodes, np.int32),
            np.empty(settings.max_leaves, np.int32),
            np.empty((settings.max_requests, 3), np.int32),
            np.arange(pool_size, dtype=np.int32)[::-1].copy(),
            np.empty((pool_size, len(slot_range), 3), np.int64),
            columns,
            np.uint64(key),
        )
        self.splits = self._state.splits
        _create_root(self._state, self._limits)
        self.requests = self._state.requests[:1]

    def search(
        self, partials: np.ndarray, first_index: int, column_range: range, results: np.ndarray
    ) -> None:
        """Write two ``SPLIT`` records for each request: the node's best, and its sibling's.

        The requests' histograms are the sums of ``partials[:, first_index:]``. Threads may search
        disjoint column ranges at the same time.
        """
        span = (self._first_slot, column_range.start, column_range.stop)
        args = (self._layout, self._settings, self._limits, partials, first_index, *span, results)
        _search_requests(self._state, *args)

    def advance(self, results: np.ndarray) -> None:
        """Take the best ``results`` of all the columns, and set the next ``requests``."""
        count = _advance(self._state, self._layout, self._settings, self._limits, results)
        self.requests = self._state.requests[:count]

    def grow_locally(
        self, rows: BinnedRows, derivatives: np.ndarray, partition: Partition, workspace: Workspace
    ) -> None:
        """Run all the passes in one compiled call, given all the rows."""
        count = self._settings.max_requests
        partials = np.empty((1, count, len(self._layout.edges) + 1, 3), np.int64)
        data = (rows, derivatives, self.units, partition, workspace)
        args = (self._layout, self._settings, self._limits, *data, partials)
        _grow(self._state, *args, np.empty(2 * count, SPLIT))
        self.requests = self._state.requests[:0]

    def list_expanded_nodes(self) -> np.ndarray:
        """Return the nodes that earlier passes have partitioned, parents first."""
        nodes = self._state.nodes[: self._state.counts["nodes"][0]]
        return np.flatnonzero(nodes["is_expanded"]).astype(np.int32)

    def export_tree(self) -> tuple[np.ndarray, Routes, np.ndarray]:
        """Return the tree as ``NODE`` records, its routes, and its inner nodes not yet expanded."""
        inner = self._state.inner[: self._state.counts["inner"][0]]
        tree, leaves = np.zeros(2 * len(inner) + 1, NODE), np.empty(len(inner) + 1, np.int32)
        _export(self._state, self._layout.features, self.units.hessian, tree, leaves)
        pending = inner[~self._state.nodes["is_expanded"][inner]]
        return tree, Routes(self.splits, inner, leaves), pending


@exact_helper
def _sample_columns(columns: np.ndarray, fraction: float, key: Any) -> np.ndarray:
    """Return a ``fraction`` of the columns, in order (Knuth's selection sampling)."""
    if fraction == 1:
        return columns
    sample = np.empty(min(len(columns), max(1, round(fraction * len(columns)))), np.int64)
    count = 0
    for i in range(len(columns)):
        if uniform(key, i) * (len(columns) - i) < len(sample) - count:
            sample[count], count = columns[i], count + 1
    return sample


@kernel(exact=True)
def _sample_tree_columns(
    column_count: int, fraction: float, seed: np.uint64, round_index: int, output: int
) -> tuple[np.ndarray, np.uint64]:
    """Return a tree's columns, and the key of its nodes' samples."""
    columns, key = np.empty(column_count, np.int64), mix(mix(~seed, round_index), output)
    for j in range(column_count):
        columns[j] = j
    return _sample_columns(columns, fraction, mix(key, 0)), mix(key, 1)


@kernel("state")
def _create_root(state: _TreeState, limits: Limits) -> None:
    root, counts = state.nodes[0], state.counts[0]
    root["lower"], root["upper"], root["path"], root["depth"] = limits.lower, limits.upper, 0, 0
    root["is_searched"] = root["is_expanded"] = False
    counts["nodes"], counts["free"] = 1, len(state.free)
    _add_request(state, 0, -1, -1)


@exact_helper
def _bound_limits(limits: Any, node: Any) -> Limits:
    return Limits(*(limits[:-2] + (node["lower"], node["upper"])))  # noqa: RUF005


@exact_helper
def _find_position(columns: np.ndarray, column: int) -> int:
    position = 0
    while position < len(columns) and columns[position] < column:
        position += 1
    return position


@exact_helper
def _select_range(columns: np.ndarray, start: int, stop: int) -> np.ndarray:
    return columns[_find_position(columns, start) : _find_position(columns, stop)]


@kernel("state", "partials", "results", exact=True)
def _search_requests(
    state: _TreeState,
    layout: ColumnLayout,
    settings: GrowthSettings,
    limits: Limits,
    partials: np.ndarray,
    first_index: int,
    first_slot: int,
    first_column: int,
    stop_column: int,
    results: np.ndarray,
) -> None:
    nodes, total = state.nodes, np.empty((1, 3), np.int64)
    start, stop = (
        layout.offsets[first_column] - first_slot,
        layout.offsets[stop_column] - first_slot,
    )
    for i in range(state.counts[0]["requests"]):
        index, sibling = state.requests[i, 0], state.requests[i, 2]
        built = state.pool[nodes[index]["histogram"]]
        sum_slots(partials, first_index + i, start, built[start:stop])
        sum_slots(partials, first_index + i, partials.shape[2] - 1, total)
        for k in range(3 * (index == 0)):  # every thread writes the same sums
            nodes[0]["sums"][k] = total[0, k]
        if layout.is_sparse:
            columns = _select_range(state.columns, first_column, stop_column)
            fill_zero_bins(layout, columns, total[0], first_slot, built)
        if sibling >= 0:
            derived = state.pool[nodes[sibling]["histogram"], start:stop].reshape(-1)
            subtrahend = built[start:stop].reshape(-1)
            for k in range(len(derived)):
                derived[k] -= subtrahend[k]
        for side in range(2):
            split, node = results[2 * i + side], nodes[max(0, sibling) if side else index]
            split["column"] = -1
            if (side and sibling < 0) or node["is_searched"]:
                continue
            key = mix(mix(state.key, node["depth"]), node["path"])
            columns = _sample_columns(state.columns, settings.node_column_fraction, key)
            columns = _select_range(columns, first_column, stop_column)
            histogram, sums = state.pool[node["histogram"]], node["sums"]
            node_total, node_limits = (sums[0], sums[1], sums[2]), _bound_limits(limits, node)
            find_split(histogram, first_slot, node_total, layout, columns, node_limits, split)


@kernel("state", "results", exact=True)
def _advance(
    state: _TreeState,
    layout: ColumnLayout,
    settings: GrowthSettings,
    limits: Limits,
    results: np.ndarray,
) -> int:
    """Return the number of new requests, which is 0 once the tree is finished."""
    counts, nodes, splits = state.counts[0], state.nodes, state.splits
    _record_results(state, settings, results)
    if counts["nodes"] == 1:
        sums = nodes[0]["sums"]
        nodes[0]["value"] = evaluate_leaf(sums[0], sums[1], limits, limits.l2)[0]
        counts["heap"] = _push(state.heap, 0, 0, nodes, splits)
    # Best-first order is exact up to the first node whose children are not searched. From there
    # it continues on a copy of the heap, as if such children had no splits.
    heap, size, split_count = state.heap, counts["heap"], counts["inner"]
    counts["requests"] = expansion_count = 0
    while size and split_count + 1 < settings.max_leaves:
        index, is_last = heap[0], split_count + 2 == settings.max_leaves
        if not splits[index]["left"]:
            if expansion_count and counts["nodes"] + 2 * settings.max_leaves >= len(nodes):
                break
            _create_children(state, layout, settings, limits, index)
        left = splits[index]["left"]
        is_ready = is_last or (nodes[left]["is_searched"] and nodes[left + 1]["is_searched"])
        if not is_ready:
            _request_children(state, index)
            expansion_count += 1
            is_full = counts["requests"] + 2 > settings.max_requests
            if is_full or expansion_count == settings.max_expansions:
                break
            heap = heap.copy() if expansion_count == 1 else heap
        size, split_count = _pop(heap, size, nodes, splits), split_count + 1
        for child in range(left, left + 2 * is_ready):
            size = _push(heap, size, child, nodes, splits)
        if not expansion_count:
            state.inner[split_count - 1], counts["inner"], counts["heap"] = index, split_count, size
    return counts["requests"]


@exact_helper
def _record_results(state: Any, settings: Any, results: np.ndarray) -> None:
    """Store the splits, and free the histograms that no subtraction will need."""
    counts, nodes, requests = state.counts[0], state.nodes, state.requests
    for i in range(2 * counts["requests"]):
        index, parent = requests[i >> 1, 2 * (i & 1)], requests[i >> 1, 1]
        if parent >= 0:
            nodes[parent]["is_expanded"] = True
        if index >= 0:
            node, state.splits[index] = nodes[index], results[i]
            node["is_searched"] = True
            is_needed = results[i]["column"] >= 0 and node["depth"] + 1 < settings.max_depth
            if not is_needed or counts["free"] < settings.max_requests:
                state.free[counts["free"]], node["histogram"] = node["histogram"], -1
                counts["free"] += 1


@exact_helper
def _create_children(state: Any, layout: Any, settings: Any, limits: Any, index: int) -> None:
    nodes, split, counts = state.nodes, state.splits[index], state.counts[0]
    parent, left = nodes[index], counts["nodes"]
    split["left"], counts["nodes"] = left, left + 2
    for side in range(2):
        child, sums = nodes[left + side], nodes[left + side]["sums"]
        for k in range(3):
            sums[k] = parent["sums"][k] - split["left_sums"][k] if side else split["left_sums"][k]
        child["value"] = evaluate_leaf(
            sums[0], sums[1], _bound_limits(limits, parent), split["l2"]
        )[0]
        child["lower"], child["upper"] = parent["lower"], parent["upper"]
        path = parent["path"]
        child["path"] = path + path + np.uint64(side)
        child["depth"], child["histogram"], child["is_expanded"] = parent["depth"] + 1, -1, False
        child["is_searched"] = child["depth"] >= settings.max_depth or sums[2] < 2 * limits.min_rows
        state.splits[left + side]["column"] = -1
    sign = layout.monotone[split["column"]]
    if sign != 0:
        middle = (nodes[left]["value"] + nodes[left + 1]["value"]) / 2
        low, high = nodes[left + (sign < 0)], nodes[left + (sign > 0)]
        low["upper"] = high["lower"] = middle


@exact_helper
def _request_children(state: Any, parent: int) -> None:
    """Build the smaller child and derive its sibling or, with no kept histogram, build both."""
    nodes, left = state.nodes, state.splits[parent]["left"]
    smaller = left + (nodes[left + 1]["sums"][2] < nodes[left]["sums"][2])
    larger, histogram = 2 * left + 1 - smaller, nodes[parent]["histogram"]
    nodes[larger]["histogram"], nodes[parent]["histogram"] = histogram, -1
    _add_request(state, smaller, parent, larger if histogram >= 0 else -1)
    if histogram < 0:
        _add_request(state, larger, -1, -1)


@exact_helper
def _add_request(state: Any, index: int, parent: int, sibling: int) -> None:
    counts = state.counts[0]
    request, counts["free"] = state.requests[counts["requests"]], counts["free"] - 1
    request[0], request[1], request[2] = index, parent, sibling
    state.nodes[index]["histogram"] = state.free[counts["free"]]
    counts["requests"] += 1


@exact_helper
def _precedes(first: int, second: int, nodes: np.ndarray, splits: np.ndarray) -> bool:
    """Equal gains are ordered by depth and path, which no order of expansion changes."""
    if splits[first]["gain"] != splits[second]["gain"]:
        return splits[first]["gain"] > splits[second]["gain"]
    if nodes[first]["depth"] != nodes[second]["depth"]:
        return nodes[first]["depth"] < nodes[second]["depth"]
    return nodes[first]["path"] < nodes[second]["path"]


@exact_helper
def _push(heap: np.ndarray, size: int, index: int, nodes: np.ndarray, splits: np.ndarray) -> int:
    """Add a node to the heap if it has a split, and return the heap's size."""
    if splits[index]["column"] < 0:
        return size
    position = size
    while position and _precedes(index, heap[(position - 1) >> 1], nodes, splits):
        heap[position], position = heap[(position - 1) >> 1], (position - 1) >> 1
    heap[position] = index
    return size + 1


@exact_helper
def _pop(heap: np.ndarray, size: int, nodes: np.ndarray, splits: np.ndarray) -> int:
    """Remove the heap's first node, and return its size."""
    size, index, position = size - 1, heap[size - 1], 0
    while 2 * position + 1 < size:
        child = 2 * position + 1
        child += child + 1 < size and _precedes(heap[child + 1], heap[child], nodes, splits)
        if not _precedes(heap[child], index, nodes, splits):
            break
        heap[position], position = heap[child], child
    heap[position] = index
    return size


_compiled_build: Any = vars(build_histograms)["dispatcher"]
_compiled_search: Any = vars(_search_requests)["dispatcher"]
_compiled_advance: Any = vars(_advance)["dispatcher"]


@kernel("state", "partition", "workspace", "partials", "results", exact=True)
def _grow(
    state: _TreeState,
    layout: ColumnLayout,
    settings: GrowthSettings,
    limits: Limits,
    rows: BinnedRows,
    derivatives: np.ndarray,
    units: Units,
    partition: Partition,
    workspace: Workspace,
    partials: np.ndarray,
    results: np.ndarray,
) -> None:
    # A literal argument would be a type of its own, and compile each kernel a second time.
    zero, count, column_count = np.int64(0), np.int64(1), len(layout.features)
    while count:
        data = (rows, layout, derivatives, units, state.splits, state.requests[:count])
        _compiled_build(*data, partition, workspace, count < 0, partials[0])
        _compiled_search(
            state, layout, settings, limits, partials, zero, zero, zero, column_count, results
        )
        count = _compiled_advance(state, layout, settings, limits, results)


@kernel("state", "tree", "leaves", exact=True)
def _export(
    state: _TreeState,
    features: np.ndarray,
    hessian_unit: float,
    tree: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """List the root, and then the children of each inner node in best-first order."""
    lefts, leaf_count = np.zeros(state.counts[0]["nodes"], np.int64), 0
    for rank in range(len(tree) // 2):
        lefts[state.inner[rank]] = 2 * rank + 1
    for position in range(len(tree)):
        index = 0
        if position:
            index = state.splits[state.inner[(position - 1) >> 1]]["left"] + ((position - 1) & 1)
        node, split, record = state.nodes[index], state.splits[index], tree[position]
        record["value"], record["depth"] = node["value"], node["depth"]
        record["hessian"], record["count"] = node["sums"][1] * hessian_unit, node["sums"][2]
        if not lefts[index]:
            record["threshold"], record["left"], record["missing_left"] = np.inf, position, True
            leaves[leaf_count], leaf_count = index, leaf_count + 1
            continue
        record["threshold"], record["feature"] = split["threshold"], features[split["column"]]
        record["left"], record["gain"] = lefts[index], split["gain"]
        record["missing_left"], record["categorical"] = split["missing_left"], split["categorical"]
        for byte in range(32 * split["categorical"]):
            record["categories"][byte] = split["left_bins"][byte]
