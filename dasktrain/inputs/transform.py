"""What transformers do to rows: lazily to Dask input, and at once to the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from dask import is_dask_collection

from dasktrain.inputs.collections import sparse_meta
from dasktrain.matrix import Matrix
from dasktrain.runtime import map_chunks
from dasktrain.runtime.dask_compat import split_into_blocks
from dasktrain.sums import add

_FAN_IN = 8


def map_to_sparse(make: Callable[[Any], Matrix], X: Any, n_columns: int, dtype: Any) -> Any:
    """Return ``make`` of the rows of ``X``: a SciPy matrix, or a Dask array of sparse chunks."""
    if not is_dask_collection(X):
        rows = make(X)
        buffers = (rows.data, rows.indices, rows.indptr)
        # The input's own indices may have come through, and SciPy changes them in place.
        shared = scipy.sparse.issparse(X) or hasattr(X, "indices")
        return scipy.sparse.csr_matrix(buffers, (len(rows), n_columns), copy=shared)
    return map_chunks(functools.partial(_make_chunk, make), X, meta=sparse_meta(dtype, n_columns))


def map_to_dense(make: Callable[[Any], np.ndarray], X: Any, n_columns: int, dtype: Any) -> Any:
    """As ``map_to_sparse``, for arrays."""
    if not is_dask_collection(X):
        return make(X)
    return map_chunks(make, X, meta=np.empty((0, n_columns), dtype))


def _make_chunk(make: Callable[[Any], Matrix], chunk: Any) -> Any:
    return make(chunk).to_gcxs()


def add_over_chunks(count: Callable[[Any], Any], X: Any) -> Any:
    """Return the sum of ``count`` over the chunks of ``X``, which are dropped as they are used."""
    if not is_dask_collection(X):
        return count(X)
    blocks = split_into_blocks(X)
    blocks = blocks.tolist() if isinstance(X, da.Array) else blocks
    sums = [dask.delayed(count)(b[0] if isinstance(b, list) and len(b) == 1 else b) for b in blocks]
    while len(sums) > 1:
        sums = [dask.delayed(add)(sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
    return sums[0].compute()
