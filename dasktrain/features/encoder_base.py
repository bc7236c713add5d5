"""What the encoders share: which columns they take, and applying their tables to rows."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from dask import is_dask_collection

from dasktrain import base, migrations
from dasktrain import model_schema as stored
from dasktrain.features import display
from dasktrain.features.apply import apply_lookup
from dasktrain.features.lookup import Lookup
from dasktrain.features.names import NAMES, match_columns
from dasktrain.features.transformer import Transformer
from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.containers import to_pandas
from dasktrain.inputs.features import Features, is_frame, is_series
from dasktrain.inputs.inference import infer_column_types, infer_ordered_column
from dasktrain.inputs.schema import ColumnType
from dasktrain.report.card import Card

RULES = {
    "columns": NAMES | base.NONE,
    "suffix": base.Rule("some text", lambda v: isinstance(v, str) and v != "") | base.NONE,
    "min_frequency": base.COUNT,
}


class Encoder(Transformer, base.TableEstimator):
    """A subclass sets ``keys_`` and ``encodings_``, with an entry for each of ``columns_``."""

    _stored_attributes: ClassVar[stored.Attributes] = {
        "columns_": stored.sequence_of(stored.is_label),
        "keys_": stored.sequence_of(stored.array_of("u8", 1)),
        "encodings_": stored.sequence_of(stored.array_of("f4 f8", 2)),
        "_sklearn_output_config": stored.mapping_of(stored.STRING, stored.STRING),
    }
    _migrate_version_1 = migrations.migrate_encoder

    columns: Any
    suffix: str | None
    min_frequency: int
    columns_: list[Any]
    keys_: list[np.ndarray]
    encodings_: list[np.ndarray]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _default(self) -> np.ndarray:
        """Return the outputs for a category that is not in the tables."""
        raise NotImplementedError

    def _endings(self) -> list[str]:
        """Return what tells a column's outputs apart."""
        return [""]

    def transform(self, X: Any) -> Any:
        """Return ``X`` with its categories encoded: lazily for Dask input, and with its index."""
        self._require_fitted()
        tables = (self.keys_, self.encodings_, self._default()[None])
        return self._encode(X, *tables)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the columns that ``transform`` gives for the table that was fitted on."""
        known = self._schema().columns
        labels = known or range(self.n_features_in_)
        if known is None and input_features is None:
            input_features = [f"x{position}" for position in labels]
        names: list[Any] = []
        for label, name in zip(
            labels, labels if input_features is None else input_features, strict=True
        ):
            names += [name] if self.suffix or label not in self.columns_ else []
            names += self._outputs(name) if label in self.columns_ else []
        return np.array(list(map(str, names)), object)

    def _outputs(self, label: Any) -> list[Any]:
        endings = [f"{self.suffix or ''}{ending}" for ending in self._endings()]
        return [f"{label}{ending}" if ending else label for ending in endings]

    def _choose(self, X: Any, period: Any = None) -> tuple[Features, dict[Any, ColumnType], Any]:
        """Return the table, the type of each column to encode by label, and the period's column."""
        self._check_params()
        features = _as_features(X)
        empty = _empty(features)
        if period is not None:
            (period,) = match_columns([str(period)], empty).values()
        if self.columns is not None:
            labels = list(match_columns(map(str, self.columns), empty).values())
        else:
            labels = [label for label in empty.columns if label != period]
        if not labels or period in labels:
            raise ValueError("There must be a column to encode, and it cannot be the period.")
        # The rows of a Dask array are not sampled, so its dtype alone gives the types.
        frame = features.data if is_frame(features.data) else empty
        frame = pd.DataFrame(features.data) if isinstance(features.data, np.ndarray) else frame
        column_types = infer_column_types(
            frame,
            labels,
            categorical=() if self.columns is None else labels,
            dayfirst=self.dayfirst,
        )
        if self.columns is None:
            labels = [label for label in labels if _is_discrete(column_types[label])] or labels
        if period is not None:
            period = infer_ordered_column(frame, period, "period", self.dayfirst)
        return features, {label: _as_category(column_types[label]) for label in labels}, period

    def _set_tables(
        self,
        features: Features,
        column_types: dict[Any, ColumnType],
        tables: Sequence[tuple[np.ndarray, np.ndarray]],
    ) -> None:
        self.columns_ = list(column_types)
        self.keys_, self.encodings_ = ([table[slot] for table in tables] for slot in (0, 1))
        self._remember(self._new_schema(features))
        self._column_types = dict(zip(self._get_indices(), column_types.values(), strict=True))
        self.__dict__.pop("_reading", None)

    def _get_indices(self) -> list[int]:
        """Return the index of each of ``columns_`` in the training table."""
        names = self._schema().columns
        return list(self.columns_ if names is None else map(names.index, self.columns_))

    def _encode(self, X: Any, *tables: Any, y: Any = None) -> Any:
        features, fitted_columns = _as_features(X), self._schema().columns
        if fitted_columns is not None and features.columns is not None:
            labels = list(match_columns(map(str, self.columns_), features.data).values())
            features = _in_fitted_order(features, fitted_columns)
        else:
            self._schema().match(features.data)
            all_labels = features.columns or range(features.n_columns)
            labels = [all_labels[index] for index in self._get_indices()]
        outputs = [self._outputs(label) for label in labels]
        empty = _empty(features)
        kept = [label for label in empty.columns if self.suffix or label not in labels]
        names = pd.Index([*kept, *(name for each in outputs for name in each)])
        if names.has_duplicates:
            raise ValueError(
                f"The result would have two columns called {names[names.duplicated()][0]!r}. "
                "Rename one, or choose another suffix."
            )
        recorded = map(self._get_column_types().__getitem__, self._get_indices())
        lookup = Lookup(dict(zip(labels, recorded, strict=True)), outputs, not self.suffix, *tables)
        return self._wrap_output(apply_lookup(lookup, features.data, empty, y))

    def _wrap_output(self, encoded: Any) -> Any:
        """Return rows in memory in the container that ``set_output`` asks for."""
        if is_dask_collection(encoded) or (container := self._get_output_container()) == "default":
            return encoded
        if not is_frame(encoded):
            encoded = pd.DataFrame(encoded, columns=self.get_feature_names_out()).infer_objects()
        return import_module("polars").from_pandas(encoded) if container == "polars" else encoded

    def _card(self) -> Card:
        return display.encoder_card(self)

    def _check_fitted_state(self) -> None:
        width = len(self._default())
        sound = len(self.columns_) == len(self.keys_) == len(self.encodings_)
        if (names := self._schema().columns) is None:
            sound &= all(type(at) is int and 0 <= at < self.n_features_in_ for at in self.columns_)
        else:
            sound &= set(self.columns_) <= set(names)
        self._check_column_types()
        sound = sound and set(self._get_indices()) == set(self._column_types)
        for keys, values in zip(self.keys_, self.encodings_, strict=False):
            sound &= keys.dtype == np.uint64 and values.shape == (*keys.shape, width)
        if not sound or len(self._endings()) != width:
            raise ValueError("its keys and encodings do not fit together")


def _is_discrete(column_type: ColumnType) -> bool:
    is_float = column_type.kind == "number" and column_type.value_type in ("float", "str")
    return not is_float and column_type.kind not in ("date", "duration")


def _as_category(column_type: ColumnType) -> ColumnType:
    return column_type._replace(kind="category") if column_type.kind == "number" else column_type


def _in_fitted_order(features: Features, fitted_columns: list[Any]) -> Features:
    """Order a frame's columns as in training, for later steps that take them by position."""
    assert features.columns is not None
    ranks = {label: rank for rank, label in enumerate(fitted_columns)}
    ordered = sorted(features.columns, key=lambda label: ranks.get(label, len(ranks)))
    if ordered == features.columns:
        return features
    return Features(features.data[ordered], features.n_columns, ordered)


def _as_features(X: Any) -> Features:
    X = to_pandas(X)
    chunk = da.utils.meta_from_array(X) if isinstance(X, da.Array) else X
    if scipy.sparse.issparse(chunk) or is_from(chunk, "sparse", "SparseArray"):
        raise TypeError("X must be a DataFrame or a dense array of categories, but it is sparse.")
    return Features.of(X.to_frame() if is_series(X) else X, numeric=False)


def _empty(features: Features) -> pd.DataFrame:
    """Return a frame with the table's columns and no rows."""
    X = features.data
    if X.ndim == 2 and not is_frame(X):
        if X.dtype.kind == "c":
            raise ValueError(f"Complex data not supported: X has dtype {X.dtype}.")
        return pd.DataFrame(np.empty((0, features.n_columns), X.dtype))
    if is_dask_collection(X):
        from dask.dataframe.utils import make_meta

        return make_meta(X)
    return X.iloc[:0]
