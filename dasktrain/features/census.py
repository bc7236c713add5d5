"""Load the keys of a table of any size, and drive the steps that build an encoder's tables."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from dasktrain.features import tallies
from dasktrain.features.lookup import Training
from dasktrain.features.tables import (
    KEY_COUNT,
    Finish,
    KeyRange,
    Table,
    TableConfig,
    build_tables,
    merge_tables,
)
from dasktrain.features.tallies import Grouping, Rows, Tally, Target
from dasktrain.inputs.conversion import OrderedColumn
from dasktrain.inputs.features import is_frame
from dasktrain.inputs.schema import ColumnType
from dasktrain.runtime import Communicator, Field, Loader, Scope, Shards, run_in_scope, tree_reduce

_Result = TypeVar("_Result")
# The limits of a thread's tally, in bytes and as a fraction of its memory. Merging takes far more.
_TALLY_BYTES, _TALLY_SHARE = 2**27, 1 / 50


@dataclass(frozen=True)
class Census:
    """Loaded rows. Their ``loader`` describes each field as the user chunked it."""

    scope: Scope
    shards: Shards
    loader: Loader
    grouping: Grouping
    target: Target | None
    depth: int

    def overall(self) -> Tally:
        """Return the tally of all the rows, by group."""
        options: dict[str, Any] = {"combine": tallies.merge, "depth": self.depth}
        args = (None, 0, KEY_COUNT - 1, self.target)
        return tree_reduce(self.scope, tallies.tally, self.shards.parts, args=args, **options)

    def build_tables(self, column_count: int, finish: Finish) -> list[tuple[Table, ...]]:
        """Return, for each column, the sorted union of ``finish`` of disjoint tallies of it."""
        max_bytes = min(_TALLY_BYTES, self.scope.thread_memory_bytes * _TALLY_SHARE)
        term_count = len(self.target.terms(np.empty(0))) if self.target else 0
        max_entries = int(max_bytes / (20 + 8 * term_count))
        first_width = KEY_COUNT * max_entries * self.scope.n_threads // self.shards.n_rows
        config = TableConfig(column_count, self.target, finish, max_entries, first_width)
        parts: list[list[tuple[Table, ...]]] = [[] for _ in range(column_count)]
        key_range = KeyRange(0, 0, first_width)
        while key_range.column < column_count:
            (built,), (key_range,) = Communicator.run(
                self.scope,
                build_tables,
                self.shards.parts,
                args=(config, key_range),
                output_count=1,
                depth=self.depth,
            )
            for column, tables in itertools.chain(*self.scope.gather(built)):
                parts[column].append(tables)
            self.scope.release(built)
        for column, slices in enumerate(parts):  # in place, so that one column at a time is copied
            parts[column] = [tuple(map(merge_tables, zip(*slices, strict=True)))]
        return [tables for (tables,) in parts]

    def describe_chunks(self, period: Any, convert_labels: Any) -> Training:
        """Return what recovers each row's group when the input is computed again."""
        chunks, labels = ([m for m in self.loader.measures(name) if m.n_rows] for name in "Xy")
        same_lengths = [m.n_rows for m in self.loader.measures("X")] == [
            m.n_rows for m in self.loader.measures("y")
        ]
        return Training(
            self.grouping,
            period,
            np.cumsum([0, *(chunk.n_rows for chunk in chunks)]),
            [chunk.digest for chunk in chunks],
            [chunk.note for chunk in chunks],
            [chunk.digest for chunk in labels] if same_lengths else None,
            convert_labels,
        )


def take_census(
    use: Callable[[Census], _Result],
    X: Any,
    labels: Mapping[Any, ColumnType],
    *,
    n_shards: int | None,
    depth: int,
    y: Field | None = None,
    find_target: Callable[[list[np.ndarray]], Target] | None = None,
    grouping: Grouping | None = None,
    period: OrderedColumn | None = None,
) -> _Result:
    """Load the keys of some columns, and return what ``use`` makes of them, despite faults."""
    if is_frame(X):  # so that a reader can skip the other columns
        X = X[[*labels] if period is None else [*labels, period.label]]
    key_field = Field("X", X, functools.partial(tallies.as_keys, labels), tallies.hash_first_rows)
    fields = [key_field, *filter(None, [y])]
    if period is not None:
        convert = functools.partial(tallies.as_times, period)
        fields.append(Field("period", X, convert, tallies.distinct_periods))
    loader = Loader(fields, n_shards)

    def load_and_use(scope: Scope) -> _Result:
        notes, groups = loader.read(scope), grouping or Grouping()
        if period is not None:
            periods = tallies.distinct_periods(np.concatenate(notes["period"]))
            groups = replace(groups, periods=periods)
        target = find_target(notes["y"]) if find_target else None
        shards = loader.build(scope, Rows.of, groups, target)
        return use(Census(scope, shards, loader, groups, target, depth))

    return run_in_scope(load_and_use)
