"""Check one chunk of a user's data and convert it to the form that kernels take.

This runs on the workers, so it keeps clear of scikit-learn, which is slow and large to import.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import scipy.sparse

from dasktrain._jit import kernel, unsigned
from dasktrain.matrix import MAX_COLUMNS, Matrix

MAX_CLASSES = 10_000


def is_from(value: Any, module: str, *names: str) -> bool:
    """Test for a library's classes without importing it: if it is not loaded, this is not one."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))


def as_matrix(
    chunk: Any, n_columns: int, columns: Sequence[Any] | None = None, *, finite: bool = True
) -> Matrix:
    """Convert features, never changing them in place. A frame's ``columns`` are taken by name."""
    if isinstance(chunk, list):
        chunk = _join_columns([_unwrap(part, None) for part in chunk])
    chunk = _unwrap(chunk, columns)
    if chunk.ndim != 2 or chunk.shape[1] != n_columns:
        raise ValueError(f"A chunk of X has shape {chunk.shape}, but X has {n_columns} columns.")
    if isinstance(chunk, np.ndarray):
        matrix = Matrix.from_dense(_as_floats(chunk, "X"))
    else:
        matrix = _from_sparse(chunk)
    if finite and not _is_finite(matrix.data):
        entry = int(np.isfinite(matrix.data).argmin())
        index = entry % n_columns if matrix.indices is None else int(matrix.indices[entry])
        label = index if columns is None else columns[index]
        _require_finite(matrix.data[entry : entry + 1], "X", f" in column {label!r}")
    return matrix


def require_width(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(f"X has {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _unwrap(chunk: Any, columns: Sequence[Any] | None) -> Any:
    """Return a NumPy array or a SciPy sparse matrix."""
    if scipy.sparse.issparse(chunk):
        return chunk
    if is_from(chunk, "sparse", "SparseArray"):
        return _from_pydata(chunk)
    if is_from(chunk, "pandas", "DataFrame"):
        return _from_frame(chunk if columns is None else select_columns(chunk, columns))
    return _unmasked(chunk, "X")


def _unmasked(chunk: Any, name: str) -> np.ndarray:
    if isinstance(chunk, np.ma.MaskedArray) and chunk.mask.any():
        raise ValueError(f"{name} has masked values. Fill them in, or drop their rows.")
    return np.asarray(chunk)


def select_columns(frame: Any, columns: Sequence[Any]) -> Any:
    return frame if list(frame.columns) == list(columns) else frame[list(columns)]


def _from_pydata(array: Any) -> Any:
    if array.fill_value != 0:
        raise ValueError(f"X has a fill value of {array.fill_value}; absent entries must mean 0.")
    if array.ndim != 2:
        raise ValueError(f"X must have 2 dimensions, but has shape {array.shape}.")
    if getattr(array, "compressed_axes", None) in ((0,), (1,)):
        kind = scipy.sparse.csc_array if array.compressed_axes[0] else scipy.sparse.csr_array
        indptr = array.indptr
        if array.indices.dtype == np.int32 and array.nnz < 2**31:
            indptr = indptr.astype(np.int32)  # or SciPy would widen, and so copy, the indices
        return kind((_as_floats(array.data, "X"), array.indices, indptr), shape=array.shape)
    array = array.asformat("coo")
    return scipy.sparse.coo_array((_as_floats(array.data, "X"), array.coords), shape=array.shape)


def require_numeric_columns(frame: Any) -> None:
    if others := [name for name, dtype in frame.dtypes.items() if not _is_numeric(dtype)]:
        raise ValueError(
            f"X has columns that are not numbers: {others[:10]}. Encode them first; category codes "
            "are not used as they are, because they can differ from one partition to the next."
        )


def _is_numeric(dtype: Any) -> bool:
    # Objects are checked by value.
    return dtype.kind in "biuf" or dtype == np.dtype(object) or dtype.type is Decimal


def _from_frame(frame: Any) -> Any:
    dtypes = frame.dtypes.tolist()
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        from dasktrain.inputs.conversion import convert_to_numbers

        return np.column_stack([convert_to_numbers(column) for _, column in frame.items()])
    if all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
        return frame.sparse.to_coo()
    narrow = all(dtype == np.float32 for dtype in dtypes)
    return frame.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)


def _join_columns(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.hstack(parts)
    return scipy.sparse.hstack([scipy.sparse.csr_array(part) for part in parts], format="csr")


def _as_floats(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype == np.float32 or values.dtype == np.float64:
        return values
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {values.dtype}.")
    if values.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold numbers, but has dtype {values.dtype}.")
    try:
        return values.astype(np.float32 if values.dtype.itemsize <= 2 else np.float64)
    except ValueError as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None


def _from_sparse(array: Any) -> Matrix:
    n_columns = array.shape[1]
    if array.format == "csc":
        array.copy().check_format()  # SciPy's conversion trusts the indices
    if array.format != "csr":
        # As floats first, so that repeated booleans and small integers add up.
        array = array.astype(_as_floats(np.empty(0, array.dtype), "X").dtype, copy=False).tocsr()
    indptr = array.indptr.astype(np.int64, copy=False)
    data = np.ascontiguousarray(_as_floats(array.data[: indptr[-1]], "X"))
    indices = np.ascontiguousarray(array.indices[: indptr[-1]])
    in_range, canonical = _inspect(indptr, indices, data, n_columns)
    if not in_range:
        raise ValueError(f"X is malformed: its indices do not fit its shape, {array.shape}.")
    if not canonical:
        tidy = scipy.sparse.csr_array((data, indices, indptr), shape=array.shape, copy=True)
        tidy.sum_duplicates()
        tidy.eliminate_zeros()
        indptr, indices, data = tidy.indptr.astype(np.int64), tidy.indices, tidy.data
    return Matrix(indptr, indices.astype(np.int32, copy=False), data, n_columns)


@kernel()
def _inspect(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_columns: int
) -> tuple[bool, bool]:
    """Say whether CSR buffers are safe to read, and whether they are sorted and free of zeros."""
    if indptr[0] != 0 or indptr[-1] != len(indices) or len(indices) != len(data):
        return False, False
    # Falls in the column number are counted over all the values, which vectorises, and those at
    # the start of a row are then excused.
    n_outside = n_zeros = n_falls = 0
    for at in range(len(indices)):
        n_outside += (indices[at] < 0) | (indices[at] >= n_columns)
        n_zeros += data[at] == 0
    for at in range(1, len(indices)):
        n_falls += indices[unsigned(at)] <= indices[unsigned(at - 1)]
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        if not start <= stop <= len(indices):
            return False, False
        if 0 < start < stop:
            n_falls -= indices[start] <= indices[start - 1]
    return n_outside == 0, n_falls == 0 and n_zeros == 0


@kernel()
def _is_finite(values: np.ndarray) -> bool:
    total = 0.0
    for at in range(len(values)):
        total += values[at] * 0
    return total == 0


def _require_finite(values: np.ndarray, name: str, location: str = "") -> None:
    if not _is_finite(_as_floats(values, name).ravel("K")):
        found = "NaN" if np.isnan(values).any() else "infinity"
        raise ValueError(
            f"Input {name} contains {found}{location}. Fill in those values, or drop their rows."
        )


def as_dense(chunk: Any, name: str) -> np.ndarray:
    if isinstance(chunk, list):
        return np.hstack([as_dense(part, name) for part in chunk])
    if is_from(chunk, "sparse", "SparseArray"):
        return chunk.todense()
    if is_from(chunk, "pandas", "Series", "DataFrame") and chunk.isna().to_numpy().any():
        raise ValueError(f"Input {name} contains NaN or missing values. Drop those rows.")
    return _unmasked(chunk, name)


def as_numbers(chunk: Any, name: str, *, table: bool = False) -> np.ndarray:
    """Convert targets or predictions to finite float64: a vector or, if allowed, a table."""
    values = _as_floats(as_dense(chunk, name), name).astype(np.float64, copy=False)
    _require_finite(values, name)
    return np.ascontiguousarray(values if table else values.reshape(len(values)))


def as_non_negative(chunk: Any, name: str) -> np.ndarray:
    values = as_numbers(chunk, name)
    if (values < 0).any():
        raise ValueError(f"{name} has negative values, such as {values.min():g}.")
    return values


def as_labels(chunk: Any, name: str) -> np.ndarray:
    """Convert class labels to a vector of booleans, whole numbers or fixed-width strings."""
    labels = as_dense(chunk, name)
    labels = labels.reshape(len(labels))
    if labels.dtype.kind in "OT":
        labels = _from_objects(labels.tolist(), name)
    if labels.dtype.kind == "f":
        _require_finite(labels, name)
        if len(fractions := labels[labels != np.floor(labels)]):
            raise ValueError(
                f"Unknown label type: continuous. {name} has values such as {fractions[0]:g}, and "
                "classes are whole numbers, booleans or strings. For a number, use a regressor."
            )
    elif labels.dtype.kind not in "biuUS":
        raise ValueError(f"Unknown label type: {name} has dtype {labels.dtype}.")
    return labels


def _from_objects(labels: list[Any], name: str) -> np.ndarray:
    types = set(map(type, labels))
    numbers = (int, float, np.number, np.bool_)
    if all(issubclass(t, str) for t in types) or all(issubclass(t, numbers) for t in types):
        return np.array(labels)
    import pandas as pd

    if pd.isna(np.fromiter(labels, object)).any():
        raise ValueError(f"Input {name} contains NaN or missing values. Drop those rows.")
    names = sorted(t.__name__ for t in types)
    raise ValueError(f"Unknown label type: {name} has {' and '.join(names)} values.")


def distinct_labels(labels: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"The labels have over {MAX_CLASSES:,} classes, which is the limit. "
            "For a number, use a regressor."
        )
    return classes


def encode_labels(labels: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    """Return each label's position in the sorted ``classes``."""
    unknown = labels
    if is_text(labels) == is_text(classes):
        codes = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
        if not len(unknown := labels[classes[codes] != labels]):
            return codes.astype(np.int32)
    raise ValueError(
        f"{name} has the label {unknown[0].item()!r}, which is not among the classes "
        f"{classes[:20].tolist()}."
    )


def merge_labels(found: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sorted classes, given the distinct labels of each chunk."""
    if len(set(map(is_text, found))) > 1:
        raise ValueError("Unknown label type: some labels are strings, and others are numbers.")
    return distinct_labels(np.concatenate(found))


def is_text(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "US"
