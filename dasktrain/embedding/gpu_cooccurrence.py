"""The twins of ``cooccurrence`` on a GPU. It counts by sorting the pairs, and adding equal ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import helper
from dasktrain._random import mix
from dasktrain.embedding import gpu_token_blocks
from dasktrain.embedding.cooccurrence import BIAS, BIAS_SUM, VECTOR_SUM, entry_of
from dasktrain.embedding.gpu_racing import add, count_teams, own_run
from dasktrain.embedding.gpu_token_blocks import GpuCorpus
from dasktrain.embedding.partition import VocabularyPartition
from dasktrain.gpu.kernels import LANES, Kernel, team_sum, teams_for
from dasktrain.gpu.libraries import cuda, cupy
from dasktrain.gpu.matrix import adding_runs
from dasktrain.gpu.memory import Array, fetch, put

# An entry's place in its band is its context's group, and then this many random bits.
_SHUFFLE_BITS = 40
# The most steps that may be under way on one row. A bias's first ones are as long as its error.
_BEARABLE_STEPS = 4


@dataclass(frozen=True)
class Band:
    """Entries, as rows of centre and context and of target and weight. ``edges`` are by group."""

    words: Array
    values: Array
    edges: np.ndarray


def count(
    text: GpuCorpus, slices: Sequence[np.ndarray], rows: slice, window: int
) -> tuple[Array, Array]:
    """Return the counts of some words' neighbours, in ``slices`` of blocks, and their keys.

    A key is its row, from the first of ``rows``, times the vocabulary's size, plus its column.
    """
    n_words, keys, counts = len(text.slots), cupy.empty(0, np.int64), cupy.empty(0, np.float64)
    for blocks in slices:
        tokens = text.read(blocks, 0)
        windows = gpu_token_blocks.draw_windows(tokens, rows, window, None)
        pairs, distances = gpu_token_blocks.make_pairs(
            tokens, windows, rows.start, slice(0, n_words)
        )
        if len(pairs):
            keys = cupy.concatenate([keys, pairs[:, 1].astype(np.int64) * n_words + pairs[:, 0]])
            counts = cupy.concatenate([counts, 1 / distances.astype(np.float64)])
            del tokens, windows, pairs, distances
            order = cupy.argsort(keys)
            keys, counts = keys[order], counts[order]
            del order
            ends = cupy.flatnonzero(keys[1:] != keys[:-1]) + 1
            edges = cupy.concatenate([put(np.array([0])), ends, put(np.array([len(keys)]))])
            keys, counts = keys[edges[:-1]], adding_runs(edges).dot(counts[:, None])[:, 0]
    return counts, keys


def to_band(
    counts: Array,
    keys: Array,
    first: int,
    partition: VocabularyPartition,
    shape: tuple[float, float],
) -> Band:
    """Return an entry for each count, shuffled within its context's group."""
    n = len(keys)
    words, values = cupy.empty((n, 2), np.int32), cupy.empty((n, 2), np.float32)
    if not n:
        return Band(words, values, np.zeros(partition.group_count + 1, np.int64))
    places, groups = (
        cupy.empty(n, np.int64),
        (put(partition.groups), put(partition.starts, np.int64)),
    )
    given = (keys, cupy.ascontiguousarray(counts), first, *groups, math.log(shape[0]), shape[1])
    _describe(teams_for(n), *given, words, values, places)
    order = cupy.argsort(places)
    edges = cupy.searchsorted(
        places[order], put(np.arange(partition.group_count + 1) << _SHUFFLE_BITS)
    )
    return Band(words[order], values[order], fetch(edges))


def descend(
    centres: Array, contexts: Array, band: Band, own: slice, size: int, learning_rate: float
) -> float:
    """Take a step for some of a band's entries, in place, and return the sum of their losses."""
    lengths, n_entries = (len(centres), len(contexts)), own.stop - own.start
    # At the most, a word has an entry with every other.
    crowding = max(lengths) / max(1, n_entries) / _BEARABLE_STEPS
    n_teams = count_teams(min(lengths), n_entries, crowding)
    losses, how = cupy.zeros(n_teams, np.float64), (np.float32(learning_rate), np.float32(1 / size))
    _descend(n_teams, centres, contexts, band.words[own], band.values[own], *how, losses)
    return float(losses.sum()) / 2


@Kernel
def _describe(
    keys: Any,
    counts: Any,
    first: int,
    groups: Any,
    starts: Any,
    log_max: float,
    alpha: float,
    words: Any,
    values: Any,
    places: Any,
) -> None:
    for i in range(cuda.grid(1), len(keys), cuda.gridsize(1)):
        row, column = keys[i] // len(groups), keys[i] % len(groups)
        group = np.int64(groups[column])
        words[i, 0], words[i, 1] = first + row, column - starts[group]
        values[i, 0], values[i, 1] = entry_of(counts[i], log_max, alpha)
        chance = np.int64(mix(first, i) >> np.uint64(64 - _SHUFFLE_BITS))
        places[i] = (group << _SHUFFLE_BITS) + chance


@helper
def _adapt(row: Any, slope: Any, rate: Any, other_square: Any) -> Any:
    """An atomic addition returns the sum before it, so steps taken together damp one another."""
    one, step, end = np.float32(1), slope * rate, len(row)
    of_bias, of_vector = slope * slope, step * step * other_square
    of_bias += cuda.atomic.add(row, end + BIAS_SUM, of_bias)
    of_vector += cuda.atomic.add(row, end + VECTOR_SUM, of_vector)
    add(row, end + BIAS, -slope / math.sqrt(one + of_bias))
    return -step / math.sqrt(one + of_vector)


@Kernel
def _descend(
    centres: Any, contexts: Any, words: Any, values: Any, rate: Any, mean: Any, losses: Any
) -> None:
    size = centres.shape[1] + BIAS
    for team in range(cuda.blockIdx.x, len(losses), cuda.gridDim.x):
        (start, stop), total = own_run(team, len(losses), len(words)), 0.0
        for i in range(start, stop):
            w, c = words[i, 0], words[i, 1]
            product = w_square = c_square = w_step = c_step = np.float32(0)
            for j in range(cuda.threadIdx.x, size, LANES):
                x, y = centres[w, j], contexts[c, j]
                product, w_square, c_square = product + x * y, w_square + x * x, c_square + y * y
            product, w_square, c_square = team_sum(product), team_sum(w_square), team_sum(c_square)
            if cuda.threadIdx.x == 0:
                error = product + centres[w, BIAS] + contexts[c, BIAS] - values[i, 0]
                slope = values[i, 1] * error
                total += np.float64(slope * error)
                w_step = _adapt(centres[w], slope, rate, c_square * mean)
                c_step = _adapt(contexts[c], slope, rate, w_square * mean)
            w_step, c_step = team_sum(w_step), team_sum(c_step)  # the other lanes add zeros
            for j in range(cuda.threadIdx.x, size, LANES):
                x, y = centres[w, j], contexts[c, j]
                add(centres[w], j, w_step * y)
                add(contexts[c], j, c_step * x)
        if cuda.threadIdx.x == 0:
            losses[team] = total
