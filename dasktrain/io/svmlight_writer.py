"""Write LIBSVM files."""

from __future__ import annotations

import os
from itertools import pairwise
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask import is_dask_collection

from dasktrain.atomic import atomic_file, open_compressed, split_compression
from dasktrain.inputs.chunks import as_numbers
from dasktrain.inputs.collections import compute_in_order, count_rows, find_index_base, row_blocks
from dasktrain.inputs.features import Features, as_vector
from dasktrain.matrix import Matrix
from dasktrain.row_ranges import overlaps

_VALUES_AT_ONCE = 2**20


def write_svmlight(
    X: Any, y: Any, path: str | os.PathLike[str], *, zero_based: bool | None = None
) -> None:
    """Write rows in the LIBSVM format, with every number spelt so that it reads back exactly.

    Parameters
    ----------
    X : array, sparse matrix or DataFrame, in memory or in Dask
    y : array or Series of numbers
    path : path or URL
        One file, which is replaced only once it is complete. A name ending in gz, bz2 or xz is
        compressed. The chunks are formatted in parallel, a few at a time.
    zero_based : bool, optional
        Whether the first column's index is 0. By default it is that of the LIBSVM file that ``X``
        was read from, so that columns keep their numbers, and otherwise 1.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "rows.svm")
    ...     write_svmlight([[0.5, 0, 2], [0, 0, 0]], [1, -1], path)
    ...     path.read_text()
    '1 1:0.5 3:2\\n-1\\n'
    """
    features, y = Features.of(X), as_vector(y, "y")
    blocks, lengths = _blocks(features.data)
    labels, label_lengths = _blocks(y)
    if sum(lengths) != sum(label_lengths):
        raise ValueError(
            "The inputs have inconsistent numbers of rows: "
            f"X has {sum(lengths):,}, y has {sum(label_lengths):,}."
        )
    source = find_index_base(X)
    base = source[0] if source and zero_based is None else int(not zero_based)
    convert = features.converter()
    slices = overlaps(label_lengths, pairwise(np.cumsum([0, *lengths]).tolist()))
    texts = [
        dask.delayed(_format_block)(convert, block, [(labels[i], rows) for i, rows in parts], base)
        for block, parts, length in zip(blocks, slices, lengths, strict=True)
        if length
    ]
    local = not (is_dask_collection(features.data) or is_dask_collection(y))
    compression = split_compression(os.fspath(path))[1]
    with atomic_file(path) as file, open_compressed(file, compression) as stream:
        for pieces in compute_in_order(texts, local=local):
            stream.writelines(pieces)


def _blocks(data: Any) -> tuple[list[Any], list[int]]:
    if is_dask_collection(data):
        return row_blocks(data)
    return [dask.delayed(data, traverse=False)], [count_rows(data)]


def _format_block(convert: Any, chunk: Any, labels: list[Any], base: int) -> list[bytes]:
    X = convert(chunk)
    y = np.concatenate([_as_labels(getattr(part, "iloc", part)[rows]) for part, rows in labels])
    if len(X) != len(y):
        raise ValueError(
            "The input came out different when it was computed again. Seed or store it."
        )
    cuts = np.searchsorted(X.indptr, np.arange(0, len(X.data), _VALUES_AT_ONCE))
    edges = np.union1d(cuts, [0, len(X)]).tolist()
    return [_format(X[a:b].to_sparse(), y[a:b], base) for a, b in pairwise(edges)]


def _as_labels(chunk: Any) -> np.ndarray:
    labels = as_numbers(chunk, "y")
    if np.asarray(chunk).dtype.kind in "iu" and (np.abs(labels) >= 2**53).any():
        raise ValueError("y has integers past 2**53, which the format's floats would round.")
    return labels


def _format(X: Matrix, y: np.ndarray, base: int) -> bytes:
    assert X.indices is not None

    def text(values: Any) -> Any:
        return (pa.array if isinstance(values, np.ndarray) else pa.scalar)(values).cast(
            pa.large_string()
        )

    def joined(*parts: Any) -> Any:
        return pc.binary_join_element_wise(*parts, text(""))

    pairs = joined(text(" "), text(X.indices + base), text(":"), text(X.data))
    rows = pc.binary_join(pa.LargeListArray.from_arrays(X.indptr, pairs), text(""))
    lines = joined(text(y), rows, text("\n"))
    output = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), text(""))
    return output[0].as_buffer().to_pybytes()
