"""What ``tol`` bounds: a cautious estimate of ``(objective - optimum) / objective``.

Every solver knows an affine lower bound on the loss. With the penalty, that bounds the optimum from
below: it is the duality gap. Where the penalty is weak the bound is useless, and only the progress
is left to judge by. That must be next to nothing, as nearly collinear columns and outliers give
long plateaus far above the optimum.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dasktrain.linear.solvers.problem import Gap, Problem, Space
from dasktrain.penalties import DualityTerms

#: Objectives closer than this, relatively, differ by rounding alone.
ROUNDING = 1e-14
#: How many rounds a solver that knows no curvature must look back over.
WINDOW = 20
# Without a bound, the gap is taken for this many times the progress in sight.
_CAUTION = 1e7


class GapTerms(NamedTuple):
    """What the gap needs of a point and a gradient. ``sums.add`` combines those of the ranges."""

    duality: DualityTerms
    squared_intercept_gradient: float
    squared_row_norm: float

    @property
    def penalty(self) -> float:
        return self.duality.value


def measure_gap(
    problem: Problem, space: Space, point: np.ndarray, gradient: np.ndarray
) -> GapTerms:
    """``gradient`` is that of an affine lower bound on the loss."""
    duality = problem.penalty.measure_duality(point[:-1], gradient[:-1])
    return GapTerms(duality, float(gradient[-1] @ gradient[-1]), space.squared_row_norm)


def relative_gap(
    problem: Problem,
    terms: GapTerms,
    loss: float,
    height: float,
    progress: float,
    stalled: bool = False,
) -> Gap:
    """``height`` is the value of the lower bound at the point, where the loss is ``loss``.

    ``progress`` is the most that recent rounds gained or that the next promises, or infinity.
    """
    value = loss + terms.penalty
    if value <= ROUNDING * problem.baseline.value:
        return Gap(0.0, 0.0)
    bound = max(0.0, problem.penalty.bound_gap(terms.duality, height) + loss - height)
    if (gradient_norm := math.sqrt(terms.squared_intercept_gradient)) > 0:
        row_norm = math.sqrt(terms.squared_row_norm)
        distance = _estimate_intercept_distance(problem, row_norm, gradient_norm, bound, value)
        bound += gradient_norm * distance
    at_rounding = stalled or progress <= 10 * ROUNDING * value
    return Gap(min(bound, progress if at_rounding else _CAUTION * progress) / value, bound / value)


def _estimate_intercept_distance(
    problem: Problem, row_norm: float, gradient_norm: float, bound: float, value: float
) -> float:
    """Estimate how far the intercept is from its optimum. It has no penalty to bound that."""
    unit, l2 = problem.baseline.unit, problem.penalty.l2
    if l2 == 0:
        return unit
    # It makes up for the weights' own errors, and its curvature is rarely under a tenth of the
    # objective.
    weight_error = math.sqrt(2 * bound / l2) + gradient_norm * row_norm / l2
    return min(unit, row_norm * weight_error + gradient_norm * unit**2 / (0.1 * value))
