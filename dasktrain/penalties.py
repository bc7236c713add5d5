"""The penalty on the weights, and all that solvers need to know of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktrain._jit import helper, kernel, unless_one


class DualityTerms(NamedTuple):
    """What the duality gap needs of some weights. ``sums.add`` combines those of several ranges.

    They are the penalty, the Fenchel-Young residual, each range's largest absolute gradient,
    and ``gradient . weights``.
    """

    value: float
    residual: float
    max_gradients: list[float]
    product: float


@dataclass(frozen=True)
class Penalty:
    """``l1 * |w|_1 + l2 * |w|_2**2 / 2``. Tables are contiguous, with a row for each column.

    ``gradient`` is always that of the loss alone.
    """

    l1: float = 0.0
    l2: float = 0.0

    @classmethod
    def mixed(cls, strength: float, l1_ratio: float) -> Penalty:
        return cls(float(strength * l1_ratio), float(strength * (1 - l1_ratio)))

    def __call__(self, weights: np.ndarray) -> float:
        return _value(weights, self.l1, self.l2)

    def add_steepest(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        """Turn the loss's gradient into the objective's shortest subgradient, in place."""
        _add_steepest(weights, gradient, self.l1, self.l2)

    def step(self, weights: np.ndarray, gradient: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
        """Minimise ``gradient * w + penalty + stiffness * (w - weights)**2 / 2``."""
        new = np.empty(weights.shape)
        _step(weights, unless_one(weights.shape[1]), gradient, stiffness, self.l1, self.l2, new)
        return new

    def keep_signs(self, weights: np.ndarray, steepest: np.ndarray, trial: np.ndarray) -> None:
        """Stop at zero, in place, the entries of ``trial`` that crossed it from ``weights``."""
        trial[trial * weights < 0] = 0

    def level(self, weights: np.ndarray) -> None:
        """Take from each row, in place, the one number that leaves its penalty least."""
        _level(weights, np.sort(weights, axis=1), self.l1, self.l2)

    def measure_duality(self, weights: np.ndarray, gradient: np.ndarray) -> DualityTerms:
        value, residual, product = _sum_duality_terms(weights, gradient, self.l1, self.l2)
        largest = max(gradient.max(initial=0), -gradient.min(initial=0)) if self.l1 else 0.0
        return DualityTerms(value, residual, [float(largest)], product)

    def bound_gap(self, terms: DualityTerms, height: float) -> float:
        """Bound how far the objective can fall below ``height`` plus the penalty at the weights.

        The loss must lie above 0, and above the affine function that has the value ``height`` and
        the measured gradient there. With no penalty there is no such bound.
        """
        bound = terms.residual if self.l2 > 0 else math.inf
        if self.l1 > 0:  # scale that function until its gradient is feasible for L1 alone
            largest = max(terms.max_gradients)
            scale = min(1.0, self.l1 / largest) if largest else 1.0
            bound = min(bound, (1 - scale) * height + terms.value + scale * terms.product)
        return bound


@helper
def shrink(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@kernel()
def _value(weights: np.ndarray, l1: float, l2: float) -> float:
    flat, total = weights.reshape(-1), 0.0
    for i in range(len(flat)):
        size = abs(np.float64(flat[i]))
        total += size * (l1 + l2 / 2 * size)
    return total


@kernel("gradient")
def _add_steepest(weights: np.ndarray, gradient: np.ndarray, l1: float, l2: float) -> None:
    w, g = weights.reshape(-1), gradient.reshape(-1)
    for i in range(len(w)):
        g[i] = shrink(g[i], l1) if w[i] == 0 else g[i] + l2 * w[i] + math.copysign(l1, w[i])


@kernel("new")
def _step(
    weights: np.ndarray,
    width: int | None,
    gradient: np.ndarray,
    stiffness: np.ndarray,
    l1: float,
    l2: float,
    new: np.ndarray,
) -> None:
    w, g, out = weights.reshape(-1), gradient.reshape(-1), new.reshape(-1)
    for i in range(len(w)):
        spring = stiffness[i if width is None else i // width]
        out[i] = shrink(spring * w[i] - g[i], l1) / (spring + l2) if spring + l2 > 0 else 0.0


@kernel("weights")
def _level(weights: np.ndarray, ordered: np.ndarray, l1: float, l2: float) -> None:
    n = weights.shape[1]
    for j in range(len(weights)):
        # The best shift, if k entries lay under it, falls as k rises. Find where the two meet.
        mean, shift = weights[j].sum() / n, -math.inf
        for k in range(n + 1):
            pull = l1 * (n - 2 * k)
            best = mean + pull / (n * l2) if l2 > 0 else (0.0 if pull == 0 else pull * math.inf)
            shift = max(shift, min(best, ordered[j, k] if k < n else math.inf))
        for k in range(n):
            weights[j, k] -= shift


@kernel()
def _sum_duality_terms(
    weights: np.ndarray, gradient: np.ndarray, l1: float, l2: float
) -> tuple[float, float, float]:
    w, g = weights.reshape(-1), gradient.reshape(-1)
    value = residual = product = 0.0
    half_inverse = 0.5 / l2
    for i in range(len(w)):
        size, clipped = abs(np.float64(w[i])), min(max(g[i], -l1), l1)
        remainder = g[i] - clipped + l2 * w[i]
        value += size * (l1 + l2 / 2 * size)
        residual += remainder * remainder * half_inverse + l1 * size + clipped * w[i]
        product += g[i] * w[i]
    return value, residual, product
