"""Read LIBSVM files in parallel."""

from __future__ import annotations

import uuid
import warnings
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from dasktrain.inputs.collections import AMBIGUOUS_TAG, index_base_tag, labelled_arrays, sparse_meta
from dasktrain.io import svmlight_parser as parser
from dasktrain.io.files import MAX_LINE_BYTES, Block, Paths, cut_blocks, find_files, parse_blocksize
from dasktrain.io.lines import LineError, survey_blocks
from dasktrain.matrix import MAX_COLUMNS, Matrix

if TYPE_CHECKING:
    import dask.array as da


def read_svmlight(
    path: Paths,
    n_features: int | None = None,
    zero_based: bool | str = "auto",
    *,
    drop_extra: bool = False,
    dtype: Any = np.float64,
    blocksize: int | str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> tuple[da.Array, da.Array]:
    """Read LIBSVM (SVMlight) files as lazy Dask arrays.

    The files are checked at once, in parallel, so the arrays' chunk sizes are known and a
    malformed line is reported here. Their values are read when the arrays are computed.

    Parameters
    ----------
    path : str, path or a list of them
        A file, glob, directory or fsspec URL. Names ending in gz, bz2 or xz are decompressed.
    n_features : int, optional
        The number of columns. By default, as many as the highest index needs.
    zero_based : bool or "auto"
        Whether the first column's index is 0 or 1. "auto" says 0 if any line uses index 0.
    drop_extra : bool
        Leave out values that lie outside the columns, as is right for a test file that mentions
        features that the training file did not. By default they are an error.
    dtype : numpy.float64 or numpy.float32
        The type of the values of ``X``.
    blocksize : int or str, optional
        The text in each chunk, in bytes or as in "16 MiB".
    storage_options : dict, optional
        Passed to the fsspec filesystem.

    Returns
    -------
    X : dask.array.Array of ``sparse.GCXS`` chunks
    y : dask.array.Array of float64

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "rows.svm")
    ...     _ = path.write_text("+1 1:0.5 3:2\\n-1 2:1\\n")
    ...     X, y = read_svmlight(path)
    ...     X.compute().todense().tolist(), y.compute().tolist()
    ([[0.5, 0.0, 2.0], [0.0, 1.0, 0.0]], [1.0, -1.0])
    """
    _check_options(n_features, zero_based, dtype)
    block_bytes = parse_blocksize(blocksize)
    files = find_files(path, storage_options)
    blocks = cut_blocks(files, block_bytes)
    source = str(files[0]) + f" (with {len(files) - 1} more files)" * (len(files) > 1)
    surveys = survey_blocks(_survey_block, blocks)
    filled = [
        (block, survey) for block, survey in zip(blocks, surveys, strict=True) if survey.n_rows
    ]
    if not filled:
        raise ValueError(f"{source} has no rows.")
    lowest, highest = min(s.lowest for s in surveys), max(s.highest for s in surveys)
    base = int(lowest > 0) if zero_based == "auto" else int(not zero_based)
    width = max(1, highest - base + 1) if n_features is None else int(n_features)
    if lowest < base:
        problem = f"{source} uses index 0, but is being read as a 1-based file."
        if not drop_extra:
            raise ValueError(
                f"{problem} Pass zero_based=True or, to leave it out, drop_extra=True."
            )
        warnings.warn(
            f"{problem} That column is left out. If the file numbers all its columns lower than "
            "the training file does, read it as zero-based.",
            stacklevel=2,
        )
    if highest - base >= width and not drop_extra:
        raise ValueError(
            f"{source} uses index {highest}, so it has {highest - base + 1} columns, but "
            f"n_features={width}. Raise it or, to leave the others out, pass drop_extra=True."
        )
    is_ambiguous = zero_based == "auto" and base == 1 and highest < width
    tag = index_base_tag(base, zero_based == "auto") + AMBIGUOUS_TAG * is_ambiguous
    name = f"{tag}-{uuid.uuid4().hex}"
    calls = [(block, survey, base, width, dtype) for block, survey in filled]
    lengths = [survey.n_rows for _, survey in filled]
    return labelled_arrays(name, _read, calls, lengths, width, sparse_meta(dtype))


def _check_options(n_features: Any, zero_based: Any, dtype: Any) -> None:
    if n_features is not None and not (
        isinstance(n_features, Integral) and 1 <= int(n_features) <= MAX_COLUMNS
    ):
        raise ValueError(f"n_features must be from 1 to {MAX_COLUMNS:,}, not {n_features!r}.")
    if zero_based not in (True, False, "auto"):
        raise ValueError(f"zero_based must be True, False or 'auto', not {zero_based!r}.")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")


def _survey_block(block: Block) -> parser.Survey:
    survey = parser.survey(block.read(check_limit=False), MAX_LINE_BYTES)
    if survey.problem:
        raise LineError(survey.n_lines, survey.problem)
    return survey


def _read(
    block: Block, survey: parser.Survey, base: int, width: int, dtype: Any
) -> tuple[Any, np.ndarray]:
    parsed = parser.parse(block.read(), survey)
    if parsed is None:
        raise ValueError(f"{block.file} has changed since read_svmlight was called.")
    labels, indptr, indices, values = parsed
    indices -= base
    if survey.lowest < base or survey.highest - base >= width:
        kept = np.flatnonzero((indices >= 0) & (indices < width))
        indptr, indices, values = np.searchsorted(kept, indptr), indices[kept], values[kept]
    return Matrix(indptr, indices, values.astype(dtype, copy=False), width).to_gcxs(), labels
