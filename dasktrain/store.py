"""Save and load models. A file holds only data, and names only classes that the package exports."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

import dasktrain
from dasktrain import archive
from dasktrain.base import Estimator, Rule, check_arguments
from dasktrain.model_schema import check_attributes, check_history
from dasktrain.report.report import Report
from dasktrain.runtime.history import History
from dasktrain.urls import redact_url

_KIND = "dasktrain model"
_SKIPS = (None, "passthrough")


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator, or a ``Pipeline`` of them, to a path or an fsspec URL.

    A file that is already there is replaced only once the new one is complete. Credentials in
    ``checkpoint_dir`` are not stored.

    Examples
    --------
    >>> import tempfile, dasktrain as dt
    >>> model = dt.LogisticRegression().fit([[0.0], [1.0]], ["no", "yes"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dt.save(model, f"{folder}/model.dt")
    ...     dt.load(f"{folder}/model.dt").predict([[2.0]]).tolist()
    ['yes']
    """
    archive.write(path, _KIND, {"written_by": dasktrain.__version__, "model": _describe(model)})


def load(path: str | os.PathLike[str]) -> Any:
    """Read what :func:`save` wrote. Nothing in the file is run, so it need not be trusted.

    Examples
    --------
    >>> import tempfile, dasktrain as dt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dt.save(dt.Ridge(alpha=0.5).fit([[0.0], [1.0]], [1.0, 3.0]), f"{folder}/model.dt")
    ...     dt.load(f"{folder}/model.dt")
    Ridge(alpha=0.5)
    """
    content = archive.read(path, _KIND, sealed=False)
    try:
        return _rebuild(content["model"])
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ValueError(
            f"{redact_url(path)} is not a {_KIND} that this version can read: {error}"
        ) from error


def _find_estimator_class(name: Any) -> type[Estimator] | None:
    """Return the estimator that the package exports as ``name``. No other module is imported."""
    export = getattr(dasktrain, name, None) if isinstance(name, str) else None
    return export if isinstance(export, type) and issubclass(export, Estimator) else None


def _describe(model: Any) -> Any:
    if type(model) is Pipeline:
        steps = [
            (name, step if step is None or isinstance(step, str) else _describe(step))
            for name, step in model.steps
        ]
        return {"class": "Pipeline", "steps": steps}
    name = type(model).__name__
    if type(model) is not _find_estimator_class(name):
        raise ValueError(
            f"save takes a dasktrain estimator or a Pipeline of them, then a path, but got a "
            f"{type(model).__module__}.{name}."
        )
    model._require_fitted()
    rules, params = model._get_rules(), model.get_params(deep=False)
    check_arguments(name, rules, **params)
    params = {key: _serialize_parameter(rules[key], value) for key, value in params.items()}
    check_arguments(name, rules, **params)  # or load would refuse the file
    state: Any = model.__getstate__()
    fitted = {key: value for key, value in state.items() if _is_fitted_state(model, key)}
    try:  # as they will come back
        check_attributes(
            {k: v.item() if isinstance(v, np.generic) else v for k, v in fitted.items()},
            model._get_stored_attributes(),
        )
    except ValueError as error:
        raise ValueError(f"This {name} cannot be saved: {error}.") from None
    report = model.report_._stored() if hasattr(model, "report_") else None
    return {"class": name, "params": params, "fitted": fitted, "report": report}


def _is_fitted_state(model: Estimator, name: str) -> bool:
    public = name.endswith("_") and not name.startswith("_") and name != "report_"
    return public or name in model._get_stored_attributes()


def _serialize_parameter(rule: Rule, value: Any) -> Any:
    if rule.serialize is not None:
        return rule.serialize(value)
    if hasattr(value, "is_unique") or isinstance(value, range):  # a pandas Index, or positions
        return list(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _rebuild(described: Any) -> Any:
    if described["class"] == "Pipeline":
        return _rebuild_pipeline(described["steps"])
    if (estimator_class := _find_estimator_class(described["class"])) is None:
        raise ValueError(f"it holds an unknown kind of model, {described['class']!r}")
    model: Any = estimator_class(**described["params"])
    fitted = described["fitted"]
    check_arguments(described["class"], model._get_rules(), **described["params"])
    model._migrate_attributes(fitted)
    check_attributes(fitted, model._get_stored_attributes())
    for name in fitted:
        if not _is_fitted_state(model, name):
            raise ValueError(f"it has an unknown attribute, {name!r}")
    model.__setstate__(fitted)
    if described["report"] is not None:
        check_history(history := History(**described["report"]))
        model.report_ = Report(history)
    model._require_fitted()
    if is_classifier(model) and vars(model).get("classes_") is None:
        raise ValueError("it is a classifier with no classes")
    model._check_fitted_state()
    return model


def _rebuild_pipeline(steps: Any) -> Pipeline:
    def rebuilt(step: Any) -> Any:
        return step if isinstance(step, str | None) and step in _SKIPS else _rebuild(step)

    if not steps or not all(isinstance(name, str) for name, _ in steps):
        raise ValueError("its Pipeline has no steps, or one with no name")
    return Pipeline([(name, rebuilt(step)) for name, step in steps])
