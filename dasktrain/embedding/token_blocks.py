"""The corpus as integers, and the kernels that take windows of words from it.

A token is a word's number, or its complement (``~word``, so negative) if it starts a sentence. The
stream of all tokens is cut into *token blocks*, which training shuffles and assigns to sub-epochs.
They depend on the text alone, and not on how it was chunked or where it is held.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import helper, kernel, unsigned
from dasktrain._random import mix
from dasktrain._sizeof import Sized

BLOCK_TOKENS = 4096
#: A block extends to the end of its last sentence if that adds fewer tokens than this.
OVERLAP_TOKENS = 1024


@dataclass(frozen=True)
class TokenBatch(Sized):
    """Block ``i`` ends at token ``ends[i]``, and has ``positions[i]`` in the training order."""

    tokens: np.ndarray
    ends: np.ndarray
    positions: np.ndarray

    def slice_blocks(self, start: int, stop: int) -> TokenBatch:
        """Return the blocks from ``start`` to ``stop``, of which there must be at least one."""
        offset = self.ends[start - 1] if start else 0
        tokens = self.tokens[offset : self.ends[stop - 1]]
        return TokenBatch(tokens, self.ends[start:stop] - offset, self.positions[start:stop])


@helper
def get_word(token: Any) -> Any:
    return unsigned(token ^ (token >> 31))


def encode(codes: np.ndarray, ends: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the tokens of those codes that have a rank, and whether their last sentence ended.

    The first document may go on from earlier text, so its start is left to the caller to mark.
    """
    tokens = np.empty(len(codes), np.int32)
    token_count, ended = _encode(codes, ends, ranks, tokens)
    return tokens[:token_count], ended


@kernel("tokens")
def _encode(codes: np.ndarray, ends: np.ndarray, ranks: np.ndarray, tokens: np.ndarray) -> Any:
    n, start, is_start = 0, 0, False
    for document in range(len(ends)):
        is_start |= document > 0
        for i in range(start, ends[document]):
            rank = ranks[codes[i]]
            if rank >= 0:
                tokens[n] = ~rank if is_start else rank
                n, is_start = n + 1, False
        start = ends[document]
    return n, is_start


@helper
def find_block_start(tokens: np.ndarray, block: Any) -> Any:
    start = block * BLOCK_TOKENS
    for i in range(start, min(start + OVERLAP_TOKENS, len(tokens))):
        if tokens[i] < 0:
            return i
    return len(tokens) if start + OVERLAP_TOKENS > len(tokens) else start


@helper
def is_kept(key: Any, position: Any, threshold: Any) -> Any:
    return mix(key, position) >> unsigned(32) <= threshold


@helper
def draw_span(key: Any, number: Any, window: Any) -> Any:
    return 1 + np.int64((mix(key, number) >> unsigned(32)) * unsigned(window) >> unsigned(32))


def read_blocks(
    selections: Sequence[tuple[Callable[[], np.ndarray], int, np.ndarray]],
    positions: np.ndarray,
    slots: np.ndarray,
    keep: np.ndarray,
    key: int,
) -> TokenBatch:
    """Return blocks renumbered by ``slots``, keeping a token with probability ``keep / 2**32``.

    A selection is a function that loads a shard's tokens, its first block, and the blocks to read.
    """
    out = np.empty(len(positions) * (BLOCK_TOKENS + OVERLAP_TOKENS), np.int32)
    ends, block_count, length = np.empty(len(positions), np.int64), 0, 0
    for load, first, blocks in selections:
        length = _read(load(), first, blocks, slots, keep, key, out, length, ends[block_count:])
        block_count += len(blocks)
    return TokenBatch(out[:length], ends, positions)


@kernel("out", "ends")
def _read(
    tokens: np.ndarray,
    first: int,
    blocks: np.ndarray,
    slots: np.ndarray,
    keep: np.ndarray,
    key: int,
    out: np.ndarray,
    n: int,
    ends: np.ndarray,
) -> int:
    for p in range(len(blocks)):
        block, is_start = blocks[p] - first, -1
        for i in range(find_block_start(tokens, block), find_block_start(tokens, block + 1)):
            token = tokens[unsigned(i)]
            is_start |= token >> 31
            kept = is_kept(key, first * BLOCK_TOKENS + i, keep[get_word(token)])
            out[unsigned(n)] = slots[get_word(token)] ^ is_start
            # Without branches, since the predictor cannot learn which tokens are kept.
            n, is_start = n + kept, is_start & (np.int64(kept) - 1)
        ends[p] = n
    return n


@helper
def find_window(tokens: np.ndarray, centre: Any, span: Any) -> tuple[Any, Any]:
    """Return the start and the stop of a window, which stays inside its sentence."""
    start, stop = centre, centre + 1
    while start > centre - span and tokens[unsigned(start)] >= 0:
        start -= 1
    while stop <= centre + span and stop < len(tokens) and tokens[unsigned(stop)] >= 0:
        stop += 1
    return start, stop


def split_batch(
    batch: TokenBatch, destinations: np.ndarray, destination_count: int, window: int
) -> list[TokenBatch]:
    """Return, for each destination, the windows around its words. Each gap starts a sentence.

    ``destinations`` has each word's, or ``destination_count`` if no destination needs the word.
    The text is scanned twice, whatever the number of destinations.
    """
    counts = _count_centres(batch.tokens, destinations, destination_count)
    capacities = np.minimum(counts * (2 * min(window, len(batch.tokens)) + 1), len(batch.tokens))
    starts, out = np.cumsum(capacities) - capacities, np.empty(capacities.sum(), np.int32)
    ends = np.zeros((destination_count, len(batch.ends)), np.int64)
    lengths = _split(batch.tokens, batch.ends, destinations, window, starts, out, ends)
    return [
        TokenBatch(out[start : start + length], block_ends, batch.positions)
        for start, length, block_ends in zip(starts.tolist(), lengths.tolist(), ends, strict=True)
    ]


@kernel()
def _count_centres(
    tokens: np.ndarray, destinations: np.ndarray, destination_count: int
) -> np.ndarray:
    counts = np.zeros(destination_count + 1, np.int64)
    for i in range(len(tokens)):
        counts[destinations[get_word(tokens[i])]] += 1
    return counts[:-1]


@kernel("out", "new_ends")
def _split(
    tokens: np.ndarray,
    ends: np.ndarray,
    destinations: np.ndarray,
    window: int,
    starts: np.ndarray,
    out: np.ndarray,
    new_ends: np.ndarray,
) -> np.ndarray:
    cursors, copied = starts.copy(), np.zeros(len(starts), np.int64)
    sentence_start = sentence_stop = 0
    for block in range(len(ends)):
        for centre in range(ends[block - 1] if block else 0, ends[block]):
            if centre == sentence_stop:
                sentence_start, sentence_stop = centre, centre + 1
                while sentence_stop < ends[block] and tokens[unsigned(sentence_stop)] >= 0:
                    sentence_stop += 1
            target = destinations[get_word(tokens[unsigned(centre)])]
            if target < len(starts):
                start = max(sentence_start, centre - window, copied[target])
                stop, cursor = min(sentence_stop, centre + window + 1), cursors[target]
                for i in range(stop - start):
                    out[unsigned(cursor + i)] = tokens[unsigned(start + i)]
                if start > copied[target]:
                    out[unsigned(cursor)] = ~np.int64(get_word(tokens[unsigned(start)]))
                cursors[target], copied[target] = cursor + stop - start, stop
        for index in range(len(starts)):
            new_ends[index, block] = cursors[index] - starts[index]
    return cursors - starts


def merge_batches(
    batches: Sequence[TokenBatch], map_function: Callable[..., Iterable[Any]] = map
) -> TokenBatch:
    """Return the blocks of all the batches in order of position. ``map_function`` copies them."""
    offsets = np.zeros(sum(len(batch.positions) for batch in batches) + 1, np.int64)
    for batch in batches:
        offsets[batch.positions + 1] = batch.ends
        offsets[batch.positions[1:] + 1] -= batch.ends[:-1]
    offsets = np.cumsum(offsets)
    out = np.empty(offsets[-1], np.int32)

    def copy_batch(batch: TokenBatch) -> None:
        _copy_blocks(batch.tokens, batch.ends, offsets[batch.positions], out)

    list(map_function(copy_batch, batches))
    return TokenBatch(out, offsets[1:], np.arange(len(offsets) - 1))


@kernel("out")
def _copy_blocks(
    tokens: np.ndarray, ends: np.ndarray, targets: np.ndarray, out: np.ndarray
) -> None:
    start = 0
    for block in range(len(ends)):
        for i in range(ends[block] - start):
            out[unsigned(targets[block] + i)] = tokens[unsigned(start + i)]
        start = ends[block]


def find_centres(tokens: np.ndarray, first: int, stop: int) -> np.ndarray:
    """Return the positions of the words that are numbered from ``first`` up to ``stop``."""
    out = np.empty(len(tokens) + 1, np.int32)
    return out[: _find_centres(tokens, first, stop, out)]


@kernel("out")
def _find_centres(tokens: np.ndarray, first: int, stop: int, out: np.ndarray) -> int:
    n = 0
    for i in range(len(tokens)):
        out[unsigned(n)] = i
        n += get_word(tokens[i]) - unsigned(first) < unsigned(stop - first)
    return n


def draw_windows(tokens: np.ndarray, centres: np.ndarray, window: int, key: int) -> np.ndarray:
    """Return rows of centre, start and stop, which reach from 1 to ``window`` words each way.

    A word that is alone in its sentence has no row.
    """
    out = np.empty((len(centres), 3), np.int32)
    return out[: _draw_windows(tokens, centres, window, key, out)]


@kernel("out")
def _draw_windows(
    tokens: np.ndarray, centres: np.ndarray, window: int, key: int, out: np.ndarray
) -> int:
    n = 0
    for i in range(len(centres)):
        start, stop = find_window(tokens, np.int64(centres[i]), draw_span(key, i, window))
        out[n, 0], out[n, 1], out[n, 2] = centres[i], start, stop
        n += stop - start > 1
    return n


def make_pairs(
    tokens: np.ndarray, windows: np.ndarray, groups: np.ndarray, starts: np.ndarray, first: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (context, centre) pairs by the context's group, and where each group's pairs start.

    Both words are numbered within their groups. The centres' group starts at ``first``.
    """
    offsets = np.zeros(len(starts), np.int64)
    _count_pairs(tokens, windows, groups, offsets[1:])
    offsets = np.cumsum(offsets)
    pairs = np.empty((offsets[-1], 2), np.int32)
    _make_pairs(tokens, windows, groups, starts, first, offsets.copy(), pairs)
    return pairs, offsets


@kernel("counts")
def _count_pairs(
    tokens: np.ndarray, windows: np.ndarray, groups: np.ndarray, counts: np.ndarray
) -> None:
    for w in range(len(windows)):
        centre, start, stop = windows[w, 0], windows[w, 1], windows[w, 2]
        for i in range(start, stop - 1):
            counts[groups[get_word(tokens[unsigned(i + (i >= centre))])]] += 1


@kernel("cursors", "pairs")
def _make_pairs(
    tokens: np.ndarray,
    windows: np.ndarray,
    groups: np.ndarray,
    starts: np.ndarray,
    first: int,
    cursors: np.ndarray,
    pairs: np.ndarray,
) -> None:
    for w in range(len(windows)):
        centre, start, stop = windows[w, 0], windows[w, 1], windows[w, 2]
        centre_row = np.int64(get_word(tokens[centre])) - first
        for i in range(start, stop - 1):
            word = get_word(tokens[unsigned(i + (i >= centre))])
            group = groups[word]
            index = unsigned(cursors[group])
            pairs[index, 0], pairs[index, 1] = np.int64(word) - starts[group], centre_row
            cursors[group] += 1
