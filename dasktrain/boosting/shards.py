"""A shard of binned rows, and the passes over it that grow no tree. These run on the workers.

Margins are float32 and leave out the baseline. They are all that is kept for a row between rounds.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dasktrain._jit import kernel
from dasktrain._random import mix, uniform
from dasktrain._sizeof import Sized
from dasktrain.boosting.binning import Binned, Bins
from dasktrain.boosting.forest import Forest
from dasktrain.boosting.objectives import Objective
from dasktrain.boosting.partitioning import create_partition, create_routes, route_rows
from dasktrain.boosting.table import Categories, Table
from dasktrain.boosting.weights import WeightCompression
from dasktrain.inputs.chunks import encode_labels
from dasktrain.sampling import Sampler
from dasktrain.sums import Greatest

# NumPy takes this many margins at a time: its temporaries fit in the cache, and calls are few.
_SPAN_MARGINS = 2**17


@dataclass(frozen=True)
class Binner(Sized):
    """Turns a raw chunk into bins, and into the margins of an ``initial_forest``."""

    bins: Bins
    categories: Categories
    is_sparse: bool
    initial_forest: Forest | None

    def __call__(self, table: Table) -> Binned:
        X = table.encoded(self.categories)
        binned = self.bins.apply(X, self.is_sparse)
        if self.initial_forest is None:
            return binned
        start = np.zeros((len(X), len(self.initial_forest.baseline)), np.float32)
        return replace(binned, start=self.initial_forest.add(X, start))


@dataclass(frozen=True)
class BinnedShard(Sized):
    """``target`` has numbers or class codes. ``is_held_out`` marks the rows kept for validation."""

    first_row: int
    bins: Bins
    rows: Binned
    target: np.ndarray
    weight: np.ndarray | None
    is_held_out: np.ndarray | None

    @property
    def is_sparse(self) -> bool:
        return self.rows.indptr is not None


@dataclass(frozen=True)
class RoundConfig:
    """The loss that a round's trees minimize, on a ``subsample`` fraction of the rows."""

    objective: Objective
    class_weight: np.ndarray | None
    subsample: float = 1.0
    seed: int = 0
    round_index: int = 0
    compression: WeightCompression = field(default_factory=WeightCompression)

    @property
    def output_count(self) -> int:
        return len(self.objective.baseline)

    def compute_weights(self, shard: BinnedShard, span: slice) -> np.ndarray | None:
        weight = None if shard.weight is None else self.compression(shard.weight[span])
        if self.class_weight is None:
            return weight
        by_class = self.class_weight.take(shard.target[span])
        return by_class if weight is None else weight * by_class

    def find_active_rows(
        self, shard: BinnedShard, span: slice, weight: np.ndarray | None
    ) -> np.ndarray | None:
        """Return a mask of the rows that the round trains on, or None if it trains on all."""
        if weight is None and shard.is_held_out is None and self.subsample == 1:
            return None
        active = np.ones(span.stop - span.start, bool) if weight is None else weight > 0
        if self.subsample < 1:
            first_row = shard.first_row + span.start
            _subsample_rows(self.seed, self.round_index, first_row, self.subsample, active)
        return active if shard.is_held_out is None else active & ~shard.is_held_out[span]


def split_rows(row_count: int, span_rows: int) -> Iterator[slice]:
    for start in range(0, row_count, span_rows):
        yield slice(start, min(row_count, start + span_rows))


def split_margins(margins: np.ndarray) -> Iterator[slice]:
    return split_rows(len(margins), max(1024, _SPAN_MARGINS // margins.shape[1]))


def create_shard(
    first_row: int, values: dict[str, Any], bins: Bins, classes: Any, holdout: Sampler | None
) -> BinnedShard:
    target, is_held_out = values["y"], None
    if classes is not None:
        target = encode_labels(target, classes, "y").astype(np.min_scalar_type(len(classes)))
    if holdout is not None:
        is_held_out = holdout.contains(0, np.arange(first_row, first_row + len(target)))
    weight = values.get("sample_weight")
    return BinnedShard(first_row, bins, values["X"], target, weight, is_held_out)


def find_extremes(shard: BinnedShard) -> Greatest:
    """Return the training rows' maximum weight, negated minimum target, and maximum target."""
    weight, target = _select_training_rows(shard)
    if not len(target):
        return Greatest(np.array([0, -np.inf, -np.inf]))
    return Greatest(np.array([weight.max(), -float(target.min()), target.max()]))


def sum_targets(
    shard: BinnedShard,
    compression: WeightCompression,
    unit: float,
    n_classes: int,
    low: float,
    target_range: float,
) -> tuple[int, np.ndarray]:
    """Count the training rows. Sum, in ``unit``, each class's weight or else two values.

    Those are the weight, and the weight times ``(target - low) / target_range``.
    """
    weight, target = _select_training_rows(shard)
    weight = compression(weight)
    integer_weight = quantize_weights(weight, unit)
    if not n_classes:
        fractions = np.rint((target - low) / (target_range or 1) * (weight / unit))
        return len(target), np.array([integer_weight.sum(), fractions.astype(np.int64).sum()])
    sums = np.zeros(n_classes, np.int64)
    np.add.at(sums, target, integer_weight)
    return len(target), sums


def choose_weight_unit(max_weight: float, n_rows: int) -> float:
    """Return the finest unit in which all the rows' weights add up to a 64-bit integer."""
    return math.ldexp(1, math.frexp(max_weight)[1] + int(n_rows).bit_length() - 62)


def quantize_weights(weight: np.ndarray, unit: float) -> np.ndarray:
    return np.ceil(weight / unit).astype(np.int64)


def _select_training_rows(shard: BinnedShard) -> tuple[np.ndarray, np.ndarray]:
    if shard.weight is None and shard.is_held_out is None:
        return np.broadcast_to(1.0, len(shard.target)), shard.target
    weight = np.ones(len(shard.target)) if shard.weight is None else shard.weight
    rows = (weight > 0) if shard.is_held_out is None else (weight > 0) & ~shard.is_held_out
    return weight[rows], shard.target[rows]


def create_margins(
    shard: BinnedShard, trees: Sequence[np.ndarray], config: RoundConfig
) -> tuple[np.ndarray, np.ndarray]:
    """As ``add_trees``, from the margins that the fit started with."""
    margins = shard.rows.start
    if margins is None:
        margins = np.zeros((len(shard.target), config.output_count), np.float32)
    return add_trees(shard, margins, trees, config)


def add_trees(
    shard: BinnedShard, margins: np.ndarray, trees: Sequence[np.ndarray], config: RoundConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return the margins with the trees of some rounds added, and their ``sum_losses``."""
    margins, rows = margins.copy(), shard.rows.view_rows()
    layout = shard.bins.create_layout(shard.is_sparse, {})
    for index, tree in enumerate(trees):
        routes, output = create_routes(tree, layout), index % config.output_count
        partition, values = create_partition(len(margins), len(tree), None), tree["value"]
        route_rows(
            rows, layout, routes, routes.inner, partition, values[routes.leaves], output, margins
        )
    return margins, sum_losses(shard, margins, config)


def sum_losses(shard: BinnedShard, margins: np.ndarray, config: RoundConfig) -> np.ndarray:
    """Return the sums of loss and of weight: of the training rows, then of the held-out ones."""
    sums = np.zeros(4)
    for span in split_margins(margins):
        with np.errstate(all="ignore"):  # the client reports a loss that is not finite
            losses = config.objective.losses(margins[span], shard.target[span])
        weight = config.compute_weights(shard, span)
        if weight is None and shard.is_held_out is None:
            sums += losses.sum(), len(losses), 0, 0
            continue
        weight = np.ones(len(losses)) if weight is None else weight
        losses = np.where(weight > 0, losses, 0) * weight
        mask = np.zeros(len(losses), bool) if shard.is_held_out is None else shard.is_held_out[span]
        sums += [values[rows].sum() for rows in (~mask, mask) for values in (losses, weight)]
    return sums


@kernel("active")
def _subsample_rows(
    seed: int, round_index: int, first_row: int, fraction: float, active: np.ndarray
) -> None:
    key = mix(seed, round_index)
    for row in range(len(active)):
        active[row] &= uniform(key, first_row + row) < fraction
