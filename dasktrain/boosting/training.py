"""The boosting loop. Rows and margins never move, and the client receives only trees and losses."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace

import numpy as np

from dasktrain.boosting.data import BoostingData
from dasktrain.boosting.histograms import NODES_PER_PASS
from dasktrain.boosting.partitioning import RUN_ROWS
from dasktrain.boosting.rounds import TreeConfig, grow_and_add_trees, grow_trees, require_finite
from dasktrain.boosting.shards import RoundConfig, add_trees, create_margins
from dasktrain.runtime import Communicator, IterationResult, Scope, update_and_reduce

# For each thread, the maximum bytes and fraction of its memory: of the histograms that one pass
# builds, and of those that are kept for subtraction.
_PASS_BYTES, _PASS_FRACTION = 2**26, 1 / 128
_KEPT_BYTES, _KEPT_FRACTION = 2**30, 1 / 16
_MAX_GROUP_SIZE = 32
# Where ``max_leaves`` ends a tree, more speculation in a pass adds histograms and saves few passes.
_MIN_EXPANSIONS, _LEAVES_PER_EXPANSION = 8, 8
# The bytes of a row for each output: in the old and new margins; its derivatives; a partition.
_MARGIN_BYTES, _DERIVATIVE_BYTES, _INDEX_BYTES = 8, 16, 2
# The bytes of a row's weight and mask; of a node's bounds in a run.
_WEIGHT_BYTES, _BOUNDS_BYTES = 9, 4


@dataclass(frozen=True)
class BoostingConfig:
    """Training runs up to ``stop_round``, and stops early only with an ``n_iter_no_change``."""

    tree: TreeConfig
    round: RoundConfig
    first_round: int
    stop_round: int
    has_validation: bool
    n_iter_no_change: int | None
    tol: float
    aggregation_depth: int


@dataclass
class BoostingState:
    """The new trees and their losses. The first validation loss is the one before any tree.

    ``last_gain`` is the last round that lowered that loss by more than ``tol``.
    """

    seed: int
    trees: list[np.ndarray] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    n_rounds: int = 0
    best_round: int = 0
    last_gain: int = 0

    def record_validation_loss(self, loss: float, tol: float) -> None:
        best = self.validation_losses[self.best_round] if self.validation_losses else math.inf
        self.validation_losses.append(loss)
        if loss < best:
            self.best_round = self.n_rounds
        if loss < self.validation_losses[self.last_gain] * (1 - tol):
            self.last_gain = self.n_rounds


def train_trees(
    scope: Scope, data: BoostingData, config: BoostingConfig, state: BoostingState
) -> Generator[IterationResult, None, BoostingState]:
    """Add rounds to ``state``, in place. The margins are rebuilt from its trees."""
    shards, depth = data.shards.parts, config.aggregation_depth
    tree_config = _apply_memory_limits(scope, data, config.tree, config.round.output_count)
    persist_margins = functools.partial(update_and_reduce, scope, depth=depth)
    run_round = functools.partial(Communicator.run, scope, depth=depth)
    margins, sums = persist_margins(create_margins, shards, args=(state.trees, config.round))
    if data.validation is not None:
        validation = data.validation.parts
        args = (state.trees, config.round)
        validation_margins, sums = persist_margins(create_margins, validation, args=args)
    if config.has_validation and not state.validation_losses:
        state.record_validation_loss(_get_validation_loss(data, sums), config.tol)

    for round_index in range(config.first_round + state.n_rounds, config.stop_round):
        if state.n_rounds - state.last_gain >= (config.n_iter_no_change or math.inf):
            break
        configs = (tree_config, replace(config.round, seed=state.seed, round_index=round_index))
        if tree_config.keeps_segments:
            (new_margins,), (sums, trees) = run_round(
                grow_and_add_trees, shards, margins, args=configs, output_count=1
            )
        else:  # a step of its own lets the workers spill the new margins shard by shard
            _, trees = run_round(grow_trees, shards, margins, args=configs)
            new_margins, sums = persist_margins(
                add_trees, shards, margins, args=(trees, config.round)
            )
        scope.release(margins)
        margins, loss = new_margins, sums[0] / sums[1]
        require_finite(loss)
        if data.validation is not None:
            args = (trees, config.round)
            new_margins, sums = persist_margins(
                add_trees, validation, validation_margins, args=args
            )
            scope.release(validation_margins)
            validation_margins = new_margins

        state.trees += trees
        state.n_rounds += 1
        metrics = {"leaves": float(sum((len(tree) + 1) // 2 for tree in trees))}
        if config.has_validation:
            state.record_validation_loss(_get_validation_loss(data, sums), config.tol)
            metrics["validation_loss"] = state.validation_losses[-1]
        yield IterationResult(float(loss), vars(state), metrics)
    return state


def _get_validation_loss(data: BoostingData, sums: np.ndarray) -> float:
    loss, weight = sums[2:] if data.validation is None else sums[:2]
    if weight == 0:
        raise ValueError("The held-out rows all have a sample_weight of zero.")
    return float(loss / weight)


def _apply_memory_limits(
    scope: Scope, data: BoostingData, config: TreeConfig, output_count: int
) -> TreeConfig:
    """Set the options that trade memory for speed. They do not change the trees."""
    max_leaves, histogram_bytes = config.settings.max_leaves, 24 * (len(data.bins.edges) + 1)
    pass_count = int(min(_PASS_BYTES, scope.thread_memory_bytes * _PASS_FRACTION) / histogram_bytes)
    kept_count = int(min(_KEPT_BYTES, scope.thread_memory_bytes * _KEPT_FRACTION) / histogram_bytes)
    group_size = max(1, min(output_count, _MAX_GROUP_SIZE, pass_count // NODES_PER_PASS))
    max_requests = max(2, min(max_leaves, pass_count // group_size))
    max_kept = min(2 * max_leaves, kept_count // group_size)
    max_expansions = max_requests
    if config.settings.is_leaf_limited:
        max_expansions = max(_MIN_EXPANSIONS, max_leaves // _LEAVES_PER_EXPANSION)
    settings = config.settings._replace(
        max_expansions=max_expansions, max_requests=max_requests, max_kept=max_kept
    )
    partition_bytes = _INDEX_BYTES + _BOUNDS_BYTES * settings.max_nodes / RUN_ROWS
    row_bytes = output_count * (_MARGIN_BYTES + _DERIVATIVE_BYTES + partition_bytes) + _WEIGHT_BYTES
    stored = [data.shards, *filter(None, [data.validation])]
    required_bytes = sum(sum(shards.sizes) for shards in stored) + row_bytes * data.shards.n_rows
    budget_bytes = scope.memory_budget_bytes * min(1, data.shards.n_shards / scope.worker_count)
    keeps_segments = required_bytes <= budget_bytes
    return replace(config, settings=settings, group_size=group_size, keeps_segments=keeps_segments)
