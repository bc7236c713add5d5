"""The workers' side of a partition by feature range. See ``partition``.

An exchange has three all-to-all transfers. Each worker requests the features that its shards use
from their owners, receives those rows of the owners' tables, and returns its shards' partial sums
for the same rows. No route is stored, so shards may move, and may use other columns in each step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet
from dasktrain.runtime import Communicator
from dasktrain.sums import add, add_rows, pick_rows, spread_rows

_LocalShards = Mapping[int, Any]


def _create_empty_field(dtype: Any = np.float64) -> Any:
    return field(default_factory=lambda: np.zeros(0, dtype))


@dataclass(frozen=True)
class FeatureRange(Sized):
    """The ``size`` features from ``start``, and their statistics as ``Columns`` defines them.

    ``common`` and ``rescaled`` count from ``start``. Exactly one range ``has_intercept``.
    """

    start: int
    size: int
    has_intercept: bool
    weight_sum: float = 0.0
    count: np.ndarray = _create_empty_field()  # noqa: RUF009
    sum_of_squares: np.ndarray = _create_empty_field()  # noqa: RUF009
    common: np.ndarray = _create_empty_field(np.int32)  # noqa: RUF009
    common_mean: np.ndarray = _create_empty_field()  # noqa: RUF009
    common_variance: np.ndarray = _create_empty_field()  # noqa: RUF009
    common_has_no_zeros: np.ndarray = _create_empty_field(bool)  # noqa: RUF009
    rescaled: np.ndarray = _create_empty_field(np.int64)  # noqa: RUF009

    def find_slice(self, features: np.ndarray) -> slice:
        """Return the slice of the increasing ``features`` that lies in this range."""
        return slice(*np.searchsorted(features, [self.start, self.start + self.size]))


@dataclass(frozen=True)
class RangeLayout:
    """Range ``i`` starts at feature ``starts[i]``, and is stored beside shard ``shard_indices[i]``.

    The first input of a step gives the placement. If ``has_statistics``, it holds the ranges.
    """

    starts: np.ndarray
    shard_indices: list[int]
    has_statistics: bool = False

    def __len__(self) -> int:
        return len(self.shard_indices)

    def create_range(self, index: int) -> FeatureRange:
        start, stop = self.starts[index : index + 2].tolist()
        return FeatureRange(start, stop - start, has_intercept=index == 0)

    def get_arguments(self, index: int, ranges: _LocalShards, *values: _LocalShards) -> list[Any]:
        """Return range ``index``, followed by its item of each of ``values``."""
        shard_index = self.shard_indices[index]
        features = ranges[shard_index] if self.has_statistics else self.create_range(index)
        return [features, *(value[shard_index] for value in values)]

    def list_local_indices(self, ranges: _LocalShards) -> list[int]:
        local_shards = set(ranges)
        return [i for i, shard in enumerate(self.shard_indices) if shard in local_shards]

    def arrange_output(self, ranges: _LocalShards, values: dict[int, Any]) -> list[Any]:
        """Turn ``values`` by range index into a list with an item for each local shard."""
        by_shard = {self.shard_indices[index]: value for index, value in values.items()}
        return [by_shard.get(shard_index) for shard_index in ranges]


@dataclass(frozen=True)
class Exchange:
    """The arguments of ``Partition.exchange``. The first ``value_count`` inputs are by range."""

    prepare: Callable[..., tuple[tuple[Any, ...], Any]] | None
    send: Callable[..., tuple[Any, Any, Any]]
    compute: Callable[..., tuple[Any, Any, Any]]
    receive: Callable[..., tuple[Any, Any]] | None
    get_columns: Callable[..., np.ndarray] | None
    select_rows: Callable[[Any], Any] | None
    value_count: int
    keeps_shard_state: bool

    def select_block(self, shard: Any, *shard_values: Any) -> tuple[Any, np.ndarray]:
        """Return the block for ``compute``, and its columns."""
        block = self.select_rows(shard) if self.select_rows else shard
        return block, self.get_columns(block, *shard_values) if self.get_columns else block.columns


def map_ranges(communicator: Communicator, *inputs: Any) -> tuple[list[Any], Any]:
    """Run ``Partition.map``. The inputs end with the layout and the function."""
    ranges, *values, layout, function = inputs
    indices = layout.list_local_indices(ranges)
    results = communicator.map(
        lambda index: function(*layout.get_arguments(index, ranges, *values)), indices
    )
    outputs = {index: result[0] for index, result in zip(indices, results, strict=True)}
    return layout.arrange_output(ranges, outputs), add([result[1] for result in results])


def run_exchange(communicator: Communicator, *inputs: Any) -> Any:
    """Run ``Partition.exchange``. The inputs end with the layout and the ``Exchange``."""
    ranges, shards, *values, layout, exchange = inputs
    range_values, shard_values = values[: exchange.value_count], values[exchange.value_count :]
    worker = _WorkerExchange(communicator, layout, exchange, shards, shard_values)
    indices = layout.list_local_indices(ranges)
    arguments = {index: layout.get_arguments(index, ranges, *range_values) for index in indices}
    if exchange.prepare is None:
        worker.request_rows(None)
    else:
        prepared = communicator.map(lambda index: exchange.prepare(*arguments[index]), indices)
        total = worker.request_rows(add([partial for _, partial in prepared]))
        for index in indices:
            arguments[index][1:] = [*prepared.pop(0)[0], total]
    contexts = worker.gather_rows(arguments)
    shard_states, shard_partial = worker.compute_shards()
    outputs, range_partial = [], None
    if exchange.receive is not None:
        new_values, range_partial = worker.reduce_sums(contexts, shard_partial)
        outputs.append(layout.arrange_output(ranges, new_values))
    if exchange.keeps_shard_state:
        outputs.append(shard_states)
    partial = (shard_partial, range_partial)
    return (*outputs, partial) if outputs else partial


class _Shard(NamedTuple):
    """``columns`` leaves out -1, and ``is_known`` marks the others if there is any -1."""

    block: Any
    values: list[Any]
    columns: np.ndarray
    is_known: np.ndarray | None
    slices: list[slice]


class _WorkerExchange:
    """One worker's state during an exchange. Dictionaries are keyed by range index.

    Shards run in batches of the thread count, so that only one batch is mapped from disk at once.
    """

    def __init__(
        self,
        communicator: Communicator,
        layout: RangeLayout,
        exchange: Exchange,
        shards: _LocalShards,
        shard_values: list[_LocalShards],
    ) -> None:
        self._communicator, self._layout, self._exchange = communicator, layout, exchange
        self._starts, self._sizes = layout.starts.tolist(), np.diff(layout.starts).tolist()
        self._indices_by_rank: list[list[int]] = [[] for _ in range(communicator.size)]
        for index, shard_index in enumerate(layout.shard_indices):
            self._indices_by_rank[communicator.shard_ranks[0][shard_index]].append(index)
        self._local = self._indices_by_rank[communicator.rank]
        self._remote = sorted(set(range(len(layout))) - set(self._local))
        indices, size = list(shards), communicator.thread_count
        self._batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        self._has_one_shard = len(indices) == 1
        load = functools.partial(_load_shard, layout, exchange, shards, shard_values)
        self._load_shard = functools.cache(load) if len(self._batches) == 1 else load
        #: The rows that this worker needs of remote ranges, and that each rank needs of local ones.
        self._requests: dict[int, IndexSet] = {}
        self._served_rows: dict[int, dict[int, np.ndarray]] = {}
        #: For a local range these have all its rows, and for a remote one the requested rows.
        self._tables: dict[int, Any] = {}
        self._sums: dict[int, np.ndarray] = {}
        self._extra: Any = None

    def _map(self, function: Callable[[int], Any], indices: list[int]) -> dict[int, Any]:
        return dict(zip(indices, self._communicator.map(function, indices), strict=True))

    def _split_by_owner(self, items: dict[int, Any]) -> list[dict[int, Any]]:
        return [{i: items[i] for i in indices if i in items} for indices in self._indices_by_rank]

    def _get_local_columns(self, shard: _Shard, index: int) -> np.ndarray:
        return shard.columns[shard.slices[index]] - self._starts[index]

    def request_rows(self, partial: Any) -> Any:
        """Send the owners this worker's columns. The same messages sum every ``partial``."""

        def extend_request(shards: list[_Shard], index: int) -> IndexSet:
            columns = (self._get_local_columns(shard, index) for shard in shards)
            sets = [IndexSet.from_sorted(members, self._sizes[index]) for members in columns]
            return add([self._requests.get(index), *sets])

        for batch in self._batches if self._remote else ():
            shards = self._communicator.map(self._load_shard, batch)
            self._requests = self._map(functools.partial(extend_request, shards), self._remote)
        messages = [(sets, partial) for sets in self._split_by_owner(self._requests)]
        received, partials = zip(*self._communicator.all_to_all(messages), strict=True)
        self._served_rows = self._map(
            lambda i: {rank: sets[i].members() for rank, sets in enumerate(received) if i in sets},
            self._local,
        )
        return add(partials)

    def gather_rows(self, arguments: dict[int, list[Any]]) -> dict[int, Any]:
        """Call ``send`` on the local ranges, and transfer the rows. Return ranges and contexts."""
        messages: list[dict[int, Any]] = [{} for _ in self._indices_by_rank]

        def send_range(index: int) -> tuple[Any, Any]:
            features, *values = arguments.pop(index)
            context, table, extra = self._exchange.send(features, *values)
            if table is not None:
                messages[self._communicator.rank][index] = table
                for rank, rows in self._served_rows[index].items():
                    messages[rank][index] = pick_rows(table, rows)
            return (features, context), extra

        results = self._map(send_range, self._local)
        extra = add([extra for _, extra in results.values()])
        received = self._communicator.all_to_all([(tables, extra) for tables in messages])
        self._tables = {index: table for tables, _ in received for index, table in tables.items()}
        self._extra = add([extra for _, extra in received])
        return {index: context for index, (context, _) in results.items()}

    def compute_shards(self) -> tuple[list[Any], Any]:
        """Call ``compute`` on the local shards. Return their states, and their extras' sum."""
        states, extras = [], []
        for batch in self._batches:
            results = self._communicator.map(self._compute_shard, batch)
            states += [state for state, _, _ in results]
            extras += [extra for _, extra, _ in results]
            parts = [part for _, _, part in results if part is not None]
            self._communicator.map(
                functools.partial(self._add_parts, parts), range(len(self._sizes))
            )
            del results, parts
        self._tables = {}
        return states, add(extras)

    def _locate_rows(self, shard: _Shard, index: int) -> np.ndarray | None:
        """Return a shard's rows in this worker's table for a range, or None if they are all."""
        request, span = self._requests.get(index), shard.slices[index]
        if request is not None and request.count == span.stop - span.start:
            return None
        columns = self._get_local_columns(shard, index)
        return columns if request is None else request.locate(columns)

    def _compute_shard(self, shard_index: int) -> tuple[Any, Any, Any]:
        shard = self._load_shard(shard_index)
        indices = [self._locate_rows(shard, index) for index in range(len(self._sizes))]
        rows = None
        if self._tables:
            rows = np.empty((len(shard.columns), self._tables[0].shape[1]), self._tables[0].dtype)
            for index, span in enumerate(shard.slices):
                if (row_indices := indices[index]) is None:
                    rows[span] = self._tables[index]
                else:
                    pick_rows(self._tables[index], row_indices, out=rows[span])
            if shard.is_known is not None:
                rows = spread_rows(rows, np.flatnonzero(shard.is_known), len(shard.is_known))
        state, table, extra = self._exchange.compute(shard.block, rows, self._extra, *shard.values)
        if table is None:
            return state, extra, None
        parts = [table[span] for span in shard.slices]
        return state, extra, list(zip(parts, indices, strict=True))

    def _add_parts(self, parts: list[list[tuple[np.ndarray, Any]]], index: int) -> None:
        request = self._requests.get(index)
        for values, row_indices in (part[index] for part in parts):
            if request is not None and self._has_one_shard:
                self._sums[index] = values
            else:
                row_count = self._sizes[index] + 1 if request is None else request.count
                self._accumulate_rows(index, row_count, values, row_indices)

    def _accumulate_rows(
        self, index: int, row_count: int, values: np.ndarray, row_indices: np.ndarray | None
    ) -> None:
        if index not in self._sums:
            self._sums[index] = np.zeros((row_count, values.shape[1]), values.dtype)
        if row_indices is None:
            self._sums[index] += values
        else:
            add_rows(values, row_indices, self._sums[index])

    def reduce_sums(self, contexts: dict[int, Any], extra: Any) -> tuple[dict[int, Any], Any]:
        """Transfer the sums and call ``receive``. Return the new values, and the partial result."""
        remote_sums = {i: self._sums.pop(i) for i in self._remote if i in self._sums}
        messages = [(sums, extra) for sums in self._split_by_owner(remote_sums)]
        received = self._communicator.all_to_all(messages)
        extra_sum = add([extra for _, extra in received])

        def receive_range(index: int) -> tuple[Any, Any]:
            for rank, rows in self._served_rows[index].items():
                if (values := received[rank][0].get(index)) is not None:
                    self._accumulate_rows(index, self._sizes[index] + 1, values, rows)
            assert self._exchange.receive is not None
            return self._exchange.receive(*contexts[index], self._sums.get(index), extra_sum)

        results = self._map(receive_range, self._local)
        values = {index: value for index, (value, _) in results.items()}
        return values, add([partial for _, partial in results.values()])


def _load_shard(
    layout: RangeLayout,
    exchange: Exchange,
    shards: _LocalShards,
    shard_values: list[_LocalShards],
    index: int,
) -> _Shard:
    values, is_known = [value[index] for value in shard_values], None
    block, columns = exchange.select_block(shards[index], *values)
    # Only validation rows have columns that the model lacks, and they return no sums.
    if exchange.receive is None and columns.min(initial=0) < 0:
        is_known = columns >= 0
        columns = columns[is_known]
    bounds = np.searchsorted(columns, layout.starts.astype(columns.dtype)).tolist()
    return _Shard(block, values, columns, is_known, list(map(slice, bounds, bounds[1:])))
