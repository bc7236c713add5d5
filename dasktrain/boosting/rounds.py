"""One worker's part of a boosting round, which is a single step.

In each pass over the rows, the worker's threads build histograms and merge them in memory. The
workers reduce-scatter those by column, each searches its own columns, and they all-reduce the best
splits. A worker sends and receives under 24 bytes for each bin and node, on any number of workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dasktrain.boosting.growing import Grower, GrowthSettings
from dasktrain.boosting.histograms import NODES_PER_PASS, Units, Workspace, merge_slots
from dasktrain.boosting.objectives import Quantile
from dasktrain.boosting.partitioning import Routes
from dasktrain.boosting.quantiles import Sketch, compute_node_quantiles
from dasktrain.boosting.segments import Segment
from dasktrain.boosting.shards import BinnedShard, RoundConfig, split_rows, sum_losses
from dasktrain.boosting.splitting import SPLIT, Limits, choose_best_splits
from dasktrain.errors import DivergenceError
from dasktrain.sums import Greatest, add

if TYPE_CHECKING:
    from dasktrain.runtime import Communicator

# A segment that is not kept has about this many rows times outputs.
_SEGMENT_MARGINS = 2**19
_SKETCHED_LEAVES = 256
# Searching fewer bins than this takes less time than handing them to another thread.
_MIN_SEARCHED_SLOTS = 2**15


@dataclass(frozen=True)
class TreeConfig:
    """What all the trees of a fit share. ``signs`` has the monotonic constraints, by column of X.

    Up to ``group_size`` trees of a round grow together, and share their passes and messages. With
    ``keeps_segments``, the rows' derivatives and partitions stay in memory throughout a round.
    """

    settings: GrowthSettings
    limits: Limits
    signs: Mapping[int, int]
    learning_rate: float
    n_rows: int
    max_weight: float
    wide_hessians: bool
    weight_unit: float
    residual_range: float
    group_size: int = 1
    keeps_segments: bool = False


class _GrownTree(NamedTuple):
    nodes: np.ndarray
    routes: Routes
    pending: np.ndarray


def require_finite(value: float) -> None:
    if not value < 1e100:
        raise DivergenceError(
            "Boosting diverged: a loss or gradient is over 1e100. Lower learning_rate."
        )


def grow_trees(
    communicator: Communicator,
    shards: Mapping[int, BinnedShard],
    margins: Mapping[int, np.ndarray],
    tree_config: TreeConfig,
    round_config: RoundConfig,
) -> list[np.ndarray] | None:
    """Return a round's trees from the first worker, and None from the others."""
    trees = _Round(communicator, shards, margins, tree_config, round_config).grow_trees()
    return None if communicator.rank else [tree.nodes for tree in trees]


def grow_and_add_trees(
    communicator: Communicator,
    shards: Mapping[int, BinnedShard],
    margins: Mapping[int, np.ndarray],
    tree_config: TreeConfig,
    round_config: RoundConfig,
) -> tuple[list[np.ndarray], tuple[np.ndarray, list[np.ndarray] | None]]:
    """As ``grow_trees`` and then ``shards.add_trees``, which the kept partitions make quick."""
    state = _Round(communicator, shards, margins, tree_config, round_config)
    trees = state.grow_trees()
    leaf_values = [t.nodes["value"][t.nodes["left"] == np.arange(len(t.nodes))] for t in trees]

    def add_trees(segment: Segment) -> tuple[np.ndarray, np.ndarray]:
        new_margins = segment.margins.copy()
        for output, (tree, values) in enumerate(zip(trees, leaf_values, strict=True)):
            segment.add_leaf_values(output, tree.routes, tree.pending, values, new_margins)
        return new_margins, sum_losses(segment.shard, new_margins, round_config)

    new_margins, sums = zip(*communicator.map(add_trees, state.segments), strict=True)
    nodes = None if communicator.rank else [tree.nodes for tree in trees]
    return list(new_margins), (add(sums), nodes)


class _Round:
    """Thread ``t`` of ``thread_count`` takes the worker's shards ``t::thread_count``."""

    def __init__(
        self,
        communicator: Communicator,
        shards: Mapping[int, BinnedShard],
        margins: Mapping[int, np.ndarray],
        tree_config: TreeConfig,
        round_config: RoundConfig,
    ) -> None:
        self._communicator, self._shards, self._margins = communicator, shards, margins
        self._config, self._round_config = tree_config, round_config
        self._indices, self._settings = list(shards), tree_config.settings
        self._threads = range(min(len(shards), communicator.thread_count))
        shard = shards[self._indices[0]]
        self._layout = shard.bins.create_layout(shard.is_sparse, tree_config.signs)
        #: Worker ``r`` searches the columns from ``_column_cuts[r]`` to the next cut.
        self._column_cuts = self._split_columns(0, len(shard.bins.columns), communicator.size)
        self._slot_cuts = self._layout.offsets[self._column_cuts].tolist()
        self._outputs, self.segments = range(round_config.output_count), []
        if tree_config.keeps_segments:
            self.segments = communicator.map(self._create_whole_segment, self._indices)

    def grow_trees(self) -> list[_GrownTree]:
        if self._communicator.size == len(self.segments) == 1:
            return self._grow_locally()
        groups = split_rows(len(self._outputs), self._config.group_size)
        return [tree for group in groups for tree in self._grow_group(self._outputs[group])]

    def _split_columns(self, start: int, stop: int, count: int) -> list[int]:
        """Return the cuts of some columns into ``count`` ranges with about equal slots."""
        if count == 1:
            return [start, stop]
        offsets = self._layout.offsets[start : stop + 1]
        targets = np.linspace(offsets[0], offsets[-1], count + 1)
        return (start + np.searchsorted((offsets[1:] + offsets[:-1]) / 2, targets)).tolist()

    def _create_segment(
        self, shard: BinnedShard, index: int, span: slice, outputs: range
    ) -> Segment:
        args = (self._round_config, self._layout, self._settings.max_nodes)
        return Segment(shard, self._margins[index], span, outputs, *args)

    def _create_whole_segment(self, index: int) -> Segment:
        shard = self._shards[index]
        return self._create_segment(shard, index, slice(0, len(shard.target)), self._outputs)

    def _iterate_segments(self, thread: int, outputs: range) -> Iterator[Segment]:
        if self.segments:
            yield from self.segments[thread :: len(self._threads)]
            return
        for index in self._indices[thread :: len(self._threads)]:
            shard = self._shards[index]
            for span in split_rows(len(shard.target), _SEGMENT_MARGINS // len(outputs)):
                yield self._create_segment(shard, index, span, outputs)

    def _choose_units(self, outputs: range) -> list[Units]:
        def find_maxima(thread: int) -> Greatest:
            segments = self._iterate_segments(thread, outputs)
            maxima = add([Greatest(segment.find_max_derivatives()) for segment in segments]).values
            return Greatest(maxima[outputs.start : outputs.stop] if self.segments else maxima)

        config, communicator = self._config, self._communicator
        maxima = communicator.all_reduce(add(communicator.map(find_maxima, self._threads))).values
        require_finite(maxima.max() / config.max_weight)
        return [Units.choose(g, h, config.n_rows, config.wide_hessians) for g, h in maxima.tolist()]

    def _create_grower(self, output: int, units: Units, settings: GrowthSettings) -> Grower:
        seed = (self._round_config.seed, self._round_config.round_index, output)
        slots = range(*self._slot_cuts[self._communicator.rank :][:2])
        return Grower(self._layout, settings, self._config.limits, units, seed, slots)

    def _grow_locally(self) -> list[_GrownTree]:
        """With one shard, a pass costs no synchronization, so speculation would only add work."""
        settings, units = self._settings, self._choose_units(self._outputs)
        request_count = min(NODES_PER_PASS, settings.max_requests)
        if settings.is_leaf_limited:
            settings, request_count = settings._replace(max_expansions=1), 2
        settings = settings._replace(max_requests=request_count)

        def grow_tree(output: int) -> _GrownTree:
            grower = self._create_grower(output, units[output], settings)
            workspace = Workspace.create(self._layout, settings.max_expansions, units[output].wide)
            self.segments[0].grow_tree(output, grower, workspace)
            return self._finish_tree(grower)

        return self._communicator.map(grow_tree, self._outputs)

    def _grow_group(self, outputs: range) -> list[_GrownTree]:
        growers = {
            output: self._create_grower(output, units, self._settings)
            for output, units in zip(outputs, self._choose_units(outputs), strict=True)
        }
        max_requests, wide = self._settings.max_requests, self._config.wide_hessians
        workspaces: dict[int, Workspace] = {}
        shape = (len(self._threads), len(outputs) * max_requests, len(self._layout.edges) + 1, 3)
        partials = np.empty(shape, np.int64)
        # Each unfinished tree has a span of the pass's histograms, and twice that of its results.
        spans: list[tuple[int, Grower, int, int]] = []

        def build_histograms(thread: int) -> None:
            if thread not in workspaces:
                workspaces[thread] = Workspace.create(self._layout, max_requests, wide)
            for index, segment in enumerate(self._iterate_segments(thread, outputs)):
                for output, grower, start, stop in spans:
                    out = partials[thread, start:stop]
                    segment.build_histograms(output, grower, workspaces[thread], index > 0, out)

        while unfinished := {k: grower for k, grower in growers.items() if len(grower.requests)}:
            cuts = [0, *itertools.accumulate(len(g.requests) for g in unfinished.values())]
            spans[:] = zip(unfinished, unfinished.values(), cuts, cuts[1:], strict=False)
            self._communicator.map(build_histograms, self._threads)
            results = self._search_histograms(self._scatter_histograms(partials, cuts[-1]), spans)
            for _, grower, start, stop in spans:
                grower.advance(results[2 * start : 2 * stop])
        return list(map(self._finish_tree, growers.values()))

    def _scatter_histograms(self, partials: np.ndarray, count: int) -> np.ndarray:
        """Return histograms whose sum over the first axis has all the rows, for our columns."""
        if self._communicator.size == 1:
            return partials

        def merge_block(slots: tuple[int, int]) -> np.ndarray:
            block = np.empty((count, slots[1] - slots[0] + 1, 3), np.int64)
            merge_slots(partials, slots[0], block)
            return block

        blocks = self._communicator.map(merge_block, itertools.pairwise(self._slot_cuts))
        return self._communicator.reduce_scatter(blocks)[None]

    def _search_histograms(
        self, partials: np.ndarray, spans: list[tuple[int, Grower, int, int]]
    ) -> np.ndarray:
        """Return the best ``SPLIT`` records over the columns of all the workers."""
        communicator, count = self._communicator, spans[-1][-1]
        slot_count = count * partials.shape[2] * (len(partials) + 3) // 4
        thread_count = min(communicator.thread_count, 1 + slot_count // _MIN_SEARCHED_SLOTS)
        first_column, stop_column = self._column_cuts[communicator.rank :][:2]
        cuts = self._split_columns(first_column, stop_column, thread_count)

        def search_columns(columns: tuple[int, int]) -> np.ndarray:
            results = np.zeros(2 * count, SPLIT)
            for _, grower, start, stop in spans:
                grower.search(partials, start, range(*columns), results[2 * start : 2 * stop])
            return results.view(np.uint8)

        best = choose_best_splits(communicator.map(search_columns, itertools.pairwise(cuts)))
        return communicator.all_reduce(best, choose_best_splits).copy().view(SPLIT)

    def _finish_tree(self, grower: Grower) -> _GrownTree:
        tree, objective = _GrownTree(*grower.export_tree()), self._round_config.objective
        steps = tree.nodes["value"]
        if isinstance(objective, Quantile):
            spans = split_rows(len(tree.routes.leaves), _SKETCHED_LEAVES)
            sketches = [part for span in spans for part in self._sketch_leaves(tree.routes, span)]
            signs = self._config.signs
            steps = compute_node_quantiles(tree.nodes, sketches, objective.quantile, signs)
        tree.nodes["value"] = self._config.learning_rate * objective.compute_leaf_values(steps)
        return tree

    def _sketch_leaves(self, routes: Routes, leaves: slice) -> list[Sketch]:
        communicator, leaf_count = self._communicator, leaves.stop - leaves.start
        args = (routes, leaves.start, self._config.weight_unit, self._config.residual_range)

        def sketch_residuals(thread: int) -> Sketch:
            sketch = Sketch.create(leaf_count)
            for segment in self._iterate_segments(thread, self._outputs):
                segment.sketch_residuals(*args, sketch)
            return sketch

        sketch = add(communicator.map(sketch_residuals, self._threads))
        cuts = [leaf_count * rank // communicator.size for rank in range(communicator.size + 1)]
        blocks = [sketch.select_leaves(slice(*pair)) for pair in itertools.pairwise(cuts)]
        return communicator.all_gather(communicator.reduce_scatter(blocks))
