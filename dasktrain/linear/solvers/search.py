"""Line search and conjugate gradients, from scalars, and their forms for arrays in one process."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.linear.solvers.gap import ROUNDING
from dasktrain.vectors import add_multiple, dot

_MAX_TRIALS = 30


class Trial(NamedTuple):
    """A step along a direction: the objective there, and the directional derivatives at both ends.

    ``predicted_change`` is the first-order estimate of the objective's change.
    """

    result: Any
    value: float
    initial_slope: float
    slope: float
    predicted_change: float


def search_line(try_step: Callable[[float], Trial], value: float) -> Trial | None:
    """Backtrack from ``value`` to a sufficient decrease, which is enough for a convex loss.

    Return the last trial, or None if the search fails.
    """
    step = 1.0
    for _ in range(_MAX_TRIALS):
        trial = try_step(step)
        slope, excess = trial.initial_slope, trial.value - value
        if not slope < 0:
            break
        if abs(excess) <= ROUNDING * value:
            # The values are too close to compare, but the slope still shows progress.
            if abs(trial.slope) < -slope * (1 - 1e-3):
                return trial
            if -step * slope <= ROUNDING * value:
                break
        elif excess <= 1e-4 * min(0.0, trial.predicted_change):
            return trial
        curvature = excess - slope * step
        minimiser = -slope * step / (2 * curvature) if 0 < curvature < math.inf else 0
        step *= min(0.5, max(0.05, minimiser))
    return None


class Evaluated(Protocol):
    @property
    def point(self) -> np.ndarray: ...
    @property
    def value(self) -> float: ...
    @property
    def steepest(self) -> np.ndarray:
        """The objective's gradient or, where it has none, its shortest subgradient."""


_Position = TypeVar("_Position", bound=Evaluated)


def backtrack(
    evaluate: Callable[[np.ndarray], _Position], start: _Position, direction: np.ndarray
) -> _Position | None:
    """As ``search_line``, along an array."""
    slope = dot(start.steepest, direction)

    def try_step(step: float) -> Trial:
        point = step * direction
        point += start.point
        end = evaluate(point)
        return Trial(end, end.value, slope, dot(end.steepest, direction), step * slope)

    trial = search_line(try_step, start.value) if slope < 0 else None
    return trial and trial.result


@dataclass(frozen=True)
class Memory:
    """The last changes in the point and in the gradient, and their products."""

    moves: list[np.ndarray] = field(default_factory=list)
    changes: list[np.ndarray] = field(default_factory=list)
    products: list[float] = field(default_factory=list)

    def with_pair(self, move: np.ndarray, change: np.ndarray, n_pairs: int) -> Memory:
        if not (product := dot(move, change)) > 0:
            return self
        pairs = ([*self.moves, move], [*self.changes, change], [*self.products, product])
        return Memory(pairs[0][-n_pairs:], pairs[1][-n_pairs:], pairs[2][-n_pairs:])

    def direction(self, gradient: np.ndarray, inverse: np.ndarray | float) -> np.ndarray:
        """Return the quasi-Newton step, by the two-loop recursion (Nocedal, 1980).

        ``inverse`` is a first guess at the inverse Hessian's diagonal.
        """
        pairs = list(zip(self.moves, self.changes, self.products, strict=True))
        direction, factors = -gradient, []
        for move, change, product in reversed(pairs):
            factors.append(dot(move, direction) / product)
            add_multiple(-factors[-1], change, direction)
        direction *= inverse
        if pairs and (size := dot(pairs[-1][1], pairs[-1][1] * inverse)) > 0:
            direction *= pairs[-1][2] / size
        for (move, change, product), factor in zip(pairs, reversed(factors), strict=True):
            add_multiple(factor - dot(change, direction) / product, move, direction)
        return direction


class ConjugateSums(NamedTuple):
    """With direction ``p``, residual ``r``, Hessian ``H`` and preconditioner ``M``."""

    r_m_r: float
    p_h_p: float
    r_m_hp: float
    hp_m_hp: float


@dataclass(frozen=True)
class ConjugateState(Sized):
    """The vectors of conjugate gradients. ``product`` is the Hessian times ``direction``."""

    inverse: Any
    step: np.ndarray
    residual: np.ndarray
    direction: np.ndarray
    product: Any = None

    @classmethod
    def create(cls, gradient: np.ndarray, inverse: np.ndarray | float) -> ConjugateState:
        return cls(inverse, np.zeros_like(gradient), -gradient, -gradient * inverse)

    def compute_step(self, alpha: float) -> np.ndarray:
        step = alpha * self.direction
        step += self.step
        return step

    def advance(self, alpha: float, beta: float) -> ConjugateState:
        if self.product is None:
            return self
        residual = -alpha * self.product
        residual += self.residual
        direction = residual * self.inverse
        add_multiple(beta, self.direction, direction)
        return ConjugateState(self.inverse, self.compute_step(alpha), residual, direction)

    def with_product(self, product: np.ndarray) -> tuple[ConjugateState, ConjugateSums]:
        residual, scaled = self.residual, product * self.inverse
        sums = ConjugateSums(
            dot(residual, residual * self.inverse),
            dot(self.direction, product),
            dot(residual, scaled),
            dot(product, scaled),
        )
        return ConjugateState(self.inverse, self.step, residual, self.direction, product), sums


def iterate_conjugate_gradients(
    advance: Callable[[float, float], ConjugateSums], accuracy: float, max_products: int
) -> float:
    """Return the ``alpha`` for which the last state's ``compute_step`` is about Newton's step.

    ``advance(alpha, beta)`` advances the state and multiplies. The next residual's norm follows
    from its sums, so an iteration needs one reduction.
    """
    alpha = beta = initial_norm = 0.0
    for index in range(max_products):
        sums = advance(alpha, beta)
        initial_norm = initial_norm or sums.r_m_r
        if not sums.r_m_r > 0 or sums.p_h_p <= ROUNDING * sums.r_m_r:
            return 0.0 if index else 1.0
        alpha = sums.r_m_r / sums.p_h_p
        norm = sums.r_m_r - alpha * (2 * sums.r_m_hp - alpha * sums.hp_m_hp)
        if norm <= accuracy**2 * initial_norm:
            break
        beta = norm / sums.r_m_r
    return alpha


def conjugate_gradients(
    multiply: Callable[[np.ndarray], np.ndarray],
    gradient: np.ndarray,
    inverse: np.ndarray | float,
    accuracy: float,
    max_products: int,
) -> np.ndarray:
    """Return the Newton step, roughly, given the Hessian's products and its inverse diagonal."""
    state = ConjugateState.create(gradient, inverse)

    def advance(alpha: float, beta: float) -> ConjugateSums:
        nonlocal state
        state = state.advance(alpha, beta)
        state, sums = state.with_product(multiply(state.direction))
        return sums

    alpha = iterate_conjugate_gradients(advance, accuracy, max_products)
    return state.compute_step(alpha)
