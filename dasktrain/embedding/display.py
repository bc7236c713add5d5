"""What a notebook shows of word vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from dask.utils import format_bytes

from dasktrain.embedding.scores import unit_rows
from dasktrain.report.card import Card, Table, label, listing

if TYPE_CHECKING:
    from dasktrain.embedding.vectors import Vectors

# Neighbours come from so many of the first words, so that a vocabulary of millions shows at once.
_SEARCHED = 30_000
_N_SAMPLES, _N_NEIGHBOURS = 6, 5


def card(model: Vectors) -> Card:
    words, vectors = model.words_, model.vectors_
    size = f"{len(words):,} words, each of {vectors.shape[1]:,} numbers"
    facts = {"Vectors": f"{size}; {format_bytes(vectors.nbytes)}"}
    if (counts := vars(model).get("counts_")) is not None:
        facts["Corpus"] = f"{counts.sum():,} tokens of those words"
    facts["First words" if counts is None else "Most frequent"] = listing(words)
    return Card(facts=facts, tables=[_neighbours(words, vectors)] if len(words) > 1 else [])


def _neighbours(words: np.ndarray, vectors: np.ndarray) -> Table:
    """The most frequent words are function words and the rarest are noise, so both are skipped."""
    units = unit_rows(vectors[:_SEARCHED])
    ranks = np.geomspace(1 + len(units) / 150, 1 + len(units) / 8, _N_SAMPLES).astype(int) - 1
    rows = []
    for row in np.unique(ranks) if len(units) > 100 else range(min(len(units), _N_SAMPLES)):
        nearest = np.argsort(-(units @ units[row]), kind="stable")[: _N_NEIGHBOURS + 1]
        rows.append([label(words[row]), listing(words[nearest[nearest != row][:_N_NEIGHBOURS]])])
    among = f", among the first {_SEARCHED:,}" * (len(words) > _SEARCHED)
    return Table(f"Some words and their neighbours{among}", ["word", "nearest"], rows, prose=True)
