"""Newton's method for data too wide for a whole Hessian: conjugate gradients find each step.

Each of their products is one exchange, which sends a direction to the shards and sums a table of
the same size. The rows' curvature stays beside the shards for the iteration.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.linear.data import Data
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.partition import RangeValue
from dasktrain.linear.solvers import hessians
from dasktrain.linear.solvers.objective import Evaluation, Objective, Position
from dasktrain.linear.solvers.problem import Iterate, Model, Problem, Space
from dasktrain.linear.solvers.search import (
    ConjugateState,
    ConjugateSums,
    iterate_conjugate_gradients,
)
from dasktrain.runtime import Scope
from dasktrain.vectors import add_multiple

_ACCURACY, _MAX_PRODUCTS = 0.1, 100


@dataclass(frozen=True)
class _System(Sized):
    """A range's part of the Newton system. ``damping`` is added to the diagonal, unless None."""

    space: Space
    damping: np.ndarray | None
    vectors: ConjugateState


def solve(
    scope: Scope, data: Data, problem: Problem, start: Model | None, saved: dict[str, Any] | None
) -> Iterator[Iterate]:
    objective, partition = Objective(data, problem), data.partition
    current = objective.evaluate_start(start)
    damping, gains = (saved["damping"], saved["gains"]) if saved else (0.0, [math.inf] * 3)
    for index in itertools.count():
        system, alpha = _solve_system(data, problem, current, damping)
        find_direction = functools.partial(_compute_direction, alpha)
        accepted, slope = objective.search_line(current, find_direction, system)
        partition.release(system)
        predicted, gain = -slope, current.value - (accepted or current).value
        stalled = accepted is None and (damping >= 1 or predicted == 0)
        # The model holds only near the point if rows change sides or weights reach zero. Damping
        # shortens the steps most in the flat directions, where it is most wrong.
        if accepted is None:
            damping = max(1.0, damping)
        else:
            damping = max(1e-3, 4 * damping) if gain < predicted / 8 else damping / 4
            if index == 0:  # the caller releases the states that are yielded
                partition.release(current.state)
        current, gains = accepted or current, [*gains[1:], max(gain, predicted)]
        progress = objective.predict_decrease(current) if stalled else sum(gains)
        gap = objective.estimate_gap(current, progress, stalled)
        state = {"damping": damping, "gains": gains}
        yield Iterate(objective.get_model(current), current.value, gap, state, stalled)


def _solve_system(
    data: Data, problem: Problem, current: Evaluation, damping: float
) -> tuple[RangeValue, float]:
    """Return the ranges' last ``_System``, and the ``alpha`` that gives the step from it."""
    partition, shards = data.partition, data.shards.parts
    system, curvature, _, _ = partition.exchange(
        _send_position,
        functools.partial(hessians.compute_curvature, problem.loss),
        functools.partial(_create_system, problem, current.value, damping),
        shards,
        [current.state],
        keeps_shard_state=True,
    )
    assert curvature is not None
    receive = functools.partial(_receive_product, problem.penalty.l2)

    def advance(alpha: float, beta: float) -> ConjugateSums:
        nonlocal system
        send = functools.partial(_send_direction, alpha, beta)
        result = partition.exchange(
            send, hessians.multiply_hessian, receive, shards, [system], [curvature]
        )
        partition.release(system)
        system = result.value
        return result.range_total

    alpha = iterate_conjugate_gradients(advance, _ACCURACY, _MAX_PRODUCTS)
    partition.scope.release(curvature)
    return system, alpha


def _send_position(features: FeatureRange, position: Position) -> tuple[Any, Any, Any]:
    return position, *position.space.model(position.point)


def _create_system(
    problem: Problem,
    value: float,
    damping: float,
    features: FeatureRange,
    position: Position,
    diagonal: np.ndarray,
    intercept_diagonal: np.ndarray,
) -> tuple[_System, None]:
    space, penalty = position.space, problem.penalty
    # These rows' sums of squares are about their means, and the intercept's may be 0.
    rows = np.append(space.centred, features.size)
    diagonal[rows] = np.outer(space.squares[rows], intercept_diagonal) / features.weight_sum
    # A column whose rows are all past the margin has no curvature, until a step brings them back.
    diagonal += 0.01 * problem.curvature(value) * space.squares[:, None]
    added = damping * diagonal if damping else None
    diagonal *= 1 + damping
    diagonal[:-1] += penalty.l2
    inverse = np.reciprocal(diagonal, out=diagonal, where=diagonal > 0)
    # With no penalty, rounding would give constant columns huge weights that cancel the intercept.
    if problem.fit_intercept and not (penalty.l1 or penalty.l2):
        inverse[features.common[features.common_variance == 0]] = 0
    if penalty.l1:
        inverse *= position.find_free_entries()
    return _System(space, added, ConjugateState.create(position.steepest, inverse)), None


def _send_direction(
    alpha: float, beta: float, features: FeatureRange, system: _System
) -> tuple[Any, Any, Any]:
    system = replace(system, vectors=system.vectors.advance(alpha, beta))
    return system, *system.space.model(system.vectors.direction)


def _receive_product(
    l2: float, features: FeatureRange, system: _System, table: np.ndarray, by_intercept: np.ndarray
) -> tuple[_System, ConjugateSums]:
    product, direction = system.space.gradient(table, by_intercept), system.vectors.direction
    add_multiple(l2, direction[:-1], product[:-1])
    if system.damping is not None:
        product += system.damping * direction
    vectors, sums = system.vectors.with_product(product)
    return replace(system, vectors=vectors), sums


def _compute_direction(alpha: float, position: Position, system: _System) -> np.ndarray:
    return system.vectors.compute_step(alpha)
