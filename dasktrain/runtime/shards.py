"""Regroup users' chunks, however they are cut, into a few even shards of aligned rows.

A round costs a few milliseconds for each task, so one task for each of the user's chunks would
make a small batch as slow as a full one.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from dask import is_dask_collection
from dask.task_spec import DataNode, List, Task

from dasktrain._threads import count_local_threads
from dasktrain.hashing import UNSTABLE
from dasktrain.row_ranges import overlaps
from dasktrain.runtime import assembly
from dasktrain.runtime.interrupts import interruptible
from dasktrain.runtime.pieces import Field, Measure, Piece, Reading, make_piece, read_lazy
from dasktrain.runtime.placement import cut_rows, require_memory
from dasktrain.runtime.row_order import require_same_row_order
from dasktrain.runtime.scope import Scope
from dasktrain.runtime.sharded import ShardedData

# Smaller chunks are worth joining, since every member of a bundle costs a call in each round.
_LEAST_MEMBER_BYTES = 2**24


@dataclass(frozen=True)
class Shards:
    """The data on the workers: shard ``i`` has rows ``offsets[i]`` to ``offsets[i + 1]``."""

    parts: ShardedData
    offsets: np.ndarray
    sizes: list[int]

    @property
    def n_rows(self) -> int:
        return int(self.offsets[-1])

    @property
    def n_shards(self) -> int:
        return len(self.parts)

    @property
    def stored(self) -> list[tuple[ShardedData, list[int]]]:
        return [(self.parts, self.sizes)]


class Loader:
    """Turns fields into shards, and into the same shards again after a fault.

    Call ``read``, look at the ``notes`` that it returns, then call ``build``. Unless the rows
    must stay ``in_order``, persisted chunks join the shards on their own worker and do not travel.
    """

    def __init__(
        self, fields: Sequence[Field], n_shards: int | None = None, *, in_order: bool = True
    ) -> None:
        #: A digest of the input, once it is read.
        self.fingerprint = ""
        self._fields = fields
        self._n_shards, self._in_order = n_shards, in_order
        self._has_default_count = n_shards is None
        self._grouped = False
        self._local: dict[str, Piece] = {}
        self._readings: list[Reading] = []
        self._measures: dict[str, list[Measure]] = {}

    @property
    def n_rows(self) -> int:
        return sum(measure.n_rows for measure in self._measures[self._fields[0].name])

    def measures(self, name: str) -> list[Measure]:
        """Return those of each of a field's chunks, once it is read."""
        return self._measures[name]

    def read(self, scope: Scope, *, spill: bool = True) -> dict[str, list[Any]]:
        """Compute and check the input. Return the notes on each field's non-empty chunks.

        Input that does not fit in memory may ``spill``, or else is computed again when needed.
        """
        lazy = [field for field in self._fields if is_dask_collection(field.data)]
        with interruptible():
            self._local = self._local or {
                field.name: make_piece([(field.convert, field.note)], [field.data])
                for field in self._fields
                if not is_dask_collection(field.data)
            }
        self._readings = read_lazy(scope, lazy, spill=spill) if lazy else []
        scope.executor.refresh(only_growth=True)  # workers may have joined meanwhile
        found = {name: list(piece.measures) for name, piece in self._local.items()}
        for reading in self._readings:
            for slot, field in enumerate(reading.fields):
                found[field.name] = [measures[slot] for measures in reading.measures]
        self._measures = {field.name: found[field.name] for field in self._fields}
        self._check()
        self._grouped = not self._in_order and self._group_by_worker(scope)
        return {
            name: [measure.note for measure in measures if measure.n_rows]
            for name, measures in self._measures.items()
        }

    def _group_by_worker(self, scope: Scope) -> bool:
        """Reorder the pieces, if all the fields are persisted in the same chunks."""
        if self._local or len(self._readings) > 1 or not (reading := self._readings[0]).resident:
            return False
        if len({tuple(m.n_rows for m in each) for each in self._measures.values()}) > 1:
            return False
        ranks = {worker.address: rank for rank, worker in enumerate(scope.executor.workers)}
        holders = [ranks.get(measures[0].worker or "", 0) for measures in reading.measures]
        order = np.argsort(holders, kind="stable")
        if reading.held is not None:
            reading.held.keys[:] = [reading.held.keys[i] for i in order]
        self._readings = [replace(reading, calls=[reading.calls[i] for i in order])]
        self._measures = {name: [each[i] for i in order] for name, each in self._measures.items()}
        return True

    def _check(self) -> None:
        digests = [[each.digest for each in measures] for measures in self._measures.values()]
        fingerprint = xxhash.xxh3_128_hexdigest(repr((list(self._measures), digests)).encode())
        if self.fingerprint not in ("", fingerprint):
            raise ValueError(UNSTABLE)
        self.fingerprint = fingerprint
        lengths = {name: sum(m.n_rows for m in each) for name, each in self._measures.items()}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{name} has {n_rows:,}" for name, n_rows in lengths.items())
            raise ValueError(f"The inputs have inconsistent numbers of rows: {counts}.")
        chunk_lengths = [[m.n_rows for m in measures] for measures in self._measures.values()]
        require_same_row_order([field.data for field in self._fields], chunk_lengths)
        if not any(lengths.values()):
            raise ValueError(
                f"{self._fields[0].name} has no rows (0 samples); at least 1 is needed."
            )

    def take(self, scope: Scope, rows: np.ndarray) -> dict[str, Any]:
        """Return, to the client, each field's rows at some increasing positions."""
        found = {name: [piece.values[0][rows]] for name, piece in self._local.items()}
        for reading in self._readings:
            wanted = [self._rows_by_piece(field.name, rows) for field in reading.fields]
            calls = [
                (assembly.take, reading.piece(i), own)
                for i, own in enumerate(zip(*wanted, strict=True))
            ]
            with scope.open_child_scope():
                base = reading.base if reading.held is None else None
                taken = scope.gather(scope.persist("sample", calls, base=base))
            for field, values in zip(reading.fields, zip(*taken, strict=True), strict=True):
                found[field.name] = [value for value in values if len(value)]
        return {name: assembly.join(values) for name, values in found.items()}

    def _rows_by_piece(self, name: str, rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
        measures = self._measures[name]
        starts = np.cumsum([0, *(measure.n_rows for measure in measures)])
        groups = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        return [(measures[i].digest, own - starts[i]) for i, own in enumerate(groups)]

    def build(
        self,
        scope: Scope,
        make: Callable[..., Any],
        *args: Any,
        bundles: bool = False,
        transform: Callable[[Any], Any] | None = None,
        estimate_bytes: Callable[[int, Any], int] | None = None,
        room_share: float | None = 1.0,
        state_bytes: int = 0,
        max_shard_count: int | None = None,
    ) -> Shards:
        """Hold ``make(first_row, values, *args)`` for each shard, with its rows by field name.

        If ``bundles`` will do, large persisted chunks are not copied. Shards go to disk if,
        with the ``state_bytes`` that training keeps beside them, they pass their ``room_share`` of
        the memory. With None they are left to Dask's spilling.

        ``transform`` makes the first field's chunks smaller as they are read, so that the raw ones
        never travel. ``estimate_bytes(row_count, note)`` is the size of its result.
        ``max_shard_count`` limits the default count, for data too small to keep each thread busy.
        """
        first = self._fields[0].name
        sizes = [measure.n_bytes for measure in self._measures[first]]
        bundles = bundles and self._grouped and bool(np.mean(sizes) >= _LEAST_MEMBER_BYTES)
        if estimate_bytes is not None:
            self._measures[first] = [
                replace(m, n_bytes=estimate_bytes(m.n_rows, m.note)) for m in self._measures[first]
            ]
        offsets, sizes = self._plan(scope, state_bytes, max_shard_count)
        addresses, spans = scope.assign_workers(len(sizes)), list(pairwise(offsets.tolist()))
        held = [reading.held for reading in self._readings if reading.held is not None]
        local: Sequence[Any] = [DataNode(None, {})] * len(spans)
        if self._local:
            held.append(scope.scatter(self._local_slices(spans, transform), addresses))
            local = [held[-1].ref(i) for i in range(len(spans))]
        lazy, helpers = self._cuts(scope, spans, transform)
        join = assembly.bundle if bundles else assembly.build
        calls = [(join, make, span[0], args, local[i], lazy[i]) for i, span in enumerate(spans)]
        base = next((reading.base for reading in self._readings if reading.held is None), None)
        self._readings = []
        expected_bytes = (
            (sum(sizes) + state_bytes) / room_share if room_share and not bundles else 0
        )
        options: dict[str, Any] = {"base": base, "helpers": helpers, "consume": held}
        parts = scope.persist_shards(calls, addresses, sizes, expected_bytes, **options)
        return Shards(parts, offsets, sizes)

    def _plan(
        self, scope: Scope, state_bytes: int, max_count: int | None
    ) -> tuple[np.ndarray, list[int]]:
        """Return the shards' offsets, cut along the largest field's pieces, and their sizes."""
        largest = max(self._measures.values(), key=lambda each: sum(m.n_bytes for m in each))
        n_bytes = sum(m.n_bytes for each in self._measures.values() for m in each)
        default_count = scope.count_shards(max(n_bytes, state_bytes))
        self._n_shards = self._n_shards or min(default_count, max_count or default_count)
        if self._has_default_count:
            scope.executor.offer_reload(functools.partial(self._prepare_reload, scope))
        lengths, sizes = [m.n_rows for m in largest], [m.n_bytes for m in largest]
        offsets = cut_rows(lengths, sizes, self._n_shards)
        shares = np.diff(np.interp(offsets, np.cumsum([0, *lengths]), np.cumsum([0, *sizes])))
        sizes = [int(share) for share in shares * n_bytes / shares.sum()]
        remedy = "raise n_shards or leave it out"
        require_memory(scope.executor.workers, "a shard", max(sizes), 2, remedy)
        return offsets, sizes

    def _prepare_reload(self, scope: Scope) -> bool:
        """Have the next load count its shards anew, unless the input would come out different."""
        try:
            with scope.open_child_scope():
                copy.copy(self).read(scope, spill=False)
        except Exception:  # the fit goes on with the shards that it has
            return False
        self._n_shards = None
        return True

    def _local_slices(
        self, spans: list[tuple[int, int]], transform: Callable[[Any], Any] | None
    ) -> list[dict[str, Any]]:
        def cut(span: tuple[int, int]) -> dict[str, Any]:
            values = {name: p.values[0][slice(*span)] for name, p in self._local.items()}
            if transform is not None and (first := self._fields[0].name) in values:
                values[first] = transform(values[first])
            return values

        with interruptible(), ThreadPoolExecutor(count_local_threads()) as pool:
            return list((map if transform is None else pool.map)(cut, spans))

    def _cuts(
        self, scope: Scope, spans: list[tuple[int, int]], transform: Callable[[Any], Any] | None
    ) -> tuple[list[List], list[Any]]:
        """Return each shard's tasks that slice its rows out of the pieces, and their helpers."""
        cuts: list[list[Task]] = [[] for _ in spans]
        function = DataNode(scope.name("transform"), transform)
        helpers: list[Any] = [function] if transform else []
        for reading in self._readings:
            pieces = [reading.piece(i) for i in range(len(reading.calls))]
            shrinks = transform is not None and reading.fields[0] is self._fields[0]
            if shrinks or reading.held is None:
                name, how = scope.name("piece"), function.ref() if shrinks else None
                tasks = [
                    Task((name, i), assembly.shrunk, piece, how) for i, piece in enumerate(pieces)
                ]
                pieces, helpers = [task.ref() for task in tasks], helpers + tasks
            for slot, field in enumerate(reading.fields):
                measures = self._measures[field.name]
                found = overlaps([measure.n_rows for measure in measures], spans)
                for shard, own in zip(cuts, found, strict=True):
                    for i, rows in own:
                        digest = measures[i].digest
                        shard.append(
                            Task(None, assembly.cut, field.name, pieces[i], slot, digest, rows)
                        )
        return [List(*shard) for shard in cuts], helpers
