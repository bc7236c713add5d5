"""Generated data for benchmarks and experiments."""

from __future__ import annotations

import functools
import math
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from dasktrain._jit import helper, kernel
from dasktrain._random import draw_seed, mix, uniform
from dasktrain.inputs.collections import labelled_arrays, sparse_meta
from dasktrain.matrix import MAX_COLUMNS, Matrix

if TYPE_CHECKING:
    import dask.array as da

_DRAWS = 30
_WEIGHT_SPREAD = 0.5
_COUNTS, _RATES, _LEVELS = 13, 26, 2**16
_CLICK_CHUNK_ROWS, _FRAME_CHUNK_ROWS = 125_000, 500_000
_GENRES = 16


def make_wide(
    n_samples: int,
    n_features: int = 30_000_000,
    *,
    n_chunks: int = 16,
    first_row: int = 0,
    random_state: Any = 0,
) -> tuple[da.Array, da.Array]:
    """Generate wide, sparse, labelled rows, like hashed click features.

    Each row draws 30 columns and holds a float32 1 in each. A column's rank is log-uniform, and
    the ranks are scattered over the columns. Labels, 0 or 1, come from a planted logistic model
    whose weights are normal with spread 0.5.

    Parameters
    ----------
    n_samples, n_features : int
        The shape of ``X``.
    n_chunks : int
        The number of chunks. It does not change the rows.
    first_row : int
        Where to start in the endless sequence of rows. Start past the training rows to get
        held-out rows from the same model.
    random_state : int or None
        Fixes the model and the rows.

    Returns
    -------
    X, y : dask.array.Array
        Lazy arrays; the chunks of ``X`` are ``sparse.GCXS``.

    Examples
    --------
    >>> X, y = make_wide(1000, 50_000, n_chunks=4)
    >>> X.shape, X.numblocks
    ((1000, 50000), (4, 1))
    """
    if n_samples < 1 or n_chunks < 1 or first_row < 0 or not 1 <= n_features <= MAX_COLUMNS:
        raise ValueError(
            f"make_wide needs n_samples and n_chunks of 1 or more, first_row of 0 or more and 1 to "
            f"{MAX_COLUMNS:,} features; got {n_samples}, {n_chunks}, {first_row} and {n_features}."
        )
    seed = draw_seed(random_state)
    edges = _edges(n_samples, n_chunks, first_row)
    calls = [(seed, start, stop, n_features) for start, stop in pairwise(edges)]
    name = f"wide-{seed:x}x{first_row}x{n_samples}x{n_features}x{n_chunks}"
    return labelled_arrays(
        name, _wide_chunk, calls, np.diff(edges), n_features, sparse_meta(np.float32)
    )


def make_clicks(
    n_samples: int, *, n_chunks: int | None = None, first_row: int = 0, random_state: Any = 0
) -> tuple[da.Array, da.Array]:
    """Generate dense labelled rows, like click logs whose categories have been encoded.

    A row has 39 float32 values: 13 heavy-tailed counts, then 26 rates between 0 and 1. Labels, 0 or
    1, come from a planted model with thresholds, products and a wave, and about a quarter are 1.
    Chunks have 125,000 rows unless ``n_chunks`` is given. See :func:`make_wide` for the rest.

    Examples
    --------
    >>> X, y = make_clicks(1000, n_chunks=4)
    >>> X.shape, X.numblocks
    ((1000, 39), (4, 1))
    """
    n_chunks = -(-n_samples // _CLICK_CHUNK_ROWS) if n_chunks is None else n_chunks
    if n_samples < 1 or n_chunks < 1 or first_row < 0:
        raise ValueError(
            "make_clicks needs n_samples and n_chunks of 1 or more, and first_row of 0 or more; "
            f"got {n_samples}, {n_chunks} and {first_row}."
        )
    seed, edges = draw_seed(random_state), _edges(n_samples, n_chunks, first_row)
    calls = [(seed, start, stop) for start, stop in pairwise(edges)]
    name, meta = f"clicks-{seed:x}x{first_row}x{n_samples}x{n_chunks}", np.empty((0, 0), np.float32)
    return labelled_arrays(name, _clicks_chunk, calls, np.diff(edges), _COUNTS + _RATES, meta)


def make_ratings(
    n_samples: int,
    n_users: int = 100_000,
    n_items: int = 20_000,
    *,
    n_chunks: int | None = None,
    first_row: int = 0,
    random_state: Any = 0,
) -> Any:
    """Generate a lazy Dask DataFrame of ``user``, ``item``, ``rating`` and ``time``.

    A row is a draw, so a pair may repeat. The busiest 1% of the users have a tenth of the draws,
    and of the items over a fifth. Half of a user's draws fall in a favourite one of 16 genres.
    Ratings, from 1 to 5, come from biases, four planted factors and noise. ``time`` is the row's
    number. Chunks have 500,000 rows unless ``n_chunks`` is given. See :func:`make_wide` for the
    rest.

    Examples
    --------
    >>> table = make_ratings(1000, 50, 20).compute()
    >>> table.shape, table["item"].nunique()
    ((1000, 4), 20)
    """
    sizes = {"n_samples": n_samples, "n_users": n_users, "n_items": n_items}
    make = functools.partial(_ratings_chunk, draw_seed(random_state), n_users, n_items)
    return _lazy_frame(make, sizes, n_chunks, first_row)


def make_web(
    n_edges: int, n_vertices: int = 1_000_000, *, n_chunks: int | None = None, random_state: Any = 0
) -> Any:
    """Generate a lazy Dask DataFrame of links, with the ids of their ``source`` and ``target``.

    The busiest 1% of the vertices send a tenth of the links, and another 1% receive over a fifth.
    Ids are shuffled, so neighbours' are unrelated. Chunks have 500,000 rows by default.

    Examples
    --------
    >>> make_web(1000, 50).compute().shape
    (1000, 2)
    """
    make = functools.partial(_web_chunk, draw_seed(random_state), n_vertices)
    return _lazy_frame(make, {"n_edges": n_edges, "n_vertices": n_vertices}, n_chunks, 0)


def _lazy_frame(make: Any, sizes: dict[str, int], n_chunks: int | None, first_row: int) -> Any:
    """``make(start, stop)`` returns some rows. The first of the ``sizes`` is how many there are."""
    import dask.dataframe as dd

    n_rows = next(iter(sizes.values()))
    n_chunks = math.ceil(n_rows / _FRAME_CHUNK_ROWS) if n_chunks is None else n_chunks
    for name, size in {**sizes, "n_chunks": n_chunks, "first_row + 1": first_row + 1}.items():
        if size < 1:
            raise ValueError(f"{name} must be 1 or more, and is {size}.")
    edges = _edges(n_rows, n_chunks, first_row)
    divisions = [*edges[:-1], edges[-1] - 1]
    return dd.from_map(make, edges[:-1], edges[1:], meta=make(0, 0), divisions=divisions)


def _web_chunk(seed: int, n_vertices: int, start: int, stop: int) -> Any:
    import pandas as pd

    ends = np.empty((2, stop - start), np.int64)
    _draw_links(seed, start, n_vertices, ends)
    return pd.DataFrame(
        {"source": ends[0], "target": ends[1]}, pd.RangeIndex(start, stop), copy=False
    )


@kernel("ends")
def _draw_links(seed: int, start: int, n_vertices: int, ends: np.ndarray) -> None:
    half = max(1, math.ceil(math.log2(n_vertices) / 2))
    mask = (1 << half) - 1
    for row in range(ends.shape[1]):
        for end in range(2):
            vertex = np.int64(n_vertices * uniform(mix(seed, end), start + row) ** (2 + end))
            while True:  # a Feistel network shuffles a power of two, so walk on to an id in range
                for stage in range(4):
                    noise = np.int64(mix(mix(seed, 2 + 4 * end + stage), vertex & mask)) & mask
                    vertex = (vertex & mask) << half | (vertex >> half) ^ noise
                if vertex < n_vertices:
                    break
            ends[end, row] = vertex


def _ratings_chunk(seed: int, n_users: int, n_items: int, start: int, stop: int) -> Any:
    import pandas as pd

    ranks, ratings = np.empty((2, stop - start), np.int64), np.empty(stop - start, np.float32)
    _draw_ratings(seed, start, n_users, n_items, _normal_quantiles(), ranks, ratings)
    users, items = (own * _stride(n) % n for own, n in zip(ranks, (n_users, n_items), strict=True))
    columns = {"user": users, "item": items, "rating": ratings, "time": np.arange(start, stop)}
    return pd.DataFrame(columns, pd.RangeIndex(start, stop), copy=False)


@kernel("ranks", "ratings")
def _draw_ratings(
    seed: int,
    start: int,
    n_users: int,
    n_items: int,
    normal: np.ndarray,
    ranks: np.ndarray,
    ratings: np.ndarray,
) -> None:
    for row in range(len(ratings)):
        key = mix(mix(seed, 1), start + row)
        user, item = int(n_users * uniform(key, 0) ** 2), int(n_items * uniform(key, 1) ** 3)
        if uniform(key, 2) < 0.5:
            item = (item - item % _GENRES + user % _GENRES) % n_items
        a, b = mix(mix(seed, 2), user), mix(mix(seed, 3), item)
        value = 3.4 + 0.4 * (
            _normal(normal, a, 0) + _normal(normal, b, 0) + _normal(normal, key, 3)
        )
        for k in range(1, 5):
            value += 0.35 * _normal(normal, a, k) * _normal(normal, b, k)
        ranks[0, row], ranks[1, row], ratings[row] = user, item, min(5, max(1, round(value)))


@helper
def _normal(quantiles: np.ndarray, key: Any, counter: int) -> float:
    return quantiles[int(uniform(key, counter) * _LEVELS)]


def _stride(n: int) -> int:
    """Return a step that scatters ranks over ``n`` places, and visits each once."""
    stride = int(n * 0.6180339887) | 1
    while math.gcd(stride, n) != 1:
        stride += 1
    return stride


def _edges(n_samples: int, n_chunks: int, first_row: int) -> list[int]:
    n_chunks = min(n_chunks, n_samples)
    return [first_row + n_samples * i // n_chunks for i in range(n_chunks + 1)]


def _clicks_chunk(seed: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = np.empty((stop - start, _COUNTS + _RATES), np.float32), np.empty(stop - start)
    _draw_clicks(seed, start, _log_normal_counts(), X, y)
    return X, y


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """Return evenly spaced quantiles, as looking one up is far quicker than drawing it."""
    return ndtri((np.arange(_LEVELS) + 0.5) / _LEVELS)


@functools.cache
def _log_normal_counts() -> np.ndarray:
    return np.floor(np.exp(1.5 + 2 * _normal_quantiles())).astype(np.float32)


@kernel("X", "y")
def _draw_clicks(seed: int, start: int, counts: np.ndarray, X: np.ndarray, y: np.ndarray) -> None:
    slopes, rows_key = np.empty(X.shape[1]), mix(seed, 1)
    for column in range(len(slopes)):
        slopes[column] = _planted_weight(mix(seed, 0), column)
    for row in range(len(X)):
        key, x, margin = mix(rows_key, start + row), X[row], -2.1
        for column in range(len(slopes)):
            share = uniform(key, column)
            x[column] = counts[int(share * _LEVELS)] if column < _COUNTS else share * share
            margin += slopes[column] * (share - 0.5)
        margin += 0.9 * (x[0] > 10) * (x[1] < 3) + 1.2 * (x[2] > 4) * x[13] + 3 * x[14] * x[15]
        margin += 0.5 * math.sin(9 * x[16]) - 0.8 * ((x[17] > 0.3) != (x[18] > 0.2)) + 0.1
        y[row] = uniform(key, len(slopes)) * (1 + math.exp(-margin)) < 1


def _wide_chunk(seed: int, start: int, stop: int, n_features: int) -> tuple[Any, np.ndarray]:
    indptr, indices, labels = _draw_rows(seed, start, stop, n_features, _stride(n_features))
    data = np.ones(len(indices), np.float32)
    return Matrix(indptr, indices, data, n_features).to_gcxs(), labels


@helper
def _planted_weight(key: Any, column: int) -> float:
    radius = math.sqrt(-2 * math.log(uniform(key, 2 * column)))
    return _WEIGHT_SPREAD * radius * math.cos(2 * math.pi * uniform(key, 2 * column + 1))


@kernel()
def _draw_rows(
    seed: int, start: int, stop: int, n_features: int, stride: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    indptr = np.zeros(stop - start + 1, np.int64)
    indices = np.empty((stop - start) * _DRAWS, np.int32)
    labels = np.empty(stop - start)
    drawn = np.empty(_DRAWS, np.int64)
    model_key, rows_key = mix(seed, 0), mix(seed, 1)
    log_width, filled = math.log(n_features + 1), 0
    for row in range(stop - start):
        key = mix(rows_key, start + row)
        for draw in range(_DRAWS):
            column = int(math.exp(uniform(key, draw) * log_width)) * stride % n_features
            at = draw
            while at > 0 and drawn[at - 1] > column:
                drawn[at] = drawn[at - 1]
                at -= 1
            drawn[at] = column
        margin = 0.0
        for draw in range(_DRAWS):
            if draw == 0 or drawn[draw] != drawn[draw - 1]:
                indices[filled] = drawn[draw]
                filled += 1
                margin += _planted_weight(model_key, drawn[draw])
        indptr[row + 1] = filled
        labels[row] = uniform(key, _DRAWS) * (1 + math.exp(-margin)) < 1
    return indptr, indices[:filled].copy(), labels
