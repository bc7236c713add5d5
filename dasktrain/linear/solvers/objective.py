"""The objective on the cluster, for descent methods, whose vectors are split by feature range.

An evaluation is one exchange: the weights go to the shards, and a gradient comes back. For float32
data, a partitioned model exchanges both as float32 until its progress slows, which halves the
traffic. The point itself is rounded, so the objective's values are exact either way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.linear.blocks import Block
from dasktrain.linear.data import Data
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.partition import RangeValue
from dasktrain.linear.solvers.gap import GapTerms, measure_gap, relative_gap
from dasktrain.linear.solvers.preconditioner import Preconditioner
from dasktrain.linear.solvers.problem import (
    Gap,
    Model,
    PartitionedModel,
    Problem,
    Space,
    scatter_model,
)
from dasktrain.linear.solvers.search import Trial, search_line
from dasktrain.losses import Kind, Loss
from dasktrain.penalties import Penalty
from dasktrain.vectors import combine, dot

# After an iteration that gains less than this fraction of the objective, exchanges are in float64.
_MIN_FLOAT32_GAIN = 1e-5
# Within these values of the objective, weights and gradients are far from the limits of float32.
_MIN_FLOAT32_VALUE, _MAX_FLOAT32_VALUE = 1e-10, 1e20


@dataclass(frozen=True)
class Position(Sized):
    """A range's point, the loss's ``gradient``, and the objective's shortest subgradient."""

    space: Space
    point: np.ndarray
    gradient: np.ndarray
    steepest: np.ndarray

    def get_preconditioner(self, curvature: float, l2: float) -> Preconditioner:
        output_count = self.point.shape[1]
        return Preconditioner(self.space.squares, curvature, l2, output_count, output_count)

    def find_free_entries(self) -> np.ndarray:
        """Return a mask of the entries that may move: all but the zeros that L1 holds in place."""
        is_free = (self.point != 0) | (self.steepest != 0)
        is_free[-1] = True
        return is_free

    def project_direction(self, direction: np.ndarray) -> None:
        """Keep at zero, in place, each weight that ``direction`` would move against its slope."""
        is_uphill = (self.point[:-1] == 0) & (direction[:-1] * self.steepest[:-1] >= 0)
        direction[:-1][is_uphill] = 0


class Evaluation(NamedTuple):
    """The client's record of a point. ``state`` holds each range's ``Position``.

    ``sums`` is the sum over the ranges of what the solver's ``finish`` function returned. The
    weights are exact in ``dtype``.
    """

    state: RangeValue
    loss: float
    terms: GapTerms
    sums: Any
    dtype: Any

    @property
    def value(self) -> float:
        return self.loss + self.terms.penalty


#: ``finish(position, previous position or None)`` returns the state to keep, and a partial result.
Finish = Callable[[Position, Any], tuple[Position, Any]]


class _LineStep(NamedTuple):
    start: Position
    direction: np.ndarray
    initial_slope: float
    predicted_change: float


def choose_approximate_dtype(data: Data, problem: Problem) -> Any:
    """Return the precision that is enough for vectors that only decide a direction."""
    is_in_range = _MIN_FLOAT32_VALUE < problem.baseline.value < _MAX_FLOAT32_VALUE
    # The exponential in the Poisson loss can overflow at any trial point.
    return data.dtype if is_in_range and problem.loss.kind != Kind.POISSON else np.float64


class Objective:
    def __init__(self, data: Data, problem: Problem) -> None:
        self._partition, self._blocks, self._problem = data.partition, data.blocks, problem
        is_on_client = data.partition.is_on_client
        self._dtype = np.float64 if is_on_client else choose_approximate_dtype(data, problem)

    def evaluate(
        self,
        find_point: Callable[..., Any],
        finish: Finish | None,
        *values: RangeValue,
        prepare: Callable[..., Any] | None = None,
    ) -> tuple[Evaluation, Any]:
        """Evaluate at ``find_point(features, *values)``: a space, a point and a ``_LineStep``.

        Also return the sums for a ``Trial``, unless the last of those is None.
        """
        result = self._partition.exchange(
            functools.partial(_send_point, self._dtype, find_point),
            functools.partial(_compute_gradient, self._problem.loss),
            functools.partial(_receive_gradient, self._problem, finish),
            self._blocks,
            values,
            prepare=prepare,
        )
        terms, sums, line_sums = result.range_total
        return Evaluation(result.value, result.shard_total[0], terms, sums, self._dtype), line_sums

    def evaluate_start(self, start: Model | None, finish: Finish | None = None) -> Evaluation:
        values = []
        if start is not None:  # which may be near the optimum already
            values, self._dtype = [scatter_model(self._partition, start)], np.float64
        find_point = functools.partial(_find_first_point, self._problem)
        evaluation, _ = self.evaluate(find_point, finish, *values)
        self._partition.release(*values)
        return evaluation

    def search_line(
        self,
        start: Evaluation,
        find_direction: Callable[..., np.ndarray],
        *values: RangeValue,
        prepare: Callable[..., Any] | None = None,
        finish: Finish | None = None,
    ) -> tuple[Evaluation | None, float]:
        """Search along ``find_direction(position, *values)``, which the ranges compute each trial.

        If ``prepare(position, *values)`` is given, it returns a context and a partial result, and
        the call is ``find_direction(position, context, total)``.

        Return the accepted evaluation or None, and the initial directional derivative.
        """
        trials: list[Trial] = []
        prepare_range = prepare and functools.partial(_prepare_direction, prepare)

        def try_step(step: float) -> Trial:
            if trials:
                self._partition.release(trials.pop().result.state)
            find_point = functools.partial(_take_step, self._problem.penalty, find_direction, step)
            evaluation, line_sums = self.evaluate(
                find_point, finish, start.state, *values, prepare=prepare_range
            )
            trials.append(Trial(evaluation, evaluation.value, *line_sums))
            return trials[0]

        accepted = search_line(try_step, start.value)
        if accepted is None and self._dtype != np.float64:
            self._dtype = np.float64
            accepted = search_line(try_step, start.value)
        if accepted:
            if start.value - accepted.value < _MIN_FLOAT32_GAIN * start.value:
                self._dtype = np.float64
            return accepted.result, accepted.initial_slope
        self._partition.release(trials[0].result.state)
        return None, trials[0].initial_slope

    def estimate_gap(self, evaluation: Evaluation, progress: float, stalled: bool) -> Gap:
        loss = evaluation.loss
        return relative_gap(self._problem, evaluation.terms, loss, loss, progress, stalled)

    def predict_decrease(self, evaluation: Evaluation) -> float:
        """Return the first-order decrease of a preconditioned gradient step."""
        options = (self._problem.curvature(evaluation.value), self._problem.penalty.l2)
        return self._partition.reduce(
            functools.partial(_predict_decrease, *options), evaluation.state
        )

    def get_model(self, evaluation: Evaluation) -> PartitionedModel:
        select = functools.partial(_select_model, evaluation.dtype)
        return PartitionedModel(self._partition, evaluation.state, select)


def _select_model(dtype: Any, features: FeatureRange, position: Position) -> Model:
    weights, intercept = position.space.model(position.point)
    return Model(weights.astype(dtype, copy=False), intercept)


def _find_first_point(
    problem: Problem, features: FeatureRange, start: Model | None = None
) -> tuple[Space, np.ndarray, None]:
    space = Space(features, problem)
    return space, space.point(start), None


def _prepare_direction(
    prepare: Callable[..., Any], features: FeatureRange, start: Position, *values: Any
) -> tuple[tuple[Position, Any], Any]:
    context, partial = prepare(start, *values)
    return (start, context), partial


def _take_step(
    penalty: Penalty,
    find_direction: Callable[..., np.ndarray],
    step: float,
    features: FeatureRange,
    start: Position,
    *values: Any,
) -> tuple[Space, np.ndarray, _LineStep]:
    """Under an L1 penalty, a weight that would cross zero stops there."""
    direction = find_direction(start, *values)
    if penalty.l1:
        start.project_direction(direction)
    point = combine(1.0, start.point, np.array([step]), [direction], np.empty_like(direction))
    slope = dot(start.steepest, direction)
    predicted_change = step * slope
    if penalty.l1:
        penalty.keep_signs(start.point[:-1], start.steepest[:-1], point[:-1])
        predicted_change = dot(start.steepest, point - start.point)
    return start.space, point, _LineStep(start, direction, slope, predicted_change)


def _send_point(dtype: Any, find_point: Callable[..., Any], *args: Any) -> tuple[Any, Any, Any]:
    space, point, _ = context = find_point(*args)
    weights = point[:-1]
    if dtype != point.dtype:
        point[:-1] = weights = weights.astype(dtype)
    return context, weights, space.model(point).intercept


def _compute_gradient(loss: Loss, block: Block, weights: np.ndarray, intercept: np.ndarray) -> Any:
    value, gradient, intercept_gradient = block.sweep(loss, weights, intercept)
    return None, gradient.astype(weights.dtype, copy=False), (value, intercept_gradient)


def _receive_gradient(
    problem: Problem,
    finish: Finish | None,
    features: FeatureRange,
    context: tuple[Space, np.ndarray, _LineStep | None],
    table: np.ndarray,
    shard_sums: tuple[float, np.ndarray],
) -> tuple[Position, Any]:
    space, point, line = context
    gradient = space.gradient(table.astype(np.float64, copy=False), shard_sums[1])
    steepest = gradient.copy()
    problem.penalty.add_steepest(point[:-1], steepest[:-1])
    position, sums = Position(space, point, gradient, steepest), None
    if finish is not None:
        position, sums = finish(position, line and line.start)
    line_sums = line and (line.initial_slope, dot(steepest, line.direction), line.predicted_change)
    return position, (measure_gap(problem, space, point, gradient), sums, line_sums)


def _predict_decrease(
    curvature: float, l2: float, features: FeatureRange, position: Position
) -> float:
    return position.get_preconditioner(curvature, l2).compute_squared_norm(position.steepest)
