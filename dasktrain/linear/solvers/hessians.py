"""The workers' half of Newton's method: a shard's Hessian, and its products.

A Hessian has a row and a column for each entry of a flattened point.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dasktrain._jit import kernel, unsigned
from dasktrain.linear import blocks
from dasktrain.linear.blocks import Block
from dasktrain.linear.subsets import sample_rows
from dasktrain.losses import Curvature, Loss
from dasktrain.sampling import Sampler

# Rows are made dense for BLAS if over this share of their values is stored, so many at a time.
_DENSE_SHARE, _BUFFER_VALUES = 0.15, 2**17


def curvature_of(block: Block, loss: Loss, weights: np.ndarray, intercept: np.ndarray) -> Curvature:
    raw = blocks.raw_prediction(block, weights, intercept)
    return loss.curvature(raw, block.target, block.weight)


def draw(block: Block, sample: Sampler) -> list[Block]:
    return [drawn] if len((drawn := sample_rows(block, sample)).X) else []


def hessian(
    block: Block,
    loss: Loss,
    weights: np.ndarray,
    intercept: np.ndarray,
    centre: np.ndarray,
    sample: Sampler | None,
) -> np.ndarray:
    """Return the Hessian of all the rows or of a sample, for the columns less their ``centre``.

    Each value is centred before it is multiplied. Correcting the products afterwards would lose
    all the digits of a column such as a timestamp.
    """
    block = sample_rows(block, sample)
    curvature = curvature_of(block, loss, weights, intercept)
    size, n_outputs = len(weights) + 1, weights.shape[1]
    total = np.zeros((size, n_outputs, size, n_outputs))
    for k in range(n_outputs):
        for other in range(k, n_outputs):
            if (second := curvature.between(k, other)) is not None:
                gram = _gram(block, np.abs(second), centre)
                total[:, k, :, other] = total[:, other, :, k] = gram if k == other else -gram
    return total.reshape(size * n_outputs, -1)


def _gram(block: Block, weight: np.ndarray, centre: np.ndarray) -> np.ndarray:
    X, size = block.X, len(centre) + 1
    gram = np.zeros((size, size))
    if len(X.data) <= _DENSE_SHARE * len(X) * size:
        X = X.to_sparse()
        _add_outer_products(X.indptr, X.indices, X.data, block.columns, centre, weight, gram)
        return gram + gram.T - np.diag(gram.diagonal())
    buffer = np.empty((min(len(X), max(4 * size, _BUFFER_VALUES // size)), size))
    for first in range(0, len(X), len(buffer)):
        args = (X.indptr[first : first + len(buffer) + 1], X.indices, X.data, block.columns)
        rows = buffer[: _fill_rows(*args, centre, weight[first:], buffer)]
        gram += rows.T @ rows
    return gram


def measure_directions(
    block: Block, loss: Loss, weights: np.ndarray, intercept: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``H @ V`` and ``V.T @ H @ V``, for a stack of points ``V``.

    They are taken from the rows, so they hold where ``H`` itself has rounded to nothing.
    """
    n_directions = directions.shape[2]
    products, inner = np.zeros(directions.shape), np.zeros((n_directions, n_directions))
    own = directions[block.columns].reshape(len(block.columns), directions[0].size)
    for part in block.pieces(max(1, 8 * _BUFFER_VALUES // directions[0].size)):
        change = part.X.dot(own).reshape(-1, *directions.shape[1:]) + directions[-1]
        bent = curvature_of(part, loss, weights, intercept).times(change)
        product = part.X.transpose_dot(bent.reshape(len(bent), -1))
        products[block.columns] += product.reshape(-1, *directions.shape[1:])
        products[-1] += bent.sum(axis=0)
        inner += change.reshape(-1, n_directions).T @ bent.reshape(-1, n_directions)
    return products, inner


def compute_curvature(
    loss: Loss, block: Block, weights: np.ndarray, intercept: np.ndarray
) -> tuple[Curvature, np.ndarray, np.ndarray]:
    """Return the rows' curvature, and the Hessian's diagonal for the weights and the intercept.

    ``weights`` has a row for each of the block's columns.
    """
    curvature = loss.curvature(block.X.dot(weights) + intercept, block.target, block.weight)
    seconds: Any = np.array([curvature.between(k, k) for k in range(weights.shape[1])])
    diagonal = np.stack([block.X.sums_of_squares(second) for second in seconds], axis=1)
    return curvature, diagonal, seconds.sum(axis=1)


def multiply_hessian(
    block: Block, weights: np.ndarray, intercept: np.ndarray, curvature: Curvature
) -> tuple[None, np.ndarray, np.ndarray]:
    """Return the Hessian's product with a direction, for the weights and the intercept."""
    product = curvature.times((block.X.dot(weights) + intercept)[:, :, None])[:, :, 0]
    return None, block.X.transpose_dot(product), product.sum(axis=0)


@kernel("rows")
def _fill_rows(
    indptr: np.ndarray,
    indices: Any,
    data: np.ndarray,
    columns: np.ndarray,
    centre: np.ndarray,
    weight: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Write the rows of non-zero weight, centred, with a 1, times its root. Return their count."""
    width, filled = len(centre), 0
    for row in range(len(indptr) - 1):
        if weight[row] == 0:
            continue
        root, start, out = np.sqrt(weight[row]), indptr[row], rows[filled]
        if indices is None and len(columns) == width:
            for j in range(width):
                out[j] = (data[unsigned(start + j)] - centre[j]) * root
        else:
            for j in range(width):
                out[j] = -centre[j] * root
            for at in range(start, indptr[row + 1]):
                j = columns[at - start if indices is None else indices[at]]
                out[j] = (data[at] - centre[j]) * root
        out[width] = root
        filled += 1
    return filled


@kernel("gram")
def _add_outer_products(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    columns: np.ndarray,
    centre: np.ndarray,
    weight: np.ndarray,
    gram: np.ndarray,
) -> None:
    """Add each pair of a row's values once, on either side of the diagonal."""
    width, centred = len(centre), np.flatnonzero(centre)
    slots, values = np.full(width, -1), np.empty(width + 1)
    slots[centred] = np.arange(len(centred))
    where = np.empty(width + 1, np.int64)
    where[: len(centred)], where[len(centred)] = centred, width
    for row in range(len(indptr) - 1):
        if weight[row] == 0:
            continue
        for slot in range(len(centred)):
            values[slot] = -centre[centred[slot]]
        values[len(centred)], count = 1.0, len(centred) + 1
        for at in range(indptr[row], indptr[row + 1]):
            j = columns[indices[at]]
            if slots[j] >= 0:
                values[slots[j]] += data[at]
            else:
                where[count], values[count] = j, data[at]
                count += 1
        for a in range(count):
            line, scaled = gram[where[a]], weight[row] * values[a]
            for b in range(a, count):
                line[unsigned(where[unsigned(b)])] += scaled * values[unsigned(b)]
