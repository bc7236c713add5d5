"""Ids, which are any integers or strings and are kept exactly. This runs on the workers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dask import is_dask_collection

from dasktrain._jit import kernel
from dasktrain._sizeof import Sized
from dasktrain.inputs.collections import delayed_blocks
from dasktrain.inputs.spelling import TEXT

MAX_IDS = 2**31 - 1
_DIGITS = 76
_WIDE = pa.decimal256(_DIGITS, 0)  # for integers that int64 cannot hold
# Integers that span at most this many times their number are looked up in a plain table.
_SPREAD = 8
_PLAIN_INTEGER = re.compile(rf"0|-?[1-9][0-9]{{0,{_DIGITS}}}")


@dataclass(frozen=True)
class Ids(Sized):
    """Row ``i`` has the id ``values[codes[i]]``. Values may repeat, and each is some row's.

    Ids that int64 holds have no ``codes``: ``values`` is then a NumPy vector, and not Arrow.
    """

    values: Any
    codes: np.ndarray | None = None

    @classmethod
    def of(cls, column: Any, name: str) -> Ids:
        """Check a Series or a vector. ``name``, such as "user", is for errors."""
        values = _canonical(_to_arrow(column, name), name)
        return cls(values.to_numpy()) if values.type == pa.int64() else cls._encode(values)

    @classmethod
    def _encode(cls, values: pa.Array) -> Ids:
        coded = values.dictionary_encode()
        return cls(coded.dictionary, coded.indices.to_numpy())

    @classmethod
    def concatenate(cls, parts: Sequence[Ids]) -> Ids:
        if all(part.codes is None for part in parts):
            return cls(np.concatenate([part.values for part in parts]))
        coded: list[Any] = [
            cls._encode(pa.array(p.values)) if p.codes is None else p for p in parts
        ]
        starts = np.cumsum([0, *(len(part.values) for part in coded)]).tolist()
        codes = [part.codes + start for part, start in zip(coded, starts, strict=False)]
        return cls(unite([part.values for part in coded]), np.concatenate(codes))

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    def __getitem__(self, rows: Any) -> Ids:
        if self.codes is None:
            return Ids(self.values[rows])
        used = np.zeros(len(self.values), bool)
        used[codes := self.codes[rows]] = True
        return Ids(self.values.filter(used), (np.cumsum(used, dtype=np.int32) - 1).take(codes))

    def copy(self) -> Ids:
        return Ids(self.values.copy()) if self.codes is None else self

    def is_text(self) -> bool:
        return self.codes is not None and self.values.type == TEXT

    def as_text(self) -> Ids:
        if self.codes is None:
            return self._encode(pa.array(self.values).cast(TEXT))
        return Ids(self.values.cast(TEXT), self.codes)

    def factorize(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct ids of one chunk as they first appear, and which each row has."""
        if self.codes is None:
            return pd.factorize(self.values)[::-1]
        return to_numpy(self.values), self.codes

    def find(self, known: Any, name: str) -> np.ndarray:
        """Return each row's position among some sorted ids, or -1.

        They are a NumPy vector or, which is quicker for many strings, Arrow of the same kind.
        """
        if isinstance(known, pa.Array) and known.type == TEXT and self.is_text():
            return self._spread(pc.index_in(self.values, known).fill_null(-1).to_numpy())
        return self._spread(_search(to_numpy(known), to_numpy(self.values), name))

    def hashes(self) -> np.ndarray:
        """Return 64 well-mixed bits for each row's id. No two ids that int64 holds share them."""
        values = to_numpy(self.values)
        if self.codes is None or self.is_text():
            return self._spread(pd.util.hash_array(values, categorize=False))
        small = np.array([-(2**63) <= value < 2**63 for value in values.tolist()])
        hashes = pd.util.hash_array(values.astype(str).astype(object), categorize=False)
        hashes[small] = pd.util.hash_array(values[small].astype(np.int64))
        return self._spread(hashes)

    def _spread(self, by_value: np.ndarray) -> np.ndarray:
        return by_value if self.codes is None else by_value.take(self.codes)


def as_list(given: Any, name: str) -> Ids:
    """Check one id, or a column of them. Of a Dask column, just the distinct ones are kept."""
    if isinstance(given, str) or not (isinstance(given, Iterable) or is_dask_collection(given)):
        given = [given]
    if not hasattr(given, "ndim"):
        given = np.array(list(given), object)
    if given.ndim != 1:
        raise ValueError(f"Expected one {name} id, or one column of them, and not a table.")
    if is_dask_collection(given):
        chunks = dask.compute(*map(dask.delayed(pd.unique), delayed_blocks(given)))
        given = pd.concat(map(pd.Series, [chunk for chunk in chunks if len(chunk)] or chunks))
    return Ids.of(given, name)


def require_few_enough(n_ids: int, what: str) -> None:
    if n_ids > MAX_IDS:
        raise ValueError(f"There are {n_ids:,} {what}, and the limit is {MAX_IDS:,}.")


def _to_arrow(column: Any, name: str) -> pa.Array:
    try:
        array = (
            column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
        )
    except (pa.ArrowException, OverflowError, TypeError):
        values = np.asarray(column, object)
        if pd.isna(values).any():
            raise _missing(name) from None
        if not all(isinstance(value, Integral) and abs(value) < 10**_DIGITS for value in values):
            kinds = " and ".join(sorted({type(value).__name__ for value in values}))
            raise ValueError(
                f"The {name} ids must be all strings, or all integers of up to {_DIGITS} digits, "
                f"but they have {kinds} values."
            ) from None
        return pa.array(list(map(int, values)), _WIDE)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _canonical(array: pa.Array, name: str) -> pa.Array:
    kind = array.type
    if array.null_count:
        raise _missing(name)
    if not len(array):
        return pa.array([], pa.int64())
    if kind in (pa.string(), TEXT, pa.string_view()):
        return array.cast(TEXT)
    if pa.types.is_floating(kind):
        values = array.to_numpy()
        exact = (values == np.floor(values)) & (abs(values) < 2 / np.finfo(values.dtype).eps)
        if not exact.all():
            raise ValueError(
                f"The {name} ids are floats, and {values[~exact][0]} is not a whole number that a "
                "float holds exactly. Check the order of the columns, and read ids as integers or "
                "as strings."
            )
    elif not (pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0)):
        raise ValueError(f"The {name} ids must be integers or strings, but have type {kind}.")
    try:
        return array.cast(pa.int64())
    except pa.ArrowInvalid:
        return array.cast(_WIDE)


def _missing(name: str) -> ValueError:
    return ValueError(f"A row's {name} id is missing (NaN or null). Fill it in, or drop the row.")


def require_one_kind(are_text: Sequence[bool], name: str) -> None:
    if len(set(are_text)) > 1:
        raise ValueError(
            f"Some {name} ids are integers, and others are strings. Read them all as strings."
        )


def unite(arrays: Sequence[pa.Array]) -> pa.Array:
    """Join values of one kind, some of which may be wide."""
    wide = any(array.type == _WIDE for array in arrays)
    return pa.concat_arrays([array.cast(_WIDE) for array in arrays] if wide else arrays)


def add_tallies(tallies: Sequence[pa.Table]) -> pa.Table:
    """Add up tables of values and their counts, of which there may be several columns."""
    # Arrow's group_by complains, on every worker's terminal, of buffers that came over a network.
    coded = unite([tally[0].combine_chunks() for tally in tallies]).dictionary_encode()
    names, codes = tallies[0].column_names, coded.indices.to_numpy()
    counts = (np.concatenate([tally[name].to_numpy() for tally in tallies]) for name in names[1:])
    return pa.table([coded.dictionary, *(np.bincount(codes, c).astype(int) for c in counts)], names)


def to_numpy(values: Any) -> np.ndarray:
    """Return Arrow's ids as int64 or, failing that, uint64 or objects."""
    if isinstance(values, np.ndarray):
        return values
    if values.type != _WIDE:
        return values.to_numpy(zero_copy_only=False)
    whole = np.array(list(map(int, values.to_pylist())), object)
    return whole.astype(np.uint64) if 0 <= whole.min() <= whole.max() < 2**64 else whole


def is_text(ids: np.ndarray) -> bool:
    return len(ids) > 0 and isinstance(ids[0], str)


def _search(known: np.ndarray, wanted: np.ndarray, name: str) -> np.ndarray:
    if known.dtype == wanted.dtype == np.int64 and len(wanted) > len(known) // 64 > 0:
        return _search_many(known, wanted)
    positions = np.full(len(wanted), -1, np.int32)
    places = np.arange(len(wanted))
    if not (len(wanted) and len(known)):
        return positions
    if is_text(known) and not is_text(wanted):
        raise ValueError(
            f"The known {name} ids are strings, such as {known[0]!r}, but these are integers, "
            f"such as {wanted[0]}. Read them as strings, which keeps any leading zeros."
        )
    if is_text(wanted) and not is_text(known):  # one odd id makes a file's whole column text
        places = np.flatnonzero([_PLAIN_INTEGER.fullmatch(text) is not None for text in wanted])
        wanted = np.array(list(map(int, wanted[places])), object)
    if wanted.dtype != known.dtype:  # NumPy would compare them as floats
        wanted = wanted.astype(object)
        inside = (wanted >= int(known[0])) & (wanted <= int(known[-1]))
        places, wanted = places[inside], wanted[inside].astype(known.dtype)
    at = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    positions[places] = np.where(known[at] == wanted, at, -1)
    return positions


def _search_many(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Binary searches in random order would miss the cache at every step."""
    low, n_places = known[0], int(known[-1]) - int(known[0]) + 1
    if n_places <= _SPREAD * len(known):
        table = np.full(n_places + 1, -1, np.int32)
        _list_places(known, table)
        offsets = (wanted - low).view(np.uint64)  # those below wrap round to above
        return table.take(np.minimum(offsets, n_places, out=offsets).view(np.int64))
    order, positions = np.argsort(wanted), np.empty(len(wanted), np.int32)
    at = np.searchsorted(known, wanted := wanted[order]).clip(max=len(known) - 1)
    positions[order] = np.where(known[at] == wanted, at, -1)
    return positions


@kernel("table")
def _list_places(known: np.ndarray, table: np.ndarray) -> None:
    for i in range(len(known)):
        table[known[i] - known[0]] = i
