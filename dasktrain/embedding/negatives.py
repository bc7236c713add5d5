"""Gradient steps with negative sampling, for skip-gram and CBOW.

An example is an input vector ``x`` and the word at the centre of its window. With output vectors
``y``, its loss is ``-log sigmoid(x . y[centre]) - sum(log sigmoid(-x . y[negative]))``. For
skip-gram, ``x`` is one context word's input vector; for CBOW, it is the mean of the window's.

In skip-gram, a *tile* of four pairs shares its negatives, so that each negative's row is read once
for all. CBOW has far fewer examples, and sharing costs it a tenth of its score on analogies.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dasktrain._jit import exact_helper, kernel, unsigned
from dasktrain._lanes import WIDTH, add_to, dots, fused, load, prefetch_row, spread, store
from dasktrain._random import mix
from dasktrain.embedding.token_blocks import get_word

TILE = 4
_STEPS, _LIMIT = 1024, 8.0
_GRID = (np.arange(_STEPS) + 0.5) * (2 * _LIMIT / _STEPS) - _LIMIT
# The slope and the value of log(1 + exp(z)). An example that is right beyond doubt takes no step.
_CURVE = np.stack([1 / (1 + np.exp(-_GRID)), np.logaddexp(0, _GRID)], axis=1).astype(np.float32)
_CURVE[0] = 0


@kernel(exact=True)
def alias_table(weights: np.ndarray) -> np.ndarray:
    """Return Walker's table for drawing in proportion to weights.

    Row ``i``, picked at random, gives ``i`` with chance ``row[0] / 2**32``, or else ``row[1]``.
    """
    n = len(weights)
    heights, table = weights * (n / weights.sum()), np.empty((n, 2), np.uint32)
    table[:, 0], table[:, 1] = 0, np.arange(n)
    donors, d = np.flatnonzero(heights >= 1), 0
    for short in np.flatnonzero(heights < 1):
        # A donor that gives too much is short in its turn.
        while d < len(donors):
            table[short, 0], table[short, 1] = heights[short] * 2.0**32, donors[d]
            heights[donors[d]] -= 1 - heights[short]
            if heights[donors[d]] >= 1:
                break
            short, d = donors[d], d + 1
    return table


@exact_helper
def draw_word(noise: np.ndarray, key: Any, number: Any) -> Any:
    bits = mix(key, number)
    row = (bits >> unsigned(32)) * unsigned(len(noise)) >> unsigned(32)
    return np.int64(row if np.uint32(bits) < noise[row, 0] else noise[row, 1])


@exact_helper
def _draw(
    noise: np.ndarray, key: Any, tile: Any, n: Any, outputs: np.ndarray, drawn: np.ndarray
) -> None:
    """Put the offsets of a tile's ``n`` negatives in its row of ``drawn``, and fetch their rows."""
    for k in range(n):
        word = draw_word(noise, key, tile * n + k)
        drawn[unsigned(tile & 1), k] = word * outputs.shape[1]
        prefetch_row(outputs, word)


@exact_helper
def look_up(score: Any, sign: Any) -> Any:
    """Return the slope and the loss of a negative's score or, with a ``sign`` of -1, a centre's."""
    at = score * np.float32(sign * _STEPS / 2 / _LIMIT) + np.float32(_STEPS / 2)
    at = at if at > np.float32(0) else np.float32(0)  # a NaN, too, stays inside the table
    i = unsigned(np.int32(at if at < np.float32(_STEPS - 1) else np.float32(_STEPS - 1)))
    return _CURVE[i, 0] * np.float32(sign), _CURVE[i, 1]


@exact_helper
def _fill_row(scores: Any, sign: Any, rate: Any, n_real: Any, steps: np.ndarray, k: Any) -> Any:
    """Put the steps for four scores in row ``k``, and return their loss."""
    total = np.float32(0)
    for b in range(TILE):
        slope, loss = look_up(scores[b], sign) if b < n_real else (np.float32(0), np.float32(0))
        steps[unsigned(k), b] = -rate * slope
        total += loss
    return total


@exact_helper
def _score(
    inputs: np.ndarray, xs: Any, outputs: np.ndarray, ys: Any, tile: Any, scratch: Any, rate: Any
) -> Any:
    """Work out a tile's steps: a row for each negative, then one for the centres."""
    (drawn, steps), (row, n_real) = scratch, tile
    loss = _fill_row(dots(inputs, xs, outputs, ys), -1, rate, n_real, steps, drawn.shape[1])
    for k in range(drawn.shape[1]):
        y = drawn[row, k]
        loss += _fill_row(dots(inputs, xs, outputs, (y, y, y, y)), 1, rate, n_real, steps, k)
    return loss


@exact_helper
def _spread_row(steps: np.ndarray, k: Any) -> Any:
    k = unsigned(k)
    return spread(steps[k, 0]), spread(steps[k, 1]), spread(steps[k, 2]), spread(steps[k, 3])


@exact_helper
def _step(
    inputs: np.ndarray, xs: Any, outputs: np.ndarray, ys: Any, row: Any, scratch: Any
) -> None:
    drawn, steps = scratch
    for j in range(0, inputs.shape[1], WIDTH):
        x0, x1 = load(inputs, xs[0] + j), load(inputs, xs[1] + j)
        x2, x3 = load(inputs, xs[2] + j), load(inputs, xs[3] + j)
        g0, g1, g2, g3 = _spread_row(steps, drawn.shape[1])
        d0, d1 = g0 * load(outputs, ys[0] + j), g1 * load(outputs, ys[1] + j)
        d2, d3 = g2 * load(outputs, ys[2] + j), g3 * load(outputs, ys[3] + j)
        for b, move in enumerate((g0 * x0, g1 * x1, g2 * x2, g3 * x3)):
            add_to(outputs, ys[b] + j, move)
        for k in range(drawn.shape[1]):
            at = drawn[row, k] + j
            y = load(outputs, at)
            g0, g1, g2, g3 = _spread_row(steps, k)
            d0, d1, d2, d3 = fused(g0, y, d0), fused(g1, y, d1), fused(g2, y, d2), fused(g3, y, d3)
            store(outputs, at, fused(g0, x0, fused(g1, x1, fused(g2, x2, fused(g3, x3, y)))))
        for b, move in enumerate((d0, d1, d2, d3)):
            add_to(inputs, xs[b] + j, move)


@exact_helper
def tile_rows(tile: Any, n: Any) -> Any:
    """Return a tile's examples. A short last tile repeats one, and takes no step for it."""
    i, last = TILE * tile, n - 1
    return min(i, last), min(i + 1, last), min(i + 2, last), min(i + 3, last)


@kernel("inputs", "outputs", exact=True)
def skipgram(
    inputs: np.ndarray,
    outputs: np.ndarray,
    pairs: np.ndarray,
    noise: np.ndarray,
    n_negatives: int,
    rates: tuple[float, float],
    key: int,
) -> float:
    """Train on (input row, output row) pairs as the rate goes from one to the other.

    Returns the sum of their losses.
    """
    drawn, steps = (
        np.empty((2, n_negatives), np.int64),
        np.empty((n_negatives + 1, TILE), np.float32),
    )
    n, width, loss = len(pairs), inputs.shape[1], 0.0
    _draw(noise, key, 0, n_negatives, outputs, drawn)
    for tile in range(-(-n // TILE)):
        _draw(noise, key, tile + 1, n_negatives, outputs, drawn)
        for i in tile_rows(tile + 2, n):
            prefetch_row(inputs, pairs[i, 0])
            prefetch_row(outputs, pairs[i, 1])
        a, b, c, d = tile_rows(tile, n)
        xs = (pairs[a, 0] * width, pairs[b, 0] * width, pairs[c, 0] * width, pairs[d, 0] * width)
        ys = (pairs[a, 1] * width, pairs[b, 1] * width, pairs[c, 1] * width, pairs[d, 1] * width)
        rate, row = np.float32(rates[0] + (rates[1] - rates[0]) * (a / n)), unsigned(tile & 1)
        loss += _score(inputs, xs, outputs, ys, (row, n - a), (drawn, steps), rate)
        _step(inputs, xs, outputs, ys, row, (drawn, steps))
    return loss


@exact_helper
def context_of(tokens: np.ndarray, windows: np.ndarray, w: Any, i: Any) -> Any:
    """Return a window's word at position ``i``, counting as if its centre were not there."""
    return np.int64(get_word(tokens[unsigned(i + (i >= windows[unsigned(w), 0]))]))


@exact_helper
def _add_row(target: np.ndarray, row: Any, factor: Any, source: np.ndarray, other: Any) -> None:
    width = target.shape[1]
    for j in range(0, width, WIDTH):
        add_to(target, row * width + j, factor * load(source, other * width + j))


@exact_helper
def _step_alone(
    x: np.ndarray,
    outputs: np.ndarray,
    drawn: Any,
    row: Any,
    n_negatives: Any,
    steps: Any,
    rate: Any,
) -> Any:
    """Move one example's outputs, replace ``x`` by its own move, and return the loss."""
    total = np.float32(0)
    for k in range(0, drawn.shape[1], TILE):
        ys = (drawn[row, k], drawn[row, k + 1], drawn[row, k + 2], drawn[row, k + 3])
        steps[k], steps[k + 1], steps[k + 2], steps[k + 3] = dots(x, (0, 0, 0, 0), outputs, ys)
    for k in range(n_negatives + 1):
        slope, loss = look_up(steps[k], 1 if k < n_negatives else -1)
        steps[k], total = -rate * slope, total + loss
    for j in range(0, x.shape[1], WIDTH):
        own, move = load(x, j), spread(0)
        for k in range(n_negatives + 1):
            y, step = load(outputs, drawn[row, k] + j), spread(steps[k])
            move = fused(step, y, move)
            store(outputs, drawn[row, k] + j, fused(step, own, y))
        store(x, j, move)
    return total


@kernel("inputs", "outputs", exact=True)
def cbow(
    inputs: np.ndarray,
    outputs: np.ndarray,
    tokens: np.ndarray,
    windows: np.ndarray,
    first: int,
    noise: np.ndarray,
    n_negatives: int,
    rates: tuple[float, float],
    key: int,
) -> float:
    """As ``skipgram``, on windows. ``outputs`` has the words from number ``first`` on.

    As in the original word2vec, each context word takes the whole of the mean's step.
    """
    n, width, loss = len(windows), inputs.shape[1], 0.0
    # A row has the negatives, then the centre, then padding that points at the table's start.
    drawn = np.zeros((2, TILE * (n_negatives // TILE + 1)), np.int64)
    steps, mean = np.empty(drawn.shape[1], np.float32), np.empty((1, width), np.float32)
    for w in range(-1, n):
        if w + 1 < n:
            _draw(noise, key, w + 1, n_negatives, outputs, drawn)
            centre = np.int64(get_word(tokens[windows[w + 1, 0]])) - first
            drawn[(w + 1) & 1, n_negatives] = centre * width
            prefetch_row(outputs, centre)
            for i in range(windows[w + 1, 1], windows[w + 1, 2] - 1):
                prefetch_row(inputs, context_of(tokens, windows, w + 1, i))
        if w < 0:
            continue
        start, stop = windows[w, 1], windows[w, 2] - 1
        share = spread(np.float32(1) / np.float32(stop - start))
        for j in range(0, width, WIDTH):
            store(mean, j, spread(0))
        for i in range(start, stop):
            _add_row(mean, 0, share, inputs, context_of(tokens, windows, w, i))
        rate = np.float32(rates[0] + (rates[1] - rates[0]) * (w / n))
        loss += _step_alone(mean, outputs, drawn, unsigned(w & 1), n_negatives, steps, rate)
        for i in range(start, stop):
            _add_row(inputs, context_of(tokens, windows, w, i), spread(1), mean, 0)
    return loss
