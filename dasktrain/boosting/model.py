"""A fitted boosting model: predicting with its trees, and what they show."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from dask import is_dask_collection
from sklearn.base import is_classifier

from dasktrain import base, migrations
from dasktrain import model_schema as stored
from dasktrain.atomic import atomic_file
from dasktrain.boosting import display, export
from dasktrain.boosting.forest import MAX_CATEGORIES, Forest, Predictor
from dasktrain.boosting.table import Layout
from dasktrain.inputs.apply import apply_rows, with_index
from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.classes import count_outputs
from dasktrain.inputs.features import Features
from dasktrain.report.card import Card
from dasktrain.report.report import Report


class TreeModel(base.TableEstimator):
    _stored_attributes: ClassVar[stored.Attributes] = {
        "n_estimators_": stored.NATURAL,
        "categories_": stored.mapping_of(stored.NATURAL, stored.STRING_ARRAY),
        "_loss": stored.STRING,  # the one that was trained
        "_seed": stored.integer_between(0, 2**64),  # for more trees
    }
    _migrate_version_1 = migrations.migrate_trees

    nodes_: np.ndarray
    roots_: np.ndarray
    baseline_: np.ndarray
    categories_: dict[int, np.ndarray]
    report_: Report
    _loss: str

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _forest(self) -> Forest:
        self._require_fitted()
        return Forest(self.nodes_, self.roots_, self.baseline_)

    def _card(self) -> Card:
        return display.card(self)

    def _check_fitted_state(self) -> None:
        self._forest().check(self._schema().n_columns)
        sound = len(self.baseline_) == count_outputs(vars(self).get("classes_"))
        self._check_column_types()
        sound &= list(self.categories_) == sorted(
            self.categories_.keys() & self._column_types.keys()
        )
        sound &= all(len(texts) <= MAX_CATEGORIES for texts in self.categories_.values())
        if not sound or not self._rules["loss"].accepts(self._loss):
            raise ValueError("its classes or categories do not fit its trees")

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the gain of all the splits."""
        splits = self._forest().splits()
        gains = np.bincount(splits["feature"], splits["gain"], self.n_features_in_)
        return gains / (gains.sum() or 1)

    def apply(self, X: Any) -> Any:
        """Return each row's leaf in each tree. Tree t's leaf i is ``nodes_[roots_[t] + i]``."""
        return self._apply(X, self._forest().leaves)

    def export_lightgbm(self, path: str | os.PathLike[str]) -> None:
        """Write the trees in LightGBM's text format, for ``lightgbm.Booster(model_file=path)``."""
        schema = self._schema()
        link = "classes" if is_classifier(self) else self._loss
        text = export.to_lightgbm(
            self._forest(),
            link,
            schema.n_columns,
            schema.columns,
            self.categories_,
            self._get_column_types(),
        )
        with atomic_file(path) as file:
            file.write(text.encode())

    def _converter(self, X: Any) -> tuple[Features, Callable[[Any], Any]]:
        features = self._schema().match(X)
        layout = Layout(
            features.n_columns, features.columns, tuple(self.categories_), self._get_column_types()
        )
        return features, functools.partial(layout.to_matrix, self.categories_)

    def _apply(self, X: Any, predict: Any, *, indexed: bool = False) -> Any:
        features, convert = self._converter(X)
        names = vars(self).get("classes_") if isinstance(predict, Predictor) else None
        return apply_rows(
            predict,
            features.data,
            convert,
            features.n_columns,
            columns=names,
            indexed=indexed,
            work_per_row=4 * len(self.roots_),
        )

    def _predict(
        self, X: Any, finish: Any, classes: np.ndarray | None = None, *, indexed: bool = False
    ) -> Any:
        return self._apply(X, Predictor(self._forest(), finish, classes), indexed=indexed)

    def _stages(
        self, X: Any, finish: Any, classes: np.ndarray | None = None, *, indexed: bool = False
    ) -> Iterator[Any]:
        forest, (features, convert) = self._forest(), self._converter(X)
        if is_dask_collection(features.data):
            for stop in range(1, forest.n_rounds + 1):
                yield self._apply(
                    X, Predictor(forest.rounds(0, stop), finish, classes), indexed=indexed
                )
            return
        rows = convert(features.data)
        raw = np.tile(forest.baseline, (len(rows), 1))
        for start in range(forest.n_rounds):
            raw = forest.rounds(start, start + 1).add(rows, raw.copy())
            result = Predictor(forest, finish, classes).from_raw(raw.copy())
            labelled = indexed and is_from(features.data, "pandas", "DataFrame")
            yield with_index(result, features.data.index, None) if labelled else result
