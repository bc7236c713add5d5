"""Preconditioned L-BFGS and, under an L1 penalty, OWL-QN (Andrew and Gao, 2007).

The two-loop recursion runs on the dot products of the history's vectors, as in vector-free L-BFGS
(Chen, Wang and Zhou, 2014), so the vectors stay in their feature ranges. An iteration nearly always
takes one evaluation, which is one round trip.

OWL-QN here holds only the zeros to the signs of their slopes, and drops the zeros that stay from
the history. Holding every weight to its slope's sign, as the paper does, throws away most of the
step when columns are correlated.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsv

from dasktrain.linear.data import Data
from dasktrain.linear.partition import HISTORY_BYTES
from dasktrain.linear.solvers.gap import WINDOW
from dasktrain.linear.solvers.history import History
from dasktrain.linear.solvers.objective import (
    Evaluation,
    Objective,
    Position,
    choose_approximate_dtype,
)
from dasktrain.linear.solvers.preconditioner import Preconditioner
from dasktrain.linear.solvers.problem import Iterate, Model, Problem
from dasktrain.runtime import Scope
from dasktrain.vectors import combine, dot_each

_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 5, 100


@dataclass(frozen=True)
class _State(Position):
    """Under an L1 penalty, ``free_history`` has the ``free`` entries of the flattened tables."""

    history: History
    free: np.ndarray | None = None
    free_history: History | None = None

    def get_free_gradient(self) -> np.ndarray:
        return self.steepest.reshape(-1) if self.free is None else self.steepest.take(self.free)

    def get_free_preconditioner(self, curvature: float, l2: float) -> Preconditioner:
        whole = self.get_preconditioner(curvature, l2)
        if self.free is None:
            return whole
        return whole._replace(squares=whole.squares.take(self.free // whole.width), width=1)


class _Sums(NamedTuple):
    """Each ``s_i . g``, the last columns of the matrix of ``s_i . y_j``, and ``g . H g``."""

    move_gradient: np.ndarray
    move_change: np.ndarray
    predicted_decrease: float


@dataclass(frozen=True)
class _Recursion:
    """The two-loop recursion, in which each loop is a triangular solve.

    ``valid`` has the indices, among the last ``len(alphas)`` pairs, of those with positive
    curvature, and ``matrix`` their ``s_i . y_j``. The others have coefficients of 0.
    """

    curvature: float
    l2: float
    valid: np.ndarray
    matrix: np.ndarray
    alphas: np.ndarray

    @classmethod
    def create(cls, problem: Problem, current: Evaluation, products: np.ndarray) -> _Recursion:
        valid, alphas = np.flatnonzero(products.diagonal() > 0), np.zeros(len(products))
        matrix = products[np.ix_(valid, valid)]
        if len(valid):
            alphas[valid] = dtrsv(matrix, -current.sums.move_gradient[valid])
        return cls(problem.curvature(current.value), problem.penalty.l2, valid, matrix, alphas)

    def _get_history(self, state: _State) -> History:
        return (state.free_history or state.history).take_last(len(self.alphas))

    def apply_first_loop(self, state: _State) -> tuple[np.ndarray, tuple[np.ndarray, float]]:
        """Return ``r = H (-g - alphas . y)``, each ``y_i . r``, and the newest ``y . H y``."""
        changes, gradient = self._get_history(state).changes, state.get_free_gradient()
        vector = combine(-1.0, gradient, -self.alphas, changes, np.empty(len(gradient)))
        newest = changes[self.valid[-1]] if len(self.valid) else gradient
        change_norm = state.get_free_preconditioner(self.curvature, self.l2).apply(vector, newest)
        return vector, (dot_each(changes, vector), change_norm)

    def apply_second_loop(
        self, state: _State, vector: np.ndarray, sums: tuple[np.ndarray, float]
    ) -> np.ndarray:
        """Overwrite ``vector``, given the first loop's ``sums``, and return the direction."""
        if len(valid := self.valid):
            (change_products, change_norm), factors = sums, np.zeros(len(self.alphas))
            scale = float(self.matrix[-1, -1] / change_norm) if change_norm > 0 else 1.0
            target = self.matrix.diagonal() * self.alphas[valid] - scale * change_products[valid]
            factors[valid] = dtrsv(self.matrix, target, trans=1)
            combine(scale, vector, factors, self._get_history(state).moves, vector)
        if state.free is None:
            return vector.reshape(state.point.shape)
        direction = np.zeros_like(state.point)
        direction.put(state.free, vector)
        return direction


def solve(
    scope: Scope, data: Data, problem: Problem, start: Model | None, saved: dict[str, Any] | None
) -> Iterator[Iterate]:
    objective, partition = Objective(data, problem), data.partition
    pair_bytes = 16 * (data.columns.members.count + 1) * data.n_outputs
    max_pair_count = int(np.clip(HISTORY_BYTES // pair_bytes, _MIN_PAIR_COUNT, _MAX_PAIR_COUNT))
    dtype = choose_approximate_dtype(data, problem)
    history, products = History([], []), np.zeros((0, 0))
    if saved and "history" in saved and partition.is_on_client:
        history, products = History(**saved["history"]), saved["products"]
    finish = functools.partial(_create_state, problem, problem.baseline.curvature, history)
    current = objective.evaluate_start(start, finish)
    values = saved["values"] if saved else [current.value]
    products = _extend_products(products, current.sums.move_change)
    for index in itertools.count():
        recursion = _Recursion.create(problem, current, products)
        options = (problem, recursion.curvature, dtype, min(len(products), max_pair_count - 1))
        accepted, _ = objective.search_line(
            current,
            recursion.apply_second_loop,
            prepare=recursion.apply_first_loop,
            finish=functools.partial(_extend_history, *options),
        )
        # After a failure, try once more from the plain gradient.
        stalled = accepted is None and not len(recursion.valid)
        if accepted is None:
            products = np.zeros((0, 0))
        else:
            if index == 0:  # the caller releases the states that are yielded
                partition.release(current.state)
            current, products = accepted, _extend_products(products, accepted.sums.move_change)
        values = [*values[-WINDOW:], current.value]
        progress = (
            objective.predict_decrease(current) if stalled else _get_progress(current, values)
        )
        gap = objective.estimate_gap(current, progress, stalled)
        state: dict[str, Any] = {"values": values}
        # A partitioned history would make a snapshot several times larger, to save few iterations.
        if partition.is_on_client:
            history = current.state.history.take_last(len(products))
            state |= {"history": vars(history), "products": products}
        yield Iterate(objective.get_model(current), current.value, gap, state, stalled)


def _get_progress(current: Evaluation, values: list[float]) -> float:
    """Return what the last rounds gained, or what a gradient step predicts if that is more."""
    if len(values) <= WINDOW:
        return math.inf if current.sums.predicted_decrease else 0.0
    return max(values[0] - values[-1], current.sums.predicted_decrease)


def _extend_products(products: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the matrix of ``s_i . y_j`` for ``i <= j``, given its last ``columns``."""
    count, old_count = len(columns), len(columns) - columns.shape[1]
    extended, start = np.zeros((count, count)), len(products) - old_count
    extended[:old_count, :old_count] = products[start:, start:]
    extended[:, old_count:] = columns
    return extended


def _create_state(
    problem: Problem,
    curvature: float,
    history: History,
    position: Position,
    previous: _State | None,
) -> tuple[_State, _Sums]:
    """Measure a history: without an L1 penalty, only the pair that is new since ``previous``."""
    fields = (position.space, position.point, position.gradient, position.steepest, history)
    if problem.penalty.l1:
        free = np.flatnonzero(position.find_free_entries())
        free_history, columns = history.restrict(free)
        state = _State(*fields, free, free_history)
    else:
        state, columns = _State(*fields), np.empty((len(history.moves), int(previous is not None)))
        if previous is not None:
            columns[:, 0] = dot_each(history.moves, history.changes[-1])
    gradient = state.get_free_gradient()
    preconditioner = state.get_free_preconditioner(curvature, problem.penalty.l2)
    move_gradient = dot_each((state.free_history or history).moves, gradient)
    return state, _Sums(move_gradient, columns, preconditioner.compute_squared_norm(gradient))


def _extend_history(
    problem: Problem,
    curvature: float,
    dtype: Any,
    kept_count: int,
    position: Position,
    previous: _State,
) -> tuple[_State, _Sums]:
    points, gradients = (position.point, previous.point), (position.gradient, previous.gradient)
    kept = previous.history.take_last(kept_count)
    history = kept.with_pair(points, gradients, problem.penalty.l2, dtype)
    return _create_state(problem, curvature, history, position, previous)
