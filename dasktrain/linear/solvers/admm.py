"""A shard's part of consensus ADMM (Boyd et al., 2011). See ``consensus``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dasktrain.linear.blocks import Block, Copier
from dasktrain.linear.solvers.local import Coupling, LocalResult, LocalSums, Method, RoundConfig
from dasktrain.linear.solvers.problem import Model
from dasktrain.linear.solvers.search import Memory, backtrack, conjugate_gradients
from dasktrain.vectors import dot

_ACCURACY, _MAX_STEPS = 0.3, 50


class _Position(NamedTuple):
    point: np.ndarray
    value: float
    steepest: np.ndarray


class LocalObjective:
    """What a local solver minimises: smooth, strongly convex and scaled, over flat vectors.

    It is the shard's loss, less the linear term of its dual variable, plus the proximal term around
    ``point``. Calling it returns the value and the gradient. It stores arrays with ``put``.
    """

    def __init__(
        self,
        block: Block,
        coupling: Coupling,
        dual: np.ndarray | None,
        point: Model,
        config: RoundConfig,
        put: Copier,
    ) -> None:
        self._block, self._problem = block, config.problem
        self._point = put(np.vstack(point)).astype(np.float64)
        self._cache: tuple[np.ndarray, float, np.ndarray] | None = None
        squares = put(coupling.squares).astype(np.float64)[:, None]
        l2_terms = self._problem.penalty.l2 * put(coupling.l2_fraction)[:, None]
        self.proximal_weights = weights = l2_terms + config.rho * squares
        self.loss, gradient = self.evaluate_loss(np.zeros_like(self._point))
        self.dual = gradient * config.is_warm if dual is None else put(dual)
        diagonal = weights + 0.3 * self._problem.baseline.curvature * squares
        self._scale = np.where(weights > 0, np.maximum(diagonal, 1e-300) ** -0.5, 0)

    def to_step(self, x: np.ndarray) -> np.ndarray:
        """Return the step from the point that the flat, scaled ``x`` stands for."""
        return self._scale * np.reshape(x, self._point.shape)

    def evaluate_loss(self, step: np.ndarray) -> tuple[float, np.ndarray]:
        if self._cache is None or not np.array_equal(self._cache[0], step):
            raw = self._forward(self._point + step)
            value, slope = self._block.evaluate(self._problem.loss, raw)
            self._cache = step, value, self._backward(slope)
        return self._cache[1:]

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        step = self.to_step(x)
        (value, gradient), proximal = self.evaluate_loss(step), self.proximal_weights * step
        value += dot(proximal / 2 - self.dual, step)
        return value, (self._scale * (gradient - self.dual + proximal)).reshape(-1)

    def measure_error(self, step: np.ndarray) -> float:
        """Return the square of the gradient, divided by the proximal weights."""
        weights = self.proximal_weights
        gradient = self.evaluate_loss(step)[1] - self.dual + weights * step
        return dot(gradient, gradient / np.where(weights > 0, weights, np.inf))

    def is_solved(self, x: np.ndarray) -> bool:
        """Return whether the error at ``x``, relative to its step, lets ADMM converge."""
        step = self.to_step(x)
        return self.measure_error(step) <= _ACCURACY**2 * dot(step, self.proximal_weights * step)

    def hessian(self, x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that multiplies a vector by the Hessian at ``x``."""
        raw = self._forward(self._point + self.to_step(x))
        curvature = self._block.curvature(self._problem.loss, raw)

        def multiply(vector: np.ndarray) -> np.ndarray:
            step = self.to_step(vector)
            product = self._backward(curvature.times(self._forward(step)[:, :, None])[:, :, 0])
            return (self._scale * (product + self.proximal_weights * step)).reshape(-1)

        return multiply

    def _forward(self, point: np.ndarray) -> np.ndarray:
        return self._block.X.dot(point[:-1]) + point[-1]

    def _backward(self, slope: np.ndarray) -> np.ndarray:
        by_intercept = self._block.add_rows(slope) * self._problem.fit_intercept
        return np.vstack([self._block.X.transpose_dot(slope), by_intercept])


def solve_subproblem(
    block: Block, coupling: Coupling, dual: np.ndarray | None, point: Model, config: RoundConfig
) -> LocalResult:
    with block.on_device() as (put, fetch):
        objective = LocalObjective(block, coupling, dual, point, config, put)
        step = objective.to_step(_minimise(objective, config.problem.local_solver))
        value, gradient = objective.evaluate_loss(step)
        proximal = objective.proximal_weights * step
        new_dual = fetch(objective.dual - proximal)
        change = new_dual if config.is_first else fetch(-proximal)
        table = np.concatenate([change, fetch(gradient)], axis=1, dtype=point.weights.dtype)
        # The local solver's error counts towards the primal residual, which raises rho to suit.
        squared_change = dot(proximal, step) + objective.measure_error(step)
        height = value - dot(gradient, step)
    return new_dual, table[:-1], LocalSums(objective.loss, height, squared_change, table[-1].copy())


METHOD = Method(solve_subproblem)


def _minimise(objective: LocalObjective, solver: Any) -> np.ndarray:
    start = np.zeros_like(objective.dual).reshape(-1)
    if not callable(solver):
        return LOCAL_SOLVERS[solver](objective, start)
    solution = np.asarray(solver(objective, start))
    is_vector = solution.shape == start.shape and solution.dtype.kind == "f"
    if not (is_vector and np.isfinite(solution).all()):
        raise ValueError(
            f"local_solver must return a vector of {len(start)} finite numbers, like the start "
            f"that it is given, but returned {solution!r:.80}."
        )
    return solution


def _descend(objective: LocalObjective, start: np.ndarray, newton: bool) -> np.ndarray:
    def evaluate(x: np.ndarray) -> _Position:
        return _Position(x, *objective(x))

    current, memory = evaluate(start), Memory()
    for _ in range(_MAX_STEPS):
        if newton:
            multiply = objective.hessian(current.point)
            direction = conjugate_gradients(multiply, current.steepest, 1.0, 0.03, _MAX_STEPS)
        else:
            direction = memory.direction(current.steepest, 1.0)
        if (new := backtrack(evaluate, current, direction)) is None:
            break
        memory = memory.with_pair(new.point - current.point, new.steepest - current.steepest, 10)
        current = new
        if objective.is_solved(current.point):
            break
    return current.point


LOCAL_SOLVERS: dict[str, Callable[[LocalObjective, np.ndarray], np.ndarray]] = {
    "lbfgs": lambda objective, start: _descend(objective, start, newton=False),
    "newton": lambda objective, start: _descend(objective, start, newton=True),
}
