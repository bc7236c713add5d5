"""A diagonal estimate of the objective's inverse Hessian, applied without being stored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dasktrain._jit import helper, kernel, unless_one, unsigned

_TILE_SIZE = 1024


class Preconditioner(NamedTuple):
    """``H = 1 / (curvature * squares + l2)``, or 0 where that divisor is 0.

    ``width`` entries of a flat vector share an entry of ``squares``. The last ``intercept_count``
    entries have no penalty.
    """

    squares: np.ndarray
    curvature: float
    l2: float
    width: int
    intercept_count: int

    def _get_arguments(self) -> tuple[np.ndarray, int | None, float, float, int]:
        return self.squares, unless_one(self.width), self.curvature, self.l2, self.intercept_count

    def compute_squared_norm(self, vector: np.ndarray) -> float:
        """Return ``vector . H vector``."""
        return _precondition(*self._get_arguments(), vector.reshape(-1), np.empty(0))

    def apply(self, target: np.ndarray, other: np.ndarray) -> float:
        """Multiply ``target`` by ``H``, in place. The same pass returns ``other . H other``."""
        return _precondition(*self._get_arguments(), other.reshape(-1), target.reshape(-1))


@helper
def _invert(value: float) -> float:
    return 1 / value if value > 0 else 0.0


@kernel("target")
def _precondition(
    squares: np.ndarray,
    width: int | None,
    curvature: float,
    l2: float,
    intercept_count: int,
    measured: np.ndarray,
    target: np.ndarray,
) -> float:
    # The sum has a loop without stores, so its order does not depend on the arrays' addresses.
    inverse, weight_count, total = np.empty(_TILE_SIZE), len(measured) - intercept_count, 0.0
    for start in range(0, len(measured), _TILE_SIZE):
        tile, target_tile = measured[start : start + _TILE_SIZE], target[start : start + _TILE_SIZE]
        for i in range(len(tile)):
            row = unsigned(start + i if width is None else (start + i) // width)
            inverse[i] = _invert(curvature * squares[row] + l2 * (start + i < weight_count))
        for i in range(len(tile)):
            total += tile[i] * inverse[i] * tile[i]
        for i in range(len(target_tile)):
            target_tile[i] *= inverse[i]
    return total
