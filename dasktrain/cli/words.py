"""What the commands do with word vectors."""

from __future__ import annotations

import operator
import re
from typing import Any

import click
import dask

import dasktrain as dt
from dasktrain.cli import sources
from dasktrain.cli.output import format_vectors
from dasktrain.cli.sources import Source
from dasktrain.cli.writers import LazyTable
from dasktrain.embedding.vectors import Vectors
from dasktrain.inputs.names import match_names
from dasktrain.io.files import cut_blocks, find_files
from dasktrain.io.text import TextFiles, whole_lines
from dasktrain.io.word_tests import holds_analogies
from dasktrain.urls import redact_url

_BLOCK_BYTES = 2**20  # a line's vector is longer than the line


def load(path: str) -> Any:
    """Return a saved model, or the vectors in a file that is named like word2vec's."""
    try:
        return dt.load(path)
    except ValueError:
        if not re.search(r"\.(bin|vec|txt)(\.\w+)?($|\?)", path, re.I):
            raise
    return dt.read_word2vec(path)


def read_corpus(source: Source, column: str | None) -> Any:
    """Return the files of running text, or a table's ``column``."""
    if column is None:
        if source.is_table():
            raise click.UsageError("The data is named like a table: give its column with --text.")
        return TextFiles(source.data)
    table = dt.read_table(source.data)
    return table[match_names([column], list(table.columns))[column]]


def _only_files(source: Source) -> None:
    given = {name: value for name, value in vars(source).items() if name != "data"}
    sources.refuse(given, "does not apply to word vectors")


def mean_vectors(model: Vectors, source: Source, column: str | None) -> LazyTable:
    """Return a mean vector for each line or for each row of a table."""
    _only_files(source)
    corpus = read_corpus(source, column)
    if column is None:
        cut = cut_blocks(find_files(corpus), None, _BLOCK_BYTES)
        blocks = [dask.delayed(whole_lines)(dask.delayed(each, traverse=False)) for each in cut]
    else:
        blocks = corpus.to_delayed()
    shared = dask.delayed(model._averager(), traverse=False)
    means = [(dask.delayed(operator.call)(shared, block),) for block in blocks]
    return LazyTable(range(model.vectors_.shape[1]), means, False, format_vectors)


def score(model: Vectors, source: Source, n_words: int | None) -> dict[str, dict[str, Any]]:
    """Return the scores on each file of analogies or similarities."""
    _only_files(source)
    scores: dict[str, dict[str, Any]] = {}
    for path in source.data:
        if holds_analogies(path):
            name, found = "accuracy", model.score_analogies(path, n_words=n_words)
        else:
            name, found = "spearman", model.score_similarities(path)
        label = redact_url(path)
        if label in scores and label != path:  # two URLs may differ in their queries alone
            label = f"{label} ({len(scores) + 1})"
        scores[label] = {name: found.score, "used": found.n_used, "total": found.n_total}
    return scores


def describe(scores: dict[str, dict[str, Any]]) -> str:
    lines = []
    for path, found in scores.items():
        name, value = next(iter(found.items()))
        lines.append(f"{name:<10}{value:.4f} on {found['used']:,} of {found['total']:,} in {path}")
    return "\n".join(lines)
