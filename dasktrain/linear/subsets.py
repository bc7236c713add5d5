"""Sample a linked block's rows, and select and centre its columns. These run on the workers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from dasktrain.linear.blocks import Block
from dasktrain.matrix import Matrix
from dasktrain.sampling import Sampler
from dasktrain.sums import spread_rows

_CHUNK_VALUES = 2**19


def to_scipy(X: Matrix) -> Any:
    """Return a 2-D array for dense rows, or else a CSR array."""
    if X.indices is None:
        return X.data.reshape(len(X), X.n_columns)
    return scipy.sparse.csr_array((X.data, X.indices, X.indptr), (len(X), X.n_columns))


def from_scipy(rows: Any) -> Matrix:
    """The inverse of ``to_scipy``. It sorts the indices of sparse ``rows`` in place."""
    if isinstance(rows, np.ndarray):
        return Matrix.from_dense(rows)
    rows.sort_indices()
    indptr, indices = rows.indptr.astype(np.int64), rows.indices.astype(np.int32)
    return Matrix(indptr, indices, rows.data, rows.shape[1])


def sample_rows(block: Block, sampler: Sampler | None) -> Block:
    """Return a block's rows that are in a sample, weighted to stand for all. None takes all."""
    if sampler is None:
        return block
    block = block.take(sampler.draw(0, block.first_row, block.first_row + len(block.X))[0])
    return replace(block, weight=block.weight * (sampler.n_rows / sampler.batch_size))


def centre_block(block: Block, centred: np.ndarray, centre: np.ndarray) -> Block:
    """Return a float64 copy of a block, with ``centre`` taken from the columns ``centred``."""
    X, columns = block.X, np.union1d(block.columns, centred).astype(np.int32)
    where = np.searchsorted(columns, centred)
    if X.indices is None and len(columns) == X.n_columns:
        shifts = np.zeros(X.n_columns)
        shifts[where] = centre
        return replace(block, X=Matrix.from_dense(to_scipy(X) - shifts))
    X, shape = X.to_sparse(), (len(X), len(columns))
    indices = np.searchsorted(columns, block.columns)[X.indices]
    offsets = np.arange(len(X) + 1) * len(where)
    means = scipy.sparse.csr_array(
        (np.tile(centre, len(X)), np.tile(where, len(X)), offsets), shape
    )
    rows = scipy.sparse.csr_array((X.data, indices, X.indptr), shape) - means
    return replace(block, X=from_scipy(rows), columns=columns)


def iterate_columns(
    block: Block, columns: np.ndarray, centre: np.ndarray | None = None
) -> Iterator[Block]:
    """Yield chunks of rows with only the increasing ``columns``, less their ``centre``.

    The chunks' columns are numbered by their index in ``columns``.
    """
    local = np.flatnonzero(np.isin(block.columns, columns))
    indices = np.searchsorted(columns, block.columns[local]).astype(np.int32)
    centre = np.zeros(0) if centre is None else centre
    centred = np.flatnonzero(centre)
    row_size = len(block.X.data) // max(1, len(block.X)) + len(centred) + 1
    # SciPy's indexing also costs a pass over the block's columns, for each chunk.
    chunk_values = max(_CHUNK_VALUES, len(block.columns))
    for chunk in block.pieces(max(1, chunk_values // row_size)):
        X = chunk.X if len(local) == chunk.X.n_columns else from_scipy(to_scipy(chunk.X)[:, local])
        selected = replace(chunk, X=X, columns=indices)
        yield centre_block(selected, centred, centre[centred]) if len(centred) else selected


def sum_deviations(block: Block, columns: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return, for ``columns`` less their ``centre``, the weighted sums of squares and sums."""
    sums = np.zeros((len(columns), 2))
    for chunk in iterate_columns(block, columns, centre):
        moments = chunk.X.moments(chunk.weight, with_sums=True)
        sums += spread_rows(moments[:, 1:], chunk.columns, len(columns))
    return sums
