"""The twins of ``negatives`` on a GPU. With one team, they take the very steps that the CPU does.

The tables cross for each call, and come back as new arrays with the sum of the examples' losses.
``max_word_fraction`` is the share of the examples that the most frequent word has.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dasktrain._jit import helper, unsigned
from dasktrain.embedding.gpu_racing import add, count_teams, own_run
from dasktrain.embedding.negatives import TILE, context_of, draw_word, look_up, tile_rows
from dasktrain.embedding.token_blocks import get_word
from dasktrain.gpu.kernels import LANES, Kernel, team_dot, team_sum
from dasktrain.gpu.libraries import cuda, cupy
from dasktrain.gpu.memory import Array, fetch, put

# The most that the learning rates of the steps under way on one row may add up to.
_BEARABLE_RATE = 0.6

_Rates = tuple[float, float]
_Trained = tuple[np.ndarray, np.ndarray, float]


def skipgram(
    inputs: np.ndarray,
    outputs: np.ndarray,
    pairs: Array,
    noise: np.ndarray,
    n_negatives: int,
    rates: _Rates,
    key: int,
    max_word_fraction: float,
) -> _Trained:
    n_teams = count_teams(
        min(len(inputs), len(outputs)), len(pairs), max_word_fraction * rates[0] / _BEARABLE_RATE
    )
    x, y, losses = put(inputs), put(outputs), cupy.zeros(n_teams, np.float64)
    drawn = cupy.empty((n_teams, n_negatives), np.int64)
    steps = cupy.empty((n_teams, n_negatives + 1, TILE), np.float32)
    _skipgram(n_teams, x, y, pairs, put(noise), rates, key, drawn, steps, losses)
    return fetch(x), fetch(y), float(losses.sum())


def cbow(
    inputs: np.ndarray,
    outputs: np.ndarray,
    tokens: Array,
    windows: Array,
    first: int,
    noise: np.ndarray,
    n_negatives: int,
    rates: _Rates,
    key: int,
    max_word_fraction: float,
) -> _Trained:
    n_teams = count_teams(len(outputs), len(windows), max_word_fraction * rates[0] / _BEARABLE_RATE)
    x, y, losses = put(inputs), put(outputs), cupy.zeros(n_teams, np.float64)
    drawn = cupy.empty((n_teams, n_negatives + 1), np.int64)
    steps = cupy.empty((n_teams, n_negatives + 1), np.float32)
    means = cupy.empty((n_teams, inputs.shape[1]), np.float32)
    _cbow(
        n_teams, x, y, tokens, windows, first, put(noise), rates, key, drawn, steps, means, losses
    )
    return fetch(x), fetch(y), float(losses.sum())


@helper
def _rate(rates: Any, item: Any, start: Any, length: Any) -> Any:
    """The teams work side by side, so each one's rate falls over its own run."""
    return np.float32(rates[0] + (rates[1] - rates[0]) * ((item - start) / length))


@helper
def _draw(noise: Any, key: Any, example: Any, n_negatives: Any, drawn: Any, team: Any) -> None:
    for k in range(cuda.threadIdx.x, n_negatives, LANES):
        drawn[team, k] = draw_word(noise, key, example * n_negatives + k)


@helper
def _four(table: Any, rows: Any) -> Any:
    a, b, c, d = unsigned(rows[0]), unsigned(rows[1]), unsigned(rows[2]), unsigned(rows[3])
    return table[a], table[b], table[c], table[d]


@helper
def _scores(x: Any, y0: Any, y1: Any, y2: Any, y3: Any) -> Any:
    """Return the products of four pairs of rows. Taken together, their waits overlap."""
    a = b = c = d = np.float32(0)
    for column in range(cuda.threadIdx.x, len(y0), LANES):
        j = unsigned(column)
        a, b = a + x[0][j] * y0[j], b + x[1][j] * y1[j]
        c, d = c + x[2][j] * y2[j], d + x[3][j] * y3[j]
    return team_sum(a), team_sum(b), team_sum(c), team_sum(d)


@helper
def _fill_row(scores: Any, sign: Any, rate: Any, n_real: Any, steps: Any) -> Any:
    """Set the steps for four scores, a lane for each, and return this lane's loss."""
    total = np.float32(0)
    for i in range(cuda.threadIdx.x, TILE, LANES):
        score = scores[0] if i == 0 else scores[1] if i == 1 else scores[2] if i == 2 else scores[3]
        slope, loss = look_up(score, sign) if i < n_real else (np.float32(0), np.float32(0))
        steps[unsigned(i)] = -rate * slope
        total += loss
    return total


@helper
def _step_tile(x: Any, centres: Any, outputs: Any, drawn: Any, steps: Any) -> None:
    last = len(drawn)
    c0, c1, c2, c3 = steps[last, 0], steps[last, 1], steps[last, 2], steps[last, 3]
    for column in range(cuda.threadIdx.x, outputs.shape[1], LANES):
        j = unsigned(column)
        x0, x1, x2, x3 = x[0][j], x[1][j], x[2][j], x[3][j]
        d0, d1 = c0 * centres[0][j], c1 * centres[1][j]
        d2, d3 = c2 * centres[2][j], c3 * centres[3][j]
        add(centres[0], j, c0 * x0)
        add(centres[1], j, c1 * x1)
        add(centres[2], j, c2 * x2)
        add(centres[3], j, c3 * x3)
        for negative in range(last):
            k = unsigned(negative)
            word, g0, g1, g2, g3 = drawn[k], steps[k, 0], steps[k, 1], steps[k, 2], steps[k, 3]
            y = outputs[unsigned(word), j]
            d0, d1, d2, d3 = d0 + g0 * y, d1 + g1 * y, d2 + g2 * y, d3 + g3 * y
            add(outputs[unsigned(word)], j, g0 * x0 + g1 * x1 + g2 * x2 + g3 * x3)
        add(x[0], j, d0)
        add(x[1], j, d1)
        add(x[2], j, d2)
        add(x[3], j, d3)


@Kernel
def _skipgram(
    inputs: Any,
    outputs: Any,
    pairs: Any,
    noise: Any,
    rates: Any,
    key: int,
    drawn: Any,
    steps: Any,
    losses: Any,
) -> None:
    n, last = len(pairs), drawn.shape[1]
    for team in range(cuda.blockIdx.x, len(losses), cuda.gridDim.x):
        (start, stop), total = own_run(team, len(losses), (n + TILE - 1) // TILE), 0.0
        for tile in range(start, stop):
            _draw(noise, key, tile, last, drawn, team)
            cuda.syncthreads()
            a, b, c, d = tile_rows(tile, n)
            x = _four(inputs, (pairs[a, 0], pairs[b, 0], pairs[c, 0], pairs[d, 0]))
            centres = _four(outputs, (pairs[a, 1], pairs[b, 1], pairs[c, 1], pairs[d, 1]))
            rate = _rate(rates, a, TILE * start, min(n, TILE * stop) - TILE * start)
            scores = _scores(x, centres[0], centres[1], centres[2], centres[3])
            loss = _fill_row(scores, -1, rate, n - a, steps[team, last])
            for k in range(last):
                y = outputs[unsigned(drawn[team, k])]
                loss += _fill_row(_scores(x, y, y, y, y), 1, rate, n - a, steps[team, k])
            total += np.float64(loss)
            cuda.syncthreads()
            _step_tile(x, centres, outputs, drawn[team], steps[team])
            cuda.syncthreads()
        total = team_sum(total)
        if cuda.threadIdx.x == 0:
            losses[team] = total


@helper
def _average(inputs: Any, tokens: Any, windows: Any, w: Any, mean: Any) -> None:
    """A lane always has the same columns of ``mean``, so it needs no barrier to read them."""
    low, high = windows[w, 1], windows[w, 2] - 1
    share = np.float32(1) / np.float32(high - low)
    for column in range(cuda.threadIdx.x, len(mean), LANES):
        j, total = unsigned(column), np.float32(0)
        for i in range(low, high):
            total += share * inputs[unsigned(context_of(tokens, windows, w, i)), j]
        mean[j] = total


@helper
def _step_window(
    inputs: Any, outputs: Any, tokens: Any, windows: Any, w: Any, scratch: Any
) -> None:
    drawn, steps, mean = scratch
    for column in range(cuda.threadIdx.x, len(mean), LANES):
        j, move = unsigned(column), np.float32(0)
        for k in range(len(drawn)):
            y, step = outputs[unsigned(drawn[unsigned(k)])], steps[unsigned(k)]
            move += step * y[j]
            add(y, j, step * mean[j])
        for i in range(windows[w, 1], windows[w, 2] - 1):
            add(inputs[unsigned(context_of(tokens, windows, w, i))], j, move)


@Kernel
def _cbow(
    inputs: Any,
    outputs: Any,
    tokens: Any,
    windows: Any,
    first: int,
    noise: Any,
    rates: Any,
    key: int,
    drawn: Any,
    steps: Any,
    means: Any,
    losses: Any,
) -> None:
    last = drawn.shape[1] - 1
    for team in range(cuda.blockIdx.x, len(losses), cuda.gridDim.x):
        (start, stop), total = own_run(team, len(losses), len(windows)), 0.0
        for w in range(start, stop):
            _draw(noise, key, w, last, drawn, team)
            if cuda.threadIdx.x == 0:
                drawn[team, last] = np.int64(get_word(tokens[windows[w, 0]])) - first
            rate = _rate(rates, w, start, stop - start)
            _average(inputs, tokens, windows, w, means[team])
            cuda.syncthreads()
            for k in range(last + 1):
                score = team_dot(means, team, outputs, drawn[team, k])
                slope, loss = look_up(score, 1 if k < last else -1)
                total += np.float64(loss)
                if cuda.threadIdx.x == 0:
                    steps[team, k] = -rate * slope
            cuda.syncthreads()
            _step_window(
                inputs, outputs, tokens, windows, w, (drawn[team], steps[team], means[team])
            )
            cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            losses[team] = total
