"""``regularization_path``."""

from __future__ import annotations

import functools
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone, is_classifier

from dasktrain.base import Schema
from dasktrain.inputs.features import Features
from dasktrain.linear.batch import BatchModel
from dasktrain.linear.data import Data
from dasktrain.linear.solvers import run
from dasktrain.linear.solvers.problem import Model
from dasktrain.report.report import Report
from dasktrain.runtime import IterationResult, Scope
from dasktrain.sums import spread_rows

if TYPE_CHECKING:
    import pandas as pd

# What is kept of one strength: its row of the table, and the non-zero rows of its weights.
_Stop = dict[str, Any]


class Path:
    """What :func:`regularization_path` found.

    Attributes
    ----------
    scores : pandas.DataFrame
        A row for each strength, from the strongest penalty to the weakest: ``C`` or ``alpha``,
        ``validation_loss``, ``accuracy`` for classifiers, ``n_nonzero``, ``n_iter`` and ``gap``.
    best_index : int
        The row with the least validation loss.
    report : Report
        Of the whole path. Its rounds also have the ``strength``.
    """

    def __init__(
        self,
        models: list[BatchModel],
        stops: list[_Stop],
        schema: Schema,
        data: Data,
        report: Report,
    ) -> None:
        import pandas as pd

        self.scores: pd.DataFrame = pd.DataFrame([stop["scores"] for stop in stops])
        self.best_index = int(np.argmin(self.scores["validation_loss"].fillna(np.inf)))
        self.report = report
        self._models, self._stops, self._schema = models, stops, schema
        self._factors = data.factors
        self._classes, self._columns = data.classes, data.columns.members.members()

    @property
    def best_estimator(self) -> Any:
        """The fitted estimator of ``best_index``."""
        return self.estimator(self.best_index)

    def estimator(self, index: int) -> Any:
        """Return a new fitted estimator for a row of ``scores``."""
        model, stop = clone(self._models[index]), self._stops[index]
        factors = None if self._factors is None else self._factors[stop["rows"]]
        found = Model(stop["weights"], stop["intercept"]).scaled(factors)
        done = run.Progress(**stop["ending"])
        model._set_solution(self._schema, self._classes, self._columns[stop["rows"]], found, done)
        model.report_ = self.report
        return model

    def __repr__(self) -> str:
        return f"{self.scores}\nThe best is row {self.best_index}."


def regularization_path(
    estimator: Any,
    X: Any,
    y: Any,
    strengths: Sequence[float],
    *,
    validation: tuple[Any, Any],
    sample_weight: Any = None,
    callback: Any = None,
) -> Path:
    """Fit a linear model at each strength of its penalty, and score each on validation rows.

    The data is read and sharded once. The fits run from the strongest penalty to the weakest, and
    each starts from the last one's solution.

    Parameters
    ----------
    estimator : LogisticRegression, LinearSVC, Ridge, ElasticNet or PoissonRegressor
        It gives all the other settings, and is not changed.
    X, y, sample_weight, callback
        As for the estimator's ``fit``.
    strengths : list of float
        The values of ``C``, or of ``alpha``, in any order.
    validation : (X, y)
        The rows on which the mean loss is taken, with the estimator's class weights.

    Returns
    -------
    Path
        With ``scores``, ``best_estimator``, ``estimator(index)`` and ``report``.

    Examples
    --------
    >>> import dasktrain as dt
    >>> X, X_test, y, y_test = dt.train_test_split(*dt.make_wide(5_000, 500), random_state=0)
    >>> path = dt.regularization_path(
    ...     dt.LogisticRegression(), X, y, [0.001, 0.3, 100], validation=(X_test, y_test)
    ... )
    >>> path.best_estimator.C
    0.3
    """
    models = _at_each_strength(estimator, strengths)
    first = models[0]
    first._require_target(y)
    if validation is None:
        raise ValueError("regularization_path needs validation=(X, y).")
    features = Features.of(X)
    schema = first._new_schema(features)
    load = first._load(features, y, sample_weight, first._match_validation(schema, validation))
    seed = first._seed()

    def algorithm(
        scope: Scope, data: Data, saved: dict[str, Any] | None
    ) -> Generator[IterationResult, None, tuple[list[_Stop], Data]]:
        return (yield from _follow(scope, data, models, seed, saved)), data

    start = repr([_strength_of(model) for model in models])
    prepare = functools.partial(first._choose_device, n_fits=len(models))
    (stops, data), report = first._drive(
        load, algorithm, max_rounds=None, callback=callback, start=start, prepare=prepare
    )
    for model, stop in zip(models, stops, strict=True):
        model._warn_if_short(run.Progress(**stop["ending"]))
    return Path(models, stops, schema, data, report)


def _at_each_strength(estimator: Any, strengths: Sequence[float]) -> list[BatchModel]:
    if not isinstance(estimator, BatchModel) or estimator._strength is None:
        raise ValueError(
            "regularization_path takes a LogisticRegression, LinearSVC, Ridge, ElasticNet or "
            f"PoissonRegressor, not {estimator!r:.80}."
        )
    if np.ndim(strengths) != 1 or not len(strengths):
        raise ValueError(f"strengths must be a list of numbers, not {strengths!r:.80}.")
    values = np.asarray(strengths, object).tolist()
    models = [clone(estimator).set_params(**{estimator._strength: value}) for value in values]
    for model in models:
        model._check_params()
    return sorted(models, key=_strength_of, reverse=estimator._strength == "alpha")


def _strength_of(model: BatchModel) -> float:
    return float(getattr(model, model._strength or ""))


def _follow(
    scope: Scope, data: Data, models: list[BatchModel], seed: int, saved: dict[str, Any] | None
) -> Generator[IterationResult, None, list[_Stop]]:
    stops: list[_Stop] = saved["stops"] if saved else []
    under_way = run.Progress(**saved["fit"]) if saved else None
    for model in models[len(stops) :]:
        plan = model._plan(data, seed)
        done = under_way or run.begin(data, plan, _whole(stops[-1], data) if stops else None)
        with closing(run.run(scope, data, plan, done)) as steps:
            while True:
                try:
                    step = next(steps)
                except StopIteration as end:
                    done = end.value
                    break
                metrics = {"gap": step.metrics["gap"], "strength": _strength_of(model)}
                yield replace(step, state=_nest_state(stops, step.state), metrics=metrics)
        scored = run.validate(data, plan, done.result)
        stops, under_way = [*stops, _stop(model, done, *scored)], None
    return stops


def _nest_state(stops: list[_Stop], fit_state: Any) -> Any:
    if callable(fit_state):
        return lambda: _nest_state(stops, fit_state())
    return {"stops": stops, "fit": fit_state}


def _stop(model: BatchModel, done: run.Progress, loss: float, accuracy: float) -> _Stop:
    weights, intercept = done.result
    rows = np.flatnonzero(weights.any(axis=1)).astype(np.int32)
    scores = {model._strength: _strength_of(model), "validation_loss": loss}
    scores |= {"accuracy": accuracy} if is_classifier(model) else {}
    scores |= {"n_nonzero": int(np.count_nonzero(weights)), "n_iter": done.n_iter, "gap": done.gap}
    ending = vars(replace(done, model=None, best=None))
    kept = {"rows": rows, "weights": weights[rows], "intercept": intercept}
    return {"scores": scores, "ending": ending, **kept}


def _whole(stop: _Stop, data: Data) -> Model:
    weights = spread_rows(stop["weights"], stop["rows"], data.columns.members.count)
    return Model(weights, stop["intercept"])
