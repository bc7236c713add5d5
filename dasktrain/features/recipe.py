"""What a fitted ``FeatureHasher`` does to one partition. This runs on the workers.

The names that features are hashed by are part of every saved model, and must never change.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dasktrain.features import murmur
from dasktrain.features.assemble import Hashed, assemble
from dasktrain.inputs.conversion import convert_column, is_list, require_no_infinity
from dasktrain.inputs.schema import ColumnType
from dasktrain.inputs.spelling import TEXT, spelling, spelt_out, text_buffers
from dasktrain.matrix import Matrix

ROLES = ("number", "category", "count", "text")
_CROSS = pa.scalar("\x1f", TEXT)
_NOT_LETTERS = r"[^\x00-\x7f\p{L}\p{N}\p{M}]"


@dataclass(frozen=True)
class Recipe:
    """``roles`` gives each column, by the name that it is hashed under, one of ``ROLES``.

    A missing number becomes its column's entry in ``fill_values``, or else 0. Numbers are divided
    by their column's entry in ``scales``.
    """

    roles: dict[str, str]
    crosses: list[tuple[str, ...]]
    n_features: int
    alternate_sign: bool
    lowercase: bool
    ngram_range: tuple[int, int]
    dtype: str
    fill_values: dict[str, float] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)

    def of_table(
        self, frame: pd.DataFrame, labels: Mapping[str, Any], column_types: Mapping[str, ColumnType]
    ) -> Matrix:
        """``labels`` gives each of the roles' names its label in this frame."""
        columns = {name: convert_column(frame[labels[name]], column_types[name]) for name in labels}
        sources = [self._hash(name, role, columns[name]) for name, role in self.roles.items()]
        for names in self.crosses:
            texts = [self._crossed(name, columns[name]) for name in names]
            joined = pc.binary_join_element_wise(*texts, _CROSS)
            sources.append(Hashed(_hash_texts(f"{'*'.join(names)}=", joined)))
        return self._assemble(sources, len(frame))

    def of_rows(self, rows: Iterable[Any], input_type: str) -> Matrix:
        """Hash rows as scikit-learn takes them: dicts, pairs or strings."""
        names, values, indptr = [], [], [0]
        for row in rows:
            if isinstance(row, str) or (input_type == "dict") != isinstance(row, Mapping):
                raise ValueError(f"input_type is {input_type!r}, but a row is {row!r:.80}.")
            pairs = row.items() if input_type == "dict" else row
            for name, value in ((name, 1) for name in row) if input_type == "string" else pairs:
                if not isinstance(name, str):
                    raise TypeError(f"Feature names must be strings, not {name!r:.80}.")
                missing = value is None or value is pd.NA or value != value
                is_number = isinstance(value, Real | np.bool_) and not missing
                names.append(name if is_number else f"{name}={'' if missing else value}")
                values.append(value if is_number else 1)
            indptr.append(len(names))
        hashes, numbers = _hash_texts("", pa.array(names, TEXT)), np.array(values, np.float64)
        if np.isinf(numbers).any():
            raise ValueError(f"The feature {names[np.isinf(numbers).argmax()]!r} is infinite.")
        return self._assemble([Hashed(hashes, numbers, np.array(indptr))], len(indptr) - 1)

    def _assemble(self, sources: Sequence[Hashed], n_rows: int) -> Matrix:
        return assemble(sources, n_rows, self.n_features, self.alternate_sign, self.dtype)

    def _hash(self, name: str, role: str, column: pa.Array) -> Hashed:
        prefix = f"{name}=" if name else ""
        if is_list(column):
            if role == "category":  # a missing list is one missing value, as in any other column
                column = column.fill_null(pa.scalar([None], column.type))
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            indptr = np.append(0, lengths.cumsum(dtype=np.int64))
            return Hashed(_hash_categories(name, prefix, column.flatten()), None, indptr)
        if role == "text":
            return self._hash_words(prefix, spelt_out(column, name))
        if role == "category":
            return Hashed(_hash_categories(name, prefix, column))
        if role == "count":
            return Hashed(_hash_categories(name, prefix, _buckets(column, name)))
        return self._hash_numbers(name, _to_finite(column, name))

    def _hash_numbers(self, name: str, values: np.ndarray) -> Hashed:
        """A missing number has the indicator ``name=``, after its column's fill value if any."""
        scale, is_missing = self.scales.get(name, 1.0), np.isnan(values)
        hashes = _hash_texts(name, pa.array(["", "="], TEXT))
        if not (fill_value := self.fill_values.get(name)) or not is_missing.any():
            return Hashed(hashes.take(is_missing), np.where(is_missing, 1.0, values / scale))
        indptr = np.append(0, (1 + is_missing).cumsum(dtype=np.int64))
        is_indicator, entries = np.ones(indptr[-1], bool), np.ones(indptr[-1])
        is_indicator[indptr[:-1]] = False
        entries[indptr[:-1]] = np.where(is_missing, fill_value, values) / scale
        return Hashed(hashes.take(is_indicator), entries, indptr)

    def _crossed(self, name: str, column: pa.Array) -> pa.Array:
        if is_list(column):
            raise ValueError(f"Column {name!r} has lists, so it cannot be crossed.")
        return spelt_out(column if self.roles[name] == "category" else _buckets(column, name), name)

    def _hash_words(self, prefix: str, texts: pa.Array) -> Hashed:
        if pc.string_is_ascii(texts).false_count:
            texts = pc.replace_substring_regex(texts, _NOT_LETTERS, " ")
        args = (*_buffers(prefix, pc.utf8_lower(texts) if self.lowercase else texts),)
        indptr = np.zeros(len(texts) + 1, np.int64)
        murmur.hash_words(*args, *self.ngram_range, indptr, np.empty(0, np.uint32))
        hashes = np.empty(indptr[-1], np.uint32)
        murmur.hash_words(*args, *self.ngram_range, indptr, hashes)
        return Hashed(hashes, None, indptr)


def _to_finite(column: pa.Array, name: str) -> np.ndarray:
    return require_no_infinity(column.to_numpy(zero_copy_only=False), name)


def _buckets(column: pa.Array, name: str) -> pa.Array:
    """Round towards zero, to a whole number with two significant bits: 0, 1, 2, 3, 4, 6, 8, 12."""
    top_bits = _to_finite(column, name).view(np.int64) & -(2**51)
    return pa.array(np.trunc(top_bits.view(np.float64)), from_pandas=True)


def _hash_categories(name: str, prefix: str, column: pa.Array) -> np.ndarray:
    texts, codes = spelling(column, name)
    hashes = _hash_texts(prefix, texts)
    return hashes if codes is None else hashes.take(codes)


def _hash_texts(prefix: str, texts: pa.Array) -> np.ndarray:
    hashes = np.empty(len(texts), np.uint32)
    murmur.hash_strings(*_buffers(prefix, texts), hashes)
    return hashes


def _buffers(prefix: str, texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.frombuffer(prefix.encode(), np.uint8), *text_buffers(texts)
