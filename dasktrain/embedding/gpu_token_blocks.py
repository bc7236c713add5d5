"""``token_blocks`` on a GPU, which holds the whole corpus, so that no text moves in training.

Where the CPU appends to a list, these run twice: to count each item's results, and to write them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain.embedding.token_blocks import (
    BLOCK_TOKENS,
    draw_span,
    find_block_start,
    find_window,
    get_word,
    is_kept,
)
from dasktrain.gpu.kernels import Kernel, teams_for
from dasktrain.gpu.libraries import cuda, cupy
from dasktrain.gpu.memory import Array, on_gpu, put, starts_of


@dataclass(frozen=True)
class GpuCorpus:
    """Every token of the corpus, and each rank's slot and its chance of staying."""

    tokens: Array
    slots: Array
    keep: Array

    @property
    def block_count(self) -> int:
        return -(-len(self.tokens) // BLOCK_TOKENS)

    def read(self, blocks: np.ndarray, key: int) -> Array:
        """Return what subsampling leaves of some blocks, in their order and numbered by slot."""
        given = (teams_for(len(blocks)), self.tokens, put(blocks, np.int64), self.slots, self.keep)
        lengths = cupy.empty(len(blocks), np.int64)
        _read(*given, key, False, lengths, cupy.empty(1, np.int32))
        starts = starts_of(lengths)
        _read(*given, key, True, starts, out := cupy.empty(int(starts[-1]), np.int32))
        return out


def put_part(tokens: np.ndarray) -> Array:
    with on_gpu():
        return put(tokens)


def join_parts(
    lengths: list[int], slots: np.ndarray, keep: np.ndarray, parts: list[Array]
) -> GpuCorpus:
    """``lengths`` leave out what a part has of the next one."""
    with on_gpu():
        tokens = cupy.concatenate([part[:n] for part, n in zip(parts, lengths, strict=True)])
        return GpuCorpus(tokens, put(slots), put(keep))


def draw_windows(tokens: Array, words: slice, window: int, key: int | None) -> Array:
    """Return the centre, start and stop of a window for each token of some words.

    With no ``key``, every window has its full width.
    """
    slots = tokens ^ (tokens >> 31)
    centres = cupy.flatnonzero((slots >= words.start) & (slots < words.stop))
    windows, n_teams = cupy.empty((len(centres), 3), np.int32), teams_for(len(centres))
    _draw_windows(n_teams, tokens, centres, window, -1 if key is None else key, windows)
    return windows[windows[:, 2] - windows[:, 1] > 1] if len(windows) else windows


def make_pairs(tokens: Array, windows: Array, first: int, contexts: slice) -> tuple[Array, Array]:
    """Return the (context, centre) pairs whose context is one of some words, and their distances.

    Contexts are numbered from their own start, and centres from ``first``.
    """
    given = (teams_for(len(windows)), tokens, windows, first, contexts.start, contexts.stop)
    counts = cupy.empty(len(windows), np.int64)
    _make_pairs(*given, False, counts, cupy.empty((1, 2), np.int32), cupy.empty(1, np.int32))
    n_pairs = int((starts := starts_of(counts))[-1])
    pairs, distances = cupy.empty((n_pairs, 2), np.int32), cupy.empty(n_pairs, np.int32)
    _make_pairs(*given, True, starts, pairs, distances)
    return pairs, distances


@Kernel
def _read(
    tokens: Any, blocks: Any, slots: Any, keep: Any, key: int, write: bool, starts: Any, out: Any
) -> None:
    for p in range(cuda.grid(1), len(blocks), cuda.gridsize(1)):
        n, fresh = starts[p] if write else 0, True
        for i in range(
            find_block_start(tokens, blocks[p]), find_block_start(tokens, blocks[p] + 1)
        ):
            word = get_word(tokens[i])
            fresh |= tokens[i] < 0
            if is_kept(key, i, keep[word]):
                if write:
                    out[n] = ~slots[word] if fresh else slots[word]
                n, fresh = n + 1, False
        if not write:
            starts[p] = n


@Kernel
def _draw_windows(tokens: Any, centres: Any, window: int, key: int, windows: Any) -> None:
    for i in range(cuda.grid(1), len(centres), cuda.gridsize(1)):
        start, stop = find_window(
            tokens, centres[i], window if key < 0 else draw_span(key, i, window)
        )
        windows[i, 0], windows[i, 1], windows[i, 2] = centres[i], start, stop


@Kernel
def _make_pairs(
    tokens: Any,
    windows: Any,
    first: int,
    low: int,
    high: int,
    write: bool,
    starts: Any,
    pairs: Any,
    distances: Any,
) -> None:
    for w in range(cuda.grid(1), len(windows), cuda.gridsize(1)):
        n, centre = starts[w] if write else 0, windows[w, 0]
        for i in range(windows[w, 1], windows[w, 2]):
            word = np.int64(get_word(tokens[i]))
            if i != centre and low <= word < high:
                if write:
                    pairs[n, 0], pairs[n, 1] = (
                        word - low,
                        np.int64(get_word(tokens[centre])) - first,
                    )
                    distances[n] = abs(i - centre)
                n += 1
        if not write:
            starts[w] = n
