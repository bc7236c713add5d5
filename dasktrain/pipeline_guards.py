"""Keep ``validation`` and ``warm_start`` right inside a scikit-learn ``Pipeline``.

A ``Pipeline`` hands fit parameters to its last step untransformed, and refits the earlier steps
even when the last one keeps its model. It tells no step that it is there, so a step finds it on
the call stack.
"""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from dask.base import tokenize
from sklearn.base import BaseEstimator

from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.containers import to_pandas
from dasktrain.inputs.features import is_frame

WARM_START_ADVICE = (
    "To add trees on new rows, keep the fitted steps: "
    "pipeline[-1].fit(pipeline[:-1].transform(X), y)."
)


def find_adjacent_steps(estimator: Any) -> tuple[list[Any], list[Any]]:
    """Return the steps before and after ``estimator`` in the pipelines that are fitting it."""
    frame, pipeline_steps = inspect.currentframe(), []
    while frame is not None:
        if frame.f_globals.get("__name__") == "sklearn.pipeline":
            steps = _flatten_steps(frame.f_locals.get("self"))
            if any(step is estimator for step in steps):
                pipeline_steps = steps  # an outer pipeline includes the inner one
        frame = frame.f_back
    index = next((i for i, step in enumerate(pipeline_steps) if step is estimator), 0)
    return pipeline_steps[:index], pipeline_steps[index + 1 :]


def _flatten_steps(estimator: Any) -> list[Any]:
    if not is_from(estimator, "sklearn.pipeline", "Pipeline"):
        return [] if estimator is None or isinstance(estimator, str) else [estimator]
    return [leaf for _, step in estimator.steps for leaf in _flatten_steps(step)]


def transform_validation_rows(estimator: Any, X: Any) -> Any:
    """Return validation rows as the steps before ``estimator`` transform them, if there are any.

    Rows that the caller has evidently transformed already are returned as they are.
    """
    if not (steps := find_adjacent_steps(estimator)[0]):
        return X
    X = transformed = to_pandas(X)
    try:
        for step in steps:
            transformed = step.transform(transformed)
    except (ValueError, TypeError):
        if _has_input_columns(X, steps[0]):
            raise
        return X
    if _may_be_transformed(X, to_pandas(transformed)):
        raise ValueError(
            f"{type(estimator).__name__} is in a Pipeline whose earlier steps keep the columns and "
            "dtypes of their input, so the validation rows could be raw or already transformed. "
            "Fit in two calls: rows = pipeline[:-1].fit_transform(X, y), then pipeline[-1].fit("
            "rows, y, validation=(pipeline[:-1].transform(X_valid), y_valid))."
        )
    return transformed


def _has_input_columns(X: Any, first_step: Any) -> bool:
    if is_frame(X) and (names := getattr(first_step, "feature_names_in_", None)) is not None:
        return set(map(str, X.columns)) == set(names)
    return _get_row_shape(X) == (getattr(first_step, "n_features_in_", None),)


def _may_be_transformed(X: Any, transformed: Any) -> bool:
    """Say whether ``X`` has the form of the steps' output, of which ``transformed`` is a sample."""
    if is_frame(X):
        return is_frame(transformed) and _get_dtype_kinds(X) == _get_dtype_kinds(transformed)
    is_integer = getattr(getattr(X, "dtype", None), "kind", "f") in "biu"
    if is_integer and "f" in _get_dtype_kinds(transformed).values():
        return False
    return _get_row_shape(X) == _get_row_shape(transformed)


def _get_dtype_kinds(X: Any) -> dict[Any, str]:
    return (
        {label: dtype.kind for label, dtype in X.dtypes.items()}
        if is_frame(X)
        else {None: X.dtype.kind}
    )


def _get_row_shape(X: Any) -> tuple[int, ...]:
    if is_frame(X):
        return (len(X.columns),)
    return X.shape[1:] if hasattr(X, "shape") else np.shape(X[:1])[1:]


def compute_preprocessing_token(estimator: Any) -> str | None:
    """Return a digest of what the steps before ``estimator`` learned, or None if there are none."""
    steps = find_adjacent_steps(estimator)[0]
    return tokenize(_get_fitted_state(steps)) if steps else None


def _get_fitted_state(value: Any) -> Any:
    """Return ``value`` with each estimator in it replaced by its fitted attributes."""
    if isinstance(value, list | tuple):
        return list(map(_get_fitted_state, value))
    if not isinstance(value, BaseEstimator):
        return value
    private_names = set(getattr(value, "_get_stored_attributes", dict)()) - {"_reading"}
    return {
        name: _get_fitted_state(attribute)
        for name, attribute in vars(value).items()
        if name.endswith("_") or name in private_names or _has_estimator(attribute)
    }


def _has_estimator(value: Any) -> bool:
    """A ``FeatureUnion`` or a ``Pipeline`` keeps its fitted steps in a parameter."""
    is_sequence = isinstance(value, list | tuple)
    return any(map(_has_estimator, value)) if is_sequence else isinstance(value, BaseEstimator)
