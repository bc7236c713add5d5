"""One feature range's part of the pairs of vectors that L-BFGS stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._blas import one_thread
from dasktrain._jit import kernel
from dasktrain._sizeof import Sized


@dataclass(frozen=True)
class History(Sized):
    """The last changes in the point and in the gradient, oldest first: ``s`` and ``y``."""

    moves: list[np.ndarray]
    changes: list[np.ndarray]

    def take_last(self, count: int) -> History:
        start = len(self.moves) - count
        return History(self.moves[start:], self.changes[start:])

    def with_pair(
        self,
        points: tuple[np.ndarray, np.ndarray],
        gradients: tuple[np.ndarray, np.ndarray],
        l2: float,
        dtype: Any,
    ) -> History:
        """Append the differences of a new and an old point, and of the loss's gradients there.

        The pairs only shape directions, so ``dtype`` may be float32.
        """
        move, change = (np.empty(points[0].shape, dtype) for _ in range(2))
        _subtract(*points, *gradients, l2, move, change)
        return History([*self.moves, move], [*self.changes, change])

    def restrict(self, indices: np.ndarray) -> tuple[History, np.ndarray]:
        """Return some entries of the flattened vectors, and the matrix of their ``s_i . y_j``."""
        moves, changes = np.empty((2, len(self.moves), len(indices)))
        for row, vector in zip([*moves, *changes], self.moves + self.changes, strict=True):
            row[:] = vector.take(indices)
        with one_thread():
            return History(list(moves), list(changes)), moves @ changes.T


@kernel("move", "change")
def _subtract(
    point: np.ndarray,
    old_point: np.ndarray,
    gradient: np.ndarray,
    old_gradient: np.ndarray,
    l2: float,
    move: np.ndarray,
    change: np.ndarray,
) -> None:
    x, old_x = point.reshape(-1), old_point.reshape(-1)
    g, old_g = gradient.reshape(-1), old_gradient.reshape(-1)
    s, y, weight_count = move.reshape(-1), change.reshape(-1), point.size - point.shape[1]
    for i in range(len(x)):
        difference = x[i] - old_x[i]
        s[i] = difference
        y[i] = g[i] - old_g[i] + (l2 if i < weight_count else 0.0) * difference
