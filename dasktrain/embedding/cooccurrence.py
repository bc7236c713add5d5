"""Count which words occur near which, and fit vectors to the counts: GloVe's arithmetic.

A pair of words ``d`` apart adds ``1 / d`` to its count ``x``. With vectors ``w`` and ``c``, and
biases ``a`` and ``b``, its loss is ``min(1, x / x_max)**alpha * (w . c + a + b - log(x))**2 / 2``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import exact_helper, kernel, unsigned
from dasktrain._lanes import WIDTH, fused, load, prefetch_row, spread, store, totals
from dasktrain._random import mix
from dasktrain._sizeof import Sized
from dasktrain.embedding.token_blocks import find_window, get_word

#: A row ends with one more set of lanes: its bias, then AdaGrad's sums for that and the vector.
BIAS, BIAS_SUM, VECTOR_SUM = range(-WIDTH, -WIDTH + 3)
ENTRY = np.dtype([("centre", "i4"), ("context", "i4"), ("target", "f4"), ("weight", "f4")])
_AHEAD = 6


@dataclass(frozen=True)
class Counts(Sized):
    """Compressed rows, one for each of some centre words. A row's columns are in no order."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def rows(self, first: int, stop: int) -> Counts:
        starts = self.starts[first : stop + 1]
        own = slice(starts[0], starts[-1])
        return Counts(starts - starts[0], self.columns[own], self.values[own])


def _room_for(n_rows: int, n_entries: int) -> Counts:
    """Leave one spare place, which ``_tally`` writes to without counting it."""
    columns, values = np.empty(n_entries + 1, np.int32), np.empty(n_entries + 1, np.float32)
    return Counts(np.zeros(n_rows + 1, np.int64), columns, values)


@exact_helper
def _tally(sums: np.ndarray, word: Any, value: Any, columns: np.ndarray, n: Any) -> Any:
    """Add to a row's dense sums, and list the word if it is new there."""
    columns[unsigned(n)] = word
    new = sums[word] == 0
    sums[word] += value
    return n + new


@exact_helper
def _close_row(sums: np.ndarray, start: Any, stop: Any, columns: Any, values: Any) -> None:
    for i in range(start, stop):
        values[i], sums[columns[i]] = sums[columns[i]], 0


def count(
    tokens: np.ndarray, centres: np.ndarray, rows: slice, n_words: int, window: int
) -> Counts:
    """Count the neighbours of the tokens at ``centres``, whose words are numbered in ``rows``."""
    edges, by_word = np.zeros(rows.stop - rows.start + 1, np.int64), np.empty_like(centres)
    most = _sort_centres(tokens, centres, rows.start, window, edges, by_word)
    found = _room_for(len(edges) - 1, int(np.minimum(most, n_words).sum()))
    _count(tokens, by_word, edges, n_words, window, found.starts, found.columns, found.values)
    return found.rows(0, len(edges) - 1)


@kernel("edges", "by_word")
def _sort_centres(
    tokens: np.ndarray,
    centres: np.ndarray,
    first: int,
    window: int,
    edges: np.ndarray,
    by_word: np.ndarray,
) -> np.ndarray:
    """Also return the number of neighbours that each word has."""
    n_neighbours = np.zeros(len(edges) - 1, np.int64)
    for centre in centres:
        row = np.int64(get_word(tokens[centre])) - first
        start, stop = find_window(tokens, np.int64(centre), window)
        edges[row + 1] += 1
        n_neighbours[row] += stop - start - 1
    edges[:] = np.cumsum(edges)
    filled = edges.copy()
    for centre in centres:
        row = np.int64(get_word(tokens[centre])) - first
        by_word[filled[row]] = centre
        filled[row] += 1
    return n_neighbours


@kernel("starts", "columns", "values", exact=True)
def _count(
    tokens: np.ndarray,
    by_word: np.ndarray,
    edges: np.ndarray,
    n_words: int,
    window: int,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    sums, n = np.zeros(n_words), 0
    for row in range(len(edges) - 1):
        for at in range(edges[row], edges[row + 1]):
            centre = np.int64(by_word[at])
            start, stop = find_window(tokens, centre, window)
            for i in range(start, stop):
                if i != centre:
                    n = _tally(sums, get_word(tokens[unsigned(i)]), 1 / abs(i - centre), columns, n)
        _close_row(sums, starts[row], n, columns, values)
        starts[row + 1] = n


def add(parts: Sequence[Counts], n_words: int) -> Counts:
    """Return the sum of counts that have the same rows."""
    bases = np.cumsum([0, *(len(part.values) for part in parts[:-1])])
    edges = np.stack([part.starts for part in parts]) + bases[:, None]
    columns = np.concatenate([part.columns for part in parts])
    values = np.concatenate([part.values for part in parts])
    found = _room_for(edges.shape[1] - 1, len(values))
    _add(edges, columns, values, n_words, found.starts, found.columns, found.values)
    return found.rows(0, edges.shape[1] - 1)


@kernel("starts", "columns", "values", exact=True)
def _add(
    edges: np.ndarray,
    old_columns: np.ndarray,
    old_values: np.ndarray,
    n_words: int,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    sums, n = np.zeros(n_words), 0
    for row in range(len(starts) - 1):
        for part in range(len(edges)):
            for i in range(edges[part, row], edges[part, row + 1]):
                n = _tally(sums, unsigned(old_columns[i]), old_values[i], columns, n)
        _close_row(sums, starts[row], n, columns, values)
        starts[row + 1] = n


def to_entries(
    counts: Counts, first: int, groups: np.ndarray, starts: np.ndarray, shape: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return an ``ENTRY`` for each count, shuffled within its context's group, and those edges.

    ``first`` is the number of the counts' first row, and ``shape`` is ``x_max`` and ``alpha``.
    """
    sizes = np.bincount(groups[counts.columns], minlength=len(starts) - 1)
    edges, entries = np.concatenate([[0], np.cumsum(sizes)]), np.empty(len(counts.values), ENTRY)
    rows = (counts.starts, counts.columns, counts.values)
    _shuffle_into(*rows, first, groups, starts, shape, edges, entries)
    return entries, edges


@exact_helper
def entry_of(count: Any, log_max: Any, alpha: Any) -> tuple[float, float]:
    """Return a count's target and its weight."""
    target = math.log(np.float64(count))
    return target, math.exp(alpha * min(0.0, target - log_max))


@kernel("entries", exact=True)
def _shuffle_into(
    row_starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    first: int,
    groups: np.ndarray,
    starts: np.ndarray,
    shape: tuple[float, float],
    edges: np.ndarray,
    entries: np.ndarray,
) -> None:
    filled, log_max = np.zeros(len(edges) - 1, np.int64), np.log(shape[0])
    for row in range(len(row_starts) - 1):
        for i in range(row_starts[row], row_starts[row + 1]):
            group = groups[columns[i]]
            filled[group] += 1
            place = (mix(first, i) >> unsigned(32)) * unsigned(filled[group]) >> unsigned(32)
            entry = entries[edges[group] + np.int64(place)]
            entries[edges[group] + filled[group] - 1] = entry
            entry.centre, entry.context = first + row, columns[i] - starts[group]
            entry.target, entry.weight = entry_of(values[i], log_max, shape[1])


@kernel("centres", "contexts", exact=True)
def descend(
    centres: np.ndarray, contexts: np.ndarray, entries: np.ndarray, size: int, learning_rate: float
) -> float:
    """Take an AdaGrad step for each entry, and return the sum of their losses.

    A vector has one sum of squared steps, the mean of its ``size`` elements'. That halves the table
    and spares a root for each element.
    """
    width, rate, mean, loss = centres.shape[1], np.float32(learning_rate), np.float32(1 / size), 0.0
    for i in range(len(entries)):
        coming, entry = entries[min(i + _AHEAD, len(entries) - 1)], entries[i]
        prefetch_row(centres, coming.centre)
        prefetch_row(contexts, coming.context)
        w, c = entry.centre, entry.context
        products = w_squares = c_squares = spread(0)
        for j in range(0, width - WIDTH, WIDTH):
            x, y = load(centres, w * width + j), load(contexts, c * width + j)
            products = fused(x, y, products)
            w_squares, c_squares = fused(x, x, w_squares), fused(y, y, c_squares)
        product, w_square, c_square, _ = totals(products, w_squares, c_squares, c_squares)
        error = product + centres[w, BIAS] + contexts[c, BIAS] - entry.target
        slope = entry.weight * error
        loss += slope * error
        w_step = spread(_adapt(centres, w, slope, rate, c_square * mean))
        c_step = spread(_adapt(contexts, c, slope, rate, w_square * mean))
        for j in range(0, width - WIDTH, WIDTH):
            x, y = load(centres, w * width + j), load(contexts, c * width + j)
            store(centres, w * width + j, fused(w_step, y, x))
            store(contexts, c * width + j, fused(c_step, x, y))
    return loss / 2


@exact_helper
def _adapt(table: np.ndarray, row: Any, slope: Any, rate: Any, other_square: Any) -> Any:
    """Move a row's bias, and return what to multiply the other vector by to move its own."""
    one, step = np.float32(1), slope * rate
    table[row, BIAS_SUM] += slope * slope
    table[row, VECTOR_SUM] += step * step * other_square
    table[row, BIAS] -= slope / np.sqrt(one + table[row, BIAS_SUM])
    return -step / np.sqrt(one + table[row, VECTOR_SUM])
