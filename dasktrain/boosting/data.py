"""Load the input of a boosting fit: check it, find bins from a sample, and keep only the bins."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain.boosting.binning import Bins
from dasktrain.boosting.forest import Forest
from dasktrain.boosting.shards import (
    Binner,
    choose_weight_unit,
    create_shard,
    find_extremes,
    sum_targets,
)
from dasktrain.boosting.table import Categories
from dasktrain.boosting.weights import WeightCompression, find_bulk_max
from dasktrain.inputs.chunks import encode_labels
from dasktrain.inputs.classes import count_outputs, find_classes, require_weight
from dasktrain.matrix import Matrix
from dasktrain.runtime import Field, Loader, Scope, Shards, tree_reduce
from dasktrain.sampling import Sampler

# Bins come from this many rows or, if those would hold too many values, from fewer.
_SAMPLE_ROWS, _SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 200_000, 2**25, 10_000
# Every column takes space in every histogram, so among many the rarest are left out.
_MANY_COLUMNS, _MIN_VALUES_AMONG_MANY = 20_000, 5
# Margins are float32.
_MAX_TARGET = 1e30
# A thread's turns at the GIL, for one tree, take about as long as growing it on this many values.
_VALUES_PER_THREAD_OVERHEAD = 2**18
# Up to this many threads, a thread for each output is faster than a thread for each shard.
_MAX_OUTPUT_THREADS = 4


@dataclass(frozen=True)
class Targets:
    """The training rows' count, weight and range, and a sample's targets and weights.

    ``sums`` has each class's weight or, in regression, the weighted sums of 1 and of ``y - low``.
    All the weights are those after ``compression``. In classification, ``sample`` has class codes.
    """

    n_rows: int
    sums: np.ndarray
    weight_sum: float
    max_weight: float
    low: float
    high: float
    sample: np.ndarray
    sample_weight: np.ndarray
    compression: WeightCompression

    def estimate_residual_range(self) -> float:
        """Return the range that a sketch of residuals must resolve, which no outlier widens."""
        deviations = np.abs(self.sample - self.compute_quantile(0.5))
        return min(self.high - self.low, 2**16 * find_bulk_max(deviations, np.inf))

    def compute_quantile(self, quantile: float, values: np.ndarray | None = None) -> float:
        """Return a weighted quantile of the sample's targets, or of other values for its rows."""
        values = self.sample if values is None else values
        if not len(values):
            return self.low
        return float(
            np.quantile(values, quantile, weights=self.sample_weight, method="inverted_cdf")
        )


@dataclass(frozen=True)
class BoostingData:
    shards: Shards
    validation: Shards | None
    fingerprint: str
    bins: Bins
    categories: Categories
    classes: np.ndarray | None
    targets: Targets


@dataclass(frozen=True)
class InitialModel:
    """What a fit inherits. A new model has no ``forest``, and no category in any column."""

    categories: Categories
    classes: np.ndarray | None = None
    forest: Forest | None = None


class DataLoader:
    """Called with a scope, returns the data. ``create_holdout`` draws the rows to validate on."""

    def __init__(
        self,
        training: list[Field],
        validation: list[Field] | None,
        initial: InitialModel,
        *,
        is_classifier: bool,
        max_bins: int,
        min_samples_leaf: int,
        create_holdout: Callable[[int], Sampler] | None,
        n_shards: int | None,
        depth: int,
    ) -> None:
        self._training = Loader(training, n_shards)
        self._validation = Loader(validation) if validation else None
        self._initial, self._is_classifier = initial, is_classifier
        self._create_holdout, self._depth = create_holdout, depth
        self._max_bins, self._min_samples_leaf = max_bins, min_samples_leaf

    def __call__(self, scope: Scope) -> BoostingData:
        summaries = self._training.read(scope, spill=False)
        classes = self._initial.classes
        if self._is_classifier and classes is None:
            classes = find_classes(summaries["y"])
        holdout = self._create_holdout(self._training.n_rows) if self._create_holdout else None
        value_count = sum(count for _, count in summaries["X"])
        sample, fraction = self._draw_sample(scope, value_count, holdout)
        categories = sample["X"].find_categories(self._initial.categories)
        rows = sample.pop("X").encoded(categories)
        min_values = self._choose_min_values(rows, fraction)
        bins = Bins.of(rows, list(categories), self._max_bins, min_values)
        build = functools.partial(self._build_shards, scope, bins, categories, classes)
        shards = build(self._training, summaries, holdout, 1.0 if self._validation is None else 0.8)
        targets = self._summarize_targets(scope, shards, classes, sample)
        validation, fingerprint = None, self._training.fingerprint
        if self._validation:
            summaries = self._validation.read(scope, spill=False)
            validation = build(self._validation, summaries, None, 0.2)
            fingerprint += self._validation.fingerprint
        return BoostingData(shards, validation, fingerprint, bins, categories, classes, targets)

    def _choose_min_values(self, sample: Matrix, fraction: float) -> int:
        """Return how often a column must be non-zero in the sample, if it might fill a leaf."""
        if fraction == 1:
            return self._min_samples_leaf
        min_values = max(1, int(self._min_samples_leaf * fraction / 2))
        if (
            sample.n_columns > _MANY_COLUMNS
            and sample.to_sparse().used_columns().count > _MANY_COLUMNS
        ):
            return max(min_values, min(self._min_samples_leaf, _MIN_VALUES_AMONG_MANY))
        return min_values

    def _draw_sample(
        self, scope: Scope, value_count: int, holdout: Sampler | None
    ) -> tuple[dict[str, Any], float]:
        """Return some training rows, the same however they are chunked, and their fraction."""
        n_rows = self._training.n_rows
        size = max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES * n_rows // max(1, value_count))
        size = min(n_rows, _SAMPLE_ROWS, size)
        rows, _ = Sampler(n_rows, size, 0).draw(0, 0, n_rows)
        if holdout is not None:
            rows = rows[~holdout.contains(0, rows)]
        sample = self._training.take(scope, rows)
        if not (weight := sample.setdefault("sample_weight", np.ones(len(rows)))).all():
            sample = {name: values[np.flatnonzero(weight)] for name, values in sample.items()}
        return sample, size / n_rows

    def _build_shards(
        self,
        scope: Scope,
        bins: Bins,
        categories: Categories,
        classes: np.ndarray | None,
        loader: Loader,
        summaries: dict[str, list[Any]],
        holdout: Sampler | None,
        memory_fraction: float,
    ) -> Shards:
        is_sparse = not all(is_dense for is_dense, _ in summaries["X"])
        output_count, value_count = count_outputs(classes), len(bins.columns) * loader.n_rows
        if is_sparse:
            value_count = sum(count for _, count in summaries["X"])
        margin_bytes = 4 * output_count
        initial_bytes = 0 if self._initial.forest is None else margin_bytes
        state_bytes = 2 * margin_bytes * loader.n_rows

        def estimate_bytes(row_count: int, summary: tuple[bool, int]) -> int:
            value_bytes = 4 * summary[1] if is_sparse else len(bins.columns) * row_count
            return value_bytes + (8 * is_sparse + initial_bytes) * row_count

        total_bytes = estimate_bytes(loader.n_rows, (False, value_count)) + state_bytes
        return loader.build(
            scope,
            create_shard,
            *(bins, classes, holdout),
            transform=Binner(bins, categories, is_sparse, self._initial.forest),
            estimate_bytes=estimate_bytes,
            room_share=memory_fraction,
            state_bytes=state_bytes,
            max_shard_count=_limit_shard_count(scope, value_count, output_count, total_bytes),
        )

    def _summarize_targets(
        self, scope: Scope, shards: Shards, classes: np.ndarray | None, sample: dict[str, Any]
    ) -> Targets:
        extremes = tree_reduce(scope, find_extremes, shards.parts, depth=self._depth).values
        max_weight, low, high = extremes[0], -extremes[1], extremes[2]
        require_weight(max_weight, None)
        if max(-low, high) > _MAX_TARGET:
            raise ValueError(f"y has values past the limit of {_MAX_TARGET:g}. Scale it.")
        bulk_weight = find_bulk_max(sample["sample_weight"], max_weight)
        compression = WeightCompression.for_range(bulk_weight, max_weight, shards.n_rows)
        max_weight *= compression.factor
        unit = choose_weight_unit(max_weight, shards.n_rows)
        args = (compression, unit, 0 if classes is None else len(classes), low, high - low)
        n_rows, integers = tree_reduce(
            scope, sum_targets, shards.parts, args=args, depth=self._depth
        )
        sums = integers * unit * (1 if classes is not None else np.array([1, high - low]))
        total = float(sums[0] if classes is None else sums.sum())
        require_weight(
            total, sums if classes is not None and self._initial.forest is None else None
        )
        target = sample["y"] if classes is None else encode_labels(sample["y"], classes, "y")
        weight = compression(sample["sample_weight"])
        return Targets(n_rows, sums, total, max_weight, low, high, target, weight, compression)


def _limit_shard_count(
    scope: Scope, value_count: int, output_count: int, total_bytes: int
) -> int | None:
    """Return the shard count at which one process is fastest, if that is below its thread count.

    The arithmetic is divided among the threads and their overhead adds up, so the best count
    follows the square root of the size.
    """
    count = max(1, math.isqrt(value_count // _VALUES_PER_THREAD_OVERHEAD))
    count = 1 if count <= min(output_count, _MAX_OUTPUT_THREADS) else count
    if scope.worker_count > 1 or count >= scope.n_threads:
        return None
    fits_in_memory = scope.count_shards(total_bytes * scope.n_threads // count) <= scope.n_threads
    return count if fits_in_memory else None
