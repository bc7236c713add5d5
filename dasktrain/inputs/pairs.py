"""Tables of two ids, a user's and an item's. Most of this runs on the workers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from dask import is_dask_collection

from dasktrain._sizeof import Sized
from dasktrain.inputs.chunks import as_dense, is_from
from dasktrain.inputs.containers import to_pandas
from dasktrain.inputs.ids import Ids, require_one_kind
from dasktrain.inputs.names import role_of
from dasktrain.runtime import Field

ROLES = ("user", "item")


@dataclass(frozen=True)
class Pairs(Sized):
    users: Ids
    items: Ids

    @classmethod
    def of(cls, chunk: Any) -> Pairs:
        """Check the first two columns of a chunk."""
        return cls(*map(Ids.of, columns_of(chunk), ROLES))

    @classmethod
    def concatenate(cls, parts: Sequence[Pairs]) -> Pairs:
        return cls(*map(Ids.concatenate, zip(*((p.users, p.items) for p in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, rows: Any) -> Pairs:
        return Pairs(self.users[rows], self.items[rows])

    def copy(self) -> Pairs:
        return Pairs(self.users.copy(), self.items.copy())

    def kinds(self) -> tuple[bool, bool]:
        return self.users.is_text(), self.items.is_text()


def columns_of(chunk: Any) -> list[Any]:
    if isinstance(chunk, pd.DataFrame):
        return [chunk.iloc[:, i] for i in range(chunk.shape[1])]
    return list(as_dense(chunk, "pairs").T)


def names_of(table: Any) -> list[Any] | None:
    return list(table.columns) if hasattr(table, "columns") else None


def as_pairs(data: Any, name: str, known: Sequence[Any] | None = None, *, most: int = 2) -> Any:
    """Return a frame or an array of a user, an item and up to ``most`` columns in all.

    If a frame has the ``known`` names of those two, they are taken by name.
    """
    if scipy.sparse.issparse(data) or is_from(data, "sparse", "SparseArray"):
        raise ValueError(
            f"{name} must have two columns, user then item, and is a sparse matrix. For one of "
            "users by items, pass np.column_stack(matrix.tocoo().coords), and its data as ratings."
        )
    data = to_pandas(data)
    if not (is_dask_collection(data) or isinstance(data, pd.DataFrame | np.ndarray)):
        data = list(data) if isinstance(data, Iterator | Set) else data
        data = np.array(data, object)  # or integers would become text, or floats
        data = data.reshape(0, 2) if data.shape == (0,) else data
    names = names_of(data)
    shape: Any = (len(names),) if names is not None else data.shape[1:] if _is_array(data) else ()
    if len(shape) != 1 or math.isnan(shape[0]) or not 2 <= shape[0] <= most:
        found = f"has {shape[0]}" if len(shape) == 1 else "is not a table"
        raise ValueError(
            f"{name} must have two columns, user then item{', and may have a score' * (most > 2)}, "
            f"but it {found}{f': {names[:10]}' if names else ''}."
        )
    if names and known is None and list(map(role_of, names[:2])) == ["item", "user"]:
        raise ValueError(
            f"{name} must have the user and then the item, but has {names}. Swap them."
        )
    if names is None or known is None or names[:2] == list(known):
        return data
    if set(names[:2]) == set(known):
        return data[[*known, *names[2:]]]
    if names[0] == known[1] or names[1] == known[0]:
        raise ValueError(f"{name} has the columns {names}, but user and item are {list(known)}.")
    return data


def _is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray | da.Array)


def pair_field(name: str, pairs: Any) -> Field:
    return Field(name, pairs, Pairs.of, Pairs.kinds)


def require_same_kinds(notes: Sequence[tuple[bool, ...]]) -> None:
    for are_text, role in zip(zip(*notes, strict=True), ROLES, strict=False):
        require_one_kind(are_text, role)
