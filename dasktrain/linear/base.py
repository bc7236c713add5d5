"""What linear estimators share: coefficients, and predicting with them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from dask import is_dask_collection
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier

from dasktrain import links, metrics
from dasktrain import model_schema as stored
from dasktrain.base import Estimator, Schema
from dasktrain.inputs.apply import apply_rows
from dasktrain.inputs.classes import count_outputs
from dasktrain.inputs.features import Features, label_field, number_field, weight_fields
from dasktrain.linear import display, prediction
from dasktrain.linear.coefficients import Coefficients
from dasktrain.linear.data import MAX_COEFFICIENTS, DataLoader
from dasktrain.report.card import Card
from dasktrain.report.report import Report
from dasktrain.runtime import Field


class LinearModel(Estimator):
    """The raw prediction is ``X @ coef_.T + intercept_``.

    A model that is mostly zeros has ``_compressed_coef`` until ``coef_`` is first read. From then
    on ``coef_`` holds the weights, since the caller may edit it. Pickles and files are compressed
    in either case.
    """

    _stored_attributes: ClassVar[stored.Attributes] = {
        "coef_": stored.array_of("f4 f8", 1, 2),
        "_compressed_coef": stored.record_of(
            columns=stored.array_of("i4", 1), weights=stored.array_of("f4 f8", 2)
        ),
        "intercept_": stored.any_of(stored.FLOAT, stored.array_of("f4 f8", 0, 1)),
    }

    coef_: np.ndarray
    intercept_: Any
    report_: Report
    _target_field: Callable[[Any], Field] = staticmethod(number_field)

    if not TYPE_CHECKING:  # which would accept any attribute of a class that has __getattr__

        def __getattr__(self, name: str) -> Any:
            # A property would also run for dir(), which scikit-learn's diagram calls.
            if name == "coef_" and (compressed := vars(self).get("_compressed_coef")):
                vars(self).setdefault(name, self._format_coef(compressed.to_dense()))
                self.__dict__.pop("_compressed_coef", None)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        compressed, coef = state.pop("_compressed_coef", None), state.get("coef_")
        if coef is not None:
            # An array that was assigned stays as it is unless it has the shape of a fitted one.
            is_regular = type(coef) is np.ndarray and coef.ndim == 1 + is_classifier(self)
            is_regular = is_regular and coef.shape[-1] == state.get("n_features_in_")
            compressed = self._get_coefficients().compress() if is_regular else None
        if compressed is not None and compressed.columns is not None:
            state.pop("coef_", None)
            state["_compressed_coef"] = compressed.to_arrays()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (arrays := state.get("_compressed_coef")) is not None:
            self._compressed_coef = Coefficients.from_arrays(
                **arrays, n_features=self.n_features_in_
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _needs_row_order(self) -> bool:
        return True

    def _loader(
        self,
        features: Features,
        y: Any,
        sample_weight: Any,
        validation: tuple[Features, Any] | None = None,
        **more: Any,
    ) -> DataLoader:
        return DataLoader(
            [features.field(), self._target_field(y), *weight_fields(sample_weight)],
            validation and [validation[0].field(), self._target_field(validation[1])],
            features.n_columns,
            classify=is_classifier(self),
            n_shards=self.n_shards,
            depth=self.aggregation_depth,
            in_order=self._needs_row_order(),
            **more,
        )

    def _set_model(
        self,
        schema: Schema,
        classes: np.ndarray | None,
        columns: np.ndarray,
        weights: np.ndarray,
        intercept: np.ndarray,
    ) -> None:
        """Set the fitted attributes, from the ``weights`` of some of the user's ``columns``."""
        coefficients = Coefficients.from_rows(columns, weights, schema.n_columns)
        if coefficients.columns is None:
            self.coef_ = self._format_coef(coefficients.weights)
            self.__dict__.pop("_compressed_coef", None)
        else:
            self._compressed_coef = coefficients
            self.__dict__.pop("coef_", None)
        self.intercept_ = intercept
        if classes is not None:
            self.classes_ = classes
        self._remember(schema)

    def _format_coef(self, weights: np.ndarray) -> np.ndarray:
        # A view, so that one feature's weights stay contiguous for predicting.
        return weights.T if is_classifier(self) else weights[:, 0]

    def _check_fitted_state(self) -> None:
        shape = (self._schema().n_columns, count_outputs(vars(self).get("classes_")))
        coefficients, intercept = self._get_coefficients(), np.atleast_1d(self.intercept_)
        if coefficients.shape != shape or intercept.shape != shape[1:]:
            raise ValueError(f"its coefficients do not have the shape {shape[::-1]}")
        if shape[0] * shape[1] > MAX_COEFFICIENTS:
            raise ValueError(f"it has over {MAX_COEFFICIENTS:,} coefficients, the limit")
        if coefficients.weights.dtype.kind != "f" or intercept.dtype.kind != "f":
            raise ValueError("its coefficients are not numbers")

    def _card(self) -> Card:
        return display.build_card(self)

    def _get_coefficients(self) -> Coefficients:
        """Return the weights as they are stored, without creating ``coef_``."""
        compressed = vars(self).get("_compressed_coef")
        if compressed is not None and "coef_" not in vars(self):
            return compressed
        coef = np.asarray(self.coef_)
        return Coefficients(coef[:, None] if coef.ndim == 1 else coef.T)

    def _apply(
        self,
        X: Any,
        finish: Callable[[np.ndarray], np.ndarray],
        *,
        labels: bool = False,
        indexed: bool = False,
    ) -> Any:
        features = self._schema().match(X)
        classes = vars(self).get("classes_")
        lazy, coefficients = is_dask_collection(features.data), self._get_coefficients()
        coefficients = coefficients.compress() if lazy else coefficients
        coefficients = replace(coefficients, weights=np.ascontiguousarray(coefficients.weights))
        # One pass over the rows never repays their copy, so "auto" stays on the CPU.
        on_gpu = self._claim_gpus(local=not lazy)
        predict = prediction.Predictor(
            coefficients, self.intercept_, finish, classes if labels else None, prefers_gpu=on_gpu
        )
        return apply_rows(
            predict,
            features.data,
            features.converter(),
            features.n_columns,
            columns=classes,
            indexed=indexed,
        )


class LinearClassifier(ClassifierMixin, LinearModel):
    """Two classes have one output, which is positive for ``classes_[1]``. More have one each."""

    classes_: np.ndarray
    _target_field: Callable[[Any], Field] = staticmethod(label_field)

    def decision_function(self, X: Any) -> Any:
        """Return the raw predictions: shape (n_samples,) for two classes, else a column each."""
        return self._apply(X, links.scores)

    def predict(self, X: Any) -> Any:
        """Return each row's label: lazily for Dask input, and as a Series for a DataFrame."""
        return self._apply(X, links.best_class, labels=True, indexed=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy."""
        return metrics.accuracy_score(y, self.predict(X), sample_weight=sample_weight)


class ProbabilisticClassifier(LinearClassifier):
    _probabilities = staticmethod(links.softmax_probabilities)

    def predict_proba(self, X: Any) -> Any:
        """Return each row's probabilities, in the order of ``classes_``."""
        return self._apply(X, self._probabilities)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithms of ``predict_proba``."""
        return self._apply(X, functools.partial(links.logarithms, self._probabilities))


class LinearRegressor(RegressorMixin, LinearModel):
    def predict(self, X: Any) -> Any:
        """Return each row's prediction: lazily for Dask input, and as a Series for a DataFrame."""
        return self._apply(X, links.scores, indexed=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R squared."""
        return metrics.r2_score(y, self.predict(X), sample_weight=sample_weight)
