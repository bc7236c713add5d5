"""Documents as the means of their words' vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from dasktrain._sizeof import Sized
from dasktrain.inputs.text import Tokenizer, as_documents

_BATCH_DOCUMENTS = 20_000


@dataclass(frozen=True)
class Averager(Sized):
    """Unknown words are left out. A document with no known word gets zeros."""

    tokenizer: Tokenizer
    words: pa.Array
    vectors: np.ndarray

    def __call__(self, documents: Any) -> np.ndarray:
        documents = as_documents(documents)
        means = np.empty((len(documents), self.vectors.shape[1]), np.float32)
        for start in range(0, len(documents), _BATCH_DOCUMENTS):
            batch = slice(start, start + _BATCH_DOCUMENTS)
            means[batch] = self._average(documents[batch])
        return means

    def _average(self, documents: Any) -> np.ndarray:
        tokens = self.tokenizer(documents)
        # Looking the vocabulary up in the batch's words builds the smaller of the two tables.
        codes = pc.fill_null(pc.index_in(self.words, tokens.words), -1).to_numpy()
        rows = np.full(len(tokens.words) + 1, -1)
        rows[codes] = np.arange(len(codes))
        rows = rows[tokens.codes]
        starts = np.concatenate([[0], np.cumsum(rows >= 0)])[np.concatenate([[0], tokens.ends])]
        lengths = np.diff(starts)
        shares = np.repeat((1 / np.maximum(lengths, 1)).astype(np.float32), lengths)
        shape = (len(lengths), len(self.words))
        return scipy.sparse.csr_array((shares, rows[rows >= 0], starts), shape) @ self.vectors
