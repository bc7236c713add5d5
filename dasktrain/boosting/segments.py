"""Consecutive rows of a shard, with their derivatives and partitions for one round."""

from __future__ import annotations

import numpy as np

from dasktrain._jit import kernel
from dasktrain.boosting.binning import ColumnLayout
from dasktrain.boosting.growing import Grower
from dasktrain.boosting.histograms import Workspace, build_histograms
from dasktrain.boosting.partitioning import Partition, Routes, create_partition, route_rows
from dasktrain.boosting.quantiles import Sketch
from dasktrain.boosting.shards import BinnedShard, RoundConfig, quantize_weights, split_margins

_NO_NODES, _NO_MARGINS = np.empty(0, np.int32), np.empty((0, 0), np.float32)


class Segment:
    """The rows in ``span``, for the trees of ``outputs``, which have up to ``max_nodes`` nodes.

    A segment that is created while a tree grows first repeats that tree's partitions. So a round
    either keeps its segments, or creates them in each pass and needs no memory for each row.
    """

    def __init__(
        self,
        shard: BinnedShard,
        margins: np.ndarray,
        span: slice,
        outputs: range,
        config: RoundConfig,
        layout: ColumnLayout,
        max_nodes: int,
    ) -> None:
        self.shard, self.margins, self._target = shard, margins[span], shard.target[span]
        self._rows, self._layout, self._max_nodes = shard.rows[span].view_rows(), layout, max_nodes
        self._objective, self._first_output = config.objective, outputs.start
        self._weight = config.compute_weights(shard, span)
        self._active = config.find_active_rows(shard, span, self._weight)
        self._partitions: dict[int, Partition] = {}
        self._derivatives = np.empty((len(outputs), 2, len(self._target)))
        for rows in split_margins(self.margins):
            out = self._derivatives[..., rows]
            inputs = self.margins[rows], self._target[rows]
            self._objective.compute_derivatives(*inputs, outputs.start, out)
            if self._weight is not None:
                out *= self._weight[rows]

    def find_max_derivatives(self) -> np.ndarray:
        """Return each output's maximum absolute gradient and hessian among the active rows."""
        maxima = np.empty(self._derivatives.shape[:2])
        active = np.empty(0, bool) if self._active is None else self._active
        _find_maxima(self._derivatives.view(np.int64), active, maxima.view(np.int64))
        return maxima

    def grow_tree(self, output: int, grower: Grower, workspace: Workspace) -> None:
        """Grow a whole tree on these rows alone."""
        partition = self._partitions[output] = self._create_partition()
        derivatives = self._derivatives[output - self._first_output]
        grower.grow_locally(self._rows, derivatives, partition, workspace)

    def build_histograms(
        self, output: int, grower: Grower, workspace: Workspace, accumulate: bool, out: np.ndarray
    ) -> None:
        if output not in self._partitions:
            partition = self._partitions[output] = self._create_partition()
            if len(expanded := grower.list_expanded_nodes()):
                routes = Routes(grower.splits, expanded, _NO_NODES)
                args = (routes, expanded, partition, np.empty(0), 0, _NO_MARGINS)
                route_rows(self._rows, self._layout, *args)
        data = (self._rows, self._layout, self._derivatives[output - self._first_output])
        tree = (grower.units, grower.splits, grower.requests, self._partitions[output])
        build_histograms(*data, *tree, workspace, accumulate, out)

    def add_leaf_values(
        self, output: int, routes: Routes, pending: np.ndarray, values: np.ndarray, out: np.ndarray
    ) -> None:
        """Add each row's leaf value to ``out[:, output]``. ``pending`` nodes are not yet split."""
        if (partition := self._partitions.pop(output, None)) is None:
            partition, pending = self._create_partition(), routes.inner
        route_rows(self._rows, self._layout, routes, pending, partition, values, output, out)

    def sketch_residuals(
        self, routes: Routes, first_leaf: int, weight_unit: float, max_size: float, sketch: Sketch
    ) -> None:
        """Add the active rows to a sketch of the leaves from ``first_leaf``."""
        leaves = np.zeros((len(self._target), 1), np.float32)
        indices = np.arange(len(routes.leaves), dtype=float) - first_leaf
        self.add_leaf_values(0, routes, routes.inner, indices, leaves)
        for rows in split_margins(leaves):
            residuals = self._objective.residuals(self.margins[rows], self._target[rows])
            weights = np.ones(len(residuals), np.int64)
            if self._weight is not None:
                weights = quantize_weights(self._weight[rows], weight_unit)
            if self._active is not None:
                weights *= self._active[rows]
            sketch.add_rows(leaves[rows, 0], residuals, weights, max_size)

    def _create_partition(self) -> Partition:
        return create_partition(len(self._target), self._max_nodes, self._active)


@kernel("maxima")
def _find_maxima(bits: np.ndarray, active: np.ndarray, maxima: np.ndarray) -> None:
    # Absolute values are ordered as their bits are, NaN last, and an integer maximum vectorizes.
    for output in range(len(bits)):
        for k in range(2):
            values, maximum = bits[output, k], 0
            for row in range(len(values)):
                is_active = len(active) == 0 or active[row]
                maximum = max(maximum, values[row] & (2**63 - 1) if is_active else 0)
            maxima[output, k] = maximum
