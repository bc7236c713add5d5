"""The model, and a solver's vectors, split into ranges of features.

A solver is written once, as functions of one ``FeatureRange`` and its part of each vector. A narrow
model has one range, on the client, and its sums are tree reductions. A wide model has a range for
each thread of the workers, and the client receives only scalars.

A *range value* stands for one Python value in each range. A *table* has a row for each feature.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dasktrain.linear.exchange import Exchange, FeatureRange, RangeLayout, map_ranges, run_exchange
from dasktrain.runtime import (
    Communicator,
    Scope,
    ShardedData,
    Shards,
    tree_reduce,
    update_and_reduce,
)
from dasktrain.sums import SparseSum, pick_rows

#: From this many coefficients, which are 4 MiB, a model is partitioned over the workers.
MIN_PARTITIONED_SIZE = 2**19

#: L-BFGS stores as many pairs of vectors as fit in this many bytes, but at least 5.
HISTORY_BYTES = 2**28
# The vectors that a solver holds while it replaces its state, and the fewest in its history.
_STATE_VECTOR_COUNT, _MIN_HISTORY_VECTOR_COUNT = 14, 10

RangeValue = Any


def is_partitionable(scope: Scope, shards: Shards, coefficient_count: int) -> bool:
    """Return whether the model is wide enough to partition, and more than one thread can."""
    return coefficient_count >= MIN_PARTITIONED_SIZE and min(shards.n_shards, scope.n_threads) > 1


def fits_on_workers(scope: Scope, shards: Shards, coefficient_count: int) -> bool:
    """Return whether a solver's vectors fit in the workers' memory, beside the shards."""
    vector_bytes = 8 * coefficient_count
    history_bytes = min(200 * vector_bytes, HISTORY_BYTES)
    state_bytes = _STATE_VECTOR_COUNT * vector_bytes
    state_bytes += max(_MIN_HISTORY_VECTOR_COUNT * vector_bytes, history_bytes)
    return state_bytes <= scope.count_spare_bytes(shards.parts, shards.sizes)


class ExchangeResult(NamedTuple):
    """What ``receive`` and ``compute`` kept, the sum of the shards' extras, and of the partials."""

    value: RangeValue
    shard_state: ShardedData | None
    shard_total: Any
    range_total: Any


@dataclass(frozen=True)
class Partition(abc.ABC):
    """Runs functions on the ranges. Partial results and extras are combined by ``sums.add``."""

    scope: Scope
    depth: int

    @property
    def is_on_client(self) -> bool:
        return isinstance(self, ClientPartition)

    @abc.abstractmethod
    def map(self, function: Callable[..., Any], *values: RangeValue) -> tuple[RangeValue, Any]:
        """Call ``function(features, *values)``, which returns a new value and a partial result."""

    @abc.abstractmethod
    def reduce(self, function: Callable[..., Any], *values: RangeValue) -> Any:
        """Return the sum of ``function(features, *values)``, which should be small."""

    @abc.abstractmethod
    def gather(self, function: Callable[..., Any], *values: RangeValue) -> list[Any]:
        """Return ``function(features, *values)`` for each range, in order."""

    @abc.abstractmethod
    def scatter(self, create_value: Callable[[slice, bool], Any]) -> RangeValue:
        """Store ``create_value(rows, has_intercept)``, computed on the client, in each range."""

    @abc.abstractmethod
    def release(self, *values: RangeValue) -> None: ...

    @abc.abstractmethod
    def with_ranges(self, ranges: RangeValue) -> Partition:
        """Return the same partition, with a new ``FeatureRange`` for each range."""

    def exchange(
        self,
        send: Callable[..., tuple[Any, Any, Any]],
        compute: Callable[..., tuple[Any, Any, Any]],
        receive: Callable[..., tuple[Any, Any]] | None,
        shards: ShardedData,
        values: Sequence[RangeValue] = (),
        shard_values: Sequence[ShardedData] = (),
        *,
        prepare: Callable[..., tuple[tuple[Any, ...], Any]] | None = None,
        keeps_shard_state: bool = False,
        get_columns: Callable[..., np.ndarray] | None = None,
        select_rows: Callable[[Any], Any] | None = None,
    ) -> ExchangeResult:
        """Gather a table to the shards and reduce-scatter their sums, in one round trip.

        0. Any ``prepare(features, *values)`` returns a tuple and a partial result. The ``values``
           for ``send`` are then that tuple's items, followed by the sum of the partial results.
        1. ``send(features, *values)`` returns a context, a table or None, and an extra.
        2. ``compute(block, rows, extra_sum, *shard_values)`` gets that table's rows for the block's
           columns, or for ``get_columns(block, *shard_values)``. It returns the shard's state, a
           table with the same rows or None, and an extra.
        3. ``receive(features, context, table_sum, extra_sum)`` returns a new value and a partial
           result. It may modify ``table_sum``, which has a last row of zeros for an intercept.

        With ``select_rows``, the block is ``select_rows(shard)``. Columns may be -1, and get zeros,
        only where there is no ``receive``.
        """
        functions = (prepare, send, compute, receive, get_columns, select_rows)
        exchange = Exchange(*functions, len(values), keeps_shard_state)
        return self._run_exchange(exchange, shards, values, shard_values)

    @abc.abstractmethod
    def _run_exchange(
        self,
        exchange: Exchange,
        shards: ShardedData,
        values: Sequence[RangeValue],
        shard_values: Sequence[ShardedData],
    ) -> ExchangeResult: ...


@dataclass(frozen=True)
class ClientPartition(Partition):
    """One range, whose values are plain objects. Every worker receives the whole table."""

    features: FeatureRange

    def map(self, function: Callable[..., Any], *values: RangeValue) -> tuple[RangeValue, Any]:
        return self.reduce(function, *values)

    def reduce(self, function: Callable[..., Any], *values: RangeValue) -> Any:
        with self.scope.meter.computing():
            return function(self.features, *values)

    def gather(self, function: Callable[..., Any], *values: RangeValue) -> list[Any]:
        return [function(self.features, *values)]

    def scatter(self, create_value: Callable[[slice, bool], Any]) -> RangeValue:
        return create_value(slice(0, self.features.size), True)

    def release(self, *values: RangeValue) -> None:
        pass

    def with_ranges(self, ranges: RangeValue) -> Partition:
        return replace(self, features=ranges)

    def _run_exchange(
        self,
        exchange: Exchange,
        shards: ShardedData,
        values: Sequence[RangeValue],
        shard_values: Sequence[ShardedData],
    ) -> ExchangeResult:
        if exchange.prepare is not None:
            prepared, total = self.reduce(exchange.prepare, *values)
            values = [*prepared, total]
        context, table, extra = self.reduce(exchange.send, *values)
        # The functions of the ranges stay here, with whatever arguments are bound to them.
        shard_side = replace(exchange, prepare=None, send=exchange.compute, receive=None)
        args = (shard_side, self.features.size, table, extra)
        run = update_and_reduce if exchange.keeps_shard_state else tree_reduce
        result: Any = run(
            self.scope, _compute_shard, shards, *shard_values, args=args, depth=self.depth
        )
        state, (sums, total) = result if exchange.keeps_shard_state else (None, result)
        if exchange.receive is None:
            return ExchangeResult(None, state, total, None)
        with self.scope.meter.computing():
            table_sum = sums and sums.copy_dense(self.features.size + 1)
            value, partial = exchange.receive(self.features, context, table_sum, total)
        return ExchangeResult(value, state, total, partial)


def _compute_shard(block: Any, *inputs: Any) -> Any:
    *shard_values, exchange, row_count, table, extra = inputs
    block, columns = exchange.select_block(block, *shard_values)
    rows = None if table is None else pick_rows(table, columns)
    state, sums, extra = exchange.compute(block, rows, extra, *shard_values)
    partial = (None if sums is None else SparseSum.of(columns, sums, row_count), extra)
    return (state, partial) if exchange.keeps_shard_state else partial


@dataclass(frozen=True)
class WorkerPartition(Partition):
    """Ranges on the workers. A value has an item for each shard: None if no range is beside it."""

    layout: RangeLayout
    ranges: ShardedData

    @classmethod
    def create(
        cls, scope: Scope, depth: int, shards: ShardedData, size: int, sample: np.ndarray
    ) -> WorkerPartition:
        """Split ``size`` features into a range for each thread, as ``choose_starts`` does."""
        count = min(len(shards), scope.n_threads)
        shard_indices = [index * len(shards) // count for index in range(count)]
        layout = RangeLayout(choose_starts(size, count, sample), shard_indices)
        return cls(scope, depth, layout, shards)

    def map(self, function: Callable[..., Any], *values: RangeValue) -> tuple[RangeValue, Any]:
        (value,), total = self._run(map_ranges, values, function, output_count=1)
        return value, total

    def reduce(self, function: Callable[..., Any], *values: RangeValue) -> Any:
        options: dict[str, Any] = {"args": (function,), "depth": self.depth}
        return tree_reduce(self.scope, _reduce_range, self.ranges, *values, **options)

    def gather(self, function: Callable[..., Any], *values: RangeValue) -> list[Any]:
        with self.scope.open_child_scope():
            selected, _ = self.map(_KeepResult(function), *values)
            items = self.scope.gather(selected)
        return [items[index] for index in self.layout.shard_indices]

    def scatter(self, create_value: Callable[[slice, bool], Any]) -> RangeValue:
        items: list[Any] = [None] * len(self.ranges)
        for index, shard_index in enumerate(self.layout.shard_indices):
            features = self.layout.create_range(index)
            rows = slice(features.start, features.start + features.size)
            items[shard_index] = create_value(rows, features.has_intercept)
        return self.scope.scatter(items, self.ranges, recomputable=False)

    def release(self, *values: RangeValue) -> None:
        self.scope.release(*values)

    def with_ranges(self, ranges: RangeValue) -> Partition:
        return replace(self, layout=replace(self.layout, has_statistics=True), ranges=ranges)

    def _run_exchange(
        self,
        exchange: Exchange,
        shards: ShardedData,
        values: Sequence[RangeValue],
        shard_values: Sequence[ShardedData],
    ) -> ExchangeResult:
        output_count = (exchange.receive is not None) + exchange.keeps_shard_state
        inputs = [shards, *values, *shard_values]
        outputs, totals = self._run(run_exchange, inputs, exchange, output_count)
        value = None if exchange.receive is None else outputs[0]
        return ExchangeResult(value, outputs[-1] if exchange.keeps_shard_state else None, *totals)

    def _run(
        self, step: Callable[..., Any], inputs: Sequence[ShardedData], arg: Any, output_count: int
    ) -> tuple[list[ShardedData], Any]:
        return Communicator.run(
            self.scope,
            step,
            self.ranges,
            *inputs,
            args=(self.layout, arg),
            output_count=output_count,
            depth=self.depth,
        )


@dataclass(frozen=True)
class _KeepResult:
    function: Callable[..., Any]

    def __call__(self, *args: Any) -> tuple[Any, None]:
        return self.function(*args), None


def _reduce_range(features: FeatureRange | None, *inputs: Any) -> Any:
    *values, function = inputs
    return None if features is None else function(features, *values)


def choose_starts(size: int, range_count: int, sample: np.ndarray) -> np.ndarray:
    """Return the bounds of ranges of ``size`` features, given a uniform sample of shards' columns.

    A range's arithmetic follows its size, and its traffic the shards' columns in it. Balancing the
    sum of the two fractions keeps each within twice its mean, even if frequent features are
    numbered first.
    """
    features = np.concatenate([[0], np.sort(sample), [size]])
    cost = features / max(size, 1) + np.linspace(0, 1, len(features))
    starts = np.interp(np.linspace(0, cost[-1], range_count + 1), cost, features)
    return starts.round().astype(np.int64)
