"""What the client can tell about the inputs before anything is computed."""

from __future__ import annotations

import functools
import math
import warnings
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask import is_dask_collection
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array

from dasktrain.inputs import chunks
from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.containers import to_pandas
from dasktrain.matrix import Matrix
from dasktrain.runtime import Field


def is_frame(data: Any) -> bool:
    return is_from(data, "pandas", "DataFrame") or is_from(data, "dask.dataframe", "DataFrame")


def is_series(data: Any) -> bool:
    return is_from(data, "pandas", "Series") or is_from(data, "dask.dataframe", "Series")


@dataclass(frozen=True)
class Features:
    """A user's ``X``, with its width and, for a frame, the columns to take, in order."""

    data: Any
    n_columns: int
    columns: list[Any] | None = None

    @classmethod
    def of(cls, X: Any, *, numeric: bool = True) -> Features:
        """Unless it must be ``numeric``, ``X`` may have categories too."""
        if not (_is_container(X := to_pandas(X)) or type(X) is np.ndarray):
            X = _from_array_like(X, numeric)
        if X.ndim != 2:
            raise ValueError(
                f"Expected a 2D X, with a row for each sample, but it has {X.ndim} dimension(s). "
                "Reshape your data: X.reshape(1, -1) is one sample, X.reshape(-1, 1) one feature."
            )
        columns = None
        if is_frame(X):
            if numeric:
                chunks.require_numeric_columns(X)
            if not X.columns.is_unique:
                repeated = X.columns[X.columns.duplicated()].tolist()
                raise ValueError(f"X has repeated column names: {repeated[:10]}.")
            columns = X.columns.tolist()
        n_columns = X.shape[1] if columns is None else len(columns)
        if math.isnan(n_columns):
            raise ValueError("X has an unknown number of columns. Call X.compute_chunk_sizes().")
        if n_columns == 0:
            shape = "(n, 0)" if is_dask_collection(X) else X.shape
            raise ValueError(
                f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required."
            )
        chunks.require_width(n_columns)
        return cls(X, int(n_columns), columns)

    def converter(self) -> Any:
        return functools.partial(chunks.as_matrix, n_columns=self.n_columns, columns=self.columns)

    def field(self, name: str = "X") -> Field:
        return Field(name, self.data, self.converter(), Matrix.form)


def _is_container(data: Any) -> bool:
    return (
        scipy.sparse.issparse(data)
        or isinstance(data, da.Array | np.ma.MaskedArray)
        or is_frame(data)
        or is_series(data)
        or is_from(data, "sparse", "SparseArray")
    )


def _from_array_like(X: Any, numeric: bool) -> Any:
    if X is None or isinstance(X, str) or is_dask_collection(X):
        raise ValueError(f"X must be an array, a sparse matrix or a DataFrame, not {X!r:.80}.")
    checks = {"ensure_2d": False, "allow_nd": True, "ensure_all_finite": False, "input_name": "X"}
    rows = check_array(X, dtype="numeric" if numeric else None, **checks)
    # One dtype for all the columns would turn numbers into text, or large integer ids into floats.
    may_be_rounded = not numeric and rows.dtype.kind == "f" and (np.abs(rows) >= 2**53).any()
    return np.array(X, object) if rows.dtype.kind == "U" or may_be_rounded else rows


def as_rows(data: Any, name: str) -> Any:
    """Return something with a row for each sample, as a Dask collection or an array in memory."""
    if scipy.sparse.issparse(data):
        raise ValueError(f"{name} must be dense, but is a sparse matrix of shape {data.shape}.")
    if not _is_container(data := to_pandas(data)):
        # As objects, a list that mixes text and numbers is refused and not turned into text.
        data = np.array(data, object) if isinstance(data, list | tuple) else np.asarray(data)
    if data.ndim == 0:
        raise ValueError(f"{name} must have a value for each row, but is {data!r:.80}.")
    return data


def as_vector(data: Any, name: str) -> Any:
    """Return something with one value for each sample, which may be a single column."""
    data = as_rows(data, name)
    if data.ndim == 1:
        return data
    shape = (len(data.columns),) if is_frame(data) else data.shape[1:]
    if shape != (1,):
        raise ValueError(f"{name} should be a 1d array, but each of its rows has shape {shape}.")
    warnings.warn(
        f"A column-vector {name} was passed when a 1d array was expected. Please change the shape "
        f"of {name} to (n_samples, ), for example using ravel().",
        DataConversionWarning,
        stacklevel=2,
    )
    return data


def label_field(data: Any, name: str = "y") -> Field:
    """Return class labels as a field, whose notes are each chunk's distinct labels."""
    convert = functools.partial(chunks.as_labels, name=name)
    return Field(name, as_vector(data, name), convert, chunks.distinct_labels)


def number_field(data: Any, name: str = "y") -> Field:
    return Field(name, as_vector(data, name), functools.partial(chunks.as_numbers, name=name))


def count_field(data: Any, name: str = "y") -> Field:
    return Field(name, as_vector(data, name), functools.partial(chunks.as_non_negative, name=name))


def weight_fields(sample_weight: Any) -> list[Field]:
    """Return ``sample_weight`` as a field, or nothing if it is None."""
    return [] if sample_weight is None else [count_field(sample_weight, "sample_weight")]
