"""What every batch solver is given, and what it gives back.

They all minimise ``sum(weight * loss(X @ w + b)) + penalty(w)``. A *point* is a table with a column
for each output: a row for each of the data's columns that occurs, and a last row for ``b``.
Each feature range has its own rows of a point, and a last row whose sum over the ranges is ``b``.

A solver is an endless generator, ``solve(scope, data, problem, start, saved)``. ``start`` is a
model to begin from, or None, and ``saved`` is the ``state`` of the iterate that ``start`` was.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.partition import Partition, RangeValue
from dasktrain.losses import Kind, Loss
from dasktrain.penalties import Penalty
from dasktrain.runtime import ShardedData

#: A column whose spread is under this share of its mean is scaled as if it had that spread.
LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class Baseline:
    """A loss, and the model that has only an intercept. Its figures need only be rough.

    ``curvature`` is the second derivative for a unit of weight, and ``unit`` is a large change in
    the raw prediction.
    """

    loss: Loss
    intercept: np.ndarray
    value: float
    curvature: float
    unit: float = 1.0


@dataclass(frozen=True)
class Problem:
    baseline: Baseline
    penalty: Penalty
    fit_intercept: bool
    depth: int
    seed: int
    local_solver: Any

    @property
    def loss(self) -> Loss:
        return self.baseline.loss

    def curvature(self, value: float) -> float:
        """Guess the loss's mean second derivative where the objective is ``value``."""
        if self.loss.kind in (Kind.SQUARED, Kind.POISSON):
            return self.baseline.curvature
        # It falls as the rows come to fit. Erring low takes fewer iterations, since rare columns
        # are fitted long before the rest.
        return 0.3 * self.baseline.curvature * min(1.0, max(1e-30, value / self.baseline.value))


class Model(NamedTuple):
    """The weights of the columns that occur, and the intercept for the user's own columns."""

    weights: np.ndarray
    intercept: np.ndarray

    def scaled(self, factors: np.ndarray | None) -> Model:
        """Return the same model for columns that have not been multiplied by ``factors``."""
        return self if factors is None else Model(self.weights * factors[:, None], self.intercept)


def scatter_model(partition: Partition, model: Model | None) -> RangeValue:
    """Store each range's rows of ``model``. None stays None, and is no range value."""
    if model is None:
        return None
    return partition.scatter(
        lambda rows, has_intercept: Model(model.weights[rows], model.intercept * has_intercept)
    )


@dataclass(frozen=True, eq=False)
class PartitionedModel:
    """``select(features, value)`` returns a range's weights, and its term of the intercept."""

    partition: Partition
    value: RangeValue
    select: Callable[[FeatureRange, Any], Model]

    def gather(self) -> Model:
        parts = self.partition.gather(self.select, self.value)
        if len(parts) == 1:
            return parts[0]
        weights, intercept_terms = zip(*parts, strict=True)
        return Model(np.concatenate(weights), np.sum(intercept_terms, axis=0))

    def exchange(self, compute: Any, receive: Any, shards: ShardedData, **options: Any) -> Any:
        """Run an exchange that sends the weights and the intercept, with the model as context."""
        send = functools.partial(_send_model, self.select)
        return self.partition.exchange(send, compute, receive, shards, [self.value], **options)


def _send_model(select: Any, features: FeatureRange, value: Any) -> tuple[Any, Any, Any]:
    model = select(features, value)
    return model, *model


def get_value(features: FeatureRange, value: Any) -> Any:
    """The ``select`` function of a range value that is a ``Model``."""
    return value


class Gap(NamedTuple):
    """The relative gap to the optimum: an ``estimate``, which is at most the proven ``bound``."""

    estimate: float
    bound: float


@dataclass(frozen=True)
class Iterate:
    """A round's model, its objective, and the estimated relative gap to the optimum.

    ``stalled`` says that rounding allows no better. Nothing in ``state`` changes afterwards. If
    it is a function, it gathers the state from the model's range value and from ``held``. The
    caller owns those two once they are yielded, and releases them when a later iterate omits them.
    """

    model: Model | PartitionedModel
    value: float
    gap: Gap
    state: dict[str, Any] | Callable[[], dict[str, Any]]
    stalled: bool = False
    extras: dict[str, float] = field(default_factory=dict)
    held: tuple[ShardedData, ...] = ()


class Space(Sized):
    """The coordinates in which a solver works on one range: some columns are centred.

    That moves only the intercept, which is free, and much improves the conditioning. It takes the
    common columns whose mean is at least ``least_offset`` times their spread. ``squares`` has each
    row of a point's weighted sum of squares, after centring. Its last entry is 0 unless this range
    fits the intercept, so solvers leave the other ranges' last rows constant.

    ``overlap`` and ``squared_row_norm`` are terms of sums over the ranges.
    """

    def __init__(self, features: FeatureRange, problem: Problem, least_offset: float = 0.0) -> None:
        self._problem, self._has_intercept = problem, features.has_intercept
        mean, variance = features.common_mean, features.common_variance
        chosen = (mean**2 >= least_offset**2 * variance) & problem.fit_intercept
        weight_sum = features.weight_sum
        self.centred, self.centre = features.common[chosen], mean[chosen]
        self.squares = np.empty(features.size + 1)
        self.squares[:-1] = features.sum_of_squares
        self.squares[-1] = weight_sum * (problem.fit_intercept and features.has_intercept)
        floor = (LEAST_SPREAD * self.centre) ** 2
        self.squares[self.centred] = (variance[chosen] + floor) * weight_sum
        # How many of the other columns the intercept can stand in for, roughly.
        rare = features.count.sum(dtype=np.float64) - features.count[features.common].sum()
        level = mean**2 / np.maximum(mean**2 + variance, 1e-300)
        self.overlap = float(rare / weight_sum + level[~chosen].sum())
        self.squared_row_norm = float(self.squares[:-1].sum() / weight_sum)

    def point(self, model: Model | None) -> np.ndarray:
        """Return a range's model as a new point. None is the model that has only an intercept."""
        problem = self._problem
        point = np.zeros((len(self.squares), len(problem.baseline.intercept)))
        point[-1] = problem.baseline.intercept * self._has_intercept
        if model is not None:
            point[:-1] = model.weights
            point[:-1][self.squares[:-1] == 0] = 0
            point[-1] = model.intercept + self.centre @ model.weights[self.centred]
            if problem.loss.kind == Kind.SOFTMAX and not problem.penalty.l1:
                point -= point.mean(axis=1, keepdims=True)  # which changes no probability
        point[-1] *= problem.fit_intercept
        return point

    def model(self, point: np.ndarray) -> Model:
        """Return the range's weights, and its term of the intercept."""
        return Model(point[:-1], point[-1] - self.centre @ point[self.centred])

    def gradient(self, table: np.ndarray, by_intercept: np.ndarray) -> np.ndarray:
        """Convert a gradient in the user's coordinates, in place. This sets the last row."""
        by_intercept = by_intercept * self._problem.fit_intercept
        table[self.centred] -= np.multiply.outer(self.centre, by_intercept)
        table[-1] = by_intercept * self._has_intercept
        return table
