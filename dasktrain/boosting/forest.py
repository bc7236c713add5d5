"""Trees as tables of nodes, and their predictions for raw rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import exact_helper, kernel, unsigned
from dasktrain._sizeof import Sized
from dasktrain.matrix import Matrix

#: A row goes from a node to ``left``, or to ``left + 1``; both count from the tree's root. A number
#: goes left if it is at most ``threshold``, and a category if its bit is set in ``categories``.
#: A leaf is its own ``left``, and keeps every row, so walking a tree needs no test for the end.
NODE = np.dtype(
    [
        ("threshold", "<f8"),
        ("feature", "<i4"),
        ("left", "<i4"),
        ("missing_left", "?"),
        ("categorical", "?"),
        ("depth", "<i4"),
        ("value", "<f8"),
        ("gain", "<f8"),
        ("hessian", "<f8"),
        ("count", "<i8"),
        ("categories", "u1", (32,)),
    ]
)
MAX_CATEGORIES = 255
# So many rows go through a tree together, a level at a time: their loads then overlap.
_ROWS = 128
_DENSE_VALUES = 2**18


@dataclass(frozen=True)
class Forest(Sized):
    """Tree ``t`` has ``nodes[roots[t]:roots[t + 1]]``, and adds to output ``t % len(baseline)``."""

    nodes: np.ndarray
    roots: np.ndarray
    baseline: np.ndarray

    @classmethod
    def of(cls, trees: Sequence[np.ndarray], baseline: np.ndarray) -> Forest:
        roots = np.cumsum([0, *map(len, trees)])
        return cls(np.concatenate([np.empty(0, NODE), *trees]), roots, baseline)

    @property
    def n_rounds(self) -> int:
        return (len(self.roots) - 1) // len(self.baseline)

    def trees(self) -> list[np.ndarray]:
        return np.split(self.nodes, self.roots[1:])[:-1]

    def rounds(self, start: int, stop: int) -> Forest:
        roots = self.roots[start * len(self.baseline) : stop * len(self.baseline) + 1]
        return Forest(self.nodes[roots[0] : roots[-1]], roots - roots[0], self.baseline)

    def splits(self) -> np.ndarray:
        return self.nodes[self.nodes["left"] != self._positions()]

    def _positions(self) -> np.ndarray:
        return np.arange(len(self.nodes)) - np.repeat(self.roots[:-1], np.diff(self.roots))

    def check(self, n_columns: int) -> None:
        """Raise ``ValueError`` if walking the trees could leave them, or the row."""
        nodes, roots = self.nodes, self.roots
        shapes = (nodes.dtype, nodes.ndim, roots.dtype, roots.ndim, self.baseline.dtype)
        sound: Any = shapes == (NODE, 1, np.int64, 1, np.float64) and self.baseline.ndim == 1
        sound = sound and roots[0] == 0 and roots[-1] == len(nodes) and (np.diff(roots) > 0).all()
        if sound:
            sizes, left = np.repeat(np.diff(roots), np.diff(roots)), nodes["left"]
            leaf = left == self._positions()
            stays = (nodes["threshold"] == np.inf) & nodes["missing_left"] & ~nodes["categorical"]
            sound = np.where(leaf, stays, (left > 0) & (left < sizes - 1)).all()
            sound &= ((nodes["feature"] >= 0) & (nodes["feature"] < n_columns)).all()
            sound &= (nodes["depth"] < sizes).all() and (len(roots) - 1) % len(self.baseline) == 0
        if not sound:
            raise ValueError("its trees are malformed")

    def raw(self, X: Matrix) -> np.ndarray:
        """Return the raw predictions, with a column for each output."""
        return self.add(X, np.tile(self.baseline, (len(X), 1)))

    def add(self, X: Matrix, margins: np.ndarray) -> np.ndarray:
        """Add the trees' values to ``margins``, in place and in its precision."""
        for nodes, rows, span in self._dense(X):
            _add_values(nodes, self.roots, rows, margins[span])
        return margins

    def leaves(self, X: Matrix) -> np.ndarray:
        """Return each row's leaf in each tree, counted from the tree's root."""
        leaves = np.empty((len(X), len(self.roots) - 1), np.int32)
        for nodes, rows, span in self._dense(X):
            _find_leaves(nodes, self.roots, rows, leaves[span])
        return leaves

    def _dense(self, X: Matrix) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
        """Yield dense rows: if ``X`` is sparse, a few at a time, in the columns that trees use."""
        if X.indices is None:
            yield self.nodes, X.data.reshape(len(X), X.n_columns), slice(None)
        elif len(self.nodes):
            nodes = self.nodes.copy()
            used, nodes["feature"] = np.unique(self.nodes["feature"], return_inverse=True)
            step = max(_ROWS, _DENSE_VALUES // len(used))
            table = np.zeros((min(step, len(X)), len(used)), X.data.dtype)
            for start in range(0, len(X), step):
                indptr = X.indptr[start : start + step + 1]
                written = _spread(indptr, X.indices, X.data, used, table)
                yield nodes, table[: len(indptr) - 1], slice(start, start + step)
                table.reshape(-1)[written] = 0


@dataclass(frozen=True)
class Predictor(Sized):
    """``finish`` of the raw predictions, which is a position in ``classes`` if those are given."""

    forest: Forest
    finish: Callable[[np.ndarray], np.ndarray]
    classes: np.ndarray | None = None

    def __call__(self, X: Matrix) -> np.ndarray:
        return self.from_raw(self.forest.raw(X))

    def from_raw(self, raw: np.ndarray) -> np.ndarray:
        return self.finish(raw) if self.classes is None else self.classes[self.finish(raw)]


@exact_helper
def count_below(edges: np.ndarray, start: int, length: int, value: float) -> int:
    """Count the ``length`` rising edges from ``start`` that are below a value, with no branch.

    The last edge is taken not to be.
    """
    at = start
    while length > 1:
        half = length >> 1
        at += half * (edges[unsigned(at + half - 1)] < value)
        length -= half
    return at - start


@exact_helper
def position_of(columns: np.ndarray, column: int) -> int:
    """Return a column's position among some increasing ones, or -1."""
    at = count_below(columns, 0, len(columns), column)
    return at if len(columns) and columns[at] == column else -1


@exact_helper
def goes_right(node: np.void, value: float) -> bool:
    if node["categorical"]:
        code = np.int64(value) if 0 <= value < MAX_CATEGORIES else MAX_CATEGORIES
        return node["categories"][code >> 3] >> (code & 7) & 1 == 0
    return (value > node["threshold"]) | ((value != value) & (not node["missing_left"]))


@exact_helper
def _walk(tree: np.ndarray, depth: int, rows: np.ndarray, at: np.ndarray) -> None:
    at[:] = 0
    for _ in range(depth):
        for row in range(len(rows)):
            node = tree[at[row]]
            at[row] = node["left"] + goes_right(node, rows[row, unsigned(node["feature"])])


@exact_helper
def _depths(nodes: np.ndarray, roots: np.ndarray) -> np.ndarray:
    depths = np.zeros(len(roots) - 1, np.int64)
    for tree in range(len(depths)):
        for node in range(roots[tree], roots[tree + 1]):
            depths[tree] = max(depths[tree], nodes[node]["depth"])
    return depths


@kernel("margins", exact=True)
def _add_values(
    nodes: np.ndarray, roots: np.ndarray, rows: np.ndarray, margins: np.ndarray
) -> None:
    at, depths = np.empty(_ROWS, np.uint32), _depths(nodes, roots)
    for start in range(0, len(rows), _ROWS):
        some = rows[start : start + _ROWS]
        for t in range(len(depths)):
            tree, output = nodes[roots[t] :], t % margins.shape[1]
            _walk(tree, depths[t], some, at)
            for row in range(len(some)):
                margins[unsigned(start + row), output] += tree[at[row]]["value"]


@kernel("leaves", exact=True)
def _find_leaves(
    nodes: np.ndarray, roots: np.ndarray, rows: np.ndarray, leaves: np.ndarray
) -> None:
    at, depths = np.empty(_ROWS, np.uint32), _depths(nodes, roots)
    for start in range(0, len(rows), _ROWS):
        some = rows[start : start + _ROWS]
        for t in range(len(depths)):
            _walk(nodes[roots[t] :], depths[t], some, at)
            for row in range(len(some)):
                leaves[start + row, t] = at[row]


@kernel("table")
def _spread(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, used: np.ndarray, table: np.ndarray
) -> np.ndarray:
    """Write some sparse rows' ``used`` columns to ``table``, and return where in it they went."""
    written, n_written = np.empty(indptr[-1] - indptr[0], np.int64), 0
    for row in range(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            slot = position_of(used, indices[at])
            if slot >= 0:
                table[row, slot] = data[at]
                written[n_written] = row * len(used) + slot
                n_written += 1
    return written[:n_written]
