"""Load labelled rows for a linear model, and learn what its solver must know of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dasktrain.index_set import IndexSet
from dasktrain.inputs.classes import count_outputs, find_classes, require_weight
from dasktrain.linear import blocks, subsets
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.partition import (
    ClientPartition,
    Partition,
    RangeValue,
    WorkerPartition,
    fits_on_workers,
    is_partitionable,
)
from dasktrain.runtime import Field, Loader, Scope, ShardedData, Shards, tree_reduce
from dasktrain.sampling import Sampler
from dasktrain.sums import SparseSum, spread_rows

#: The most coefficients, columns times outputs, that a model may have: 16 GiB of them.
MAX_COEFFICIENTS = 2**31
# From this width on, it pays to keep the first sums small: they are float32 for float32 input, and
# the few columns that need a mean get it from a second pass.
_WIDE = 100_000
_NARROW = 1024
# About how many of each shard's columns are sampled to balance the feature ranges.
_SAMPLED_COLUMN_COUNT = 256
#: How many targets a robust estimate of their spread looks at.
SAMPLE_ROWS = 2000
#: A spread under this fraction of a column's size is rounding error, and the column is constant.
CONSTANT_SPREAD = 1e-13


class Moments(NamedTuple):
    """Each column's weighted count of non-zero values, and its weighted sum of squares."""

    nonzero_count: np.ndarray
    sum_of_squares: np.ndarray


@dataclass(frozen=True)
class Columns:
    """The columns that occur in the data. Solvers work in this compact space, with weighted sums.

    ``common`` lists those that are non-zero in most rows. Solvers centre them, which changes no
    optimum, since the intercept is free, and much improves the conditioning. The sums of the
    ``rescaled`` ones are estimates that leave out outliers.

    ``moments`` may be the partition that holds them. They are then gathered when first read, but
    ``total_count``, the sum of ``count``, is always on the client.
    """

    members: IndexSet
    moments: Moments | Partition
    total_count: float
    common: np.ndarray
    common_mean: np.ndarray
    common_variance: np.ndarray
    common_has_no_zeros: np.ndarray
    rescaled: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @functools.cached_property
    def _client_moments(self) -> Moments:
        if isinstance(self.moments, Moments):
            return self.moments
        return Moments(*map(np.concatenate, zip(*self.moments.gather(_get_moments), strict=True)))

    @property
    def count(self) -> np.ndarray:
        return self._client_moments.nonzero_count

    @property
    def sum_of_squares(self) -> np.ndarray:
        return self._client_moments.sum_of_squares

    def select_range(self, weight_sum: float, rows: slice, has_intercept: bool) -> FeatureRange:
        features = FeatureRange(rows.start, rows.stop - rows.start, has_intercept, weight_sum)
        rescaled = self.rescaled[features.find_slice(self.rescaled)] - rows.start
        moments = Moments(self.count[rows], self.sum_of_squares[rows])
        common = (self.common, self.common_mean, self.common_variance, self.common_has_no_zeros)
        return _add_statistics(weight_sum, common, replace(features, rescaled=rescaled), moments)[0]


def _get_moments(features: FeatureRange) -> Moments:
    return Moments(features.count, features.sum_of_squares)


def _add_statistics(
    weight_sum: float, common: tuple[np.ndarray, ...], features: FeatureRange, moments: Moments
) -> tuple[FeatureRange, None]:
    """``common`` has the common columns of all the ranges, then the other ``common_*`` fields."""
    columns, mean, variance, has_no_zeros = (
        array[features.find_slice(common[0])] for array in common
    )
    return replace(
        features,
        weight_sum=weight_sum,
        count=moments.nonzero_count,
        sum_of_squares=moments.sum_of_squares,
        common=columns - features.start,
        common_mean=mean,
        common_variance=variance,
        common_has_no_zeros=has_no_zeros,
    ), None


@dataclass(frozen=True)
class Data:
    """Linked shards, and their summary. ``classes`` is None for regression.

    ``partition`` splits the model by feature range, and has the ``columns`` of each range.
    ``target_sums`` has each class's weight, or the weighted sums of 1, ``y`` and ``y**2``.
    ``target_sample`` has ``y`` for some rows of non-zero weight, in regression.
    ``dtype`` is the precision in which it is enough to exchange an approximate sum.
    ``factors`` are what the columns have been multiplied by, if they are standardised.
    ``on_gpus`` has a copy of the shards' rows, in fewer blocks, if training is on GPUs.
    """

    shards: Shards
    validation: Shards | None
    fingerprint: str
    columns: Columns
    partition: Partition
    classes: np.ndarray | None
    target_sums: np.ndarray
    target_sample: np.ndarray
    weight_sum: float
    dtype: Any
    dense: bool
    factors: np.ndarray | None = None
    on_gpus: ShardedData | None = None

    @property
    def blocks(self) -> ShardedData:
        """What to take gradients from. Work that has no GPU kernel takes the ``shards``."""
        return self.shards.parts if self.on_gpus is None else self.on_gpus

    @property
    def n_outputs(self) -> int:
        return count_outputs(self.classes)

    def select_all_features(self) -> FeatureRange:
        """Return all the columns as one range, on the client."""
        rows = slice(0, self.columns.members.count)
        return self.columns.select_range(self.weight_sum, rows, has_intercept=True)

    def to_client(self, columns: Columns | None = None, scope: Scope | None = None) -> Data:
        """Return the data with one range, on the client, and any new ``columns`` or ``scope``."""
        data, scope = replace(self, columns=columns or self.columns), scope or self.partition.scope
        partition = ClientPartition(scope, self.partition.depth, data.select_all_features())
        return replace(data, partition=partition)

    def with_columns(self, columns: Columns) -> Data:
        """Return the data with new statistics, which are sent to the same ranges."""
        ranges = self.partition.scatter(functools.partial(columns.select_range, self.weight_sum))
        return replace(self, columns=columns, partition=self.partition.with_ranges(ranges))


class DataLoader:
    """Called with a scope, returns ``Data``. ``classes`` and ``columns`` are an earlier fit's.

    ``only_sums`` promises that, if the data is narrow, only ``tree_reduce`` will touch its shards.
    ``may_partition`` allows a wide model to be partitioned over the workers.
    """

    def __init__(
        self,
        training: list[Field],
        validation: list[Field] | None,
        n_features: int,
        *,
        classify: bool,
        n_shards: int | None,
        depth: int,
        in_order: bool,
        only_sums: bool = False,
        may_partition: bool = False,
        classes: np.ndarray | None = None,
        columns: IndexSet | None = None,
    ) -> None:
        self._training = Loader(training, n_shards, in_order=in_order)
        self._validation = Loader(validation) if validation else None
        self._n_features, self._classify, self._depth = n_features, classify, depth
        self._classes, self._columns, self._only_sums = classes, columns, only_sums
        self._may_partition = may_partition

    def __call__(self, scope: Scope) -> Data:
        notes = self._training.read(scope)
        classes = self._find_classes(notes["y"])
        wide = self._n_features >= _WIDE
        single, dense = np.all(notes["X"], axis=0)
        dtype = np.float32 if single and wide else np.float64
        size = (self._n_features + 1) * count_outputs(classes)
        bundles = self._only_sums and dense and size <= _NARROW
        shards = self._training.build(scope, blocks.make_block, classes, bundles=bundles)
        # Whether to partition depends on the columns that occur, so their moments may have to wait.
        is_deferred = self._may_partition and is_partitionable(scope, shards, size)
        sampler = Sampler(shards.n_rows, min(shards.n_rows, SAMPLE_ROWS), 0)
        summarise = _list_columns if is_deferred else functools.partial(_sum_moments, wide, dtype)
        args = (summarise, self._n_features, 0 if classes is None else len(classes), sampler)
        (summary, column_sample), (sums, sample) = tree_reduce(
            scope, _summarise_block, shards.parts, args=args, depth=self._depth
        )
        weight_sum = float(sums[0] if classes is None else sums.sum())
        require_weight(weight_sum, sums if classes is not None and self._classes is None else None)
        members, table = self._find_members(summary)
        shards = _link_shards(scope, shards, members)
        partition: Partition = ClientPartition(
            scope, self._depth, FeatureRange(0, members.count, has_intercept=True)
        )
        size = members.count * count_outputs(classes)
        if (
            is_deferred
            and is_partitionable(scope, shards, size)
            and fits_on_workers(scope, shards, size)
        ):
            ranks = members.locate(np.concatenate(column_sample))
            partition = WorkerPartition.create(
                scope, self._depth, shards.parts, members.count, ranks
            )
        if table is None:
            compute = functools.partial(_compute_moments, wide, dtype)
            receive = functools.partial(_summarise_moments, weight_sum)
            result = partition.exchange(_send_nothing, compute, receive, shards.parts)
            moments, totals = result.value, result.range_total
        else:
            moments, totals = partition.map(_summarise_table, (weight_sum, table))
        _require_finite(totals, sums)
        columns, partition = _describe_columns(
            partition, shards, members, moments, totals, weight_sum
        )
        # Where dense and sparse chunks are mixed, which columns occur depends on the shards.
        validation, fingerprint = None, f"{self._training.fingerprint} {members.count}"
        if self._validation:
            self._validation.read(scope)
            validation = self._validation.build(scope, blocks.make_block, classes)
            validation = _link_shards(scope, validation, members)
            fingerprint += self._validation.fingerprint
        return Data(
            shards,
            validation,
            fingerprint,
            columns,
            partition,
            classes,
            sums,
            np.array(sample),
            weight_sum,
            dtype,
            bool(dense),
        )

    def _find_classes(self, chunk_classes: list[np.ndarray]) -> np.ndarray | None:
        if not self._classify:
            return None
        classes = find_classes(chunk_classes) if self._classes is None else self._classes
        if self._n_features * count_outputs(classes) > MAX_COEFFICIENTS:
            raise ValueError(
                f"{self._n_features:,} columns and {len(classes):,} classes need more than the "
                f"limit of {MAX_COEFFICIENTS:,} coefficients. Hash the features into fewer columns."
            )
        return classes

    def _find_members(self, summary: IndexSet | SparseSum) -> tuple[IndexSet, np.ndarray | None]:
        """Return the model's columns and, if ``summary`` has them, their moments."""
        members = summary if isinstance(summary, IndexSet) else summary.support
        members = members or IndexSet.from_sorted(
            np.arange(self._n_features, dtype=np.int32), self._n_features
        )
        union = members if self._columns is None else IndexSet.union([members, self._columns])
        if isinstance(summary, IndexSet):
            return union, None
        if self._columns is None:
            return members, summary.values
        return union, spread_rows(summary.values, union.locate(members.members()), union.count)


def _summarise_block(
    block: blocks.Block, summarise: Any, n_features: int, class_count: int, sampler: Sampler
) -> Any:
    return summarise(block, n_features), blocks.summarise_targets(block, class_count, sampler)


def _list_columns(block: blocks.Block, n_features: int) -> tuple[IndexSet, list[np.ndarray]]:
    stride = len(block.columns) // _SAMPLED_COLUMN_COUNT + 1
    return IndexSet.from_sorted(block.columns, n_features), [block.columns[::stride].copy()]


def _sum_moments(wide: bool, dtype: Any, block: blocks.Block, n_features: int) -> Any:
    return SparseSum.of(block.columns, _compute_moments(wide, dtype, block)[1], n_features), None


def _send_nothing(features: FeatureRange) -> tuple[None, None, None]:
    return None, None, None


def _compute_moments(wide: bool, dtype: Any, block: blocks.Block, *_: None) -> Any:
    with np.errstate(over="ignore"):  # _require_finite rejects values that are too large
        moments = block.X.moments(block.weight, with_sums=not wide)
        return None, moments.astype(dtype, copy=False), None


class _MomentTotals(NamedTuple):
    """Over the ranges: their common columns, the moments of those, and sums over all columns."""

    common: list[np.ndarray]
    common_moments: list[np.ndarray]
    total_count: float
    overflow_count: int


def _summarise_moments(
    weight_sum: float, features: FeatureRange, _: None, table: np.ndarray, __: None
) -> tuple[Moments, _MomentTotals]:
    return _summarise_table(features, (weight_sum, table[:-1]))


def _summarise_table(
    features: FeatureRange, sums: tuple[float, np.ndarray]
) -> tuple[Moments, _MomentTotals]:
    weight_sum, table = sums
    moments = Moments(*(np.ascontiguousarray(table[:, index]) for index in range(2)))
    # The thresholds are not round fractions, so that rounding in the counts never decides.
    common = np.flatnonzero(moments.nonzero_count > 0.500321 * weight_sum).astype(np.int32)
    total_count = float(moments.nonzero_count.sum(dtype=np.float64))
    overflow_count = int(not np.isfinite(table.max(initial=0)))
    totals = _MomentTotals([common + features.start], [table[common]], total_count, overflow_count)
    return moments, totals


def _require_finite(totals: _MomentTotals, target_sums: np.ndarray) -> None:
    if totals.overflow_count or not np.isfinite(target_sums.max()):
        name = "X" if totals.overflow_count else "y"
        raise ValueError(f"{name} has values so large that their squares overflow. Scale it.")


def _describe_columns(
    partition: Partition,
    shards: Shards,
    members: IndexSet,
    moments: RangeValue,
    totals: _MomentTotals,
    weight_sum: float,
) -> tuple[Columns, Partition]:
    """Measure the common columns. Return all the statistics, and a partition that has them."""
    common, table = np.concatenate(totals.common), np.concatenate(totals.common_moments)
    order = np.argsort(common)  # the ranges' results are combined by worker
    common, table = common[order], table[order]

    def compute_means(chunk: Any, *args: Any) -> np.ndarray:
        sums = tree_reduce(partition.scope, chunk, shards.parts, args=args, depth=partition.depth)
        return sums.T / weight_sum

    mean = squares = np.empty(0)
    if table.shape[1] > 2:
        squares, mean = table[:, 1:].T / weight_sum
    elif len(common):
        mean, squares = compute_means(blocks.sum_columns, common)
    variance = np.maximum(squares - mean**2, 0)
    # That subtraction cancels for a column such as a timestamp, so measure it about its mean.
    if len(offset := np.flatnonzero(variance < 1e-8 * mean**2)):
        squares, shift = compute_means(subsets.sum_deviations, common[offset], mean[offset])
        mean[offset] += shift
        variance[offset] = squares - shift**2
        variance[variance < (CONSTANT_SPREAD * mean) ** 2] = 0
    has_no_zeros = table[:, 0] > (1 - 3.21e-6) * weight_sum
    statistics = (common, mean, variance, has_no_zeros)
    ranges, _ = partition.map(functools.partial(_add_statistics, weight_sum, statistics), moments)
    partition.release(moments)
    partition = partition.with_ranges(ranges)
    source = moments if partition.is_on_client else partition
    return Columns(members, source, totals.total_count, *statistics), partition


def _link_shards(scope: Scope, shards: Shards, members: IndexSet) -> Shards:
    if members.count == members.size:
        return shards
    return replace(
        shards, parts=scope.map(blocks.link, shards.parts, members, consume=[shards.parts])
    )
