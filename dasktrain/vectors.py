"""Arithmetic on whole contiguous tables, taken as flat vectors.

On the CPU these are not BLAS, whose idle threads spin and so take cores from workers on the same
machine. They also take CuPy's arrays.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dasktrain._jit import kernel

# A kernel takes this many vectors in one pass, and keeps this many entries of each in the cache.
_GROUP_SIZE, _TILE_SIZE = 8, 1024


def dot(left: np.ndarray, right: np.ndarray) -> float:
    if isinstance(left, np.ndarray):
        return _dot(left, right)
    return float((left.reshape(-1) * right.reshape(-1)).sum())


def add_multiple(factor: float, source: np.ndarray, target: np.ndarray) -> None:
    if isinstance(target, np.ndarray):
        _add_multiple(factor, source, target)
    else:
        target += factor * source.reshape(target.shape)


def dot_each(vectors: Sequence[np.ndarray], other: np.ndarray) -> np.ndarray:
    """Return the dot product of each of ``vectors``, which have one dtype, with ``other``."""
    if not isinstance(other, np.ndarray):
        return np.array([dot(vector, other) for vector in vectors])
    products = np.zeros(len(vectors))
    for span, group in _iterate_groups(vectors):
        _add_products(group, other.reshape(-1), products[span])
    return products


def combine(
    scale: float,
    source: np.ndarray,
    factors: np.ndarray,
    vectors: Sequence[np.ndarray],
    out: np.ndarray,
) -> np.ndarray:
    """Set ``out``, which may be ``source``, to ``scale * source + sum(factors * vectors)``."""
    if not (isinstance(out, np.ndarray) and vectors):
        np.multiply(source, scale, out=out)
        for factor, vector in zip(factors.tolist(), vectors, strict=True):
            add_multiple(factor, vector, out)
        return out
    for span, group in _iterate_groups(vectors):
        _combine(scale, source.reshape(-1), factors[span], group, out.reshape(-1))
        scale, source = 1.0, out
    return out


def _iterate_groups(vectors: Sequence[np.ndarray]) -> Iterator[tuple[slice, tuple[Any, ...]]]:
    """Yield flat read-only vectors in tuples of one length, so that a kernel compiles once."""
    for start in range(0, len(vectors), _GROUP_SIZE):
        span = slice(start, start + _GROUP_SIZE)
        group = [vector.reshape(-1) for vector in vectors[span]]
        for view in group:
            view.setflags(write=False)
        yield span, tuple(group + group[:1] * (_GROUP_SIZE - len(group)))


@kernel("products")
def _add_products(group: Any, other: np.ndarray, products: np.ndarray) -> None:
    for start in range(0, len(other), _TILE_SIZE):
        tile = other[start : start + _TILE_SIZE]
        for k in range(len(products)):
            vector, total = group[k][start : start + _TILE_SIZE], 0.0
            for i in range(len(tile)):
                total += np.float64(vector[i]) * tile[i]
            products[k] += total


@kernel("out")
def _combine(
    scale: float, source: np.ndarray, factors: np.ndarray, group: Any, out: np.ndarray
) -> None:
    # A buffer cannot alias source or out, which lets every loop vectorise.
    buffer = np.empty(_TILE_SIZE)
    for start in range(0, len(out), _TILE_SIZE):
        tile, out_tile = source[start : start + _TILE_SIZE], out[start : start + _TILE_SIZE]
        for i in range(len(tile)):
            buffer[i] = scale * tile[i]
        for k in range(len(factors)):
            factor, vector = factors[k], group[k][start : start + _TILE_SIZE]
            for i in range(len(tile)):
                buffer[i] += factor * vector[i]
        for i in range(len(tile)):
            out_tile[i] = buffer[i]


@kernel()
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    a, b, total = left.reshape(-1), right.reshape(-1), 0.0
    for i in range(len(a)):
        total += np.float64(a[i]) * b[i]
    return total


@kernel("target")
def _add_multiple(factor: float, source: np.ndarray, target: np.ndarray) -> None:
    a, b = source.reshape(-1), target.reshape(-1)
    for i in range(len(a)):
        b[i] += factor * a[i]
