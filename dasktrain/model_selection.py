"""Splitting rows into training and test sets."""

from __future__ import annotations

import math
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask import is_dask_collection
from dask.task_spec import List, Task

from dasktrain._random import draw_seed
from dasktrain.hashing import digest
from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.collections import count_rows, find_index_base, index_base_tag
from dasktrain.runtime.chunk_map import add_layer
from dasktrain.runtime.dask_compat import unpack_frames
from dasktrain.runtime.fixed_chunks import FixedChunks, fix_chunks
from dasktrain.runtime.row_order import require_same_row_order

# Rows are drawn within fixed runs of this many, so a chunk needs only the runs that it overlaps.
_RUN_ROWS = 2**16
# A chunk's digest covers this many evenly spaced rows, so that it costs little beside the read.
_DIGEST_ROWS = 1024


def train_test_split(
    *arrays: Any, test_size: float = 0.25, random_state: Any = None, shuffle: bool = True
) -> list[Any]:
    """Split arrays, sparse matrices, frames or Arrow and Polars tables into training and test rows.

    Rows keep their order and stay in their chunks, so nothing moves between workers. One seed
    picks the same rows however the inputs are chunked. Dask input gives lazy output; if Dask does
    not know its chunk sizes, they are counted first. The parts are disjoint, complete and aligned
    in every compute, also after a merge, a shuffle or a sort.

    Parameters
    ----------
    *arrays
        Inputs with the same number of rows.
    test_size : float or int
        The fraction of the rows to test on, rounded up, or their number.
    random_state : int, optional
        With None the split is random, and still the same each time that it is computed.
    shuffle : bool
        If False, the test rows are the last ones.

    Returns
    -------
    list
        The training part and then the test part of each input.

    Examples
    --------
    >>> import dasktrain as dt
    >>> X, X_test, y, y_test = train_test_split(*dt.make_wide(1000, 50), test_size=0.2)
    >>> X.shape, y_test.shape
    ((800, 50), (200,))
    """
    if not arrays:
        raise ValueError("train_test_split needs at least one array.")
    lazy = {index: data for index, data in enumerate(arrays) if is_dask_collection(data)}
    fixed = fix_chunks(list(lazy.values()), _digest_rows) if lazy else []
    chunks = dict(zip(lazy, fixed, strict=True))
    counts = [sum(chunks[i].lengths) if i in lazy else count_rows(a) for i, a in enumerate(arrays)]
    if len(set(counts)) > 1:
        raise ValueError(f"The inputs have inconsistent numbers of rows: {counts}.")
    require_same_row_order(
        arrays, [chunks[i].lengths if i in lazy else [] for i in range(len(arrays))]
    )
    seed = draw_seed(random_state) if shuffle else None
    split = _Split(counts[0], _count_test_rows(test_size, counts[0]), seed)
    train, test = (_take_parts(arrays, chunks, split, is_test) for is_test in (False, True))
    return [parts[index] for index in range(len(arrays)) for parts in (train, test)]


def _count_test_rows(test_size: Any, n_rows: int) -> int:
    n_test = 0
    if isinstance(test_size, Integral):
        n_test = int(test_size)
    elif isinstance(test_size, Real) and 0 < float(test_size) < 1:
        n_test = math.ceil(float(test_size) * n_rows)
    if not 0 < n_test < n_rows:
        raise ValueError(
            f"test_size={test_size!r} must be a float in (0, 1) or an integer row count, and leave "
            f"at least one of the {n_rows:,} rows on each side."
        )
    return n_test


@dataclass(frozen=True)
class _Split:
    n_rows: int
    n_test: int
    seed: int | None

    def _run(self, run: int) -> np.ndarray:
        start, stop = run * _RUN_ROWS, min((run + 1) * _RUN_ROWS, self.n_rows)
        quota = self._quota_before(stop) - self._quota_before(start)
        if self.seed is None:
            return np.arange(start, stop) >= stop - quota
        return np.random.default_rng([self.seed, run]).permutation(stop - start) < quota

    def _quota_before(self, row: int) -> int:
        if self.seed is None:
            return max(0, row - (self.n_rows - self.n_test))
        return self.n_test * row // self.n_rows

    def count_before(self, row: int) -> int:
        """Return the number of test rows before a row."""
        run, inside = divmod(row, _RUN_ROWS)
        return self._quota_before(row - inside) + (
            int(self._run(run)[:inside].sum()) if inside else 0
        )

    def mask(self, start: int, stop: int) -> np.ndarray:
        """Say which of a range of rows are test rows."""
        runs = map(self._run, range(start // _RUN_ROWS, -(-stop // _RUN_ROWS)))
        return np.concatenate([np.empty(0, bool), *runs])[start % _RUN_ROWS :][: stop - start]


def _take_parts(
    arrays: Sequence[Any], chunks: dict[int, FixedChunks], split: _Split, is_test: bool
) -> dict[int, Any]:
    """Return one side of the split of each input, by its index in ``arrays``."""
    parts, frame_groups = {}, defaultdict(list)
    for index, data in enumerate(arrays):
        if index not in chunks:
            parts[index] = _take_side(data, split, 0, split.n_rows, is_test)
        elif isinstance(data, da.Array):
            parts[index] = _take_array(data, chunks[index], split, is_test)
        else:
            index_type = getattr(data, "index", data).dtype, getattr(data, "index", data).name
            frame_groups[tuple(chunks[index].lengths), data.divisions, index_type].append(index)
    # Frames that are partitioned alike share one root, or Dask would join them on the index.
    for group in frame_groups.values():
        name = f"dasktrain-{'test' if is_test else 'train'}-{uuid.uuid4().hex}"
        rows = zip(*(_build_tasks(chunks[index], split, is_test) for index in group), strict=True)
        tasks = {(name, i): Task((name, i), tuple, List(*row)) for i, row in enumerate(rows)}
        graph = add_layer(chunks[group[0]].graph, name, tasks)
        frames = unpack_frames(graph, name, [arrays[index] for index in group])
        parts.update(zip(group, frames, strict=True))
    return parts


def _take_array(data: da.Array, chunks: FixedChunks, split: _Split, is_test: bool) -> da.Array:
    base = find_index_base(data)
    tag = index_base_tag(*base) if base else "rows"
    name = f"{'test' if is_test else 'train'}-{tag}-{uuid.uuid4().hex}"
    keys = [(name, i, *[0] * (data.ndim - 1)) for i in range(len(chunks.refs))]
    pairs = zip(keys, _build_tasks(chunks, split, is_test), strict=True)
    graph = add_layer(chunks.graph, name, {k: task.substitute({}, key=k) for k, task in pairs})
    n_test = np.diff([split.count_before(row) for row in accumulate(chunks.lengths, initial=0)])
    lengths = tuple((n_test if is_test else chunks.lengths - n_test).tolist())
    return da.Array(graph, name, (lengths, *((n,) for n in data.shape[1:])), meta=data)


def _build_tasks(chunks: FixedChunks, split: _Split, is_test: bool) -> list[Task]:
    pairs = zip(chunks.refs, pairwise(accumulate(chunks.lengths, initial=0)), strict=True)
    return [Task(None, _take_side, ref, split, *span, is_test) for ref, span in pairs]


def _take_side(chunk: Any, split: _Split, start: int, stop: int, is_test: bool) -> Any:
    return _take_rows(chunk, np.flatnonzero(split.mask(start, stop) == is_test))


def _take_rows(chunk: Any, rows: np.ndarray) -> Any:
    if hasattr(chunk, "iloc"):
        return chunk.iloc[rows]
    if isinstance(chunk, list | tuple | range):
        return [chunk[row] for row in rows]
    if is_from(chunk, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return chunk.take(rows)
    if is_from(chunk, "sparse", "GCXS", "COO") and chunk.ndim == 2 and chunk.fill_value == 0:
        # SciPy selects rows many times faster, and has nothing to compile.
        return type(chunk).from_scipy_sparse(chunk.to_scipy_sparse().tocsr()[rows])
    return chunk.tocsr()[rows] if scipy.sparse.issparse(chunk) else chunk[rows]


def _digest_rows(chunk: Any) -> str:
    """Return a digest of evenly spaced rows, which changes if the chunk is reordered."""
    row_count = count_rows(chunk)
    sample = _take_rows(chunk, np.arange(0, row_count, row_count // _DIGEST_ROWS + 1))
    if scipy.sparse.issparse(sample) or is_from(sample, "sparse", "SparseArray"):
        sample = sample.asformat("coo")
        return digest(tuple(map(_digest_values, (*sample.coords, sample.data))))
    if is_from(sample, "pandas", "DataFrame"):
        return digest(tuple(_digest_values(column) for _, column in sample.items()))
    return _digest_values(sample)


def _digest_values(values: Any) -> str:
    array = np.asarray(values)
    if array.dtype.kind in "OT":  # the repr of any other object may hold its address
        return digest([v if isinstance(v, str | bytes | int) else None for v in array.flat])
    if array.dtype.kind == "f":  # the last bits of a parallel sum vary between computes
        array = np.array(np.frexp(array), np.float32)
    return digest(array)
