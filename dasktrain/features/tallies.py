"""Count rows and sum targets, by category and group. This runs on the workers.

A group is a fold or a period: what a training row is kept from seeing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dasktrain._jit import kernel
from dasktrain._random import mix
from dasktrain._sizeof import Sized
from dasktrain.features import keys
from dasktrain.inputs import chunks
from dasktrain.inputs.conversion import OrderedColumn
from dasktrain.inputs.schema import ColumnType

MAX_PERIODS = 100_000
#: Each class takes an output column for each input column.
MAX_CLASSES = 100
# The number of leading rows that identify a chunk.
_HEAD_ROWS = 256


@dataclass(frozen=True)
class Grouping(Sized):
    """Rows fall in ``n_folds`` random folds or else, if there are any, in their ``periods``."""

    n_folds: int = 1
    seed: int = 0
    periods: np.ndarray | None = None

    def __call__(self, first_row: int, n_rows: int, times: np.ndarray | None) -> np.ndarray:
        if self.periods is not None and times is not None:
            return np.searchsorted(self.periods, times).astype(np.int32)
        return _draw_folds(self.seed, self.n_folds, first_row, n_rows)


@dataclass(frozen=True)
class Target:
    """The classes that each get a rate or, with none, the number that targets are measured from."""

    classes: np.ndarray | None = None
    origin: float = 0.0

    def prepare(self, y: np.ndarray) -> np.ndarray:
        if self.classes is None:
            return y - self.origin
        return chunks.encode_labels(y, self.classes, "y").astype(np.uint8)

    def terms(self, target: np.ndarray) -> list[np.ndarray]:
        """Return what is summed: each output and, for a number, its square."""
        if self.classes is None:
            return [target, target**2]
        return [target == code for code in range(len(self.classes) == 2, len(self.classes))]


@dataclass(frozen=True)
class Rows(Sized):
    """A shard. ``keys`` has a row for each column, so that a pass maps only its own from disk."""

    keys: np.ndarray
    groups: np.ndarray
    target: np.ndarray | None

    @classmethod
    def of(
        cls, first_row: int, values: dict[str, Any], grouping: Grouping, target: Target | None
    ) -> Rows:
        groups = grouping(first_row, len(values["X"]), values.get("period"))
        prepared = None if target is None else target.prepare(values["y"])
        return cls(np.ascontiguousarray(values["X"].T), groups, prepared)


@dataclass(frozen=True)
class Tally(Sized):
    """An entry for each category and group that occur. ``sums`` has a row of counts, then terms."""

    keys: np.ndarray
    groups: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, categories: np.ndarray, groups: np.ndarray, terms: Iterable[Any]) -> Tally:
        entries, distinct = pd.factorize(keys.pair(categories, groups))
        some = np.empty(len(distinct), np.int64)
        some[entries] = np.arange(len(entries))
        sums = np.array([np.bincount(entries, term, len(some)) for term in terms], np.float64)
        return cls(categories[some], groups[some], sums)


def tally(rows: Rows, column: int | None, low: int, high: int, target: Target | None) -> Tally:
    """Tally a column's keys from ``low`` to ``high``. With no column, all rows are one category."""
    own = np.zeros(len(rows.groups), np.uint64) if column is None else rows.keys[column]
    chosen = np.flatnonzero((own >= np.uint64(low)) & (own <= np.uint64(high)))
    terms = [] if target is None or rows.target is None else target.terms(rows.target[chosen])
    return Tally.of(own[chosen], rows.groups[chosen], [None, *terms])


def merge(parts: Sequence[Tally]) -> Tally:
    if len(parts) == 1:
        return parts[0]
    categories, groups, sums = map(np.hstack, zip(*(vars(p).values() for p in parts), strict=True))
    return Tally.of(categories, groups, sums)


def as_frame(chunk: Any) -> pd.DataFrame:
    if isinstance(chunk, pd.DataFrame):
        return chunk
    return pd.DataFrame(np.hstack(chunk) if isinstance(chunk, list) else chunk)


def as_keys(labels: Mapping[Any, ColumnType], chunk: Any) -> np.ndarray:
    return keys.key_table(as_frame(chunk), labels)


def hash_first_rows(table: np.ndarray) -> np.ndarray:
    """Return a hash of the keys of each of a chunk's first rows."""
    return table[:_HEAD_ROWS].sum(axis=1)


def as_times(period: OrderedColumn, chunk: Any) -> np.ndarray:
    """Return a column of periods as numbers in the same order."""
    return period(as_frame(chunk))


def distinct_periods(times: np.ndarray) -> np.ndarray:
    if len(periods := np.unique(times)) > MAX_PERIODS:
        raise ValueError(
            f"The period column has over {MAX_PERIODS:,} values, which is the limit. Round it to "
            "the hour or the day."
        )
    return periods


def as_target(chunk: Any) -> np.ndarray:
    """Return labels or, if they cannot be classes, numbers."""
    values = chunks.as_dense(chunk, "y")
    floats = values.dtype.kind == "f" or any(isinstance(v, float) for v in values.flat[:1])
    if floats and (np.mod(numbers := chunks.as_numbers(values, "y"), 1) != 0).any():
        return numbers
    return chunks.as_labels(values, "y")


def some_labels(target: np.ndarray) -> np.ndarray:
    """Return the least distinct values, and a fraction if there is one."""
    distinct = np.unique(target)
    fractions = distinct[distinct % 1 != 0] if distinct.dtype.kind == "f" else distinct[:0]
    return np.append(distinct[: MAX_CLASSES + 1], fractions[:1])


@kernel()
def _draw_folds(seed: int, n_folds: int, first_row: int, n_rows: int) -> np.ndarray:
    folds = np.empty(n_rows, np.int32)
    for row in range(n_rows):
        folds[row] = mix(seed, first_row + row) % np.uint64(n_folds)
    return folds
