"""What a fitted encoder does to one partition. This runs on the workers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from dasktrain._sizeof import Sized
from dasktrain.features import keys
from dasktrain.features.tallies import Grouping, as_frame, as_times, hash_first_rows
from dasktrain.hashing import UNSTABLE, digest
from dasktrain.inputs.schema import ColumnType


@dataclass(frozen=True)
class Training(Sized):
    """The non-empty chunks that an encoder was fitted on, to recover each row's fold or period.

    Chunk ``i`` has rows ``offsets[i]`` to ``offsets[i + 1]``. It has hashes of its first rows
    in ``heads``, a digest of its keys, and one of its converted labels if ``y`` is chunked alike.
    """

    grouping: Grouping
    period: Any
    offsets: np.ndarray
    key_digests: list[str]
    heads: list[np.ndarray]
    label_digests: list[str] | None
    convert_labels: Callable[[Any], np.ndarray]
    #: Whether rows keep their order even if Dask moves the boundaries between the chunks.
    allows_rechunking: bool = False

    @functools.cached_property
    def head_length(self) -> int:
        return min(map(len, self.heads))

    @functools.cached_property
    def offsets_by_head(self) -> dict[bytes, int]:
        """Each chunk's first row, by a prefix that it keeps when Dask appends later chunks."""
        prefixes = (head[: self.head_length].tobytes() for head in self.heads)
        return dict(zip(prefixes, self.offsets[:-1].tolist(), strict=True))

    def get_groups(
        self, frame: pd.DataFrame, table: np.ndarray, first_row: int | None, y: Any
    ) -> np.ndarray:
        """Return each row's fold or period. Without ``first_row``, the keys locate the chunk."""
        if self.grouping.periods is not None:
            times = as_times(self.period, frame)
            _require_unchanged(np.isin(times, self.grouping.periods).all())
            return self.grouping(0, len(frame), times)
        # Folds go by position, so a row that moved would get a value that its own label went into.
        if first_row is None:
            head = hash_first_rows(table)[: self.head_length].tobytes()
            _require_unchanged(len(self.offsets_by_head) == len(self.heads))
            _require_unchanged(head in self.offsets_by_head)
            first_row = self.offsets_by_head[head]
        self._check_rows(table, self.offsets - first_row, y)
        return self.grouping(first_row, len(frame), None)

    def _check_rows(self, table: np.ndarray, offsets: np.ndarray, y: Any) -> None:
        """Compare with the fitted chunks that start in ``table``, at these relative ``offsets``."""
        _require_unchanged(self.allows_rechunking or (0 in offsets and len(table) in offsets))
        _require_unchanged(len(table) <= offsets[-1])
        first, last = np.searchsorted(offsets, [0, len(table)])
        for index, (start, stop) in enumerate(pairwise(offsets[first : last + 1]), first):
            if stop <= len(table):
                _require_unchanged(digest(table[start:stop]) == self.key_digests[index])
                # Rows with equal keys can be reordered, as in a sort, and only the labels show it.
                if y is not None and self.label_digests is not None:
                    labels = self.convert_labels(getattr(y, "iloc", y)[start:stop])
                    _require_unchanged(digest(labels) == self.label_digests[index])
            else:
                head = hash_first_rows(table[start:])
                _require_unchanged(np.array_equal(head, self.heads[index][: len(head)]))


def _require_unchanged(is_unchanged: Any) -> None:
    if not is_unchanged:
        raise ValueError(UNSTABLE)


@dataclass(frozen=True)
class Lookup(Sized):
    """For each of the columns ``labels``, sorted keys and a row of values for each.

    Other keys get the ``defaults``, which have a row for each group of any ``training`` rows.
    The values become the columns ``outputs``, which follow their source or else replace it.
    """

    labels: Mapping[Any, ColumnType]
    outputs: list[list[Any]]
    replaces: bool
    keys: Sequence[np.ndarray]
    values: Sequence[np.ndarray]
    defaults: np.ndarray
    training: Training | None = None
    #: Where given, a key's values are in the row that its code names.
    codes: Sequence[np.ndarray] | None = None

    def packed(self) -> Lookup:
        """Return the same in less memory. Most categories are rare, and share a few values."""
        if self.defaults.shape[1] > 1:
            return self
        found = (pd.factorize(values[:, 0]) for values in self.values)
        pairs = [(at.astype(np.min_scalar_type(len(own))), own[:, None]) for at, own in found]
        return replace(self, codes=[at for at, _ in pairs], values=[own for _, own in pairs])

    def __call__(self, chunk: Any, first_row: int | None = 0, y: Any = None) -> Any:
        frame = as_frame(chunk)
        table, groups = keys.key_table(frame, self.labels), np.zeros(len(frame), np.int32)
        grouped = self.training is not None and len(frame) > 0
        if self.training is not None and grouped:
            groups = self.training.get_groups(frame, table, first_row, y)
        made = {}
        for slot, label in enumerate(self.labels):
            wanted = np.ascontiguousarray(table[:, slot])
            at = keys.find(self.keys[slot], keys.pair(wanted, groups) if grouped else wanted)
            values = self.defaults.take(groups, axis=0)
            known = np.flatnonzero(at < len(self.keys[slot]))
            rows = at[known] if self.codes is None else self.codes[slot].take(at[known])
            values[known] = self.values[slot].take(rows, axis=0)
            made[label] = dict(zip(self.outputs[slot], values.T, strict=True))
        columns: dict[Any, Any] = {}
        for label, column in frame.items():
            columns |= {} if self.replaces and label in made else {label: column.array.copy()}
            columns |= made.get(label, {})
        result = pd.DataFrame(columns, frame.index, copy=False)
        return result if frame is chunk else result.to_numpy()
